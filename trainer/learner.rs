//! What the training loop needs from a model and its optimizer.

use std::path::Path;

use crate::{Checkpoint, Error, Recipe, Result, Stats};

/// A model with its optimizer and its data.
pub trait Learner {
    fn facts(&self) -> Facts;
    /// Takes the forward and backward passes of the attempt with this number, and the optimizer's step.
    fn attempt(&mut self, attempt: u64) -> Result<Attempt>;
    fn stats(&mut self) -> Result<Stats>;
    /// The recipe in force, which after a resume has the checkpoint's values.
    fn recipe(&mut self) -> Result<Recipe>;
    fn checkpoint(&mut self) -> Result<Checkpoint>;
    /// With `retune`, the recipe's numbers win over the checkpoint's.
    fn restore(&mut self, checkpoint: Checkpoint, retune: bool) -> Result<()>;
    /// Changes a number of the recipe in force.
    fn set(&mut self, key: &str, value: &str) -> Result<()>;
    fn peak(&mut self) -> Result<Peak>;
    /// The mean loss on at most this many windows of held-out text.
    fn validate(&mut self, windows: usize) -> Result<f64>;
    /// Text that the model writes; less or none if its output is not finite.
    fn sample(&mut self) -> Result<Vec<u8>>;
    /// Fills an empty folder with the model in the form that it came in. The built-in model has none.
    fn export(&mut self, _folder: &Path) -> Result<()> {
        Ok(())
    }
    fn take_warnings(&mut self) -> Vec<String>;
}

/// What only the learner knows of a run's setup.
#[derive(Clone)]
pub struct Facts {
    pub device: String,
    pub parameters: usize,
    pub trained_parameters: usize,
    pub context: usize,
    pub tokens_per_step: usize,
}

/// The largest of the trained weights.
pub struct Peak {
    /// Its tensor.
    pub name: String,
    /// Its magnitude, which for NaN is infinite.
    pub size: f64,
}

pub struct Attempt {
    pub loss: f64,
    pub stats: Stats,
    /// A stall is raised after the call's work is done, so its attempt is recorded like any other.
    pub stall: Option<Error>,
}
