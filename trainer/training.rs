//! The training loop, and the order of writes that lets a run be killed at any moment.

use std::fs;

use super::data::Text;
use super::metrics::{Line, Metrics, Point};
use super::model::{CONTEXT, HEAD_DIM, Slot};
use super::random::{Purpose, Random};
use super::record::Record;
use super::weights::{Number, Weights};
use super::{EarlierRun, Observer, Request, Setup, Summary, model_error, report};
use crate::runtime::files::write_atomic;
use crate::{Checkpoint, Device, Error, ErrorKind, Optimizer, Recipe, Result, Stats};

/// Windows in a batch.
const BATCH: usize = 16;
const SAMPLE_BYTES: usize = 320;
/// Attempts that the final loss is averaged over.
const FINAL_ATTEMPTS: usize = 20;

pub struct Training<'a, T> {
    request: &'a Request,
    observer: &'a mut dyn Observer,
    device: &'a Device,
    record: Record,
    text: Text,
    weights: Weights<T>,
    optimizer: Optimizer,
    metrics: Metrics,
    /// The clock, and the loss scale for the next backward pass.
    step: u64,
    scale: f64,
    /// The clock in the checkpoint on disk.
    saved_step: u64,
    /// Whether the weights, the optimizer, the record and the metrics all stand at the same
    /// attempt. Only then may they be saved.
    in_step: bool,
}

impl<'a, T: Number> Training<'a, T> {
    /// Starts or resumes the run. An earlier run's files change only after every check has passed.
    pub fn open(
        recipe: &Recipe,
        device: &'a Device,
        request: &'a Request,
        observer: &'a mut dyn Observer,
    ) -> Result<Self> {
        let files = &request.files;
        // The lock comes first, so that no other run moves the checkpoint on once it is read.
        let stored = if request.earlier_run == EarlierRun::Resume && files.checkpoint.exists() {
            Some((Metrics::open(&files.metrics)?, Checkpoint::load(&files.checkpoint)?))
        } else {
            None
        };
        let (record, text) = match &stored {
            Some((_, checkpoint)) => Record::resume(checkpoint, recipe, request)?,
            None => Record::begin(recipe, request)?,
        };
        let mut weights = Weights::new(device, record.seed)?;
        let mut optimizer = Optimizer::builder(&recipe.with("step.seed", record.seed)?)
            .device(device)
            .steps(record.steps)
            .head_dim(HEAD_DIM)
            .build(&weights.specs())?;

        let is_new = stored.is_none();
        let metrics = match stored {
            Some((metrics, checkpoint)) => {
                optimizer.restore(&checkpoint)?;
                weights.restore(&checkpoint)?;
                metrics
            }
            None => claim_folder(request, observer)?,
        };
        let Stats { step, scale, .. } = optimizer.stats()?;
        let mut training = Self {
            request,
            observer,
            device,
            record,
            text,
            weights,
            optimizer,
            metrics,
            step,
            scale,
            saved_step: step,
            in_step: true,
        };
        training.pass_on_warnings();
        if is_new {
            // From this write on the folder holds the new run, whatever else is still in it.
            training.save()?;
        }
        training.drop_stale_files()?;
        Ok(training)
    }

    pub fn run(mut self) -> Result<Summary> {
        self.observer.started(&self.setup(), self.step);
        let error = match self.train() {
            Ok(()) => match self.conclude(None) {
                Ok(summary) => return Ok(summary),
                Err(error) => error,
            },
            Err(error) => {
                if self.in_step
                    && let Err(second) = self.conclude(Some(&error))
                {
                    self.observer.warning(&format!("while saving the run so far: {second}"));
                }
                error
            }
        };
        let message = format!(
            "{error}\nThe run is saved at step {} in {}; --resume continues it.",
            self.saved_step,
            self.request.files.folder.display()
        );
        Err(Error::new(error.kind(), message))
    }

    fn train(&mut self) -> Result<()> {
        let stop = self.step.saturating_add(self.request.stop_after.unwrap_or(u64::MAX));
        while self.step < self.record.steps.min(stop) {
            self.attempt()?;
            if self.record.attempts.is_multiple_of(self.request.checkpoint_every) {
                self.save()?;
            }
        }
        Ok(())
    }

    fn attempt(&mut self) -> Result<()> {
        let attempt = self.record.attempts + 1;
        let windows = self.text.batch(self.record.seed, attempt, self.windows_per_step());
        let (loss, gradients) = self.weights.model()?.backward(&windows, BATCH, self.scale).map_err(model_error)?;
        let mut params = self.weights.with_gradients(&gradients)?;

        // A stall is raised after the call's work is done, so that attempt is recorded like any
        // other. On a GPU `stats` learns of it first.
        self.in_step = false;
        let mut stall = None;
        match self.optimizer.step(&mut params) {
            Err(error) if error.kind() == ErrorKind::Stalled => stall = Some(error),
            other => other?,
        }
        drop(params);
        let stats = match self.optimizer.stats() {
            Err(error) if error.kind() == ErrorKind::Stalled => {
                stall = Some(error);
                self.optimizer.stats()?
            }
            other => other?,
        };
        (self.step, self.scale) = (stats.step, stats.scale);
        let line = Line { attempt, loss, stats };
        self.metrics.append(&line)?;
        self.record.attempts = attempt;
        self.in_step = true;

        self.pass_on_warnings();
        self.observer.attempted(&line);
        stall.map_or(Ok(()), Err)
    }

