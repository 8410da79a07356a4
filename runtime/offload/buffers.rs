//! The pinned host memory that a tensor's weights and gradient are copied to.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::link::Span;
use crate::Result;
use crate::compiler::front::{StepMode, Tensor};
use crate::compiler::ir::DType;
use crate::runtime::device::Device;
use crate::runtime::device::memory::{ALIGN, Memory};
use crate::runtime::exec::cpu::Pool;
use crate::runtime::layout::footprint::host_buffers;

/// Elements that are added at a time, and in one thread's job.
const TILE: usize = 1024;
const JOB: usize = 64 * TILE;

/// One tensor's.
#[derive(Clone, Copy)]
pub struct Buffers {
    pub weights: Span,
    pub grad: Span,
    /// For its preview, and before that for a gradient that is to be added to `grad`.
    pub spare: u64,
    grad_type: DType,
}

/// Allocates every tensor's buffers in one block.
pub fn allocate(device: &Device, mode: StepMode, tensors: &[Tensor]) -> Result<(Memory, Vec<Buffers>)> {
    let sizes =
        |Tensor { spec, .. }: &Tensor| host_buffers(mode, spec.dtype, spec.grad).map(|size| size * spec.elements());
    let memory = Memory::pinned(device, tensors.iter().flat_map(sizes).map(|len| len.next_multiple_of(ALIGN)).sum())?;
    let mut next = memory.address();
    let place = |tensor: &Tensor| {
        let [weights, grad, spare] = sizes(tensor).map(|len| {
            let address = next;
            next += len.next_multiple_of(ALIGN) as u64;
            Span { address, len }
        });
        Buffers { weights, grad, spare: spare.address, grad_type: tensor.spec.grad }
    };
    let buffers = tensors.iter().map(place).collect();
    Ok((memory, buffers))
}

impl Buffers {
    /// Adds the spare buffer to the gradient in the gradient's own type, as autograd does.
    ///
    /// # Safety
    ///
    /// Nothing else may be using either.
    pub unsafe fn add_spare(self, pool: &mut Pool) {
        let size = self.grad_type.size();
        pool.each((self.grad.len / size).div_ceil(JOB), &|_, job| {
            let (start, len) = (job * JOB * size, (JOB * size).min(self.grad.len - job * JOB * size));
            // SAFETY: the jobs are separate parts of the buffers.
            let (sums, terms) = unsafe {
                let sums = std::slice::from_raw_parts_mut((self.grad.address as usize + start) as *mut u8, len);
                (sums, Span { address: self.spare + start as u64, len }.bytes())
            };
            match self.grad_type {
                DType::F32 => add(bytemuck::cast_slice_mut(sums), bytemuck::cast_slice(terms)),
                DType::BF16 => add_halves::<bf16>(bytemuck::cast_slice_mut(sums), bytemuck::cast_slice(terms)),
                DType::F16 => add_halves::<f16>(bytemuck::cast_slice_mut(sums), bytemuck::cast_slice(terms)),
            }
        });
    }
}

fn add(sums: &mut [f32], terms: &[f32]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
}

fn add_halves<T>(sums: &mut [T], terms: &[T])
where
    [T]: HalfFloatSliceExt,
{
    let (mut wide_sums, mut wide_terms) = ([0.0; TILE], [0.0; TILE]);
    for (sums, terms) in sums.chunks_mut(TILE).zip(terms.chunks(TILE)) {
        let (wide_sums, wide_terms) = (&mut wide_sums[..sums.len()], &mut wide_terms[..sums.len()]);
        sums.convert_to_f32_slice(wide_sums);
        terms.convert_to_f32_slice(wide_terms);
        add(wide_sums, wide_terms);
        sums.convert_from_f32_slice(wide_sums);
    }
}
