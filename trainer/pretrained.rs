//! A Hugging Face model as a learner. The model and its optimizer live in Python, and get their tokens from here.

use std::collections::BTreeMap;
use std::path::Path;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Request;
use super::corpus::Corpus;
use super::data::Text;
use super::learner::{Attempt, Facts, Learner, Peak};
use super::python::Runner;
use super::random::{Purpose, Random};
use super::record::{Choice, Record};
use crate::error::bail;
use crate::runtime::embed;
use crate::runtime::files::hex;
use crate::{Checkpoint, Element, Error, ErrorKind, Recipe, Result, Stats};

/// The context where the model allows it and the user names none.
const DEFAULT_CONTEXT: u32 = 256;
/// The checkpoint's metadata that holds a [`Contents`].
const CONTENTS_KEY: &str = "pytorch";

pub struct Pretrained<'a> {
    runner: Runner<'a>,
    facts: Facts,
    corpus: Corpus<u32>,
    seed: u64,
    windows_per_step: usize,
    /// The recipe in force and the clock, which together say when adapters restart.
    recipe: Recipe,
    step: u64,
}

#[derive(Deserialize)]
struct Loaded {
    parameters: usize,
    max_context: Option<u32>,
    sha256: String,
}

#[derive(Deserialize)]
struct Prepared {
    device: String,
    trained_parameters: usize,
}

