//! One tile of a product: packing, the inner loop, and the rounding of the result.
//!
//! A panel of each operand is packed so that the inner loop reads it straight through. Each entry of a panel is a
//! *word*: an f32, or two bf16 that follow one another along the inner size. The loop keeps `ROWS` by `VECTORS` sums
//! in registers. Every sum takes its terms in [one order](crate::compiler::ir::Product), however the work is cut.

use std::ops::Range;

use crate::compiler::ir::DType;
use crate::runtime::exec::cpu::codec::{BF16, Codec, F16, Nearest, Parts, Single};
use crate::runtime::exec::cpu::lanes::{Lanes, in_lanes, vectors};
use crate::runtime::exec::matrices::{Gemm, Strided};

/// The longest side of a tile. Packing costs as much as one side, and the arithmetic as much as both multiplied.
pub const SIDE: usize = 512;
/// What every kernel's columns divide.
pub const WIDTH: usize = 32;
/// How much of the inner size is packed at once. A panel of the right operand then stays in the first-level cache.
const DEPTH: usize = 256;
/// The rows of the left operand that are packed at once, for the second-level cache. Every kernel's rows divide it.
const HEIGHT: usize = 96;

/// A row or a column of a tile, as the bits of f32, with room for padding.
pub type Line = [u32; SIDE + WIDTH];

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "it is reached through its address")] [u32; 16]);

/// One thread's packed operands and sums.
#[derive(Default)]
pub struct Scratch(Vec<CacheLine>);

impl Scratch {
    pub fn new() -> Self {
        Self(vec![CacheLine([0; 16]); (DEPTH * (HEIGHT + SIDE) + SIDE.next_multiple_of(HEIGHT) * SIDE) / 16])
    }

    fn parts(&mut self) -> [*mut u32; 3] {
        assert!(!self.0.is_empty(), "a plan with products has room for them");
        [0, DEPTH * HEIGHT, DEPTH * (HEIGHT + SIDE)].map(|start| self.0.as_mut_ptr().cast::<u32>().wrapping_add(start))
    }
}

/// A part of one product, with each matrix starting at that part.
pub struct Tile {
    pub gemm: Gemm,
    pub out: Strided,
    pub size: [usize; 2],
    /// Whether it lies on the diagonal of a result of which only the lower triangle is wanted.
    pub is_triangle: bool,
}

macro_rules! by_type {
    ($dtype:expr, $lanes:ty, $count:expr, $function:ident($($argument:expr),*)) => {{
        type Brain = Nearest<BF16>;
        type Half = Nearest<F16>;
        match $dtype {
            DType::F32 => in_lanes!($lanes, 0..$count, $function::<Single>($($argument),*)),
            DType::BF16 => in_lanes!($lanes, 0..$count, $function::<Brain>($($argument),*)),
            DType::F16 => in_lanes!($lanes, 0..$count, $function::<Half>($($argument),*)),
        }
    }};
}

