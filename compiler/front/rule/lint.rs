//! What is legal in a rule, but can hardly be meant.

use std::collections::HashSet;

use super::ast::{Expr, Form, Rule, STEPS, State, Statement};

/// A warning for state that stays 0, and one for hyperparameters that change nothing.
pub fn warnings(rule: &Rule) -> Vec<String> {
    let is_assigned = |name| rule.body.iter().any(|line| matches!(line, Statement::Assign(to, _) if to.text() == name));
    // State that keeps its start, such as the first weights, has a use.
    let starts_at_zero =
        |state: &&State| state.start.as_ref().is_none_or(|start| matches!(start.form, Form::Number(0.0)));
    let idle = rule.states().filter(starts_at_zero).map(|state| state.name.text()).filter(|&name| !is_assigned(name));
    let read = hypers_read(rule);
    let unused = rule.hypers.iter().map(|hyper| hyper.name.text()).filter(|name| !read.contains(name));

    let [idle, unused] = [idle.collect::<Vec<_>>(), unused.collect()].map(|names| names.join("`, `"));
    let title = rule.name.text();
    let warnings = [
        (&idle, format!("the rule `{title}` has state that it never assigns, and that therefore stays 0: `{idle}`")),
        (
            &unused,
            format!("the rule `{title}` has hyperparameters that it never uses, and that do nothing: `{unused}`"),
        ),
    ];
    warnings.into_iter().filter(|(names, _)| !names.is_empty()).map(|(_, warning)| warning).collect()
}

fn names(expr: &Expr) -> impl Iterator<Item = &str> {
    expr.names().into_iter().map(|(name, _)| name)
}

/// The names at the top of the body on which something depends that the rule stores, reports or skips by.
fn hypers_read(rule: &Rule) -> HashSet<&str> {
    let mut live: HashSet<&str> = rule.states().map(|state| state.name.text()).chain([rule.kind.result()]).collect();
    for statement in rule.body.iter().rev() {
        match statement {
            Statement::Let(name, value) | Statement::Assign(name, value) => {
                if live.remove(name.text()) {
                    live.extend(names(value));
                }
            }
            Statement::Report(_, value) | Statement::Skip(value) => live.extend(names(value)),
            Statement::Repeat(_) => live.extend(statement.exprs().into_iter().flat_map(names)),
            Statement::State(state) => _ = live.remove(state.name.text()),
        }
    }
    live.extend(rule.states().flat_map(|state| &state.start).flat_map(names));
    for hyper in rule.hypers.iter().rev() {
        if live.contains(hyper.name.text()) {
            live.extend(hyper.default.iter().chain(hyper.range.iter().flat_map(|range| &range.ends)).flat_map(names));
            live.extend(hyper.of_steps.then_some(STEPS));
        }
    }
    live
}
