//! Rules and branches that have no outside reference, against their maths written as plain f64 loops.

use std::f64::consts::PI;

use recipe::internal::verify::synthetic::{SyntheticModel, random};
use recipe::{Device, Stats};

use super::{assert_close, assert_near, model, state, step, widen};

on_each_device!(
    cautious_adamw_and_adamw_ema,
    tensor_norm_drops_outliers_but_never_an_overflow,
    agc,
    zclip,
    global_norm_decays_and_skips,
);

const STEPS: usize = 50;

fn norm(values: &[f64]) -> f64 {
    values.iter().map(|value| value * value).sum::<f64>().sqrt()
}

fn scaled(values: &[f64], factor: f64) -> Vec<f64> {
    values.iter().map(|value| value * factor).collect()
}

fn cautious_adamw_and_adamw_ema(device: &Device) {
    const SIZE: usize = 120;
    let toml = "optimizer = { rule = 'cautious_adamw', lr = 0.01, weight_decay = 0.1 }
        group = [{ match = 'ema', rule = 'adamw_ema', ema_decay = 0.9 }]";
    let mut model = model(toml, device, &[("cautious", &[3, 40]), ("ema", &[3, 40])]);
    let start = random(0, SIZE, 0.1);
    (0..2).for_each(|n| model.set_weights(n, &start).unwrap());
    let [mut cautious, mut plain, mut average] = [(); 3].map(|()| widen(&start));
    let (mut m, mut v) = ([0.0; SIZE], [0.0; SIZE]);
    for t in 1..=STEPS as i32 {
        // With a zero gradient no element agrees, and only the floor keeps the division finite.
        let grad = random(t as usize, SIZE, if t == 20 { 0.0 } else { 1.0 });
        step(&mut model, &[&grad, &grad]);
        let g = widen(&grad);
        for i in 0..SIZE {
            m[i] = 0.9 * m[i] + 0.1 * g[i];
            v[i] = 0.999 * v[i] + 0.001 * g[i] * g[i];
        }
        let share = (0..SIZE).filter(|&i| m[i] * g[i] > 0.0).count() as f64 / SIZE as f64;
        for i in 0..SIZE {
            let update = m[i] / (1.0 - 0.9_f64.powi(t)) / ((v[i] / (1.0 - 0.999_f64.powi(t))).sqrt() + 1e-8);
            let masked = if m[i] * g[i] > 0.0 { update / share.max(1e-3) } else { 0.0 };
            cautious[i] -= 0.01 * (masked + 0.1 * cautious[i]);
            plain[i] -= 0.01 * (update + 0.1 * plain[i]);
            average[i] = 0.9 * average[i] + 0.1 * plain[i];
        }
        assert_close("cautious weights", &model.weights(0).unwrap(), &cautious);
        assert_close("plain weights", &model.weights(1).unwrap(), &plain);
        assert_close("average", &state(&model, "ema", "average"), &average);
    }
}

/// A clip policy, with an optimizer that only keeps the gradient that it is given.
struct Probe(SyntheticModel);

impl Probe {
    fn new(tables: &str, device: &Device) -> Self {
        let optimizer = "optimizer.source = 'optimizer probe(lr = 0) { state seen  seen = grad  param = param }'";
        Self(model(&format!("{optimizer}\n{tables}"), device, &[("matrix", &[4, 10]), ("vector", &[10])]))
    }

    /// Takes a step with random gradients of these sizes, which it returns too.
    fn step(&mut self, seed: usize, sizes: [f32; 2]) -> (Stats, [Vec<f64>; 2]) {
        let grads = [0, 1].map(|n| random(2 * seed + n, self.0.elements(n), sizes[n]));
        (step(&mut self.0, &grads), grads.map(|grad| widen(&grad)))
    }

    fn clipped(&self) -> [Vec<f32>; 2] {
        ["matrix", "vector"].map(|name| state(&self.0, name, "seen"))
    }
}

fn tensor_norm_drops_outliers_but_never_an_overflow(device: &Device) {
    let mut probe = Probe::new("clip = { rule = 'tensor_norm', drop_below = 0.2 }\nscaler.init = 4", device);
    let mut counts = Vec::new();
    for n in 0..STEPS {
        let (stats, grads) = probe.step(n, [[0.4, 3.0, 40.0][n % 3], [0.4, 5.0, 1e20, 9.0][n % 4]]);
        let grads = grads.map(|grad| scaled(&grad, 0.25));
        let norms = [norm(&grads[0]), norm(&grads[1])];
        for ((clipped, grad), norm) in probe.clipped().iter().zip(&grads).zip(norms) {
            assert_close("gradient", clipped, &scaled(grad, if norm > 5.0 { 0.0 } else { norm.recip().min(1.0) }));
        }
        counts.push(norms.iter().filter(|&&norm| norm > 5.0).count());
        assert_eq!((stats.skipped, stats.reports["dropped"]), (false, counts[n] as f64));
        assert_near("largest norm", stats.reports["largest_norm"] / norms[0].max(norms[1]), 1.0, 1e-5);
    }
    assert!((0..=2).all(|count| counts.contains(&count)));

    let before = probe.clipped();
    for (bad, scale) in [(f32::INFINITY, 2.0), (f32::NAN, 1.0)] {
        let stats = step(&mut probe.0, &[[0.1], [bad]]);
        assert_eq!((stats.skipped, stats.scale, stats.offender.as_deref()), (true, scale, Some("vector")));
        assert_eq!(probe.clipped(), before);
    }
}

