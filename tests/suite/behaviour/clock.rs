//! Schedules and resets follow one clock.

use recipe::{DType, ErrorKind, Recipe};

use crate::harness::*;

on_every_backend!(
    a_skip_delays_the_schedule,
    the_attempted_clock_counts_every_call,
    a_zero_reset_starts_adam_again,
    a_skip_delays_a_reset,
    a_reset_waits_for_an_applied_step_on_the_attempted_clock,
    a_reset_reaches_tensors_without_a_gradient,
    a_reset_can_choose_its_steps_and_tensors,
    a_reset_returns_state_to_its_start,
    state_can_be_reset_at_once,
);

/// A rate that falls by 0.01 in each step, and a reset in every fifth.
fn timed(settings: &str) -> Recipe {
    let base = "optimizer.lr=0.1 scaler.init=8 schedule.rule=linear schedule.steps=10 reset.every=5";
    with(rule("adam", base), settings)
}

fn a_skip_delays_the_schedule(on: Backend) {
    let mut model = on.model(&timed(""), &vectors(&[1]));
    assert_eq!(model.step_all(INF).step, 0);
    near(model.step_all(1.0).lr, 0.1);
    all_near(&model.weights(0), &[0.9]);
    assert_eq!(model.step(&[NONE]).step, 1);
    let stats = model.step_all(1.0);
    assert_eq!((stats.step, stats.applied), (2, 2));
    near(stats.lr, 0.09);
    all_near(&model.weights(0), &[0.81]);
}

fn the_attempted_clock_counts_every_call(on: Backend) {
    let mut model = on.model(&timed("step.clock=attempted"), &vectors(&[1]));
    model.step_all(INF);
    model.step(&[NONE]);
    let stats = model.step_all(1.0);
    assert_eq!((stats.step, stats.applied, stats.skipped_total, model.count("a")), (3, 1, 1, 1));
    near(stats.lr, 0.08);
    all_near(&model.weights(0), &[0.92]);
}

fn a_zero_reset_starts_adam_again(on: Backend) {
    let recipe = timed("schedule.min_ratio=1 scaler.growth_interval=7");
    let mut model = on.model(&recipe, &tensors(DType::F32, &[&[64, 128]]));
    (0..5).for_each(|_| assert!(!model.step_all(1.0).reset));
    model.set_weights(0, &[1.0]);
    let stats = model.step_all(-1.0);
    assert_eq!((stats.reset, stats.scale, model.count("a")), (true, 8.0, 1));
    all_near(&model.weights(0), &[1.1]);
    all_near(&model.state("a", "exp_avg"), &[-0.1]);
    all_near(&model.state("a", "exp_avg_sq"), &[0.001]);
    let stats = model.step_all(-1.0);
    assert_eq!((stats.reset, stats.scale, model.count("a")), (false, 16.0, 2));
}

fn a_skip_delays_a_reset(on: Backend) {
    let mut model = on.model(&timed("reset.every=2"), &vectors(&[3]));
    model.step_all(1.0);
    model.step_all(1.0);
    let before = model.learned();
    assert!(!model.step_all(NAN).reset && !model.step(&[NONE]).reset);
    model.learned().assert_same(&before);
    // After the reset a zero gradient has nothing to move the weights with.
    let weights = model.weights(0);
    assert!(model.step_all(0.0).reset);
    assert_eq!((model.weights(0), model.state("a", "exp_avg"), model.count("a")), (weights, vec![0.0; 3], 1));
    assert_eq!([(); 4].map(|()| model.step_all(1.0).reset), [false, true, false, true]);
}

fn a_reset_waits_for_an_applied_step_on_the_attempted_clock(on: Backend) {
    let mut model = on.model(&timed("step.clock=attempted reset.every=3"), &vectors(&[1]));
    let resets = [1.0, 1.0, 1.0, INF, 2.0, 2.0].map(|grad| model.step_all(grad).reset);
    assert_eq!((resets, model.count("a")), ([false, false, false, false, true, false], 2));
    all_near(&model.state("a", "exp_avg"), &[0.38]);
    assert!(model.step_all(1.0).reset);
}

fn a_reset_reaches_tensors_without_a_gradient(on: Backend) {
    let mut model = on.model(&timed("reset.every=1"), &vectors(&[1, 8195]));
    model.step_all(1.0);
    let weights = model.weights(1);
    assert!(model.step(&[&[8.0], NONE]).reset);
    assert_eq!((model.count("a"), model.count("b")), (1, 0));
    assert!(model.weights(1) == weights);
    all_near(&model.state("b", "exp_avg"), &[0.0]);
    all_near(&model.state("b", "exp_avg_sq"), &[0.0]);
}

fn a_reset_can_choose_its_steps_and_tensors(on: Backend) {
    let recipe = rule("adam", "reset.at=[1,3] reset.match=B reset.restart_count=false");
    let mut model = on.model(&recipe, &vectors(&[2, 2]));
    assert_eq!([(); 5].map(|()| model.step_all(1.0).reset), [false, true, false, true, false]);
    all_near(&model.state("a", "exp_avg"), &[1.0 - 0.9_f64.powi(5)]);
    all_near(&model.state("b", "exp_avg"), &[0.19]);
    assert_eq!((model.count("a"), model.count("b")), (5, 5));
}

fn a_reset_returns_state_to_its_start(on: Backend) {
    let text = r#"
        reset.every = 2
        optimizer.source = """
            optimizer anchored(lr = 1) {
                state anchor = param
                state total per tensor = 10
                total = total + sum(grad, tensor)
                param = param - lr * grad
            }"""
    "#;
    let mut model = on.model(&Recipe::parse(text).unwrap(), &vectors(&[2, 2]));
    let state = |model: &Model, name| (model.state(name, "anchor")[1], model.state(name, "total")[0]);
    model.step_all(1.0);
    model.step_all(1.0);
    assert_eq!(state(&model, "a"), (1.0, 14.0));
    model.step(&[&[1.0], NONE]);
    assert_eq!([state(&model, "a"), state(&model, "b")], [(-1.0, 12.0), (-1.0, 10.0)]);
    model.optimizer().reset_state(Some(&["a"])).unwrap();
    model.step_all(1.0);
    assert_eq!([state(&model, "a"), state(&model, "b")], [(-2.0, 12.0), (-1.0, 12.0)]);
}

fn state_can_be_reset_at_once(on: Backend) {
    let mut model = on.model(&shipped("adam_fp16", "schedule.warmup=0"), &tensors(DType::F16, &[&[5], &[5]]));
    model.step_all(0.125);
    let before = model.everything();
    refused(model.optimizer().reset_state(Some(&["a", "z"])), ErrorKind::Parameter, &["`z`"]);
    model.everything().assert_same(&before);

    model.optimizer().reset_state(Some(&["b"])).unwrap();
    let expected = ["exp_avg", "exp_avg_sq", "step"].map(|name| format!("optimizer/state/b/{name}"));
    assert_eq!(model.everything().differences(&before), expected);
    model.optimizer().reset_state(None).unwrap();
    assert_eq!((model.state("a", "exp_avg_sq"), model.count("a")), (vec![0.0; 5], 0));
    model.step_all(-0.25);
    all_near(&model.state("a", "exp_avg"), &[-0.025]);
}
