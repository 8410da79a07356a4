//! Decides what becomes the run's checkpoint, so that a dead model never replaces a living one.
//!
//! The step that kills a model looks like any other, and only the next attempt shows the harm. So a checkpoint that
//! falls due waits in memory until a step from its weights has been applied.

use super::Files;
use super::health::Health;
use super::learner::Learner;
use super::log::Log;
use super::metrics::Line;
use super::record::Record;
use crate::{Checkpoint, Error, ErrorKind, Result};

/// Held-out windows for the look at a model that takes no further step. They are few, because a signal may have left
/// little time for saving.
const PROBE_WINDOWS: usize = 2;

/// The parts of a run that must stand at the same attempt to be saved.
pub struct Run<'a> {
    pub learner: &'a mut dyn Learner,
    pub record: Record,
    pub metrics: Log,
    pub timeline: Log,
}

/// Where a checkpoint stands.
#[derive(Clone, Copy)]
struct Mark {
    step: u64,
    applied: u64,
}

impl Run<'_> {
    fn mark(&mut self) -> Result<Mark> {
        self.learner.stats().map(|stats| Mark { step: stats.step, applied: stats.applied })
    }

    fn snapshot(&mut self) -> Result<(Checkpoint, Mark)> {
        self.metrics.sync()?;
        self.timeline.sync()?;
        let mut checkpoint = self.learner.checkpoint()?;
        self.record.store(&mut checkpoint);
        Ok((checkpoint, self.mark()?))
    }
}

pub struct CheckpointKeeper<'a> {
    files: &'a Files,
    every: u64,
    health: Health,
    /// The checkpoint on disk.
    saved: Mark,
    waiting: Option<(Checkpoint, Mark)>,
    /// Whether one has fallen due, and is still to be taken.
    is_due: bool,
    /// Whether the user has been told that none is saved.
    has_warned: bool,
}

impl<'a> CheckpointKeeper<'a> {
    /// For a run that stands where its checkpoint does, or is about to save its first.
    pub fn new(files: &'a Files, every: u64, run: &mut Run<'_>) -> Result<Self> {
        let health = Health::new(&run.learner.recipe()?, &run.learner.peak()?);
        Ok(Self { files, every, health, saved: run.mark()?, waiting: None, is_due: false, has_warned: false })
    }

    /// Saves the run as it stands.
    pub fn save(&mut self, run: &mut Run<'_>) -> Result<()> {
        self.waiting = None;
        self.waiting = Some(run.snapshot()?);
        self.save_waiting()
    }

    /// Saves the checkpoint that is waiting, if there is one. Nothing so far has spoken against it.
    pub fn save_waiting(&mut self) -> Result<()> {
        if let Some((checkpoint, mark)) = self.waiting.take() {
            checkpoint.save(&self.files.checkpoint)?;
            (self.saved, self.has_warned) = (mark, false);
        }
        Ok(())
    }

    /// Follows the run after each attempt, and may give a warning.
    pub fn attempted(&mut self, line: &Line, run: &mut Run<'_>) -> Result<Option<String>> {
        self.health.observe(line);
        self.is_due |= line.attempt.is_multiple_of(self.every);
        let mut finding = self.health.of_loss(line.loss);
        if finding.is_some() || self.health.is_skipping() {
            // The batch may be to blame, so another is taken as soon as an attempt goes well.
            self.is_due |= self.waiting.take().is_some();
        } else {
            if !line.stats.skipped {
                self.save_waiting()?;
            }
            if self.is_due && self.waiting.is_none() && line.stats.diverged.is_none() {
                finding = self.health.of_weights(&run.learner.peak()?);
                self.waiting = finding.is_none().then(|| run.snapshot()).transpose()?;
                self.is_due = finding.is_some();
            }
        }
        let news = finding.filter(|_| self.is_due && !std::mem::replace(&mut self.has_warned, true));
        Ok(news.map(|finding| {
            format!("the checkpoint of step {} stays until the model recovers: {finding}", self.saved.step)
        }))
    }

    /// Saves a run that ends or stops. If its model is dead, that goes to a file of its own, and the result is the
    /// error to end with. `failure` is what has ended the run, if anything has.
    pub fn conclude(&mut self, run: &mut Run<'_>, failure: Option<&Error>) -> Result<Option<Error>> {
        let Some(finding) = self.examine(run, failure.is_some_and(|error| error.kind() == ErrorKind::Stalled))? else {
            return self.save(run).map(|()| None);
        };
        self.waiting = None;
        let rejected = match run.snapshot().and_then(|(checkpoint, _)| checkpoint.save(&self.files.rejected)) {
            Ok(()) => format!("is in {}", self.files.rejected.display()),
            Err(error) => format!("could not be saved ({error})"),
        };
        let help = if run.mark()?.applied > self.saved.applied {
            "--resume alone would end the same way. Add `--resume --change optimizer.lr=RATE` with a lower rate, \
             or change whatever else was the cause"
        } else {
            "the checkpoint has the same weights. Add `--resume --retune` and --set what was the cause, or start \
             again with --overwrite"
        };
        let (before, step) = (failure.map(|error| format!("{error}\nThe")), self.saved.step);
        let message = format!(
            "{} model has diverged: {finding}.\nThe checkpoint of step {step} is kept in {}, and the run's last state \
             {rejected}.\n  help: {help}",
            before.as_deref().unwrap_or("the"),
            self.files.folder.display()
        );
        Ok(Some(Error::new(failure.map_or(ErrorKind::Stalled, Error::kind), message)))
    }

    fn examine(&self, run: &mut Run<'_>, has_stalled: bool) -> Result<Option<String>> {
        if let Some(name) = run.learner.stats()?.diverged {
            return Ok(Some(format!("the update has made `{name}` or its state infinite or NaN")));
        }
        let finding = self.health.of_weights(&run.learner.peak()?).or_else(|| {
            // A pass that fails, as for lack of memory, must not cost the run. The validation will report it.
            run.learner.validate(PROBE_WINDOWS).ok().and_then(|loss| self.health.of_loss(loss))
        });
        Ok(finding.or(self.health.of_skips(has_stalled)))
    }

    /// An error that leaves the model alive, with the way on from it.
    pub fn with_way_on(&self, error: &Error) -> Error {
        let (step, folder) = (self.saved.step, self.files.folder.display());
        Error::new(
            error.kind(),
            format!("{error}\nThe run is saved at step {step} in {folder}; --resume continues it."),
        )
    }
}
