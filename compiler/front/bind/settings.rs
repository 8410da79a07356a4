//! The settings table: every number that can change without changing the program.
//!
//! It holds the [`Fixed`] entries, the reset's steps, the clip's and the schedule's hyperparameters, those of
//! each optimizer that has one `per run`, and then a row for each group: its `lr_scale`, and its rule's hyperparameters. Optional ones are left out.

use std::sync::Arc;

use super::foreseen;
use crate::compiler::front::config::Config;
use crate::compiler::front::config::formula::Setting;
use crate::compiler::front::config::groups::Choice;
use crate::compiler::front::config::hypers::Bound;
use crate::compiler::front::rule::ast::{Kind, Rule};
use crate::compiler::ir::mix;

/// The entries that every recipe has. Those of a table that is off are 0.
#[derive(Clone, Copy)]
pub enum Fixed {
    Cap,
    Floor,
    Growth,
    Backoff,
    GrowthInterval,
    Hysteresis,
    MaxSkips,
    Seed,
    ResetEvery,
    ResetRatio,
    /// These two are a framework's to write, if it scales the loss: its scale, and whether it found an inf.
    OutsideScale,
    OutsideInf,
}

/// The table's values, and where its parts start.
#[derive(Clone, Debug)]
pub struct Settings {
    pub values: Vec<f64>,
    pub reset_at: usize,
    pub clip: usize,
    pub schedule: usize,
    shared: Vec<(Arc<Rule>, usize)>,
    /// The first group's row.
    pub first_row: usize,
    /// Each group's row.
    pub rows: Vec<usize>,
}

impl Settings {
    pub fn new(recipe: &Config, groups: &[Choice]) -> Self {
        let mut values = vec![0.0; Fixed::OutsideInf as usize + 1];
        let mut set = |entry: Fixed, value: f64| values[entry as usize] = value;
        if let Some(scaler) = &recipe.scaler {
            set(Fixed::Cap, scaler.cap);
            set(Fixed::Floor, scaler.floor);
            set(Fixed::Growth, scaler.growth);
            set(Fixed::Backoff, scaler.backoff);
            set(Fixed::GrowthInterval, scaler.growth_interval as f64);
            set(Fixed::Hysteresis, scaler.hysteresis as f64);
        }
        if let Some(reset) = &recipe.reset {
            set(Fixed::ResetEvery, reset.every.unwrap_or(0) as f64);
            set(Fixed::ResetRatio, reset.ratio.unwrap_or(0.0));
        }
        set(Fixed::MaxSkips, recipe.step.max_skips as f64);
        set(Fixed::Seed, mix((recipe.step.seed >> 32) as u32, recipe.step.seed as u32).into());

        let mut append = |part: Vec<f64>| {
            values.extend(&part);
            values.len() - part.len()
        };
        let numbers = |bound: &Bound| -> Vec<f64> {
            bound.settings[..bound.rule.stored_hypers().count()].iter().map(Setting::number).collect()
        };
        let reset_at = append(recipe.reset.iter().flat_map(|reset| &reset.at).map(|&step| step as f64).collect());
        let clip = append(recipe.clip.iter().flat_map(numbers).collect());
        let schedule = append(recipe.schedule.iter().flat_map(numbers).collect());
        let shares = |rule: &&Arc<Rule>| rule.kind == Kind::Optimizer && rule.hypers.iter().any(|own| own.is_per_run);
        let shared = recipe.rules().into_iter().filter(shares).map(|rule| {
            // The groups agree on these. Without a model, the recipe's own values stand in.
            let mut bounds = groups.iter().map(|group| group.bound.clone()).chain(
                std::iter::once_with(|| foreseen(recipe).unwrap_or_default()).flatten().map(|class| class.bound),
            );
            let mut values = bounds.find(|bound| Arc::ptr_eq(&bound.rule, rule)).map_or(vec![], |own| numbers(&own));
            values.resize(rule.stored_hypers().count(), 0.0);
            (rule.clone(), append(values))
        });
        let shared = shared.collect();
        let first_row = append(vec![]);
        let rows = groups.iter().map(|group| append([vec![group.lr_scale], numbers(&group.bound)].concat())).collect();
        Self { values, reset_at, clip, schedule, shared, first_row, rows }
    }

    /// Where the n-th hyperparameter of an optimizer lies, if it is `per run`.
    pub fn per_run(&self, rule: &Arc<Rule>, n: usize) -> Option<usize> {
        let (_, start) = self.shared.iter().find(|(own, _)| Arc::ptr_eq(own, rule))?;
        rule.hypers[n].is_per_run.then_some(start + n)
    }
}
