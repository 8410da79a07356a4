//! What a checkpoint says about its run, and whether a request may continue that run.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::data::Text;
use super::{DEFAULT_STEPS, Request};
use crate::{Checkpoint, Error, ErrorKind, Recipe, Result};

/// The most batches that one step may accumulate.
pub const MAX_ACCUMULATE: u32 = 65_536;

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
    data_sha256: String,
}

impl Record {
    /// The record of a new run, and its text.
    pub fn begin(recipe: &Recipe, request: &Request) -> Result<(Self, Text)> {
        let text = Text::load(request.data.as_deref())?;
        let record = Self {
            format: FORMAT,
            attempts: 0,
            steps: request.steps.unwrap_or(DEFAULT_STEPS),
            seed: request.seed.unwrap_or(recipe.step.seed),
            accumulate: request.accumulate.unwrap_or(1),
            dtype: recipe.dtype().to_string(),
            data: request.data.as_deref().map(absolute),
            data_sha256: text.sha256(),
        };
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

        let differences = record.differences(recipe, request, &text);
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

    fn read(checkpoint: &Checkpoint) -> std::result::Result<Self, String> {
        let text = checkpoint.metadata(KEY).ok_or("`recipe run` did not write it")?;
        let unreadable = |error| format!("its record of the run is unreadable ({error})");
        let value: Value = serde_json::from_str(text).map_err(unreadable)?;
        if value["format"] != FORMAT {
            let found = &value["format"];
            return Err(format!("its run has format {found}, and this version reads {FORMAT}"));
        }
        let record: Self = serde_json::from_value(value).map_err(unreadable)?;
        if !(1..=MAX_ACCUMULATE).contains(&record.accumulate) || record.attempts > i64::MAX as u64 {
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
        if let Some(batches) = request.accumulate.filter(|&batches| batches != self.accumulate) {
            found.push(format!("its --accumulate was {}, not {batches}", self.accumulate));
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
