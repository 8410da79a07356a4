//! The parts that a tensor's state is stored in: their names, types and shapes.

use std::ops::Range;

use safetensors::Dtype;

use crate::compiler::front::{ParamSpec, Tensor};
use crate::compiler::ir::{Array, DType, Encoding, EntryType, GROUP, Level, Role};

/// The main or the extra part of one of a tensor's arrays. The parameter's and the gradient's own
/// elements are none.
#[derive(Clone, Debug)]
pub struct Part {
    pub array: usize,
    /// 0 for the main part.
    pub index: usize,
    /// What checkpoints call it.
    pub name: String,
    pub dtype: EntryType,
    pub shape: Vec<usize>,
    /// Where it lies in the workspace's memory. It is empty if a framework holds it.
    pub bytes: Range<usize>,
}

impl Part {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.dtype.size() * self.shape.iter().product::<usize>()
    }
}

/// A tensor's parts. `reserve` finds room for a number of bytes.
pub fn parts(tensor: &Tensor, arrays: &[Array], mut reserve: impl FnMut(usize) -> Range<usize>) -> Vec<Part> {
    let (spec, mut parts) = (&tensor.spec, Vec::new());
    let flat = ParamSpec { is_stack: false, ..spec.clone() };
    for (array, Array { name, level, format, role }) in arrays.iter().enumerate() {
        let Encoding { main, per_entry, extra, .. } = format.encoding();
        let extra = extra.map(|(extra, entry)| (extra.suffix(), entry));
        for (index, (suffix, entry)) in [("", main)].into_iter().chain(extra).enumerate() {
            let shape = match level {
                _ if (array <= Array::GRAD && index == 0) || *role == Role::Preview || role.is_scratch() => continue,
                _ if index == 1 && format.is_grouped() => vec![flat.own_rows(), flat.row_length().div_ceil(GROUP)],
                _ if per_entry > 1 => vec![flat.own_rows(), flat.row_length().div_ceil(per_entry)],
                Level::Element => spec.own_shape(),
                level => vec![tensor.items(*level)],
            };
            let part = Part { array, index, name: format!("{name}{suffix}"), dtype: entry, shape, bytes: 0..0 };
            parts.push(Part { bytes: reserve(part.len()), ..part });
        }
    }
    parts
}

/// What safetensors calls a type.
pub fn stored_type(entry: EntryType) -> Dtype {
    match entry {
        EntryType::Float(DType::F32) => Dtype::F32,
        EntryType::Float(DType::BF16) => Dtype::BF16,
        EntryType::Float(DType::F16) => Dtype::F16,
        EntryType::I16 => Dtype::I16,
        EntryType::I8 => Dtype::I8,
        EntryType::U8 => Dtype::U8,
    }
}
