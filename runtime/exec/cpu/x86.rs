//! [`Lanes`] for AVX2 with FMA and F16C, and for AVX-512F.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block needs only the instruction set, which `Isa` has seen, and what its caller promises"
)]

use std::arch::x86_64::*;

use super::lanes::{LaneElement, Lanes, Operand};
use super::registers::{cast, choices, instructions, read, write};

#[derive(Clone, Copy)]
pub struct Avx2(__m256i);

#[derive(Clone, Copy)]
pub struct Avx512(__m512i);

impl Avx2 {
    #[inline(always)]
    fn blend(mask: __m256, yes: Self, no: Self) -> Self {
        Self(cast(unsafe { _mm256_blendv_ps(cast(no.0), cast(yes.0), mask) }))
    }
}

impl Lanes for Avx2 {
    const COUNT: usize = 8;

    #[inline(always)]
    fn int(bits: u32) -> Self {
        Self(unsafe { _mm256_set1_epi32(bits as i32) })
    }

    #[inline(always)]
    unsafe fn load<T: LaneElement>(from: *const T) -> Self {
        Self(unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm256_cvtepu8_epi32(_mm_loadl_epi64(from.cast())),
                (1, true) => _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())),
                (2, false) => _mm256_cvtepu16_epi32(read(from)),
                (2, true) => _mm256_cvtepi16_epi32(read(from)),
                _ => read(from),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: LaneElement>(self, to: *mut T) {
        // Each half gathers its lanes' low bytes at its start, and then the two starts are put together.
        unsafe {
            match size_of::<T>() {
                1 => {
                    let halves = _mm256_shuffle_epi8(self.0, _mm256_set1_epi32(0x0c08_0400));
                    let joined = _mm256_permutevar8x32_epi32(halves, _mm256_set1_epi64x(4 << 32));
                    _mm_storel_epi64(to.cast(), _mm256_castsi256_si128(joined));
                }
                2 => {
                    let halves = _mm256_shuffle_epi8(self.0, _mm256_set1_epi64x(0x0d0c_0908_0504_0100));
                    write(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64::<0b1000>(halves)));
                }
                _ => write(to, self.0),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(cast(unsafe { _mm256_cvtph_ps(read(from)) }))
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        unsafe { write(to, _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0))) }
    }

    instructions! {
        add(other) => _mm256_add_ps;
        sub(other) => _mm256_sub_ps;
        mul(other) => _mm256_mul_ps;
        div(other) => _mm256_div_ps;
        min(other) => _mm256_min_ps;
        max(other) => _mm256_max_ps;
        mul_add(by, addend) => _mm256_fmadd_ps;
        sqrt() => _mm256_sqrt_ps;
        plus(other) => _mm256_add_epi32;
        minus(other) => _mm256_sub_epi32;
        times(other) => _mm256_mullo_epi32;
        and(other) => _mm256_and_si256;
        or(other) => _mm256_or_si256;
        xor(other) => _mm256_xor_si256;
        shl(count) => _mm256_sllv_epi32;
        shr(count) => _mm256_srlv_epi32;
        min_unsigned(other) => _mm256_min_epu32;
        max_signed(other) => _mm256_max_epi32;
        to_float() => _mm256_cvtepi32_ps;
    }

    choices! {
        if_less(a, b) => _mm256_cmp_ps::<_CMP_LT_OQ>(cast(a), cast(b));
        if_below(a, b) => _mm256_cmpgt_epi32(b, a);
        if_equal(a, b) => _mm256_cmpeq_epi32(a, b);
    }

    #[inline(always)]
    fn sub_product(self, a: Self, b: Self) -> Self {
        Self(cast(unsafe { _mm256_fnmadd_ps(cast(a.0), cast(b.0), cast(self.0)) }))
    }

    #[inline(always)]
    fn prefetch(address: usize) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address as *const i8) }
    }

    #[inline(always)]
    fn largest(self) -> i32 {
        unsafe {
            let four = _mm_max_epi32(_mm256_castsi256_si128(self.0), _mm256_extracti128_si256::<1>(self.0));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b1110>(four));
            _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two)))
        }
    }

    #[inline(always)]
    fn largest_of_pairs(self, other: Self) -> Self {
        unsafe {
            let (a, b) = (cast(self.0), cast(other.0));
            let (even, odd) = (_mm256_shuffle_ps::<0x88>(a, b), _mm256_shuffle_ps::<0xdd>(a, b));
            Self(_mm256_permute4x64_epi64::<0xd8>(_mm256_max_epi32(cast(even), cast(odd))))
        }
    }

    #[inline(always)]
    fn surely_at_most(self, limit: u32) -> bool {
        // The bias makes a signed comparison order unsigned numbers.
        let [lanes, limit] = [self.plus(1 << 31).0, Self::int(limit ^ (1 << 31)).0];
        unsafe { _mm256_movemask_epi8(_mm256_cmpgt_epi32(lanes, limit)) == 0 }
    }
}

