//! The kernels of [`TileOp::Blend`], in which nearly all of an update's arithmetic is done.

use std::marker::PhantomData;
use std::ops::Range;

use super::codec::{BF16, Codec, F16, Split, Stochastic};
use super::kernels::{HEAVY, Kernel, KernelFn, Tile, Values, compile};
use super::lanes::{Lanes, in_lanes, vectors};
use super::noise::Noise;
use crate::compiler::back::tiles::{Addend, Base, FusedCodec, Shape, TileOp};
use crate::compiler::ir::DType;
use crate::runtime::device::isa::Isa;

/// The kernel for a base and a shape. One that encodes its result always checks it.
pub fn choose<const CHECKED: bool>(base: Base, shape: Shape, isa: Isa) -> KernelFn {
    fn of_shape<const SHAPE: u8, const STREAMS: usize, const CHECKED: bool>(base: Base, isa: Isa) -> KernelFn {
        let Base::Stored(_, codec, _) = base else {
            return compile::<Blend<SHAPE, STREAMS, CHECKED>>(isa);
        };
        match codec {
            FusedCodec::Split16(DType::F16) => compile::<Recode<Split<F16, i16>, SHAPE>>(isa),
            FusedCodec::Split16(_) => compile::<Recode<Split<BF16, i16>, SHAPE>>(isa),
            FusedCodec::Split8(DType::F16) => compile::<Recode<Split<F16, i8>, SHAPE>>(isa),
            FusedCodec::Split8(_) => compile::<Recode<Split<BF16, i8>, SHAPE>>(isa),
            FusedCodec::StochasticBF16 => compile::<Recode<Stochastic<BF16>, SHAPE>>(isa),
        }
    }
    match shape {
        Shape::Term => of_shape::<{ Shape::Term as u8 }, 1, CHECKED>(base, isa),
        Shape::Sign => of_shape::<{ Shape::Sign as u8 }, 1, CHECKED>(base, isa),
        Shape::Product => of_shape::<{ Shape::Product as u8 }, 1, CHECKED>(base, isa),
        Shape::CappedProduct => of_shape::<{ Shape::CappedProduct as u8 }, HEAVY, CHECKED>(base, isa),
        Shape::OverRoot => of_shape::<{ Shape::OverRoot as u8 }, HEAVY, CHECKED>(base, isa),
    }
}

/// An addend's registers and uniforms.
#[derive(Clone, Copy)]
struct Formula<const SHAPE: u8> {
    terms: [(Values, f32); 2],
    plus: f32,
    by: f32,
}

impl<const SHAPE: u8> Formula<SHAPE> {
    #[inline(always)]
    fn new(Addend { a, b, plus, by, .. }: &Addend, tile: &Tile<'_>) -> Self {
        let terms = [(tile.values(a.x), tile.uniforms[a.by]), (tile.values(b.x), tile.uniforms[b.by])];
        Self { terms, plus: tile.uniforms[*plus], by: tile.uniforms[*by] }
    }

    #[inline(always)]
    unsafe fn term<V: Lanes>(self, n: usize, at: usize) -> V {
        // SAFETY: the promise made to the kernel.
        unsafe { self.terms[n].0.get::<V>(at) }.mul(self.terms[n].1)
    }

    #[inline(always)]
    unsafe fn divisor<V: Lanes>(self, at: usize) -> V {
        // SAFETY: the promise made to the kernel.
        unsafe { self.term::<V>(1, at) }.sqrt().add(self.plus)
    }

    #[inline(always)]
    unsafe fn get<V: Lanes>(self, at: usize) -> V {
        // SAFETY: the promise made to the kernel.
        unsafe {
            let a = self.term::<V>(0, at);
            match SHAPE {
                shape if shape == Shape::Product as u8 => a.mul(self.term::<V>(1, at)).mul(self.by),
                shape if shape == Shape::CappedProduct as u8 => {
                    let b = self.term::<V>(1, at);
                    a.mul(V::float(self.plus).if_less(b, self.plus, b)).mul(self.by)
                }
                shape if shape == Shape::OverRoot as u8 => a.div(self.divisor::<V>(at)).mul(self.by),
                shape if shape == Shape::Sign as u8 => {
                    V::int(0).if_less(a, 1.0, a.if_less(0.0, -1.0, 0.0)).mul(self.by)
                }
                _ => a,
            }
        }
    }
}

