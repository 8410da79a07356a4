//! Runs the statements of one rule over its tensors.

use std::collections::{BTreeMap, HashMap};

use recipe::internal::front::ast::{Expr, Form, Rule, State, Statement};

use super::arithmetic::{Number, Operand, Precision, reduce};

/// How many values of something there are, from the fewest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Run,
    Tensor,
    /// Two rows.
    Block,
    Row,
    Element,
}

/// A value in one tensor. A run-level one is repeated in each.
#[derive(Clone)]
pub struct Value {
    pub level: Level,
    pub items: Vec<Number>,
}

impl Value {
    pub fn one(level: Level, item: Number) -> Self {
        Self { level, items: vec![item] }
    }

    pub fn of(level: Level, values: &[f32]) -> Self {
        Self { level, items: values.iter().map(|&value| f64::from(value).into()).collect() }
    }
}

/// A tensor, as a rule sees it.
#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub block: Level,
    pub has_gradient: bool,
    pub names: HashMap<String, Value>,
    /// What the last step left of the state. State that is not here takes its start value.
    pub state: HashMap<String, Value>,
}

impl Tensor {
    pub fn new(shape: &[usize], block: Level) -> Self {
        Self { shape: shape.to_vec(), block, has_gradient: true, names: HashMap::new(), state: HashMap::new() }
    }

    fn items(&self, level: Level) -> usize {
        match (level, &self.shape[..]) {
            (Level::Element, shape) => shape.iter().product(),
            (Level::Row, [rows, _, ..]) => *rows,
            (Level::Block, [rows, _, ..]) => rows / 2,
            _ => 1,
        }
    }

    pub fn level(&self, word: Option<&str>) -> Level {
        match word {
            Some("run" | "all") => Level::Run,
            Some("tensor") => Level::Tensor,
            Some("block") => self.block,
            Some("row") => Level::Row,
            _ => Level::Element,
        }
    }

    /// Applies a function item by item, at the finest level of its operands.
    pub fn call(&self, name: &str, operands: &[&Value]) -> Value {
        let level = operands.iter().map(|operand| operand.level).max().unwrap();
        let (count, precision) = (self.items(level), Precision { is_f32: level == Level::Element });
        let item = |n: usize| {
            let at = |value: &&Value| Operand(value.items[n * value.items.len() / count], value.level < level);
            precision.call(name, &operands.iter().map(at).collect::<Vec<_>>())
        };
        Value { level, items: (0..count).map(item).collect() }
    }

    fn repeated(&self, value: &Value, level: Level) -> Value {
        let count = self.items(level);
        let item = |n: usize| {
            let item = value.items[n * value.items.len() / count];
            if level == Level::Element { item.with(item.range.rounded()) } else { item }
        };
        Value { level, items: (0..count).map(item).collect() }
    }
}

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
                (None, _) => panic!("the interpreter has no `{name}`"),
            };
            tensors.iter().map(named).collect()
        }
        Form::Call(name, operands) if ["sum", "mean", "norm", "rms", "amax"].contains(&name.text()) => {
            reduction(name.text(), &evaluate(&operands[0], tensors), operands[1].span.text(), tensors)
        }
        Form::Call(name, operands) => {
            let values: Vec<_> = operands.iter().map(|operand| evaluate(operand, tensors)).collect();
            let within = |n: usize| values.iter().map(|value| &value[n]).collect::<Vec<_>>();
            tensors.iter().enumerate().map(|(n, tensor)| tensor.call(name.text(), &within(n))).collect()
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
        let length = value.items.len().checked_div(tensor.items(level)).unwrap_or(0);
        let items = (0..tensor.items(level)).map(|n| reduce(name, &value.items[n * length..][..length])).collect();
        tensor.repeated(&Value { level, items }, level)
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
pub fn run(rule: &Rule, tensors: &mut [Tensor]) -> Outcome {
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
            Statement::Let(name, value) => (name, evaluate(value, tensors)),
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
        tensors.iter_mut().zip(values).for_each(|(tensor, value)| _ = tensor.names.insert(name.text().into(), value));
    }
    outcome
}
