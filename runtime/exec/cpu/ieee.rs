//! The default floating-point environment, whatever the caller has made of its own.
//!
//! A thread may flush subnormals to zero, as after `torch.set_flush_denormal(True)` or in a library built with
//! `-ffast-math`, or round in another direction. The threads that it starts inherit that.

use std::marker::PhantomData;

/// While it lives, this thread keeps subnormals, rounds to nearest and traps nothing. Then the thread has its own
/// settings back.
///
/// The switch is ordered with accesses to memory, so it covers all arithmetic that starts and ends there.
#[must_use]
pub struct Ieee {
    /// The caller's control register, if it had to be changed.
    saved: Option<register::Bits>,
    /// The register is the thread's own.
    thread: PhantomData<*const ()>,
}

impl Ieee {
    pub fn enter() -> Self {
        let saved = Some(register::read()).filter(|bits| bits & register::CONTROLS != register::DEFAULT);
        if let Some(bits) = saved {
            register::write(bits & !register::CONTROLS | register::DEFAULT);
        }
        Self { saved, thread: PhantomData }
    }
}

impl Drop for Ieee {
    fn drop(&mut self) {
        self.saved.into_iter().for_each(register::write);
    }
}

/// MXCSR.
#[cfg(all(any(target_arch = "x86", target_arch = "x86_64"), target_feature = "sse"))]
mod register {
    use std::arch::asm;

    pub type Bits = u32;
    /// All but the flags that record exceptions.
    pub const CONTROLS: Bits = 0xffc0;
    /// Every exception is masked.
    pub const DEFAULT: Bits = 0x1f80;

    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: it stores four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the value is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;
    /// Flushing, rounding, the traps, the default NaN and the alternative formats and handling.
    pub const CONTROLS: Bits = 0x07c8_9f07;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        let bits;
        // SAFETY: it only reads the register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack, preserves_flags)) };
        bits
    }

    pub fn write(bits: Bits) {
        // SAFETY: the value is the one that Rust assumes, or the one that the thread came with.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// On other CPUs the environment is left as it is.
#[cfg(not(any(
    all(any(target_arch = "x86", target_arch = "x86_64"), target_feature = "sse"),
    target_arch = "aarch64"
)))]
mod register {
    pub type Bits = u32;
    pub const CONTROLS: Bits = !0;
    pub const DEFAULT: Bits = 0;

    pub fn read() -> Bits {
        DEFAULT
    }

    pub fn write(_: Bits) {}
}
