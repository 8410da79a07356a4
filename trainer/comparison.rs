//! Runs side by side, measured against the first one's final validation loss.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use minijinja::context;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::log::Log;
use super::metrics::{Moment, Point};
use super::{Files, Setup, Validation, folder, plot, report};
use crate::error::bail;
use crate::runtime::checkpoint::reconcile::flatten;
use crate::{Error, Result};

const HEADINGS: [&str; 8] = ["run", "recipe", "steps", "seconds", "validation", "state", "target at step", "at second"];
/// A curve of the training loss has about this many points, each a mean.
const SMOOTHED_POINTS: usize = 60;

/// Losses at steps of the clock.
type Curve = Vec<(u64, f64)>;

#[derive(Serialize)]
pub struct Comparison {
    /// The first run's final validation loss.
    target: Option<f64>,
    runs: Vec<Run>,
    /// What makes the comparison unfair.
    pub warnings: Vec<String>,
}

/// A run's summary, as far as it matters here.
#[derive(Serialize, Deserialize)]
struct Outcome {
    #[serde(flatten)]
    setup: Setup,
    finished: bool,
    failure: Option<String>,
    step: u64,
    validation_loss: Option<f64>,
    validations: Vec<Validation>,
}

#[derive(Serialize)]
struct Run {
    run: String,
    #[serde(flatten)]
    outcome: Outcome,
    training_seconds: Option<f64>,
    /// Its first validation at or below the target.
    reached_step: Option<u64>,
    reached_seconds: Option<f64>,
    /// When the clock reached each step.
    #[serde(skip)]
    times: BTreeMap<u64, f64>,
    #[serde(skip)]
    losses: Curve,
    #[serde(skip)]
    settings: BTreeMap<String, Value>,
}

impl Run {
    fn read(folder: &Path) -> Result<Self> {
        let (files, run) = (Files::in_folder(folder.to_owned()), folder.display().to_string());
        if !files.summary.exists() && files.checkpoint.exists() {
            bail!(
                Usage,
                "the run in {run} has no summary yet\n  help: a run writes it when it ends or stops; `--resume` it"
            );
        } else if !files.summary.exists() {
            bail!(Usage, "{run} is not the folder of a run\n  help: give the folders that `recipe run --out` wrote");
        }
        let bytes = fs::read(&files.summary).map_err(|error| Error::io(&files.summary, error))?;
        let outcome: Outcome =
            serde_json::from_slice(&bytes).map_err(|error| Error::io(&files.summary, error.into()))?;
        let timeline: Vec<Moment> = Log::read(&files.timeline)?;
        let points: Vec<Point> = Log::read(&files.metrics)?;
        let mut settings = BTreeMap::new();
        if let Some(tables) = folder::written_recipe(&files).and_then(|text| toml::from_str(&text).ok()) {
            flatten("", &tables, &mut settings);
        }
        Ok(Self {
            run,
            outcome,
            training_seconds: timeline.last().and_then(|moment| moment.seconds),
            reached_step: None,
            reached_seconds: None,
            times: timeline.iter().rev().filter_map(|moment| Some((moment.step, moment.seconds?))).collect(),
            losses: points.iter().filter_map(|point| Some((point.step, point.loss?))).collect(),
            settings,
        })
    }

    /// The untrained model's is left out if there are enough others, which it would flatten.
    fn validation_curve(&self) -> Curve {
        let all = &self.outcome.validations;
        all.iter().filter(|found| found.step > 0 || all.len() < 4).map(|found| (found.step, found.loss)).collect()
    }

    fn training_curve(&self) -> Curve {
        let mean = |chunk: &[(u64, f64)]| chunk.iter().map(|point| point.1).sum::<f64>() / chunk.len() as f64;
        let chunks = self.losses.chunks(self.losses.len().div_ceil(SMOOTHED_POINTS).max(1));
        chunks.map(|chunk| (chunk[chunk.len() / 2].0, mean(chunk))).collect()
    }

    /// How it differs from another in more than its recipe and its seed.
    fn unlike(&self, other: &Self) -> Vec<&'static str> {
        let [a, b] = [self, other].map(|run| &run.outcome.setup);
        let aspects = [
            ("text", a.data_sha256 != b.data_sha256),
            ("model", (&a.model, a.parameters) != (&b.model, b.parameters)),
            ("context", a.context != b.context),
            ("number of tokens in a step", a.tokens_per_step != b.tokens_per_step),
            ("device", a.device != b.device),
        ];
        aspects.into_iter().filter(|aspect| aspect.1).map(|aspect| aspect.0).collect()
    }
}

