//! The kernels of the formats whose elements share a scale in groups.
//!
//! A row's last group may be short, and a tile may span rows. So each kernel first gives every element a copy of its
//! group's scale, and then takes the whole tile in one loop, which knows nothing of rows.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::codec::Parts;
use super::codings::Coding;
use super::kernels::{HEAVY, Kernel, TILE, Tile, Values};
use super::lanes::{Lanes, One, WIDEST, in_lanes, vectors};
use super::noise::Noise;
use crate::compiler::back::tiles::{Access, TileOp};
use crate::compiler::ir::GROUP;

/// A value for each element or group of a tile, with room for a vector that runs over.
#[repr(align(64))]
struct Room<T>(MaybeUninit<[T; TILE + GROUP]>);

impl<T> Room<T> {
    #[inline(always)]
    fn new() -> Self {
        Self(MaybeUninit::uninit())
    }

    #[inline(always)]
    fn start(&mut self) -> *mut T {
        self.0.as_mut_ptr().cast()
    }
}

/// Runs a body for the part of each row that lies in a tile.
macro_rules! each_row {
    ($tile:expr, |$range:ident| $body:expr) => {{
        let (mut start, mut end, row, length) = (0, $tile.row - $tile.column, $tile.row, $tile.length);
        while start < length {
            let $range = start..end.min(length);
            $body;
            (start, end) = (end, end + row);
        }
    }};
}

/// Runs a body for each group of a tile. For whole ones the compiler sees their length, and unrolls it.
macro_rules! each_group {
    ($tile:expr, |$group:ident, $at:ident, $length:ident| $body:expr) => {{
        let mut $group = 0;
        each_row!($tile, |row| {
            let mut $at = row.start;
            while $at + GROUP <= row.end {
                let $length = GROUP;
                $body;
                ($group, $at) = ($group + 1, $at + GROUP);
            }
            if $at < row.end {
                let $length = row.end - $at;
                $body;
                $group += 1;
            }
        });
        $group
    }};
}

/// Writes a value for each element of a group, and perhaps over the start of the next.
#[inline(always)]
unsafe fn spread<V: Lanes>(bits: u32, to: *mut u32, length: usize) {
    for at in vectors::<V>(0..if V::COUNT == 1 { length } else { GROUP }) {
        // SAFETY: the caller's promise.
        unsafe { V::int(bits).store(to.add(at)) };
    }
}

/// Decodes an array.
pub struct Load<C>(PhantomData<C>);

impl<C: Coding> Kernel for Load<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Load(to, access) = *op else { return };
        let (parts, mut units, mut unpacked) = (tile.parts(access), Room::<u32>::new(), Room::<u8>::new());
        let (units, codes) = (units.start(), if C::IS_PACKED { unpacked.start() } else { parts.entry(0, 0) });
        // SAFETY: the caller's promise, and a tile of a grouped format fits in a room.
        unsafe {
            each_group!(tile, |group, at, length| {
                let unit = C::unit(One::load::<u16>(parts.entry(1, group)).shl(16));
                spread::<V>(unit.0, units.add(at), length)
            });
            if C::IS_PACKED {
                repack::<V, false>(tile, parts, codes);
            }
            in_lanes!(V, 0..tile.length, decode::<C>(tile, codes.cast(), units, tile.values(to)));
        }
    }
}

#[inline(always)]
unsafe fn decode<V: Lanes, C: Coding>(
    range: Range<usize>,
    tile: &Tile<'_>,
    codes: *const C::Code,
    units: *const u32,
    out: Values,
) {
    let mut ahead = tile.ahead::<1>();
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { out.set(at, C::decode(V::load(codes.add(at)), V::load(units.add(at)))) };
    }
}

/// Encodes an array.
pub struct Store<C>(PhantomData<C>);

