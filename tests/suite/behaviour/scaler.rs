//! The scaler is part of the step.

use recipe::Recipe;

use crate::harness::*;

on_every_backend!(
    the_cap_holds_and_hides_no_backoff,
    the_scale_rests_at_the_default_cap,
    the_start_is_held_to_the_cap,
    an_overflow_restarts_the_growth_count,
    hysteresis_counts_consecutive_overflows,
    gradients_are_unscaled_by_the_scale_that_made_them,
    an_idle_call_leaves_the_scaler_alone,
    a_new_cap_holds_after_the_next_step,
);

fn scaled(settings: &str) -> Recipe {
    with(rule("adam", "scaler.init=1024 clip.rule=global_norm clip.max_norm=inf"), settings)
}

/// The scale after each step.
fn scales(on: Backend, settings: &str, grads: &[f32]) -> Vec<f64> {
    let mut model = on.model(&scaled(settings), &vectors(&[1]));
    grads.iter().map(|&grad| model.step_all(grad).scale).collect()
}

fn the_cap_holds_and_hides_no_backoff(on: Backend) {
    let found = scales(on, "scaler.cap=1500 scaler.growth_interval=2", &[1.0, 1.0, 1.0, 1.0, INF]);
    assert_eq!(found, [1024.0, 1500.0, 1500.0, 1500.0, 750.0]);
}

fn the_scale_rests_at_the_default_cap(on: Backend) {
    let expected: Vec<f64> = (17..167).map(|power| 2_f64.powi(power.min(24))).collect();
    assert_eq!(scales(on, "scaler.init=65536 scaler.growth_interval=1", &[0.0; 150]), expected);
}

fn the_start_is_held_to_the_cap(on: Backend) {
    assert_eq!(on.model(&scaled("scaler.cap=100"), &vectors(&[1])).stats().scale, 100.0);
}

fn an_overflow_restarts_the_growth_count(on: Backend) {
    let settings = "scaler.growth_interval=3 scaler.growth=4 scaler.backoff=0.125";
    assert_eq!(scales(on, settings, &[1.0, 1.0, NAN, 1.0, 1.0, 1.0]), [1024.0, 1024.0, 128.0, 128.0, 128.0, 512.0]);
}

fn hysteresis_counts_consecutive_overflows(on: Backend) {
    let found = scales(on, "scaler.hysteresis=2 scaler.growth_interval=2", &[1.0, INF, 1.0, INF, INF, INF, 1.0, INF]);
    assert_eq!(found, [1024.0, 1024.0, 1024.0, 1024.0, 512.0, 256.0, 256.0, 256.0]);
}

fn gradients_are_unscaled_by_the_scale_that_made_them(on: Backend) {
    let mut model = on.model(&scaled("optimizer.lr=0.1 scaler.growth_interval=1"), &vectors(&[4, 9]));
    for t in 1..=3 {
        let stats = model.step_all(1.0);
        assert_eq!(stats.scale, f64::from(1024 << t));
        near(stats.grad_norm, 13_f64.sqrt());
        near(model.optimizer().grad_norms().unwrap()[1].1, 3.0);
        all_near(&model.state("b", "exp_avg"), &[1.0 - 0.9_f64.powi(t)]);
        all_near(&model.state("b", "exp_avg_sq"), &[1.0 - 0.999_f64.powi(t)]);
        all_near(&model.weights(1), &[1.0 - 0.1 * f64::from(t)]);
    }
}

fn an_idle_call_leaves_the_scaler_alone(on: Backend) {
    let mut model = on.model(&scaled("scaler.growth_interval=2"), &vectors(&[1]));
    assert_eq!([&[1.0], NONE, NONE, &[1.0]].map(|grad| model.step(&[grad]).scale), [1024.0, 1024.0, 1024.0, 2048.0]);
}

fn a_new_cap_holds_after_the_next_step(on: Backend) {
    let mut model = on.model(&scaled(""), &vectors(&[1]));
    model.optimizer().set("scaler.cap", 64).unwrap();
    let stats = model.step(&[&[1024.0]]);
    assert_eq!((stats.grad_norm, stats.scale), (1.0, 64.0));
}

#[test]
fn the_scale_can_be_read_where_it_lies() {
    let mut model = Backend::Cpu.model(&scaled("scaler.backoff=0.25"), &vectors(&[1]));
    let address = model.optimizer().scale_address() as *const f64;
    model.step_all(INF);
    // SAFETY: the optimizer is alive and on the host, and no step is running.
    assert_eq!(unsafe { *address }, 256.0);
}
