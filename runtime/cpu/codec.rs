//! The storage formats. `templates/formats.cuh` has the same ones, bit for bit.
//!
//! All of it is free of branches, so that it vectorises.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::simd::{LANES, Portable, Simd};
use crate::compiler::ir::{DType, Format, GROUP, noise};

const SIGN: u32 = 1 << 31;
const INFINITY: u32 = 0x7f80_0000;

#[inline(always)]
fn pick<T>(condition: bool, yes: T, no: T) -> T {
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

/// An 8-bit code whose meaning depends on its group's scale.
trait Code {
    /// What the scale must reach, in bits that are ordered as the sizes are.
    fn size(value: f32) -> f32;
    fn bound(size: f32) -> f32;
    fn decode(code: u8, scale: f32) -> f32;
    fn encode(value: f32, scale: f32, inverse: f32, noise: u32) -> u8;
}

/// A whole number held between two bounds, as an integer. NaN gives the lower bound.
#[inline(always)]
fn whole(value: f32, low: f32, high: f32) -> u8 {
    let raised = pick(value > low, value, low);
    // Adding 1.5 * 2^23 leaves the integer in the low bits.
    (pick(raised < high, raised, high) + 12_582_912.0).to_bits() as u8
}

/// `127 * 2x / (1 + |x|)` for `x = value / scale`, which spends more codes on small values.
struct Int8;

impl Code for Int8 {
    #[inline(always)]
    fn size(value: f32) -> f32 {
        value.abs()
    }

    #[inline(always)]
    fn bound(size: f32) -> f32 {
        size
    }

    #[inline(always)]
    fn decode(code: u8, scale: f32) -> f32 {
        let code = f32::from(code as i8);
        code / (254.0 - code.abs()) * scale
    }

    #[inline(always)]
    fn encode(value: f32, scale: f32, _: f32, noise: u32) -> u8 {
        let code = value / (scale + value.abs()) * 254.0;
        let below = code.floor();
        whole(below + pick(fraction(noise) < code - below, 1.0, 0.0), -127.0, 127.0)
    }
}

/// `255 * sqrt(value) / scale`, rounded so that the square is unbiased. Only 0 has the code 0.
struct Root8;

impl Code for Root8 {
    #[inline(always)]
    fn size(value: f32) -> f32 {
        pick(value > 0.0, value, 0.0)
    }

    #[inline(always)]
    fn bound(size: f32) -> f32 {
        size.sqrt()
    }

    #[inline(always)]
    fn decode(code: u8, scale: f32) -> f32 {
        let root = f32::from(code) * (scale * (1.0 / 255.0));
        root * root
    }

    #[inline(always)]
    fn encode(value: f32, _: f32, inverse: f32, noise: u32) -> u8 {
        let root = Self::size(value).sqrt() * inverse * 255.0;
        let below = root.floor();
        let up = fraction(noise) * below.mul_add(2.0, 1.0) < (root - below) * (root + below);
        whole(below + pick(up, 1.0, 0.0), pick(value > 0.0, 1.0, 0.0), 255.0)
    }
}

/// Where a run of an array's elements lies. For a grouped format it starts a group.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    /// The addresses of its main part and its extra part.
    pub parts: [u64; 2],
    /// The index of its first element in the tensor.
    pub start: usize,
}

impl Run {
    /// The run from element `start` and group `group` of an array with these parts.
    #[inline(always)]
    pub fn new(format: Format, [main, extra]: [u64; 2], start: usize, group: usize) -> Self {
        let (sizes, entry) = (format.sizes(), if format.is_grouped() { group } else { start });
        Self { parts: [main + (start * sizes[0]) as u64, extra + (entry * sizes[1]) as u64], start }
    }

    #[inline(always)]
    unsafe fn part<'a, T>(self, part: usize, count: usize) -> &'a [T] {
        // SAFETY: the promise made to `decode`.
        unsafe { from_raw_parts(self.parts[part] as *const T, count) }
    }

