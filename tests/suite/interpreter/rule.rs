//! Runs the statements of one rule over its tensors.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;

use recipe::internal::front::ast::{Expr, Form, Function, Repeat, Rule, State, Statement};
use recipe::internal::front::parse::LIBRARY;

use super::arithmetic::{Number, reduce};
use super::matrices;
use super::tensor::{Level, Tensor, Value};

/// An expression's value in each tensor.
pub fn evaluate(expr: &Expr, tensors: &[Tensor]) -> Vec<Value> {
    let constant = |value| Value::one(Level::Run, Number::constant(value));
    match &expr.form {
        Form::Number(value) => vec![constant(*value); tensors.len()],
        Form::Name(name) => {
            let named = |tensor: &Tensor| match (tensor.names.get(name), name.as_str()) {
                (Some(value), _) => value.clone(),
                (None, "pi") => constant(std::f64::consts::PI),
                (None, "inf") => constant(f64::INFINITY),
                (None, name) => tensor.size(name),
            };
            tensors.iter().map(named).collect()
        }
        Form::Call(name, operands) if ["sum", "mean", "norm", "rms", "amax"].contains(&name.text()) => {
            reduction(name.text(), &evaluate(&operands[0], tensors), operands[1].span.text(), tensors)
        }
        Form::Call(name, operands) => {
            let rule = tensors.first().and_then(|tensor| tensor.rule.clone());
            let mut functions = rule.iter().flat_map(|rule| &rule.definitions.functions).chain(&LIBRARY.functions);
            if let Some(function) = functions.find(|function| function.name.text() == name.text()) {
                return call(function, operands, tensors);
            }
            let values: Vec<_> = operands.iter().map(|operand| evaluate(operand, tensors)).collect();
            let each = |(n, tensor): (usize, &Tensor)| {
                let own: Vec<_> = values.iter().map(|value| &value[n]).collect();
                matrices::call(name.text(), &own, tensor).unwrap_or_else(|| tensor.call(name.text(), &own))
            };
            tensors.iter().enumerate().map(each).collect()
        }
    }
}

/// The rows of the table that a name stands for.
fn table(name: &str, tensor: &Tensor) -> Option<Rc<Vec<Vec<Expr>>>> {
    let mut tables = tensor.rule.iter().flat_map(|rule| &rule.definitions.tables).chain(&LIBRARY.tables);
    let defined = || tables.find(|table| table.name.text() == name).map(|table| Rc::new(table.rows.clone()));
    tensor.tables.get(name).cloned().or_else(defined).filter(|_| !tensor.names.contains_key(name))
}

fn call(function: &Function, operands: &[Expr], tensors: &[Tensor]) -> Vec<Value> {
    let bare = |tensor: &Tensor| Tensor { names: HashMap::new(), tables: HashMap::new(), ..tensor.clone() };
    let mut inside: Vec<Tensor> = tensors.iter().map(bare).collect();
    for (parameter, operand) in function.parameters.iter().map(|name| name.text()).zip(operands) {
        match table(operand.span.text(), &tensors[0]) {
            Some(rows) => inside.iter_mut().for_each(|tensor| _ = tensor.tables.insert(parameter.into(), rows.clone())),
            None => bind(&mut inside, parameter, evaluate(operand, tensors)),
        }
    }
    locals(&function.body, &mut inside);
    evaluate(&function.result, &inside)
}

fn bind(tensors: &mut [Tensor], name: &str, values: Vec<Value>) {
    tensors.iter_mut().zip(values).for_each(|(tensor, value)| _ = tensor.names.insert(name.into(), value));
}

fn locals(body: &[Statement], tensors: &mut [Tensor]) {
    for statement in body {
        match statement {
            Statement::Let(name, value) => bind(tensors, name.text(), evaluate(value, tensors)),
            Statement::Repeat(own) => repeat(own, tensors),
            _ => panic!("the grammar allows no other statement here"),
        }
    }
}

