//! The kernels of the formats whose elements share a scale in groups.
//!
//! A row's last group may be short, and a tile may span rows. Such a group is still taken in whole vectors: what those
//! write past its end, the next group writes again.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::codec::Parts;
use super::codings::Coding;
use super::kernels::{Ahead, HEAVY, Kernel, TILE, Tile, Values};
use super::lanes::{Lanes, One, WIDEST, in_lanes, vectors};
use super::noise::{Noise, Seed};
use crate::compiler::back::tiles::TileOp;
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
    ($tile:expr, |$group:ident| $body:expr) => {{
        let mut index = 0;
        each_row!($tile, |row| {
            let mut start = row.start;
            for _ in 0..row.len() / GROUP {
                let $group = Group { index, start, length: GROUP, room: GROUP };
                $body;
                (index, start) = (index + 1, start + GROUP);
            }
            if start < row.end {
                let $group = Group { index, start, length: row.len() % GROUP, room: $tile.length - start };
                $body;
                index += 1;
            }
        });
        index
    }};
}

/// Where a group lies in its tile, and for how many elements from its start the tile is known to go on.
#[derive(Clone, Copy)]
struct Group {
    index: usize,
    start: usize,
    length: usize,
    room: usize,
}

impl Group {
    /// The elements to work on, counted from its start: whole vectors, if there is room.
    #[inline(always)]
    fn padded<V: Lanes>(self) -> Range<usize> {
        0..self.length.next_multiple_of(V::COUNT).min(self.room)
    }
}

/// Decodes an array.
pub struct Load<C>(PhantomData<C>);

impl<C: Coding> Kernel for Load<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Load(to, access) = *op else { return };
        let (parts, out, mut ahead, mut unpacked) = (tile.parts(access), tile.values(to), tile.ahead(), Room::new());
        let codes = if C::IS_PACKED { unpacked.start() } else { parts.entry(0, 0) };
        // SAFETY: the caller's promise, and a tile of a grouped format fits in a room.
        unsafe {
            if C::IS_PACKED {
                repack::<V, false>(tile, parts, codes);
            }
            each_group!(tile, |group| {
                let unit = C::unit(One::load::<u16>(parts.entry(1, group.index)).shl(16));
                in_lanes!(V, group.padded::<V>(), decode::<C>(group.start, codes.cast(), unit.0, out, &mut ahead))
            });
        }
    }
}

#[inline(always)]
unsafe fn decode<V: Lanes, C: Coding>(
    range: Range<usize>,
    start: usize,
    codes: *const C::Code,
    unit: u32,
    out: Values,
    ahead: &mut Ahead,
) {
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { out.set(start + at, C::decode(V::load(codes.add(start + at)), V::int(unit))) };
    }
}

/// Encodes an array.
pub struct Store<C>(PhantomData<C>);

impl<C: Coding> Kernel for Store<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Store(x, access) = *op else { return };
        let (parts, values, seed, mut ahead) =
            (tile.parts(access), tile.values(x), tile.seed(access.key), tile.ahead());
        let (mut unpacked, mut scales, mut factors) = (Room::<u8>::new(), Room::<u16>::new(), Room::<u32>::new());
        let codes = if C::IS_PACKED { unpacked.start() } else { parts.entry(0, 0) };
        let (scales, factors) = (scales.start(), factors.start());
        // SAFETY: the caller's promise, and a tile of a grouped format fits in a room.
        unsafe {
            // As many groups as there are lanes get their scales at once.
            let mut sizes = [V::int(0); WIDEST];
            let count = each_group!(tile, |group| {
                let (lane, first) = (group.index % V::COUNT, group.index - group.index % V::COUNT);
                sizes[lane] = largest::<V, C>(values, group);
                if lane + 1 == V::COUNT {
                    scale::<V, C>(&sizes, scales.add(first), factors.add(first));
                }
            });
            if let first = count - count % V::COUNT
                && first < count
            {
                scale::<V, C>(&sizes, scales.add(first), factors.add(first));
            }
            each_group!(tile, |group| {
                parts.entry::<u16>(1, group.index).write_unaligned(*scales.add(group.index));
                let (start, factor) = (group.start, *factors.add(group.index));
                in_lanes!(V, group.padded::<V>(), encode::<C>(start, values, factor, seed, codes, &mut ahead))
            });
            if C::IS_PACKED {
                repack::<V, true>(tile, parts, codes);
            }
        }
    }
}

/// Lanes, the largest of which is the largest size in a group.
#[inline(always)]
unsafe fn largest<V: Lanes, C: Coding>(values: Values, Group { start, length, room, .. }: Group) -> V {
    let (mut lanes, whole) = (V::int(0), length - length % V::COUNT);
    // SAFETY: all of these elements are the tile's.
    unsafe {
        for at in vectors::<V>(0..whole) {
            lanes = lanes.max_signed(C::size(values.get::<V>(start + at)));
        }
        if whole < length && whole + V::COUNT <= room {
            let sizes = C::size(values.get::<V>(start + whole));
            return lanes.max_signed(V::indices().if_below((length - whole) as u32, sizes, 0));
        }
        for at in whole..length {
            lanes = lanes.max_signed(C::size(values.get::<One>(start + at)).0);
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
    start: usize,
    values: Values,
    factor: u32,
    seed: Seed,
    codes: *mut u8,
    ahead: &mut Ahead<HEAVY>,
) {
    let mut noise = Noise::<V>::new(seed, start + range.start);
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        let noise = if C::IS_DITHERED { noise.dither() } else { noise.draw() };
        // SAFETY: the promise made to the kernel.
        unsafe { C::encode(values.get(start + at), V::int(factor), noise).store(codes.add(start + at)) };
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
