//! Vectors of 32-bit lanes. The kernels are written once against [`Lanes`], and give the same bits at every width.

use super::codec::{F16, Half};

/// The most lanes that a vector has.
pub const WIDEST: usize = 16;

/// A type that arrays hold.
pub trait LaneElement: Copy {
    /// Whether it is widened with its sign.
    const SIGNED: bool;
    /// As a lane.
    fn widen(self) -> u32;
    /// A lane's low bits.
    fn narrow(bits: u32) -> Self;
}

macro_rules! entries {
    ($($type:ty)+) => {$(
        impl LaneElement for $type {
            const SIGNED: bool = <$type>::MIN != 0;

            #[inline(always)]
            fn widen(self) -> u32 {
                self as u32
            }

            #[inline(always)]
            fn narrow(bits: u32) -> Self {
                bits as Self
            }
        }
    )+};
}
entries!(u8 i8 u16 i16 u32);

/// A vector, or a number that stands for a vector of its copies.
pub trait Operand<V>: Copy {
    /// The vector.
    fn lanes(self) -> V;
}

impl<V: Lanes> Operand<V> for V {
    #[inline(always)]
    fn lanes(self) -> V {
        self
    }
}

impl<V: Lanes> Operand<V> for u32 {
    #[inline(always)]
    fn lanes(self) -> V {
        V::int(self)
    }
}

impl<V: Lanes> Operand<V> for f32 {
    #[inline(always)]
    fn lanes(self) -> V {
        V::float(self)
    }
}

/// Some lanes, each of which is an f32 or an integer as the operation has it. [`One`] defines them all.
///
/// The wider types are named only by [`Isa`](crate::runtime::device::isa::Isa), once it has seen that the CPU has them.
#[allow(missing_docs, reason = "`One` is the definition")]
pub trait Lanes: Copy {
    const COUNT: usize;

    fn int(bits: u32) -> Self;

    #[inline(always)]
    fn float(value: f32) -> Self {
        Self::int(value.to_bits())
    }

    /// Each lane's own number.
    #[inline(always)]
    fn indices() -> Self {
        const INDICES: [u32; WIDEST] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
        // SAFETY: the slice has an entry for each lane.
        unsafe { Self::load(INDICES[..Self::COUNT].as_ptr()) }
    }

    /// # Safety
    ///
    /// In these four, there must be an entry for each lane.
    unsafe fn load<T: LaneElement>(from: *const T) -> Self;
    /// # Safety
    ///
    /// As for `load`.
    unsafe fn store<T: LaneElement>(self, to: *mut T);
    /// # Safety
    ///
    /// As for `load`.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// # Safety
    ///
    /// As for `load`.
    unsafe fn store_f16(self, to: *mut u16);

    // On f32s.
    fn add(self, other: impl Operand<Self>) -> Self;
    fn sub(self, other: impl Operand<Self>) -> Self;
    fn mul(self, other: impl Operand<Self>) -> Self;
    fn div(self, other: impl Operand<Self>) -> Self;
    fn min(self, other: impl Operand<Self>) -> Self;
    fn max(self, other: impl Operand<Self>) -> Self;
    fn mul_add(self, by: impl Operand<Self>, addend: impl Operand<Self>) -> Self;
    fn sqrt(self) -> Self;
    fn if_less(self, other: impl Operand<Self>, yes: impl Operand<Self>, no: impl Operand<Self>) -> Self;

    #[inline(always)]
    fn abs(self) -> Self {
        self.and(u32::MAX >> 1)
    }

    /// `self - a * b`, rounded once.
    #[inline(always)]
    fn sub_product(self, a: Self, b: Self) -> Self {
        a.mul_add(b.xor(1_u32 << 31), self)
    }

    /// Adds the products of two pairs of bf16, that of the high halves first.
    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        a.shl(16).mul_add(b.shl(16), a.and(0xffff_0000_u32).mul_add(b.and(0xffff_0000_u32), self))
    }

    // On integers.
    fn plus(self, other: impl Operand<Self>) -> Self;
    fn minus(self, other: impl Operand<Self>) -> Self;
    fn times(self, other: impl Operand<Self>) -> Self;
    fn and(self, other: impl Operand<Self>) -> Self;
    fn or(self, other: impl Operand<Self>) -> Self;
    fn xor(self, other: impl Operand<Self>) -> Self;
    fn shl(self, count: impl Operand<Self>) -> Self;
    fn shr(self, count: impl Operand<Self>) -> Self;
    fn min_unsigned(self, other: impl Operand<Self>) -> Self;
    fn max_signed(self, other: impl Operand<Self>) -> Self;
    fn to_float(self) -> Self;
    fn if_below(self, other: impl Operand<Self>, yes: impl Operand<Self>, no: impl Operand<Self>) -> Self;
    fn if_equal(self, other: impl Operand<Self>, yes: impl Operand<Self>, no: impl Operand<Self>) -> Self;

    /// Asks for a line in the second-level cache, which can have several times as many on their way as the first.
    /// Any address will do.
    #[inline(always)]
    fn prefetch(_address: usize) {}

    /// The largest lane, with its sign.
    fn largest(self) -> i32;

    /// The larger of each two neighbours, with its sign, among its own lanes followed by the other's.
    fn largest_of_pairs(self, other: Self) -> Self;

    /// Whether a shortcut for unsigned lanes up to `limit` should be taken. `false` is always a right answer.
    fn surely_at_most(self, limit: u32) -> bool;
}

