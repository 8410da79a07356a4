//! The lines of `metrics.jsonl` and `timeline.jsonl`.

use serde::{Deserialize, Serialize};

use crate::Stats;

/// A line of the metrics as it is written. It holds no times, so that equal runs give equal files.
#[derive(Serialize)]
pub struct Line {
    pub attempt: u64,
    pub loss: f64,
    #[serde(flatten)]
    pub stats: Stats,
}

/// What the summary and the plots read back from a line. JSON has `null` for a number that is not
/// finite.
#[derive(Default, Deserialize)]
pub struct Point {
    pub attempt: u64,
    pub step: u64,
    pub loss: Option<f64>,
    pub scale: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: Option<f64>,
    pub skipped: bool,
    pub reset: bool,
}

/// A line of the timeline. Attempt 0 is the untrained model.
#[derive(Serialize, Deserialize)]
pub struct Moment {
    pub attempt: u64,
    pub step: u64,
    /// What all attempts so far have taken. It is unknown if the timeline lacks some.
    pub seconds: Option<f64>,
    /// Where it was taken, and is finite.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub validation_loss: Option<f64>,
}
