//! How arrays lie in memory.
//!
//! Each format is described once, in [`Format::encoding`]. A back end picks its codec with a match that names every
//! format, so a new one does not compile until both back ends have it.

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
    pub(crate) const ALL: [Self; 3] = [Self::F32, Self::BF16, Self::F16];

    /// Bytes in one element.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(EntryType::Float(*self).name())
    }
}

/// Elements that share one scale in a grouped format. A group never crosses the end of a row.
pub const GROUP: usize = 32;

/// Declares [`Format`] together with the list of its values, so that the list cannot lack one.
macro_rules! formats {
    ($($(#[$doc:meta])* $name:ident $(($dtype:ty))?,)+) => {
        /// How an array's f32 values are stored: in a main part, and for some formats an extra one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Format { $($(#[$doc])* $name $(($dtype))?,)+ }

        impl Format {
            /// Every format. Those that take a type have this one.
            pub fn all(dtype: DType) -> impl Iterator<Item = Self> {
                [$(Self::$name $((<$dtype>::from(dtype)))?),+].into_iter()
            }
        }
    };
}

formats! {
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
    /// An E4M3 float, and a power of two as the scale of each [`GROUP`].
    Fp8,
    /// The same with the sign's bit in the mantissa.
    UnsignedFp8,
    /// [`Self::Int8`] in four bits.
    Int4,
    /// [`Self::Root8`] in four bits.
    Root4,
}

/// The type of a part's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names are the types")]
pub enum EntryType {
    Float(DType),
    I16,
    I8,
    U8,
}

impl EntryType {
    /// What recipes and frameworks call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Float(DType::F32) => "fp32",
            Self::Float(DType::BF16) => "bf16",
            Self::Float(DType::F16) => "fp16",
            Self::I16 => "int16",
            Self::I8 => "int8",
            Self::U8 => "uint8",
        }
    }

    /// Bytes in one entry.
    pub fn size(self) -> usize {
        match self {
            Self::Float(dtype) => dtype.size(),
            Self::I16 => 2,
            Self::I8 | Self::U8 => 1,
        }
    }
}

/// What a format's extra part holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    /// For each element, what the main part has rounded away.
    Remainder,
    /// For each [`GROUP`], what its int8 codes are multiplied by.
    Scale,
    /// The same for fp8. Its codes have int8's types, so only this part's name tells the two apart.
    Fp8Scale,
    /// The same for int4.
    Int4Scale,
}

impl Extra {
    /// What follows the array's name in the part's.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Remainder => ".remainder",
            Self::Scale => ".scale",
            Self::Fp8Scale => ".fp8.scale",
            Self::Int4Scale => ".int4.scale",
        }
    }
}

/// What a [`Format`] is made of.
#[derive(Clone, Copy, Debug)]
pub struct Encoding {
    /// The main part.
    pub main: EntryType,
    /// How many elements share one of its entries, the first in the low bits. Each row starts a new entry.
    pub per_entry: usize,
    /// The extra part, if there is one.
    pub extra: Option<(Extra, EntryType)>,
    /// Whether storing a value takes random bits.
    pub is_stochastic: bool,
}

impl Format {
    /// Plain single precision.
    pub const F32: Self = Self::Plain(DType::F32);

    /// Its parts and its rounding. Sizes, the names and types in a checkpoint, and what a framework allocates all
    /// follow from this.
    pub fn encoding(self) -> Encoding {
        let scale = |extra| Some((extra, EntryType::Float(DType::BF16)));
        let (main, extra, is_stochastic) = match self {
            Self::Plain(dtype) => (EntryType::Float(dtype), None, false),
            Self::Stochastic(dtype) => (EntryType::Float(dtype), None, true),
            Self::Split16(dtype) => (EntryType::Float(dtype), Some((Extra::Remainder, EntryType::I16)), false),
            Self::Split8(dtype) => (EntryType::Float(dtype), Some((Extra::Remainder, EntryType::I8)), true),
            Self::Int8 => (EntryType::I8, scale(Extra::Scale), true),
            Self::Root8 => (EntryType::U8, scale(Extra::Scale), true),
            Self::Fp8 => (EntryType::I8, scale(Extra::Fp8Scale), true),
            Self::UnsignedFp8 => (EntryType::U8, scale(Extra::Fp8Scale), true),
            Self::Int4 => (EntryType::I8, scale(Extra::Int4Scale), true),
            Self::Root4 => (EntryType::U8, scale(Extra::Int4Scale), true),
        };
        Encoding { main, per_entry: if matches!(self, Self::Int4 | Self::Root4) { 2 } else { 1 }, extra, is_stochastic }
    }

    /// What tells a format of two parts from all others: the names of their types, and the extra one's suffix.
    pub fn part_names(self) -> Option<[&'static str; 3]> {
        let Encoding { main, extra, .. } = self.encoding();
        extra.map(|(extra, entry)| [main.name(), entry.name(), extra.suffix()])
    }

    /// Bytes in one entry of the main part and of the extra part.
    pub fn sizes(self) -> [usize; 2] {
        let Encoding { main, extra, .. } = self.encoding();
        [main.size(), extra.map_or(0, |(_, entry)| entry.size())]
    }

    /// Whether the extra part has an entry for each [`GROUP`], not for each element.
    pub fn is_grouped(self) -> bool {
        self.encoding().extra.is_some_and(|(extra, _)| extra != Extra::Remainder)
    }

    /// Its twin with a sign, which has the name that recipes use for both.
    pub fn signed(self) -> Self {
        match self {
            Self::Root8 => Self::Int8,
            Self::UnsignedFp8 => Self::Fp8,
            Self::Root4 => Self::Int4,
            _ => self,
        }
    }

    /// Whether storing a value takes random bits.
    pub fn is_stochastic(self) -> bool {
        self.encoding().is_stochastic
    }

    /// The largest magnitude that it stores as a finite number. Only rounding to nearest can overflow.
    pub fn largest(self) -> f32 {
        match self {
            Self::Plain(DType::F16) => 65520_f32.next_down(),
            Self::Plain(DType::BF16) => f32::from_bits(0x7f7f_7fff),
            Self::Plain(DType::F32) | Self::Stochastic(_) | Self::Split16(_) | Self::Split8(_) => f32::MAX,
            Self::Int8 | Self::Root8 | Self::Fp8 | Self::UnsignedFp8 | Self::Int4 | Self::Root4 => f32::MAX,
        }
    }

    /// Bytes for each element, both parts together.
    pub fn bytes(self) -> f64 {
        let [main, extra] = self.sizes().map(|size| size as f64);
        main / self.encoding().per_entry as f64 + if self.is_grouped() { extra / GROUP as f64 } else { extra }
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
            Self::Fp8 => f.write_str("fp8"),
            Self::UnsignedFp8 => f.write_str("ufp8"),
            Self::Int4 => f.write_str("int4"),
            Self::Root4 => f.write_str("uint4"),
        }
    }
}
