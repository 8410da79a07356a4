//! The formats that store each element by itself. `templates/formats.cuh` has the same ones, bit for bit.

use std::marker::PhantomData;

use super::lanes::{LaneElement, Lanes, One, pick};

pub(super) const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;

/// A 16-bit float.
///
/// Its *fixed form* is its magnitude bits with `SHIFT` more below them. One unit of that is `2^-SHIFT`
/// of the gap between the two 16-bit neighbours, also at a power of two and among the subnormals.
pub trait Half {
    /// How many more bits of mantissa an f32 has.
    const SHIFT: u32;
    /// The bits of infinity.
    const INFINITE: u32;
    /// The magnitudes between which the fixed form is an f32's own bits, but for the exponent's bias.
    /// Vectors within them take a shortcut of a third of the instructions, and few vectors are not.
    const EVEN: [f32; 2];
    /// The same value as an f32.
    fn widen(bits: u16) -> f32;
    /// The nearest value, with ties to even.
    fn narrow(value: f32) -> u16;
    /// The fixed form of a magnitude.
    fn to_fixed<V: Lanes>(magnitude: V) -> V;
    /// The magnitude with this fixed form.
    fn from_fixed<V: Lanes>(fixed: V) -> V;
}

/// bfloat16.
pub struct BF16;

impl BF16 {
    #[inline(always)]
    fn round<V: Lanes>(value: V) -> V {
        V::int(INFINITY).if_below(value.abs(), 0x7fff, value.plus(0x7fff).plus(value.shr(16).and(1)).shr(16))
    }
}

