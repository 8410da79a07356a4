//! Checks expressions and turns them into nodes.
//!
//! A rule is lowered for all of its variants at once, because a reduction over `all` needs
//! every variant's operand.

use std::collections::HashMap;

use super::ast::{Expr, Form};
use crate::Result;
use crate::compiler::front::text::span::{Span, suggest};
use crate::compiler::front::text::{habits, limits};
use crate::compiler::ir::{Cover, Graph, Id, Level, Op, Prim, Reduction};

/// A node, and the level that the rule's text gives it. Folding may have made the node coarser.
#[derive(Clone, Copy, Debug)]
pub struct Typed {
    pub id: Id,
    pub level: Level,
}

/// A value in each of a scope's variants.
pub type Value = Vec<Typed>;

/// One variant of a rule.
#[derive(Clone, Copy)]
pub struct RuleVariant {
    /// Its number in the program.
    pub index: usize,
    /// The level that `block` means here.
    pub block: Level,
}

/// What an expression can see.
#[derive(Clone)]
pub struct Scope {
    pub variants: Vec<RuleVariant>,
    /// For each variant of the whole program, whether a tensor counts in a reduction over `all`.
    pub covered: Vec<Id>,
    pub names: HashMap<String, Value>,
    /// The tensors that its reductions are needed for.
    pub cover: Cover,
}

/// How many reductions of elements may wait for one another. Each can cost a pass over memory.
const MAX_CHAIN: usize = 6;

const REDUCTIONS: [&str; 5] = ["sum", "mean", "norm", "rms", "amax"];
const SCOPES: [&str; 4] = ["row", "block", "tensor", "all"];
const CONSTANTS: [(&str, f64); 2] = [("pi", std::f64::consts::PI), ("inf", f64::INFINITY)];
const FUNCTIONS: [(&str, usize); 11] = [
    ("sqrt", 1),
    ("abs", 1),
    ("sign", 1),
    ("exp", 1),
    ("log", 1),
    ("cos", 1),
    ("floor", 1),
    ("min", 2),
    ("max", 2),
    ("clamp", 3),
    ("lerp", 3),
];

/// Whether a name has a value where no rule has given it one.
pub fn is_constant(name: &str) -> bool {
    CONSTANTS.iter().any(|constant| constant.0 == name)
}

/// Evaluates an expression of numbers and the given names.
pub fn evaluate(expr: &Expr, names: &[(&str, f64)]) -> Result<f64> {
    let mut graph = Graph::default();
    let names: Vec<_> = names.iter().map(|&(name, value)| (name, graph.number(value))).collect();
    let id = scalar(&mut graph, expr, &names)?;
    Ok(graph.constant(id).expect("constants fold"))
}

/// Lowers an expression of numbers and the given run-level names.
pub fn scalar(graph: &mut Graph, expr: &Expr, names: &[(&str, Id)]) -> Result<Id> {
    let names = names.iter().map(|&(name, id)| (name.to_owned(), vec![Typed { id, level: Level::Run }]));
    let variants = vec![RuleVariant { index: 0, block: Level::Tensor }];
    let scope = Scope { variants, covered: vec![graph.number(1.0)], names: names.collect(), cover: Cover::Active };
    Ok(scope.lower(graph, expr)?[0].id)
}

impl Scope {
    /// The same run-level node in every variant.
    pub fn broadcast(&self, id: Id) -> Value {
        vec![Typed { id, level: Level::Run }; self.variants.len()]
    }

    /// Checks an expression and adds it to the graph.
    pub fn lower(&self, graph: &mut Graph, expr: &Expr) -> Result<Value> {
        limits::NODES.check(graph.ids().len(), &expr.span)?;
        match &expr.form {
            Form::Number(value) => Ok(self.broadcast(graph.number(*value))),
            Form::Name(name) => self.look_up(graph, name, &expr.span),
            Form::Call(function, operands) if REDUCTIONS.contains(&function.text()) => {
                self.reduce(graph, function, operands)
            }
            Form::Call(function, operands) => {
                self.check_call(function, operands)?;
                let values = operands.iter().map(|operand| self.lower(graph, operand)).collect::<Result<Vec<_>>>()?;
                let in_variant = |n: usize| {
                    let ids: Vec<Id> = values.iter().map(|value| value[n].id).collect();
                    let level = values.iter().map(|value| value[n].level).max().unwrap_or(Level::Run);
                    Typed { id: call(graph, function.text(), &ids), level }
                };
                Ok((0..self.variants.len()).map(in_variant).collect())
            }
        }
    }

