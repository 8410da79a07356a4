//! Arithmetic, defined once for constant folding, the reference evaluator and the CPU.

/// An operation on one item's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "`Prim::f32` and `Prim::f64` are the definition")]
pub enum Prim {
    Copy,
    Add,
    Mul,
    Div,
    Fma,
    Sqrt,
    Abs,
    Floor,
    Min,
    Max,
    Less,
    AtMost,
    Equal,
    Select,
    Pow,
    Exp,
    Log,
    Cos,
    Tanh,
    Atan2,
    /// The nearest bf16 to the nearest f32.
    RoundBF16,
    /// The same for fp16.
    RoundF16,
    /// Hashes two 32-bit integers into one. Above element level only.
    Mix,
    /// The f32 with the given bits. Above element level only.
    FromBits,
    /// What an element with the first value becomes when it is multiplied by the second. Above element level only.
    Scale,
}

macro_rules! evaluate {
    ($float:ident) => {
        /// The result in this precision. Operands that the operation does not have are ignored.
        #[inline(always)]
        pub fn $float(self, a: $float, b: $float, c: $float) -> $float {
            let pick = |condition: bool, yes: $float, no: $float| if condition { yes } else { no };
            match self {
                Self::Copy => a,
                Self::Add => a + b,
                Self::Mul => a * b,
                Self::Div => a / b,
                Self::Fma => a.mul_add(b, c),
                Self::Sqrt => a.sqrt(),
                Self::Abs => a.abs(),
                Self::Floor => a.floor(),
                // Spelled as comparisons, because targets disagree on NaN and on the sign of zero.
                Self::Min => pick(b < a, b, a),
                Self::Max => pick(a < b, b, a),
                Self::Less => pick(a < b, 1.0, 0.0),
                Self::AtMost => pick(a <= b, 1.0, 0.0),
                Self::Equal => pick(a == b, 1.0, 0.0),
                Self::Select => pick(a != 0.0, b, c),
                Self::Pow => a.powf(b),
                Self::Exp => a.exp(),
                Self::Log => a.ln(),
                Self::Cos => a.cos(),
                Self::Tanh => a.tanh(),
                Self::Atan2 => a.atan2(b),
                Self::RoundBF16 => half::bf16::from_f32_const(a as f32).to_f32_const() as $float,
                Self::RoundF16 => half::f16::from_f32_const(a as f32).to_f32_const() as $float,
                Self::Mix => mix(a as u32, b as u32) as $float,
                Self::FromBits => f32::from_bits(a as u32) as $float,
                Self::Scale => split_factor(b as f64).iter().fold(a as f32, |x, part| x * part) as $float,
            }
        }
    };
}

impl Prim {
    evaluate!(f32);
    evaluate!(f64);
}

/// Whether a factor lies beyond the range in which an f32 keeps its precision.
#[inline(always)]
pub fn is_wide(factor: f64) -> bool {
    factor.abs() > LARGEST || (factor.abs() < SMALLEST && factor != 0.0)
}

const LARGEST: f64 = (1_u128 << 127) as f64;
const SMALLEST: f64 = f32::MIN_POSITIVE as f64;

/// The two numbers that an element is multiplied by, in turn, for a coarser factor. The first is a power of two,
/// and is 1 unless the factor [is wide](is_wide). So `1e-39 * (1 / 1e-39)` is 1, though no f32 holds 1e39.
#[inline(always)]
pub fn split_factor(factor: f64) -> [f32; 2] {
    let shift = if is_wide(factor) { factor.abs().clamp(SMALLEST, LARGEST) } else { 1.0 };
    [shift as f32, (factor / shift) as f32]
}

/// How many values become one. All start from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum.
    Sum,
    /// The sum of squares, which neither overflows nor underflows for f32 operands.
    SumSquares,
    /// The largest magnitude, or NaN if there is one.
    AbsMax,
    /// The same within one rank. Over `n` ranks it may be up to `n^(1/4)` times too large, for which it takes
    /// one sum instead of a place for each rank. The planner leaves none.
    Bound,
}

impl Reduction {
    /// The reduction that merges partial results of this one.
    pub fn merge(self) -> Self {
        if self == Self::SumSquares { Self::Sum } else { self }
    }

    /// Takes one more value into a result.
    #[inline(always)]
    pub fn step(self, result: f64, value: f64) -> f64 {
        match self {
            Self::Sum => result + value,
            Self::SumSquares => result + value * value,
            Self::AbsMax | Self::Bound => f64::from_bits(result.to_bits().max(value.abs().to_bits())),
        }
    }
}

/// The multipliers of `scramble`.
pub const SCRAMBLE: [u32; 2] = [0x7feb_352d, 0x846c_a68b];
/// 2^32 over the golden ratio, whose multiples spread evenly.
pub const GOLDEN: u32 = 0x9e37_79b9;

/// A bijection in which every input bit flips about half of the output (Wellons's `lowbias32`).
#[inline(always)]
fn scramble(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(SCRAMBLE[0]);
    x = (x ^ (x >> 15)).wrapping_mul(SCRAMBLE[1]);
    x ^ (x >> 16)
}

/// Derives a key from another and a number.
pub fn mix(key: u32, value: u32) -> u32 {
    scramble(scramble(key).wrapping_add(GOLDEN) ^ value)
}

/// A key from a name.
pub fn hash(name: &str) -> u32 {
    name.bytes().fold(0, |key, byte| mix(key, byte.into()))
}

/// 24 random bits for an element. The index is taken modulo 2^32.
#[inline(always)]
pub fn noise(key: u32, index: u32) -> u32 {
    scramble(index.wrapping_mul(GOLDEN) ^ key) >> 8
}
