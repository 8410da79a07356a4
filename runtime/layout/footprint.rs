//! The bytes that training holds on the device and on the host, without activations.

use std::fmt;

use serde::Serialize;
use serde_json::{Value, json};

use super::parts::{Part, parts};
use super::waves::Waves;
use crate::Result;
use crate::compiler::front::{Binding, ParamSpec, StepMode};
use crate::compiler::ir::{Array, DType, Level, Role};
use crate::compiler::plan::{Layout, Plan};
use crate::error::bail;
use crate::runtime::device::memory::{Bytes, available_on_host};

/// The pinned bytes for each element: a copy of the weights, one of the gradient, and a spare buffer that holds a
/// preview or a gradient that is to be added.
pub fn host_buffers(mode: StepMode, weights: DType, grad: DType) -> [usize; 3] {
    let spare = (usize::from(mode.eager) * weights.size()).max(usize::from(mode.release) * grad.size());
    [weights.size(), grad.size(), spare].map(|size| usize::from(mode.offload) * size)
}

/// The device's and the host's bytes for this many elements and their state. Released gradients are left out.
fn placed(mode: StepMode, weights: DType, grad: DType, elements: f64, state: f64) -> [f64; 2] {
    let model = elements * (weights.size() + if mode.release { 0 } else { grad.size() }) as f64;
    let buffers = elements * host_buffers(mode, weights, grad).iter().sum::<usize>() as f64;
    if mode.offload { [model, state + buffers] } else { [model + state, 0.0] }
}

/// The same for each parameter of a large tensor of this type.
pub fn per_parameter(mode: StepMode, plan: &Plan, dtype: DType) -> [f64; 2] {
    placed(mode, dtype, dtype, 1.0, plan.bytes_held(0) - 2.0 * dtype.size() as f64)
}

/// Some tensors, and what they take.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Line {
    what: String,
    tensors: Option<usize>,
    parameters: u64,
    /// The bytes on the device.
    #[serde(rename = "device_bytes")]
    pub device: Bytes,
    /// The bytes on the host.
    #[serde(rename = "host_bytes")]
    pub host: Bytes,
}

impl Line {
    fn new(what: impl Into<String>, tensors: Option<usize>, parameters: usize, bytes: [f64; 2]) -> Self {
        let [device, host] = bytes.map(|bytes| Bytes(bytes.round() as u64));
        Self { what: what.into(), tensors, parameters: parameters as u64, device, host }
    }

    fn sum<'a>(what: impl Into<String>, lines: impl Iterator<Item = &'a Self>) -> Self {
        lines.fold(Self { what: what.into(), ..Self::default() }, |sum, line| Self {
            tensors: sum.tensors.into_iter().chain(line.tensors).reduce(|a, b| a + b),
            parameters: sum.parameters.saturating_add(line.parameters),
            device: Bytes(sum.device.0.saturating_add(line.device.0)),
            host: Bytes(sum.host.0.saturating_add(line.host.0)),
            ..sum
        })
    }
}

/// A model's memory plan. Of a sharded model it is this rank's part.
#[derive(Clone, Debug)]
pub struct Footprint(Vec<Line>);

/// A plan's number, its rule, and the formats of its weights and its state.
fn title(variant: usize, Layout { label, arrays, .. }: &Layout) -> String {
    let state = arrays.iter().find(|array| (array.role, array.level) == (Role::OptimizerState, Level::Element));
    let state = state.map(|array| format!(", {} state", array.format.signed())).unwrap_or_default();
    format!("plan {}: {label}, {}{state}", variant + 1, arrays[Array::PARAM].format)
}