    fn look_up(&self, graph: &mut Graph, name: &str, span: &Span) -> Result<Value> {
        if let Some(value) = self.names.get(name) {
            return Ok(value.clone());
        }
        if let Some(&(_, value)) = CONSTANTS.iter().find(|(known, _)| *known == name) {
            return Ok(self.broadcast(graph.number(value)));
        }
        let mut known: Vec<&str> = self.names.keys().map(String::as_str).chain(CONSTANTS.map(|c| c.0)).collect();
        known.sort_unstable();
        let habit = habits::in_name(name, &known);
        Err(span.error(format!("unknown name `{name}`"), habit.unwrap_or_else(|| suggest(name, &known))))
    }

    fn check_call(&self, function: &Span, operands: &[Expr]) -> Result<()> {
        let (name, given) = (function.text(), operands.len());
        let is_operator = ["if", "and", "or", "not"].contains(&name)
            || name.starts_with(['+', '-', '*', '/', '^', '<', '>', '=', '!']);
        let texts: Vec<&str> = operands.iter().map(|operand| operand.span.text()).collect();
        let scope = texts.get(1).copied().filter(|word| SCOPES.contains(word) && !self.names.contains_key(*word));
        match FUNCTIONS.iter().find(|(known, _)| *known == name) {
            Some(_) if matches!(name, "min" | "max") && (given == 1 || scope.is_some()) => {
                let hint = habits::in_extreme(name, texts[0], scope.unwrap_or("tensor"));
                Err(function.error(format!("`{name}` compares two values, and is no reduction"), hint))
            }
            Some(&(_, wanted)) if wanted != given => {
                let hint = format!("write `{name}({})`", ["a", "b", "c"][..wanted].join(", "));
                Err(function.error(format!("`{name}` is given {given} values, and takes {wanted}"), hint))
            }
            None if !is_operator => {
                let known: Vec<&str> = FUNCTIONS.iter().map(|f| f.0).chain(REDUCTIONS).collect();
                let hint = habits::in_call(name, &texts).unwrap_or_else(|| suggest(name, &known));
                Err(function.error(format!("unknown function `{name}`"), hint))
            }
            _ => Ok(()),
        }
    }

    fn reduce(&self, graph: &mut Graph, function: &Span, operands: &[Expr]) -> Result<Value> {
        let name = function.text();
        let [operand, scope] = operands else {
            let hint = format!("write `{name}(value, scope)`, where the scope is row, block, tensor or all");
            return Err(function.error(format!("`{name}` takes a value and a scope"), hint));
        };
        let kind = match name {
            "sum" | "mean" => Reduction::Sum,
            "norm" | "rms" => Reduction::SumSquares,
            _ => Reduction::AbsMax,
        };
        let (mut reduced, mut counts, mut levels) = (vec![], vec![], vec![]);
        for (variant, value) in self.variants.iter().zip(self.lower(graph, operand)?) {
            let to = match scope.span.text() {
                "row" => Level::Row,
                "block" => variant.block,
                "tensor" => Level::Tensor,
                "all" => Level::Run,
                other => return Err(scope.span.unknown("scope", other, &SCOPES)),
            };
            if value.level < to.max(Level::Tensor) {
                let message = format!("there is nothing to reduce: this has one value per {}", value.level.noun());
                let hint = format!("`{name}` needs a value that varies within its scope, `{}`", scope.span.text());
                return Err(operand.span.error(message, hint));
            }
            // The square of a single element could leave f32.
            let kind = if to == Level::Element && kind == Reduction::SumSquares { Reduction::AbsMax } else { kind };
            reduced.push(graph.reduce(variant.index, kind, value.id, [value.level, to.max(Level::Tensor)], self.cover));
            if chain(graph, reduced[reduced.len() - 1]) > MAX_CHAIN {
                let message = format!("too many passes: this reduction waits for a chain of {MAX_CHAIN} others");
                let hint = "each reads every element again; use a value that the last step left in state instead";
                return Err(function.error(message, hint));
            }
            counts.push(graph.count(variant.index, value.level, to.max(Level::Tensor)));
            levels.push(to);
        }
        if levels[0] == Level::Run {
            reduced = vec![self.total(graph, kind.merge(), &reduced); self.variants.len()];
            counts = vec![self.total(graph, Reduction::Sum, &counts); self.variants.len()];
        }
        let finish = |((mut id, count), level)| {
            if matches!(name, "mean" | "rms") {
                id = graph.div(id, count);
            }
            if kind == Reduction::SumSquares && level < Level::Element {
                id = graph.apply(Prim::Sqrt, &[id]);
            }
            Typed { id, level }
        };
        Ok(reduced.into_iter().zip(counts).zip(levels).map(finish).collect())
    }

