//! What is legal in a rule, but can hardly be meant.

use std::collections::HashSet;

use super::ast::{Expr, Form, Rule, Statement};
use super::hypers::STEPS;

/// A warning for each state that stays 0, and for each hyperparameter that changes nothing.
pub fn warnings(rule: &Rule) -> Vec<String> {
    let (title, mut warnings) = (rule.name.text(), Vec::new());
    for statement in &rule.body {
        let Statement::State(state) = statement else { continue };
        let name = state.name.text();
        let is_assigned = rule.body.iter().any(|line| matches!(line, Statement::Assign(to, _) if to.text() == name));
        // State that keeps its start, such as the first weights, has a use.
        if !is_assigned && state.start.as_ref().is_none_or(|start| matches!(start.form, Form::Number(0.0))) {
            warnings.push(format!("the rule `{title}` never assigns its state `{name}`, which therefore stays 0"));
        }
    }
    let read = hypers_read(rule);
    for name in rule.hypers.iter().map(|hyper| hyper.name.text()).filter(|name| !read.contains(name)) {
        warnings.push(format!("the rule `{title}` declares `{name}` and never uses it, so setting it has no effect"));
    }
    warnings
}

fn names(expr: &Expr) -> impl Iterator<Item = &str> {
    expr.names().into_iter().map(|(name, _)| name)
}

/// The names at the top of the body on which something depends that the rule stores, reports or skips by.
fn hypers_read(rule: &Rule) -> HashSet<&str> {
    let states =
        rule.body.iter().filter_map(|line| if let Statement::State(state) = line { Some(state) } else { None });
    let mut live: HashSet<&str> = states.clone().map(|state| state.name.text()).chain([rule.kind.result()]).collect();
    for statement in rule.body.iter().rev() {
        match statement {
            Statement::Let(name, value) | Statement::Assign(name, value) => {
                if live.remove(name.text()) {
                    live.extend(names(value));
                }
            }
            Statement::Report(_, value) | Statement::Skip(value) => live.extend(names(value)),
            Statement::State(state) => _ = live.remove(state.name.text()),
        }
    }
    live.extend(states.flat_map(|state| &state.start).flat_map(names));
    for hyper in rule.hypers.iter().rev() {
        if live.contains(hyper.name.text()) {
            live.extend(hyper.default.iter().chain(hyper.range.iter().flat_map(|range| &range.ends)).flat_map(names));
            live.extend(hyper.of_steps.then_some(STEPS));
        }
    }
    live
}
