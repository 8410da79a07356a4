//! Which settings each parameter gets, and changing them during a run.

use recipe::{DType, ErrorKind, ParamSpec, Recipe};

use crate::harness::*;

on_every_backend!(
    groups_apply_in_order,
    a_frozen_parameter_takes_no_part,
    a_group_can_have_another_rule,
    a_group_that_matches_nothing_is_warned_of,
    settings_change_from_the_next_step_on,
    a_setting_that_needs_other_code_is_refused,
    a_setting_per_run_reaches_run_level_state,
    adam_mini_has_its_state_before_any_gradient,
);

fn sgd_with(groups: &str) -> Recipe {
    Recipe::parse(&format!("optimizer = {{ rule = \"sgd\", lr = 0.5 }}\ngroup = [{groups}]")).unwrap()
}

fn groups_apply_in_order(on: Backend) {
    let recipe = sgd_with(
        r#"{ match = "*.WEIGHT", lr = 0.25, weight_decay = 1 },
           { max_ndim = 1, weight_decay = 0 },
           { match = ["head.*", "nothing"], lr_scale = 0.5 },
           { match = "head.*", max_ndim = 1, lr = 0.125 }"#,
    );
    let shapes: [(&str, &[usize]); 5] =
        [("x.weight", &[1, 1]), ("norm.weight", &[1]), ("head.weight", &[1, 1]), ("head.bias", &[1]), ("y", &[1, 1])];
    let mut model = on.model(&recipe, &shapes.map(|(name, shape)| ParamSpec::new(name, shape, DType::F32)));
    assert_eq!(model.step_all(1.0).lr, 0.25);
    assert_eq!([0, 1, 2, 3, 4].map(|n| model.weights(n)[0]), [0.5, 0.75, 0.75, 0.9375, 0.5]);
    assert_eq!(model.optimizer().take_warnings(), [""; 0]);
}

fn a_frozen_parameter_takes_no_part(on: Backend) {
    let recipe = sgd_with(r#"{ match = "*", frozen = true }, { match = "b", frozen = false }"#);
    let mut model = on.model(&recipe, &vectors(&[1, 1, 1]));
    let stats = model.step(&[&[NAN], &[3.0], &[4.0]]);
    assert_eq!((stats.skipped, stats.grad_norm), (false, 3.0));
    assert_eq!([0, 1, 2].map(|n| model.weights(n)[0]), [1.0, -0.5, 1.0]);
    assert_eq!(model.step(&[&[1.0], &[INF], &[1.0]]).offender.as_deref(), Some("b"));
    assert_eq!(model.step(&[&[1.0], NONE, &[1.0]]).applied, 1);
    assert!(model.optimizer().explain().contains("a [1] fp32: frozen"));
    refused(model.optimizer().update_count("a"), ErrorKind::Parameter, &["no trained parameter"]);
}

fn a_group_can_have_another_rule(on: Backend) {
    let recipe = with(sgd_with(r#"{ match = "b", rule = "adam", lr = 0.1, beta1 = 0.5 }"#), "clip.rule=global_norm");
    let mut model = on.model(&recipe, &vectors(&[1, 1]));
    near(model.step(&[&[3.0], &[4.0]]).grad_norm, 5.0);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[0.7, 0.9]);
    all_near(&model.state("b", "exp_avg"), &[0.4]);
    refused(model.optimizer().state("a", "exp_avg"), ErrorKind::Parameter, &["its rule holds none"]);
    refused(model.optimizer().state("b", "exp_avh"), ErrorKind::Parameter, &["did you mean `exp_avg`"]);
}

fn a_group_that_matches_nothing_is_warned_of(on: Backend) {
    let warnings = on.model(&sgd_with(r#"{ match = "bias", lr = 1 }"#), &vectors(&[1])).optimizer().take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("matches no parameter"), "{warnings:?}");
}

fn settings_change_from_the_next_step_on(on: Backend) {
    let recipe = with(sgd_with(r#"{ match = "b", lr_scale = 1 }"#), "scaler.init=1 clip.rule=global_norm");
    let mut model = on.model(&recipe, &vectors(&[1, 1]));
    model.step(&[&[-3.0], &[-4.0]]);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[1.3, 1.4]);
    for (key, value) in [("optimizer.lr", 1.0), ("clip.max_norm", 2.5), ("group.0.lr_scale", 2.0)] {
        model.optimizer().set(key, value).unwrap();
    }
    assert_eq!(model.step(&[&[-3.0], &[-4.0]]).lr, 1.0);
    all_near(&[model.weights(0), model.weights(1)].concat(), &[2.8, 5.4]);
}

fn a_setting_that_needs_other_code_is_refused(on: Backend) {
    let mut model = on.model(&rule("sgd", "optimizer.lr=0.5"), &vectors(&[1]));
    let wrong = [
        ("optimizer.momentum", "0.9", "other code"),
        ("clip.rule", "global_norm", "other code"),
        ("optimizer.lr", "-1", "cannot be -1"),
        ("optimizer.lrr", "1", "did you mean `lr`"),
    ];
    for (key, value, words) in wrong {
        refused(model.optimizer().set(key, value), ErrorKind::Recipe, &[words]);
    }
    model.step_all(1.0);
    assert_eq!(model.weights(0), [0.5]);
}

fn adam_mini_has_its_state_before_any_gradient(on: Backend) {
    let specs = ["q_proj", "bias", "mlp", "other"].map(|name| ParamSpec::new(name, &[4, 2], DType::F32));
    let mut model = on.model(&rule("adam_mini", "optimizer.beta2=0"), &specs);
    let vmeans = |model: &Model| ["q_proj", "bias", "mlp", "other"].map(|name| model.state(name, "vmean"));
    assert_eq!(vmeans(&model), [2, 8, 4, 1].map(|blocks| vec![0.0; blocks]));
    model.step(&[&[1.0_f32, 1.0, 1.0, 3.0, 2.0, 2.0, 4.0, 4.0][..]; 4]);
    let squares = vec![1.0, 1.0, 1.0, 9.0, 4.0, 4.0, 16.0, 16.0];
    assert_eq!(vmeans(&model), [vec![3.0, 10.0], squares, vec![1.0, 5.0, 4.0, 16.0], vec![6.5]]);
}

fn a_setting_per_run_reaches_run_level_state(on: Backend) {
    let rule = "optimizer pace(lr = 1, gain = 2 in (0, inf) per run) {
        state speed per run = 1
        speed = gain * speed
        param = param - lr * speed * grad }";
    let recipe = |group: &str| {
        let groups = format!("{{ match = 'c', rule = 'sgd' }}, {{ match = 'b', {group} }}");
        Recipe::parse(&format!("optimizer = {{ source = '''{rule}''', lr = 0.5 }}\ngroup = [{groups}]")).unwrap()
    };
    let mut model = on.model(&recipe("lr = 0.25"), &vectors(&[1, 1, 1]));
    model.step_all(1.0);
    assert_eq!([0, 1, 2].map(|n| model.weights(n)[0]), [0.0, 0.5, 0.5]);
    model.optimizer().set("optimizer.gain", 3).unwrap();
    model.step_all(1.0);
    assert_eq!([0, 1, 2].map(|n| model.weights(n)[0]), [-3.0, -1.0, 0.0]);

    let error = on.builder(&recipe("gain = 5")).build(&vectors(&[1, 1, 1])).unwrap_err().to_string();
    assert!(error.contains("`gain` is 2") && error.contains("5"), "{error}");
}
