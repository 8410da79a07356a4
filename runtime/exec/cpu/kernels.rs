//! What a kernel is and works on, and the simple ones. Each is a small function of its own, for each instruction set.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::codec::{Codec, Parts, with_codec};
use super::lanes::{Lanes, One, in_lanes, vectors};
use super::noise::{Noise, Seed};
use super::reduce::{self, Partial};
use super::{blend, grouped};
use crate::compiler::back::tiles::{Access, Addend, Base, Shape, TileOp};
use crate::compiler::ir::{GROUP, Prim};
use crate::runtime::device::isa::{Isa, Kind};

/// Elements in a tile: enough to pay for an operation's dispatch, and few enough that a loop's registers
/// stay in the first-level cache.
pub const TILE: usize = 512;
/// In place of the length of a row, where that does not matter.
pub const ENDLESS: usize = 1 << (usize::BITS - 2);

/// How many arrays' parts an operation prefetches if it has much to compute. The others prefetch one.
pub const HEAVY: usize = 2;

/// A part of an array that is prefetched.
#[derive(Clone, Copy, Default)]
pub struct Stream {
    /// The address to ask for while the tensor's first element is worked on.
    pub address: usize,
    /// The size of its entries, or 0 if there is nothing to prefetch.
    pub size: usize,
}

/// Asks for memory a little at a time between an operation's arithmetic, so that the requests never back up.
pub struct Ahead<const STREAMS: usize = 1>([Stream; STREAMS]);

impl<const STREAMS: usize> Ahead<STREAMS> {
    /// Asks for one vector's worth.
    #[inline(always)]
    pub fn fetch<V: Lanes>(&mut self) {
        for stream in &mut self.0 {
            V::prefetch(stream.address);
            stream.address = stream.address.wrapping_add(stream.size.wrapping_mul(V::COUNT));
        }
    }
}

/// The values of a register.
#[derive(Clone, Copy, PartialEq)]
pub struct Values(*mut u32);

impl Values {
    /// # Safety
    ///
    /// The lanes must be within the tile.
    #[inline(always)]
    pub unsafe fn get<V: Lanes>(self, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load(self.0.wrapping_add(at)) }
    }

    /// # Safety
    ///
    /// As for `get`, in the register that the operation sets.
    #[inline(always)]
    pub unsafe fn set<V: Lanes>(self, at: usize, value: V) {
        // SAFETY: the caller's promise.
        unsafe { value.store(self.0.wrapping_add(at)) }
    }
}

/// The tile that is being worked on.
#[derive(Default)]
pub struct Tile<'a> {
    /// Each register's address.
    pub registers: &'a mut [usize],
    /// Each array's parts.
    pub parts: &'a [[u64; 2]],
    /// Room for a tile of an extra part that has no address, as a preview's remainders have none.
    pub sink: u64,
    pub uniforms: &'a [f32],
    pub keys: &'a [u32],
    pub partials: &'a mut [Partial],
    /// Its first element and its first group, in the tensor.
    pub start: usize,
    pub group: usize,
    /// After how many elements the groups start anew, and where among those the tile starts.
    pub row: usize,
    pub column: usize,
    /// The elements of the tensor that lie before this rank's shard.
    pub before: u32,
    pub length: usize,
    /// What the operations prefetch, [`HEAVY`] for each, and the one that is running.
    pub streams: &'a mut [Stream],
    pub operation: usize,
    /// Whether an operation has noted a value that is not finite.
    pub diverged: Cell<bool>,
}

