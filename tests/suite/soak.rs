//! A long random run beside a simple model of the scaler and the clock. `scripts/test-soak` runs it at full length.

use recipe::internal::verify::synthetic::random;
use recipe::{DType, Device, ErrorKind, Recipe};

use crate::allocations::{is_alone, live_bytes};
use crate::harness::*;

const NAMES: [&str; 3] = ["a", "b", "c"];
const FLOOR: f64 = 0.25;
const CAP: f64 = 1024.0;
const GROWTH_INTERVAL: u64 = 4;
const MAX_SKIPS: u64 = 12;
const RESET_EVERY: u64 = 37;
const RESET_AT: u64 = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Call {
    Clean,
    Overflow,
    /// The clip rule's `skip if` holds.
    Spike,
    Idle,
}

/// The promises of `docs/recipe.md`, in plain code.
#[derive(Debug, Default)]
struct Expected {
    counts_attempts: bool,
    hysteresis: u64,
    scale: f64,
    since_growth: u64,
    overflows_in_a_row: u64,
    unapplied_in_a_row: u64,
    step: u64,
    applied: u64,
    skipped: u64,
    is_reset_due: bool,
    lr: f64,
    counts: [u64; 3],
}

impl Expected {
    /// Whether the call makes a reset, and whether it stalls.
    fn call(&mut self, call: Call, present: [bool; 3]) -> (bool, bool) {
        let resets = call == Call::Clean && std::mem::take(&mut self.is_reset_due);
        if resets {
            self.counts[..2].fill(0);
        }
        self.unapplied_in_a_row += 1;
        match call {
            Call::Clean => {
                self.counts.iter_mut().zip(present).for_each(|(count, present)| *count += u64::from(present));
                self.lr = 0.01 / (1 + self.step % 10) as f64;
                (self.applied, self.overflows_in_a_row, self.unapplied_in_a_row) = (self.applied + 1, 0, 0);
                self.since_growth = (self.since_growth + 1) % GROWTH_INTERVAL;
                if self.since_growth == 0 {
                    self.scale = CAP.min(self.scale * 2.0);
                }
            }
            Call::Overflow => {
                (self.since_growth, self.overflows_in_a_row) = (0, self.overflows_in_a_row + 1);
                if self.overflows_in_a_row >= self.hysteresis {
                    self.scale = FLOOR.max(self.scale / 2.0);
                }
            }
            Call::Spike | Call::Idle => {}
        }
        self.skipped += u64::from(matches!(call, Call::Overflow | Call::Spike));
        if call == Call::Clean || self.counts_attempts {
            self.step += 1;
            self.is_reset_due |= self.step.is_multiple_of(RESET_EVERY) || self.step == RESET_AT;
        }
        let stalls = self.unapplied_in_a_row == MAX_SKIPS;
        self.unapplied_in_a_row %= MAX_SKIPS;
        (resets, stalls)
    }
}

fn recipe(expected: &Expected, settings: &str) -> Recipe {
    let (clock, hysteresis) = (if expected.counts_attempts { "attempted" } else { "applied" }, expected.hysteresis);
    let text = format!(
        "optimizer = {{ rule = 'adamw', lr = 0.01 }}
        precision.dtype = 'fp16'
        scaler = {{ floor = {FLOOR}, cap = {CAP}, growth_interval = {GROWTH_INTERVAL}, hysteresis = {hysteresis} }}
        clip = {{ rule = 'global_norm', skip_above = 20 }}
        schedule.source = 'schedule saw() {{ factor = 1 / (1 + step - 10 * floor(step / 10)) }}'
        reset = {{ every = {RESET_EVERY}, at = {RESET_AT}, match = ['a', 'b'] }}
        step = {{ clock = '{clock}', max_skips = {MAX_SKIPS} }}"
    );
    with(Recipe::parse(&text).unwrap(), settings)
}

/// What the call with this number is, which tensors have gradients, and those gradients.
fn draw(number: usize, scale: f32) -> (Call, [bool; 3], [Vec<f32>; 3]) {
    let dice: Vec<f32> = random(number, 6, 1.0).into_iter().map(f32::abs).collect();
    let present = [0, 1, 2].map(|n| dice[n] > 0.2);
    let mut grads = [0, 1, 2].map(|n| random(3 * number + n, if present[n] { 23 } else { 0 }, 0.25 * scale));
    // Storms take the scale to its floor and stall the run, and calms take it to its cap.
    let overflows = if number % 300 < 40 { 0.85 } else { 0.05 };
    let call = match grads.iter_mut().filter(|grad| !grad.is_empty()).nth(usize::from(dice[3] < 0.5)) {
        Some(grad) if dice[4] < overflows => {
            grad[3] = [INF, -INF, NAN][number % 3];
            Call::Overflow
        }
        Some(grad) if dice[5] < 0.03 => {
            grad[3] = 50.0 * scale;
            Call::Spike
        }
        _ if present.contains(&true) => Call::Clean,
        _ => Call::Idle,
    };
    (call, present, grads)
}