    #[inline(always)]
    unsafe fn part_mut<'a, T>(self, part: usize, count: usize) -> &'a mut [T] {
        // SAFETY: the promise made to `encode`.
        unsafe { from_raw_parts_mut(self.parts[part] as *mut T, count) }
    }

    #[inline(always)]
    fn noise(self, key: u32) -> impl Fn(usize) -> u32 {
        move |n| noise(key, (self.start as u32).wrapping_add(n as u32))
    }
}

#[inline(always)]
fn convert<A: Copy, B>(from: &[A], to: &mut [B], one: impl Fn(A) -> B) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = one(from);
    }
}

/// As `convert`, with a function of its own for whole vectors.
#[inline(always)]
fn convert_lanes<A: Copy, B>(from: &[A], to: &mut [B], many: impl Fn([A; LANES]) -> [B; LANES], one: impl Fn(A) -> B) {
    let ((from, from_rest), (to, to_rest)) = (from.as_chunks(), to.as_chunks_mut());
    convert(from, to, many);
    convert(from_rest, to_rest, one);
}

#[inline(always)]
fn join_all<T: Half, R: Copy + Into<i32>>(main: &[u16], extra: &[R], out: &mut [f32], bits: u32) {
    for ((out, &nearest), &remainder) in out.iter_mut().zip(main).zip(extra) {
        *out = join::<T>(nearest, remainder.into(), bits);
    }
}

#[inline(always)]
fn split_all<T: Half, R>(
    values: &[f32],
    main: &mut [u16],
    extra: &mut [R],
    bits: u32,
    noise: impl Fn(usize) -> u32,
    fit: impl Fn(i32) -> R,
) {
    for (n, ((&value, main), extra)) in values.iter().zip(main).zip(extra).enumerate() {
        let (nearest, remainder) = split::<T>(value, noise(n), bits);
        (*main, *extra) = (nearest, fit(remainder));
    }
}

#[inline(always)]
fn decode_groups<C: Code>(codes: &[u8], scales: &[u16], out: &mut [f32]) {
    for ((codes, out), &scale) in codes.chunks(GROUP).zip(out.chunks_mut(GROUP)).zip(scales) {
        convert(codes, out, |code| C::decode(code, BF16::widen(scale)));
    }
}

#[inline(always)]
fn encode_groups<C: Code>(values: &[f32], codes: &mut [u8], scales: &mut [u16], noise: impl Fn(usize) -> u32) {
    for (group, ((values, codes), bits)) in values.chunks(GROUP).zip(codes.chunks_mut(GROUP)).zip(scales).enumerate() {
        let size = values.iter().fold(0, |most: u32, &value| most.max(C::size(value).to_bits()));
        // Rounded up, and kept where both it and its inverse are normal.
        *bits = ((C::bound(f32::from_bits(size)).to_bits() + 0xffff) >> 16).clamp(0x0080, 0x7e80) as u16;
        let scale = BF16::widen(*bits);
        let inverse = 1.0 / scale;
        for (n, (code, &value)) in codes.iter_mut().zip(values).enumerate() {
            *code = C::encode(value, scale, inverse, noise(group * GROUP + n));
        }
    }
}

/// Decodes a run.
///
/// # Safety
///
/// The run must have `out.len()` elements in this format, apart from `out`, and the CPU must have `S`.
#[inline(always)]
pub(super) unsafe fn decode<S: Simd>(format: Format, run: Run, out: &mut [f32]) {
    let (n, groups) = (out.len(), out.len().div_ceil(GROUP));
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Format::Plain(DType::F16) | Format::Stochastic(DType::F16) => {
                convert_lanes(run.part(0, n), out, |x| S::widen(x), F16::widen)
            }
            Format::Plain(DType::BF16) | Format::Stochastic(DType::BF16) => convert(run.part(0, n), out, BF16::widen),
            Format::Plain(DType::F32) | Format::Stochastic(DType::F32) => out.copy_from_slice(run.part(0, n)),
            Format::Split16(DType::F16) => join_all::<F16, i16>(run.part(0, n), run.part(1, n), out, F16::SHIFT),
            Format::Split16(_) => join_all::<BF16, i16>(run.part(0, n), run.part(1, n), out, BF16::SHIFT),
            Format::Split8(DType::F16) => join_all::<F16, i8>(run.part(0, n), run.part(1, n), out, 8),
            Format::Split8(_) => join_all::<BF16, i8>(run.part(0, n), run.part(1, n), out, 8),
            Format::Int8 => decode_groups::<Int8>(run.part(0, n), run.part(1, groups), out),
            Format::Root8 => decode_groups::<Root8>(run.part(0, n), run.part(1, groups), out),
        }
    }
}

