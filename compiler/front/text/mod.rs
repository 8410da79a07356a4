//! Input as people give it: files, the places in them that errors point at, spellings, globs and size limits.

pub mod encoding;
pub mod globs;
pub mod habits;
pub mod library;
pub mod limits;
pub mod span;
pub mod spelling;
pub mod wildcards;
