//! A file with a line of JSON for each attempted step.
//!
//! It is synced before every checkpoint, so it always reaches at least as far as the checkpoint does. Resuming cuts
//! off what lies beyond, which the run then writes again.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result};

pub struct Log {
    path: PathBuf,
    file: File,
}

/// What every line has.
#[derive(Deserialize)]
struct Numbered {
    attempt: u64,
}

impl Log {
    /// Opens or creates the file, and changes nothing in it. Its lock keeps a second run out of the folder.
    pub fn open(path: &Path) -> Result<Self> {
        let opened = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let file = opened.map_err(|error| Error::io(path, error))?;
        // Other failures mean a file system without locks, which is no reason not to train.
        if let Err(TryLockError::WouldBlock) = file.try_lock() {
            let message =
                format!("another run is writing {}; wait for it, or choose another folder with --out", path.display());
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(Self { path: path.to_owned(), file })
    }

    /// The lines of a file that is only to be read.
    pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
        Self { path: path.to_owned(), file: File::open(path).map_err(|error| Error::io(path, error))? }.lines()
    }

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.named(self.file.metadata())?.len() == 0)
    }

    /// Keeps the lines of the attempts before `end`, and says how many they are.
    pub fn cut_at(&mut self, end: u64) -> Result<u64> {
        let (mut kept, mut len) = (0, 0);
        self.named(self.scan(|line: Numbered, offset| {
            if line.attempt < end {
                (kept, len) = (kept + 1, offset);
            }
        }))?;
        self.named(self.file.set_len(len))?;
        Ok(kept)
    }

    pub fn append(&mut self, line: &impl Serialize) -> Result<()> {
        let write = |mut file: &File| {
            let mut text = serde_json::to_vec(line)?;
            text.push(b'\n');
            file.seek(SeekFrom::End(0))?;
            file.write_all(&text)
        };
        self.named(write(&self.file))
    }

    pub fn sync(&self) -> Result<()> {
        self.named(self.file.sync_data())
    }

    pub fn lines<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let mut lines = Vec::new();
        self.named(self.scan(|line, _| lines.push(line)))?;
        Ok(lines)
    }

    /// Visits every whole, readable line, with the offset at which it ends.
    fn scan<T: DeserializeOwned>(&self, mut visit: impl FnMut(T, u64)) -> io::Result<()> {
        let mut reader = BufReader::new(&self.file);
        reader.rewind()?;
        let (mut line, mut end) = (Vec::new(), 0);
        loop {
            line.clear();
            end += reader.read_until(b'\n', &mut line)? as u64;
            if !line.ends_with(b"\n") {
                return Ok(());
            }
            if let Ok(parsed) = serde_json::from_slice(&line) {
                visit(parsed, end);
            }
        }
    }

    fn named<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| Error::io(&self.path, error))
    }
}
