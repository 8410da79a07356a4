//! A resolved recipe as TOML that reads back as the same recipe, in any folder.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Config;
use super::rules::is_in_library;
use crate::compiler::front::rule::ast::{Hyper, Kind, Rule};

impl Config {
    /// Every table, with the text of each rule that is not the library's, and with the defaults filled in
    /// that mean the same when they are given.
    pub fn to_toml(&self) -> String {
        let mut tables = self.to_json();
        for bound in [&self.optimizer].into_iter().chain(&self.clip).chain(&self.schedule) {
            let (rule, table) = (&bound.rule, &mut tables[bound.rule.kind.to_string()]);
            for hyper in rule.hypers.iter().filter(|hyper| self.stays_unset(rule, hyper)) {
                table.as_object_mut().into_iter().for_each(|table| _ = table.shift_remove(hyper.name.text()));
            }
            inline_rule(table, rule);
        }
        for (n, group) in self.groups.iter().enumerate() {
            inline_rule(&mut tables["group"][n], self.base.rule(&[group]));
        }
        tables.as_object_mut().into_iter().for_each(|tables| tables.retain(|_, table| *table != json!([])));
        toml::to_string(&tables).expect("a resolved recipe has no nulls")
    }

    /// Whether a table of its text, or a change, has this key.
    fn is_given(&self, table: Kind, key: &str) -> bool {
        self.origin.table(&table.to_string()).is_ok_and(|table| table.is_some_and(|table| table.get(key).is_some()))
    }

    /// Once it was given, a default would no longer follow other hyperparameters, and a group's own rule
    /// would inherit it.
    fn stays_unset(&self, rule: &Arc<Rule>, hyper: &Hyper) -> bool {
        let name = hyper.name.text();
        let inherits = |other: &&Arc<Rule>| {
            other.kind == Kind::Optimizer && !Arc::ptr_eq(other, rule) && other.hyper(name).is_some()
        };
        let is_inherited = rule.kind == Kind::Optimizer && self.rules().iter().any(inherits);
        let follows_the_optimizer = rule.kind == Kind::Schedule && name == "lr" && hyper.default.is_none();
        (rule.is_derived(hyper) || is_inherited || follows_the_optimizer) && !self.is_given(rule.kind, name)
    }
}

/// Replaces the name of a rule that is not the library's with its text.
fn inline_rule(table: &mut Value, rule: &Rule) {
    if let Some(table) = table.as_object_mut().filter(|_| !is_in_library(rule))
        && let Some(position) = table.keys().position(|key| key == "rule")
    {
        table.shift_remove("rule");
        table.shift_insert(position, "source".to_owned(), json!(rule.text.text()));
    }
}
