//! Queues operations on matrices: products through cuBLAS or the tile kernel, and the copies that go with them.

use std::sync::Arc;

use crate::Result;
use crate::compiler::back::abi::{Matrices, Sizes};
use crate::compiler::back::cuda;
use crate::compiler::front::Products;
use crate::compiler::ir::DType;
use crate::runtime::device::cuda::{Context, Cublas, CublasMatrices, Function, Module};
use crate::runtime::device::memory::Memory;
use crate::runtime::device::{Device, Stream};
use crate::runtime::exec::matrices::{Gemm, Operation, Source, Strided};

/// As in `templates/products.cu.j2`.
const THREADS: usize = 256;
const TILE: usize = 64;

pub struct Multiplier {
    /// With its workspace, which comes first because freeing it waits for the queued work.
    cublas: Option<(Memory, Cublas)>,
    product: Function,
    copy: Function,
}

impl Multiplier {
    pub fn new(device: &Device, context: &Arc<Context>, choice: Products) -> Result<Self> {
        let cublas = match choice {
            Products::Tiles => None,
            Products::Auto => Cublas::new(context).ok(),
            Products::Cublas => Some(Cublas::new(context)?),
        };
        let cublas =
            cublas.map(|cublas| Memory::new(device, Cublas::WORKSPACE).map(|memory| (memory, cublas))).transpose()?;
        let module = Module::new(context, &cuda::products())?;
        Ok(Self { cublas, product: module.function("product")?, copy: module.function("copy")? })
    }

    /// # Safety
    ///
    /// There must be this many of each of the matrices on the device, and the stream must be a live one there.
    pub unsafe fn queue(&self, operation: Operation, count: usize, stream: Stream) -> Result<()> {
        let Operation { source, out, size, is_mirrored } = operation;
        let launch = |function: &Function, operands: &[Option<Strided>], sizes: Sizes| {
            let mut values = [Matrices::default(); 4];
            values.iter_mut().zip(operands).for_each(|(value, operand)| *value = operand.map_or(*value, for_kernel));
            let mut arguments = [(&raw const sizes).cast(); 5];
            (0..operands.len()).for_each(|n| arguments[n] = (&raw const values[n]).cast());
            let blocks = count * size[0].div_ceil(TILE) * size[1].div_ceil(TILE);
            // SAFETY: the caller's promise, and these are the kernel's arguments.
            unsafe { function.launch([blocks, THREADS], &mut arguments[..=operands.len()], stream) }
        };
        let [rows, columns] = size.map(|size| size as u32);
        let sizes = Sizes { rows, columns, is_mirrored: is_mirrored.into(), ..Sizes::default() };
        let Gemm { a, b, addend, depth, alpha, beta } = match source {
            Source::Identity => return launch(&self.copy, &[None, Some(out)], sizes),
            Source::Copy(from) => return launch(&self.copy, &[Some(from), Some(out)], sizes),
            Source::Product(gemm) => gemm,
        };
        let Some((workspace, cublas)) = self.cublas.as_ref().filter(|(_, cublas)| cublas.takes(a.dtype)) else {
            let sizes = Sizes { depth: depth as u32, alpha: alpha.into(), beta: beta.into(), ..sizes };
            return launch(&self.product, &[Some(a), Some(b), addend, Some(out)], sizes);
        };
        if addend.is_some() {
            launch(&self.copy, &[addend, Some(out)], Sizes { is_mirrored: 0, ..sizes })?;
        }
        // cuBLAS goes by columns, so to it the result is the transpose.
        let [m, n] = size;
        let matrices =
            [(b, [n, depth]), (a, [depth, m]), (out, [n, m])].map(|(x, size)| for_cublas(x.transposed(), size));
        let factors = [alpha, if addend.is_some() { beta } else { 0.0 }];
        // SAFETY: the caller's promise.
        unsafe { cublas.multiply(matrices, [n, m, depth, count], factors, workspace.address(), stream)? };
        if is_mirrored { launch(&self.copy, &[Some(out), Some(out)], sizes) } else { Ok(()) }
    }
}

fn for_kernel(Strided { address, dtype, stride, steps }: Strided) -> Matrices {
    let dtype = match dtype {
        DType::F32 => 0,
        DType::BF16 => 1,
        DType::F16 => 2,
    };
    Matrices { address, stride: stride as u64, down: steps[0] as u64, across: steps[1] as u64, dtype }
}

fn for_cublas(
    Strided { address, dtype, stride, steps: [down, across] }: Strided,
    [rows, _]: [usize; 2],
) -> CublasMatrices {
    // With both steps 1 it is a single row or column, and a column must not be given a leading size of 1.
    let is_transposed = down != 1;
    let leading = if is_transposed { down } else { across.max(rows) };
    CublasMatrices { address, dtype, is_transposed, leading, stride: stride / dtype.size() }
}
