//! A step is all or nothing.

use recipe::{DType, ParamSpec, Recipe};

use crate::harness::*;

on_every_backend!(
    an_overflow_in_the_last_of_many_tensors_changes_nothing,
    an_overflow_is_seen_at_any_element,
    a_nan_is_skipped_and_named_without_a_scaler,
    the_first_of_several_offenders_is_named,
    a_gradient_whose_square_would_overflow_is_skipped,
    a_gradient_that_overflows_when_unscaled_is_skipped,
    a_skip_keeps_the_state_of_the_clip_rule,
    skip_if_leaves_the_scaler_alone,
    a_three_pass_rule_skips_as_a_whole,
    gradients_are_only_read,
    a_formula_that_leaves_its_range_skips_the_step,
);

fn an_overflow_in_the_last_of_many_tensors_changes_nothing(on: Backend) {
    let specs: Vec<_> = (0..24).map(|n| ParamSpec::new(format!("t{n}"), &[3], DType::F16)).collect();
    let [mut model, mut twin] = [(); 2].map(|()| on.model(&shipped("adam_fp16", "schedule.warmup=0"), &specs));
    for (poison, skips) in [INF, -INF, NAN].into_iter().zip(1..) {
        model.step_all(0.5);
        twin.step_all(0.5);
        let (before, spoiled) = (model.learned(), [poison, 0.2, 0.3]);
        before.assert_same(&twin.learned());
        let mut grads = vec![&[1.0_f32][..]; 24];
        grads[23] = &spoiled;
        let stats = model.step(&grads);
        assert_eq!((stats.skipped, stats.skipped_total, stats.applied), (true, skips, skips));
        assert_eq!(stats.offender.as_deref(), Some("t23"));
        model.learned().assert_same(&before);
    }
    let stats = model.step_all(0.25);
    twin.step_all(0.25);
    assert!(!stats.skipped);
    near(stats.grad_norm, 0.25 * 72_f64.sqrt());
    model.learned().assert_same(&twin.learned());
}

fn an_overflow_is_seen_at_any_element(on: Backend) {
    let length = 2 * 8192 + 37;
    let mut model = on.model(&rule("adam", ""), &vectors(&[length]));
    model.step_all(1.0);
    let before = model.learned();
    for (at, poison) in [0, 3, 1025, 8191, 8192, length - 2, length - 1].into_iter().zip([NAN, -INF].iter().cycle()) {
        let mut grad = vec![1.0; length];
        grad[at] = *poison;
        assert!(model.step(&[&grad]).skipped, "{poison} at {at}");
    }
    model.learned().assert_same(&before);
}

fn a_nan_is_skipped_and_named_without_a_scaler(on: Backend) {
    let mut model = on.model(&rule("adam", ""), &tensors(DType::BF16, &[&[2], &[2], &[2]]));
    let before = model.learned();
    let stats = model.step(&[&[1.0], &[1.0, NAN], &[1.0]]);
    assert_eq!((stats.skipped, stats.offender.as_deref(), stats.scale), (true, Some("b"), 1.0));
    model.learned().assert_same(&before);

    let stats = model.step_all(0.0);
    assert_eq!((stats.skipped, stats.applied, stats.grad_norm), (false, 1, 0.0));
    assert_eq!((model.masters(1), model.count("b")), (vec![1.0; 2], 1));
}

fn the_first_of_several_offenders_is_named(on: Backend) {
    let mut model = on.model(&rule("sgd", "scaler.init=1 clip.rule=global_norm"), &vectors(&[1, 1, 1, 1]));
    assert_eq!(model.step(&[&[1.0], NONE, &[NAN], &[INF]]).offender.as_deref(), Some("c"));
    assert_eq!(model.step(&[&[1.0], &[INF], &[NAN], &[1.0]]).offender.as_deref(), Some("b"));
}

fn a_gradient_whose_square_would_overflow_is_skipped(on: Backend) {
    let recipe = rule("adam", "scaler.init=1 clip.rule=global_norm clip.max_norm=inf");
    let mut model = on.model(&recipe, &vectors(&[2]));
    let before = model.learned();
    let stats = model.step(&[&[1e25, 0.0]]);
    assert_eq!((stats.skipped, stats.offender.as_deref()), (true, Some("a")));
    near(stats.grad_norm, 1e25);
    model.learned().assert_same(&before);

    assert!(!model.step(&[&[9e18, 0.0]]).skipped);
    all_near(&model.state("a", "exp_avg_sq"), &[8.1e34, 0.0]);
}

