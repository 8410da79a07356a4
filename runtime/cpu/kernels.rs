//! The loop behind each tile operation. Each is a small function of its own, for each instruction set.

use std::marker::PhantomData;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::codec::{BF16, Codec, F16, Half, Split16, fraction};
use super::run::{self, Run};
use super::simd::{Isa, LANES, Simd, prefetch};
use crate::compiler::back::tiles::{Access, Addend, Base, Shape, TileOp};
use crate::compiler::ir::{DType, Format, Prim, Reduction, noise};

/// Independent sums in a reduction, which hide the latency of an addition.
const SUMS: usize = 4 * LANES;
/// The bytes in a cache line, and so a number of elements that fills whole lines of any array.
pub const STRIDE: usize = 64;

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

/// The tile that is being worked on.
pub struct Tile<'a> {
    /// Each register's address.
    pub registers: &'a mut [usize],
    /// Each array's parts.
    pub parts: &'a [[u64; 2]],
    pub uniforms: &'a [f32],
    pub keys: &'a [u32],
    pub partials: &'a mut [Partial],
    /// Its first element and its first group, in the tensor.
    pub start: usize,
    /// The elements of the tensor that lie before this rank's shard.
    pub before: u32,
    pub group: usize,
    pub length: usize,
    /// What this operation prefetches for the tensor's first [`STRIDE`] elements: each cache line's
    /// address, and the size of its array's entries.
    pub lines: &'a [(usize, usize)],
}

impl Tile<'_> {
    /// Asks for the memory of some elements, two tiles ahead.
    #[inline(always)]
    fn prefetch(&self, offset: usize, count: usize) {
        let mut element = self.start + offset + 2 * self.length;
        for _ in 0..count.div_ceil(STRIDE) {
            self.lines.iter().for_each(|&(line, size)| prefetch(line + element * size));
            element += STRIDE;
        }
    }

    #[inline(always)]
    unsafe fn input<'a>(&self, register: usize) -> &'a [f32] {
        // SAFETY: the promise made to `Kernel::run`.
        unsafe { from_raw_parts(self.registers[register] as *const f32, self.length) }
    }

    #[inline(always)]
    unsafe fn output<'a>(&self, register: usize) -> &'a mut [f32] {
        // SAFETY: the promise made to `Kernel::run`.
        unsafe { from_raw_parts_mut(self.registers[register] as *mut f32, self.length) }
    }

    #[inline(always)]
    fn run(&self, access: Access) -> (Run, u32) {
        (
            Run::new(access.format, self.parts[access.array], self.start, self.group).after(self.before),
            access.key.map_or(0, |key| self.keys[key]),
        )
    }
}

/// A compiled [`Kernel::run`].
pub type Entry = unsafe fn(&TileOp, &mut Tile<'_>);

/// The code for one kind of operation.
pub trait Kernel {
    /// # Safety
    ///
    /// The operation's registers and arrays must have the tile's elements, and be this thread's alone
    /// if it writes them. What it writes must not overlap what it reads. The CPU must have `S`.
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>);
}

/// The kernel for an operation.
pub fn choose(op: &TileOp, isa: Isa) -> Entry {
    fn blend<const SHAPE: u8>(base: Base, isa: Isa) -> Entry {
        match base {
            Base::Master(Access { format: Format::Split16(DType::F16), .. }, _) => isa.entry::<Master<F16, SHAPE>>(),
            Base::Master(..) => isa.entry::<Master<BF16, SHAPE>>(),
            _ => isa.entry::<Blend<SHAPE>>(),
        }
    }
    match *op {
        TileOp::Blend(_, base, Addend { shape: Shape::Term, .. }) => blend::<{ Shape::Term as u8 }>(base, isa),
        TileOp::Blend(_, base, Addend { shape: Shape::Product, .. }) => blend::<{ Shape::Product as u8 }>(base, isa),
        TileOp::Blend(_, base, Addend { shape: Shape::OverRoot, .. }) => blend::<{ Shape::OverRoot as u8 }>(base, isa),
        TileOp::Load(..) => isa.entry::<Load>(),
        TileOp::Store(..) => isa.entry::<Store>(),
        TileOp::Noise(..) | TileOp::Apply(..) => isa.entry::<Apply>(),
        TileOp::Sum(..) | TileOp::Norms(..) => isa.entry::<Reduce>(),
    }
}

struct Load;

impl Kernel for Load {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        tile.prefetch(0, tile.length);
        if let TileOp::Load(to, access) = *op {
            // SAFETY: the caller's promise.
            unsafe { run::decode::<S>(access.format, tile.run(access).0, tile.output(to)) }
        }
    }
}

struct Store;

impl Kernel for Store {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        tile.prefetch(0, tile.length);
        if let TileOp::Store(x, access) = *op {
            let (run, key) = tile.run(access);
            // SAFETY: the caller's promise.
            unsafe { run::encode::<S>(access.format, run, tile.input(x), key) }
        }
    }
}

/// Sets each element from its old value and those of three operands.
#[inline(always)]
fn map(out: &mut [f32], a: &[f32], b: &[f32], c: &[f32], one: impl Fn(f32, f32, f32, f32) -> f32) {
    for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
        *out = one(*out, a, b, c);
    }
}

