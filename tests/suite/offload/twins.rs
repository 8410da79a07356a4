//! An offloaded optimizer on the fake device, and a plain one on the CPU, which get the same random calls.

use std::collections::VecDeque;
use std::sync::Arc;

use half::{bf16, f16};
use recipe::internal::exec::Options;
use recipe::internal::offload::link::Span;
use recipe::internal::verify::synthetic::random;
use recipe::{Checkpoint, DType, Device, Optimizer, ParamSpec, RawParam, Recipe, Stats};

use super::Dice;
use super::fake::{FakeDevice, spoil};
use crate::harness::*;

fn encoded(dtype: DType, values: &[f32]) -> Vec<u8> {
    match dtype {
        DType::BF16 => values.iter().flat_map(|&x| bf16::from_f32(x).to_ne_bytes()).collect(),
        DType::F16 => values.iter().flat_map(|&x| f16::from_f32(x).to_ne_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

fn rounded(dtype: DType, x: f32) -> f32 {
    match dtype {
        DType::BF16 => bf16::from_f32(x).to_f32(),
        DType::F16 => f16::from_f32(x).to_f32(),
        _ => x,
    }
}

/// What differs.
pub type Outcome<T = ()> = Result<T, String>;

pub struct Twins {
    offloaded: Optimizer,
    plain: Model,
    device: FakeDevice,
    specs: Vec<ParamSpec>,
    dtype: DType,
    releases: bool,
    dice: Dice,
    /// All that has been allocated on the device.
    memory: Vec<Vec<u32>>,
    weights: Vec<Span>,
    /// Each tensor's gradient on the device, and all that it has had in this step.
    grads: Vec<Option<Span>>,
    sums: Vec<Option<Vec<f32>>>,
    /// The released gradients that the optimizer may still be reading.
    in_flight: VecDeque<Span>,
    saved: Option<Checkpoint>,
    /// The number of previews that each step has used, but for steps in which a write has raced with a copy. That may
    /// have had the old values or the new.
    previewed: Vec<u64>,
    has_raced: bool,
}

impl Twins {
    /// `mode` has the settings of `[step]` that only the offloaded one gets.
    pub fn new(recipe: &Recipe, mode: &str, specs: &[ParamSpec], device: &FakeDevice, seed: usize) -> Self {
        let host = Device::cpu_with_threads(2);
        let offloaded = builder(&with(recipe.clone(), mode), &host).link(Arc::new(device.clone()));
        let mut twins = Self {
            offloaded: offloaded.build(specs).unwrap(),
            plain: Model::new(builder(recipe, &host), Options::default(), specs),
            device: device.clone(),
            specs: specs.to_vec(),
            dtype: recipe.dtype(),
            releases: mode.contains("release"),
            dice: Dice::new(seed),
            memory: vec![],
            weights: vec![],
            grads: vec![None; specs.len()],
            sums: vec![None; specs.len()],
            in_flight: VecDeque::new(),
            saved: None,
            previewed: vec![],
            has_raced: false,
        };
        for (n, spec) in specs.iter().enumerate() {
            let weights = twins.allocate(spec.elements() * twins.dtype.size());
            twins.weights.push(weights);
            twins.write_weights(n);
        }
        twins
    }

    fn allocate(&mut self, len: usize) -> Span {
        self.memory.push(vec![0; len.div_ceil(4)]);
        let span = Span { address: self.memory.last_mut().unwrap().as_mut_ptr() as u64, len };
        spoil(span);
        span
    }

    fn param(&self, n: usize) -> RawParam {
        RawParam::new(self.weights[n].address, self.grads[n].map(|grad| grad.address))
    }

    fn write_weights(&mut self, n: usize) {
        let values = random(self.dice.below(1 << 20), self.specs[n].elements(), 0.5);
        self.plain.set_weights(n, &values);
        self.device.write(self.weights[n], encoded(self.dtype, &values));
    }

    /// Adds to a tensor's gradient on the device, as autograd does. Under release the device has only the new part.
    fn add_gradient(&mut self, n: usize, size: f32, overflows: bool) {
        let (dtype, count) = (self.dtype, self.specs[n].elements());
        let scale = self.plain.stats().scale as f32;
        let mut part = random(self.dice.below(1 << 20), count, size * scale);
        part.iter_mut().for_each(|x| *x = rounded(dtype, *x));
        part.last_mut().into_iter().filter(|_| overflows).for_each(|last| *last = INF);
        let earlier =
            self.sums[n].take().map(|sum| sum.iter().zip(&part).map(|(a, b)| rounded(dtype, a + b)).collect());
        let sum = self.sums[n].insert(earlier.unwrap_or_else(|| part.clone()));
        let bytes = encoded(dtype, if self.releases { &part } else { sum });
        let grad = self.grads[n].unwrap_or_else(|| self.allocate(bytes.len()));
        self.grads[n] = Some(grad);
        self.device.write(grad, bytes);
    }

    fn backward(&mut self, is_last: bool) {
        // A global clip acts on the larger gradients alone.
        let (size, overflow) = ([1e-4, 1e-4, 0.1][self.dice.below(3)], self.dice.below(8 * self.specs.len()));
        for n in (0..self.specs.len()).rev() {
            if self.dice.below(10) == 0 || (self.releases && self.grads[n].is_some()) {
                continue;
            }
            self.has_raced |= !is_last && self.sums[n].is_some();
            self.add_gradient(n, size, n == overflow);
            // SAFETY: the memory is made for the specs, and lives as long as the optimizer.
            unsafe { self.offloaded.offer(n, self.param(n), 0, is_last) }.unwrap();
            if self.releases {
                self.in_flight.extend(self.grads[n].take().filter(|grad| grad.len > 0));
                self.free(false);
            }
        }
        self.free(true);
    }

    fn free(&mut self, is_end: bool) {
        let landed = self.offloaded.land(is_end).unwrap();
        self.in_flight.drain(..landed).for_each(|grad| self.device.free(grad));
        assert!(!is_end || self.in_flight.is_empty());
    }

    fn zero_grad(&mut self) {
        self.offloaded.drop_gradients(&Vec::from_iter(0..self.specs.len())).unwrap();
        self.grads.fill(None);
        self.sums.fill(None);
    }

    fn step(&mut self) {
        self.sums.iter().enumerate().for_each(|(n, sum)| self.plain.0.set_grad(n, sum.as_deref()).unwrap());
        self.plain.0.step().unwrap();
        let params: Vec<RawParam> = (0..self.specs.len()).map(|n| self.param(n)).collect();
        // SAFETY: as for `offer`.
        unsafe { self.offloaded.step_raw(&params, 0) }.unwrap();
        self.previewed.extend((!std::mem::take(&mut self.has_raced)).then(|| self.offloaded.previewed()));
        self.grads.fill(None);
        self.sums.fill(None);
    }

    fn compare_weights(&self) -> Outcome {
        let differs = |&n: &usize| self.device.read(self.weights[n]) != encoded(self.dtype, &self.plain.weights(n));
        (0..self.specs.len()).find(differs).map_or(Ok(()), |n| Err(format!("the weights of tensor {n} differ")))
    }

    fn compare_state(&mut self) -> Outcome {
        let checkpoint = self.saved.insert(self.offloaded.checkpoint().unwrap());
        let mut differences = Bits::of(checkpoint).differences(&Bits::of(&self.plain.checkpoint()));
        // A preview has these searched for early. The step searches again.
        differences.retain(|name| !name.ends_with("reset.threshold"));
        if differences.is_empty() { Ok(()) } else { Err(format!("{differences:?} differ")) }
    }

    fn compare_stats(&mut self) -> Outcome {
        let (mut found, expected): (Stats, Stats) = (self.offloaded.stats().unwrap(), self.plain.stats());
        found.previewed = 0;
        // As text, NaN equals NaN.
        let [found, expected] = [found, expected].map(|stats| format!("{stats:?}"));
        if found == expected { Ok(()) } else { Err(format!("{found} for {expected}")) }
    }

    /// Something that a training loop may do at any time.
    fn meddle(&mut self) -> Outcome {
        let n = self.dice.below(self.specs.len());
        let both = [&mut self.offloaded, self.plain.optimizer()];
        let choice = self.dice.below(11);
        self.has_raced |= choice < 2;
        match choice {
            0 => self.write_weights(n),
            1 if !(self.releases && self.grads[n].is_some()) => self.add_gradient(n, 1e-4, false),
            2 if !self.releases => (self.grads[n], self.sums[n]) = (None, None),
            3 => {
                let rate = 1e-3 * (1 + self.dice.below(9)) as f64;
                both.into_iter().for_each(|optimizer| optimizer.set("optimizer.lr", rate).unwrap());
            }
            4 => {
                let name = both[0].grad_norms().unwrap().swap_remove(n).0;
                both.into_iter().for_each(|optimizer| optimizer.reset_state(Some(&[&name])).unwrap());
            }
            5 => self.saved.iter().zip(std::iter::once(both)).for_each(|(saved, both)| {
                both.into_iter().for_each(|optimizer| optimizer.restore(saved).unwrap());
            }),
            6 => self.zero_grad(),
            7 => self.backward(true),
            8 => self.compare_state()?,
            9 => self.compare_stats()?,
            _ => self.compare_weights()?,
        }
        Ok(())
    }

    fn maybe_meddle(&mut self) -> Outcome {
        while self.dice.below(3) == 0 {
            self.meddle()?;
        }
        Ok(())
    }

    /// Trains for some steps, and gives the number of previews that each has used.
    pub fn run(mut self, steps: usize) -> Outcome<Vec<u64>> {
        for step in 0..steps {
            let mut take = || {
                for left in (0..[1, 1, 2, 3][self.dice.below(4)]).rev() {
                    self.backward(left == 0);
                    self.maybe_meddle()?;
                }
                self.step();
                self.maybe_meddle()?;
                // The next forward pass. Without it, the next backward pass meets uploads that are still under way.
                if self.dice.below(3) > 0 { self.compare_weights() } else { Ok(()) }
            };
            take().map_err(|what| format!("in step {step}, {what}"))?;
        }
        self.compare_weights().and_then(|()| self.compare_state()).and_then(|()| self.compare_stats())?;
        Ok(std::mem::take(&mut self.previewed))
    }
}

impl Drop for Twins {
    fn drop(&mut self) {
        self.device.abandon();
    }
}
