//! Resets: what each mode keeps, and when and where it acts.

use recipe::Device;
use recipe::internal::verify::synthetic::{SyntheticModel, random};

use super::{assert_near, model, state, step};

on_each_device!(
    random_reset_keeps_its_share_with_one_mask,
    magnitude_reset_keeps_what_is_above_the_quantile,
    no_reset_leads_to_a_large_update,
);

/// An optimizer whose state sums and counts the gradients, so that a zero gradient shows a reset alone.
const SUMS: &str = "optimizer.source = '''optimizer sums(lr = 0) {
    state first, second
    state rows per row
    first = first + grad
    second = second + (grad != 0)
    rows = rows + norm(grad, row)
    param = param
}'''";

const MODES: [&str; 3] = ["mode = 'zero'", "mode = 'random', ratio = 0.75", "mode = 'magnitude', ratio = 0.75"];
const ZERO: &[f32] = &[0.0];
const MISSING: &[f32] = &[];

fn sums(model: &SyntheticModel, name: &str) -> [Vec<f32>; 3] {
    ["first", "second", "rows"].map(|sum| state(model, name, sum))
}

/// Which elements a pruning reset kept. They must be the same in both states, and have every bit.
#[track_caller]
fn kept(before: &[Vec<f32>; 3], after: &[Vec<f32>; 3]) -> Vec<bool> {
    let mask: Vec<bool> = after[1].iter().map(|&value| value != 0.0).collect();
    for n in 0..2 {
        let masked = before[n].iter().zip(&mask).map(|(&value, &kept)| if kept { value } else { 0.0 });
        assert!(masked.eq(after[n].iter().copied()), "state {n} has another mask, or was rescaled");
    }
    assert_eq!(before[2], after[2], "pruning leaves coarser state alone");
    mask
}

fn share(mask: impl ExactSizeIterator<Item = bool>) -> f64 {
    let count = mask.len() as f64;
    mask.filter(|&kept| kept).count() as f64 / count
}

fn random_reset_keeps_its_share_with_one_mask(device: &Device) {
    let toml = format!("{SUMS}\nreset = {{ every = 2, mode = 'random', ratio = 0.75 }}");
    let mut model = model(&toml, device, &[("a", &[64, 128]), ("idle", &[64, 128])]);
    let mut masks = Vec::new();
    step(&mut model, &[[1.0], [1.0]]);
    for cycle in 0..2 {
        step(&mut model, &[0, 1].map(|n| random(2 * cycle + n, 8192, 1.0)));
        let before = ["a", "idle"].map(|name| sums(&model, name));
        assert!(step(&mut model, &[ZERO, MISSING]).reset);
        masks.extend([kept(&before[0], &sums(&model, "a")), kept(&before[1], &sums(&model, "idle"))]);
    }
    // Each bound is four standard deviations. Masks are independent between tensors and between resets.
    for (n, mask) in masks.iter().enumerate() {
        assert_near("kept", share(mask.iter().copied()), 0.25, 0.019);
        for other in &masks[..n] {
            assert_near("kept by both", share(mask.iter().zip(other).map(|(a, b)| a & b)), 0.0625, 0.011);
        }
    }
    assert_eq!(["a", "idle"].map(|name| model.optimizer.update_count(name).unwrap()), [5, 3]);
}

/// Which values are larger in size than their quantile, interpolated as `torch.quantile` does.
fn above_quantile(values: &[f32], ratio: f64) -> Vec<bool> {
    let mut sorted: Vec<f64> = values.iter().map(|value| value.abs().into()).collect();
    sorted.sort_by(f64::total_cmp);
    let rank = ratio * (values.len() - 1) as f64;
    let (low, high) = (sorted[rank.floor() as usize], sorted[rank.ceil() as usize]);
    values.iter().map(|value| f64::from(value.abs()) > low + (high - low) * rank.fract()).collect()
}

fn magnitude_reset_keeps_what_is_above_the_quantile(device: &Device) {
    let toml = format!("{SUMS}\nreset = {{ every = 3, mode = 'magnitude', ratio = 0.9 }}\nstep.clock = 'attempted'");
    let shapes: [(&str, &[usize]); 5] =
        [("even", &[11, 91]), ("wide", &[300]), ("ties", &[200]), ("one", &[]), ("idle", &[7, 9])];
    let mut model = model(&toml, device, &shapes);
    let grads = [
        random(0, 1001, 1.0),
        random(1, 300, 1.0).iter().map(|x| x.signum() * (-100.0 * x.abs()).exp() * 1e3).collect(),
        random(2, 200, 4.0).iter().map(|x| x.floor() + 0.5).collect(),
        vec![2.0],
        random(3, 63, 1e-3),
    ];
    for (cycle, ratio) in [0.9, 0.5, 0.0, 1.0].into_iter().enumerate() {
        model.optimizer.set("reset.ratio", ratio).unwrap();
        (0..if cycle == 0 { 3 } else { 1 }).for_each(|_| assert!(!step(&mut model, &grads).reset));
        let before = shapes.map(|(name, _)| sums(&model, name));
        // The reset falls on a skipped call, and waits for the next, even through a checkpoint.
        assert!(!step(&mut model, &[[f32::NAN]; 5]).reset);
        assert_eq!(shapes.map(|(name, _)| sums(&model, name)), before);
        if cycle == 1 {
            let mut resumed = super::model(&toml, device, &shapes);
            resumed.follow(&model).unwrap();
            model = resumed;
        }
        assert!(step(&mut model, &[ZERO, ZERO, ZERO, ZERO, MISSING]).reset);
        for ((name, _), before) in shapes.iter().zip(&before) {
            assert_eq!(kept(before, &sums(&model, name)), above_quantile(&before[0], ratio), "{name} at {ratio}");
        }
    }
}

/// The calls that reset, when call 3 overflows. Only `lora_a` may lose state, and only in those.
fn calls_that_reset(when: &str, mode: &str, clock: &str) -> Vec<usize> {
    let toml = format!("{SUMS}\nreset = {{ {when}, {mode}, match = 'LORA_*' }}\nstep.clock = '{clock}'");
    let mut model = model(&toml, &Device::cpu(), &[("base", &[100]), ("lora_a", &[100])]);
    let mut calls = Vec::new();
    for call in 0..11 {
        let before = ["base", "lora_a"].map(|name| state(&model, name, "second"));
        let grad = if call == 3 { vec![f32::INFINITY] } else { random(call, 100, 1e-2) };
        let stats = step(&mut model, &[&grad, &grad]);
        let lost = [("base", &before[0]), ("lora_a", &before[1])].map(|(name, before)| {
            call != 3 && state(&model, name, "second").iter().zip(before).any(|(new, old)| *new < old + 0.5)
        });
        assert_eq!(lost, [false, stats.reset], "call {call} of {toml}");
        calls.extend(stats.reset.then_some(call));
    }
    let restarted = if mode == MODES[0] { 11 - calls[calls.len() - 1] as u64 } else { 10 };
    assert_eq!(["base", "lora_a"].map(|name| model.optimizer.update_count(name).unwrap()), [10, restarted]);
    calls
}

#[test]
fn resets_follow_their_period_their_list_and_their_clock() {
    for mode in MODES {
        assert_eq!(calls_that_reset("every = 3", mode, "attempted"), [4, 6, 9]);
        assert_eq!(calls_that_reset("at = [7, 2]", mode, "attempted"), [2, 7]);
        assert_eq!(calls_that_reset("every = 5, at = [3, 4]", mode, "attempted"), [4, 5, 10]);
    }
    for mode in &MODES[..2] {
        assert_eq!(calls_that_reset("every = 3", mode, "applied"), [4, 7, 10]);
        assert_eq!(calls_that_reset("at = [7, 2]", mode, "applied"), [2, 8]);
    }
}

#[test]
fn the_host_resets_named_tensors_to_their_start() {
    let toml = "optimizer = { rule = 'adagrad', initial_accumulator_value = 3 }";
    let mut model = model(toml, &Device::cpu(), &[("a", &[1]), ("b", &[1])]);
    step(&mut model, &[[1.0], [1.0]]);
    model.optimizer.reset_state(Some(&["b"])).unwrap();
    step(&mut model, &[[2.0], [2.0]]);
    assert_eq!(["a", "b"].map(|name| state(&model, name, "sum")[0]), [8.0, 7.0]);
    assert_eq!(["a", "b"].map(|name| model.optimizer.update_count(name).unwrap()), [2, 1]);
}

fn no_reset_leads_to_a_large_update(device: &Device) {
    let shapes = ["fp32", "bf16", "int8"].map(|name| (name, &[64, 64][..]));
    for mode in MODES {
        let toml = format!(
            "optimizer = {{ rule = 'adam', lr = 0.01 }}
            reset = {{ at = [3], {mode} }}
            step.clock = 'attempted'
            group = [{{ match = 'bf16', state = 'bf16' }}, {{ match = 'int8', state = 'int8' }}]"
        );
        let mut model = model(&toml, device, &shapes);
        // Sizes differ by up to a million within a group of int8 state.
        let grad = |seed| -> Vec<f32> {
            let sizes = random(99, 4096, 7.0);
            random(seed, 4096, 1.0).iter().zip(sizes).map(|(x, size)| x * size.exp()).collect()
        };
        (0..3).for_each(|seed| _ = step(&mut model, &[(); 3].map(|()| grad(seed))));
        (0..3).for_each(|n| model.set_weights(n, ZERO).unwrap());
        assert!(step(&mut model, &[ZERO; 3]).reset);
        for (n, (name, _)) in shapes.iter().enumerate() {
            let weights = model.weights(n).unwrap();
            assert!(weights.iter().all(|weight| weight.abs() <= 0.03), "{name} state with {mode}");
            assert_eq!(weights.iter().any(|&weight| weight != 0.0), mode != MODES[0]);
        }
    }
}
