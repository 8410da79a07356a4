//! The trainer's random numbers.
//!
//! A generator is made afresh from the seed, a purpose and an index wherever one is needed, so a
//! checkpoint holds no generator state and a resumed run draws what the unbroken run would.

/// What the numbers are for. The discriminants are part of what a seed means.
#[derive(Clone, Copy)]
pub enum Purpose {
    Weights = 1,
    Batch = 2,
    Sample = 3,
    Cookbook = 4,
    Dropout = 5,
}

/// SplitMix64 (Steele, Lea and Flood, 2014).
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64, purpose: Purpose, index: u64) -> Self {
        [purpose as u64, index].into_iter().fold(Self(seed), |mut from, key| Self(from.bits() ^ key))
    }

    /// A number in `0..bound`.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// A number in `[0, 1)`.
    pub fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }
}
