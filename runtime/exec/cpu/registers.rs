//! What each instruction set builds its [`Lanes`](super::lanes::Lanes) from.

/// The operations that are one instruction.
macro_rules! instructions {
    ($($name:ident($($operand:ident),*) => $instruction:ident;)+) => {$(
        #[inline(always)]
        fn $name(self $(, $operand: impl Operand<Self>)*) -> Self {
            Self(cast(unsafe { $instruction(cast(self.0) $(, cast($operand.lanes().0))*) }))
        }
    )+};
}

/// The operations that are a comparison, and then the type's `blend`.
macro_rules! choices {
    ($($name:ident($a:ident, $b:ident) => $mask:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, other: impl Operand<Self>, yes: impl Operand<Self>, no: impl Operand<Self>) -> Self {
            let ($a, $b) = (self.0, other.lanes().0);
            Self::blend(cast(unsafe { $mask }), yes.lanes(), no.lanes())
        }
    )+};
}

/// A register as another type of register.
#[inline(always)]
pub fn cast<A: Copy, B>(register: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the sizes are equal, and any bits make a register.
    unsafe { std::mem::transmute_copy(&register) }
}

#[inline(always)]
pub unsafe fn read<T, Register>(from: *const T) -> Register {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<Register>().read_unaligned() }
}

#[inline(always)]
pub unsafe fn write<T, Register>(to: *mut T, register: Register) {
    // SAFETY: the caller's promise.
    unsafe { to.cast::<Register>().write_unaligned(register) }
}

pub(super) use {choices, instructions};
