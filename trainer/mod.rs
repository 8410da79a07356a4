//! The built-in trainer behind `recipe run`: a byte-level transformer, trained with a recipe.
//!
//! The forward and backward passes run on the CPU, and the optimizer's step on the chosen device.

mod data;
mod metrics;
mod model;
mod plot;
mod random;
mod record;
mod report;
mod shards;
mod training;
mod weights;

use std::path::PathBuf;

use half::{bf16, f16};
use serde::Serialize;

pub use self::metrics::Line;
pub use self::record::MAX_ACCUMULATE;
pub use self::report::grouped;
use self::training::Training;
use crate::{DType, Device, Error, ErrorKind, Recipe, Result};

/// The length of a new run that is given none.
pub const DEFAULT_STEPS: u64 = 600;

/// What the user asked for. A value left out is the default, or on a resume the run's own.
pub struct Request {
    pub data: Option<PathBuf>,
    pub steps: Option<u64>,
    pub seed: Option<u64>,
    pub accumulate: Option<u32>,
    pub files: Files,
    pub earlier_run: EarlierRun,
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

/// Where a run's files are.
pub struct Files {
    pub folder: PathBuf,
    pub metrics: PathBuf,
    pub checkpoint: PathBuf,
    pub report: PathBuf,
}

impl Files {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self {
            metrics: folder.join("metrics.jsonl"),
            checkpoint: folder.join("checkpoint.safetensors"),
            report: folder.join("report.html"),
            folder,
        }
    }
}

/// Is told how the run is going.
pub trait Observer {
    fn warning(&mut self, message: &str);
    /// Training is about to begin, with the clock at `step`.
    fn started(&mut self, setup: &Setup, step: u64);
    fn attempted(&mut self, line: &Line);
}

/// What is being trained, on what, and for how long.
#[derive(Serialize)]
pub struct Setup {
    pub recipe: String,
    pub device: String,
    pub dtype: String,
    pub parameters: usize,
    /// The text's path; none for the built-in text.
    pub data: Option<String>,
    pub data_bytes: usize,
    pub bytes_per_step: usize,
    pub seed: u64,
    pub accumulate: u32,
    pub steps: u64,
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
    /// Text from the model, without control characters other than line ends and tabs.
    pub sample: String,
}

/// Trains until the clock reaches the run's length or the request's stop, and writes the run's
/// files. After an error they hold the run so far.
pub fn train(recipe: &Recipe, device: &Device, request: &Request, observer: &mut dyn Observer) -> Result<Summary> {
    match recipe.dtype() {
        DType::F32 => Training::<f32>::open(recipe, device, request, observer)?.run(),
        DType::BF16 => Training::<bf16>::open(recipe, device, request, observer)?.run(),
        DType::F16 => Training::<f16>::open(recipe, device, request, observer)?.run(),
    }
}

fn model_error(error: candle_core::Error) -> Error {
    Error::new(ErrorKind::Device, format!("the built-in model failed: {error}"))
}