/// What a checkpoint holds.
#[derive(Serialize, Deserialize)]
struct Contents {
    tensors: Vec<Stored>,
    /// All else, which only the runner reads.
    rest: String,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    name: String,
    dtype: StoredType,
    shape: Vec<usize>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum StoredType {
    Float32,
    Bfloat16,
    Float16,
}

/// A number from JSON, which has `null` for one that is not finite.
type Real = Option<f64>;

#[derive(Deserialize)]
struct ReportedStats {
    step: u64,
    applied: u64,
    skipped: bool,
    skipped_total: u64,
    scale: f64,
    grad_norm: Real,
    lr: Real,
    reset: bool,
    offender: Option<String>,
    diverged: Option<String>,
    reports: BTreeMap<String, Real>,
    previewed: u64,
}

fn real(number: Real) -> f64 {
    number.unwrap_or(f64::NAN)
}

impl From<ReportedStats> for Stats {
    fn from(stats: ReportedStats) -> Self {
        let ReportedStats { step, applied, skipped, skipped_total, scale, reset, offender, diverged, .. } = stats;
        let (grad_norm, lr) = (real(stats.grad_norm), real(stats.lr));
        let reports = stats.reports.into_iter().map(|(name, value)| (name, real(value))).collect();
        let previewed = stats.previewed;
        Self {
            step,
            applied,
            skipped,
            skipped_total,
            scale,
            grad_norm,
            lr,
            reset,
            offender,
            diverged,
            reports,
            previewed,
        }
    }
}

impl<'a> Pretrained<'a> {
    /// Loads the model, and completes the choice with what only the model can tell.
    pub fn open(
        mut runner: Runner<'a>,
        recipe: &Recipe,
        request: &Request,
        record: &Record,
        choice: &mut Choice,
        text: Text,
    ) -> Result<Self> {
        if recipe.config().step.mode.is_per_tensor() && record.accumulate > 1 {
            bail!(
                Usage,
                "`step.release` updates the weights in each backward pass, so it cannot accumulate {} batches\n  \
                 help: add `--set step.offload=true`, with which the host adds them up",
                record.accumulate
            );
        }
        let (name, seed) = (&choice.name, record.seed);
        let loaded: Loaded = runner.call("load", json!({ "name": name, "dtype": record.dtype, "seed": seed }), &[])?;
        let most = loaded.max_context.unwrap_or(u32::MAX);
        let context = *choice.context.get_or_insert(DEFAULT_CONTEXT.min(most));
        if context > most {
            bail!(Usage, "--context is {context}, and {name} takes at most {most} tokens");
        }

        let tokens = runner.fetch("tokenize", json!({}), &text.bytes)?;
        let sha256 = hex(&Sha256::new().chain_update(&loaded.sha256).chain_update(&tokens).finalize());
        if *choice.sha256.get_or_insert_with(|| sha256.clone()) != sha256 {
            let folder = request.files.folder.display();
            bail!(Usage, "cannot resume the run in {folder}: it began with other weights or tokens than {name} has");
        }
        let tokens: Vec<u32> = bytemuck::pod_collect_to_vec(&tokens);
        let len = tokens.len();
        let corpus = Corpus::new(tokens, context as usize).map_err(|needed| {
            let error = record.too_short(len, needed, "tokens");
            Error::new(error.kind(), format!("{error} for a --context of {context}"))
        })?;

        let settings = json!({
            "recipe": embed::source(&recipe.for_steps(record.steps)?),
            "lora": choice.lora,
            "batch": choice.batch,
            "context": context,
            "inexact": request.inexact,
        });
        let Prepared { device, trained_parameters } = runner.call("prepare", settings, &[])?;
        let windows_per_step = choice.windows_per_step(record.accumulate) as usize;
        let (context, tokens_per_step) = (context as usize, windows_per_step * context as usize);
        let facts = Facts { device, parameters: loaded.parameters, trained_parameters, context, tokens_per_step };
        Ok(Self { runner, facts, corpus, seed, windows_per_step, recipe: recipe.clone(), step: 0 })
    }
}

impl Learner for Pretrained<'_> {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn attempt(&mut self, attempt: u64) -> Result<Attempt> {
        let windows = self.corpus.batch(self.seed, attempt, self.windows_per_step).concat();
        let is_reset = self.recipe.config().reset.as_ref().is_some_and(|reset| reset.falls_on(self.step));
        let arguments =
            json!({ "seed": Random::new(self.seed, Purpose::Dropout, attempt).bits(), "is_reset": is_reset });
        let (loss, stats, stall): (Real, ReportedStats, Option<String>) =
            self.runner.call("attempt", arguments, bytemuck::cast_slice(&windows))?;
        self.step = stats.step;
        let stall = stall.map(|message| Error::new(ErrorKind::Stalled, message));
        Ok(Attempt { loss: real(loss), stats: stats.into(), stall })
    }

    fn stats(&mut self) -> Result<Stats> {
        self.runner.call("stats", json!({}), &[]).map(|stats: ReportedStats| stats.into())
    }

    fn recipe(&mut self) -> Result<Recipe> {
        embed::from_source(&self.runner.call::<String>("recipe", json!({}), &[])?)
    }

    // Tensors cross one at a time, so that no device ever holds more than one of a sharded model's whole.
    fn checkpoint(&mut self) -> Result<Checkpoint> {
        fn insert<T: Element>(checkpoint: &mut Checkpoint, stored: &Stored, bytes: &[u8]) -> Result<()> {
            checkpoint.insert::<T>(&stored.name, &stored.shape, &bytemuck::pod_collect_to_vec(bytes))
        }

        let contents: Contents = self.runner.call("contents", json!({}), &[])?;
        let mut checkpoint = Checkpoint::default();
        for stored in &contents.tensors {
            let insert = match stored.dtype {
                StoredType::Float32 => insert::<f32>,
                StoredType::Bfloat16 => insert::<bf16>,
                StoredType::Float16 => insert::<f16>,
            };
            insert(&mut checkpoint, stored, &self.runner.fetch("give", json!({ "name": stored.name }), &[])?)?;
        }
        checkpoint.set_metadata(CONTENTS_KEY, json!(contents).to_string());
        Ok(checkpoint)
    }

    fn restore(&mut self, checkpoint: Checkpoint, retune: bool) -> Result<()> {
        fn bytes<T: Element>(checkpoint: &Checkpoint, name: &str) -> Result<Vec<u8>> {
            Ok(bytemuck::pod_collect_to_vec(&checkpoint.get::<T>(name)?.1))
        }

        let contents = checkpoint.metadata(CONTENTS_KEY).and_then(|text| serde_json::from_str(text).ok());
        let Some(Contents { tensors, rest }) = contents else {
            bail!(Checkpoint, "the checkpoint's `{CONTENTS_KEY}` metadata is missing or unreadable");
        };
        for stored in &tensors {
            let bytes = match stored.dtype {
                StoredType::Float32 => bytes::<f32>,
                StoredType::Bfloat16 => bytes::<bf16>,
                StoredType::Float16 => bytes::<f16>,
            };
            self.runner.call::<()>("take", json!(stored), &bytes(&checkpoint, &stored.name)?)?;
        }
        self.runner.call::<()>("restore", json!({ "rest": rest, "retune": retune }), &[])?;
        (self.recipe, self.step) = (self.recipe()?, self.stats()?.step);
        Ok(())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.runner.call::<()>("set", json!({ "key": key, "value": value }), &[])?;
        self.recipe = self.recipe()?;
        Ok(())
    }

    fn peak(&mut self) -> Result<Peak> {
        let (name, size): (String, Real) = self.runner.call("peak", json!({}), &[])?;
        Ok(Peak { name, size: size.unwrap_or(f64::INFINITY) })
    }

    fn validate(&mut self, windows: usize) -> Result<f64> {
        self.runner
            .call("validate", json!({}), bytemuck::cast_slice(&self.corpus.validation(windows).concat()))
            .map(real)
    }

    fn sample(&mut self) -> Result<Vec<u8>> {
        let arguments = json!({ "seed": Random::new(self.seed, Purpose::Sample, 0).bits() });
        self.runner.fetch("sample", arguments, bytemuck::cast_slice(self.corpus.prompt(|_| false)))
    }

    fn export(&mut self, folder: &Path) -> Result<()> {
        self.runner.call("export", json!({}), folder.as_os_str().as_encoded_bytes())
    }

    fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.runner.warnings)
    }
}
