//! The front end: a recipe's TOML and its rules, checked and lowered into one [`Program`].
//!
//! [`Program`]: super::ir::Program

#![allow(missing_docs, reason = "fields that mirror a recipe's keys are described in docs/recipe.md")]

pub mod ast;
mod bind;
mod document;
pub mod encoding;
mod expr;
mod formula;
mod globs;
mod groups;
mod habits;
mod host;
mod hypers;
pub mod library;
mod limits;
mod lint;
pub mod lower;
pub mod parse;
#[cfg(feature = "cli")]
mod print;
mod recipe;
mod rules;
#[cfg(feature = "cli")]
mod schema;
mod settings;
mod source;
mod spec;
mod spelling;
mod syntax;
mod tables;
pub mod wildcards;

pub use ast::Kind;
pub use bind::{Binding, Class, Tensor, choose, foreseen};
pub use groups::{Choice, Start};
pub use host::{Host, HostGroup, LR_SCALE, Precedence};
pub use parse::same_code;
pub use recipe::Recipe;
pub use rules::{is_rule_file, library_names};
#[cfg(feature = "cli")]
pub use schema::schema;
pub use settings::{Fixed, Settings};
pub use source::{Span, suggest};
pub use spec::ParamSpec;

/// How much of a step is fused. Anything less than all of it is a baseline for benchmarks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fusion {
    /// As few passes as the reductions allow.
    #[default]
    Fused,
    /// One pass each for the cast, the unscale and check, the norm, the clip, the update and the
    /// cast back, with master weights in a copy of their own.
    Staged,
    /// As `Staged`, with one pass for each operation.
    PerOp,
}