fn soak(calls: usize, mut expected: Expected, settings: &str) {
    let (recipe, device) = (recipe(&expected, settings), Device::cpu_with_threads(2));
    let specs = tensors(DType::F16, &[&[64, 65], &[37], &[5]]);
    let fresh = || Model::new(builder(&recipe, &device), Default::default(), &specs);
    // The first is saved and loaded, and the second never is.
    let mut models = [fresh(), fresh()];
    let (mut resets, mut stalls, mut loads, mut ends) = (0, 0, 0, [false; 2]);
    let mut memory = Vec::with_capacity(10);
    for number in 0..calls {
        let (call, present, grads) = draw(number, expected.scale as f32);
        let (is_reset, is_stall) = expected.call(call, present);
        for model in &mut models {
            let give = if has(&recipe, "offload") { Model::backward } else { Model::set_grads };
            give(model, &grads.each_ref().map(Vec::as_slice));
            let stall = model.0.step().err().map(|error| error.kind());
            let stats = model.stats();
            let is_skip = matches!(call, Call::Overflow | Call::Spike);
            assert_eq!(
                (stall, stats.reset, stats.skipped, stats.scale),
                (is_stall.then_some(ErrorKind::Stalled), is_reset, is_skip, expected.scale),
                "call {number}, {call:?}: {expected:?}"
            );
            assert_eq!(
                (stats.step, stats.applied, stats.skipped_total, NAMES.map(|name| model.count(name))),
                (expected.step, expected.applied, expected.skipped, expected.counts),
                "call {number}, {call:?}: {expected:?}"
            );
            near(stats.lr, expected.lr);
        }
        (resets, stalls) = (resets + usize::from(is_reset), stalls + usize::from(is_stall));
        ends = [ends[0] || expected.scale == FLOOR, ends[1] || expected.scale == CAP];

        match (random(!number, 1, 200.0)[0].abs()) as usize {
            0 => {
                models.iter_mut().for_each(|model| model.optimizer().reset_state(Some(&["c"])).unwrap());
                expected.counts[2] = 0;
            }
            // Into a new optimizer, or into this one after it has gone on.
            event @ (1 | 2) => {
                let (model, file) = (&models[0], saved(&models[0].checkpoint()));
                let weights = [0, 1, 2].map(|n| model.weights(n));
                if event == 1 {
                    models[0] = fresh();
                } else {
                    models[0].step_random(number);
                }
                models[0].optimizer().restore(&loaded(&file).unwrap()).unwrap();
                weights.iter().enumerate().for_each(|(n, weights)| models[0].set_weights(n, weights));
                loads += 1;
            }
            _ => {}
        }
        if (number + 1).is_multiple_of(calls / 10) {
            models[0].everything().assert_same(&models[1].everything());
            models.iter_mut().for_each(|model| drop(model.optimizer().take_warnings()));
            memory.push(live_bytes());
        }
    }
    assert!((0..3).flat_map(|n| models[0].masters(n)).all(f32::is_finite));
    assert!(resets > 0 && stalls > 0 && loads > 0 && ends == [true; 2]);
    println!("{calls} calls, {} skips, {resets} resets, {stalls} stalls, {loads} loads", expected.skipped);
    println!("bytes in use after each tenth: {memory:?}");
    // A leak of one byte in each call would exceed this bound. A worker's queue comes and goes in blocks, so with
    // one that takes the full length.
    let bound = if has(&recipe, "eager") { 16 << 10 } else { 1 << 10 };
    assert!(memory.iter().all(|&bytes| bytes - memory[0] < bound), "{memory:?}");
}

#[test]
fn the_scaler_and_the_clock_follow_the_model_and_memory_stays_flat() {
    if is_alone("soak::the_scaler_and_the_clock_follow_the_model_and_memory_stays_flat") {
        let calls = count_from("RECIPE_TEST_SOAK_CALLS", 3000);
        let start =
            |counts_attempts, hysteresis| Expected { counts_attempts, hysteresis, scale: CAP, ..Expected::default() };
        soak(calls, start(false, 1), "precision.master=fp32");
        soak(calls, start(true, 2), "precision.master=stochastic precision.state=bf16");
        soak(calls, start(false, 2), "precision.state=fp8 step.offload=true step.eager=true step.bucket=1");
        soak(calls, start(true, 1), "precision.state=int4 step.offload=true step.release=true optimizer.rule=lamb");
        soak(calls, start(false, 1), "precision.state=int8 optimizer.rule=adafactor");
    }
}
