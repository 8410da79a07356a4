//! Checks and lowers the statements of one rule.

use super::state::Declared;
use super::{Inputs, Lowering};
use crate::Result;
use crate::compiler::front::rule::ast::{Expr, Kind, Repeat, Rule, State, Statement};
use crate::compiler::front::rule::expr::{Scope, Typed, Value, is_constant};
use crate::compiler::front::rule::inline::Visible;
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{Cover, Id, Level, Var};

/// What a rule computes. Its state and reports are stored once the verdict is known.
pub struct Lowered {
    pub is_optimizer: bool,
    /// `param`, `grad` or `factor`.
    pub result: Value,
    pub states: Vec<Declared>,
    pub reports: Vec<(Span, Id)>,
    pub skips: Vec<Id>,
}

impl Lowered {
    /// The start values of the state that tensors hold.
    pub fn starts(&self) -> impl Iterator<Item = Id> + '_ {
        self.states.iter().flat_map(Declared::tensor_starts)
    }
}

impl Lowering<'_> {
    /// Lowers a rule for some variants, given the hyperparameters of each and the inputs of all.
    pub(super) fn rule(
        &mut self,
        rule: &Rule,
        variants: &[usize],
        hypers: Vec<Vec<Typed>>,
        inputs: &[Inputs],
    ) -> Result<Lowered> {
        let own = variants.iter().map(|&variant| self.rule_variant(variant)).collect();
        let mut scope = Scope {
            visible: Visible::new(&rule.definitions),
            sees_tensors: rule.kind != Kind::Schedule,
            casts: self.recipe.precision.casts,
            without_products: (rule.kind == Kind::Clip).then_some("a clip rule"),
            ..Scope::new(own, self.active.clone())
        };
        let step = self.var(Var::Step);
        let input =
            |pick: fn(&Inputs) -> Id, level| variants.iter().map(|&v| Typed::new(pick(&inputs[v]), level)).collect();
        let mut names: Vec<(&str, Value)> = vec![("step", scope.broadcast(step))];
        if rule.kind != Kind::Schedule {
            names.push(("grad", input(|inputs| inputs.grad, Level::Element)));
            names.push(("param", input(|inputs| inputs.param, Level::Element)));
            names.push(("t", input(|inputs| inputs.t, Level::Tensor)));
        }
        names.extend(
            rule.hypers.iter().enumerate().map(|(n, h)| (h.name.text(), hypers.iter().map(|own| own[n]).collect())),
        );
        let words = rule.words().filter_map(|word| Some((word, rule.word(word)?)));
        names.extend(words.map(|(word, value)| (word, scope.broadcast(self.graph.number(value)))));
        scope.names = names.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        // A start value is also needed for a tensor without a gradient.
        let covered = vec![self.graph.number(1.0); self.classes.len()];
        let mut at_start =
            Scope { cover: Cover::All, covered, without_products: Some("a start value"), ..scope.clone() };
        at_start.names.retain(|name, _| name == "param" || rule.hyper(name).is_some() || rule.word(name).is_some());

        let is_optimizer = rule.kind == Kind::Optimizer;
        let mut lowered = Lowered { is_optimizer, result: vec![], states: vec![], reports: vec![], skips: vec![] };
        for statement in &rule.body {
            let (name, value) = match statement {
                Statement::State(state) => {
                    check_new(rule, &state.name, &lowered)?;
                    check_start(state, &scope, &at_start)?;
                    let declared = self.declare(rule, state, &at_start)?;
                    let value = declared.value.clone();
                    lowered.states.push(declared);
                    (&state.name, value)
                }
                Statement::Let(name, expr) => {
                    check_new(rule, name, &lowered)?;
                    (name, scope.lower(&mut self.graph, expr)?)
                }
                Statement::Repeat(repeat) => {
                    check_loop(rule, repeat, &lowered)?;
                    scope.repeat(&mut self.graph, repeat)?;
                    continue;
                }
                Statement::Assign(name, expr) => (name, self.assign(rule, &scope, name, expr, &mut lowered)?),
                Statement::Report(name, expr) => {
                    lowered.reports.push((name.clone(), self.run_value(&scope, expr, "a report")?));
                    continue;
                }
                Statement::Skip(expr) if rule.kind == Kind::Clip => {
                    lowered.skips.push(self.run_value(&scope, expr, "the condition of `skip if`")?);
                    continue;
                }
                Statement::Skip(expr) => {
                    return Err(expr
                        .span
                        .error("only a clip rule may skip a step", "move this to the recipe's clip rule"));
                }
            };
            scope.bind(&mut self.graph, name, value);
        }
        if lowered.result.is_empty() {
            if rule.kind != Kind::Clip {
                let result = rule.kind.result();
                return Err(rule
                    .name
                    .error(format!("this rule never sets `{result}`"), format!("end it with `{result} = ..`")));
            }
            lowered.result = scope.names["grad"].clone();
        }
        if self.is_per_tensor() {
            self.check_releasable(rule, &lowered)?;
        }
        Ok(lowered)
    }

    fn assign(&mut self, rule: &Rule, scope: &Scope, name: &Span, expr: &Expr, lowered: &mut Lowered) -> Result<Value> {
        let (text, result) = (name.text(), rule.kind.result());
        let mut value = scope.lower(&mut self.graph, expr)?;
        let target = match lowered.states.iter_mut().find(|state| state.name.text() == text) {
            Some(state) => &mut state.value,
            None if text == result => {
                let level = if rule.kind == Kind::Schedule { Level::Run } else { Level::Element };
                lowered.result = value.iter().map(|typed| Typed { level, ..*typed }).collect();
                &mut lowered.result
            }
            None => {
                let hint =
                    format!("this rule may assign its state and `{result}`; `let {text} = ..` names a new value");
                return Err(name.error(format!("cannot assign to `{text}`"), hint));
            }
        };
        for (new, old) in value.iter_mut().zip(&*target) {
            if !new.matrix.is_block() {
                return Err(expr
                    .span
                    .error(format!("`{text}` is rows by columns, and this is {}", new.matrix), new.matrix.hint()));
            }
            if new.level.join(old.level) != old.level {
                let message = format!(
                    "`{text}` has one value per {}, and this has one per {}",
                    old.level.noun(),
                    new.level.noun()
                );
                return Err(expr.span.error(message, mismatch_hint(new.level)));
            }
            *new = Typed::new(new.id, old.level);
        }
        target.clone_from(&value);
        Ok(value)
    }

    fn run_value(&mut self, scope: &Scope, expr: &Expr, what: &str) -> Result<Id> {
        let value = scope.lower(&mut self.graph, expr)?;
        if let Some(finer) = value.iter().find(|typed| typed.level > Level::Run) {
            let message = format!("{what} has one value per run, and this has one per {}", finer.level.noun());
            return Err(expr.span.error(message, mismatch_hint(finer.level)));
        }
        shared(&value, &expr.span)
    }
}

