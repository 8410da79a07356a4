//! The 8-bit formats, whose elements share a scale in groups.
//!
//! A code is a square root: it stands for `(code * scale / most)^2`, with the code's sign, where `most`
//! is 127 if it has one and else 255. That spends most codes on small values, and needs no division to
//! decode. Codes are rounded stochastically, such that the decoded value is unbiased.

use super::codec::{BF16, Half, fraction, pick};
use crate::compiler::ir::GROUP;

/// Adding this rounds a small number to an integer, and leaves that in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// The bf16 bits of the least and the largest scale, 2^-54 and 2^64, within which nothing overflows.
const SCALES: (u32, u32) = (0x2480, 0x5f80);

#[inline(always)]
fn most<const SIGNED: bool>() -> f32 {
    if SIGNED { 127.0 } else { 255.0 }
}

#[inline(always)]
fn size<const SIGNED: bool>(value: f32) -> f32 {
    if SIGNED { value.abs() } else { pick(value > 0.0, value, 0.0) }
}

#[inline(always)]
fn decode_group<const SIGNED: bool>(codes: &[u8], scale: u16, out: &mut [f32]) {
    let unit = BF16::widen(scale) * (1.0 / most::<SIGNED>());
    for (out, &code) in out.iter_mut().zip(codes) {
        let root = unit * if SIGNED { f32::from(code as i8) } else { f32::from(code) };
        *out = root * root.abs();
    }
}

/// A second moment above 0 never gets the code 0, under which a first moment would make a huge update.
#[inline(always)]
fn encode_group<const SIGNED: bool, T>(
    values: &[f32],
    scale: u16,
    codes: &mut [T],
    noise: impl Fn(usize) -> u32,
    fit: impl Fn(u32) -> T,
) {
    let per_unit = most::<SIGNED>() / BF16::widen(scale);
    for (n, (code, &value)) in codes.iter_mut().zip(values).enumerate() {
        let square = size::<SIGNED>(value) * (per_unit * per_unit);
        // Every root under 1 is rounded down to 0, so the floor of 0.25 changes nothing but a GPU's speed.
        let below = (pick(square > 0.25, square, 0.25).sqrt() - 0.5 + ROUNDER) - ROUNDER;
        let up = fraction(noise(n)) * below.mul_add(2.0, 1.0) < below.mul_add(-below, square);
        let (rounded, least) = (below + pick(up, 1.0, 0.0), pick(!SIGNED && value > 0.0, 1.0, 0.0));
        let held = pick(rounded < most::<SIGNED>(), pick(rounded < least, least, rounded), most::<SIGNED>());
        *code = fit((if SIGNED { held.copysign(value) } else { held } + ROUNDER).to_bits());
    }
}

/// The square root of a group's largest size, rounded up.
#[inline(always)]
fn scale<const SIGNED: bool>(values: &[f32]) -> u16 {
    let mut largest = 0;
    for &value in values {
        largest = size::<SIGNED>(value).to_bits().max(largest);
    }
    ((f32::from_bits(largest).sqrt().to_bits() + 0xffff) >> 16).clamp(SCALES.0, SCALES.1) as u16
}

// Whole groups are worked on as arrays of their own, whose length and separateness the compiler can see.

#[inline(always)]
pub fn decode<const SIGNED: bool>(codes: &[u8], scales: &[u16], out: &mut [f32]) {
    let ((whole, rest), (out, out_rest)) = (codes.as_chunks::<GROUP>(), out.as_chunks_mut());
    for ((&codes, out), &scale) in whole.iter().zip(out).zip(scales) {
        let mut values = [0.0; GROUP];
        decode_group::<SIGNED>(&codes, scale, &mut values);
        *out = std::hint::black_box(values);
    }
    if let Some(&scale) = scales.get(whole.len()) {
        decode_group::<SIGNED>(rest, scale, out_rest);
    }
}

/// `noise` gives the random bits for the n-th value.
#[inline(always)]
pub fn encode<const SIGNED: bool>(values: &[f32], codes: &mut [u8], scales: &mut [u16], noise: impl Fn(usize) -> u32) {
    let ((whole, rest), (codes, codes_rest)) = (values.as_chunks::<GROUP>(), codes.as_chunks_mut());
    // All scales first, so that their square roots overlap.
    for (values, bits) in whole.iter().zip(&mut *scales) {
        *bits = std::hint::black_box(scale::<SIGNED>(values));
    }
    for (group, ((values, codes), &scale)) in whole.iter().zip(codes).zip(&*scales).enumerate() {
        let mut words = [0; GROUP];
        encode_group::<SIGNED, _>(values, scale, &mut words, |n| noise(group * GROUP + n), |word| word);
        *codes = narrow(std::hint::black_box(words));
    }
    if let Some(bits) = scales.get_mut(whole.len()) {
        *bits = scale::<SIGNED>(rest);
        encode_group::<SIGNED, _>(rest, *bits, codes_rest, |n| noise(whole.len() * GROUP + n), |word| word as u8);
    }
}

#[inline(always)]
fn narrow(words: [u32; GROUP]) -> [u8; GROUP] {
    let mut codes = [0; GROUP];
    for n in 0..GROUP {
        codes[n] = words[n] as u8;
    }
    codes
}
