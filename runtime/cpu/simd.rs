//! Instruction sets.
//!
//! The kernels are plain loops over slices, which the compiler vectorises. Each is compiled once
//! for the baseline target (that is NEON on ARM) and once more for AVX2, and all copies give the same bits.

use std::fmt;

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
use super::codec::{F16, Half};
use super::kernels::{Entry, Kernel, Tile};
use crate::compiler::back::tiles::TileOp;

/// Elements in one vector.
pub const LANES: usize = 8;

/// What the compiler cannot find for itself.
pub trait Simd {
    /// Whether `join` and `split` ever succeed.
    const SHORTCUTS: bool = false;

    /// Converts fp16 to f32.
    ///
    /// # Safety
    ///
    /// Here and below, the CPU must have the instruction set.
    #[inline(always)]
    unsafe fn widen(bits: [u16; LANES]) -> [f32; LANES] {
        bits.map(F16::widen)
    }

    /// Converts f32 to the nearest fp16.
    #[inline(always)]
    unsafe fn narrow(values: [f32; LANES]) -> [u16; LANES] {
        values.map(F16::narrow)
    }

    /// [`codec::join`](super::codec::join) with full remainders, if none of the values is a special case.
    #[inline(always)]
    unsafe fn join<T: Half>(_nearest: [u16; LANES], _remainders: [i16; LANES]) -> Option<[f32; LANES]> {
        None
    }

    /// [`codec::split`](super::codec::split), likewise.
    #[inline(always)]
    unsafe fn split<T: Half>(_values: [f32; LANES]) -> Option<([u16; LANES], [i16; LANES])> {
        None
    }
}

/// Asks for a cache line. Any address will do.
#[inline(always)]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults, and both of these belong to their baseline.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address as *const i8);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// The target's baseline.
pub struct Portable;

impl Simd for Portable {}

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

    /// A kernel, compiled for this instruction set.
    pub(super) fn entry<K: Kernel>(self) -> Entry {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            #[target_feature(enable = "avx2,fma,f16c")]
            unsafe fn avx2<K: Kernel>(op: &TileOp, tile: &mut Tile<'_>) {
                // SAFETY: the caller's promise. Only `best` sets the flag, having seen the features.
                unsafe { K::run::<Avx2>(op, tile) }
            }
            return avx2::<K>;
        }
        K::run::<Portable>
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
