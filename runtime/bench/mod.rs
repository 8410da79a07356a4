//! Times the fused step against its unfused baselines and the bandwidth floor.
//!
//! Memory bandwidth drifts, so all contenders run in one process, in a new order each round.

mod floor;
mod workload;

pub use workload::Workload;

use std::time::Instant;

use serde::Serialize;

use self::floor::Floor;
use super::device::Device;
use super::exec::Options;
use super::optimizer::Optimizer;
use super::verify::compare::{Difference, gap, tolerance};
use super::verify::synthetic::{SyntheticModel, random};
use crate::Result;
use crate::compiler::front::{ParamSpec, Recipe};
use crate::compiler::ir::{Format, Fusion, mix};
use crate::error::bail;

/// The steps after which the contenders must agree. They also warm everything up.
const CHECKED_STEPS: usize = 3;
/// Their error, as a share of the largest change to a tensor. A baseline rounds each stage to f32.
const AGREEMENT: f64 = 1e-2;
/// Tensors are filled by repeating this many random values. It is a prime, so that rows differ.
const PATTERN: usize = 1_000_003;

/// One contender's time.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    /// `fused`, `staged`, `per-op` or `floor`.
    pub name: &'static str,
    /// The median time from the call until the device is idle.
    pub median_ms: f64,
    /// The bytes that its plan moves.
    pub bytes: f64,
}

/// Makes a synthetic model with random weights and gradients, which are large enough to be clipped.
pub fn prepare(recipe: &Recipe, specs: &[ParamSpec], device: &Device, options: Options) -> Result<SyntheticModel> {
    let mut model = SyntheticModel::new(
        Optimizer::builder(recipe).device(device).steps(1_000_000).head_dim(workload::HEAD_DIM),
        options,
        specs,
    )?;
    let scale = model.optimizer.stats()?.scale.min(1e6) as f32;
    for (n, spec) in specs.iter().enumerate() {
        let count = spec.elements().min(PATTERN);
        model.set_weights(n, &random(2 * n, count, 0.05))?;
        model.set_grad(n, Some(&random(2 * n + 1, count, 0.01 * scale)))?;
    }
    Ok(model)
}

/// Checks that the contenders agree, and times them. With `baselines` off, only the floor competes.
pub fn bench(
    recipe: &Recipe,
    specs: &[ParamSpec],
    device: &Device,
    options: Options,
    rounds: usize,
    baselines: bool,
) -> Result<Vec<Row>> {
    // The gradients are scaled once, so the scale must stand still.
    let recipe = &recipe.with_all(recipe.config().scaler.as_ref().map(|_| ("scaler.growth", "1")))?;
    let forms = [("fused", Fusion::Fused), ("staged", Fusion::Staged), ("per-op", Fusion::PerOp)];
    let forms = &forms[..if baselines { 3 } else { 1 }];
    let model = |&(_, fusion): &(_, Fusion)| {
        prepare(recipe, specs, device, Options { fusion, split: options.split || fusion != Fusion::Fused, ..options })
    };
    let mut models = forms.iter().map(model).collect::<Result<Vec<SyntheticModel>>>()?;
    check_agreement(&mut models, forms)?;

    let traffic = |model: &SyntheticModel| {
        let tensors = model.optimizer.binding.tensors.iter();
        let each = tensors
            .map(|t| model.optimizer.compiled.plan.traffic(t.variant).map(|bytes| bytes * t.spec.elements() as f64));
        each.fold([0.0; 2], |sum, bytes| [sum[0] + bytes[0], sum[1] + bytes[1]])
    };
    let mut floor = Floor::new(device, traffic(&models[0]))?;
    let mut times = vec![Vec::new(); models.len() + 1];
    for round in 0..rounds {
        let mut order: Vec<usize> = (0..times.len()).collect();
        order.sort_by_key(|&n| mix(round as u32, n as u32));
        for n in order {
            restore_grads(&mut models, n)?;
            device.synchronize()?;
            let start = Instant::now();
            models.get_mut(n).map_or_else(|| floor.run(), SyntheticModel::step)?;
            device.synchronize()?;
            times[n].push(start.elapsed().as_secs_f64() * 1e3);
        }
    }
    for model in &mut models {
        if model.optimizer.stats()?.skipped_total > 0 {
            bail!(Usage, "the recipe skipped steps on the benchmark's gradients, so the times would be those of skips");
        }
    }
    let names = forms.iter().map(|form| form.0).zip(&models).chain([("floor", &models[0])]);
    let row = |((name, model), mut times): ((_, &SyntheticModel), Vec<f64>)| {
        times.sort_by(f64::total_cmp);
        Row { name, median_ms: times[times.len() / 2], bytes: traffic(model).iter().sum() }
    };
    Ok(names.zip(times).map(row).collect())
}

/// A baseline unscales fp32 gradients in place, as the pipeline that it stands for does.
fn restore_grads(models: &mut [SyntheticModel], n: usize) -> Result<()> {
    let (fused, baselines) = models.split_at_mut(1);
    match n.checked_sub(1).and_then(|n| baselines.get_mut(n)) {
        Some(model) if model.optimizer.recipe.dtype().size() == 4 => model.copy_grads(&fused[0]),
        _ => Ok(()),
    }
}

fn check_agreement(models: &mut [SyntheticModel], forms: &[(&str, Fusion)]) -> Result<()> {
    // A sample of the tensors will do, since all of them depend on the norm.
    let tensors = &models[0].optimizer.binding.tensors;
    let small: Vec<usize> =
        tensors.iter().filter(|tensor| tensor.spec.elements() <= 1 << 23).map(|tensor| tensor.position).collect();
    // A last bit can round coarse state the other way, and one code more moves the later updates by its share.
    let arrays = (0..tensors.len()).flat_map(|n| models[0].optimizer.arrays(n));
    let is_coarse = |format: &Format| matches!(format.signed(), Format::Fp8 | Format::Int4);
    let codes = arrays.map(|array| array.format).filter(is_coarse).map(|format| gap(format, 1.0, 1.0));
    let products = tensors.iter().map(|tensor| tolerance(&models[0], tensor.variant));
    let agreement = products.chain(codes).fold(AGREEMENT, f64::max);
    let sample: Vec<usize> = small.iter().copied().step_by((small.len() / 12) | 1).collect();
    let before = sample.iter().map(|&n| models[0].weights(n)).collect::<Result<Vec<_>>>()?;
    for n in (0..CHECKED_STEPS).flat_map(|_| 0..forms.len()) {
        restore_grads(models, n)?;
        models[n].step()?;
    }
    for (model, (name, _)) in models.iter().zip(forms).skip(1) {
        let mut difference = Difference::default();
        sample
            .iter()
            .zip(&before)
            .try_for_each(|(&n, before)| difference.weights(&models[0], model, n, before, agreement))?;
        if let Some(failure) = difference.failure {
            bail!(Device, "the fused step and `{name}` disagree, so nothing was timed: {failure}");
        }
    }
    Ok(())
}