fn agc(device: &Device) {
    let mut probe = Probe::new("clip.rule = 'agc'", device);
    // Rows of zeros and of tiny weights are held to `eps`.
    let weights = [[0.0, 1e-5, 0.1, 10.0].map(|size| random(7, 10, size)).concat(), random(8, 10, 1.0)];
    (0..2).for_each(|n| probe.0.set_weights(n, &weights[n]).unwrap());
    for n in 0..STEPS {
        let (_, grads) = probe.step(n, [[0.0, 1e-7, 1e-4, 1e-2, 1.0][n % 5]; 2]);
        let (clipped, grads, weights) = (probe.clipped().concat(), grads.concat(), widen(&weights.concat()));
        for ((clipped, grad), weights) in clipped.chunks(10).zip(grads.chunks(10)).zip(weights.chunks(10)) {
            let limit = 0.01 * norm(weights).max(1e-3);
            assert_close("row", clipped, &scaled(grad, (limit / norm(grad).max(1e-6)).min(1.0)));
        }
    }
}

fn zclip(device: &Device) {
    let mut probe = Probe::new("clip.rule = 'zclip'", device);
    let (mut early, mut mean, mut variance, mut spikes) = (Vec::new(), 0.0, 0.0_f64, 0);
    for n in 0..2 * STEPS {
        if n % 20 == 10 {
            assert!(step(&mut probe.0, &[[f32::INFINITY], [0.0]]).skipped, "which must not count");
        }
        let (stats, grads) = probe.step(n, [if n % 17 == 16 { 0.4 } else { 0.05 }; 2]);
        let total = norm(&grads.concat());
        let mut target = total;
        if early.len() < 25 {
            early.push(total);
            mean = early.iter().sum::<f64>() / early.len() as f64;
            variance = early.iter().map(|norm| (norm - mean).powi(2)).sum::<f64>() / early.len() as f64;
        } else {
            let score = (total - mean) / (variance.sqrt() + 1e-6);
            if score > 2.5 {
                target = mean + 2.5 * 2.5 * variance.sqrt() / score;
                spikes += 1;
            }
            mean = 0.97 * mean + 0.03 * target;
            variance = 0.97 * variance + 0.03 * (target - mean).powi(2);
        }
        assert_close("gradient", &probe.clipped().concat(), &scaled(&grads.concat(), target.min(1.0) / total));
        assert_eq!(stats.reports["spike"], f64::from(target != total));
        assert_near("limit", stats.reports["norm_limit"] / target.min(1.0), 1.0, 1e-5);
    }
    assert!(spikes >= 4);
}

#[test]
fn zclip_outlasts_a_warm_up_of_zero_gradients() {
    let mut probe = Probe::new("clip = { rule = 'zclip', warmup = 3 }", &Device::cpu());
    (0..5).for_each(|n| _ = probe.step(n, [0.0; 2]));
    let (_, grads) = probe.step(5, [0.05; 2]);
    assert_close("gradient", &probe.clipped().concat(), &grads.concat());
}

fn global_norm_decays_and_skips(device: &Device) {
    let tables = "clip = { rule = 'global_norm', max_norm = '0.5 ^ (step / 10)', skip_above = 10 }\nscaler.init = 2";
    let mut probe = Probe::new(tables, device);
    let (mut applied, mut expected) = (0, vec![]);
    for n in 0..STEPS {
        let (stats, grads) = probe.step(n, [[0.1, 2.0, 20.0][n % 3]; 2]);
        let grad = scaled(&grads.concat(), 0.5);
        if n % 3 < 2 {
            expected = scaled(&grad, (0.5_f64.powf(applied as f64 / 10.0) / (norm(&grad) + 1e-6)).min(1.0));
            applied += 1;
        }
        assert_eq!((stats.skipped, stats.step, stats.scale, stats.offender), (n % 3 == 2, applied, 2.0, None));
        assert_close("gradient", &probe.clipped().concat(), &expected);
    }
}

/// Checks a schedule with a warm-up of 5 steps, past its end, given its factor after the warm-up.
#[track_caller]
fn assert_schedule(keys: &str, factor: impl Fn(f64) -> f64) {
    let toml = format!("optimizer = {{ rule = 'sgd', lr = 1 }}\nschedule = {{ warmup = 5, {keys} }}");
    let mut model = model(&toml, &Device::cpu(), &[("w", &[1])]);
    for x in (0..75).map(f64::from) {
        let expected = if x < 5.0 { x / 5.0 } else { factor(x) };
        assert_near(&format!("step {x}"), step(&mut model, &[[1.0]]).lr, expected, 1e-12);
    }
}

#[test]
fn wsd() {
    let line = |x: f64, from: f64, low: f64| (1.0 - (1.0 - low) * (x - from) / (50.0 - from)).clamp(low, 1.0);
    assert_schedule("rule = 'wsd', steps = 50, decay = 20, min_ratio = 0.2", |x| line(x, 30.0, 0.2));
    assert_schedule("rule = 'wsd', steps = 50", |x| line(x, 45.0, 0.0));
    assert_schedule("rule = 'wsd', steps = 50, decay = 0", |x| f64::from(x < 50.0));
}

#[test]
fn cosine_restarts() {
    let cosine = |x: f64| 0.1 + 0.9 * (1.0 + (PI * (x - 5.0) / 55.0).cos()) / 2.0;
    for rise in [4.0, 0.0] {
        let keys = format!("rule = 'cosine_restarts', steps = 60, cycle = 20, restart_warmup = {rise}");
        assert_schedule(&keys, |x| match x % 20.0 {
            _ if x >= 60.0 => 0.1,
            since if x >= 20.0 && since < rise => since / rise * cosine(x - since + rise),
            _ => cosine(x),
        });
    }
}
