//! The one error type of the crate.

use std::fmt;
use std::path::Path;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A recipe or one of its rules is wrong.
    Recipe,
    /// The arguments of a command or a call do not make sense together.
    Usage,
    /// A tensor does not fit the optimizer.
    Parameter,
    /// The device, its driver or the kernel compiler is missing or has failed.
    Device,
    /// A checkpoint is damaged, or belongs to another model or recipe.
    Checkpoint,
    /// `step.max_skips` calls in a row have updated nothing.
    Stalled,
    /// A file could not be read or written.
    Io,
}

/// A failure, whose text names the cause. For a recipe it also shows the place and a hint.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    pub(crate) fn io(path: &Path, cause: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("{}: {cause}", path.display()))
    }

    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `unwrap` and `main` print this form, so it keeps the message's lines.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// Returns early with an [`Error`] of the given kind and a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
pub(crate) use bail;
