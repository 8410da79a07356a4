//! A step that makes a weight or a state infinite or NaN says so, and so does one past the schedule's end.

use recipe::{DType, ParamSpec, Recipe};

use crate::harness::*;

on_every_backend!(
    the_first_tensor_to_diverge_is_named_once,
    any_element_is_noticed,
    state_of_any_level_is_watched,
    a_start_value_that_is_only_kept_is_watched,
    state_may_keep_the_infinity_that_it_starts_from,
    a_weight_beyond_its_own_type_has_diverged,
    the_warning_needs_no_statistics,
    a_checkpoint_has_its_own_verdict,
    steps_past_the_end_of_the_schedule_warn_once,
);

/// A gradient of 0 makes the weight infinite, and a negative one makes it NaN.
fn fragile() -> Recipe {
    Recipe::parse("optimizer.source = 'optimizer fragile(lr = 0.1) { param = param - lr / sqrt(grad) }'").unwrap()
}

#[track_caller]
fn warns_once(model: &mut Model, words: &str) {
    let warnings = model.optimizer().take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains(words), "{warnings:?}");
}

fn the_first_tensor_to_diverge_is_named_once(on: Backend) {
    let mut model = on.model(&fragile(), &vectors(&[3, 9000, 5]));
    assert_eq!(model.step_all(1.0).diverged, None);
    let skipped = model.step(&[&[0.0], &[INF], &[0.0]]);
    assert_eq!((skipped.skipped, skipped.diverged), (true, None));
    assert_eq!(model.optimizer().take_warnings(), [""; 0]);

    let applied = model.step(&[&[1.0], &[1.0, -1.0], &[0.0]]);
    assert_eq!((applied.skipped, applied.diverged.as_deref()), (false, Some("b")));
    assert_eq!(model.step_all(0.0).diverged.as_deref(), Some("b"));
    warns_once(&mut model, "gave `b` a weight or a state that is infinite or NaN");
}

fn any_element_is_noticed(on: Backend) {
    let mut model = on.model(&fragile(), &vectors(&[4133]));
    let start = model.checkpoint();
    for (place, value) in [0, 7, 31, 1000, 4095, 4096, 4131, 4132].into_iter().zip([0.0, -1.0].into_iter().cycle()) {
        model.optimizer().restore(&start).unwrap();
        model.set_weights(0, &[1.0]);
        // What lies past the end of a tensor is computed from zeros, and must not count.
        assert_eq!(model.step_all(1.0).diverged, None);
        let mut grad = vec![1.0; 4133];
        grad[place] = value;
        assert_eq!(model.step(&[&grad]).diverged.as_deref(), Some("a"), "element {place}");
    }
}

fn state_of_any_level_is_watched(on: Backend) {
    let source = "optimizer watched(lr = 0.1, which = 0) {
        state e\n state r per row\n state s per tensor\n state all per run
        e = 1 / (which - 1 + 0 * grad)
        r = mean(1 / (which - 2 * grad), row)
        s = if which == 3 then 1e39 else 1
        all = log(amax(which != 4, all))
        param = param - lr * grad
    }";
    for storage in ["fp32", "int8", "fp8", "int4"] {
        let recipe = Recipe::parse(&format!("optimizer.source = '''{source}'''\nprecision.state = '{storage}'"));
        for which in 0..5 {
            let recipe = recipe.as_ref().unwrap().with("optimizer.which", which).unwrap();
            let mut model = on.model(&recipe, &tensors(DType::F32, &[&[3, 70]]));
            assert_eq!(model.step_all(1.0).diverged.is_some(), which > 0, "state {which} in {storage}");
            all_near(&model.weights(0), &[0.9]);
        }
    }
}

fn a_start_value_that_is_only_kept_is_watched(on: Backend) {
    for state in ["size per tensor = norm(param, tensor)", "twice = 2 * param"] {
        let source = format!("optimizer kept(lr = 0.1) {{ state {state} param = param - lr * grad }}");
        let mut model = on.model(&Recipe::parse(&format!("optimizer.source = '{source}'")).unwrap(), &vectors(&[2, 2]));
        model.set_weights(1, &[3e38]);
        assert_eq!(model.step_all(1.0).diverged.as_deref(), Some("b"), "{state}");
    }
}

fn state_may_keep_the_infinity_that_it_starts_from(on: Backend) {
    for (level, size) in [("element", "grad"), ("tensor", "sum(grad, tensor)"), ("run", "sum(grad, all)")] {
        let source = format!(
            "optimizer least(lr = 0.1) {{ state least per {level} = inf
            least = if step > 0 then min(sqrt({size}), least) else least
            param = param - lr * grad }}"
        );
        let recipe = Recipe::parse(&format!("optimizer.source = '''{source}'''")).unwrap();
        let mut model = on.model(&recipe, &vectors(&[1]));
        assert_eq!(
            [1.0, 1.0, -1.0].map(|grad| model.step_all(grad).diverged.is_some()),
            [false, false, true],
            "{level}"
        );
    }
}

fn a_weight_beyond_its_own_type_has_diverged(on: Backend) {
    let recipe = rule("sgd", "optimizer.lr=1 precision.master=none");
    let mut model = on.model(&recipe, &[ParamSpec::new("a", &[5], DType::F16)]);
    model.set_weights(0, &[65000.0]);
    assert_eq!((model.step_all(-500.0).diverged, model.weights(0)[0]), (None, 65504.0));
    assert_eq!((model.step_all(-100.0).diverged.as_deref(), model.weights(0)[0]), (Some("a"), INF));
}

fn the_warning_needs_no_statistics(on: Backend) {
    let mut model = on.model(&fragile(), &vectors(&[1]));
    model.set_grads(&[&[0.0]]);
    let warned = |_: &usize| model.0.step().is_ok() && !model.optimizer().take_warnings().is_empty();
    // A kernel sends its mail before its last pass, so the news is in the second call's.
    assert_eq!((1..80).filter(warned).collect::<Vec<_>>(), [if on.is_cuda() { 2 + 32 } else { 1 }]);
}

fn a_checkpoint_has_its_own_verdict(on: Backend) {
    let mut specs = vectors(&[1, 1]);
    let mut model = on.model(&fragile(), &specs);
    let healthy = model.checkpoint();
    model.step(&[&[1.0], &[0.0]]);
    specs.reverse();
    let mut resumed = on.model(&fragile(), &specs);
    resumed.optimizer().restore(&model.checkpoint()).unwrap();
    assert_eq!(resumed.stats().diverged.as_deref(), Some("b"));
    warns_once(&mut resumed, "`b`");
    resumed.optimizer().restore(&healthy).unwrap();
    assert_eq!(resumed.step_all(1.0).diverged, None);
    assert_eq!(resumed.optimizer().take_warnings(), [""; 0]);
}

fn steps_past_the_end_of_the_schedule_warn_once(on: Backend) {
    let recipe = rule("sgd", "schedule.rule=cosine schedule.steps=3 schedule.warmup=1");
    let mut model = on.model(&recipe, &vectors(&[1]));
    let mut floored = on.model(&with(recipe, "schedule.min_ratio=0.1"), &vectors(&[1]));
    (0..3).for_each(|_| _ = model.step_all(1.0));
    assert_eq!(model.optimizer().take_warnings(), [""; 0]);
    (0..6).for_each(|_| _ = (model.step_all(1.0), floored.step_all(1.0)));
    warns_once(&mut model, "the schedule has ended at a learning rate of 0");
    assert_eq!(floored.optimizer().take_warnings(), [""; 0]);
}
