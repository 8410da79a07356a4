//! The front end: a recipe's TOML and its rules, checked and lowered into one [`Program`].
//!
//! Each folder builds on those before it: `text` reads input, `rule` parses the rule language, `config` resolves the
//! recipe's tables, `bind` applies them to a model, and `lower` builds the graph.
//!
//! [`Program`]: super::ir::Program

#![allow(missing_docs, reason = "fields that mirror a recipe's keys are described in docs/recipe.md")]

mod bind;
mod config;
pub mod lower;
mod recipe;
mod rule;
mod text;

pub use bind::settings::{Fixed, Settings};
pub use bind::spec::ParamSpec;
pub use bind::{Binding, Class, Tensor, choose, foreseen};
pub use config::Config;
pub use config::groups::{Choice, Start};
pub use config::host::{Host, HostGroup, HostValue, LR_SCALE, Precedence};
pub use config::rules::{is_rule_file, library_names};
#[cfg(feature = "cli")]
pub use config::schema::schema;
pub use config::tables::{Master, Products, StepMode};
pub use recipe::Recipe;
pub use rule::ast::{self, Kind};
pub use rule::parse::{self, same_code};
pub use text::span::{Span, suggest};
pub use text::{encoding, library, wildcards};