fn repeat(Repeat { names, over, body }: &Repeat, tensors: &mut [Tensor]) {
    let rows = tensors.first().and_then(|tensor| table(over.span.text(), tensor)).filter(|_| !names.is_empty());
    let counts: Vec<usize> = match &rows {
        Some(rows) => vec![rows.len(); tensors.len()],
        None => evaluate(over, tensors).iter().map(|count| count.items[0].range.point().unwrap() as usize).collect(),
    };
    for round in 0..counts.iter().copied().max().unwrap_or(0) {
        let mut inside = tensors.to_vec();
        for (name, entry) in names.iter().zip(rows.iter().flat_map(|rows| &rows[round])) {
            bind(&mut inside, name.text(), evaluate(entry, tensors));
        }
        locals(body, &mut inside);
        for ((tensor, inside), _) in tensors.iter_mut().zip(inside).zip(&counts).filter(|(_, count)| round < **count) {
            let carried = tensor.names.iter_mut().filter(|(name, _)| names.iter().all(|own| own.text() != *name));
            carried.for_each(|(name, value)| value.clone_from(&inside.names[name]));
        }
    }
}

fn reduction(name: &str, values: &[Value], scope: &str, tensors: &[Tensor]) -> Vec<Value> {
    let pairs = values.iter().zip(tensors);
    if scope == "all" {
        let items: Vec<_> = pairs.filter(|pair| pair.1.has_gradient).flat_map(|pair| pair.0.items.clone()).collect();
        return vec![Value::one(Level::Run, reduce(name, &items)); tensors.len()];
    }
    let within = |(value, tensor): (&Value, &Tensor)| {
        let level = tensor.level(Some(scope));
        let mut members = vec![vec![]; tensor.places(level, Value::OWN).len()];
        for (place, &item) in tensor.places(value.level, value.sides).into_iter().zip(&value.items) {
            members[tensor.index(level, place)].push(item);
        }
        tensor.repeated(
            &Value { level, items: members.iter().map(|own| reduce(name, own)).collect(), sides: Value::OWN },
            level,
        )
    };
    pairs.map(within).collect()
}

/// What a rule gives besides its tensors' names and state.
#[derive(Default)]
pub struct Outcome {
    pub reports: BTreeMap<String, Number>,
    pub skips: Vec<Number>,
}

/// Runs a rule. Each tensor is left with the last value of every name, and with the state that it started from.
pub fn run(rule: &Rc<Rule>, tensors: &mut [Tensor]) -> Outcome {
    tensors.iter_mut().for_each(|tensor| tensor.rule = Some(rule.clone()));
    for state in rule.states() {
        let zeros = || vec![Value::one(Level::Run, Number::constant(0.0)); tensors.len()];
        // In a start value, `all` covers the tensors without a gradient too.
        let every: Vec<_> = tensors.iter().map(|tensor| Tensor { has_gradient: true, ..tensor.clone() }).collect();
        let starts = state.start.as_ref().map_or_else(zeros, |start| evaluate(start, &every));
        for (tensor, start) in tensors.iter_mut().zip(starts) {
            let start = tensor.repeated(&start, tensor.level(state.level.as_ref().map(|level| level.text())));
            let held = tensor.state.entry(state.name.text().to_owned()).or_insert(start.clone());
            // State that never leaves 0 is compiled as that constant.
            for (item, start) in held.items.iter_mut().zip(start.items) {
                if item.range.point() == Some(0.0) && start.range.point() == Some(0.0) {
                    *item = start.with(item.range);
                }
            }
        }
    }
    let mut outcome = Outcome::default();
    for statement in &rule.body {
        let (name, values) = match statement {
            Statement::State(State { name, .. }) => {
                (name, tensors.iter().map(|tensor| tensor.state[name.text()].clone()).collect())
            }
            Statement::Let(..) | Statement::Repeat(_) => {
                locals(std::slice::from_ref(statement), tensors);
                continue;
            }
            Statement::Assign(name, value) => {
                let level = |tensor: &Tensor| tensor.names.get(name.text()).map_or(Level::Run, |old| old.level);
                let values = evaluate(value, tensors).into_iter().zip(&*tensors);
                (name, values.map(|(value, tensor)| tensor.repeated(&value, level(tensor))).collect())
            }
            Statement::Report(name, value) => {
                outcome.reports.insert(name.text().to_owned(), evaluate(value, tensors)[0].items[0]);
                continue;
            }
            Statement::Skip(condition) => {
                outcome.skips.push(evaluate(condition, tensors)[0].items[0]);
                continue;
            }
        };
        bind(tensors, name.text(), values);
    }
    outcome
}