impl<C: Coding> Kernel for Store<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Store(x, access) = *op else { return };
        let (parts, values, mut unpacked) = (tile.parts(access), tile.values(x), Room::<u8>::new());
        let codes = if C::IS_PACKED { unpacked.start() } else { parts.entry(0, 0) };
        let (mut scales, mut of_groups, mut factors) = (Room::<u16>::new(), Room::<u32>::new(), Room::<u32>::new());
        let (scales, of_groups, factors) = (scales.start(), of_groups.start(), factors.start());
        // SAFETY: the caller's promise, and a tile of a grouped format fits in a room.
        unsafe {
            // As many groups as there are lanes get their scales at once.
            let mut sizes = [V::int(0); WIDEST];
            let count = each_group!(tile, |group, at, length| {
                sizes[group % V::COUNT] = largest::<V, C>(values, at, length, tile.length);
                if (group + 1) % V::COUNT == 0 {
                    scale::<V, C>(&sizes, scales.add(group + 1 - V::COUNT), of_groups.add(group + 1 - V::COUNT));
                }
            });
            if let first = count - count % V::COUNT
                && first < count
            {
                scale::<V, C>(&sizes, scales.add(first), of_groups.add(first));
            }
            each_group!(tile, |group, at, length| {
                *parts.entry(1, group) = *scales.add(group);
                spread::<V>(*of_groups.add(group), factors.add(at), length)
            });
            in_lanes!(V, 0..tile.length, encode::<C>(tile, access, values, factors, codes));
            if C::IS_PACKED {
                repack::<V, true>(tile, parts, codes);
            }
        }
    }
}

/// Lanes, the largest of which is the largest size in a group. It reads nothing from `end` on.
#[inline(always)]
unsafe fn largest<V: Lanes, C: Coding>(values: Values, start: usize, length: usize, end: usize) -> V {
    let (mut lanes, rest) = (V::int(0), start + length - length % V::COUNT..start + length);
    // SAFETY: all of these elements are the tile's.
    unsafe {
        for at in vectors::<V>(start..rest.start) {
            lanes = lanes.max_signed(C::size(values.get::<V>(at)));
        }
        if !rest.is_empty() && rest.start + V::COUNT <= end {
            let sizes = C::size(values.get::<V>(rest.start));
            return lanes.max_signed(V::indices().if_below(rest.len() as u32, sizes, 0));
        }
        for at in rest {
            lanes = lanes.max_signed(C::size(values.get::<One>(at)).0);
        }
    }
    lanes
}

/// Writes a scale and a factor for each lane, from what [`largest`] has given for as many groups.
#[inline(always)]
unsafe fn scale<V: Lanes, C: Coding>(sizes: &[V; WIDEST], scales: *mut u16, factors: *mut u32) {
    let (mut sizes, mut count) = (*sizes, V::COUNT);
    while count > 1 {
        count /= 2;
        for n in 0..count {
            sizes[n] = sizes[2 * n].largest_of_pairs(sizes[2 * n + 1]);
        }
    }
    let scale = C::scale(sizes[0]);
    // SAFETY: the caller's promise.
    unsafe {
        scale.shr(16).store(scales);
        C::factor(scale).store(factors);
    }
}

#[inline(always)]
unsafe fn encode<V: Lanes, C: Coding>(
    range: Range<usize>,
    tile: &Tile<'_>,
    access: Access,
    values: Values,
    factors: *const u32,
    codes: *mut u8,
) {
    let (mut noise, mut ahead) = (Noise::<V>::new(tile.seed(access.key), range.start), tile.ahead::<HEAVY>());
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { C::encode(values.get(at), V::load(factors.add(at)), noise.draw()).store(codes.add(at)) };
    }
}

/// Moves a tile's codes between an array, which has two in a byte, and room with a byte for each.
#[inline(always)]
unsafe fn repack<V: Lanes, const STORES: bool>(tile: &Tile<'_>, parts: Parts, codes: *mut u8) {
    let mut bytes = parts.entry::<u8>(0, 0);
    // SAFETY: the promise made to the kernel.
    unsafe {
        if tile.row.is_multiple_of(2) {
            return in_lanes!(V, 0..tile.length / 2, pairs::<STORES>(bytes, codes.cast()));
        }
        each_row!(tile, |row| {
            in_lanes!(V, 0..row.len() / 2, pairs::<STORES>(bytes, codes.add(row.start).cast()));
            let (byte, code) = (bytes.add(row.len() / 2), codes.add(row.end - 1));
            match row.len() % 2 {
                0 => {}
                _ if STORES => *byte = *code & 0xf,
                _ => *code = *byte & 0xf,
            }
            bytes = bytes.add(row.len().div_ceil(2))
        });
    }
}

#[inline(always)]
unsafe fn pairs<V: Lanes, const STORES: bool>(range: Range<usize>, bytes: *mut u8, pairs: *mut u16) {
    for at in vectors::<V>(range) {
        // SAFETY: the promise made to the kernel.
        unsafe {
            if STORES {
                let pair = V::load(pairs.add(at)).and(0x0f0f);
                pair.or(pair.shr(4)).store(bytes.add(at));
            } else {
                let byte = V::load(bytes.add(at));
                byte.or(byte.shl(4)).and(0x0f0f).store(pairs.add(at));
            }
        }
    }
}
