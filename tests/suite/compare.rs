//! What the comparison of two trials lets pass.

use recipe::DType;
use recipe::internal::verify::compare::Difference;

use crate::harness::Backend::Cpu;
use crate::harness::*;

/// Rows of 200 elements end in a short group.
const ROW: usize = 200;

/// Compares 8-bit state after steps that differ only in the order of some gradients in the last, small group. It also
/// gives the largest error as a share of the tensor's peak.
fn with_swapped(name: &str, settings: &str, state: &str, [a, b]: [f32; 2]) -> (Difference, f32) {
    let recipe = rule(name, &format!("optimizer.lr=0 precision.state=int8 {settings}"));
    let [found, expected] = [[a, b], [b, a]].map(|pair| {
        let mut grad = vec![1.0; 32 * ROW];
        let last = recipe::internal::ir::GROUP;
        grad.iter_mut().rev().take(ROW % last).zip(pair.iter().cycle()).for_each(|(grad, value)| *grad = *value);
        let mut model = Cpu.model(&recipe, &tensors(DType::F32, &[&[32, ROW]]));
        model.step(&[&grad]);
        model
    });
    let mut difference = Difference::default();
    difference.add(&found.0, &expected.0, &[vec![1.0; 32 * ROW]]).unwrap();
    let [found, expected] = [found, expected].map(|model| model.state("a", state));
    let error = found.iter().zip(&expected).fold(0.0, |most, (a, b)| (a - b).abs().max(most));
    (difference, error / expected[0])
}

#[test]
fn quantised_state_may_be_one_code_off_at_its_own_groups_scale() {
    let cases = [
        ("sgd", "optimizer.momentum=0.9", "momentum_buffer", [0.01, 0.00995], [0.01, 0.0095]),
        ("adagrad", "", "sum", [0.1, 0.0999], [0.1, 0.0985]),
    ];
    for (name, settings, state, one_code, three_codes) in cases {
        let (difference, share) = with_swapped(name, settings, state, one_code);
        assert!(difference.failure.is_none() && share > 2e-5, "{name}: {difference:?}, {share}");
        // One code at the scale of the tensor's peak would let it pass, many times over.
        let (difference, share) = with_swapped(name, settings, state, three_codes);
        assert!(difference.failure.is_some_and(|failure| failure.starts_with(state)) && share < 1.0 / 600.0, "{name}");
    }
}
