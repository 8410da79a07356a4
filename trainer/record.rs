//! What a checkpoint says about its run, and whether a request may continue that run.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::data::Text;
use super::{DEFAULT_STEPS, Request};
use crate::error::bail;
use crate::{Checkpoint, Error, ErrorKind, Recipe, Result};

/// The most batches that one step may accumulate.
pub const MAX_ACCUMULATE: u32 = 65_536;
/// The most windows in a batch of a Hugging Face model.
pub const MAX_BATCH: u32 = 65_536;
const DEFAULT_BATCH: u32 = 8;
/// The most windows that a step may take, over all batches and ranks.
const MAX_WINDOWS: u64 = 1 << 20;

const KEY: &str = "trainer";
/// Raised when the model, the batches or this record change meaning.
const FORMAT: u64 = 1;

/// It holds nothing about how the run was cut into sittings, so that a resumed run's checkpoint
/// equals the unbroken run's.
#[derive(Serialize, Deserialize)]
pub struct Record {
    format: u64,
    /// Steps attempted so far, which is also the number of metrics lines.
    pub attempts: u64,
    pub steps: u64,
    pub seed: u64,
    pub accumulate: u32,
    pub dtype: String,
    /// The text's absolute path; none for the built-in text.
    pub data: Option<String>,
    pub data_sha256: String,
    /// None for the built-in model.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<Choice>,
}

/// A Hugging Face model, and how it is fed. The context and the hash are known once it has been loaded.
#[derive(Serialize, Deserialize)]
pub struct Choice {
    /// A name on the hub, or a folder's absolute path.
    pub name: String,
    pub lora: Option<u32>,
    pub batch: u32,
    pub ranks: u32,
    pub context: Option<u32>,
    /// Identifies the untrained weights and the text's tokens, wherever the model lies.
    pub sha256: Option<String>,
}

impl Choice {
    pub fn windows_per_step(&self, accumulate: u32) -> u64 {
        (u64::from(self.batch) * u64::from(self.ranks)).saturating_mul(accumulate.into())
    }

    /// Takes on the request's batch size and ranks, and gives the accumulation that keeps the windows of each step.
    fn regroup(&mut self, request: &Request, accumulate: u32) -> std::result::Result<u32, String> {
        let windows = self.windows_per_step(accumulate);
        (self.batch, self.ranks) = (request.batch.unwrap_or(self.batch), request.ranks);
        let fitting = (windows / self.windows_per_step(1)).clamp(1, MAX_ACCUMULATE.into()) as u32;
        let accumulate = request.accumulate.unwrap_or(fitting);
        if self.windows_per_step(accumulate) == windows {
            return Ok(accumulate);
        }
        let Self { batch, ranks, .. } = self;
        Err(format!(
            "its steps take {windows} windows, which is not --batch {batch} times --accumulate {accumulate} \
             on {ranks} rank(s)"
        ))
    }
}

impl Record {
    /// The record of a new run, and its text.
    pub fn begin(recipe: &Recipe, request: &Request) -> Result<(Self, Text)> {
        let text = Text::load(request.data.as_deref())?;
        let record = Self {
            format: FORMAT,
            attempts: 0,
            steps: request.steps.unwrap_or(DEFAULT_STEPS),
            seed: request.seed.unwrap_or(recipe.config().step.seed),
            accumulate: request.accumulate.unwrap_or(1),
            dtype: recipe.dtype().to_string(),
            data: request.data.as_deref().map(absolute),
            data_sha256: text.sha256(),
            model: request.model.as_deref().map(|name| Choice {
                name: absolute(name.as_ref()),
                lora: request.lora,
                batch: request.batch.unwrap_or(DEFAULT_BATCH),
                ranks: request.ranks,
                context: request.context,
                sha256: None,
            }),
        };
        if !record.is_in_range() {
            bail!(Usage, "--batch, --accumulate and the ranks multiply to more than {MAX_WINDOWS} windows a step");
        }
        Ok((record, text))
    }