impl Half for BF16 {
    const SHIFT: u32 = 16;
    const INFINITE: u32 = 0x7f80;
    const EVEN: [f32; 2] = [0.0, f32::from_bits(0x7f7f_0000)];

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        Self::round(One::float(value)).0 as u16
    }

    #[inline(always)]
    fn to_fixed<V: Lanes>(magnitude: V) -> V {
        magnitude
    }

    #[inline(always)]
    fn from_fixed<V: Lanes>(fixed: V) -> V {
        fixed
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
    const EVEN: [f32; 2] = [Self::NORMAL, 65504.0];

    #[inline(always)]
    fn widen(bits: u16) -> f32 {
        let (sign, fixed) = ((u32::from(bits) << 16) & SIGN, u32::from(bits & 0x7fff) << 13);
        f32::from_bits(sign | pick(fixed >= Self::INFINITE << 13, fixed | INFINITY, Self::from_fixed(One(fixed)).0))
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
    fn to_fixed<V: Lanes>(magnitude: V) -> V {
        magnitude.mul_add(0.5, Self::NORMAL / 2.0).max(magnitude).minus(Self::REBIAS)
    }

    #[inline(always)]
    fn from_fixed<V: Lanes>(fixed: V) -> V {
        let mapped = fixed.plus(Self::REBIAS);
        mapped.mul_add(2.0, -Self::NORMAL).min(mapped)
    }
}

/// Whether all magnitudes are within [`Half::EVEN`], and at least `margin` f32s above its start.
#[inline(always)]
fn is_even<V: Lanes, T: Half>(values: V, margin: u32) -> bool {
    // Doubling drops the sign.
    let (low, high) = (2 * (T::EVEN[0].to_bits() + margin), 2 * T::EVEN[1].to_bits());
    values.plus(values).minus(low).surely_at_most(high - low)
}

// In what follows, each pointer must have an entry for each lane.

#[inline(always)]
unsafe fn load_half<V: Lanes, T: Half>(from: *const u16) -> V {
    // SAFETY: the caller's promise.
    unsafe { if T::SHIFT == F16::SHIFT { V::load_f16(from) } else { V::load(from).shl(16) } }
}

#[inline(always)]
unsafe fn join_lanes<V: Lanes, T: Half>(nearest: *const u16, remainder: V, bits: u32) -> V {
    // SAFETY: the caller's promise.
    let (wide, offset) = (unsafe { load_half::<V, T>(nearest) }, remainder.shl(T::SHIFT - bits));
    if is_even::<V, T>(wide, 1 << T::SHIFT) {
        return wide.plus(offset);
    }
    std::hint::cold_path();
    // SAFETY: the caller's promise.
    let nearest = unsafe { V::load(nearest) };
    let (sign, fixed) = (nearest.shl(16).and(SIGN), nearest.and(0x7fff).shl(T::SHIFT));
    let joined = T::from_fixed(fixed.plus(offset).max_signed(0));
    sign.or(fixed.if_below(T::INFINITE << T::SHIFT, joined, fixed.or(INFINITY)))
}

/// The largest remainder.
const fn most(bits: u32) -> u32 {
    ((1_u32 << bits) / 2).saturating_sub(1)
}

/// The nearest multiple of `2^bits`, in those units, and the remainder.
#[inline(always)]
fn divide<V: Lanes>(kept: V, noise: V, bits: u32) -> (V, V) {
    // No remainder holds a tie. Were it always moved up, as below, a slowly falling weight would never pass it.
    let kept = if bits == 8 { kept.and(0xff).if_equal(0x80, kept.minus(noise.shr(23).and(1)), kept) } else { kept };
    let nearest = kept.plus((1 << bits) / 2_u32).shr(bits);
    (nearest, kept.minus(nearest.shl(bits)).max_signed(most(bits).wrapping_neg()))
}

/// Stores the nearest values, and gives the remainders. Unusual magnitudes are taken into `peaks`.
#[inline(always)]
unsafe fn split_lanes<V: Lanes, T: Half>(value: V, noise: V, bits: u32, to: *mut u16, peaks: &mut V) -> V {
    let lost = T::SHIFT - bits;
    let nudge = noise.and((1_u32 << lost) - 1);
    if is_even::<V, T>(value, 0) {
        let (nearest, remainder) = divide(value.plus(nudge).shr(lost), noise, bits);
        // SAFETY: the caller's promise.
        unsafe { if T::SHIFT == F16::SHIFT { nearest.shl(T::SHIFT).store_f16(to) } else { nearest.store(to) } };
        return remainder;
    }
    std::hint::cold_path();
    let (sign, magnitude) = (value.shr(16).and(0x8000), value.abs());
    *peaks = peaks.max_signed(magnitude);
    let kept = T::to_fixed(magnitude).plus(nudge).shr(lost).min_unsigned(((T::INFINITE - 1) << bits) + most(bits));
    let (nearest, remainder) = divide(kept, noise, bits);
    let special = magnitude.if_equal(INFINITY, sign.or(T::INFINITE), 0x7fff);
    // SAFETY: the caller's promise.
    unsafe { magnitude.if_below(INFINITY, sign.or(nearest), special).store(to) };
    magnitude.if_below(INFINITY, remainder, 0)
}

/// A 16-bit value plus a remainder of `bits` bits, which counts away from zero. A value from outside
/// keeps its sign, and stays infinite or NaN if it is.
pub fn join<T: Half>(nearest: u16, remainder: i32, bits: u32) -> f32 {
    // SAFETY: there is one lane.
    unsafe { join_lanes::<One, T>(&nearest, One(remainder as u32), bits) }.value()
}

/// The nearest 16-bit value and a remainder of `bits` bits; what those cannot hold is rounded by the
/// noise. A finite value stays finite. The remainder is less than half a gap, so a sum of any 16-bit
/// value and any remainder splits into that value again.
pub fn split<T: Half>(value: f32, noise: u32, bits: u32) -> (u16, i32) {
    let mut nearest = 0;
    // SAFETY: there is one lane.
    let remainder = unsafe { split_lanes::<One, T>(One::float(value), One(noise), bits, &mut nearest, &mut One(0)) };
    (nearest, remainder.0 as i32)
}

/// The addresses of an array's main and extra part.
#[derive(Clone, Copy)]
pub(super) struct Parts(pub [u64; 2]);

impl Parts {
    #[inline(always)]
    pub fn entry<T>(self, part: usize, at: usize) -> *mut T {
        (self.0[part] as *mut T).wrapping_add(at)
    }
}

/// A format, as a type.
pub(super) trait Codec {
    /// # Safety
    ///
    /// The parts must have these elements in this format, and nothing may be writing them.
    unsafe fn load<V: Lanes>(parts: Parts, at: usize) -> V;

    /// The formats that round stochastically or keep a remainder take any magnitude that is not finite into `peaks`.
    ///
    /// # Safety
    ///
    /// As for `load`, and nothing else may be using them.
    unsafe fn store<V: Lanes>(parts: Parts, at: usize, value: V, noise: V, peaks: &mut V);
}

pub(super) struct Single;
pub(super) struct Nearest<T>(PhantomData<T>);
pub(super) struct Stochastic<T>(PhantomData<T>);
/// With a remainder of the type `R`.
pub(super) struct Split<T, R>(PhantomData<(T, R)>);

impl Codec for Single {
    #[inline(always)]
    unsafe fn load<V: Lanes>(parts: Parts, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { V::load::<u32>(parts.entry(0, at)) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(parts: Parts, at: usize, value: V, _: V, _: &mut V) {
        // SAFETY: the caller's promise.
        unsafe { value.store::<u32>(parts.entry(0, at)) }
    }
}

impl<T: Half> Codec for Nearest<T> {
    #[inline(always)]
    unsafe fn load<V: Lanes>(parts: Parts, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { load_half::<V, T>(parts.entry(0, at)) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(parts: Parts, at: usize, value: V, _: V, _: &mut V) {
        let to = parts.entry(0, at);
        // SAFETY: the caller's promise.
        unsafe { if T::SHIFT == F16::SHIFT { value.store_f16(to) } else { BF16::round(value).store(to) } }
    }
}

impl<T: Half> Codec for Stochastic<T> {
    #[inline(always)]
    unsafe fn load<V: Lanes>(parts: Parts, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { load_half::<V, T>(parts.entry(0, at)) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(parts: Parts, at: usize, value: V, noise: V, peaks: &mut V) {
        // SAFETY: the caller's promise.
        unsafe { split_lanes::<V, T>(value, noise, 0, parts.entry(0, at), peaks) };
    }
}

impl<T: Half, R: LaneElement> Split<T, R> {
    const BITS: u32 = if size_of::<R>() == 1 { 8 } else { T::SHIFT };
}

impl<T: Half, R: LaneElement> Codec for Split<T, R> {
    #[inline(always)]
    unsafe fn load<V: Lanes>(parts: Parts, at: usize) -> V {
        // SAFETY: the caller's promise.
        unsafe { join_lanes::<V, T>(parts.entry(0, at), V::load::<R>(parts.entry(1, at)), Self::BITS) }
    }

    #[inline(always)]
    unsafe fn store<V: Lanes>(parts: Parts, at: usize, value: V, noise: V, peaks: &mut V) {
        // SAFETY: the caller's promise.
        unsafe {
            split_lanes::<V, T>(value, noise, Self::BITS, parts.entry(0, at), peaks).store::<R>(parts.entry(1, at))
        }
    }
}

/// Evaluates `$each` with `$codec` as a format's [`Codec`], or `$grouped` with it as a grouped one's coding.
macro_rules! with_codec {
    ($format:expr, $codec:ident => $each:expr, else $grouped:expr) => {{
        use $crate::compiler::ir::{DType, Format};
        use $crate::runtime::exec::cpu::codec::{BF16, F16, Nearest, Single, Split, Stochastic};
        use $crate::runtime::exec::cpu::codings::{Float8, Root};
        with_codec!(@ $format, $codec,
            Format::Plain(DType::F32) | Format::Stochastic(DType::F32) => Single = $each,
            Format::Plain(DType::F16) => Nearest<F16> = $each,
            Format::Plain(DType::BF16) => Nearest<BF16> = $each,
            Format::Stochastic(DType::F16) => Stochastic<F16> = $each,
            Format::Stochastic(DType::BF16) => Stochastic<BF16> = $each,
            Format::Split16(DType::F16) => Split<F16, i16> = $each,
            Format::Split16(_) => Split<BF16, i16> = $each,
            Format::Split8(DType::F16) => Split<F16, i8> = $each,
            Format::Split8(_) => Split<BF16, i8> = $each,
            Format::Int8 => Root<i8, 8> = $grouped,
            Format::Root8 => Root<u8, 8> = $grouped,
            Format::Fp8 => Float8<i8> = $grouped,
            Format::UnsignedFp8 => Float8<u8> = $grouped,
            Format::Int4 => Root<i8, 4> = $grouped,
            Format::Root4 => Root<u8, 4> = $grouped)
    }};
    (@ $format:expr, $codec:ident, $($case:pat => $type:ty = $value:expr),+) => {
        match $format {
            $($case => {
                type $codec = $type;
                $value
            })+
        }
    };
}
pub(super) use with_codec;