/// A single lane: for what vectors leave over, and for targets without a wider type. There the compiler
/// vectorises the loops, so nothing here branches.
#[derive(Clone, Copy)]
pub struct One(pub u32);

impl One {
    #[inline(always)]
    pub fn value(self) -> f32 {
        f32::from_bits(self.0)
    }
}

macro_rules! binary {
    ($($name:ident($a:ident, $b:ident: $type:ty) => $result:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, other: impl Operand<Self>) -> Self {
            let ($a, $b): ($type, $type) = (bytemuck::cast(self.0), bytemuck::cast(other.lanes().0));
            Self(bytemuck::cast::<$type, u32>($result))
        }
    )+};
}

macro_rules! choices {
    ($($name:ident($a:ident, $b:ident: $type:ty) => $condition:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, other: impl Operand<Self>, yes: impl Operand<Self>, no: impl Operand<Self>) -> Self {
            let ($a, $b): ($type, $type) = (bytemuck::cast(self.0), bytemuck::cast(other.lanes().0));
            Self(pick($condition, yes.lanes().0, no.lanes().0))
        }
    )+};
}

#[inline(always)]
pub fn pick<T>(condition: bool, yes: T, no: T) -> T {
    std::hint::select_unpredictable(condition, yes, no)
}

impl Lanes for One {
    const COUNT: usize = 1;

    #[inline(always)]
    fn int(bits: u32) -> Self {
        Self(bits)
    }

    #[inline(always)]
    unsafe fn load<T: LaneElement>(from: *const T) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { from.read_unaligned() }.widen())
    }

    #[inline(always)]
    unsafe fn store<T: LaneElement>(self, to: *mut T) {
        // SAFETY: the caller's promise.
        unsafe { to.write_unaligned(T::narrow(self.0)) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller's promise.
        Self::float(F16::widen(unsafe { from.read_unaligned() }))
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut u16) {
        // SAFETY: the caller's promise.
        unsafe { to.write_unaligned(F16::narrow(self.value())) }
    }

    binary! {
        add(a, b: f32) => a + b;
        sub(a, b: f32) => a - b;
        mul(a, b: f32) => a * b;
        div(a, b: f32) => a / b;
        min(a, b: f32) => pick(a < b, a, b);
        max(a, b: f32) => pick(a > b, a, b);
        plus(a, b: u32) => a.wrapping_add(b);
        minus(a, b: u32) => a.wrapping_sub(b);
        times(a, b: u32) => a.wrapping_mul(b);
        and(a, b: u32) => a & b;
        or(a, b: u32) => a | b;
        xor(a, b: u32) => a ^ b;
        shl(a, b: u32) => a << b;
        shr(a, b: u32) => a >> b;
        min_unsigned(a, b: u32) => a.min(b);
        max_signed(a, b: i32) => a.max(b);
    }

    choices! {
        if_less(a, b: f32) => a < b;
        if_below(a, b: i32) => a < b;
        if_equal(a, b: u32) => a == b;
    }

    #[inline(always)]
    fn mul_add(self, by: impl Operand<Self>, addend: impl Operand<Self>) -> Self {
        Self::float(self.value().mul_add(by.lanes().value(), addend.lanes().value()))
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        Self::float(self.value().sqrt())
    }

    #[inline(always)]
    fn to_float(self) -> Self {
        Self::float(self.0 as i32 as f32)
    }

    #[inline(always)]
    fn largest(self) -> i32 {
        self.0 as i32
    }

    #[inline(always)]
    fn largest_of_pairs(self, other: Self) -> Self {
        self.max_signed(other)
    }

    #[inline(always)]
    fn surely_at_most(self, _: u32) -> bool {
        false
    }
}

/// Calls a function that is generic over lanes and takes a range of elements: with `$lanes` for the
/// whole vectors in `$range`, and with [`One`] for the rest.
macro_rules! in_lanes {
    ($lanes:ty, $range:expr, $function:ident $(::<$($generic:tt),+>)? ($($argument:expr),*)) => {{
        let std::ops::Range { start, end } = $range;
        let whole = end - (end - start) % <$lanes>::COUNT;
        $function::<$lanes $($(, $generic)+)?>(start..whole, $($argument),*);
        if whole < end {
            $function::<$crate::runtime::exec::cpu::lanes::One $($(, $generic)+)?>(whole..end, $($argument),*);
        }
    }};
}
pub(super) use in_lanes;

/// Where each vector of a range starts.
#[inline(always)]
pub fn vectors<V: Lanes>(range: std::ops::Range<usize>) -> impl Iterator<Item = usize> {
    (0..range.len() / V::COUNT).map(move |n| range.start.wrapping_add(n.wrapping_mul(V::COUNT)))
}