/// Reads this many elements that lie side by side.
#[inline(always)]
pub unsafe fn decode<V: Lanes>(from: Strided, line: &mut [u32], count: usize) {
    #[inline(always)]
    unsafe fn run<V: Lanes, C: Codec>(range: Range<usize>, from: u64, to: *mut u32) {
        for at in vectors::<V>(range) {
            // SAFETY: the caller's promise.
            unsafe { C::load::<V>(Parts([from, 0]), at).store(to.add(at)) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { by_type!(from.dtype, V, count, run(from.address, line[..count].as_mut_ptr())) }
}

/// Rounds and writes them.
#[inline(always)]
pub unsafe fn encode<V: Lanes>(line: &[u32], to: Strided) {
    #[inline(always)]
    unsafe fn run<V: Lanes, C: Codec>(range: Range<usize>, from: *const u32, to: u64) {
        for at in vectors::<V>(range) {
            // SAFETY: the caller's promise.
            unsafe { C::store::<V>(Parts([to, 0]), at, V::load(from.add(at)), V::int(0), &mut V::int(0)) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { by_type!(to.dtype, V, line.len(), run(line.as_ptr(), to.address)) }
}

/// How many words a line of this depth takes.
const fn words(depth: usize, is_paired: bool) -> usize {
    depth.div_ceil(2) * if is_paired { 1 } else { 2 }
}

/// Packs some rows of a matrix into panels of `width` rows, column after column. What is missing is 0.
#[inline(always)]
unsafe fn pack<V: Lanes, const PAIRED: bool>(
    from: Strided,
    [rows, depth]: [usize; 2],
    width: usize,
    to: *mut u32,
    [even, odd]: &mut [Line; 2],
) {
    let (panel, panels) = (words(depth, PAIRED) * width, rows.div_ceil(width));
    let put = |at: usize, pair: usize, even: u32, odd: u32| {
        // SAFETY: the caller has room for the panels.
        unsafe {
            if PAIRED {
                *to.add(at + pair * width) = even >> 16 | odd;
            } else {
                (*to.add(at + 2 * pair * width), *to.add(at + (2 * pair + 1) * width)) = (odd, even);
            }
        }
    };
    if from.steps[0] == 1 {
        [&mut *even, &mut *odd].into_iter().for_each(|line| line[rows..panels * width].fill(0));
        for pair in 0..depth.div_ceil(2) {
            // SAFETY: the caller's promise.
            unsafe {
                decode::<V>(from.from(0, [0, 2 * pair]), even, rows);
                if 2 * pair + 1 < depth { decode::<V>(from.from(0, [0, 2 * pair + 1]), odd, rows) } else { odd.fill(0) }
            }
            for (n, (even, odd)) in even.chunks_exact(width).zip(odd.chunks_exact(width)).take(panels).enumerate() {
                (0..width).for_each(|lane| put(n * panel + lane, pair, even[lane], odd[lane]));
            }
        }
        return;
    }
    even[depth] = 0;
    for row in 0..panels * width {
        // SAFETY: the caller's promise.
        unsafe { if row < rows { decode::<V>(from.from(0, [row, 0]), even, depth) } else { even[..depth].fill(0) } };
        let at = row / width * panel + row % width;
        even.as_chunks().0[..depth.div_ceil(2)]
            .iter()
            .enumerate()
            .for_each(|(pair, &[even, odd])| put(at, pair, even, odd));
    }
}

/// Adds the product of two panels to their sums.
#[inline(always)]
unsafe fn multiply<V: Lanes, const ROWS: usize, const VECTORS: usize, const PAIRED: bool>(
    [left, right]: [*const u32; 2],
    words: usize,
    sums: *mut u32,
    is_first: bool,
) {
    // SAFETY: the caller's promise.
    unsafe {
        let mut held = [[V::int(0); VECTORS]; ROWS];
        for (n, sum) in held.as_flattened_mut().iter_mut().enumerate().filter(|_| !is_first) {
            *sum = V::load(sums.add(n * V::COUNT));
        }
        for word in 0..words {
            let mut columns = [V::int(0); VECTORS];
            for (n, column) in columns.iter_mut().enumerate() {
                *column = V::load(right.add((word * VECTORS + n) * V::COUNT));
            }
            for (row, sums) in held.iter_mut().enumerate() {
                let a = V::int(*left.add(word * ROWS + row));
                for (sum, &b) in sums.iter_mut().zip(&columns) {
                    *sum = if PAIRED { sum.add_pair_products(a, b) } else { a.mul_add(b, *sum) };
                }
            }
        }
        for (n, sum) in held.as_flattened().iter().enumerate() {
            sum.store(sums.add(n * V::COUNT));
        }
    }
}

/// Computes a tile.
///
/// # Safety
///
/// Its matrices must be live, nothing may be writing its operands, and its result must be this thread's alone. With
/// `PAIRED` the operands must be bf16.
#[inline(always)]
pub unsafe fn tile<V: Lanes, const ROWS: usize, const VECTORS: usize, const PAIRED: bool>(
    tile: &Tile,
    scratch: &mut Scratch,
) {
    let &Tile { gemm: Gemm { a, b, addend, depth, alpha, beta }, out, size: [rows, columns], is_triangle } = tile;
    let ([left, right, sums], width) = (scratch.parts(), VECTORS * V::COUNT);
    // The sums of each call of `multiply` lie together, and those under one another follow one another.
    let sums_at = |row: usize, column: usize| sums.wrapping_add(column * rows.next_multiple_of(ROWS) + row * width);
    let wanted = |row: usize| if is_triangle { columns.min(row + 1) } else { columns };
    let mut lines = [[0; SIDE + WIDTH]; 2];
    // Parts of equal depth leave no short one at the end.
    let part = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(2);
    // SAFETY: the caller's promise, and the scratch has room for the largest tile.
    unsafe {
        for k in (0..depth).step_by(part) {
            let depth = part.min(depth - k);
            let words = words(depth, PAIRED);
            pack::<V, PAIRED>(b.from(0, [k, 0]).transposed(), [columns, depth], width, right, &mut lines);
            for top in (0..rows).step_by(HEIGHT) {
                let end = rows.min(top + HEIGHT);
                pack::<V, PAIRED>(a.from(0, [top, k]), [end - top, depth], ROWS, left, &mut lines);
                for column in (0..columns).step_by(width) {
                    for row in (top..end).step_by(ROWS).filter(|row| column < wanted(row + ROWS - 1)) {
                        let panels =
                            [left.add((row - top) * words), right.add(column * words)].map(|panel| panel.cast_const());
                        multiply::<V, ROWS, VECTORS, PAIRED>(panels, words, sums_at(row, column), k == 0);
                    }
                }
            }
        }
        let [results, added] = &mut lines;
        for row in 0..rows {
            let count = wanted(row);
            if let Some(addend) = addend {
                decode::<V>(addend.from(0, [row, 0]), added, count);
            }
            for at in (0..count).step_by(V::COUNT) {
                let value = V::load(sums_at(row, at / width * width).add(at % width)).mul(alpha);
                let value = if addend.is_some() { V::load(added.as_ptr().add(at)).mul_add(beta, value) } else { value };
                value.store(results.as_mut_ptr().add(at));
            }
            encode::<V>(&results[..count], out.from(0, [row, 0]));
        }
    }
}
