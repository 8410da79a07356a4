//! The training loop, and the order of writes that lets a run be killed at any moment.

use std::fs;

use super::data::Text;
use super::keeper::{CheckpointKeeper, Run};
use super::learner::Attempt;
use super::metrics::{Line, Metrics, Point};
use super::pretrained::Pretrained;
use super::record::Record;
use super::{EarlierRun, Observer, Request, Runner, Setup, Summary, builtin, export, report};
use crate::runtime::files::{create_folder, partials, write_atomic};
use crate::{Checkpoint, Device, Error, ErrorKind, Recipe, Result};

/// Attempts that the final loss is averaged over.
const FINAL_ATTEMPTS: usize = 20;

/// A new or a resumed run that has no model yet. Nothing on disk has changed.
pub struct Start<'a> {
    request: &'a Request,
    recipe: Recipe,
    record: Record,
    stored: Option<(Metrics, Checkpoint)>,
    text: Text,
}

/// What computes the model.
pub enum Backend<'a> {
    Builtin(Device),
    Python(Runner<'a>),
}

impl<'a> Start<'a> {
    pub fn read(recipe: &Recipe, request: &'a Request) -> Result<Self> {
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
        if let Some(choice) = &record.model {
            export::check(files, &choice.name)?;
        }
        // Checked again under the lock, but a model can take minutes to load.
        if stored.is_none() && files.checkpoint.exists() && request.earlier_run == EarlierRun::Refuse {
            claim_folder(request)?;
        }
        Ok(Self { request, recipe: recipe.with("step.seed", record.seed)?, record, stored, text })
    }

    /// Whether the run is of a Hugging Face model.
    pub fn needs_python(&self) -> bool {
        self.record.model.is_some()
    }

    /// Trains until the clock reaches the run's length or the request's stop, and writes the run's files. An earlier
    /// run's change only after every check has passed, and after an error they hold the run so far. A run that has
    /// failed, but could write its report, gives a summary with the failure.
    pub fn train(self, backend: Backend<'_>, observer: &mut dyn Observer) -> Result<Summary> {
        let Self { request, recipe, mut record, stored, text } = self;
        let data_bytes = text.bytes.len();
        let mut learner = match (backend, record.model.take()) {
            (Backend::Builtin(device), None) => builtin::open(&recipe, &device, &record, text)?,
            (Backend::Python(runner), Some(mut choice)) => {
                let learner = Pretrained::open(runner, &recipe, request, &record, &mut choice, text)?;
                record.model = Some(choice);
                Box::new(learner)
            }
            _ => unreachable!("the caller chooses by `needs_python`"),
        };

        let is_new = stored.is_none();
        let metrics = match stored {
            Some((metrics, checkpoint)) => {
                learner.restore(checkpoint, request.retune)?;
                metrics
            }
            None => claim_folder(request)?,
        };
        // Not an error: a run that was killed before its first write must resume too.
        if is_new && request.earlier_run == EarlierRun::Resume {
            observer
                .warning(&format!("{} holds no run to resume, so a new one starts", request.files.folder.display()));
        }
        let step = learner.stats()?.step;
        let mut run = Run { learner: &mut *learner, record, metrics };
        let keeper = CheckpointKeeper::new(&request.files, request.checkpoint_every, &mut run)?;
        let mut training =
            Training { request, observer, recipe_name: recipe.name(), data_bytes, run, keeper, step, in_step: true };
        training.pass_on_warnings();
        if is_new {
            // From this write on the folder holds the new run, whatever else is still in it.
            training.keeper.save(&mut training.run)?;
        }
        training.drop_stale_files()?;
        training.run()
    }
}

struct Training<'a> {
    request: &'a Request,
    observer: &'a mut dyn Observer,
    recipe_name: &'a str,
    data_bytes: usize,
    run: Run<'a>,
    keeper: CheckpointKeeper<'a>,
    /// The clock.
    step: u64,
    /// Whether the weights, the optimizer, the record and the metrics all stand at the same
    /// attempt. Only then may they be saved.
    in_step: bool,
}

