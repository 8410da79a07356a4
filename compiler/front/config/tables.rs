//! The recipe's tables of plain settings: `precision`, `scaler`, `reset` and `step`.

use serde::Serialize;
use serde_json::{Value, json};

use super::document::{KeyValue, Table};
use crate::Result;
use crate::compiler::front::text::globs::Globs;
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{DType, EntryType, Format};

/// Declares an enum whose values a recipe spells as words.
macro_rules! words {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $word:literal),+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
        pub enum $name { $(#[serde(rename = $word)] $variant),+ }

        impl $name {
            /// Each value with its word.
            pub const WORDS: &[(&str, Self)] = &[$(($word, Self::$variant)),+];

            /// Reads one of its words.
            pub fn read(entry: &KeyValue) -> Result<Self> {
                entry.word(Self::WORDS)
            }
        }
    };
}

words! {
    /// What a 16-bit parameter keeps beyond its 16 bits.
    Master { Full = "fp32", Short = "24bit", Stochastic = "stochastic", None = "none" }
}
words! {
    /// How an optimizer's element-level state is stored.
    Storage { F32 = "fp32", BF16 = "bf16", Int8 = "int8", Fp8 = "fp8", Int4 = "int4" }
}
words! {
    /// What a reset keeps.
    Mode { Zero = "zero", Random = "random", Magnitude = "magnitude" }
}
words! {
    /// Which calls the clock counts.
    Clock { Applied = "applied", Attempted = "attempted" }
}
words! {
    /// How a tensor of more than two axes is taken as matrices.
    View { Flat = "flat", Stack = "stack" }
}
words! {
    /// What multiplies matrices on a GPU.
    Products { Auto = "auto", Cublas = "cublas", Tiles = "tiles" }
}

impl Master {
    /// How a parameter of this type is stored.
    pub fn format(self, dtype: DType) -> Format {
        match (dtype, self) {
            (DType::F32, _) | (_, Self::None) => Format::Plain(dtype),
            (_, Self::Full) => Format::Split16(dtype),
            (_, Self::Short) => Format::Split8(dtype),
            (_, Self::Stochastic) => Format::Stochastic(dtype),
        }
    }
}

/// `[precision]`
#[derive(Clone, Debug)]
pub struct Precision {
    pub dtype: DType,
    pub master: Master,
    pub state: Storage,
    pub casts: bool,
}

impl Precision {
    pub const KEYS: &[&str] = &["dtype", "master", "state", "casts"];

    pub fn read(table: &Table) -> Result<Self> {
        table.allow("key of [precision]", Self::KEYS)?;
        let dtypes = DType::ALL.map(|dtype| (EntryType::Float(dtype).name(), dtype));
        Ok(Self {
            dtype: table.read("dtype", |entry| entry.word(&dtypes))?.unwrap_or(DType::F32),
            master: table.read("master", Master::read)?.unwrap_or(Master::Full),
            state: table.read("state", Storage::read)?.unwrap_or(Storage::F32),
            casts: table.read("casts", KeyValue::truth)?.unwrap_or(true),
        })
    }

    pub fn to_json(&self) -> Value {
        // Left out while it is on, so that checkpoints which lack the key show no difference.
        let casts = (!self.casts).then_some(false);
        json!({ "dtype": self.dtype.to_string(), "master": self.master, "state": self.state, "casts": casts })
    }
}

/// `[scaler]`
#[derive(Clone, Debug, Serialize)]
pub struct Scaler {
    pub init: f64,
    pub cap: f64,
    pub floor: f64,
    pub growth: f64,
    pub backoff: f64,
    pub growth_interval: u64,
    pub hysteresis: u64,
}

impl Scaler {
    pub const KEYS: &[&str] = &["init", "cap", "floor", "growth", "backoff", "growth_interval", "hysteresis"];

    pub fn read(table: &Table) -> Result<Self> {
        table.allow("key of [scaler]", Self::KEYS)?;
        // Within these bounds a scale and its inverse are both normal f32 values.
        let scale = |entry: &KeyValue| entry.number("a number from 2^-126 to 2^126", |x| x.log2().abs() <= 126.0);
        let cap = table.read("cap", scale)?.unwrap_or(16_777_216.0);
        let floor = table.read("floor", scale)?.unwrap_or(1.0);
        if let Some(entry) = table.get("floor").or(table.get("cap")).filter(|_| floor > cap) {
            let message = format!("the scaler's floor, {floor}, is above its cap, {cap}");
            return Err(entry.item.span.error(message, "lower `floor` or raise `cap`"));
        }
        let growth = |entry: &KeyValue| entry.number("1 or more", |x| (1.0..f64::INFINITY).contains(&x));
        let backoff = |entry: &KeyValue| entry.number("above 0 and at most 1", |x| x > 0.0 && x <= 1.0);
        Ok(Self {
            init: table.read("init", scale)?.unwrap_or(32768.0).clamp(floor, cap),
            cap,
            floor,
            growth: table.read("growth", growth)?.unwrap_or(2.0),
            backoff: table.read("backoff", backoff)?.unwrap_or(0.5),
            growth_interval: table.read("growth_interval", |entry| entry.integer(1))?.unwrap_or(2000),
            hysteresis: table.read("hysteresis", |entry| entry.integer(1))?.unwrap_or(1),
        })
    }
}

/// `[reset]`
#[derive(Clone, Debug)]
pub struct Reset {
    pub every: Option<u64>,
    pub at: Vec<u64>,
    pub mode: Mode,
    pub ratio: Option<f64>,
    pub globs: Option<Globs>,
    pub restart_count: bool,
}