struct Blend<const SHAPE: u8, const STREAMS: usize, const CHECKED: bool>;

impl<const SHAPE: u8, const STREAMS: usize, const CHECKED: bool> Kernel for Blend<SHAPE, STREAMS, CHECKED> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, blend::<SHAPE, STREAMS, CHECKED>(op, tile)) }
    }
}

#[inline(always)]
unsafe fn blend<V: Lanes, const SHAPE: u8, const STREAMS: usize, const CHECKED: bool>(
    range: Range<usize>,
    op: &TileOp,
    tile: &Tile<'_>,
) {
    let (TileOp::Blend(to, base, ref addend) | TileOp::CheckedBlend(to, base, ref addend)) = *op else { return };
    let (out, formula, mut ahead) = (tile.values(to), Formula::<SHAPE>::new(addend, tile), tile.ahead::<STREAMS>());
    let base = match base {
        Base::Term(term) => Some((tile.values(term.x), tile.uniforms[term.by])),
        Base::Own(by) => Some((out, tile.uniforms[by])),
        Base::None | Base::Stored(..) => None,
    };
    let mut peaks = V::int(0);
    macro_rules! set {
        (|$at:ident| $value:expr) => {
            for $at in vectors::<V>(range) {
                ahead.fetch::<V>();
                // SAFETY: the promise made to the kernel.
                unsafe {
                    let value: V = $value;
                    out.set($at, value);
                    peaks = peaks.max_signed(value.abs());
                }
            }
        };
    }
    match base {
        None => set!(|at| formula.get(at)),
        // The compiler vectorises a loop in place only if it sees that it is one.
        Some((x, by)) if V::COUNT == 1 && x == out => set!(|at| out.get::<V>(at).mul_add(by, formula.get::<V>(at))),
        Some((x, by)) => set!(|at| x.get::<V>(at).mul_add(by, formula.get::<V>(at))),
    }
    if CHECKED {
        tile.check(peaks, f32::MAX);
    }
}

/// A blend that decodes its base, and encodes its result in the base's place.
struct Recode<C, const SHAPE: u8>(PhantomData<C>);

impl<C: Codec, const SHAPE: u8> Kernel for Recode<C, SHAPE> {
    #[inline(always)]
    unsafe fn run<V: Lanes>(op: &TileOp, tile: &mut Tile<'_>) {
        // SAFETY: the caller's promise.
        unsafe { in_lanes!(V, 0..tile.length, recode::<C, SHAPE>(op, tile)) }
    }
}

#[inline(always)]
unsafe fn recode<V: Lanes, C: Codec, const SHAPE: u8>(range: Range<usize>, op: &TileOp, tile: &Tile<'_>) {
    let TileOp::Blend(to, Base::Stored(access, _, by), ref addend) = *op else { return };
    let (out, parts, by) = (tile.values(to), tile.parts(access), tile.uniforms[by]);
    let (formula, mut ahead) = (Formula::<SHAPE>::new(addend, tile), tile.ahead::<HEAVY>());
    let (mut noise, mut peaks) = (Noise::<V>::new(tile.seed(access.key), range.start), V::int(0));
    macro_rules! finish {
        ($at:expr, $addend:expr) => {{
            ahead.fetch::<V>();
            let value = C::load::<V>(parts, $at).mul_add(by, $addend);
            out.set($at, value);
            C::store(parts, $at, value, noise.draw(), &mut peaks);
        }};
    }
    // SAFETY: the promise made to the kernel.
    unsafe {
        if SHAPE != Shape::OverRoot as u8 || V::COUNT == 1 || range.is_empty() {
            for at in vectors::<V>(range) {
                finish!(at, formula.get::<V>(at));
            }
            return tile.check(peaks, f32::MAX);
        }
        // The root is two vectors ahead and the quotient one, so that the codec fills the time that they take.
        let last = range.end - V::COUNT;
        let mut quotient = formula.term::<V>(0, range.start).div(formula.divisor::<V>(range.start));
        let mut divisor = formula.divisor::<V>(last.min(range.start + V::COUNT));
        for at in vectors::<V>(range) {
            let addend = quotient.mul(formula.by);
            quotient = formula.term::<V>(0, last.min(at + V::COUNT)).div(divisor);
            divisor = formula.divisor(last.min(at + 2 * V::COUNT));
            finish!(at, addend);
        }
    }
    tile.check(peaks, f32::MAX);
}