impl Footprint {
    /// For these parameters, of which the binding has the trained ones.
    pub fn new(mode: StepMode, binding: &Binding, specs: &[ParamSpec], plan: &Plan) -> Self {
        let mut lines = Vec::new();
        for (variant, layout) in plan.layouts.iter().enumerate() {
            let tensors = binding.tensors.iter().filter(|tensor| tensor.variant == variant).map(|tensor| {
                let (spec, state) = (&tensor.spec, parts(tensor, &layout.arrays, |_| 0..0));
                let state = state.iter().map(Part::len).sum::<usize>() as f64;
                Line::new(
                    "",
                    Some(1),
                    spec.elements(),
                    placed(mode, spec.dtype, spec.grad, spec.elements() as f64, state),
                )
            });
            lines.push(Line::sum(title(variant, layout), tensors.collect::<Vec<_>>().iter()));
        }
        let is_frozen = |&n: &usize| binding.tensors.binary_search_by_key(&n, |tensor| tensor.position).is_err();
        let frozen = (0..specs.len()).filter(is_frozen).map(|n| &specs[n]);
        let frozen: Vec<Line> = frozen
            .map(|spec| Line::new("", Some(1), spec.elements(), [(spec.elements() * spec.dtype.size()) as f64, 0.0]))
            .collect();
        lines.extend((!frozen.is_empty()).then(|| Line::sum("frozen", frozen.iter())));
        // Without the other ranks' shards, the owners of blocks are not known.
        let ranks = binding.tensors.iter().map(|tensor| tensor.spec.shards.len()).fold(1, usize::max);
        let own = |rank: &usize| {
            binding
                .tensors
                .iter()
                .all(|t| t.spec.shards.get(*rank).is_none_or(|shard| t.spec.shard.as_ref() == Some(shard)))
        };
        let waves = Waves::new(plan, &binding.tensors, mode, [(0..ranks).find(own).unwrap_or(0), ranks]);
        if let bytes @ 1.. = waves.map_or(0, |waves| waves.bytes) {
            let bytes = [!mode.offload, mode.offload].map(|is_there| if is_there { bytes as f64 } else { 0.0 });
            lines.push(Line::new("scratch for matrix products", None, 0, bytes));
        }
        if mode.release {
            // Two buckets, each of which one of the largest tensors closes, or without offload just those tensors.
            let mut sizes: Vec<_> = binding.tensors.iter().map(|t| t.spec.elements() * t.spec.grad.size()).collect();
            sizes.sort_unstable();
            let widest = binding.tensors.iter().map(|tensor| tensor.spec.grad.size()).max().unwrap_or(0);
            let buckets = if mode.offload { 2.0 * (mode.bucket - 1) as f64 * widest as f64 } else { 0.0 };
            let most =
                (buckets + sizes.iter().rev().take(2).sum::<usize>() as f64).min(sizes.iter().sum::<usize>() as f64);
            lines.push(Line::new("gradients in flight, at most", None, 0, [most, 0.0]));
        }
        Self(lines)
    }

    /// For a model of this many parameters, all of them in large matrices of this type.
    pub fn of_size(mode: StepMode, plan: &Plan, dtype: DType, parameters: usize) -> Self {
        let bytes = per_parameter(mode, plan, dtype).map(|bytes| bytes * parameters as f64);
        Self(vec![Line::new(title(0, &plan.layouts[0]), None, parameters, bytes)])
    }

    /// All its lines together.
    pub fn total(&self) -> Line {
        Line::sum("total", self.0.iter())
    }

    /// Its lines, and beside them the total's entries.
    pub fn to_json(&self) -> Value {
        let Line { parameters, device, host, .. } = self.total();
        json!({ "parameters": parameters, "device_bytes": device, "host_bytes": host, "lines": self.0 })
    }
}

impl fmt::Display for Footprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let total = self.total();
        let width = self.0.iter().map(|line| line.what.len()).max().unwrap_or(0);
        write!(f, "memory, without activations:\n  {:width$}  tensors    parameters    device      host", "")?;
        for Line { what, tensors, parameters, device, host } in self.0.iter().chain([&total]) {
            let tensors = tensors.map(|count| count.to_string()).unwrap_or_default();
            let parameters = if *parameters > 0 { parameters.to_string() } else { String::new() };
            write!(f, "\n  {what:width$}  {tensors:>7}  {parameters:>12}  {device:>8}  {host:>8}")?;
        }
        let each = |bytes: Bytes| (1e3 * bytes.0 as f64 / total.parameters.max(1) as f64).round() / 1e3;
        write!(
            f,
            "\n  That is {} bytes for each parameter on the device, and {} on the host.",
            each(total.device),
            each(total.host)
        )
    }
}

/// The text of `explain`: the plan, what each parameter has got, and the memory.
pub fn explain(mode: StepMode, binding: &Binding, specs: &[ParamSpec], plan: &Plan) -> String {
    format!("{plan}\n{}\n{}", binding.explain(specs), Footprint::new(mode, binding, specs, plan))
}

/// Refuses to offload more than the host has room for. The system would kill the process in the middle of a step.
pub fn require_host_memory(bytes: u64) -> Result<()> {
    match available_on_host().filter(|available| available.0 < bytes) {
        Some(available) => bail!(
            Device,
            "`step.offload` needs {} of host memory for this model, and {available} is available. A smaller \
             `precision.state` or `precision.master` needs less, and so does a step without `eager` and `release`",
            Bytes(bytes)
        ),
        None => Ok(()),
    }
}
