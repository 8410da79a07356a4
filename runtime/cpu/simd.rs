//! Instruction sets.
//!
//! The interpreter is plain Rust on short arrays, which the compiler vectorises. It is compiled once
//! for the baseline target (that is NEON on ARM) and once more for AVX2, and all copies give the same bits.

use std::fmt;
use std::ops::Range;

use super::codec::{F16, Half};
use super::tile::{self, Code, Scratch};
use crate::runtime::view::View;

/// Elements in one step of an operation.
pub const LANES: usize = 8;

/// As the standard library's, but always inlined: a call would be compiled without the instruction set.
#[inline(always)]
pub fn from_fn<T: Copy, const N: usize>(entry: impl Fn(usize) -> T) -> [T; N] {
    let mut array = [entry(0); N];
    let mut n = 1;
    while n < N {
        array[n] = entry(n);
        n += 1;
    }
    array
}

/// What the compiler cannot find for itself.
pub trait Simd {
    /// Converts fp16 to f32.
    ///
    /// # Safety
    ///
    /// Here and below, the CPU must have the instruction set.
    #[inline(always)]
    unsafe fn widen(bits: [u16; LANES]) -> [f32; LANES] {
        from_fn(|lane| F16::widen(bits[lane]))
    }

    /// Converts f32 to the nearest fp16.
    #[inline(always)]
    unsafe fn narrow(values: [f32; LANES]) -> [u16; LANES] {
        from_fn(|lane| F16::narrow(values[lane]))
    }

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    unsafe fn prefetch(address: u64) {
        // SAFETY: a prefetch never faults, and both of these belong to their baseline.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
        }
    }
}

/// The target's baseline.
pub struct Portable;

impl Simd for Portable {}

#[cfg(target_arch = "x86_64")]
struct Avx2;

#[cfg(target_arch = "x86_64")]
impl Simd for Avx2 {
    #[inline(always)]
    unsafe fn widen(bits: [u16; LANES]) -> [f32; LANES] {
        // SAFETY: the caller's promise.
        bytemuck::cast(unsafe { std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(bits)) })
    }

    #[inline(always)]
    unsafe fn narrow(values: [f32; LANES]) -> [u16; LANES] {
        use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtps_ph};
        // SAFETY: the caller's promise.
        bytemuck::cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(bytemuck::cast(values)) })
    }
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
}

impl Isa {
    /// The one that every CPU of the target has.
    pub const PORTABLE: Self = Self { avx2: false };

    /// The fastest.
    pub fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c") {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    /// Runs loops on some of a tensor's pieces.
    ///
    /// # Safety
    ///
    /// As for [`tile::run`].
    pub(super) unsafe fn run(
        self,
        view: View<'_>,
        loops: &[Code],
        tensor: usize,
        pieces: Range<usize>,
        scratch: &mut Scratch,
    ) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2(view: View<'_>, loops: &[Code], tensor: usize, pieces: Range<usize>, scratch: &mut Scratch) {
                // SAFETY: the caller's promise.
                unsafe { tile::run::<Avx2>(view, loops, tensor, pieces, scratch) }
            }
            // SAFETY: only `best` sets the flag, having seen the features.
            return unsafe { avx2(view, loops, tensor, pieces, scratch) };
        }
        // SAFETY: the caller's promise.
        unsafe { tile::run::<Portable>(view, loops, tensor, pieces, scratch) }
    }

    /// Calls a function that is compiled, where it is inlined, for this instruction set.
    pub fn call<T>(self, function: impl FnOnce() -> T) -> T {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,fma,f16c")]
            fn avx2<T>(function: impl FnOnce() -> T) -> T {
                function()
            }
            // SAFETY: only `best` sets the flag, having seen the features.
            return unsafe { avx2(function) };
        }
        function()
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.avx2 { "AVX2" } else { "portable SIMD" })
    }
}
