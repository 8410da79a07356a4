//! The IR's [`noise`](crate::compiler::ir::noise), for consecutive elements.

use super::lanes::{Lanes, One};
use crate::compiler::ir::{GOLDEN, SCRAMBLE};

/// What a unit of 24 random bits is worth, as a fraction.
pub const UNIT: f32 = 1.0 / 16_777_216.0;

/// A key, and the index of an element in its whole tensor.
#[derive(Clone, Copy)]
pub struct Seed {
    pub key: u32,
    pub index: u32,
}

pub struct Noise<V> {
    key: V,
    /// The next elements' indices, times [`GOLDEN`].
    spread: V,
}

impl<V: Lanes> Noise<V> {
    /// Starts `at` elements after the seed's.
    #[inline(always)]
    pub fn new(Seed { key, index }: Seed, at: usize) -> Self {
        let lanes = V::indices();
        Self { key: V::int(key), spread: lanes.times(GOLDEN).plus(index.wrapping_add(at as u32).wrapping_mul(GOLDEN)) }
    }

    /// 24 random bits for each of the next elements.
    #[inline(always)]
    pub fn draw(&mut self) -> V {
        let x = self.spread.xor(self.key);
        self.spread = self.spread.plus(GOLDEN.wrapping_mul(V::COUNT as u32));
        let x = x.xor(x.shr(16)).times(SCRAMBLE[0]);
        let x = x.xor(x.shr(15)).times(SCRAMBLE[1]);
        x.shr(8).xor(x.shr(24))
    }

    /// 24 bits for each of the next elements, at a fifth of the cost. An element's bits are as random from step to
    /// step as the key is, which is all that unbiased rounding needs. Within a step, neighbours get evenly spread ones.
    #[inline(always)]
    pub fn dither(&mut self) -> V {
        let x = self.spread.plus(self.key);
        self.spread = self.spread.plus(GOLDEN.wrapping_mul(V::COUNT as u32));
        x.shr(8)
    }

    /// The bits of `draw` as numbers in `[0, 1)`.
    #[inline(always)]
    pub fn fractions(&mut self) -> V {
        fractions(self.draw())
    }
}

/// Random bits as numbers in `[0, 1)`.
#[inline(always)]
fn fractions<V: Lanes>(noise: V) -> V {
    noise.to_float().mul(UNIT)
}

/// The same for one number.
pub fn fraction(noise: u32) -> f32 {
    fractions(One(noise)).value()
}