struct Apply;

impl Kernel for Apply {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        tile.prefetch(0, tile.length);
        if let TileOp::Noise(to, key) = *op {
            // SAFETY: the caller's promise.
            let (key, start, out) =
                (tile.keys[key], tile.before.wrapping_add(tile.start as u32), unsafe { tile.output(to) });
            for (n, value) in out.iter_mut().enumerate() {
                *value = fraction(noise(key, start.wrapping_add(n as u32)));
            }
        } else if let TileOp::Apply(to, prim, [a, b, c]) = *op {
            // SAFETY: the caller's promise.
            let (out, a, b, c) = unsafe { (tile.output(to), tile.input(a), tile.input(b), tile.input(c)) };
            macro_rules! each {
                ($($name:ident)+) => {
                    match prim {
                        $(Prim::$name => map(out, a, b, c, |_, a, b, c| Prim::$name.f32(a, b, c)),)+
                        // The rest call the maths library, and gain nothing from a loop of their own.
                        _ => map(out, a, b, c, |_, a, b, c| prim.f32(a, b, c)),
                    }
                };
            }
            each!(Copy Add Mul Div Fma Sqrt Abs Floor Min Max Less AtMost Equal Select);
        }
    }
}

/// An addend, as a function of its two registers' values.
#[inline(always)]
fn formula<const SHAPE: u8>(addend: &Addend, uniforms: &[f32]) -> impl Fn(f32, f32) -> f32 + use<SHAPE> {
    let (ka, kb, plus, by) = (uniforms[addend.a.by], uniforms[addend.b.by], uniforms[addend.plus], uniforms[addend.by]);
    move |a, b| match SHAPE {
        shape if shape == Shape::Product as u8 => (a * ka) * (b * kb) * by,
        shape if shape == Shape::OverRoot as u8 => (a * ka) / ((b * kb).sqrt() + plus) * by,
        _ => a * ka,
    }
}

struct Blend<const SHAPE: u8>;

impl<const SHAPE: u8> Kernel for Blend<SHAPE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Blend(to, base, ref addend) = *op else { return };
        let (x, by) = match base {
            Base::None => (addend.a.x, 0.0),
            Base::Term(term) => (term.x, tile.uniforms[term.by]),
            Base::Own(by) | Base::Master(_, by) => (addend.a.x, tile.uniforms[by]),
        };
        // SAFETY: the caller's promise.
        let (out, a, b, x) =
            unsafe { (tile.output(to), tile.input(addend.a.x), tile.input(addend.b.x), tile.input(x)) };
        let addend = formula::<SHAPE>(addend, tile.uniforms);
        // Between divisions there is time to ask for memory a little at a time, so that it never backs up.
        let stride = if SHAPE == Shape::OverRoot as u8 { STRIDE } else { usize::MAX };
        for (n, out) in out.chunks_mut(stride).enumerate() {
            let (a, b, x) = (&a[n * stride..], &b[n * stride..], &x[n * stride..]);
            tile.prefetch(n * stride, out.len());
            match base {
                Base::None => map(out, a, b, a, |_, a, b, _| addend(a, b)),
                Base::Term(_) => map(out, a, b, x, |_, a, b, x| x.mul_add(by, addend(a, b))),
                Base::Own(_) | Base::Master(..) => map(out, a, b, a, |old, a, b, _| old.mul_add(by, addend(a, b))),
            }
        }
    }
}

/// A blend that decodes and encodes master weights.
struct Master<T, const SHAPE: u8>(PhantomData<T>);

