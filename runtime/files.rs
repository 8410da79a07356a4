//! Writing files so that a crash never leaves half of one.
//!
//! The new content grows under a hidden name beside its place. Its writer holds a lock on it, so one
//! without a lock was left by a process that died, and the next write to that place removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempDir};

use crate::{Error, Result};

/// Replaces a file: readers see the old content or the new, also after a power cut.
pub fn write_atomic(path: &Path, bytes: &[u8]) -> Result<()> {
    for partial in partials(path) {
        if let Ok(file) = File::options().write(true).open(&partial)
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(partial);
        }
    }
    let write = || {
        let mut file = locked_partial(path)?;
        // An error of the temporary file's own would name that, and it is about to go.
        file.as_file_mut().write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_folder(folder(path));
        Ok(())
    };
    write().map_err(|cause| Error::io(path, cause))
}

/// Replaces a folder with an empty one that `fill` has filled. What stands under its name is always whole, also after
/// a power cut, but for a moment nothing does.
pub fn replace_folder(path: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let failed = |cause| Error::io(path, cause);
    let scratch = scratch(path).map_err(failed)?;
    let [new, old] = ["new", "old"].map(|name| scratch.path().join(name));
    fs::create_dir(&new).map_err(failed)?;
    fill(&new)?;
    sync_tree(&new).map_err(failed)?;
    if path.exists() {
        fs::rename(path, &old).map_err(failed)?;
    }
    fs::rename(new, path).inspect_err(|_| _ = fs::rename(old, path)).map_err(failed)?;
    sync_folder(folder(path));
    Ok(())
}

/// Removes a folder. It moves first, so that a crash leaves no part of it under its name.
pub fn remove_folder(path: &Path) -> Result<()> {
    let remove = || {
        let scratch = scratch(path)?;
        fs::rename(path, scratch.path().join("old"))?;
        sync_folder(folder(path));
        Ok(())
    };
    remove().map_err(|cause| Error::io(path, cause))
}

/// Makes a folder and those above it, such that a power cut cannot take them away with what they hold.
pub fn create_folder(path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|path| !path.exists()).collect();
    fs::create_dir_all(path).map_err(|cause| Error::io(path, cause))?;
    missing.into_iter().for_each(|path| sync_folder(folder(path)));
    Ok(())
}

fn scratch(path: &Path) -> io::Result<TempDir> {
    TempDir::with_prefix_in(partial_prefix(path), folder(path))
}

fn sync_tree(path: &Path) -> io::Result<()> {
    if !path.is_dir() {
        // Windows syncs only a file that is open for writing.
        return File::options().read(true).write(cfg!(windows)).open(path)?.sync_all();
    }
    fs::read_dir(path)?.try_for_each(|entry| sync_tree(&entry?.path()))?;
    sync_folder(path);
    Ok(())
}

/// Not every system can sync a folder, and its files are whole either way.
fn sync_folder(path: &Path) {
    let _ = File::open(path).and_then(|folder| folder.sync_all());
}

/// How the name of an unfinished version of `path` starts. A hash keeps it short for any name.
pub fn partial_prefix(path: &Path) -> String {
    format!(".partial-{}-", hex(&Sha256::digest(path.file_name().unwrap_or_default().as_encoded_bytes())[..4]))
}

/// The unfinished versions of `path`.
pub fn partials(path: &Path) -> Vec<PathBuf> {
    let prefix = partial_prefix(path);
    let entries = fs::read_dir(folder(path)).into_iter().flatten().flatten();
    let own = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()));
    own.map(|entry| entry.path()).collect()
}

fn locked_partial(path: &Path) -> io::Result<NamedTempFile> {
    let (mut builder, prefix) = (tempfile::Builder::new(), partial_prefix(path));
    // The mode of any new file, which the umask then narrows.
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    loop {
        let file = builder.prefix(&prefix).tempfile_in(folder(path))?;
        // On a file system without locks nothing is ever removed.
        let _ = file.as_file().lock();
        // Another writer may have come between the two calls, and taken it for a leftover.
        if file.path().try_exists()? {
            return Ok(file);
        }
    }
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// A hash as text, for a file's name or its header.
pub fn hex(hash: &[u8]) -> String {
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}