    /// Reduces over this rule's tensors. Other rules' tensors count as 0.
    fn total(&self, graph: &mut Graph, kind: Reduction, values: &[Id]) -> Id {
        let mut operands = vec![graph.number(0.0); self.covered.len()];
        self.variants.iter().zip(values).for_each(|(variant, &value)| operands[variant.index] = value);
        graph.total(kind, &operands, &self.covered)
    }
}

/// The longest chain of reductions of elements that leads to a node.
fn chain(graph: &Graph, end: Id) -> usize {
    let mut lengths = vec![0; end.index() + 1];
    for id in graph.ancestors([end], |_| true) {
        let op = &graph[id].op;
        let reads_elements = matches!(op, Op::Reduce(_, operand, _) if graph[*operand].level == Level::Element);
        let longest = op.operands().iter().map(|operand| lengths[operand.index()]).max();
        lengths[id.index()] = longest.unwrap_or(0) + usize::from(reads_elements);
    }
    lengths[end.index()]
}

/// A condition that chooses among these values. Elements would round a coarser one, and a tiny one to 0.
fn as_condition<const N: usize>(graph: &mut Graph, condition: Id, values: [Id; N]) -> Id {
    let is_element = |id: Id| graph[id].level == Level::Element;
    if !is_element(condition) && values.into_iter().any(is_element) { graph.truth(condition) } else { condition }
}

/// Spells a checked call in the IR's primitives.
fn call(graph: &mut Graph, name: &str, operands: &[Id]) -> Id {
    match (name, operands) {
        ("if", &[condition, a, b]) => {
            let condition = as_condition(graph, condition, [a, b]);
            graph.select(condition, a, b)
        }
        ("+", &[a, b]) => graph.add(a, b),
        ("-", &[a, b]) => graph.sub(a, b),
        ("-", &[a]) => graph.neg(a),
        ("*", &[a, b]) => graph.mul(a, b),
        ("/", &[a, b]) => graph.div(a, b),
        ("^" | "**", &[a, b]) => graph.pow(a, b),
        ("<", &[a, b]) | (">", &[b, a]) => graph.apply(Prim::Less, &[a, b]),
        ("<=", &[a, b]) | (">=", &[b, a]) => graph.apply(Prim::AtMost, &[a, b]),
        ("==", _) => graph.apply(Prim::Equal, operands),
        ("!=", _) => {
            let equal = graph.apply(Prim::Equal, operands);
            graph.not(equal)
        }
        ("not", &[a]) => graph.not(a),
        ("and" | "or", &[a, b]) => {
            let one = graph.number(1.0);
            let (a, b) = (as_condition(graph, a, [b]), graph.only(b, one));
            if name == "and" { graph.only(a, b) } else { graph.or(a, b) }
        }
        ("sign", &[a]) => {
            let zero = graph.number(0.0);
            let [above, below] = [[zero, a], [a, zero]].map(|pair| graph.apply(Prim::Less, &pair));
            graph.sub(above, below)
        }
        ("clamp", &[a, low, high]) => graph.clamp(a, low, high),
        ("lerp", &[a, b, weight]) => {
            let distance = graph.sub(b, a);
            let moved = graph.mul(distance, weight);
            graph.add(moved, a)
        }
        ("sqrt", _) => graph.apply(Prim::Sqrt, operands),
        ("abs", _) => graph.apply(Prim::Abs, operands),
        ("exp", _) => graph.apply(Prim::Exp, operands),
        ("log", _) => graph.apply(Prim::Log, operands),
        ("cos", _) => graph.apply(Prim::Cos, operands),
        ("floor", _) => graph.apply(Prim::Floor, operands),
        ("min", _) => graph.apply(Prim::Min, operands),
        ("max", _) => graph.apply(Prim::Max, operands),
        _ => unreachable!("`{name}` passed `check_call`"),
    }
}