impl<T: Half, const SHAPE: u8> Kernel for Master<T, SHAPE> {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        let TileOp::Blend(to, Base::Master(access, by), ref addend) = *op else { return };
        let (run, by, length) = (tile.run(access).0, tile.uniforms[by], tile.length);
        // SAFETY: the caller's promise.
        let (out, a, b) = unsafe { (tile.output(to), tile.input(addend.a.x), tile.input(addend.b.x)) };
        // SAFETY: likewise.
        let (main, extra): (&mut [u16], &mut [i16]) = unsafe { (run.part_mut(0, length), run.part_mut(1, length)) };
        let addend = formula::<SHAPE>(addend, tile.uniforms);
        // Addends are computed some way ahead, in `out`. Nothing then waits for a division, and the
        // codec fills the time that the divider takes.
        let whole = if S::SHORTCUTS { length / STRIDE * STRIDE } else { 0 };
        let (lead, rest) = (whole.min(STRIDE), whole..length);
        map(&mut out[..lead], a, b, a, |_, a, b, _| addend(a, b));
        // A bit for each vector that needs the general codec, which would crowd this loop's registers.
        let mut special = 0_u64;
        for start in (0..whole).step_by(STRIDE) {
            tile.prefetch(start, STRIDE);
            for at in (0..STRIDE / LANES).map(|n| start + n * LANES) {
                // SAFETY: the caller's promise of `S`, and all five slices have the lanes below `whole`.
                unsafe {
                    if start + STRIDE < whole {
                        let (a, b, mut ahead) = (*vector(a, at + STRIDE), *vector(b, at + STRIDE), [0.0; LANES]);
                        (0..LANES).for_each(
                            #[inline(always)]
                            |lane| ahead[lane] = addend(a[lane], b[lane]),
                        );
                        *vector_mut(out, at + STRIDE) = ahead;
                    }
                    let (out, main, extra) = (vector_mut(out, at), vector_mut(main, at), vector_mut(extra, at));
                    if let Some(mut values) = S::join::<T>(*main, *extra) {
                        (0..LANES).for_each(
                            #[inline(always)]
                            |lane| values[lane] = values[lane].mul_add(by, out[lane]),
                        );
                        if let Some(encoded) = S::split::<T>(values) {
                            (*out, (*main, *extra)) = (values, encoded);
                            continue;
                        }
                    }
                    special |= 1 << (at / LANES);
                }
            }
        }
        while special != 0 {
            // A loop of unknown length is vectorised, where one of known length is unrolled.
            let (at, lanes) = (special.trailing_zeros() as usize * LANES, std::hint::black_box(LANES));
            recode::<T>(&mut out[at..][..lanes], &mut main[at..], &mut extra[at..], by);
            special &= special - 1;
        }
        if !rest.is_empty() {
            tile.prefetch(whole, rest.len());
            map(&mut out[whole..], &a[whole..], &b[whole..], &a[whole..], |_, a, b, _| addend(a, b));
            recode::<T>(&mut out[whole..], &mut main[whole..], &mut extra[whole..], by);
        }
    }
}

#[inline(always)]
unsafe fn vector<T>(values: &[T], at: usize) -> &[T; LANES] {
    // SAFETY: the caller knows that the lanes exist.
    unsafe { &*values.as_ptr().add(at).cast() }
}

#[inline(always)]
unsafe fn vector_mut<T>(values: &mut [T], at: usize) -> &mut [T; LANES] {
    // SAFETY: the caller knows that the lanes exist.
    unsafe { &mut *values.as_mut_ptr().add(at).cast() }
}

/// Adds the weights times `by` to `out`, and stores the sums as the weights.
#[inline(always)]
fn recode<T: Half>(out: &mut [f32], main: &mut [u16], extra: &mut [i16], by: f32) {
    for ((out, main), extra) in out.iter_mut().zip(main).zip(extra) {
        *out = Split16::<T>::decode(*main, *extra).mul_add(by, *out);
        (*main, *extra) = Split16::<T>::encode(*out, 0);
    }
}

/// Adds up a function of the values in f32 lanes, and finds the bits of their largest magnitude.
#[inline(always)]
fn measure(values: &[f32], take: impl Fn(f32, f32) -> f32) -> (f64, u32) {
    let ((chunks, rest), mut sums, mut peaks) = (values.as_chunks::<SUMS>(), [0.0; SUMS], [0; SUMS]);
    for chunk in chunks {
        for lane in 0..SUMS {
            sums[lane] = take(sums[lane], chunk[lane]);
            peaks[lane] = chunk[lane].abs().to_bits().max(peaks[lane]);
        }
        // Keeps the compiler from vectorising across chunks instead of within them.
        std::hint::black_box(());
    }
    let (mut sum, mut peak) = (fold_lanes(sums, |a, b| a + b), fold_lanes(peaks, u32::max));
    for &value in rest {
        (sum, peak) = (take(sum, value), peak.max(value.abs().to_bits()));
    }
    (sum.into(), peak)
}

/// Merges lanes in pairs, half of them at a time.
#[inline(always)]
fn fold_lanes<T: Copy>(lanes: [T; SUMS], merge: impl Fn(T, T) -> T) -> T {
    let mut vector = [lanes[0]; LANES];
    for lane in 0..LANES {
        vector[lane] =
            merge(merge(lanes[lane], lanes[lane + LANES]), merge(lanes[lane + 2 * LANES], lanes[lane + 3 * LANES]));
    }
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(vector);
    merge(merge(merge(a, e), merge(c, g)), merge(merge(b, f), merge(d, h)))
}

struct Reduce;

impl Kernel for Reduce {
    #[inline(always)]
    unsafe fn run<S: Simd>(op: &TileOp, tile: &mut Tile<'_>) {
        tile.prefetch(0, tile.length);
        let (TileOp::Sum(x, partial) | TileOp::Norms(x, partial)) = *op else { return };
        // SAFETY: the caller's promise.
        let (values, partial) = (unsafe { tile.input(x) }, &mut tile.partials[partial]);
        if let TileOp::Sum(..) = op {
            partial.sum += measure(values, |sum, x| sum + x).0;
            return;
        }
        let (squares, peak) = measure(values, |sum, x| x.mul_add(x, sum));
        partial.peak = partial.peak.max(peak);
        // Between these, f32 holds the sum, and every square that matters to it.
        partial.squares += if peak == 0 || (1e-12..1e17).contains(&f32::from_bits(peak)) {
            squares
        } else {
            values.iter().fold(0.0, |sum, &x| Reduction::SumSquares.step(sum, x.into()))
        };
    }
}
