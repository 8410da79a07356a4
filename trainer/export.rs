//! The run's `model` folder. It is replaced whole, and only ever if a run wrote it.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use super::Files;
use crate::error::bail;
use crate::runtime::files::{partial_prefix, partials};
use crate::{Error, Recipe, Result};

/// The resolved recipe, which also marks the folder as a run's.
const MARK: &str = "trained-with.toml";

/// Refuses a run whose result would replace its own starting point, or someone else's files.
pub fn check(files: &Files, source: &str) -> Result<()> {
    let (shown, hint) = (files.model.display(), "choose another folder with --out");
    if files.model.canonicalize().is_ok_and(|folder| Path::new(source).starts_with(folder)) {
        bail!(Usage, "the trained model would replace {shown}, which the run starts from; {hint}");
    }
    if files.model.exists() && !exists(files) {
        bail!(Usage, "the trained model would replace {shown}, which no run has written; move it, or {hint}");
    }
    Ok(())
}

/// Whether there is a model that a run wrote.
pub fn exists(files: &Files) -> bool {
    files.model.join(MARK).exists()
}

/// Puts a folder that `fill` has filled in place of the earlier one.
pub fn replace(files: &Files, recipe: &Recipe, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::io(&files.model, cause);
    let scratch = scratch(files)?;
    let new = scratch.path().join("new");
    fs::create_dir(&new).map_err(failed)?;
    fill(&new)?;
    fs::write(new.join(MARK), recipe.to_toml()).map_err(failed)?;
    if exists(files) {
        fs::rename(&files.model, scratch.path().join("old")).map_err(failed)?;
    }
    fs::rename(new, &files.model).map_err(failed)
}

/// Removes an earlier run's model. It moves first, so that a kill leaves no part of it in its place.
pub fn remove(files: &Files) -> Result<()> {
    if exists(files) {
        fs::rename(&files.model, scratch(files)?.path().join("old")).map_err(|cause| Error::io(&files.model, cause))?;
    }
    Ok(())
}

/// Removes what a killed run left of a model that it was writing. The caller holds the folder's lock.
pub fn remove_unfinished(files: &Files) {
    partials(&files.model).into_iter().for_each(|folder| _ = fs::remove_dir_all(folder));
}

fn scratch(files: &Files) -> Result<TempDir> {
    TempDir::with_prefix_in(partial_prefix(&files.model), &files.folder)
        .map_err(|cause| Error::io(&files.folder, cause))
}