impl Comparison {
    /// Reads at least one run.
    pub fn read(folders: &[PathBuf]) -> Result<Self> {
        let mut runs: Vec<Run> = folders.iter().map(|folder| Run::read(folder)).collect::<Result<_>>()?;
        let target = runs[0].outcome.validation_loss;
        for run in &mut runs {
            let reached = run.outcome.validations.iter().find(|found| Some(found.loss) <= target);
            run.reached_step = reached.map(|found| found.step);
            run.reached_seconds = run.reached_step.and_then(|step| run.times.get(&step).copied());
        }
        let first = &runs[0];
        let warn = |run: &Run, aspect| format!("{} has another {aspect} than {}", run.run, first.run);
        let warnings =
            runs.iter().flat_map(|run| run.unlike(first).into_iter().map(|aspect| warn(run, aspect))).collect();
        Ok(Self { target, runs, warnings })
    }

    /// The table and the target, for a terminal.
    pub fn text(&self) -> String {
        let rows = [vec![HEADINGS.map(str::to_owned)], self.rows()].concat();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let line = |row: &[String; 8]| {
            let cells: String = row.iter().enumerate().map(|(n, cell)| format!("{cell:0$}  ", width(n))).collect();
            cells.trim_end().to_owned()
        };
        format!("{}\n\n{}", rows.iter().map(line).collect::<Vec<_>>().join("\n"), self.describe_target())
    }

    pub fn page(&self) -> Result<String> {
        let losses = [
            ("Validation loss", Run::validation_curve as fn(&Run) -> Curve, self.target),
            ("Training loss", Run::training_curve, None),
        ];
        let mut plots = Vec::new();
        for (title, curve, level) in losses {
            for (note, is_timed) in [("by step", false), ("by second of training", true)] {
                let x = |run: &Run, step: u64| if is_timed { run.times.get(&step).copied() } else { Some(step as f64) };
                let placed = |run| curve(run).into_iter().filter_map(|(step, y)| Some((x(run, step)?, y))).collect();
                let svg = plot::draw_runs(&self.runs.iter().map(placed).collect::<Vec<_>>(), level);
                let svg = minijinja::Value::from_safe_string(svg.map_err(report::cannot)?);
                plots.push(context! { title, note, svg });
            }
        }
        let values = context! {
            target => self.describe_target(),
            warnings => self.warnings.clone(),
            headings => HEADINGS.to_vec(),
            rows => self.rows().into_iter().map(Vec::from).collect::<Vec<_>>(),
            colours => (0..self.runs.len()).map(plot::colour).collect::<Vec<_>>(),
            unit => self.runs[0].outcome.setup.unit(),
            settings => self.differing_settings(),
            plots => plots,
        };
        report::page(include_str!("comparison.html"), values)
    }

    fn describe_target(&self) -> String {
        let first = &self.runs[0].run;
        match self.target {
            Some(loss) => format!("The target is {loss:.4}, the final validation loss of {first}."),
            None => format!("There is no target, because {first} has no finite validation loss."),
        }
    }

    fn rows(&self) -> Vec<[String; 8]> {
        let first = &self.runs[0];
        let shown = |value: Option<f64>, digits: usize| value.map_or("n/a".into(), |value| format!("{value:.digits$}"));
        let with_share = |value: Option<f64>, digits, whole: Option<f64>| match value.zip(whole) {
            Some((part, whole)) if whole > 0.0 => format!("{} ({:.0}%)", shown(value, digits), 100.0 * part / whole),
            _ => shown(value, digits),
        };
        let row = |run: &Run| {
            let Outcome { setup, finished, failure, step, validation_loss, .. } = &run.outcome;
            let state = failure.as_ref().map_or(if *finished { "finished" } else { "stopped" }, |_| "failed");
            let [at_step, at_second] = match run.reached_step {
                None if self.target.is_some() => ["never".into(), "never".into()],
                step => [
                    with_share(step.map(|step| step as f64), 0, Some(first.outcome.step as f64)),
                    with_share(run.reached_seconds, 1, first.training_seconds),
                ],
            };
            let (seconds, loss) = (shown(run.training_seconds, 1), shown(*validation_loss, 4));
            [run.run.clone(), setup.recipe.clone(), step.to_string(), seconds, loss, state.into(), at_step, at_second]
        };
        self.runs.iter().map(row).collect()
    }

    /// For each such key, its name and then each run's value.
    fn differing_settings(&self) -> Vec<Vec<String>> {
        let keys: BTreeSet<&String> = self.runs.iter().flat_map(|run| run.settings.keys()).collect();
        let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
        let values = |key| self.runs.iter().map(move |run| run.settings.get(key).map(text).unwrap_or_default());
        let differs =
            |key: &&String| self.runs.iter().any(|run| run.settings.get(*key) != self.runs[0].settings.get(*key));
        keys.into_iter().filter(differs).map(|key| [key.clone()].into_iter().chain(values(key)).collect()).collect()
    }
}
