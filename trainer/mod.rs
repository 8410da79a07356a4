//! The trainer behind `recipe run`: one loop, for a built-in transformer or a Hugging Face model.

mod builtin;
mod comparison;
mod corpus;
mod data;
mod export;
mod folder;
mod handover;
mod health;
mod keeper;
mod learner;
mod log;
mod metrics;
mod model;
mod outline;
mod plot;
mod pretrained;
mod python;
mod random;
mod record;
mod report;
mod shards;
mod training;
mod weights;

use std::path::PathBuf;

use serde::{Deserialize, Serialize, Serializer};

pub use self::comparison::Comparison;
pub use self::folder::Files;
pub use self::handover::hand_over;
pub use self::metrics::Line;
pub use self::outline::Outline;
pub use self::python::{PythonHost, Runner};
pub use self::record::{MAX_ACCUMULATE, MAX_BATCH};
pub use self::report::grouped;
pub use self::training::{Backend, Start};
use crate::{Error, ErrorKind};

/// The length of a new run that is given none.
pub const DEFAULT_STEPS: u64 = 400;

/// What the user asked for. A value left out is the default, or on a resume the run's own.
pub struct Request {
    pub data: Option<PathBuf>,
    pub steps: Option<u64>,
    pub seed: Option<u64>,
    pub accumulate: Option<u32>,
    /// A Hugging Face model's name or folder; none for the built-in model.
    pub model: Option<String>,
    pub lora: Option<u32>,
    pub batch: Option<u32>,
    pub context: Option<u32>,
    /// Whether the model may use kernels whose results vary from run to run.
    pub inexact: bool,
    /// The processes that train together.
    pub ranks: u32,
    pub files: Files,
    pub earlier_run: EarlierRun,
    /// Whether a resumed run takes the recipe's numbers in place of the checkpoint's.
    pub retune: bool,
    /// Keys and the values that they take from here on, whatever the checkpoint has.
    pub changes: Vec<(String, String)>,
    /// Steps of the clock between validations, or 0 for none before the end.
    pub validate_every: Option<u64>,
    /// Attempts between checkpoints; at least 1.
    pub checkpoint_every: u64,
    /// Steps of the clock after which to stop, counted from where this call starts.
    pub stop_after: Option<u64>,
}

/// What to do with a run that is already in the folder.
#[derive(Clone, Copy, PartialEq)]
pub enum EarlierRun {
    Refuse,
    Resume,
    Overwrite,
}

/// Is told how the run is going.
pub trait Observer {
    fn warning(&mut self, message: &str);
    /// Training is about to begin, with the clock at `step`.
    fn started(&mut self, setup: &Setup, step: u64);
    fn attempted(&mut self, line: &Line);
    fn validated(&mut self, validation: Validation);
    /// Asked before each attempt: whether to save and stop instead.
    fn asks_to_stop(&mut self) -> bool;
}

/// What is being trained, on what, and for how long.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub recipe: String,
    pub device: String,
    pub dtype: String,
    /// A Hugging Face model's name or folder; none for the built-in model.
    pub model: Option<String>,
    pub lora: Option<u32>,
    pub parameters: usize,
    pub trained_parameters: usize,
    /// The text's path; none for the built-in text.
    pub data: Option<String>,
    pub data_bytes: usize,
    pub data_sha256: String,
    /// The tokens in a window.
    pub context: usize,
    /// The built-in model's tokens are bytes.
    pub tokens_per_step: usize,
    pub ranks: u32,
    pub seed: u64,
    pub accumulate: u32,
    pub steps: u64,
}

impl Setup {
    /// What a token is.
    pub fn unit(&self) -> &'static str {
        if self.model.is_some() { "token" } else { "byte" }
    }

    /// The model, for people.
    pub fn describe_model(&self) -> String {
        let name = self.model.as_deref().unwrap_or("a byte-level transformer");
        let trained = grouped(self.trained_parameters as u64);
        let adapters = self.lora.map(|rank| format!(", and {trained} in adapters of rank {rank}")).unwrap_or_default();
        format!("{name} ({} parameters{adapters}, {})", grouped(self.parameters as u64), self.dtype)
    }
}

/// Where the run stands. A loss is none if it is unknown or not finite.
#[derive(Serialize)]
pub struct Summary {
    #[serde(flatten)]
    pub setup: Setup,
    pub finished: bool,
    pub step: u64,
    pub attempts: u64,
    pub applied: u64,
    pub skipped_total: u64,
    pub resets: usize,
    pub scale: f64,
    pub first_loss: Option<f64>,
    /// The mean over the last few attempts.
    pub final_loss: Option<f64>,
    pub validation_loss: Option<f64>,
    /// Every finite one so far, the last included.
    pub validations: Vec<Validation>,
    /// Text from the model, without control characters other than line ends and tabs.
    pub sample: String,
    /// What has ended the run, unless that was its length or the user.
    #[serde(serialize_with = "as_text")]
    pub failure: Option<Error>,
    /// What this command has taken.
    pub seconds: f64,
    /// The run's folder.
    pub out: String,
}

/// The loss on held-out text at a step of the clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Validation {
    pub step: u64,
    pub loss: f64,
}

fn as_text<S: Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(Error::to_string).serialize(serializer)
}

fn model_error(error: candle_core::Error) -> Error {
    Error::new(ErrorKind::Device, format!("the built-in model failed: {error}"))
}