/// The one node of a run-level value.
pub fn shared(value: &Value, span: &Span) -> Result<Id> {
    if value.iter().any(|typed| typed.id != value[0].id) {
        return Err(
            span.error("this run-level value differs between groups", "give them the same `const` hyperparameters")
        );
    }
    Ok(value[0].id)
}

fn mismatch_hint(found: Level) -> String {
    let groups =
        if found == Level::Tensor { "; an optimizer's hyperparameters are per tensor unless `const`" } else { "" };
    format!("reduce it first, with sum, mean, norm, rms or amax{groups}")
}

/// Refuses a start value that uses a name which only the rule's body has.
fn check_start(state: &State, body: &Scope, at_start: &Scope) -> Result<()> {
    let is_hidden = |name: &str| body.names.contains_key(name) && !at_start.names.contains_key(name);
    let Some(start) = &state.start else { return Ok(()) };
    // `pi` and `inf` are there for a start value even where the body has hidden them.
    let Some((name, span)) = start.names().into_iter().find(|(name, _)| is_hidden(name) && !is_constant(name)) else {
        return Ok(());
    };
    let (state, state_level, value) = (state.name.text(), state.level.as_ref(), start.span.text());
    let per = state_level.map(|level| format!(" per {}", level.text())).unwrap_or_default();
    let hint = format!("to set it in every step, write `state {state}{per}`, and on the next line `{state} = {value}`");
    Err(span.error(format!("a start value may use `param` and hyperparameters, but not `{name}`"), hint))
}

/// Refuses a loop that binds a name which the rule must assign.
fn check_loop(rule: &Rule, repeat: &Repeat, lowered: &Lowered) -> Result<()> {
    let check = |name: &Span| {
        let hint = "a loop assigns nothing: give the value a name of its own, and assign it after the loop";
        check_new(rule, name, lowered).map_err(|_| name.error(format!("`{}` already exists", name.text()), hint))
    };
    repeat.names.iter().try_for_each(check)?;
    repeat.body.iter().try_for_each(|statement| match statement {
        Statement::Let(name, _) => check(name),
        Statement::Repeat(inner) => check_loop(rule, inner, lowered),
        _ => Ok(()),
    })
}

/// Refuses a new name that would hide something that the rule must assign.
fn check_new(rule: &Rule, name: &Span, lowered: &Lowered) -> Result<()> {
    let text = name.text();
    if rule.word(text).is_some() {
        return Err(name.error(format!("`{text}` is a word of a hyperparameter"), "give one of the two another name"));
    }
    if text == rule.kind.result() || lowered.states.iter().any(|state| state.name.text() == text) {
        return Err(name.error(format!("`{text}` already exists"), format!("to change it, write `{text} = ..` alone")));
    }
    Ok(())
}