/// Encodes a run.
///
/// # Safety
///
/// As for [`decode`], and nothing else may be using the run.
#[inline(always)]
pub(super) unsafe fn encode<S: Simd>(format: Format, run: Run, values: &[f32], key: u32) {
    let (n, groups, noise) = (values.len(), values.len().div_ceil(GROUP), run.noise(key));
    let (none, short, byte) = (&mut vec![(); n], |x| x as i16, |x| x as i8);
    // SAFETY: the caller's promise.
    unsafe {
        match format {
            Format::Plain(DType::F16) => convert_lanes(values, run.part_mut(0, n), |x| S::narrow(x), F16::narrow),
            Format::Plain(DType::BF16) => convert(values, run.part_mut(0, n), BF16::narrow),
            Format::Plain(DType::F32) | Format::Stochastic(DType::F32) => run.part_mut(0, n).copy_from_slice(values),
            Format::Stochastic(DType::F16) => split_all::<F16, _>(values, run.part_mut(0, n), none, 0, noise, drop),
            Format::Stochastic(DType::BF16) => split_all::<BF16, _>(values, run.part_mut(0, n), none, 0, noise, drop),
            Format::Split16(DType::F16) => {
                split_all::<F16, _>(values, run.part_mut(0, n), run.part_mut(1, n), F16::SHIFT, noise, short)
            }
            Format::Split16(_) => {
                split_all::<BF16, _>(values, run.part_mut(0, n), run.part_mut(1, n), BF16::SHIFT, noise, short)
            }
            Format::Split8(DType::F16) => {
                split_all::<F16, _>(values, run.part_mut(0, n), run.part_mut(1, n), 8, noise, byte)
            }
            Format::Split8(_) => split_all::<BF16, _>(values, run.part_mut(0, n), run.part_mut(1, n), 8, noise, byte),
            Format::Int8 => encode_groups::<Int8>(values, run.part_mut(0, n), run.part_mut(1, groups), noise),
            Format::Root8 => encode_groups::<Root8>(values, run.part_mut(0, n), run.part_mut(1, groups), noise),
        }
    }
}

/// The runs that are a tensor's rows.
fn each_row(format: Format, parts: [u64; 2], length: usize) -> impl Iterator<Item = Run> {
    (0..).map(move |row| Run::new(format, parts, row * length, row * length.div_ceil(GROUP)))
}

/// Decodes a whole tensor.
///
/// # Safety
///
/// The parts must hold that many elements in this format, in that many rows, and be aligned for it.
pub unsafe fn decode_all(format: Format, parts: [u64; 2], elements: usize, rows: usize) -> Vec<f32> {
    let (mut values, length) = (vec![0.0; elements], (elements / rows.max(1)).max(1));
    for (out, run) in values.chunks_mut(length).zip(each_row(format, parts, length)) {
        // SAFETY: the caller's promise.
        unsafe { decode::<Portable>(format, run, out) };
    }
    values
}

/// Encodes a whole tensor.
///
/// # Safety
///
/// As for [`decode_all`], and nothing else may be using the parts.
pub unsafe fn encode_all(format: Format, parts: [u64; 2], values: &[f32], rows: usize, key: u32) {
    let length = (values.len() / rows.max(1)).max(1);
    for (values, run) in values.chunks(length).zip(each_row(format, parts, length)) {
        // SAFETY: the caller's promise.
        unsafe { encode::<Portable>(format, run, values, key) };
    }
}