impl Training<'_> {
    fn run(mut self) -> Result<Summary> {
        self.observer.started(&self.setup(), self.step);
        let failure = self.train().err();
        let saved = match &failure {
            Some(error) if !self.in_step => self.keeper.save_waiting().and(Err(error.clone())),
            _ => self.keeper.conclude(&mut self.run, failure.as_ref()),
        };
        let (error, last) = match saved {
            Ok(Some(death)) => match self.report(Some(death.clone())) {
                Ok(summary) => return Ok(summary),
                Err(last) => (death, last),
            },
            alive => {
                let told = failure.as_ref().map(|error| self.keeper.with_way_on(error));
                match alive.and_then(|_| self.export()).and_then(|()| self.report(told.clone())) {
                    Ok(summary) => return Ok(summary),
                    Err(last) => (told.unwrap_or_else(|| self.keeper.with_way_on(&last)), last),
                }
            }
        };
        if !error.to_string().starts_with(&last.to_string()) {
            self.observer.warning(&format!("while saving the run so far: {last}"));
        }
        Err(error)
    }

    fn train(&mut self) -> Result<()> {
        let stop = self.step.saturating_add(self.request.stop_after.unwrap_or(u64::MAX));
        while self.step < self.run.record.steps.min(stop) && !self.observer.asks_to_stop() {
            // No later step can undo that.
            if self.attempt()?.stats.diverged.is_some() {
                break;
            }
        }
        Ok(())
    }

    fn attempt(&mut self) -> Result<Line> {
        let attempt = self.run.record.attempts + 1;
        self.in_step = false;
        let Attempt { loss, stats, stall } = self.run.learner.attempt(attempt)?;
        self.step = stats.step;
        let line = Line { attempt, loss, stats };
        self.run.metrics.append(&line)?;
        self.run.record.attempts = attempt;
        self.in_step = true;

        self.pass_on_warnings();
        self.observer.attempted(&line);
        if let Some(warning) = self.keeper.attempted(&line, &mut self.run)? {
            self.observer.warning(&warning);
        }
        stall.map_or(Ok(line), Err)
    }

    /// Removes what the checkpoint does not account for: later metrics, a dead model, half of one, and another run's
    /// report and model.
    fn drop_stale_files(&mut self) -> Result<()> {
        let (files, attempts) = (&self.request.files, self.run.record.attempts);
        if attempts == 0 && files.report.exists() {
            fs::remove_file(&files.report).map_err(|error| Error::io(&files.report, error))?;
        }
        if attempts == 0 {
            export::remove(files)?;
        }
        export::remove_unfinished(files);
        // Nothing reads it, so it does no harm if it stays.
        partials(&files.rejected).iter().chain([&files.rejected]).for_each(|file| _ = fs::remove_file(file));
        let kept = self.run.metrics.cut_after(attempts)?;
        if kept != attempts {
            self.observer.warning(&format!(
                "{} has {kept} readable lines for the checkpoint's {attempts} attempts; \
                 training is not affected, but the plots will be incomplete",
                files.metrics.display()
            ));
        }
        Ok(())
    }

    fn export(&mut self) -> Result<()> {
        let Run { learner, record, .. } = &mut self.run;
        if record.model.is_some() {
            export::replace(&self.request.files, &learner.recipe()?, |folder| learner.export(folder))?;
        }
        Ok(())
    }

    /// Validates, samples, and writes the report.
    fn report(&mut self, failure: Option<Error>) -> Result<Summary> {
        let (validation_loss, sample) = (self.run.learner.validate(usize::MAX)?, self.run.learner.sample()?);
        self.pass_on_warnings();
        let points = self.run.metrics.points()?;
        let stats = self.run.learner.stats()?;
        let summary = Summary {
            setup: self.setup(),
            finished: stats.step >= self.run.record.steps && failure.is_none(),
            step: stats.step,
            attempts: self.run.record.attempts,
            applied: stats.applied,
            skipped_total: stats.skipped_total,
            resets: points.iter().filter(|point| point.reset).count(),
            scale: stats.scale,
            first_loss: points.first().filter(|point| point.attempt == 1).and_then(|p| p.loss),
            final_loss: mean_loss(&points[points.len().saturating_sub(FINAL_ATTEMPTS)..]),
            validation_loss: Some(validation_loss).filter(|loss| loss.is_finite()),
            sample: printable(&sample),
            failure,
        };
        let page = report::render(&summary, &self.run.learner.recipe()?, &points)?;
        write_atomic(&self.request.files.report, page.as_bytes())?;
        Ok(summary)
    }

    fn setup(&self) -> Setup {
        let (facts, model) = (self.run.learner.facts(), self.run.record.model.as_ref());
        Setup {
            recipe: self.recipe_name.to_owned(),
            device: facts.device,
            dtype: self.run.record.dtype.clone(),
            model: model.map(|choice| choice.name.clone()),
            lora: model.and_then(|choice| choice.lora),
            parameters: facts.parameters,
            trained_parameters: facts.trained_parameters,
            data: self.run.record.data.clone(),
            data_bytes: self.data_bytes,
            tokens_per_step: facts.tokens_per_step,
            ranks: self.request.ranks,
            seed: self.run.record.seed,
            accumulate: self.run.record.accumulate,
            steps: self.run.record.steps,
        }
    }

    fn pass_on_warnings(&mut self) {
        for warning in self.run.learner.take_warnings() {
            self.observer.warning(&warning);
        }
    }
}

/// Takes the folder for a new run, unless that would cost an earlier one without the user's leave.
fn claim_folder(request: &Request) -> Result<Metrics> {
    let files = &request.files;
    create_folder(&files.folder)?;
    let metrics = Metrics::open(&files.metrics)?;

    let folder = files.folder.display();
    let resumable = files.checkpoint.exists();
    let occupied = resumable || files.report.exists() || export::exists(files) || !metrics.is_empty()?;
    if occupied && request.earlier_run != EarlierRun::Overwrite {
        let state = if resumable {
            "already holds a run: continue it with --resume,"
        } else {
            "holds a run with no checkpoint to resume from:"
        };
        let message = format!("{folder} {state} replace it with --overwrite, or choose another folder with --out");
        return Err(Error::new(ErrorKind::Usage, message));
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
