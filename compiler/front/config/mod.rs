//! A recipe's tables, read and resolved: every key has its value, and every table its rule.

pub mod document;
pub mod formula;
pub mod groups;
pub mod host;
pub mod hypers;
pub mod origin;
#[cfg(feature = "cli")]
mod print;
pub mod rules;
#[cfg(feature = "cli")]
pub mod schema;
mod syntax;
pub mod tables;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::{Map, Value, json};

use self::groups::{Base, Block, Group};
use self::host::Host;
use self::hypers::Bound;
use self::origin::{Origin, RecipeSource};
use self::tables::{Master, Precision, Reset, Scaler, Step};
use super::rule::ast::Rule;
use super::rule::lint;
use super::text::span::Span;
use crate::Result;
use crate::compiler::ir::DType;

/// The resolved tables. The bodies of their rules are checked when a [`Recipe`](crate::Recipe) is made of them.
#[derive(Clone, Debug)]
pub struct Config {
    origin: Origin,
    pub(crate) base: Base,
    pub(crate) optimizer: Bound,
    pub(crate) precision: Precision,
    pub(crate) scaler: Option<Scaler>,
    pub(crate) clip: Option<Bound>,
    pub(crate) schedule: Option<Bound>,
    pub(crate) reset: Option<Reset>,
    pub(crate) step: Step,
    pub(crate) groups: Vec<Group>,
}

impl Config {
    pub(crate) fn new(source: RecipeSource) -> Result<Self> {
        Origin::new(source)?.resolve()
    }

    pub(crate) fn name(&self) -> &str {
        &self.origin.source.name
    }

    /// The tables with several keys set.
    pub(crate) fn with_all<'a>(&self, changes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut origin = self.origin.clone();
        for (key, value) in changes {
            origin.document.set(key, value)?;
            origin.source.changes.retain(|change| change.0 != key);
            origin.source.changes.push((key.to_owned(), value.to_owned()));
        }
        origin.resolve()
    }

    /// The tables for a run of this length.
    pub(crate) fn for_steps(&self, steps: u64) -> Result<Self> {
        let mut origin = self.origin.clone();
        origin.source.steps = Some(steps);
        origin.resolve()
    }

    /// The tables inside a framework.
    pub(crate) fn hosted(&self, host: Host) -> Self {
        Self { origin: Origin { host, ..self.origin.clone() }, ..self.clone() }
    }

    /// The warnings for a model with these types of parameter and gradient.
    pub(crate) fn warnings_for(&self, dtypes: &[(DType, DType)]) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.scaler.is_none() && !self.host().scales && dtypes.iter().any(|&(_, grad)| grad == DType::F16) {
            warnings.push("fp16 without a scaler: gradients below 3e-8 become zero; add a [scaler] table".into());
        }
        if self.precision.master == Master::None && dtypes.iter().any(|&(param, _)| param != DType::F32) {
            let why = "updates below half of a weight's last place are lost; use \"fp32\", \"24bit\" or \"stochastic\"";
            warnings.push(format!("16-bit parameters with master = \"none\": {why}"));
        }
        warnings.extend(self.rules().into_iter().flat_map(|rule| lint::warnings(rule)));
        let bounds = [&self.optimizer].into_iter().chain(&self.clip).chain(&self.schedule);
        warnings.extend(bounds.flat_map(|bound| bound.warnings.clone()));
        warnings
    }

    /// Where a table is written, for an error about it.
    pub(crate) fn header(&self, table: &str) -> Span {
        self.origin.header(table)
    }

    pub(crate) fn host(&self) -> &Host {
        &self.origin.host
    }

    /// Each of its rules, once.
    pub(crate) fn rules(&self) -> Vec<&Arc<Rule>> {
        let of_tables = [&self.optimizer].into_iter().chain(&self.clip).chain(&self.schedule).map(|bound| &bound.rule);
        let mut rules: Vec<_> = of_tables.chain(self.groups.iter().map(|group| self.base.rule(&[group]))).collect();
        let mut seen = BTreeSet::new();
        rules.retain(|rule| seen.insert(Arc::as_ptr(rule)));
        rules
    }

    /// The text of each of its rules, by name. Those of one name follow one another.
    pub(crate) fn rule_texts(&self) -> BTreeMap<String, String> {
        let mut texts = BTreeMap::<String, String>::new();
        for rule in self.rules() {
            let text = texts.entry(rule.name.text().to_owned()).or_default();
            text.extend([if text.is_empty() { "" } else { "\n" }, rule.text.text()]);
        }
        texts
    }

    pub(crate) fn steps(&self) -> Option<u64> {
        self.origin.source.steps
    }

    /// For a model that is made up to try the recipe: names that meet each of its globs, and a number
    /// of rows that each of its blocks divides.
    pub(crate) fn examples(&self) -> (Vec<String>, usize) {
        let defaults = self.groups.iter().map(|group| self.base.rule(&[group]).clone()).chain([self.base.rule.clone()]);
        let mut names = std::collections::BTreeSet::new();
        defaults.for_each(|rule| {
            names.extend(rule.defaults.iter().flat_map(|default| &default.globs).map(|globs| globs.example()))
        });
        let globs = self.groups.iter().map(|group| &group.globs).chain(self.reset.iter().map(|reset| &reset.globs));
        names.extend(globs.flatten().map(|globs| globs.example()));
        let blocks = self.groups.iter().filter_map(|group| {
            if let Some((Block::Rows(rows), _)) = group.block { Some(rows as usize) } else { None }
        });
        (
            names.into_iter().collect(),
            blocks.fold(2, |rows, block| if rows.is_multiple_of(block) { rows } else { rows.saturating_mul(block) }),
        )
    }

    /// The rows that a made-up matrix must have, if its group lists its blocks.
    pub(crate) fn listed_rows(&self, names: &[String], ndim: usize) -> Option<usize> {
        let mut blocks =
            self.groups.iter().rev().filter(|group| group.selects(names, ndim)).flat_map(|group| &group.block);
        let (Block::Listed(rows), _) = blocks.next()? else { return None };
        Some(rows.iter().sum::<u64>() as usize)
    }

    pub(crate) fn is_from_library(&self) -> bool {
        self.origin.source.from_library
    }

    /// Every table with its defaults filled in.
    pub(crate) fn to_json(&self) -> Value {
        let tables = [
            ("optimizer", self.optimizer.to_json()),
            ("precision", self.precision.to_json()),
            ("scaler", self.scaler.as_ref().map_or(json!(false), |scaler| json!(scaler))),
            ("clip", self.clip.as_ref().map_or(json!(false), Bound::to_json)),
            ("schedule", self.schedule.as_ref().map_or(json!(false), Bound::to_json)),
            ("reset", self.reset.as_ref().map_or(json!(false), Reset::to_json)),
            ("step", json!(self.step)),
            ("group", self.groups.iter().map(Group::to_json).collect()),
        ];
        let without_nulls = |(key, mut table): (&str, Value)| {
            table.as_object_mut().into_iter().for_each(|table| table.retain(|_, value| !value.is_null()));
            (key.to_owned(), table)
        };
        tables.into_iter().map(without_nulls).collect::<Map<_, _>>().into()
    }

    /// Its source, which holds from any working directory.
    pub(crate) fn source(&self) -> RecipeSource {
        let folder = std::env::current_dir().unwrap_or_default().join(&self.origin.source.folder);
        let (folder, files) = (folder.to_string_lossy().into_owned().into(), self.origin.rules.files.clone());
        RecipeSource { folder, files, ..self.origin.source.clone() }
    }
}
