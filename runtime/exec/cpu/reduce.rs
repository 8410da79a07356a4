//! The kernels that reduce a tile.

use std::ops::Range;

use super::kernels::{Kernel, Tile, Values};
use super::lanes::{Lanes, in_lanes, vectors};
use crate::compiler::back::tiles::TileOp;
use crate::compiler::ir::Reduction;

/// Independent sums, which hide the latency of an addition. Every instruction set has as many, and so the same bits.
const SUMS: usize = 32;
const QUARTER: usize = SUMS / 4;

/// The reductions of one value, under way.
#[derive(Clone, Copy, Default)]
pub struct Partial {
    sum: f64,
    squares: f64,
    /// The bits of the largest magnitude. They are ordered as magnitudes are, with NaN last.
    peak: u32,
}

impl Partial {
    pub fn result(&self, kind: Reduction) -> f64 {
        match kind {
            Reduction::Sum => self.sum,
            Reduction::SumSquares => self.squares,
            Reduction::AbsMax | Reduction::Bound => f32::from_bits(self.peak).into(),
        }
    }
}

#[inline(always)]
fn take<V: Lanes, const SQUARES: bool>(sum: V, value: V) -> V {
    if SQUARES { value.mul_add(value, sum) } else { sum.add(value) }
}

/// Adds up the values or their squares in f32 lanes, and finds the bits of their largest magnitude.
#[inline(always)]
unsafe fn measure<V: Lanes, const SQUARES: bool>(values: Values, tile: &Tile<'_>) -> (f64, u32) {
    let (whole, mut ahead) = (tile.length / SUMS, tile.ahead::<1>());
    let (mut lanes, mut peaks, mut sums) = ([V::int(0); SUMS], V::int(0), [0_u32; SUMS]);
    // SAFETY: all of these elements are the tile's, and the vectors that are used have `SUMS` lanes together.
    unsafe {
        for chunk in 0..whole {
            for (n, sum) in lanes[..SUMS / V::COUNT].iter_mut().enumerate() {
                ahead.fetch::<V>();
                let value = values.get(chunk * SUMS + n * V::COUNT);
                (*sum, peaks) = (take::<V, SQUARES>(*sum, value), peaks.max_signed(value.abs()));
            }
        }
        for (n, sum) in lanes[..SUMS / V::COUNT].iter().enumerate() {
            sum.store(sums.as_mut_ptr().add(n * V::COUNT));
        }
        let mut peak = peaks.largest();
        in_lanes!(V, whole * SUMS..tile.length, take_rest::<SQUARES>(values, &mut sums, &mut peak));
        (total(bytemuck::cast(sums)).into(), peak as u32)
    }
}

/// Takes in the elements after the last whole chunk, each in the lane that it would have in one.
#[inline(always)]
unsafe fn take_rest<V: Lanes, const SQUARES: bool>(
    range: Range<usize>,
    values: Values,
    sums: &mut [u32; SUMS],
    peak: &mut i32,
) {
    for at in vectors::<V>(range) {
        // SAFETY: the elements are the tile's, and a vector starts at a multiple of its length, which divides `SUMS`.
        unsafe {
            let (value, sum) = (values.get::<V>(at), sums.as_mut_ptr().add(at % SUMS));
            take::<V, SQUARES>(V::load(sum), value).store(sum);
            *peak = value.abs().largest().max(*peak);
        }
    }
}

/// Adds lanes in pairs, half of them at a time.
#[inline(always)]
fn total(lanes: [f32; SUMS]) -> f32 {
    let mut quarter = [0.0; QUARTER];
    for n in 0..QUARTER {
        quarter[n] = (lanes[n] + lanes[n + QUARTER]) + (lanes[n + 2 * QUARTER] + lanes[n + 3 * QUARTER]);
    }
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(quarter);
    ((a + e) + (c + g)) + ((b + f) + (d + h))
}

pub struct Sum;

impl Kernel for Sum {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Sum(x, partial) = *op else { return };
        // SAFETY: the caller's promise.
        let ((sum, _), values) = unsafe { (measure::<V, false>(tile.values(x), tile), tile.input(x)) };
        // The lanes may overflow where an f64 does not.
        tile.partials[partial].sum += if sum.is_finite() { sum } else { values.iter().copied().map(f64::from).sum() };
    }
}

pub struct Norms;

impl Kernel for Norms {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Norms(x, partial) = *op else { return };
        // SAFETY: the caller's promise.
        let ((squares, peak), values) = unsafe { (measure::<V, true>(tile.values(x), tile), tile.input(x)) };
        let partial = &mut tile.partials[partial];
        partial.peak = partial.peak.max(peak);
        // Between these, f32 holds the sum, and every square that matters to it.
        partial.squares += if peak == 0 || (1e-12..1e17).contains(&f32::from_bits(peak)) {
            squares
        } else {
            values.iter().fold(0.0, |sum, &x| Reduction::SumSquares.step(sum, x.into()))
        };
    }
}

/// Takes each element into its column's f64, which has room for any square.
pub struct Columns;

impl Kernel for Columns {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Columns(x, kind, array) = *op else { return };
        let first = tile.parts[array][0].wrapping_add(8 * tile.start as u64) as *mut f64;
        // SAFETY: the caller's promise. The array's address has been moved to suit the piece.
        let (values, results) = unsafe { (tile.input(x), std::slice::from_raw_parts_mut(first, tile.length)) };
        let each = results.iter_mut().zip(values);
        match kind {
            Reduction::Sum => each.for_each(|(result, &x)| *result = Reduction::Sum.step(*result, x.into())),
            Reduction::SumSquares => {
                each.for_each(|(result, &x)| *result = Reduction::SumSquares.step(*result, x.into()))
            }
            _ => each.for_each(|(result, &x)| *result = Reduction::AbsMax.step(*result, x.into())),
        }
    }
}
