//! IEEE 754 formats, and arithmetic under the roundings that the host does not offer.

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
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    F16,
    BF16,
    F32,
    F64,
}

impl Format {
    /// The widths of the exponent and of the fraction.
    #[inline]
    fn fields(self) -> (i32, i32) {
        match self {
            Self::F16 => (5, 10),
            Self::BF16 => (8, 7),
            Self::F32 => (8, 23),
            Self::F64 => (11, 52),
        }
    }

    #[inline]
    pub fn sign(self) -> u64 {
        1 << (self.fields().0 + self.fields().1)
    }

    #[inline]
    fn infinity(self) -> u64 {
        self.sign() - (1 << self.fields().1)
    }

    /// Replaces a subnormal by the zero of its sign.
    #[inline]
    pub fn flush(self, bits: u64) -> u64 {
        if bits & self.infinity() == 0 { bits & self.sign() } else { bits }
    }

    /// The value of `bits`, which an f64 always holds exactly.
    #[inline]
    pub fn widen(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            Self::F32 => f32::from_bits(bits as u32).into(),
            Self::BF16 => f32::from_bits((bits as u32) << 16).into(),
            Self::F16 => {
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
            Self::F64 => x.to_bits(),
            _ if x.is_nan() => self.sign() - 1,
            Self::F32 if rounding == Rounding::Nearest => (x as f32).to_bits().into(),
            _ if x.is_infinite() => self.infinity() | if x < 0.0 { self.sign() } else { 0 },
            _ => Exact::from(x).round(self, rounding),
        }
    }

    /// `a * b + c`, rounded once.
    pub fn fma(self, a: f64, b: f64, c: f64, rounding: Rounding) -> u64 {
        if !(a.is_finite() && b.is_finite() && c.is_finite()) {
            return self.narrow(a.mul_add(b, c), rounding);
        }
        Exact::from(a).times(b.into()).plus(c.into(), rounding).round(self, rounding)
    }

    pub fn multiply(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        // A zero of the product's own sign changes nothing under any rounding.
        self.fma(a, b, 0f64.copysign(a.signum() * b.signum()), rounding)
    }

    pub fn divide(self, a: f64, b: f64, rounding: Rounding) -> u64 {
        if !(a.is_finite() && b.is_finite()) || b == 0.0 {
            return self.narrow(a / b, rounding);
        }
        let (a, b) = (Exact::from(a).normalised(), Exact::from(b));
        let digits = (a.digits / b.digits) | u128::from(a.digits % b.digits != 0);
        Exact { negative: a.negative != b.negative, digits, exponent: a.exponent - b.exponent }.round(self, rounding)
    }

    pub fn sqrt(self, a: f64, rounding: Rounding) -> u64 {
        if !a.is_finite() || a <= 0.0 {
            return self.narrow(a.sqrt(), rounding);
        }
        let a = Exact::from(a).normalised();
        let square = a.digits << (a.exponent & 1);
        let digits = square.isqrt() | u128::from(square.isqrt().pow(2) != square);
        Exact { negative: false, digits, exponent: a.exponent >> 1 }.round(self, rounding)
    }
}

/// `digits * 2^exponent`, with `digits` below 2^126. Where digits were cut off, far below the place of any rounding,
/// the lowest bit is set.
#[derive(Clone, Copy)]
pub struct Exact {
    negative: bool,
    digits: u128,
    exponent: i32,
}

impl From<f64> for Exact {
    #[inline]
    fn from(x: f64) -> Self {
        let field = (x.to_bits() >> 52 & 0x7ff) as i32;
        let digits = x.to_bits() & ((1 << 52) - 1) | u64::from(field != 0) << 52;
        Self { negative: x.is_sign_negative(), digits: digits.into(), exponent: field.max(1) - 1075 }
    }
}

impl Exact {
    pub fn integer(value: i128) -> Self {
        Self { negative: value < 0, digits: value.unsigned_abs(), exponent: 0 }
    }

    /// The same number with its leading digit at bit 124. Zero gets an exponent below all others.
    fn normalised(self) -> Self {
        let shift = self.digits.leading_zeros() as i32 - 3;
        Self {
            digits: self.digits << shift,
            exponent: if self.digits == 0 { -9999 } else { self.exponent - shift },
            ..self
        }
    }

    fn times(self, other: Self) -> Self {
        let negative = self.negative != other.negative;
        Self { negative, digits: self.digits * other.digits, exponent: self.exponent + other.exponent }
    }

    fn plus(self, other: Self, rounding: Rounding) -> Self {
        let (a, b) = (self.normalised(), other.normalised());
        let (large, small) = if (a.exponent, a.digits) >= (b.exponent, b.digits) { (a, b) } else { (b, a) };
        let shift = (large.exponent - small.exponent).min(127);
        let aligned = small.digits >> shift | u128::from(small.digits & ((1 << shift) - 1) != 0);
        if large.negative == small.negative {
            return Self { digits: large.digits + aligned, ..large };
        }
        let digits = large.digits - aligned;
        Self { negative: if digits == 0 { rounding == Rounding::Down } else { large.negative }, digits, ..large }
    }

    #[inline]
    pub fn round(self, format: Format, rounding: Rounding) -> u64 {
        let sign = if self.negative { format.sign() } else { 0 };
        if self.digits == 0 {
            return sign;
        }
        let (exponent_bits, fraction_bits) = format.fields();
        let bias = (1 << (exponent_bits - 1)) - 1;
        let leading = (self.exponent + self.digits.ilog2() as i32).max(1 - bias);
        let cut = (leading - fraction_bits - self.exponent).min(127);
        // `lost` is the part that is cut off, as a fraction of the last place that is kept.
        let (kept, lost) =
            if cut > 0 { (self.digits >> cut, self.digits << (128 - cut)) } else { (self.digits << -cut, 0) };
        let outward = rounding == if self.negative { Rounding::Down } else { Rounding::Up };
        let up = if rounding == Rounding::Nearest { lost | kept & 1 > 1 << 127 } else { outward && lost != 0 };
        // The leading digit, and any carry from rounding, add into the exponent field.
        let bits = (((leading.min(bias + 1) + bias - 1) as u64) << fraction_bits) + kept as u64 + u64::from(up);
        sign | bits.min(format.infinity() - u64::from(rounding != Rounding::Nearest && !outward))
    }
}
