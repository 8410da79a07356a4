//! Small masters and small state, with the library's rules and with a user's own.

use recipe::Device;
use recipe::internal::verify::synthetic::{SyntheticModel, random};

use super::{assert_near, mean, model, state, step};

on_each_device!(
    small_masters_keep_small_updates_and_outside_values,
    small_second_moments_decay,
    a_zero_reset_starts_afresh_in_each_format,
    small_formats_resume_and_skip_to_the_bit,
    int8_state_keeps_zeros_and_tiny_values,
    a_small_gradient_beside_a_large_one_makes_no_huge_move,
);

/// Adam as a user might write it, with other names and another order.
const OWN: &str = "source = '''optimizer own(lr = 1e-3, beta2 = 0.999) {
    state slow nonnegative
    state fast
    slow = lerp(slow, grad * grad, 1 - beta2)
    fast = lerp(grad, fast, 0.9)
    param = param - lr * (fast / (1 - 0.9^t)) / (1e-8 + (slow / (1 - beta2^t))^0.5)
}'''";

/// Each parameter of [`formats`], and what its rule calls the two moments.
const TENSORS: [(&str, [&str; 2]); 6] = [
    ("adam.bf16", ["exp_avg", "exp_avg_sq"]),
    ("adam.int8", ["exp_avg", "exp_avg_sq"]),
    ("own.bf16", ["fast", "slow"]),
    ("own.int8", ["fast", "slow"]),
    ("adam.fp8", ["exp_avg", "exp_avg_sq"]),
    ("own.int4", ["fast", "slow"]),
];

/// Both rules, with each small format of state.
fn formats(tables: &str, shape: &[usize], device: &Device) -> SyntheticModel {
    let toml = format!(
        "optimizer = {{ rule = 'adam', lr = 0.1 }}\n{tables}
        [[group]]\nmatch = 'own.*'\n{OWN}
        [[group]]\nmatch = '*.bf16'\nstate = 'bf16'
        [[group]]\nmatch = '*.int8'\nstate = 'int8'
        [[group]]\nmatch = '*.fp8'\nstate = 'fp8'
        [[group]]\nmatch = '*.int4'\nstate = 'int4'"
    );
    model(&toml, device, &TENSORS.map(|(name, _)| (name, shape)))
}

/// How many of the 1,000 steps of a long run to take: the stand-in driver is too slow for all.
fn long_run(device: &Device) -> i32 {
    if device.is_cuda() && std::env::var_os("SIM_CUDA").is_some() { 40 } else { 1000 }
}

fn small_masters_keep_small_updates_and_outside_values(device: &Device) {
    for (dtype, master) in [("bf16", "24bit"), ("bf16", "stochastic"), ("fp16", "24bit"), ("fp16", "stochastic")] {
        let toml = format!(
            "optimizer = {{ rule = 'sgd', lr = 2e-5 }}
            precision = {{ dtype = '{dtype}', master = '{master}' }}
            group = [{{ match = 'own', source = 'optimizer own(lr) {{ param = param - lr / 4 * grad }}' }}]"
        );
        let mut model = model(&toml, device, &[("sgd", &[8192]), ("own", &[8192])]);
        (0..2).for_each(|n| model.set_weights(n, &[1.0]).unwrap());
        let steps = long_run(device);
        (0..steps).for_each(|_| _ = step(&mut model, &[[1.0]; 2]));
        // The second update is under the last place of a 24-bit master, and must still pass a tie of two weights.
        for (n, update) in [2e-5, 5e-6].into_iter().enumerate() {
            let in_fp32 = f64::from((0..steps).fold(1.0_f32, |weight, _| weight - update));
            // Four standard deviations of the mean, if each update moves a weight by a whole gap or not at all.
            let gap = if master == "24bit" { 1.0 / 65536.0 } else { 1.0 / 256.0 };
            let error = 4.0 * ((1.0 - in_fp32) * gap / 8192.0).sqrt();
            assert_near(&toml, mean(&model.masters(n).unwrap()), in_fp32, error);
        }

        model.optimizer.set("optimizer.lr", 0).unwrap();
        for value in [1.0, 4.0, 5.0, 0.0, -2.0] {
            (0..2).for_each(|n| model.set_weights(n, &[value]).unwrap());
            step(&mut model, &[[1.0]; 2]);
            assert!((0..2).all(|n| model.weights(n).unwrap().iter().all(|&weight| weight == value)), "{value}: {toml}");
        }

        if dtype == "fp16" {
            model.optimizer.set("optimizer.lr", 100).unwrap();
            (0..2).for_each(|n| model.set_weights(n, &[65504.0]).unwrap());
            step(&mut model, &[[-1.0]; 2]);
            assert!((0..2).all(|n| model.weights(n).unwrap().iter().all(|&weight| weight == 65504.0)), "{toml}");
        }
    }
}

fn small_second_moments_decay(device: &Device) {
    let mut model = formats("", &[64, 64], device);
    let grad: Vec<f32> = random(0, 4096, 0.1).iter().map(|x| (1000.0 * (1.0 + x)).sqrt()).collect();
    step(&mut model, &[&grad; 6]);
    let steps = long_run(device);
    (0..steps).for_each(|_| _ = step(&mut model, &[[0.0]; 6]));
    for (name, [_, second]) in TENSORS {
        let expected = 0.999_f64.powi(steps);
        // The mean's standard deviation over seeds is 0.13% in int8, 0.4% in fp8 and 0.7% in int4.
        let share =
            [(".fp8", 0.016), (".int4", 0.028)].iter().find(|own| name.ends_with(own.0)).map_or(0.01, |own| own.1);
        assert_near(name, mean(&state(&model, name, second)), expected, share * expected);
    }
}

fn a_zero_reset_starts_afresh_in_each_format(device: &Device) {
    let mut model = formats("reset.at = [5]", &[64, 128], device);
    (0..5).for_each(|seed| _ = step(&mut model, &[&random(seed, 8192, 3.0); 6]));
    (0..6).for_each(|n| model.set_weights(n, &[1.0]).unwrap());
    step(&mut model, &[[-1.0]; 6]);
    for (n, (name, _)) in TENSORS.iter().enumerate() {
        model.weights(n).unwrap().iter().for_each(|&weight| assert_near(name, weight.into(), 1.1, 1e-6));
    }
}

fn bits(model: &SyntheticModel) -> Vec<u32> {
    let moments = TENSORS.iter().flat_map(|(name, moments)| moments.map(|moment| state(model, name, moment)));
    moments.chain((0..6).map(|n| model.masters(n).unwrap())).flatten().map(f32::to_bits).collect()
}

fn small_formats_resume_and_skip_to_the_bit(device: &Device) {
    let make = |device| formats("precision = { dtype = 'bf16', master = '24bit' }", &[17, 241], device);
    let advance = |model: &mut SyntheticModel, seeds: std::ops::Range<usize>| {
        seeds.for_each(|seed| assert!(!step(model, &[&random(seed, 4097, 1.0); 6]).skipped));
    };
    // The unbroken run is on the CPU, so on CUDA this also shows that the random bits are the same.
    let cpu = Device::cpu();
    let (mut unbroken, mut first, mut second) = (make(&cpu), make(device), make(device));
    advance(&mut unbroken, 0..6);
    advance(&mut first, 0..3);
    let before = bits(&first);
    assert!(step(&mut first, &[&[1.0][..], &[1.0], &[1.0], &[1.0], &[1.0], &[f32::INFINITY, 0.2, 0.3]]).skipped);
    assert!(bits(&first) == before, "a skipped step changed something");
    second.follow(&first).unwrap();
    advance(&mut second, 3..6);
    assert!(bits(&second) == bits(&unbroken), "the resumed run differs");
}

fn int8_state_keeps_zeros_and_tiny_values(device: &Device) {
    let mut model = formats("", &[64, 64], device);
    // One group of each: zeros, values far below fp16's range, and small values beside a large one.
    let mut grad = [[0.0; 32], [1e-12; 32], [1e-6; 32]].concat();
    (grad[64], grad[65]) = (1.0, 0.0);
    step(&mut model, &[&grad; 6]);
    // The coarser formats' own cases are in `grouped.rs`.
    for &(name, moments) in &TENSORS[..4] {
        let [first, second] = moments.map(|moment| state(&model, name, moment));
        for ((&grad, first), second) in grad.iter().cycle().zip(first).zip(second) {
            if grad == 0.0 {
                assert_eq!([first, second], [0.0; 2], "{name}");
            } else if grad == 1e-12 {
                assert_near(name, first.into(), 1e-13, 2e-15);
                assert_near(name, second.into(), 1e-27, 2e-29);
            } else {
                assert!(second > 0.0, "{name}: a second moment of {second} for a gradient of {grad}");
            }
        }
    }
}

fn a_small_gradient_beside_a_large_one_makes_no_huge_move(device: &Device) {
    let mut model = formats("", &[64, 64], device);
    let row = |rest| [[1.0].as_slice(), &[rest; 63]].concat();
    step(&mut model, &[&row(0.001); 6]);
    (0..6).for_each(|n| model.set_weights(n, &[0.0]).unwrap());
    step(&mut model, &[&row(0.0); 6]);
    for (n, (name, _)) in TENSORS.iter().enumerate() {
        let weights = model.weights(n).unwrap();
        let largest = weights.chunks(64).flat_map(|row| &row[1..]).fold(0.0, |peak, weight| weight.abs().max(peak));
        // With fp32 state it is 0.067. One code of int4 is up to a quarter of the first moment.
        assert!(largest <= if name.ends_with("int4") { 0.1 } else { 0.075 }, "{name} moves by {largest}");
    }
}

#[test]
fn small_tensors_and_exact_state_stay_in_fp32() {
    let shapes: [(&str, &[usize]); 3] = [("large", &[64, 64]), ("small", &[63, 65]), ("vector", &[5000])];
    let [full, small] = ["fp32", "int8"].map(|format| {
        let toml = format!("optimizer.rule = 'adamw_ema'\nprecision.state = '{format}'");
        let mut model = model(&toml, &Device::cpu(), &shapes);
        (0..3).for_each(|n| model.set_weights(n, &random(n, 100, 1.0)).unwrap());
        step(&mut model, &[&random(9, 100, 1.0); 3]);
        model
    });
    let same = |array| shapes.map(|(name, _)| state(&full, name, array) == state(&small, name, array));
    assert_eq!([same("exp_avg"), same("average")], [[false, true, true], [true; 3]]);
}
