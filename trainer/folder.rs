//! A run's folder: its files, and which of them a command may replace.

use std::fs;
use std::path::PathBuf;

use super::keeper::Run;
use super::log::Log;
use super::{EarlierRun, Observer, Request, export};
use crate::runtime::files::{create_folder, partials, write_atomic};
use crate::{Error, ErrorKind, Recipe, Result};

/// The first line of `recipe.toml`, which tells it from a user's file of that name.
const MARK: &str = "# The recipe in force. `recipe run` writes this file anew; edit a copy.";

/// Where a run's files are.
pub struct Files {
    pub folder: PathBuf,
    pub metrics: PathBuf,
    pub timeline: PathBuf,
    pub checkpoint: PathBuf,
    /// What would have been the checkpoint, had its model not been dead.
    pub rejected: PathBuf,
    pub report: PathBuf,
    pub summary: PathBuf,
    pub recipe: PathBuf,
    /// Where a Hugging Face model goes once it is trained.
    pub model: PathBuf,
}

impl Files {
    pub fn in_folder(folder: PathBuf) -> Self {
        Self {
            metrics: folder.join("metrics.jsonl"),
            timeline: folder.join("timeline.jsonl"),
            checkpoint: folder.join("checkpoint.safetensors"),
            rejected: folder.join("rejected.safetensors"),
            report: folder.join("report.html"),
            summary: folder.join("summary.json"),
            recipe: folder.join("recipe.toml"),
            model: folder.join("model"),
            folder,
        }
    }
}

/// Takes the folder for a new run, unless that would cost an earlier one without the user's leave.
pub fn claim(request: &Request) -> Result<Log> {
    let files = &request.files;
    create_folder(&files.folder)?;
    let metrics = Log::open(&files.metrics)?;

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

/// Removes what the checkpoint does not account for: later lines, a dead model, half of one, a summary, and another
/// run's report and model.
pub fn drop_stale_files(files: &Files, run: &mut Run<'_>, observer: &mut dyn Observer) -> Result<()> {
    let attempts = run.record.attempts;
    for file in [&files.summary].into_iter().chain((attempts == 0).then_some(&files.report)) {
        if file.exists() {
            fs::remove_file(file).map_err(|error| Error::io(file, error))?;
        }
    }
    if attempts == 0 {
        export::remove(files)?;
    }
    export::remove_unfinished(files);
    // Nothing reads it, so it does no harm if it stays.
    partials(&files.rejected).iter().chain([&files.rejected]).for_each(|file| _ = fs::remove_file(file));
    run.timeline.cut_at(if attempts == 0 { 0 } else { attempts + 1 })?;
    let kept = run.metrics.cut_at(attempts + 1)?;
    if kept != attempts {
        observer.warning(&format!(
            "{} has {kept} readable lines for the checkpoint's {attempts} attempts; \
             training is not affected, but the plots will be incomplete",
            files.metrics.display()
        ));
    }
    Ok(())
}

/// Writes `recipe.toml`, unless the user has a file of that name.
pub fn write_recipe(files: &Files, recipe: &Recipe) -> Result<()> {
    let text = format!("{MARK}\n\n{}", recipe.config().to_toml());
    let is_due = written_recipe(files).map_or(!files.recipe.exists(), |written| written != text);
    if is_due { write_atomic(&files.recipe, text.as_bytes()) } else { Ok(()) }
}

/// The text of `recipe.toml`, if a run wrote it.
pub fn written_recipe(files: &Files) -> Option<String> {
    fs::read_to_string(&files.recipe).ok().filter(|text| text.starts_with(MARK))
}
