//! Types, and master weights that belong to the user.

use recipe::{DType, ParamSpec};

use crate::harness::*;

on_every_backend!(
    types_can_be_mixed,
    master_weights_keep_small_updates,
    without_masters_small_updates_are_lost,
    fp16_gradients_are_unscaled,
    weights_from_outside_are_never_reverted,
    a_finite_master_stays_a_finite_fp16,
);

fn types_can_be_mixed(on: Backend) {
    let mut specs = tensors(DType::F32, &[&[5], &[5]]);
    specs[1] = specs[1].clone().grad_dtype(DType::BF16);
    specs.extend([ParamSpec::new("c", &[5], DType::F16), ParamSpec::new("d", &[5], DType::BF16)]);
    let mut model = on.model(&rule("adam", "optimizer.lr=0.125"), &specs);
    near(model.step(&[&[1.0], &[2.0], &[3.0], &[4.0]]).grad_norm, 150_f64.sqrt());
    for (n, name) in ["a", "b", "c", "d"].into_iter().enumerate() {
        all_near(&model.weights(n), &[0.875]);
        all_near(&model.state(name, "exp_avg"), &[0.1 * (n + 1) as f64]);
    }
    let warnings = model.optimizer().take_warnings();
    assert!(warnings.len() == 1 && warnings[0].contains("fp16 without a scaler"), "{warnings:?}");
}

fn after_100_steps(on: Backend, settings: &str) -> Model {
    let mut model = on.model(&rule("adam", settings), &tensors(DType::BF16, &[&[1]]));
    model.set_grads(&[&[1.0]]);
    (0..100).for_each(|_| model.0.step().unwrap());
    model
}

fn master_weights_keep_small_updates(on: Backend) {
    let model = after_100_steps(on, "");
    assert_eq!(model.weights(0), [0.8984375]);
    close("the master", &model.masters(0), &[0.9], 1e-5);
}

fn without_masters_small_updates_are_lost(on: Backend) {
    let mut model = after_100_steps(on, "precision.master=none");
    assert_eq!((model.weights(0), model.count("a")), (vec![1.0], 100));
    assert!(model.optimizer().take_warnings()[0].contains("master = \"none\""));
}

fn fp16_gradients_are_unscaled(on: Backend) {
    let mut model = on.model(&rule("sgd", "optimizer.lr=0.125 scaler.init=8"), &tensors(DType::F16, &[&[3]]));
    assert_eq!(model.step(&[&[8.0, 0.0, 0.0]]).grad_norm, 1.0);
    assert_eq!(model.weights(0), [0.875, 1.0, 1.0]);
}

fn weights_from_outside_are_never_reverted(on: Backend) {
    let cases = [(rule("sgd", "scaler.init=8"), DType::F16, 11), (rule("adam", ""), DType::BF16, 8)];
    for (recipe, dtype, digits) in cases {
        let mut model = on.model(&recipe, &tensors(dtype, &[&[1001]])).with_random_weights();
        for (seed, loaded) in [1.0_f32, 4.0, 5.0, -4.0, 0.0].into_iter().enumerate() {
            model.optimizer().set("optimizer.lr", 0.37).unwrap();
            model.step_random(seed);
            assert!(model.masters(0) != model.weights(0), "there are no remainders to inherit");
            model.set_weights(0, &[loaded]);
            model.optimizer().set("optimizer.lr", 0).unwrap();
            assert!(!model.step_random(seed).skipped);
            assert!(model.weights(0) == [loaded; 1001], "{dtype} {loaded}");
            let half_ulp = loaded.abs().max(1e-4).log2().floor().exp2() / (1 << digits) as f32;
            assert!(model.masters(0).iter().all(|master| (master - loaded).abs() < half_ulp), "{dtype} {loaded}");
        }
    }
}

fn a_finite_master_stays_a_finite_fp16(on: Backend) {
    let mut model = on.model(&rule("sgd", "optimizer.lr=1000 scaler.init=1"), &tensors(DType::F16, &[&[2]]));
    model.step(&[&[-1000.0, 1000.0]]);
    assert_eq!(model.weights(0), [65504.0, -65504.0]);
}
