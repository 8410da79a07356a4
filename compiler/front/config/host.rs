//! What a framework that hosts the optimizer adds to a recipe.

use super::document::Table;
use super::hypers::Given;
use crate::Result;

/// The key of a host's group that is no hyperparameter.
pub const LR_SCALE: &str = "lr_scale";

#[derive(Clone, Debug, Default)]
pub struct Host {
    /// The framework's own parameter groups.
    pub groups: Vec<HostGroup>,
    /// Whether those apply after the recipe's `[[group]]`s, not before them.
    pub groups_win: bool,
    /// Whether the framework scales the loss, and puts its scale and verdict in the settings table.
    pub scales: bool,
}

/// Where a hyperparameter's value comes from, from the weakest source to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// A host's value in place of `[optimizer]`'s. Its key starts with `default.`.
    Default,
    /// A rule's default for some names.
    ByName,
    /// A host's value that a `[[group]]` overrides. Its key starts with `given.`.
    Given,
    /// A `[[group]]`.
    Group,
    /// A host's value under its plain key.
    Final,
}

impl Precedence {
    /// That of a host's key, and the hyperparameter that it names.
    pub fn of(key: &str) -> (Self, &str) {
        match key.split_once('.') {
            Some(("default", name)) => (Self::Default, name),
            Some(("given", name)) => (Self::Given, name),
            _ => (Self::Final, key),
        }
    }
}

/// A value in a host's group.
#[derive(Clone, Debug)]
pub enum HostValue {
    Number(f64),
    /// Anything else, as `--set` would be given it.
    Text(String),
}

/// The settings of one group. A rule ignores those that it does not declare.
#[derive(Clone, Debug, Default)]
pub struct HostGroup {
    pub(super) given: Given,
    /// That of each of `given`.
    pub(super) precedence: Vec<Precedence>,
    pub(super) lr_scale: Option<f64>,
}

impl HostGroup {
    /// Reads keys and values.
    pub fn new(settings: &[(String, HostValue)]) -> Result<Self> {
        let mut table = Table::default();
        for (key, value) in settings {
            match (Precedence::of(key).1, value) {
                (key, HostValue::Number(value)) => table.set_number(key, *value),
                (key, HostValue::Text(text)) => table.set(key, text)?,
            }
        }
        let hypers = || table.0.iter().filter(|entry| entry.key != LR_SCALE);
        let precedence = |name: &str| {
            let last = settings.iter().map(|(key, _)| Precedence::of(key)).rfind(|(_, known)| *known == name);
            last.map_or(Precedence::Final, |(precedence, _)| precedence)
        };
        Ok(Self {
            given: hypers().map(|entry| Ok((entry.key.clone(), entry.formula()?))).collect::<Result<_>>()?,
            precedence: hypers().map(|entry| precedence(&entry.key)).collect(),
            lr_scale: table.read(LR_SCALE, super::groups::read_lr_scale)?,
        })
    }
}
