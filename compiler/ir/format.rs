//! How arrays lie in memory. The exact encodings are in `runtime/cpu/codec.rs` and `grouped.rs`.

use std::fmt;

/// The type of a parameter's or a gradient's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
}

impl DType {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "fp32",
            Self::BF16 => "bf16",
            Self::F16 => "fp16",
        })
    }
}

/// Elements that share one scale in [`Format::Int8`]. A group never crosses the end of a row.
pub const GROUP: usize = 32;

/// How an array's f32 values are stored: in a main part, and for some formats an extra one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Rounded to nearest.
    Plain(DType),
    /// 16 bits, rounded stochastically.
    Stochastic(DType),
    /// The nearest 16-bit value, and an i16 remainder that makes it an f32 again.
    Split16(DType),
    /// The nearest 16-bit value, and an i8 remainder rounded stochastically.
    Split8(DType),
    /// An i8 code of the signed square root, and a bf16 scale for each [`GROUP`].
    Int8,
    /// A u8 code of the square root, and a bf16 scale for each [`GROUP`].
    Root8,
}

impl Format {
    /// Plain single precision.
    pub const F32: Self = Self::Plain(DType::F32);

    /// Bytes in one entry of the main part and of the extra part.
    pub fn sizes(self) -> [usize; 2] {
        match self {
            Self::Plain(dtype) | Self::Stochastic(dtype) => [dtype.size(), 0],
            Self::Split16(_) => [2, 2],
            Self::Split8(_) => [2, 1],
            Self::Int8 | Self::Root8 => [1, 2],
        }
    }

    /// Whether the extra part has an entry for each [`GROUP`], not for each element.
    pub fn is_grouped(self) -> bool {
        matches!(self, Self::Int8 | Self::Root8)
    }

    /// Whether storing a value takes random bits.
    pub fn is_stochastic(self) -> bool {
        !matches!(self, Self::Plain(_) | Self::Split16(_))
    }

    /// The largest magnitude that it stores as a finite number. Only rounding to nearest can overflow.
    pub fn largest(self) -> f32 {
        match self {
            Self::Plain(DType::F16) => 65520_f32.next_down(),
            Self::Plain(DType::BF16) => f32::from_bits(0x7f7f_7fff),
            _ => f32::MAX,
        }
    }

    /// Bytes for each element, both parts together.
    pub fn bytes(self) -> f64 {
        let [main, extra] = self.sizes().map(|size| size as f64);
        main + if self.is_grouped() { extra / GROUP as f64 } else { extra }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Plain(dtype) => write!(f, "{dtype}"),
            Self::Stochastic(dtype) => write!(f, "stochastic {dtype}"),
            Self::Split16(dtype) => write!(f, "{dtype} + 16-bit remainder"),
            Self::Split8(dtype) => write!(f, "{dtype} + 8-bit remainder"),
            Self::Int8 => f.write_str("int8"),
            Self::Root8 => f.write_str("uint8"),
        }
    }
}
