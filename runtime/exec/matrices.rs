//! A plan's steps on matrices, with their addresses and sizes in one wave. Both back ends start from here.

use super::{Collective, Exchange};
use crate::Result;
use crate::compiler::ir::{DType, EntryType, MatrixOp, Role};
use crate::compiler::plan::{Layout, MatrixStep, Products};
use crate::runtime::layout::waves::{Batch, Wave, Waves};

/// Evenly spaced matrices.
#[derive(Clone, Copy, Debug)]
pub struct Strided {
    pub address: u64,
    pub dtype: DType,
    /// Bytes from one to the next.
    pub stride: usize,
    /// Elements from one row to the next, and from one column to the next. One of the two is 1.
    pub steps: [usize; 2],
}

impl Strided {
    pub fn transposed(self) -> Self {
        Self { steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// The same from an element of one of them.
    pub fn from(self, matrix: usize, [row, column]: [usize; 2]) -> Self {
        let offset = matrix * self.stride + (row * self.steps[0] + column * self.steps[1]) * self.dtype.size();
        Self { address: self.address + offset as u64, ..self }
    }
}

/// `alpha * (a @ b) + beta * addend`
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub a: Strided,
    pub b: Strided,
    pub addend: Option<Strided>,
    pub depth: usize,
    pub alpha: f32,
    pub beta: f32,
}

/// What a result is made from.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Product(Gemm),
    Copy(Strided),
    Identity,
}

/// One step for one batch. The result lies row by row.
#[derive(Clone, Copy, Debug)]
pub struct Operation {
    pub source: Source,
    pub out: Strided,
    pub size: [usize; 2],
    pub is_mirrored: bool,
}

impl Operation {
    fn new(op: MatrixOp, to: usize, operands: &[usize], batch: &Batch, layout: &Layout, arena: u64) -> Self {
        let Role::Matrix(domain) = layout.arrays[to].role else { unreachable!("a step sets a matrix") };
        let size = domain.size(batch.size);
        let strided = |array: usize, steps| {
            let EntryType::Float(dtype) = layout.arrays[array].format.encoding().main else {
                unreachable!("a matrix is plain")
            };
            let [start, stride] = batch.arrays[array];
            Strided { address: arena + start as u64, dtype, stride, steps }
        };
        let by_rows = |array| strided(array, [size[1], 1]);
        let (source, is_mirrored) = match op {
            MatrixOp::Identity(_) => (Source::Identity, false),
            MatrixOp::Transpose => (Source::Copy(by_rows(operands[0]).transposed()), false),
            MatrixOp::Mirror => (Source::Copy(by_rows(operands[0])), true),
            MatrixOp::Product(product) => {
                let [left, right, result] = product.strides(batch.size);
                let (a, b) = (strided(operands[0], left), strided(operands[1], right));
                // A result that lies transposed is the product of the transposes, in the other order.
                let is_transposed = result != [size[1], 1] || [0, 2].map(|n| product.dims[n].of(batch.size)) != size;
                let (a, b) = if is_transposed { (b.transposed(), a.transposed()) } else { (a, b) };
                let ([alpha, beta], depth) = (product.factors.map(f32::from_bits), product.dims[1].of(batch.size));
                let addend = operands.get(2).copied().map(by_rows);
                (Source::Product(Gemm { a, b, addend, depth, alpha, beta }), product.is_mirrored)
            }
        };
        Self { source, out: by_rows(to), size, is_mirrored }
    }
}

/// Runs a phase of products on a wave. `compute` is given each operation, its batch and its variant's part of the phase.
pub fn run(
    variants: &[Products],
    layouts: &[Layout],
    (waves, wave): (&Waves, &Wave),
    exchange: Exchange<'_>,
    mut compute: impl FnMut(Operation, &Batch, &Products) -> Result<()>,
) -> Result<()> {
    for (variant, products) in variants.iter().enumerate() {
        for step in &products.steps {
            let route = |array: &usize| wave.routes.get(&(variant, *array));
            match step {
                MatrixStep::Gather(array) => {
                    route(array).map_or(Ok(()), |way| exchange(Collective::AllToAll(&way.shards, &way.blocks)))?
                }
                MatrixStep::Scatter(array) => {
                    route(array).map_or(Ok(()), |way| exchange(Collective::AllToAll(&way.blocks, &way.shards)))?
                }
                MatrixStep::Compute(op, to, operands) => {
                    for batch in wave.batches.iter().filter(|batch| batch.variant == variant) {
                        compute(
                            Operation::new(*op, *to, operands, batch, &layouts[variant], waves.address),
                            batch,
                            products,
                        )?;
                    }
                }
            }
        }
    }
    Ok(())
}