impl Tile<'_> {
    /// Moves on to the next elements: at most `most`, in whole groups, and none from `end` on. Says whether there are any.
    #[inline(always)]
    pub fn advance(&mut self, most: usize, end: usize) -> bool {
        let in_rows =
            |column: usize| if column < self.row { (0, column) } else { (column / self.row, column % self.row) };
        let (rows, column) = in_rows(self.column + self.length);
        let cut = in_rows(column + most).1 % GROUP;
        self.group = self.group + rows * self.row.div_ceil(GROUP) + column / GROUP - self.column / GROUP;
        (self.start, self.column) = (self.start + self.length, column);
        self.length = (most - cut).min(end - self.start);
        self.length > 0
    }

    #[inline(always)]
    pub fn ahead<const STREAMS: usize>(&self) -> Ahead<STREAMS> {
        let mut streams = [Stream::default(); STREAMS];
        for (own, &Stream { address, size }) in
            streams.iter_mut().zip(&self.streams[self.operation * HEAVY..][..STREAMS])
        {
            *own = Stream { address: address.wrapping_add(self.start.wrapping_mul(size)), size };
        }
        Ahead(streams)
    }

    #[inline(always)]
    pub fn values(&self, register: usize) -> Values {
        Values(self.registers[register] as *mut u32)
    }

    /// # Safety
    ///
    /// The register must be one that the operation reads.
    #[inline(always)]
    pub unsafe fn input<'a>(&self, register: usize) -> &'a [f32] {
        // SAFETY: the promise made to `Kernel::run`.
        unsafe { from_raw_parts(self.registers[register] as *const f32, self.length) }
    }

    /// Where the tile lies in an array.
    #[inline(always)]
    pub fn parts(&self, Access { array, format, .. }: Access) -> Parts {
        let ([main, extra], sizes) = (self.parts[array], format.sizes());
        let entry = if format.is_grouped() { self.group } else { self.start };
        let extra = if extra == 0 { self.sink } else { extra + (entry * sizes[1]) as u64 };
        let entries = match format.encoding().per_entry {
            1 => self.start,
            each => self.start / self.row * self.row.div_ceil(each) + self.column / each,
        };
        Parts([main + (entries * sizes[0]) as u64, extra])
    }

    /// Notes a lane above `largest`. Magnitudes are ordered as their bits are, with NaN last.
    #[inline(always)]
    pub fn check<V: Lanes>(&self, magnitudes: V, largest: f32) {
        if !magnitudes.surely_at_most(largest.to_bits()) && magnitudes.largest() > largest.to_bits() as i32 {
            self.diverged.set(true);
        }
    }

    #[inline(always)]
    pub fn seed(&self, key: Option<usize>) -> Seed {
        Seed { key: key.map_or(0, |key| self.keys[key]), index: self.before.wrapping_add(self.start as u32) }
    }
}

/// A [`Kernel::run`], for one instruction set.
pub type KernelFn = unsafe fn(&TileOp, &mut Tile<'_>);

/// The code for one kind of operation.
pub trait Kernel {
    /// # Safety
    ///
    /// The operation must be one that [`choose`] gives this kernel for. Its registers and arrays must have the
    /// tile's elements, and be this thread's alone if it writes them. What it writes must not overlap what it reads.
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>);
}

/// A kernel, compiled for an instruction set.
pub fn compile<K: Kernel>(isa: Isa) -> KernelFn {
    macro_rules! with {
            ($lanes:ty $(, $features:literal)?) => {{
                $(#[target_feature(enable = $features)])?
                unsafe fn kernel<K: Kernel>(op: &TileOp, tile: &mut Tile<'_>) {
                    // SAFETY: the caller's promise, and `Isa::all` has seen the features.
                    unsafe { K::run::<$lanes>(op, tile) }
                }
                kernel::<K>
            }};
        }
    match isa.kind() {
        Kind::Portable => with!(One),
        #[cfg(target_arch = "x86_64")]
        Kind::Avx2 => with!(super::x86::Avx2, "avx2,fma,f16c"),
        #[cfg(target_arch = "x86_64")]
        Kind::Avx512 => with!(super::x86::Avx512, "avx512f"),
        #[cfg(target_arch = "aarch64")]
        Kind::Neon => with!(super::neon::Neon),
    }
}

/// The kernel for an operation.
pub fn choose(op: &TileOp, isa: Isa) -> KernelFn {
    match *op {
        TileOp::Blend(_, base, addend) => blend::choose::<false>(base, addend.shape, isa),
        TileOp::CheckedBlend(_, base, addend) => blend::choose::<true>(base, addend.shape, isa),
        TileOp::Check(..) => compile::<Check>(isa),
        TileOp::Load(_, Access { format, .. }) => {
            with_codec!(format, C => compile::<Load<C>>(isa), else compile::<grouped::Load<C>>(isa))
        }
        TileOp::Store(_, Access { format, .. }) => {
            with_codec!(format, C => compile::<Store<C>>(isa), else compile::<grouped::Store<C>>(isa))
        }
        TileOp::Noise(..) => compile::<Random>(isa),
        TileOp::Apply(..) => compile::<Apply>(isa),
        TileOp::Sum(..) => compile::<reduce::Sum>(isa),
        TileOp::Columns(..) => compile::<reduce::Columns>(isa),
        TileOp::Norms(..) => compile::<reduce::Norms>(isa),
    }
}

/// How many streams an operation's kernel prefetches.
pub fn streams(op: &TileOp) -> usize {
    let is_heavy = matches!(
        op,
        TileOp::Store(..)
            | TileOp::Blend(_, Base::Stored(..), _)
            | TileOp::Blend(.., Addend { shape: Shape::OverRoot, .. })
            | TileOp::CheckedBlend(.., Addend { shape: Shape::CappedProduct | Shape::OverRoot, .. })
    );
    if is_heavy { HEAVY } else { 1 }
}

struct Load<C>(PhantomData<C>);

impl<C: Codec> Kernel for Load<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, load::<C>(op, tile)) }
    }
}

