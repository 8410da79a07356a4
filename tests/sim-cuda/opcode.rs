//! The parts of an opcode such as `ld.global.v4.f32`: its name, state space, types and other modifiers.

use crate::float::{BF16, F16, F32, F64, Format, Rounding};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Global,
    Shared,
    Local,
    /// A kernel's parameters, which are read-only. Those of a call are `Local`.
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }
}

/// A type. Values sit in the low bits of a `u64`, and whoever reads one ignores the bits above.
#[derive(Clone, Copy, PartialEq)]
pub struct Type {
    pub bits: u32,
    pub float: Option<Format>,
    /// The sign bit of a signed integer, or else 0.
    pub sign: u64,
}

impl Type {
    pub fn named(name: &str) -> Option<Self> {
        let (bits, float) = match name {
            "pred" => (1, None),
            "b8" | "u8" | "s8" => (8, None),
            "b16" | "u16" | "s16" => (16, None),
            "b32" | "u32" | "s32" => (32, None),
            "b64" | "u64" | "s64" => (64, None),
            "f16" => (16, Some(F16)),
            "bf16" => (16, Some(BF16)),
            "f32" => (32, Some(F32)),
            "f64" => (64, Some(F64)),
            _ => return None,
        };
        Some(Self { bits, float, sign: u64::from(name.starts_with('s')) << (bits - 1) })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub fn mask(self) -> u64 {
        u64::MAX >> 64u32.wrapping_sub(self.bits).min(63)
    }

    /// Extends a value to 64 bits, with its sign if it has one.
    pub fn extend(self, value: u64) -> u64 {
        ((value & self.mask()) ^ self.sign).wrapping_sub(self.sign)
    }

    /// The integer that a value stands for.
    pub fn value(self, value: u64) -> i128 {
        if self.sign == 0 { self.extend(value).into() } else { (self.extend(value) as i64).into() }
    }
}

/// An opcode being decoded. Each modifier is taken by the code that honours it, so one that is left over is unknown.
pub struct Opcode<'a> {
    pub name: &'a str,
    pub modifiers: Vec<&'a str>,
}

impl<'a> Opcode<'a> {
    pub fn new(text: &'a str) -> Self {
        let mut parts = text.split('.');
        Self { name: parts.next().unwrap_or(text), modifiers: parts.collect() }
    }

    /// Takes the first modifier that `read` understands.
    pub fn take<T>(&mut self, read: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let at = self.modifiers.iter().position(|modifier| read(modifier).is_some())?;
        read(self.modifiers.remove(at))
    }

    /// Takes a modifier that is one of the space-separated `choices`.
    pub fn choice(&mut self, choices: &str) -> Option<&'a str> {
        self.take(|modifier| choices.split(' ').any(|choice| choice == modifier).then_some(modifier))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.choice(name).is_some()
    }

    /// Takes a modifier that only speaks to caches.
    pub fn hint(&mut self) -> bool {
        self.flag("nc ca cg cs lu wb wt L2::64B L2::128B L2::256B L2::evict_normal L2::evict_first L2::evict_last")
            || self.flag("L1::no_allocate L1::evict_normal L1::evict_unchanged L1::evict_first L1::evict_last")
    }

    pub fn ty(&mut self) -> Option<Type> {
        self.take(Type::named)
    }

    /// Takes `rn`, `rz`, `rm` or `rp`, followed by `suffix`.
    pub fn rounding(&mut self, suffix: &str) -> Option<Rounding> {
        self.take(|modifier| match modifier.strip_suffix(suffix)? {
            "rn" => Some(Rounding::Nearest),
            "rz" => Some(Rounding::Zero),
            "rm" => Some(Rounding::Down),
            "rp" => Some(Rounding::Up),
            _ => None,
        })
    }
}
