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

/// The settings of one group. A rule ignores those that it does not declare.
#[derive(Clone, Debug, Default)]
pub struct HostGroup {
    pub(super) given: Given,
    pub(super) lr_scale: Option<f64>,
}

impl HostGroup {
    /// Reads keys and values, as `--set` would.
    pub fn new(settings: &[(String, String)]) -> Result<Self> {
        let mut table = Table::default();
        settings.iter().try_for_each(|(key, value)| table.set(key, value))?;
        let hypers = table.0.iter().filter(|entry| entry.key != LR_SCALE);
        Ok(Self {
            given: hypers.map(|entry| Ok((entry.key.clone(), entry.formula()?))).collect::<Result<_>>()?,
            lr_scale: table.read(LR_SCALE, super::groups::read_lr_scale)?,
        })
    }
}
