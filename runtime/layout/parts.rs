//! The parts that a tensor's state is stored in: their names, types and shapes.

use std::ops::Range;

use safetensors::Dtype;

use crate::compiler::front::Tensor;
use crate::compiler::ir::{Array, DType, Format, GROUP, Level};

/// The main or the extra part of one of a tensor's arrays. The parameter's and the gradient's own
/// elements are none.
#[derive(Clone, Debug)]
pub struct Part {
    pub array: usize,
    /// 0 for the main part.
    pub index: usize,
    /// What checkpoints call it.
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// Where it lies in the workspace's memory. It is empty if a framework holds it.
    pub bytes: Range<usize>,
}

/// The name's ending and the type of a format's two parts.
fn kinds(format: Format) -> [(&'static str, Dtype); 2] {
    match format {
        Format::Plain(dtype) | Format::Stochastic(dtype) => [("", stored_type(dtype)); 2],
        Format::Split16(dtype) => [("", stored_type(dtype)), (".remainder", Dtype::I16)],
        Format::Split8(dtype) => [("", stored_type(dtype)), (".remainder", Dtype::I8)],
        Format::Int8 => [("", Dtype::I8), (".scale", Dtype::BF16)],
        Format::Root8 => [("", Dtype::U8), (".scale", Dtype::BF16)],
    }
}

/// A tensor's parts. `reserve` finds room for a number of bytes.
pub fn parts(tensor: &Tensor, arrays: &[Array], mut reserve: impl FnMut(usize) -> Range<usize>) -> Vec<Part> {
    let (spec, mut parts) = (&tensor.spec, Vec::new());
    for (array, Array { name, level, format }) in arrays.iter().enumerate() {
        for (index, (size, (ending, dtype))) in format.sizes().into_iter().zip(kinds(*format)).enumerate() {
            let shape = match level {
                _ if size == 0 || (array <= Array::GRAD && index == 0) => continue,
                _ if index == 1 && format.is_grouped() => vec![spec.own_rows(), spec.row_length().div_ceil(GROUP)],
                Level::Element => spec.own_shape(),
                level => vec![tensor.items(*level)],
            };
            let bytes = reserve(size * shape.iter().product::<usize>());
            parts.push(Part { array, index, name: format!("{name}{ending}"), dtype, shape, bytes });
        }
    }
    parts
}

/// What safetensors calls a type.
pub fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::BF16 => Dtype::BF16,
        DType::F16 => Dtype::F16,
    }
}
