//! The formats that store each element by itself. `templates/formats.cuh` has the same ones, bit for bit.
//!
//! All of it is free of branches, so that it vectorises.

use std::marker::PhantomData;

pub use super::run::{decode_all, encode_all};
use super::simd::{LANES, Simd};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;

#[inline(always)]
pub(super) fn pick<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

/// Random bits as a number in `[0, 1)`.
#[inline(always)]
pub fn fraction(noise: u32) -> f32 {
    noise as i32 as f32 * (1.0 / 16_777_216.0)
}

/// A 16-bit float.
///
/// Its *fixed form* is its magnitude bits with `SHIFT` more below them. One unit of that is `2^-SHIFT`
/// of the gap between the two 16-bit neighbours, also at a power of two and among the subnormals.
pub trait Half {
    /// How many more bits of mantissa an f32 has.
    const SHIFT: u32;
    /// The bits of infinity.
    const INFINITE: u32;
    /// The same value as an f32.
    fn widen(bits: u16) -> f32;
    /// The nearest value, with ties to even.
    fn narrow(value: f32) -> u16;
    /// The fixed form of a magnitude.
    fn to_fixed(magnitude: f32) -> u32;
    /// The magnitude with this fixed form.
    fn from_fixed(fixed: u32) -> f32;
}

/// bfloat16.
pub struct BF16;

impl Half for BF16 {
    const SHIFT: u32 = 16;
    const INFINITE: u32 = 0x7f80;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let bits = value.to_bits();
        pick(value.is_nan(), 0x7fff, bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16
    }

    #[inline(always)]
    fn to_fixed(magnitude: f32) -> u32 {
        magnitude.to_bits()
    }

    #[inline(always)]
    fn from_fixed(fixed: u32) -> f32 {
        f32::from_bits(fixed)
    }
}

/// IEEE half precision.
pub struct F16;

impl F16 {
    /// The difference of the two exponent biases, in an f32's exponent field.
    const REBIAS: u32 = 112 << 23;
    /// The smallest normal value. Below it the gaps stop shrinking, so that range is mapped linearly
    /// onto the f32 binade just under it.
    const NORMAL: f32 = 1.0 / 16384.0;
}

impl Half for F16 {
    const SHIFT: u32 = 13;
    const INFINITE: u32 = 0x7c00;

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let (sign, fixed) = ((u32::from(bits) << 16) & SIGN, u32::from(bits & 0x7fff) << 13);
        f32::from_bits(sign | pick(fixed >= Self::INFINITE << 13, fixed | INFINITY, Self::from_fixed(fixed).to_bits()))
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let (sign, magnitude) = ((value.to_bits() >> 16) & 0x8000, value.abs());
        // The ulp of 0.5 is the gap between subnormals, so that addition does their rounding.
        let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
        let fixed = magnitude.to_bits().wrapping_sub(Self::REBIAS);
        let normal = (fixed.wrapping_add(0xfff + ((fixed >> 13) & 1)) >> 13).min(Self::INFINITE);
        pick(value.is_nan(), 0x7fff, sign | pick(magnitude < Self::NORMAL, subnormal, normal)) as u16
    }

    #[inline(always)]
    fn to_fixed(magnitude: f32) -> u32 {
        let mapped = magnitude.mul_add(0.5, Self::NORMAL / 2.0);
        pick(magnitude < mapped, mapped, magnitude).to_bits().wrapping_sub(Self::REBIAS)
    }

    #[inline(always)]
    fn from_fixed(fixed: u32) -> f32 {
        let mapped = f32::from_bits(fixed.wrapping_add(Self::REBIAS));
        let subnormal = mapped.mul_add(2.0, -Self::NORMAL);
        pick(subnormal < mapped, subnormal, mapped)
    }
}

/// A 16-bit value plus a remainder of `bits` bits, which counts away from zero. A value from outside
/// keeps its sign, and stays infinite or NaN if it is.
#[inline(always)]
pub fn join<T: Half>(nearest: u16, remainder: i32, bits: u32) -> f32 {
    let (sign, fixed) = ((u32::from(nearest) << 16) & SIGN, i32::from(nearest & 0x7fff) << T::SHIFT);
    let joined = T::from_fixed(fixed.wrapping_add(remainder << (T::SHIFT - bits)).max(0) as u32).to_bits();
    f32::from_bits(sign | pick(fixed >= (T::INFINITE << T::SHIFT) as i32, fixed as u32 | INFINITY, joined))
}

/// The nearest 16-bit value and a remainder of `bits` bits; what those cannot hold is rounded by the
/// noise. A finite value stays finite. The remainder is less than half a gap, so a sum of any 16-bit
/// value and any remainder splits into that value again.
#[inline(always)]
pub fn split<T: Half>(value: f32, noise: u32, bits: u32) -> (u16, i32) {
    let (lost, half) = (T::SHIFT - bits, (1 << bits) / 2);
    let most = (half - 1).max(0);
    let (sign, magnitude) = ((value.to_bits() >> 16) & 0x8000, value.abs());
    let rounded = T::to_fixed(magnitude).wrapping_add(noise & ((1 << lost) - 1)) >> lost;
    let kept = rounded.min(((T::INFINITE - 1) << bits) + most as u32) as i32;
    // No remainder holds a tie. Were it always moved up, as below, a slowly falling weight would never pass it.
    let kept = kept - pick(bits == 8 && kept & 0xff == 0x80, (noise >> 23) as i32 & 1, 0);
    let nearest = (kept + half) >> bits;
    let remainder = (kept - (nearest << bits)).max(-most);
    let (finite, special) = (magnitude < f32::INFINITY, pick(value.is_nan(), 0x7fff, sign | T::INFINITE));
    (pick(finite, sign | nearest as u32, special) as u16, pick(finite, remainder, 0))
}

