//! The training loop, and the order of writes that lets a run be killed at any moment.

use std::time::Instant;

use super::data::Text;
use super::keeper::{CheckpointKeeper, Run};
use super::learner::{Attempt, Learner};
use super::log::Log;
use super::metrics::{Line, Moment, Point};
use super::pretrained::Pretrained;
use super::record::Record;
use super::{EarlierRun, Observer, Request, Runner, Setup, Summary, Validation, builtin, export, folder, report};
use crate::error::bail;
use crate::runtime::checkpoint::reconcile::reconcile;
use crate::runtime::files::write_atomic;
use crate::{Checkpoint, Device, Error, Recipe, Result};

/// Attempts that the final loss is averaged over.
const FINAL_ATTEMPTS: usize = 20;
/// By default a run is validated this many times, but no more often than after this many steps.
const VALIDATIONS: [u64; 2] = [10, 25];

/// A new or a resumed run that has no model yet. Nothing on disk has changed.
pub struct Start<'a> {
    request: &'a Request,
    recipe: Recipe,
    record: Record,
    stored: Option<(Log, Checkpoint)>,
    text: Text,
    began: Instant,
}

/// What computes the model.
pub enum Backend<'a> {
    Builtin(Device),
    Python(Runner<'a>),
}

impl<'a> Start<'a> {
    pub fn read(recipe: &Recipe, request: &'a Request) -> Result<Self> {
        let (files, began) = (&request.files, Instant::now());
        if let Some((key, _)) = request.changes.iter().find(|(key, _)| key.to_lowercase().ends_with(".steps")) {
            bail!(
                Usage,
                "a checkpoint does not bring `{key}` back, so that change would not last\n  help: use --steps"
            );
        }
        let recipe = &recipe.with_all(request.changes.iter().map(|(key, value)| (key.as_str(), value.as_str())))?;
        // The lock comes first, so that no other run moves the checkpoint on once it is read.
        let stored = if request.earlier_run == EarlierRun::Resume && files.checkpoint.exists() {
            Some((Log::open(&files.metrics)?, Checkpoint::load(&files.checkpoint)?))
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
            folder::claim(request)?;
        }
        Ok(Self { request, recipe: recipe.with("step.seed", record.seed)?, record, stored, text, began })
    }

    /// Whether the run is of a Hugging Face model.
    pub fn needs_python(&self) -> bool {
        self.record.model.is_some()
    }

    /// Trains until the clock reaches the run's length or the request's stop, and writes the run's files. An earlier
    /// run's change only after every check has passed, and after an error they hold the run so far. A run that has
    /// failed, but could write its report, gives a summary with the failure.
    pub fn train(self, backend: Backend<'_>, observer: &mut dyn Observer) -> Result<Summary> {
        let Self { request, recipe, mut record, stored, text, began } = self;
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
        let restored =
            stored.map(|(metrics, checkpoint)| learner.restore(checkpoint, request.retune).map(|()| metrics));
        let metrics = restored.transpose()?;
        change(&mut *learner, &request.changes, observer)?;
        let metrics = metrics.map_or_else(|| folder::claim(request), Ok)?;
        // Not an error: a run that was killed before its first write must resume too.
        if is_new && request.earlier_run == EarlierRun::Resume {
            observer
                .warning(&format!("{} holds no run to resume, so a new one starts", request.files.folder.display()));
        }
        let step = learner.stats()?.step;
        let mut run = Run { learner: &mut *learner, record, metrics, timeline: Log::open(&request.files.timeline)? };
        let keeper = CheckpointKeeper::new(&request.files, request.checkpoint_every, &mut run)?;
        let (recipe_name, seconds, validated, in_step) = (recipe.name(), None, None, true);
        let mut training = Training {
            request,
            observer,
            recipe_name,
            data_bytes,
            run,
            keeper,
            step,
            began,
            seconds,
            validated,
            in_step,
        };
        training.pass_on_warnings();
        if is_new {
            // From this write on the folder holds the new run, whatever else is still in it.
            training.keeper.save(&mut training.run)?;
        }
        folder::drop_stale_files(&request.files, &mut training.run, training.observer)?;
        folder::write_recipe(&request.files, &training.run.learner.recipe()?)?;
        training.run()
    }
}