impl Avx512 {
    #[inline(always)]
    fn blend(mask: __mmask16, yes: Self, no: Self) -> Self {
        Self(unsafe { _mm512_mask_blend_epi32(mask, no.0, yes.0) })
    }
}

impl Lanes for Avx512 {
    const COUNT: usize = 16;

    #[inline(always)]
    fn int(bits: u32) -> Self {
        Self(unsafe { _mm512_set1_epi32(bits as i32) })
    }

    #[inline(always)]
    unsafe fn load<T: LaneElement>(from: *const T) -> Self {
        Self(unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => _mm512_cvtepu8_epi32(read(from)),
                (1, true) => _mm512_cvtepi8_epi32(read(from)),
                (2, false) => _mm512_cvtepu16_epi32(read(from)),
                (2, true) => _mm512_cvtepi16_epi32(read(from)),
                _ => read(from),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: LaneElement>(self, to: *mut T) {
        unsafe {
            match size_of::<T>() {
                1 => write(to, _mm512_cvtepi32_epi8(self.0)),
                2 => write(to, _mm512_cvtepi32_epi16(self.0)),
                _ => write(to, self.0),
            }
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        Self(cast(unsafe { _mm512_cvtph_ps(read(from)) }))
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        unsafe { write(to, _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(self.0))) }
    }

    instructions! {
        add(other) => _mm512_add_ps;
        sub(other) => _mm512_sub_ps;
        mul(other) => _mm512_mul_ps;
        div(other) => _mm512_div_ps;
        min(other) => _mm512_min_ps;
        max(other) => _mm512_max_ps;
        mul_add(by, addend) => _mm512_fmadd_ps;
        sqrt() => _mm512_sqrt_ps;
        plus(other) => _mm512_add_epi32;
        minus(other) => _mm512_sub_epi32;
        times(other) => _mm512_mullo_epi32;
        and(other) => _mm512_and_si512;
        or(other) => _mm512_or_si512;
        xor(other) => _mm512_xor_si512;
        shl(count) => _mm512_sllv_epi32;
        shr(count) => _mm512_srlv_epi32;
        min_unsigned(other) => _mm512_min_epu32;
        max_signed(other) => _mm512_max_epi32;
        to_float() => _mm512_cvtepi32_ps;
    }

    choices! {
        if_less(a, b) => _mm512_cmp_ps_mask::<_CMP_LT_OQ>(cast(a), cast(b));
        if_below(a, b) => _mm512_cmplt_epi32_mask(a, b);
        if_equal(a, b) => _mm512_cmpeq_epi32_mask(a, b);
    }

    #[inline(always)]
    fn sub_product(self, a: Self, b: Self) -> Self {
        Self(cast(unsafe { _mm512_fnmadd_ps(cast(a.0), cast(b.0), cast(self.0)) }))
    }

    #[inline(always)]
    fn prefetch(address: usize) {
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address as *const i8) }
    }

    /// This one needs AVX-512 BF16 too, and takes subnormals as 0.
    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        Self(cast(unsafe { _mm512_dpbf16_ps(cast(self.0), cast(a.0), cast(b.0)) }))
    }

    #[inline(always)]
    fn largest(self) -> i32 {
        unsafe { _mm512_reduce_max_epi32(self.0) }
    }

    #[inline(always)]
    fn largest_of_pairs(self, other: Self) -> Self {
        let (a, b, even) = (self.0, other.0, Self::indices().shl(1));
        Self(unsafe {
            _mm512_max_epi32(_mm512_permutex2var_epi32(a, even.0, b), _mm512_permutex2var_epi32(a, even.plus(1).0, b))
        })
    }

    #[inline(always)]
    fn surely_at_most(self, limit: u32) -> bool {
        unsafe { _mm512_cmpgt_epu32_mask(self.0, Self::int(limit).0) == 0 }
    }
}
