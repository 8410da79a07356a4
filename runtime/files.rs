//! Writing files so that a crash never leaves half of one.
//!
//! The new content grows under a hidden name beside its place. Its writer holds a lock on it, so one
//! without a lock was left by a process that died, and the next write to that place removes it.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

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
        // Not every system can sync a folder, and the file is whole either way.
        let _ = File::open(folder(path)).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().map_err(|cause| Error::io(path, cause))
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
