//! Missing gradients are ordinary, but a run that updates nothing does not go on in silence.

use recipe::{ErrorKind, Recipe};

use crate::harness::*;

on_every_backend!(
    a_tensor_without_a_gradient_keeps_its_value_state_and_count,
    an_idle_call_updates_nothing_and_warns_once,
    a_run_without_gradients_stalls,
    a_run_of_nans_stalls_and_recovers,
    statistics_raise_a_stall_at_once_and_only_once,
    an_applied_step_ends_the_streak,
    a_run_of_vetoes_stalls,
);

fn impatient(settings: &str) -> Recipe {
    with(rule("adam", "optimizer.lr=0.1 scaler.init=1024 clip.rule=global_norm step.max_skips=3"), settings)
}

/// Makes calls without reading the statistics, and gives those that fail, counted from 1.
fn stalled_calls(model: &mut Model, calls: usize, words: &[&str]) -> Vec<usize> {
    let fails =
        |_: &usize| model.0.step().map_err(|error| refused::<()>(Err(error), ErrorKind::Stalled, words)).is_err();
    (1..=calls).filter(fails).collect()
}

fn lag(on: Backend) -> usize {
    if on.is_cuda() { 32 } else { 0 }
}

fn a_tensor_without_a_gradient_keeps_its_value_state_and_count(on: Backend) {
    let mut model = on.model(&rule("adam", "optimizer.lr=0.1"), &vectors(&[1, 1]));
    model.step(&[&[1.0], NONE]);
    model.step(&[&[1.0], NONE]);
    near(model.step_all(1.0).grad_norm, 2_f64.sqrt());
    all_near(&[model.weights(0), model.weights(1)].concat(), &[0.7, 0.9]);
    assert_eq!((model.count("a"), model.count("b")), (3, 1));

    let of_b = |model: &Model| model.learned().only(|name| name.contains("/b/") || name == "weights/1");
    let before = of_b(&model);
    near(model.step(&[&[1.0], NONE]).grad_norm, 1.0);
    of_b(&model).assert_same(&before);
}

fn an_idle_call_updates_nothing_and_warns_once(on: Backend) {
    let mut model = on.model(&rule("adam", ""), &vectors(&[2, 2]));
    model.step_all(1.0);
    let before = model.learned();
    assert_eq!(model.optimizer().take_warnings(), [""; 0]);
    for _ in 0..2 {
        let stats = model.step(&[NONE, NONE]);
        assert_eq!((stats.skipped, stats.skipped_total, stats.applied, stats.grad_norm), (false, 0, 1, 0.0));
    }
    model.learned().assert_same(&before);
    let warnings = model.optimizer().take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("no backward pass ran"), "{warnings:?}");
}

fn a_run_without_gradients_stalls(on: Backend) {
    let mut model = on.model(&impatient("step.max_skips=40"), &vectors(&[1]));
    let words = ["40 calls", "no gradient at all", "Likely causes"];
    assert_eq!(stalled_calls(&mut model, 80 + lag(on), &words), [40 + lag(on), 80 + lag(on)]);
}

fn a_run_of_nans_stalls_and_recovers(on: Backend) {
    let mut model = on.model(&impatient("step.max_skips=100 clip.max_norm=inf"), &vectors(&[1, 1]));
    model.set_grads(&[&[1.0], &[NAN]]);
    let words = ["100 calls", "the scale is 1.", "`b`", "floor"];
    assert_eq!(stalled_calls(&mut model, 200 + lag(on), &words), [100 + lag(on), 200 + lag(on)]);
    assert_eq!((model.stats().scale, model.stats().skipped_total), (1.0, 200 + lag(on) as u64));
    assert!(!model.step_all(1.0).skipped);
    all_near(&model.weights(1), &[0.9]);
    all_near(&model.state("b", "exp_avg"), &[0.1]);
}

fn statistics_raise_a_stall_at_once_and_only_once(on: Backend) {
    let mut model = on.model(&impatient(""), &vectors(&[1]));
    model.step_all(INF);
    model.step_all(INF);
    let third = model.0.step().and_then(|()| model.optimizer().stats());
    refused(third, ErrorKind::Stalled, &["the scale is 128", "`a`", "still coming down"]);
    assert_eq!(model.stats().skipped_total, 3);
    model.set_grads(&[&[128.0]]);
    assert_eq!(stalled_calls(&mut model, 40, &[]), [0; 0]);
}

fn an_applied_step_ends_the_streak(on: Backend) {
    let mut model = on.model(&impatient(""), &vectors(&[1]));
    for grad in [&[INF], NONE, &[1.0], &[INF], NONE, &[1.0], NONE, &[INF]] {
        model.step(&[grad]);
    }
    let third = model.0.step().and_then(|()| model.optimizer().stats());
    refused(third, ErrorKind::Stalled, &["3 calls"]);
}

fn a_run_of_vetoes_stalls(on: Backend) {
    let mut model = on.model(&impatient("step.max_skips=1 clip.skip_above=1"), &vectors(&[1]));
    model.set_grads(&[&[4096.0]]);
    let first = model.0.step().and_then(|()| model.optimizer().stats());
    refused(first, ErrorKind::Stalled, &["`skip if`", "the scale is 1024"]);
}