impl Reset {
    pub const KEYS: &[&str] = &["every", "at", "mode", "ratio", "match", "restart_count"];
    /// The longest list of steps. Each one is a few instructions of the kernel.
    const MAX_AT: usize = 256;

    pub fn read(table: &Table, header: &Span, clock: Clock) -> Result<Self> {
        table.allow("key of [reset]", Self::KEYS)?;
        let at = |entry: &KeyValue| match entry.each() {
            steps if steps.len() > Self::MAX_AT => Err(entry.expected(&format!("at most {} steps", Self::MAX_AT))),
            steps => steps.iter().map(|step| step.integer(1)).collect(),
        };
        let mode = table.read("mode", Mode::read)?.unwrap_or(Mode::Zero);
        let ratio = |entry: &KeyValue| entry.number("from 0 to 1", |x| (0.0..=1.0).contains(&x));
        let reset = Self {
            every: table.read("every", |entry| entry.integer(1))?,
            at: table.read("at", at)?.unwrap_or_default(),
            mode,
            ratio: table.read("ratio", ratio)?,
            globs: table.read("match", KeyValue::globs)?.filter(|globs| globs.patterns != ["*"]),
            restart_count: table.read("restart_count", KeyValue::truth)?.unwrap_or(mode == Mode::Zero),
        };
        let blame = |key| table.get(key).map_or(header, |entry| &entry.item.span);
        if reset.every.is_none() && reset.at.is_empty() {
            Err(header.error("this reset never happens", "give it `every = N` or `at = [..]`"))
        } else if mode == Mode::Zero && reset.ratio.is_some() {
            Err(blame("ratio").error("a zero reset has no ratio", "set `mode` to \"random\" or \"magnitude\""))
        } else if mode != Mode::Zero && reset.ratio.is_none() {
            Err(blame("mode").error("this mode needs a `ratio`", "it is the share of elements to clear, such as 0.9"))
        } else if mode == Mode::Magnitude && clock == Clock::Applied {
            let message = "a magnitude reset is prepared by the host, which cannot follow the applied clock";
            Err(blame("mode").error(message, "set `clock = \"attempted\"` in [step]"))
        } else {
            Ok(reset)
        }
    }

    /// Whether a reset is set for this reading of the clock.
    pub fn falls_on(&self, step: u64) -> bool {
        step > 0 && (self.every.is_some_and(|every| step.is_multiple_of(every)) || self.at.contains(&step))
    }

    pub fn to_json(&self) -> Value {
        let patterns = self.globs.as_ref().map_or(json!("*"), |globs| json!(globs.patterns));
        json!({
            "every": self.every, "at": self.at, "mode": self.mode, "ratio": self.ratio,
            "match": patterns, "restart_count": self.restart_count,
        })
    }
}

/// `[step]`
#[derive(Clone, Debug, Serialize)]
pub struct Step {
    pub clock: Clock,
    pub max_skips: u64,
    pub seed: u64,
    #[serde(flatten)]
    pub mode: StepMode,
}

/// Where and when a step runs. It is fixed when an optimizer is made, and no checkpoint overrides it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct StepMode {
    pub offload: bool,
    pub eager: bool,
    pub release: bool,
    pub bucket: u64,
    pub scratch: u64,
    pub products: Products,
}

impl StepMode {
    pub const KEYS: &[&str] = Step::KEYS.split_at(3).1;

    fn read(table: &Table) -> Result<Self> {
        let is_on = |key| table.read(key, KeyValue::truth).map(|value| value == Some(true));
        let bucket = table.read("bucket", |entry| entry.integer(1))?.unwrap_or(1 << 24);
        let scratch = table.read("scratch", |entry| entry.integer(0))?.unwrap_or(1 << 28);
        let products = table.read("products", Products::read)?.unwrap_or(Products::Auto);
        let (offload, eager, release) = (is_on("offload")?, is_on("eager")?, is_on("release")?);
        let mode = Self { offload, eager, release, bucket, scratch, products };
        match table.get("eager").filter(|_| mode.eager && !mode.offload) {
            Some(entry) => Err(entry.item.span.error(
                "`step.eager` previews the step on the host, and so needs `step.offload`",
                "set `offload = true` in [step], or remove `eager`",
            )),
            None => Ok(mode),
        }
    }

    /// Whether each tensor is updated as soon as it has its gradient. With offload, the host collects them all first.
    pub fn is_per_tensor(self) -> bool {
        self.release && !self.offload
    }
}

impl Step {
    pub const KEYS: &[&str] =
        &["clock", "max_skips", "seed", "offload", "eager", "release", "bucket", "scratch", "products"];

    pub fn read(table: &Table) -> Result<Self> {
        table.allow("key of [step]", Self::KEYS)?;
        Ok(Self {
            clock: table.read("clock", Clock::read)?.unwrap_or(Clock::Applied),
            max_skips: table.read("max_skips", |entry| entry.integer(1))?.unwrap_or(100),
            seed: table.read("seed", |entry| entry.integer(0))?.unwrap_or(0),
            mode: StepMode::read(table)?,
        })
    }
}

impl Storage {
    /// The format of a state with a value for each element.
    pub fn format(self, is_nonnegative: bool) -> Format {
        let [signed, unsigned] = match self {
            Self::F32 => [Format::F32; 2],
            Self::BF16 => [Format::Stochastic(DType::BF16); 2],
            Self::Int8 => [Format::Int8, Format::Root8],
            Self::Fp8 => [Format::Fp8, Format::UnsignedFp8],
            Self::Int4 => [Format::Int4, Format::Root4],
        };
        if is_nonnegative { unsigned } else { signed }
    }

    /// What it means for a tensor that is too small for codes and scales.
    pub fn ungrouped(self) -> Self {
        if self.format(false).is_grouped() { Self::F32 } else { self }
    }
}
