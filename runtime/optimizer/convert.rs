//! Converts a checkpoint's state to the formats of the optimizer that restores it.

use super::Optimizer;
use super::resume::{KEY, state_name};
use crate::compiler::front::Tensor;
use crate::compiler::ir::{Array, DType, EntryType, Format, Level, Role};
use crate::runtime::checkpoint::{Checkpoint, StoredTensor};
use crate::runtime::device::isa::Isa;
use crate::runtime::exec::cpu;
use crate::runtime::layout::parts::{Part, parts, stored_type};

/// One state of one tensor, in one format.
struct Stored<'a> {
    tensor: &'a Tensor,
    format: Format,
    /// With their names in a checkpoint.
    parts: Vec<Part>,
}

impl<'a> Stored<'a> {
    fn new(tensor: &'a Tensor, arrays: &[Array], array: usize, format: Format) -> Self {
        let mut arrays = arrays.to_vec();
        arrays[array].format = format;
        let own = parts(tensor, &arrays, |_| 0..0).into_iter().filter(|part| part.array == array);
        Self { tensor, format, parts: own.map(|part| Part { name: state_name(tensor, &part.name), ..part }).collect() }
    }

    fn is_in(&self, checkpoint: &Checkpoint) -> bool {
        self.parts.iter().all(|Part { name, dtype, shape, .. }| {
            checkpoint
                .tensors
                .get(name)
                .is_some_and(|found| (found.dtype, &found.shape) == (stored_type(*dtype), shape))
        })
    }

    /// Its values, from a checkpoint that [has](Self::is_in) it.
    fn decode(&self, checkpoint: &Checkpoint) -> Vec<f32> {
        let address =
            |n: usize| self.parts.get(n).map_or(0, |part| checkpoint.tensors[&part.name].bytes.as_ptr() as u64);
        let spec = &self.tensor.spec;
        // SAFETY: the parts have this format's types and shapes.
        unsafe { cpu::decode_all(Isa::best(), self.format, [0, 1].map(address), spec.elements(), spec.own_rows()) }
    }

    fn encode(&self, values: &[f32]) -> impl Iterator<Item = (String, StoredTensor)> {
        let mut bytes = [0, 1].map(|n| vec![0_u8; self.parts.get(n).map_or(0, Part::len)]);
        // A single conversion gains nothing from rounding at random, where there is a choice.
        let format = if let Format::Stochastic(dtype) = self.format { Format::Plain(dtype) } else { self.format };
        let addresses = bytes.each_mut().map(|bytes| bytes.as_mut_ptr() as u64);
        // SAFETY: as above.
        unsafe { cpu::encode_all(Isa::best(), format, addresses, values, self.tensor.spec.own_rows(), 0) };
        self.parts.iter().zip(bytes).map(|(Part { name, dtype, shape, .. }, bytes)| {
            (name.clone(), StoredTensor { dtype: stored_type(*dtype), shape: shape.clone(), bytes })
        })
    }

    /// Whether it would only round a value.
    fn can_hold(&self, value: f32) -> bool {
        let is_unsigned = self.parts[0].dtype == EntryType::U8;
        !self.format.is_grouped() || value.is_finite() && !(is_unsigned && value < 0.0)
    }
}

fn optimizer_alone(checkpoint: &Checkpoint) -> Checkpoint {
    let (mut alone, own) = (Checkpoint::default(), checkpoint.tensors.iter().filter(|(name, _)| name.starts_with(KEY)));
    alone.tensors.extend(own.map(|(name, tensor)| (name.clone(), tensor.clone())));
    alone
}

fn warning(saved: &Stored<'_>, own: &Stored<'_>) -> String {
    let [from, to] = [saved, own].map(|stored| {
        if stored.format.is_grouped() {
            stored.format.signed().to_string()
        } else {
            stored.parts[0].dtype.name().into()
        }
    });
    format!("the checkpoint's {from} state has been converted to {to}, so the run will not have the saved one's bits")
}

impl Optimizer {
    /// If any state has another format here: the checkpoint's optimizer with those converted, and a warning. State that
    /// cannot be converted stays as it is.
    pub(super) fn in_own_formats(&self, checkpoint: &Checkpoint) -> Option<(Checkpoint, String)> {
        let mut converted = None;
        for (n, tensor) in self.binding.tensors.iter().enumerate() {
            let arrays = self.arrays(n);
            for (array, &Array { level, role, format, .. }) in arrays.iter().enumerate() {
                let stored = |format| Stored::new(tensor, arrays, array, format);
                let (is_state, own) = (matches!(role, Role::OptimizerState | Role::ClipState), stored(format));
                if !is_state || level != Level::Element || own.is_in(checkpoint) {
                    continue;
                }
                let grouped = Format::all(DType::F32).filter(|format| format.is_grouped());
                let formats = grouped.chain([Format::F32, Format::Plain(DType::BF16)]);
                let Some(saved) = formats.map(stored).find(|saved| saved.is_in(checkpoint)) else { continue };
                let values = saved.decode(checkpoint);
                if values.iter().all(|&value| own.can_hold(value)) {
                    let (Checkpoint { tensors, .. }, _) =
                        converted.get_or_insert_with(|| (optimizer_alone(checkpoint), warning(&saved, &own)));
                    saved.parts.iter().for_each(|part| _ = tensors.remove(&part.name));
                    tensors.extend(own.encode(&values));
                }
            }
        }
        converted
    }
}