/// A vector's two parts.
type Encoded<C> = ([<C as Codec>::Main; LANES], [<C as Codec>::Extra; LANES]);

/// A format, as a type.
pub(super) trait Codec {
    type Main: Copy;
    type Extra: Copy;
    fn decode(main: Self::Main, extra: Self::Extra) -> f32;
    fn encode(value: f32, noise: u32) -> (Self::Main, Self::Extra);

    /// Whether an instruction set may have shortcuts for whole vectors. They take no random bits.
    const SHORTCUTS: bool = false;

    /// # Safety
    ///
    /// Here and below, the CPU must have `S`.
    #[inline(always)]
    unsafe fn shortcut_decode<S: Simd>(_: [Self::Main; LANES], _: [Self::Extra; LANES]) -> Option<[f32; LANES]> {
        None
    }

    #[inline(always)]
    unsafe fn shortcut_encode<S: Simd>(_: [f32; LANES]) -> Option<Encoded<Self>> {
        None
    }
}

pub(super) struct Single;
pub(super) struct Nearest<T>(PhantomData<T>);
pub(super) struct Stochastic<T>(PhantomData<T>);
pub(super) struct Split16<T>(PhantomData<T>);
pub(super) struct Split8<T>(PhantomData<T>);

impl Codec for Single {
    type Main = f32;
    type Extra = ();

    #[inline(always)]
    fn decode(main: f32, (): ()) -> f32 {
        main
    }

    #[inline(always)]
    fn encode(value: f32, _: u32) -> (f32, ()) {
        (value, ())
    }
}

impl<T: Half> Codec for Nearest<T> {
    type Main = u16;
    type Extra = ();

    #[inline(always)]
    fn decode(main: u16, (): ()) -> f32 {
        T::widen(main)
    }

    #[inline(always)]
    fn encode(value: f32, _: u32) -> (u16, ()) {
        (T::narrow(value), ())
    }
}

impl<T: Half> Codec for Stochastic<T> {
    type Main = u16;
    type Extra = ();

    #[inline(always)]
    fn decode(main: u16, (): ()) -> f32 {
        T::widen(main)
    }

    #[inline(always)]
    fn encode(value: f32, noise: u32) -> (u16, ()) {
        (split::<T>(value, noise, 0).0, ())
    }
}

impl<T: Half> Codec for Split16<T> {
    type Main = u16;
    type Extra = i16;

    #[inline(always)]
    fn decode(main: u16, extra: i16) -> f32 {
        join::<T>(main, extra.into(), T::SHIFT)
    }

    #[inline(always)]
    fn encode(value: f32, _: u32) -> (u16, i16) {
        let (nearest, remainder) = split::<T>(value, 0, T::SHIFT);
        (nearest, remainder as i16)
    }

    const SHORTCUTS: bool = true;

    #[inline(always)]
    unsafe fn shortcut_decode<S: Simd>(main: [u16; LANES], extra: [i16; LANES]) -> Option<[f32; LANES]> {
        // SAFETY: the caller's promise.
        unsafe { S::join::<T>(main, extra) }
    }

    #[inline(always)]
    unsafe fn shortcut_encode<S: Simd>(values: [f32; LANES]) -> Option<([u16; LANES], [i16; LANES])> {
        // SAFETY: the caller's promise.
        unsafe { S::split::<T>(values) }
    }
}

impl<T: Half> Codec for Split8<T> {
    type Main = u16;
    type Extra = i8;

    #[inline(always)]
    fn decode(main: u16, extra: i8) -> f32 {
        join::<T>(main, extra.into(), 8)
    }

    #[inline(always)]
    fn encode(value: f32, noise: u32) -> (u16, i8) {
        let (nearest, remainder) = split::<T>(value, noise, 8);
        (nearest, remainder as i8)
    }
}

/// Evaluates `$each` with `$codec` as a format's [`Codec`], or `$grouped` if it has none.
macro_rules! with_codec {
    ($format:expr, $codec:ident => $each:expr, else $grouped:expr) => {{
        use $crate::compiler::ir::{DType, Format};
        use $crate::runtime::cpu::codec::{BF16, F16, Nearest, Single, Split8, Split16, Stochastic};
        with_codec!(@ $format, $codec, $each, $grouped,
            Format::Plain(DType::F32) | Format::Stochastic(DType::F32) => Single,
            Format::Plain(DType::F16) => Nearest<F16>,
            Format::Plain(DType::BF16) => Nearest<BF16>,
            Format::Stochastic(DType::F16) => Stochastic<F16>,
            Format::Stochastic(DType::BF16) => Stochastic<BF16>,
            Format::Split16(DType::F16) => Split16<F16>,
            Format::Split16(_) => Split16<BF16>,
            Format::Split8(DType::F16) => Split8<F16>,
            Format::Split8(_) => Split8<BF16>)
    }};
    (@ $format:expr, $codec:ident, $each:expr, $grouped:expr, $($case:pat => $type:ty),+) => {
        match $format {
            $($case => {
                type $codec = $type;
                $each
            })+
            Format::Int8 | Format::Root8 => $grouped,
        }
    };
}
pub(super) use with_codec;
