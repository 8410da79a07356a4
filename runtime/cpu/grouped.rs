//! The 8-bit formats, whose elements share a scale in groups.

use super::codec::{BF16, Half, fraction, pick};
use crate::compiler::ir::GROUP;

/// An 8-bit code whose meaning depends on its group's scale.
pub trait Code {
    /// A value's size, which is not negative.
    fn size(value: f32) -> f32;
    /// The least scale for a group with this largest size.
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
pub struct Int8;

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
pub struct Root8;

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

#[inline(always)]
pub fn decode<C: Code>(codes: &[u8], scales: &[u16], out: &mut [f32]) {
    let ((whole, rest), (out, out_rest)) = (codes.as_chunks::<GROUP>(), out.as_chunks_mut::<GROUP>());
    for ((codes, out), &scale) in whole.iter().zip(out).zip(scales) {
        decode_group::<C>(codes, scale, out);
    }
    decode_group::<C>(rest, scales.last().copied().unwrap_or(0), out_rest);
}

#[inline(always)]
fn decode_group<C: Code>(codes: &[u8], scale: u16, out: &mut [f32]) {
    for (out, &code) in out.iter_mut().zip(codes) {
        *out = C::decode(code, BF16::widen(scale));
    }
}

/// `noise` gives the random bits for the n-th value.
#[inline(always)]
pub fn encode<C: Code>(values: &[f32], codes: &mut [u8], scales: &mut [u16], noise: impl Fn(usize) -> u32) {
    // All scales first, so that their square roots and divisions overlap.
    for (values, bits) in values.chunks(GROUP).zip(&mut *scales) {
        let mut size = 0;
        for &value in values {
            size = C::size(value).to_bits().max(size);
        }
        // Rounded up, and kept where both it and its inverse are normal.
        *bits = ((C::bound(f32::from_bits(size)).to_bits() + 0xffff) >> 16).clamp(0x0080, 0x7e80) as u16;
    }
    for (group, ((values, codes), &bits)) in values.chunks(GROUP).zip(codes.chunks_mut(GROUP)).zip(&*scales).enumerate()
    {
        let scale = BF16::widen(bits);
        let inverse = 1.0 / scale;
        for (n, (code, &value)) in codes.iter_mut().zip(values).enumerate() {
            *code = C::encode(value, scale, inverse, noise(group * GROUP + n));
        }
    }
}