fn a_gradient_that_overflows_when_unscaled_is_skipped(on: Backend) {
    let recipe = rule("adam", "scaler.floor=0.25 scaler.init=0.25 clip.rule=global_norm");
    let mut model = on.model(&recipe, &vectors(&[1]));
    let before = model.learned();
    let stats = model.step(&[&[2e38]]);
    assert_eq!((stats.skipped, stats.scale), (true, 0.25));
    model.learned().assert_same(&before);
}

fn a_skip_keeps_the_state_of_the_clip_rule(on: Backend) {
    let text = r#"
        optimizer = { rule = "sgd", lr = 1 }
        clip.source = """
            clip tally(limit = 100) {
                state total per run
                state own per tensor
                state last
                total = total + norm(grad, all)
                own = own + norm(grad, tensor)
                last = grad
                skip if norm(grad, all) > limit
                report seen = total
            }"""
    "#;
    let mut model = on.model(&Recipe::parse(text).unwrap(), &vectors(&[2, 1]));
    near(model.step(&[&[3.0, 4.0], &[12.0]]).reports["seen"], 13.0);
    let before = model.learned();
    for bad in [NAN, 101.0] {
        assert!(model.step(&[&[3.0, 4.0], &[bad]]).skipped);
        model.learned().assert_same(&before);
    }
    near(model.step(&[&[6.0, 8.0], NONE]).reports["seen"], 23.0);
    all_near(&model.state("a", "clip.own"), &[15.0]);
    all_near(&model.state("b", "clip.own"), &[12.0]);
    assert_eq!(model.state("a", "clip.last"), [6.0, 8.0]);
    assert_eq!(model.weights(0), [-8.0, -11.0]);
}

fn skip_if_leaves_the_scaler_alone(on: Backend) {
    let recipe = rule("adam", "scaler.init=8 scaler.growth_interval=2 clip.rule=global_norm clip.skip_above=10");
    let mut model = on.model(&recipe, &vectors(&[4]));
    model.step_all(1.0);
    let before = model.learned();
    let stats = model.step_all(6.0);
    assert_eq!((stats.skipped, stats.scale, stats.step, stats.offender), (true, 8.0, 1, None));
    near(stats.grad_norm, 12.0);
    model.learned().assert_same(&before);
    // The growth count has neither risen nor restarted.
    assert_eq!(model.step_all(1.0).scale, 16.0);
}

fn a_three_pass_rule_skips_as_a_whole(on: Backend) {
    let mut model = on.model(&shipped("lamb_fp16", "schedule.warmup=0"), &tensors(DType::F16, &[&[5, 7], &[9]]));
    model.step_random(1);
    let before = model.learned();
    assert!(model.step(&[&[1.0], &[1.0, 1.0, INF]]).skipped);
    model.learned().assert_same(&before);
    model.step_random(2);
    assert!(model.learned().differences(&before).contains(&"optimizer/state/a/exp_avg".to_owned()));
}

fn gradients_are_only_read(on: Backend) {
    let mut model = on.model(&rule("adam", "scaler.init=8 clip.rule=global_norm"), &vectors(&[4, 3]));
    for last in [7.0, INF] {
        assert_eq!(model.step(&[&[24.0, -32.0], &[5.0, 6.0, last]]).skipped, last == INF);
        assert_eq!(model.0.grad(0).unwrap(), [24.0, -32.0, 24.0, -32.0]);
        assert_eq!(model.0.grad(1).unwrap(), [5.0, 6.0, last]);
    }
}

fn a_formula_that_leaves_its_range_skips_the_step(on: Backend) {
    let mut model = on.model(&rule("adam", "optimizer.beta1=0.5+step/4"), &vectors(&[3]));
    assert!((0..2).all(|_| !model.step_all(1.0).skipped));
    let before = model.learned();
    let stats = model.step_all(1.0);
    assert_eq!((stats.skipped, stats.applied, stats.offender), (true, 2, None));
    model.learned().assert_same(&before);
}
