//! The 16-bit floats and master weights, on every 16-bit value.

use half::{bf16, f16};
use recipe::internal::device::isa::Isa;
use recipe::internal::exec::cpu::codec::{BF16, F16, Half, join, split};
use recipe::internal::exec::cpu::{decode_all, encode_all};
use recipe::internal::ir::{DType, Format, mix};

fn same(a: f32, b: f32) -> bool {
    a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())
}

/// Every f32 whose last 12 bits are at or next to 0. That has all ties of both types, and their neighbours.
fn samples() -> impl Iterator<Item = f32> {
    (0..1_u32 << 20).flat_map(|high| [0, 1, 0x777, 0xfff].map(|low| f32::from_bits(high << 12 | low)))
}

fn converts_as<T: Half>(widen: fn(u16) -> f32, narrow: fn(f32) -> f32) {
    (0..=u16::MAX).for_each(|bits| assert!(same(T::widen(bits), widen(bits)), "{bits:#x}"));
    samples().for_each(|value| assert!(same(widen(T::narrow(value)), narrow(value)), "{value:e}"));
}

#[test]
fn conversions_are_those_of_half() {
    converts_as::<F16>(|bits| f16::from_bits(bits).to_f32(), |value| f16::from_f32(value).to_f32());
    converts_as::<BF16>(|bits| bf16::from_bits(bits).to_f32(), |value| bf16::from_f32(value).to_f32());
}

fn keeps_every_value<T: Half>() {
    let most = (1 << (T::SHIFT - 1)) - 1;
    for bits in 0..=u16::MAX {
        let value = T::widen(bits);
        assert!(same(join::<T>(bits, 0, T::SHIFT), value), "{bits:#x}");
        for remainder in [-most, -most / 2, -1, 0, 1, most / 2, most] {
            let master = join::<T>(bits, remainder, T::SHIFT);
            assert!(same(T::widen(T::narrow(master)), value), "{bits:#x} with {remainder} is {master:e}");
            for noise in [0, u32::MAX] {
                let (nearest, left) = split::<T>(master, noise, T::SHIFT);
                assert!(same(T::widen(nearest), value), "{bits:#x} with {remainder}");
                assert!(same(join::<T>(nearest, left, T::SHIFT), master), "{bits:#x} with {remainder}");
            }
        }
    }
}

/// That is what lets a user overwrite a weight: zeros, powers of two and infinities too.
#[test]
fn any_weight_with_any_remainder_rounds_back_to_itself() {
    keeps_every_value::<F16>();
    keeps_every_value::<BF16>();
}

fn restores<T: Half>(smallest: f32, largest: f32) {
    for value in samples() {
        let (nearest, remainder) = split::<T>(value, 0, T::SHIFT);
        let (weight, master) = (T::widen(nearest), join::<T>(nearest, remainder, T::SHIFT));
        if !value.is_finite() {
            assert!(same(weight, value) && same(master, value), "{value}");
        } else if value.abs() > largest {
            assert_eq!(weight, largest.copysign(value));
        } else {
            let distance = |other: f32| (f64::from(other) - f64::from(value)).abs();
            let ulp = f64::from(value.abs().max(smallest).next_up() - value.abs().max(smallest));
            assert!(distance(master) <= 2.0 * ulp, "{value:e} came back as {master:e}");
            assert!(value.abs() < smallest || master.to_bits().abs_diff(value.to_bits()) <= 1, "{value:e}");
            assert!(distance(weight) <= distance(T::widen(T::narrow(value))) + 2.0 * ulp, "{value:e} is {weight:e}");
        }
    }
}

#[test]
fn a_master_comes_back_within_one_fp32_ulp_and_a_finite_one_stays_finite() {
    restores::<F16>(f16::MIN_POSITIVE.to_f32(), f16::MAX.to_f32());
    restores::<BF16>(0.0, bf16::MAX.to_f32());
}

/// Neighbouring samples fill whole vectors, so the shortcuts are taken right up to the ends of their ranges.
#[test]
fn every_instruction_set_has_the_codecs_of_a_single_lane() {
    let halves = [Format::Plain, Format::Stochastic, Format::Split16, Format::Split8];
    let halves = halves.into_iter().flat_map(|format| [DType::F16, DType::BF16].map(format));
    // A row that ends inside a vector, and inside a group.
    let (rows, length) = (4099, 1019);
    // Arithmetic gives only quiet NaNs. ARM's maximum treats the others in a way of its own.
    let quiet = |value: f32| if value.is_nan() { f32::from_bits(value.to_bits() | 1 << 22) } else { value };
    let all: Vec<f32> = samples().take(rows * length).collect();
    for format in halves.chain(Format::all(DType::F32).filter(|format| format.is_grouped())) {
        let values: Vec<f32> =
            all.iter().map(|&value| if format.is_grouped() { quiet(value) } else { value }).collect();
        let room = || [(); 2].map(|()| vec![0_u16; values.len()]);
        let decoded = |isa, parts: &[Vec<u16>; 2]| {
            // SAFETY: no format has more than 2 bytes for an element in either part.
            unsafe { decode_all(isa, format, parts.each_ref().map(|part| part.as_ptr() as u64), values.len(), rows) }
        };
        let encoded = |isa| {
            let mut parts = room();
            // SAFETY: as above.
            unsafe { encode_all(isa, format, parts.each_mut().map(|part| part.as_mut_ptr() as u64), &values, rows, 7) };
            parts
        };
        // Every 16-bit value, with any remainder that a step leaves.
        let mut stored = encoded(Isa::PORTABLE);
        let expected = decoded(Isa::PORTABLE, &stored);
        stored[0].iter_mut().enumerate().for_each(|(n, main)| *main = (n / 64 + mix(0, n as u32) as usize % 2) as u16);
        let overwritten = decoded(Isa::PORTABLE, &stored);
        for isa in Isa::all().skip(1) {
            let all_same = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(&a, &b)| same(a, b));
            assert!(all_same(&decoded(Isa::PORTABLE, &encoded(isa)), &expected), "{isa} encodes {format}");
            assert!(all_same(&decoded(isa, &stored), &overwritten), "{isa} decodes {format}");
        }
    }
}
