//! What the codes of each grouped format mean. `templates/formats.cuh` has the same ones, bit for bit.
//!
//! All round stochastically, such that the decoded value is unbiased, and keep 0 exact. A second moment above 0 never
//! gets the code 0, under which a first moment would make a huge update.

use std::marker::PhantomData;

use super::codec::SIGN;
use super::lanes::{LaneElement, Lanes};
use super::noise::UNIT;

/// The arithmetic of a grouped format. A scale is passed as the f32 that its bf16 stands for.
pub trait Coding {
    /// The type of a byte of codes, which says whether they have a sign.
    type Code: LaneElement;
    /// Whether two codes share a byte.
    const IS_PACKED: bool;
    /// Whether it takes the cheaper random bits. int8 does not, so that a stored run goes on as it would have.
    const IS_DITHERED: bool;

    /// The scale of a group with this largest [`size`](Self::size).
    fn scale<V: Lanes>(largest: V) -> V;
    /// What `decode` needs of a scale.
    fn unit<V: Lanes>(scale: V) -> V;
    /// What `encode` needs of it.
    fn factor<V: Lanes>(scale: V) -> V;
    fn decode<V: Lanes>(code: V, unit: V) -> V;
    /// The code is in the low bits.
    fn encode<V: Lanes>(value: V, factor: V, noise: V) -> V;

    /// The magnitude that a value is stored with.
    #[inline(always)]
    fn size<V: Lanes>(value: V) -> V {
        if Self::Code::SIGNED { value.abs() } else { value.max(0.0) }
    }
}

/// A code is a square root: it stands for `(code * scale / MOST)^2`, with the code's sign. That spends most codes on
/// small values, and needs no division to decode.
pub struct Root<Code, const BITS: u32>(PhantomData<Code>);

impl<Code: LaneElement, const BITS: u32> Root<Code, BITS> {
    const MOST: f32 = ((1 << (BITS - Code::SIGNED as u32)) - 1) as f32;
    /// Adding this rounds a small number to an integer, and leaves that in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// The bf16 bits of the least and the largest scale, 2^-54 and 2^64, within which nothing overflows.
    const SCALES: [u32; 2] = [0x2480, 0x5f80];
}

impl<Code: LaneElement, const BITS: u32> Coding for Root<Code, BITS> {
    type Code = Code;
    const IS_PACKED: bool = BITS == 4;
    const IS_DITHERED: bool = BITS == 4;

    /// The root of the size, rounded up.
    #[inline(always)]
    fn scale<V: Lanes>(largest: V) -> V {
        largest.sqrt().plus(0xffff).shr(16).max_signed(Self::SCALES[0]).min_unsigned(Self::SCALES[1]).shl(16)
    }

    #[inline(always)]
    fn unit<V: Lanes>(scale: V) -> V {
        scale.mul(1.0 / Self::MOST)
    }

    #[inline(always)]
    fn factor<V: Lanes>(scale: V) -> V {
        let per_unit = V::float(Self::MOST).div(scale);
        per_unit.mul(per_unit)
    }

    #[inline(always)]
    fn decode<V: Lanes>(code: V, unit: V) -> V {
        let code = if Code::SIGNED && Self::IS_PACKED { code.xor(8).minus(8) } else { code };
        let root = code.to_float().mul(unit);
        root.mul(if Code::SIGNED { root.abs() } else { root })
    }

    #[inline(always)]
    fn encode<V: Lanes>(value: V, factor: V, noise: V) -> V {
        let square = Self::size(value).mul(factor);
        // Every root under 1 is rounded down to 0, so the floor of 0.25 changes nothing but a GPU's speed.
        let rounded = square.max(0.25).sqrt().sub(0.5).add(Self::ROUNDER);
        let below = rounded.sub(Self::ROUNDER);
        // The gap to the next square, for each unit of the noise.
        let (gap, excess) = (below.mul_add(2.0 * UNIT, UNIT), square.sub_product(below, below));
        let code = if Code::SIGNED { below } else { rounded };
        let raised = noise.to_float().mul(gap).if_less(excess, code.add(1.0), code);
        if Code::SIGNED {
            return raised.min(Self::MOST).or(value.and(SIGN)).add(Self::ROUNDER);
        }
        let held = raised.min(Self::ROUNDER + Self::MOST);
        V::int(0).if_less(value, held.max(Self::ROUNDER + 1.0), held)
    }
}

/// A code is a float with four bits of exponent, which stands for itself times the scale: E4M3 with a sign, and E4M4
/// without. Scales are powers of two, so encoding is a product, an addition of noise and a shift.
pub struct Float8<Code>(PhantomData<Code>);

impl<Code: LaneElement> Float8<Code> {
    /// How many more bits of mantissa an f32 has.
    const SHIFT: u32 = if Code::SIGNED { 20 } else { 19 };
    /// The largest code, which is 448 or 496. E4M3 has a NaN above it.
    const MOST: u32 = if Code::SIGNED { 0x7e } else { 0xff };
    /// The difference of the two exponent biases, in an f32's exponent field.
    const REBIAS: u32 = 120 << 23;
    /// The smallest normal value. The subnormals are mapped linearly onto the f32 binade just under it.
    const NORMAL: f32 = 1.0 / 64.0;
    /// The exponent fields of the least and the largest scale, 2^-126 and 2^119, within which nothing overflows.
    const SCALES: [u32; 2] = [1, 246];
}

impl<Code: LaneElement> Coding for Float8<Code> {
    type Code = Code;
    const IS_PACKED: bool = false;
    const IS_DITHERED: bool = true;

    /// The least power of two that fits the size.
    #[inline(always)]
    fn scale<V: Lanes>(largest: V) -> V {
        let exponent = largest.plus(!(Self::MOST << Self::SHIFT) & 0x7f_ffff).shr(23).minus(8);
        exponent.max_signed(Self::SCALES[0]).min_unsigned(Self::SCALES[1]).shl(23)
    }

    #[inline(always)]
    fn unit<V: Lanes>(scale: V) -> V {
        scale
    }

    #[inline(always)]
    fn factor<V: Lanes>(scale: V) -> V {
        V::int(254 << 23).minus(scale)
    }

    #[inline(always)]
    fn decode<V: Lanes>(code: V, unit: V) -> V {
        let mapped = (if Code::SIGNED { code.and(0x7f) } else { code }).shl(Self::SHIFT).plus(Self::REBIAS);
        let size = mapped.mul_add(2.0, -Self::NORMAL).min(mapped).mul(unit);
        if Code::SIGNED { size.or(code.and(SIGN)) } else { size }
    }

    #[inline(always)]
    fn encode<V: Lanes>(value: V, factor: V, noise: V) -> V {
        let size = Self::size(value).mul(factor);
        let fixed = size.mul_add(0.5, Self::NORMAL / 2.0).max(size).minus(Self::REBIAS);
        let held = fixed.plus(noise.shr(24 - Self::SHIFT)).shr(Self::SHIFT).min_unsigned(Self::MOST);
        if Code::SIGNED { held.or(value.shr(24).and(0x80)) } else { V::int(0).if_less(value, held.max_signed(1), held) }
    }
}