/// Makes the changes again, since a checkpoint has put its own numbers in their place.
fn change(learner: &mut dyn Learner, changes: &[(String, String)], observer: &mut dyn Observer) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let restored = learner.recipe()?.config().to_json();
    changes.iter().try_for_each(|(key, value)| learner.set(key, value))?;
    let (_, changed) = reconcile(&learner.recipe()?, &restored, |_| Some(()));
    // A warning that the checkpoint's number is used no longer holds for those.
    let is_moot = |warning: &String| changed.iter().any(|change| warning.starts_with(&format!("`{}` is ", change.key)));
    learner.take_warnings().iter().filter(|warning| !is_moot(warning)).for_each(|warning| observer.warning(warning));
    Ok(())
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
    began: Instant,
    /// See [`Moment::seconds`].
    seconds: Option<f64>,
    /// The validation loss of the weights as they are, if it has been taken.
    validated: Option<f64>,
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
        let attempts = self.run.record.attempts;
        if attempts == 0 {
            self.seconds = Some(0.0);
            self.note_moment(true)?;
        } else {
            let last = self.run.timeline.lines::<Moment>()?.pop();
            self.seconds = last.filter(|last| last.attempt == attempts).and_then(|last| last.seconds);
        }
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
        let (began, before) = (Instant::now(), self.step);
        (self.in_step, self.validated) = (false, None);
        let Attempt { loss, stats, stall } = self.run.learner.attempt(attempt)?;
        self.seconds = self.seconds.map(|seconds| seconds + began.elapsed().as_secs_f64());
        self.step = stats.step;
        let line = Line { attempt, loss, stats };
        self.run.metrics.append(&line)?;
        self.run.record.attempts = attempt;
        self.in_step = true;

        self.pass_on_warnings();
        self.observer.attempted(&line);
        self.note_moment(self.step > before)?;
        if let Some(warning) = self.keeper.attempted(&line, &mut self.run)? {
            self.observer.warning(&warning);
        }
        stall.map_or(Ok(line), Err)
    }

    /// Adds a line to the timeline, with the validation loss if the clock has just reached a step that takes one.
    fn note_moment(&mut self, is_new_step: bool) -> Result<()> {
        let (step, [count, least]) = (self.step, VALIDATIONS);
        let every = self.request.validate_every.unwrap_or((self.run.record.steps / count).max(least));
        let taken = (is_new_step && every > 0 && step.is_multiple_of(every)).then(|| self.validate()).transpose();
        let validation_loss = taken.clone().ok().flatten().filter(|loss| loss.is_finite());
        let attempt = self.run.record.attempts;
        self.run.timeline.append(&Moment { attempt, step, seconds: self.seconds, validation_loss })?;
        taken?.into_iter().for_each(|loss| self.observer.validated(Validation { step, loss }));
        Ok(())
    }

    fn validate(&mut self) -> Result<f64> {
        let loss = self.validated.map_or_else(|| self.run.learner.validate(usize::MAX), Ok)?;
        Ok(*self.validated.insert(loss))
    }

    fn export(&mut self) -> Result<()> {
        let Run { learner, record, .. } = &mut self.run;
        if record.model.is_some() {
            export::replace(&self.request.files, &learner.recipe()?, |folder| learner.export(folder))?;
        }
        Ok(())
    }

    /// Validates, samples, and writes the report and the summary.
    fn report(&mut self, failure: Option<Error>) -> Result<Summary> {
        let validation_loss = Some(self.validate()?).filter(|loss| loss.is_finite());
        let sample = self.run.learner.sample()?;
        self.pass_on_warnings();
        let points: Vec<Point> = self.run.metrics.lines()?;
        let earlier = self.run.timeline.lines::<Moment>()?.into_iter().filter(|moment| moment.step < self.step);
        let losses = earlier.map(|moment| (moment.step, moment.validation_loss)).chain([(self.step, validation_loss)]);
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
            validation_loss,
            validations: losses.filter_map(|(step, loss)| Some(Validation { step, loss: loss? })).collect(),
            sample: printable(&sample),
            failure,
            seconds: self.began.elapsed().as_secs_f64(),
            out: self.request.files.folder.display().to_string(),
        };
        let page = report::render(&summary, &self.run.learner.recipe()?, &points)?;
        write_atomic(&self.request.files.report, page.as_bytes())?;
        write_atomic(&self.request.files.summary, format!("{:#}\n", serde_json::json!(summary)).as_bytes())?;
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
            data_sha256: self.run.record.data_sha256.clone(),
            context: facts.context,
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

fn mean_loss(points: &[Point]) -> Option<f64> {
    let sum: f64 = points.iter().map(|point| point.loss).sum::<Option<f64>>()?;
    (!points.is_empty()).then(|| sum / points.len() as f64)
}

/// A model may emit any bytes, including ones that a terminal would obey.
fn printable(bytes: &[u8]) -> String {
    let is_unsafe = |c: char| c.is_control() && c != '\n' && c != '\t';
    String::from_utf8_lossy(bytes).replace(is_unsafe, "\u{fffd}")
}
