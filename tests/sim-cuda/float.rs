//! IEEE 754 formats, and the roundings that the host does not offer.

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn to_integer(self, x: f64) -> f64 {
        match self {
            Self::Nearest => x.round_ties_even(),
            Self::Zero => x.trunc(),
            Self::Down => x.floor(),
            Self::Up => x.ceil(),
        }
    }

    /// `a + b`, cut to an f64 whose last bit is odd if anything was lost. A narrower format then rounds it as it would
    /// the exact sum.
    pub fn sum(self, a: f64, b: f64) -> f64 {
        // Only when rounding down do equal and opposite terms give -0.
        let sum = if self == Self::Down { -(-a - b) } else { a + b };
        let lost = if a.abs() > b.abs() { a - sum + b } else { b - sum + a };
        let neighbour = if lost > 0.0 { sum.next_up() } else { sum.next_down() };
        if lost.abs() > 0.0 && sum.to_bits() & 1 == 0 { neighbour } else { sum }
    }
}

/// The widths of the exponent and of the fraction.
#[derive(Clone, Copy, PartialEq)]
pub struct Format(i32, i32);

pub const F16: Format = Format(5, 10);
pub const BF16: Format = Format(8, 7);
pub const F32: Format = Format(8, 23);
pub const F64: Format = Format(11, 52);

impl Format {
    pub fn sign(self) -> u64 {
        1 << (self.0 + self.1)
    }

    fn infinity(self) -> u64 {
        self.sign() - (1 << self.1)
    }

    /// Replaces a subnormal by the zero of its sign.
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign() } else { bits }
    }

    /// The value of `bits`, which an f64 always holds exactly.
    #[inline]
    pub fn widen(self, bits: u64) -> f64 {
        match self {
            F32 => f32::from_bits(bits as u32).into(),
            F64 => f64::from_bits(bits),
            BF16 => f32::from_bits((bits as u32) << 16).into(),
            _ => {
                let magnitude = match bits & 0x7fff {
                    subnormal @ ..0x400 => subnormal as f64 / f64::from(1 << 24),
                    normal @ ..0x7c00 => f64::from_bits((normal << 42) + ((1023 - 15) << 52)),
                    0x7c00 => f64::INFINITY,
                    _ => f64::NAN,
                };
                f64::from_bits(magnitude.to_bits() | (bits & 0x8000) << 48)
            }
        }
    }

    /// Rounds `x` to this format. Below f64, every NaN becomes the one that a GPU makes.
    #[inline]
    pub fn narrow(self, x: f64, rounding: Rounding) -> u64 {
        match self {
            F64 => x.to_bits(),
            _ if x.is_nan() => self.sign() - 1,
            F32 if rounding == Rounding::Nearest => (x as f32).to_bits().into(),
            Self(exponent_bits, fraction_bits) => {
                let bias = (1 << (exponent_bits - 1)) - 1;
                let exponent = ((x.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(1 - bias, bias + 1);
                let scale = f64::from_bits(((1023 + fraction_bits - exponent) as u64) << 52);
                let digits = rounding.to_integer(x * scale).abs() as u64;
                // The leading digit, and any carry from rounding, add into the exponent field.
                let bits = digits.saturating_add(((exponent + bias - 1) as u64) << fraction_bits);
                let outward = rounding == if x < 0.0 { Rounding::Down } else { Rounding::Up };
                let stays_finite = x.is_finite() && rounding != Rounding::Nearest && !outward;
                bits.min(self.infinity() - u64::from(stays_finite)) | if x.is_sign_negative() { self.sign() } else { 0 }
            }
        }
    }
}