#[inline(always)]
unsafe fn load<V: Lanes, C: Codec>(range: Range<usize>, op: &TileOp, tile: &Tile<'_>) {
    let TileOp::Load(to, access) = *op else { return };
    let (out, parts, mut ahead) = (tile.values(to), tile.parts(access), tile.ahead::<1>());
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { out.set::<V>(at, C::load(parts, at)) };
    }
}

struct Store<C>(PhantomData<C>);

impl<C: Codec> Kernel for Store<C> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, store::<C>(op, tile)) }
    }
}

#[inline(always)]
unsafe fn store<V: Lanes, C: Codec>(range: Range<usize>, op: &TileOp, tile: &Tile<'_>) {
    let TileOp::Store(x, access) = *op else { return };
    let (values, parts, mut ahead) = (tile.values(x), tile.parts(access), tile.ahead::<HEAVY>());
    let mut noise = Noise::<V>::new(tile.seed(access.key), range.start);
    let mut peaks = V::int(0);
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { C::store(parts, at, values.get(at), noise.draw(), &mut peaks) };
    }
    tile.check(peaks, f32::MAX);
}

struct Check;

impl Kernel for Check {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, check(op, tile)) }
    }
}

#[inline(always)]
unsafe fn check<V: Lanes>(range: Range<usize>, op: &TileOp, tile: &Tile<'_>) {
    let TileOp::Check(x, largest) = *op else { return };
    let (values, mut ahead, mut peaks) = (tile.values(x), tile.ahead::<1>(), V::int(0));
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        peaks = peaks.max_signed(unsafe { values.get::<V>(at) }.abs());
    }
    tile.check(peaks, largest);
}

struct Random;

impl Kernel for Random {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, random(op, tile)) }
    }
}

#[inline(always)]
unsafe fn random<V: Lanes>(range: Range<usize>, op: &TileOp, tile: &Tile<'_>) {
    let TileOp::Noise(to, key) = *op else { return };
    let (out, mut ahead) = (tile.values(to), tile.ahead::<1>());
    let mut noise = Noise::<V>::new(tile.seed(Some(key)), range.start);
    for at in vectors::<V>(range) {
        ahead.fetch::<V>();
        // SAFETY: the promise made to the kernel.
        unsafe { out.set(at, noise.fractions()) };
    }
}

/// A primitive, from its definition.
struct Apply;

impl Kernel for Apply {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Apply(to, prim, [a, b, c]) = *op else { return };
        if tile.streams[tile.operation * HEAVY].size > 0 {
            let mut ahead = tile.ahead::<1>();
            vectors::<V>(0..tile.length).for_each(|_| ahead.fetch::<V>());
        }
        // SAFETY: the caller's promise.
        let (out, operands) = unsafe {
            (from_raw_parts_mut(tile.values(to).0.cast(), tile.length), [tile.input(a), tile.input(b), tile.input(c)])
        };
        apply(
            prim,
            out,
            operands,
            #[inline(always)]
            |prim, a, b, c| prim.f32(a, b, c),
        );
    }
}

/// Applies a primitive to slices, in a loop of its own that the compiler vectorises.
#[inline(always)]
pub fn apply<T: Copy>(prim: Prim, out: &mut [T], [a, b, c]: [&[T]; 3], evaluate: impl Fn(Prim, T, T, T) -> T) {
    let each = out.iter_mut().zip(a).zip(b).zip(c);
    macro_rules! with_loops {
        ($($name:ident)+) => {
            match prim {
                $(Prim::$name => for (((out, &a), &b), &c) in each {
                    *out = evaluate(Prim::$name, a, b, c);
                })+
                // The rest call the maths library, and gain nothing from a loop of their own.
                _ => each.for_each(|(((out, &a), &b), &c)| *out = evaluate(prim, a, b, c)),
            }
        };
    }
    with_loops!(Copy Add Mul Div Fma Sqrt Abs Floor Min Max Less AtMost Equal Select RoundBF16);
}