    /// The record of a stored run, and its text. What the request leaves out is as it was.
    pub fn resume(checkpoint: &Checkpoint, recipe: &Recipe, request: &Request) -> Result<(Self, Text)> {
        let mut record = Self::read(checkpoint).map_err(|why| {
            let path = request.files.checkpoint.display();
            Error::new(ErrorKind::Checkpoint, format!("cannot resume from {path}: {why}"))
        })?;
        let path = request.data.clone().or_else(|| record.data.as_ref().map(PathBuf::from));
        let text = Text::load(path.as_deref()).map_err(|error| match request.data {
            Some(_) => error,
            None => {
                Error::new(error.kind(), format!("{error}; if the run's text has moved, give its path with --data"))
            }
        })?;

        let mut differences = record.differences(recipe, request, &text);
        if let Some(choice) = &mut record.model {
            if let Some(name) = &request.model {
                choice.name = absolute(name.as_ref());
            }
            match choice.regroup(request, record.accumulate) {
                Ok(accumulate) => record.accumulate = accumulate,
                Err(difference) => differences.push(difference),
            }
        }
        if !differences.is_empty() {
            let message =
                format!("cannot resume the run in {}: {}", request.files.folder.display(), differences.join("; "));
            return Err(Error::new(ErrorKind::Usage, message));
        }
        record.steps = request.steps.unwrap_or(record.steps);
        record.data = path.as_deref().map(absolute);
        Ok((record, text))
    }

    pub fn store(&self, checkpoint: &mut Checkpoint) {
        checkpoint.set_metadata(KEY, serde_json::json!(self).to_string());
    }

    /// The error for a text of `len` bytes or tokens.
    pub fn too_short(&self, len: usize, needed: usize, unit: &str) -> Error {
        let text = self.data.as_deref().unwrap_or("the built-in text");
        Error::new(
            ErrorKind::Io,
            format!("{text} is too short to train on: it has {len} {unit}, and {needed} are needed"),
        )
    }

    fn is_in_range(&self) -> bool {
        let fits = |choice: &Choice| {
            (1..=MAX_WINDOWS).contains(&choice.windows_per_step(self.accumulate)) && choice.context != Some(0)
        };
        (1..=MAX_ACCUMULATE).contains(&self.accumulate)
            && self.attempts <= i64::MAX as u64
            && self.model.as_ref().is_none_or(fits)
    }

    fn read(checkpoint: &Checkpoint) -> std::result::Result<Self, String> {
        let text = checkpoint.metadata(KEY).ok_or("`recipe run` did not write it")?;
        let unreadable = |error| format!("its record of the run is unreadable ({error})");
        let value: Value = serde_json::from_str(text).map_err(unreadable)?;
        if value["format"] != FORMAT {
            let found = &value["format"];
            return Err(format!("its run has format {found}, and this version reads {FORMAT}"));
        }
        let record: Self = serde_json::from_value(value).map_err(unreadable)?;
        if !record.is_in_range() {
            return Err("its record of the run is out of range".into());
        }
        Ok(record)
    }

    /// Every way in which the request would train something other than this run.
    fn differences(&self, recipe: &Recipe, request: &Request, text: &Text) -> Vec<String> {
        let mut found = Vec::new();
        if text.sha256() != self.data_sha256 {
            let trained_on = self.data.as_deref().unwrap_or("the built-in text");
            found.push(match request.data.as_deref().map(absolute) {
                Some(given) if given != trained_on => {
                    format!("its data was {trained_on}, and {given} holds a different text")
                }
                _ => format!("its data, {trained_on}, has changed"),
            });
        }
        if let Some(seed) = request.seed.filter(|&seed| seed != self.seed) {
            found.push(format!("its --seed was {}, not {seed}", self.seed));
        }
        let numbers = match &self.model {
            Some(choice) => vec![("lora", choice.lora, request.lora), ("context", choice.context, request.context)],
            None => vec![("accumulate", Some(self.accumulate), request.accumulate)],
        };
        for (flag, own, given) in numbers {
            if let Some(given) = given.filter(|&given| Some(given) != own) {
                let own = own.map_or("left out".into(), |own| own.to_string());
                found.push(format!("its --{flag} was {own}, not {given}"));
            }
        }
        if let (None, Some(name)) = (&self.model, &request.model) {
            found.push(format!("it trained the built-in model, not {name}"));
        }
        if recipe.dtype().to_string() != self.dtype {
            found.push(format!("its dtype was {}, not {}", self.dtype, recipe.dtype()));
        }
        found
    }
}

/// A path that still leads to the file from another working directory.
fn absolute(path: &Path) -> String {
    path.canonicalize().as_deref().unwrap_or(path).display().to_string()
}
