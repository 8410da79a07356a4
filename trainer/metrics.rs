//! `metrics.jsonl`: one line for each attempted step.
//!
//! The file is synced before every checkpoint, so it always reaches at least as far as the
//! checkpoint does. Resuming cuts off what lies beyond, which the run then writes again.

use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, Stats};

/// A line as it is written. It holds no times, so that equal runs give equal files.
#[derive(Serialize)]
pub struct Line {
    pub attempt: u64,
    pub loss: f64,
    #[serde(flatten)]
    pub stats: Stats,
}

/// What the summary and the plots read back from a line. JSON has `null` for a number that is not
/// finite.
#[derive(Default, Deserialize)]
pub struct Point {
    pub attempt: u64,
    pub loss: Option<f64>,
    pub scale: Option<f64>,
    pub grad_norm: Option<f64>,
    pub lr: Option<f64>,
    pub skipped: bool,
    pub reset: bool,
}

/// The open file, whose lock keeps a second run out of the folder.
pub struct Metrics {
    path: PathBuf,
    file: File,
}

impl Metrics {
    /// Opens or creates the file, and changes nothing in it.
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

    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.named(self.file.metadata())?.len() == 0)
    }

    /// Drops everything after the line of attempt `last`, and says how many lines are left.
    pub fn cut_after(&mut self, last: u64) -> Result<u64> {
        let (mut kept, mut len) = (0, 0);
        self.named(self.scan(|point, end| {
            if point.attempt <= last {
                (kept, len) = (kept + 1, end);
            }
        }))?;
        self.named(self.file.set_len(len))?;
        Ok(kept)
    }

    pub fn append(&mut self, line: &Line) -> Result<()> {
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

    pub fn points(&self) -> Result<Vec<Point>> {
        let mut points = Vec::new();
        self.named(self.scan(|point, _| points.push(point)))?;
        Ok(points)
    }

    /// Visits every whole, readable line, with the offset at which it ends.
    fn scan(&self, mut visit: impl FnMut(Point, u64)) -> io::Result<()> {
        let mut reader = BufReader::new(&self.file);
        reader.rewind()?;
        let (mut line, mut end) = (Vec::new(), 0);
        loop {
            line.clear();
            end += reader.read_until(b'\n', &mut line)? as u64;
            if !line.ends_with(b"\n") {
                return Ok(());
            }
            if let Ok(point) = serde_json::from_slice(&line) {
                visit(point, end);
            }
        }
    }

    fn named<T>(&self, result: io::Result<T>) -> Result<T> {
        result.map_err(|error| Error::io(&self.path, error))
    }
}