    fn save(&mut self) -> Result<()> {
        self.metrics.sync()?;
        let mut checkpoint = self.optimizer.checkpoint()?;
        self.weights.store(&mut checkpoint)?;
        self.record.store(&mut checkpoint);
        checkpoint.save(&self.request.files.checkpoint)?;
        self.saved_step = self.step;
        Ok(())
    }

    /// Removes what the checkpoint does not account for: later metrics, and another run's report.
    fn drop_stale_files(&mut self) -> Result<()> {
        let (files, attempts) = (&self.request.files, self.record.attempts);
        if attempts == 0 && files.report.exists() {
            fs::remove_file(&files.report).map_err(|error| Error::io(&files.report, error))?;
        }
        let kept = self.metrics.cut_after(attempts)?;
        if kept != attempts {
            self.observer.warning(&format!(
                "{} has {kept} readable lines for the checkpoint's {attempts} attempts; \
                 training is not affected, but the plots will be incomplete",
                files.metrics.display()
            ));
        }
        Ok(())
    }

    /// Saves, validates, samples, and writes the report.
    fn conclude(&mut self, failure: Option<&Error>) -> Result<Summary> {
        self.save()?;
        let model = self.weights.model()?;
        let validation_loss = model.loss(&self.text.validation()).map_err(model_error)?;
        let random = Random::new(self.record.seed, Purpose::Sample, 0);
        let sample = model.sample(self.text.prompt(), SAMPLE_BYTES, random).map_err(model_error)?;
        let points = self.metrics.points()?;
        let stats = self.optimizer.stats()?;
        let summary = Summary {
            setup: self.setup(),
            finished: stats.step >= self.record.steps,
            step: stats.step,
            attempts: self.record.attempts,
            applied: stats.applied,
            skipped_total: stats.skipped_total,
            resets: points.iter().filter(|point| point.reset).count(),
            scale: stats.scale,
            first_loss: points.first().filter(|point| point.attempt == 1).and_then(|p| p.loss),
            final_loss: mean_loss(&points[points.len().saturating_sub(FINAL_ATTEMPTS)..]),
            validation_loss: Some(validation_loss).filter(|loss| loss.is_finite()),
            sample: printable(&sample),
        };
        let page = report::render(&summary, self.optimizer.recipe(), &points, failure)?;
        write_atomic(&self.request.files.report, page.as_bytes())?;
        Ok(summary)
    }

    fn setup(&self) -> Setup {
        Setup {
            recipe: self.optimizer.recipe().name().to_owned(),
            device: self.device.to_string(),
            dtype: self.record.dtype.clone(),
            parameters: Slot::all().iter().map(Slot::elements).sum(),
            data: self.record.data.clone(),
            data_bytes: self.text.len(),
            bytes_per_step: self.windows_per_step() * CONTEXT,
            seed: self.record.seed,
            accumulate: self.record.accumulate,
            steps: self.record.steps,
        }
    }

    fn windows_per_step(&self) -> usize {
        BATCH * self.record.accumulate as usize
    }

    fn pass_on_warnings(&mut self) {
        for warning in self.optimizer.take_warnings() {
            self.observer.warning(&warning);
        }
    }
}

/// Takes the folder for a new run, unless that would cost an earlier one without the user's leave.
fn claim_folder(request: &Request, observer: &mut dyn Observer) -> Result<Metrics> {
    let files = &request.files;
    fs::create_dir_all(&files.folder).map_err(|error| Error::io(&files.folder, error))?;
    let metrics = Metrics::open(&files.metrics)?;

    let folder = files.folder.display();
    let resumable = files.checkpoint.exists();
    let occupied = resumable || files.report.exists() || !metrics.is_empty()?;
    if occupied && request.earlier_run != EarlierRun::Overwrite {
        let state = if resumable {
            "already holds a run: continue it with --resume,"
        } else {
            "holds a run with no checkpoint to resume from:"
        };
        let message = format!("{folder} {state} replace it with --overwrite, or choose another folder with --out");
        return Err(Error::new(ErrorKind::Usage, message));
    }
    // Not an error: a run that was killed before its first write must resume too.
    if request.earlier_run == EarlierRun::Resume {
        observer.warning(&format!("{folder} holds no run to resume, so a new one starts"));
    }
    Ok(metrics)
}

fn mean_loss(points: &[Point]) -> Option<f64> {
    let sum: f64 = points.iter().map(|point| point.loss).sum::<Option<f64>>()?;
    (!points.is_empty()).then(|| sum / points.len() as f64)
}

/// A model may emit any bytes, including ones that a terminal would obey.
fn printable(bytes: &[u8]) -> String {
    let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
    String::from_utf8_lossy(bytes).replace(is_unsafe, "\u{fffd}")
}
