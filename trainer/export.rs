//! The run's `model` folder. It is replaced whole, and only ever if a run wrote it.

use std::fs;
use std::path::Path;

use super::Files;
use crate::error::bail;
use crate::runtime::files::{partials, remove_folder, replace_folder};
use crate::{Error, Recipe, Result};

/// The resolved recipe, which also marks the folder as a run's.
const MARK: &str = "trained-with.toml";

const HINT: &str = "choose another folder with --out";

/// Refuses a run whose result would replace its own starting point, or someone else's files.
pub fn check(files: &Files, source: &str) -> Result<()> {
    if files.model.canonicalize().is_ok_and(|folder| Path::new(source).starts_with(folder)) {
        bail!(Usage, "the trained model would replace {}, which the run starts from; {HINT}", files.model.display());
    }
    refuse_foreign(files)
}

fn refuse_foreign(files: &Files) -> Result<()> {
    if files.model.exists() && !exists(files) {
        let shown = files.model.display();
        bail!(Usage, "the trained model would replace {shown}, which no run has written; move it, or {HINT}");
    }
    Ok(())
}

/// Whether there is a model that a run wrote.
pub fn exists(files: &Files) -> bool {
    files.model.join(MARK).exists()
}

/// Puts a folder that `fill` has filled in place of the earlier one.
pub fn replace(files: &Files, recipe: &Recipe, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    // Someone else's files may have appeared there since the run began.
    refuse_foreign(files)?;
    replace_folder(&files.model, |new| {
        fill(new)?;
        fs::write(new.join(MARK), recipe.config().to_toml()).map_err(|cause| Error::io(&files.model, cause))
    })
}

/// Removes an earlier run's model.
pub fn remove(files: &Files) -> Result<()> {
    if exists(files) { remove_folder(&files.model) } else { Ok(()) }
}

/// Removes what a killed run left of a model that it was writing. The caller holds the folder's lock.
pub fn remove_unfinished(files: &Files) {
    partials(&files.model).into_iter().for_each(|folder| _ = fs::remove_dir_all(folder));
}
