//! The 8-bit formats, whose elements share a scale in groups.
//!
//! A code is a square root: it stands for `(code * scale / most)^2`, with the code's sign, where `most`
//! is 127 if it has one and else 255. That spends most codes on small values, and needs no division to
//! decode. Codes are rounded stochastically, such that the decoded value is unbiased.

use std::marker::PhantomData;
use std::ops::Range;

use super::codec::{BF16, Half, Parts, SIGN};
use super::kernels::{Ahead, HEAVY, Kernel, Tile, Values};
use super::lanes::{LaneElement, Lanes, One, in_lanes, vectors};
use super::noise::{Noise, Seed};
use crate::compiler::back::tiles::TileOp;
use crate::compiler::ir::GROUP;

/// Adding this rounds a small number to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// The bf16 bits of the least and the largest scale, 2^-54 and 2^64, within which nothing overflows.
const SCALES: (u32, u32) = (0x2480, 0x5f80);

#[inline(always)]
fn most<Code: LaneElement>() -> f32 {
    if Code::SIGNED { 127.0 } else { 255.0 }
}

#[inline(always)]
fn size<V: Lanes, Code: LaneElement>(value: V) -> V {
    if Code::SIGNED { value.abs() } else { value.max(0.0) }
}

/// Runs a body for each group of `$length` elements. For whole ones the compiler sees their length, and unrolls it.
macro_rules! each_group {
    ($length:expr, |$group:ident, $range:ident| $body:expr) => {
        for $group in 0..$length / GROUP {
            let $range = $group * GROUP..$group * GROUP + GROUP;
            $body;
        }
        if !$length.is_multiple_of(GROUP) {
            let ($group, $range) = ($length / GROUP, $length / GROUP * GROUP..$length);
            $body;
        }
    };
}

/// Decodes codes of this type.
pub struct Load<Code>(PhantomData<Code>);

impl<Code: LaneElement> Kernel for Load<Code> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Load(to, access) = *op else { return };
        let (parts, out, length, mut ahead) = (tile.parts(access), tile.values(to), tile.length, tile.ahead());
        // SAFETY: the caller's promise.
        unsafe {
            each_group!(length, |group, range| {
                let unit = BF16::widen(*parts.entry(1, group)) * (1.0 / most::<Code>());
                in_lanes!(V, range, decode::<Code>(parts, unit, out, &mut ahead))
            });
        }
    }
}

#[inline(always)]
unsafe fn decode<V: Lanes, Code: LaneElement>(
    range: Range<usize>,
    parts: Parts,
    unit: f32,
    out: Values,
    ahead: &mut Ahead,
) {
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe {
            let root = V::load::<Code>(parts.entry(0, at)).to_float().mul(unit);
            out.set(at, root.mul(if Code::SIGNED { root.abs() } else { root }));
        }
    }
}

/// Encodes codes of this type.
pub struct Store<Code>(PhantomData<Code>);

impl<Code: LaneElement> Kernel for Store<Code> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Store(x, access) = *op else { return };
        let (parts, values, length) = (tile.parts(access), tile.values(x), tile.length);
        let (seed, mut ahead) = (tile.seed(access.key), tile.ahead());
        // SAFETY: the caller's promise.
        unsafe {
            // All scales first, so that their square roots overlap. Each is that of the largest size, rounded up.
            each_group!(length, |group, range| {
                let mut largest = 0;
                in_lanes!(V, range, find_largest::<Code>(values, &mut largest));
                let root = One(largest as u32).sqrt().0;
                *parts.entry(1, group) = (root.wrapping_add(0xffff) >> 16).clamp(SCALES.0, SCALES.1) as u16;
            });
            each_group!(length, |group, range| {
                let per_unit = most::<Code>() / BF16::widen(*parts.entry(1, group));
                in_lanes!(V, range, encode::<Code>(values, per_unit * per_unit, parts, seed, &mut ahead))
            });
        }
    }
}

#[inline(always)]
unsafe fn find_largest<V: Lanes, Code: LaneElement>(range: Range<usize>, values: Values, largest: &mut i32) {
    let mut lanes = V::int(0);
    for at in vectors::<V>(range) {
        // SAFETY: the promise made to the kernel.
        lanes = lanes.max_signed(size::<V, Code>(unsafe { values.get(at) }));
    }
    *largest = lanes.largest().max(*largest);
}

#[inline(always)]
unsafe fn encode<V: Lanes, Code: LaneElement>(
    range: Range<usize>,
    values: Values,
    by: f32,
    parts: Parts,
    seed: Seed,
    ahead: &mut Ahead<HEAVY>,
) {
    let mut noise = Noise::<V>::new(seed, range.start);
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        let value: V = unsafe { values.get(at) };
        let square = size::<V, Code>(value).mul(by);
        // Every root under 1 is rounded down to 0, so the floor of 0.25 changes nothing but a GPU's speed.
        let below = square.max(0.25).sqrt().sub(0.5).add(ROUNDER).sub(ROUNDER);
        let (gap, excess) = (below.mul_add(2.0, 1.0), below.mul_add(below.xor(SIGN), square));
        let held = noise.fractions().mul(gap).if_less(excess, below.add(1.0), below).min(most::<Code>());
        // A second moment above 0 never gets the code 0, under which a first moment would make a huge update.
        let code = if Code::SIGNED { held.or(value.and(SIGN)) } else { V::int(0).if_less(value, held.max(1.0), held) };
        // SAFETY: likewise.
        unsafe { code.add(ROUNDER).store::<Code>(parts.entry(0, at)) };
    }
}
