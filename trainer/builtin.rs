//! The built-in model as a learner. Its passes run on the CPU, and the optimizer's step on the chosen device.

use half::{bf16, f16};

use super::corpus::Corpus;
use super::data::Text;
use super::learner::{Attempt, Facts, Learner, Peak};
use super::model::{CONTEXT, HEAD_DIM, WeightSpec};
use super::model_error;
use super::random::{Purpose, Random};
use super::record::Record;
use super::weights::{Number, Weights};
use crate::{Checkpoint, DType, Device, ErrorKind, Optimizer, Recipe, Result, Stats};

/// Windows in a batch.
const BATCH: usize = 16;
const SAMPLE_BYTES: usize = 320;

struct Builtin<T> {
    device: String,
    corpus: Corpus<u8>,
    seed: u64,
    windows_per_step: usize,
    weights: Weights<T>,
    optimizer: Optimizer,
}

/// The untrained model in the recipe's dtype.
pub fn open(recipe: &Recipe, device: &Device, record: &Record, text: Text) -> Result<Box<dyn Learner>> {
    Ok(match recipe.dtype() {
        DType::F32 => Box::new(Builtin::<f32>::new(recipe, device, record, text)?),
        DType::BF16 => Box::new(Builtin::<bf16>::new(recipe, device, record, text)?),
        DType::F16 => Box::new(Builtin::<f16>::new(recipe, device, record, text)?),
    })
}

impl<T: Number> Builtin<T> {
    fn new(recipe: &Recipe, device: &Device, record: &Record, text: Text) -> Result<Self> {
        let len = text.bytes.len();
        let corpus = Corpus::new(text.bytes, CONTEXT).map_err(|needed| record.too_short(len, needed, "bytes"))?;
        let weights = Weights::new(device, record.seed)?;
        let optimizer =
            Optimizer::builder(recipe).device(device).steps(record.steps).head_dim(HEAD_DIM).build(&weights.specs())?;
        let windows_per_step = BATCH * record.accumulate as usize;
        Ok(Self { device: device.to_string(), corpus, seed: record.seed, windows_per_step, weights, optimizer })
    }
}

impl<T: Number> Learner for Builtin<T> {
    fn facts(&self) -> Facts {
        let parameters = WeightSpec::all().iter().map(WeightSpec::elements).sum();
        let tokens_per_step = self.windows_per_step * CONTEXT;
        Facts {
            device: self.device.clone(),
            parameters,
            trained_parameters: parameters,
            context: CONTEXT,
            tokens_per_step,
        }
    }

    fn attempt(&mut self, attempt: u64) -> Result<Attempt> {
        let windows = self.corpus.batch(self.seed, attempt, self.windows_per_step);
        let scale = self.optimizer.stats()?.scale;
        let (loss, gradients) = self.weights.model()?.backward(&windows, BATCH, scale).map_err(model_error)?;

        let mut stall = None;
        match self.optimizer.step(&mut self.weights.with_gradients(&gradients)?) {
            Err(error) if error.kind() == ErrorKind::Stalled => stall = Some(error),
            other => other?,
        }
        // On a GPU `stats` learns of a stall first.
        let stats = match self.optimizer.stats() {
            Err(error) if error.kind() == ErrorKind::Stalled => {
                stall = Some(error);
                self.optimizer.stats()?
            }
            other => other?,
        };
        Ok(Attempt { loss, stats, stall })
    }

    fn stats(&mut self) -> Result<Stats> {
        self.optimizer.stats()
    }

    fn recipe(&mut self) -> Result<Recipe> {
        Ok(self.optimizer.recipe().clone())
    }

    fn checkpoint(&mut self) -> Result<Checkpoint> {
        let mut checkpoint = self.optimizer.checkpoint()?;
        self.weights.store(&mut checkpoint)?;
        Ok(checkpoint)
    }

    fn restore(&mut self, mut checkpoint: Checkpoint, retune: bool) -> Result<()> {
        if retune {
            self.optimizer.retune(&mut checkpoint);
        }
        self.optimizer.restore(&checkpoint)?;
        self.weights.restore(&checkpoint)
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        self.optimizer.set(key, value)
    }

    fn peak(&mut self) -> Result<Peak> {
        self.weights.peak()
    }

    fn validate(&mut self, windows: usize) -> Result<f64> {
        self.weights.model()?.loss(&self.corpus.validation(windows)).map_err(model_error)
    }

    fn sample(&mut self) -> Result<Vec<u8>> {
        let (prompt, random) = (self.corpus.prompt(|&byte| byte == b'\n'), Random::new(self.seed, Purpose::Sample, 0));
        self.weights.model()?.sample(prompt, SAMPLE_BYTES, random).map_err(model_error)
    }

    fn take_warnings(&mut self) -> Vec<String> {
        self.optimizer.take_warnings()
    }
}
