//! Shows a run on stderr: as a bar on a terminal, and otherwise as a line now and then.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use super::{interrupt, tell, warn};
use crate::trainer::{Line, Observer, Setup, Validation, grouped};

/// Where there is no terminal for a bar, the longest wait for a line of progress.
const LINE_INTERVAL: Duration = Duration::from_secs(30);

pub struct Progress {
    bar: ProgressBar,
    steps: u64,
    /// The tenth of the run that the last line was in, and when it was written.
    last_line: Option<(u64, Instant)>,
}

impl Progress {
    pub fn new() -> Self {
        Self { bar: ProgressBar::hidden(), steps: 0, last_line: None }
    }
}

impl Observer for Progress {
    fn warning(&mut self, message: &str) {
        self.bar.suspend(|| warn(message));
    }

    fn started(&mut self, setup: &Setup, step: u64) {
        interrupt::defer();
        tell(&format!("Training {} with {} on {}.", setup.describe_model(), setup.recipe, setup.device));
        let bytes = grouped(setup.data_bytes as u64);
        tell(&match &setup.data {
            Some(path) => format!("Data: {path} ({bytes} bytes)."),
            None => format!("Data: the built-in text ({bytes} bytes); --data trains on your own."),
        });
        if step > 0 {
            tell(&format!("Resuming at step {step} of {}.", setup.steps));
        }
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len}  eta {eta}  {wide_msg}");
        self.steps = setup.steps;
        self.bar = ProgressBar::new(setup.steps)
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
            .with_position(step);
        self.bar.reset_eta();
    }

    fn asks_to_stop(&mut self) -> bool {
        let is_interrupted = interrupt::exit_code().is_some();
        if is_interrupted {
            self.bar.suspend(|| tell("Interrupted: saving the run. Another Ctrl-C ends it at once."));
        }
        is_interrupted
    }

    fn validated(&mut self, Validation { step, loss }: Validation) {
        self.bar.suspend(|| tell(&format!("validation loss {loss:.3} at step {step}")));
    }

    fn attempted(&mut self, Line { loss, stats, .. }: &Line) {
        let state = format!("loss {loss:.3}  scale {}  skipped {}", stats.scale, stats.skipped_total);
        if !self.bar.is_hidden() {
            self.bar.set_message(state);
            self.bar.set_position(stats.step);
            return;
        }
        let tenth = stats.step.saturating_mul(10) / self.steps;
        if self.last_line.is_none_or(|(last, at)| last != tenth || at.elapsed() > LINE_INTERVAL) {
            tell(&format!("step {}/{}  {state}", stats.step, self.steps));
            self.last_line = Some((tenth, Instant::now()));
        }
    }
}
