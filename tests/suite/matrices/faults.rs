//! Inputs that other implementations of Muon and Adafactor get wrong, and the promises that every step keeps.

use recipe::{DType, ParamSpec, Recipe};

use super::{On, everywhere};
use crate::harness::*;

const EYE: [f32; 4] = [1.0, 0.0, 0.0, 1.0];

fn muon(settings: &str) -> Recipe {
    rule("muon", &format!("optimizer.lr=1 precision.casts=false {settings}"))
}

/// What five Newton-Schulz steps make of a singular value.
pub fn iterated(value: f64) -> f64 {
    (0..5).fold(value, |s, _| 3.4445 * s - 4.775 * s.powi(3) + 2.0315 * s.powi(5))
}

fn times(factor: f64) -> [f64; 4] {
    EYE.map(|value| f64::from(value) * factor)
}

fn an_overflow_stays_out_of_the_momentum(on: On) {
    let mut model = on.model(&muon(""), &tensors(DType::F32, &[&[2, 2]]));
    assert!(model.step(&[&[1.0, INF, 0.0, 1.0]]).skipped);
    assert_eq!((model.state("a", "momentum_buffer"), model.weights(0)), (vec![0.0; 4], vec![0.0; 4]));
    model.step(&[&EYE]);
    all_near(&model.state("a", "momentum_buffer"), &times(0.05));
}

fn a_clip_does_not_shrink_the_update(on: On) {
    let mut model = on.model(&muon("clip.rule=global_norm clip.max_norm=1"), &tensors(DType::F32, &[&[2, 2]]));
    near(model.step(&[&EYE.map(|value| 10.0 * value)]).grad_norm, 200_f64.sqrt());
    assert!((iterated(0.5_f64.sqrt()) - 1.108).abs() < 5e-4);
    close("weights", &model.weights(0), &times(-iterated(0.5_f64.sqrt())), 1e-5);
}

fn bf16_gradients_leave_the_momentum_in_fp32(on: On) {
    let recipe = muon("optimizer.momentum=0.9 optimizer.nesterov=false precision.casts=true");
    let mut model = on.model(&recipe, &tensors(DType::BF16, &[&[2, 2]]));
    model.step(&[&[1.0]]);
    all_near(&model.state("a", "momentum_buffer"), &[0.1]);
}

fn a_kernel_is_flattened_before_its_gain(on: On) {
    let mut model = on.model(&muon(""), &tensors(DType::F32, &[&[8, 1, 2, 2]]));
    model.step(&[&[1.0]]);
    close("weights", &model.weights(0), &[-(2_f64.sqrt()) * iterated(1.0) / 32_f64.sqrt(); 32], 1e-4);
}

fn each_matrix_of_a_stack_has_its_own_norm(on: On) {
    let recipe = muon("group=[{match='a',view='stack'}]");
    let mut model = on.model(&recipe, &tensors(DType::F32, &[&[2, 2, 2]]));
    model.step(&[&[EYE, EYE.map(|value| 100.0 * value)].concat()]);
    close("weights", &model.weights(0), &times(-iterated(0.5_f64.sqrt())).repeat(2), 1e-5);
}

fn a_vectors_eps_does_not_follow_another_tensors_type(on: On) {
    let specs = [ParamSpec::new("a", &[2, 2], DType::BF16), ParamSpec::new("b", &[3], DType::F32)];
    let mut model = on.model(&rule("adafactor", ""), &specs);
    model.step(&[&[1.0], &[1e-4]]);
    all_near(&model.weights(1), &[-1e-5]);
}

fn an_empty_row_and_column_give_no_nan(on: On) {
    let mut model = on.model(&rule("adafactor_hf", ""), &tensors(DType::F32, &[&[2, 2]]));
    assert_eq!(model.step(&[&[0.0, 0.0, 0.0, 1e10]]).diverged, None);
    all_near(&model.weights(0), &[0.0, 0.0, 0.0, -1e-5]);
}

fn listed_blocks_are_the_tensors_that_were_fused(on: On) {
    for name in ["normuon", "came"] {
        let fused = rule(name, "precision.casts=false group=[{match='a',block={rows=[9,2,3]}}]");
        // CAME limits the size of a whole tensor's update.
        let settings = if name == "came" { "optimizer.clip_threshold=inf" } else { "" };
        let mut whole = on.model(&with(fused, settings), &tensors(DType::F32, &[&[14, 5]]));
        let apart = rule(name, &format!("precision.casts=false {settings}"));
        let mut apart = on.model(&apart, &tensors(DType::F32, &[&[9, 5], &[2, 5], &[3, 5]]));
        for seed in 0..2 {
            let grad = whole.random_grads(seed).remove(0);
            whole.step(&[&grad]);
            apart.step(&[&grad[..45], &grad[45..55], &grad[55..]]);
        }
        close(name, &whole.weights(0), &widened(&[0, 1, 2].map(|n| apart.weights(n)).concat()), 1e-4);
    }
}

fn waves_change_no_bit_and_a_skip_changes_nothing(on: On) {
    let specs = tensors(DType::BF16, &[&[4, 6], &[7], &[4, 6], &[6, 4], &[0, 3], &[4, 6]]);
    let [mut one, mut many] =
        ["2^28", "1"].map(|scratch| on.model(&shipped("muon_bf16", &format!("step.scratch={scratch}")), &specs));
    for model in [&mut one, &mut many] {
        (1..3).for_each(|seed| _ = model.step_random(seed));
        let before = model.learned();
        assert!(model.step(&[&[1.0], &[1.0], &[1.0], &[1.0], NONE, &[NAN]]).skipped);
        model.learned().assert_same(&before);
        let idle = model.masters(2);
        model.step(&[&[1.0, -2.0, 0.5], &[1.0], NONE, &[1.0], NONE, &[0.0]]);
        assert_eq!((model.masters(2), model.stats().diverged), (idle, None));
    }
    // cuBLAS may round a batch of another size in another way.
    if on.1 != "cublas" {
        one.everything().assert_same(&many.everything());
    }
    close("a", &one.masters(5), &widened(&many.masters(5)), 0.03);
}

fn a_product_that_overflows_is_reported(on: On) {
    let recipe = super::written("param = param - fp16(grad) @ fp16(grad' @ grad)", "");
    let mut model = on.model(&recipe, &tensors(DType::F32, &[&[2, 2], &[2, 2]]));
    assert_eq!(model.step(&[&[1.0], &[300.0]]).diverged.as_deref(), Some("b"));
}

everywhere! {
    an_overflow_stays_out_of_the_momentum
    a_clip_does_not_shrink_the_update
    bf16_gradients_leave_the_momentum_in_fp32
    a_kernel_is_flattened_before_its_gain
    each_matrix_of_a_stack_has_its_own_norm
    a_vectors_eps_does_not_follow_another_tensors_type
    an_empty_row_and_column_give_no_nan
    listed_blocks_are_the_tensors_that_were_fused
    waves_change_no_bit_and_a_skip_changes_nothing
    a_product_that_overflows_is_reported
}
