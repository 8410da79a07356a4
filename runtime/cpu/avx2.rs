//! What AVX2, FMA and F16C add to the portable kernels.
//!
//! Between the subnormals and the largest value, a remainder is just the difference of two f32s' bits.
//! That takes a third of the general codec's instructions, and few vectors need more.

#![allow(clippy::undocumented_unsafe_blocks, reason = "each block needs only the instruction set, as `Simd` says")]

use std::arch::x86_64::*;

use bytemuck::cast;

use super::codec::{F16, Half};
use super::simd::{LANES, Simd};

pub struct Avx2;

/// The bits of the least value of `T` that is spaced like an f32 on both sides.
const fn least<T: Half>() -> u16 {
    if T::SHIFT == F16::SHIFT { 0x0401 } else { 1 }
}

#[inline(always)]
unsafe fn halves(x: __m256i) -> (__m128i, __m128i) {
    unsafe { (_mm256_castsi256_si128(x), _mm256_extracti128_si256::<1>(x)) }
}

impl Simd for Avx2 {
    const SHORTCUTS: bool = true;

    #[inline(always)]
    unsafe fn widen(bits: [u16; LANES]) -> [f32; LANES] {
        cast(unsafe { _mm256_cvtph_ps(cast(bits)) })
    }

    #[inline(always)]
    unsafe fn narrow(values: [f32; LANES]) -> [u16; LANES] {
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }

    #[inline(always)]
    unsafe fn join<T: Half>(nearest: [u16; LANES], remainders: [i16; LANES]) -> Option<[f32; LANES]> {
        unsafe {
            let magnitudes = _mm_and_si128(cast(nearest), _mm_set1_epi16(0x7fff));
            let above_least = _mm_sub_epi16(magnitudes, _mm_set1_epi16(least::<T>() as i16));
            let excess = _mm_subs_epu16(above_least, _mm_set1_epi16((T::INFINITE as u16 - 1 - least::<T>()) as i16));
            if _mm_testz_si128(excess, excess) == 0 {
                return None;
            }
            let wide = if T::SHIFT == F16::SHIFT {
                cast(Self::widen(nearest))
            } else {
                _mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(cast(nearest)))
            };
            Some(cast(_mm256_add_epi32(wide, _mm256_cvtepi16_epi32(cast(remainders)))))
        }
    }

    #[inline(always)]
    unsafe fn split<T: Half>(values: [f32; LANES]) -> Option<([u16; LANES], [i16; LANES])> {
        let ([low, high], half) =
            ([T::widen(least::<T>()).to_bits(), T::widen(T::INFINITE as u16 - 1).to_bits()], 1 << (T::SHIFT - 1));
        unsafe {
            // Doubling drops the sign, and the bias makes a signed comparison order the rest from `low`.
            let bits: __m256i = cast(values);
            let biased = _mm256_add_epi32(
                _mm256_add_epi32(bits, bits),
                _mm256_set1_epi32(i32::MIN.wrapping_sub(2 * low as i32)),
            );
            let outside =
                _mm256_cmpgt_epi32(biased, _mm256_set1_epi32(i32::MIN.wrapping_add_unsigned(2 * (high - low))));
            if _mm256_movemask_epi8(outside) != 0 {
                return None;
            }
            let nearest =
                _mm256_and_si256(_mm256_add_epi32(bits, _mm256_set1_epi32(half)), _mm256_set1_epi32(-2 * half));
            let (first, second) =
                halves(_mm256_max_epi32(_mm256_sub_epi32(bits, nearest), _mm256_set1_epi32(1 - half)));
            let narrow = if T::SHIFT == F16::SHIFT {
                Self::narrow(cast(nearest))
            } else {
                let (first, second) = halves(_mm256_srli_epi32::<16>(nearest));
                cast(_mm_packus_epi32(first, second))
            };
            Some((narrow, cast(_mm_packs_epi32(first, second))))
        }
    }
}
