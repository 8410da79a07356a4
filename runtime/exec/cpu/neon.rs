//! [`Lanes`] for NEON, which every 64-bit ARM CPU has.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block needs only the instruction set, and what its caller promises"
)]

use std::arch::aarch64::*;
use std::arch::asm;

use super::lanes::{LaneElement, Lanes, Operand};
use super::registers::{cast, choices, instructions, read, write};

#[derive(Clone, Copy)]
pub struct Neon(uint32x4_t);

impl Neon {
    #[inline(always)]
    fn blend(mask: uint32x4_t, yes: Self, no: Self) -> Self {
        Self(unsafe { vbslq_u32(mask, yes.0, no.0) })
    }
}

impl Lanes for Neon {
    const COUNT: usize = 4;

    #[inline(always)]
    fn int(bits: u32) -> Self {
        Self(unsafe { vdupq_n_u32(bits) })
    }

    #[inline(always)]
    unsafe fn load<T: LaneElement>(from: *const T) -> Self {
        Self(unsafe {
            match (size_of::<T>(), T::SIGNED) {
                (1, false) => vmovl_u16(vget_low_u16(vmovl_u8(cast(vdup_n_u32(read(from)))))),
                (1, true) => cast(vmovl_s16(vget_low_s16(vmovl_s8(cast(vdup_n_u32(read(from))))))),
                (2, false) => vmovl_u16(read(from)),
                (2, true) => cast(vmovl_s16(read(from))),
                _ => read(from),
            }
        })
    }

    #[inline(always)]
    unsafe fn store<T: LaneElement>(self, to: *mut T) {
        unsafe {
            let halves = vmovn_u32(self.0);
            match size_of::<T>() {
                1 => write(to, vget_lane_u32::<0>(cast(vmovn_u16(vcombine_u16(halves, halves))))),
                2 => write(to, halves),
                _ => write(to, self.0),
            }
        }
    }

    // Rust's intrinsics for these two need the optional fp16 arithmetic, and the instructions do not.
    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        let (halves, wide): (uint16x4_t, _);
        unsafe {
            halves = read(from);
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) halves, options(pure, nomem, nostack));
        }
        Self(wide)
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        let halves: uint16x4_t;
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) self.0, options(pure, nomem, nostack));
            write(to, halves);
        }
    }

    instructions! {
        add(other) => vaddq_f32;
        sub(other) => vsubq_f32;
        mul(other) => vmulq_f32;
        div(other) => vdivq_f32;
        sqrt() => vsqrtq_f32;
        plus(other) => vaddq_u32;
        minus(other) => vsubq_u32;
        times(other) => vmulq_u32;
        and(other) => vandq_u32;
        or(other) => vorrq_u32;
        xor(other) => veorq_u32;
        shl(count) => vshlq_u32;
        min_unsigned(other) => vminq_u32;
        max_signed(other) => vmaxq_s32;
        to_float() => vcvtq_f32_s32;
    }

    choices! {
        if_less(a, b) => vcltq_f32(cast(a), cast(b));
        if_below(a, b) => vcltq_s32(cast(a), cast(b));
        if_equal(a, b) => vceqq_u32(a, b);
    }

    // NEON's own minimum and maximum treat NaN and the two zeros in another way.
    #[inline(always)]
    fn min(self, other: impl Operand<Self>) -> Self {
        self.if_less(other, self, other)
    }

    #[inline(always)]
    fn max(self, other: impl Operand<Self>) -> Self {
        other.lanes().if_less(self, self, other)
    }

    #[inline(always)]
    fn mul_add(self, by: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
        Self(cast(unsafe { vfmaq_f32(cast(addend.lanes().0), cast(self.0), cast(by.lanes().0)) }))
    }

    #[inline(always)]
    fn shr(self, count: impl Operand<Self>) -> Self {
        self.shl(Self::int(0).minus(count))
    }

    #[inline(always)]
    fn prefetch(address: usize) {
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }

    #[inline(always)]
    fn largest(self) -> i32 {
        unsafe { vmaxvq_s32(cast(self.0)) }
    }

    #[inline(always)]
    fn largest_of_pairs(self, other: Self) -> Self {
        Self(cast(unsafe { vpmaxq_s32(cast(self.0), cast(other.0)) }))
    }

    #[inline(always)]
    fn surely_at_most(self, limit: u32) -> bool {
        unsafe { vmaxvq_u32(self.0) <= limit }
    }
}
