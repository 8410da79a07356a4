//! The norm is true, and clipping follows it.

use recipe::internal::verify::synthetic::random;
use recipe::{DType, ParamSpec, Recipe};

use crate::harness::*;

on_every_backend!(
    the_norm_is_that_of_the_unscaled_gradients,
    huge_and_tiny_gradients_have_their_true_norm,
    the_norm_covers_every_piece_of_every_tensor,
    the_largest_fp16_gradients_have_their_true_norm,
    moments_see_the_clipped_gradient,
    each_tensor_can_be_clipped_by_its_own_norm,
    a_clip_setting_can_follow_the_clock,
);

fn clipped_sgd(settings: &str) -> Recipe {
    with(rule("sgd", "optimizer.lr=1 scaler.init=1 clip.rule=global_norm"), settings)
}

fn the_norm_is_that_of_the_unscaled_gradients(on: Backend) {
    let mut model = on.model(&clipped_sgd("scaler.init=1024"), &vectors(&[2]));
    model.set_weights(0, &[0.0]);
    assert_eq!(model.step(&[&[3072.0, 4096.0]]).grad_norm, 5.0);
    all_near(&model.weights(0), &[-0.6, -0.8]);
}

fn huge_and_tiny_gradients_have_their_true_norm(on: Backend) {
    for size in [1e20, 3e38] {
        let mut model = on.model(&clipped_sgd("optimizer.lr=0.1"), &vectors(&[4]));
        let stats = model.step_all(size);
        assert!(!stats.skipped);
        near(stats.grad_norm, 2.0 * f64::from(size));
        all_near(&model.weights(0), &[0.95]);
    }
    near(on.model(&clipped_sgd(""), &vectors(&[4])).step_all(1e-30).grad_norm, 2e-30);
}

fn the_norm_covers_every_piece_of_every_tensor(on: Backend) {
    let lengths = [70_001, 1, 8192, 33, 8193];
    let mut model = on.model(&clipped_sgd("scaler.init=4"), &vectors(&lengths));
    // The second step must not see the partial sums of the first.
    for seed in [10, 20] {
        let grads: Vec<_> =
            lengths.iter().enumerate().map(|(n, &length)| random(seed + n, length, seed as f32)).collect();
        let stats = model.step(&grads.iter().map(Vec::as_slice).collect::<Vec<_>>());
        near(stats.grad_norm, norm(&widened(&grads.concat())) / 4.0);
        let norms = model.optimizer().grad_norms().unwrap();
        assert_eq!(norms.iter().map(|(name, _)| name).collect::<Vec<_>>(), ["a", "b", "c", "d", "e"]);
        norms.iter().zip(&grads).for_each(|((_, found), grad)| near(*found, norm(&widened(grad)) / 4.0));
    }
}

fn the_largest_fp16_gradients_have_their_true_norm(on: Backend) {
    let mut model = on.model(&shipped("adam_fp16", ""), &tensors(DType::F16, &[&[100, 100]]));
    let stats = model.step(&[&[65504.0, -65504.0]]);
    assert!(!stats.skipped);
    near(stats.grad_norm, 100.0 * 65504.0 / 2048.0);
}

fn moments_see_the_clipped_gradient(on: Backend) {
    let mut model = on.model(&rule("adam", "scaler.init=16 clip.rule=global_norm clip.max_norm=10"), &vectors(&[1, 1]));
    near(model.step(&[&[16.0 * 30.0], &[16.0 * -40.0]]).grad_norm, 50.0);
    all_near(&model.state("a", "exp_avg"), &[0.6]);
    all_near(&model.state("b", "exp_avg_sq"), &[0.064]);
    // Below the limit a gradient is left as it is.
    near(model.step(&[&[16.0 * 3.0], &[16.0 * 4.0]]).grad_norm, 5.0);
    all_near(&model.state("a", "exp_avg"), &[0.9 * 0.6 + 0.3]);
}

fn each_tensor_can_be_clipped_by_its_own_norm(on: Backend) {
    let recipe = rule("sgd", "optimizer.lr=1 clip.rule=tensor_norm clip.drop_below=0.01");
    let mut model = on.model(&recipe, &vectors(&[2, 1, 1]));
    let stats = model.step(&[&[-3.0, -4.0], &[0.5], &[1000.0]]);
    all_near(&model.weights(0), &[1.6, 1.8]);
    assert_eq!([model.weights(1), model.weights(2)], [[0.5], [1.0]]);
    assert_eq!((stats.reports["dropped"], stats.reports["largest_norm"]), (1.0, 1000.0));
    // A tensor without a gradient takes no part, whatever it had before.
    let stats = model.step(&[&[3.0, 4.0], NONE, NONE]);
    assert_eq!((stats.reports["dropped"], stats.reports["largest_norm"], stats.grad_norm), (0.0, 5.0, 5.0));
}

fn a_clip_setting_can_follow_the_clock(on: Backend) {
    let mut model = on.model(&clipped_sgd("clip.max_norm=0.5^step"), &[ParamSpec::new("", &[], DType::F32)]);
    for expected in [2.0, 2.5, 2.75] {
        model.step_all(-100.0);
        all_near(&model.weights(0), &[expected]);
    }
}
