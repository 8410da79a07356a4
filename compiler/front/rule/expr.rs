//! Checks expressions and turns them into nodes.
//!
//! A rule is lowered for all of its variants at once, because a reduction over `all` needs
//! every variant's operand.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use super::ast::{Expr, Form};
use super::inline::Visible;
use super::matrix::{self, MatrixType};
use super::reduce::{REDUCTIONS, SCOPES};
use crate::Result;
use crate::compiler::front::text::span::{Span, suggest};
use crate::compiler::front::text::{habits, limits};
use crate::compiler::ir::{Cover, Dim, Graph, Id, Level, Prim};

/// A node, and the level and the type that the rule's text gives it. Folding may have made the node coarser.
#[derive(Clone, Copy, Debug)]
pub struct Typed {
    pub id: Id,
    pub level: Level,
    pub matrix: MatrixType,
}

impl Typed {
    pub fn new(id: Id, level: Level) -> Self {
        Self { id, level, matrix: MatrixType::BLOCK }
    }
}

/// A value in each of a scope's variants.
pub type Value = Vec<Typed>;

/// One variant of a rule.
#[derive(Clone, Copy)]
pub struct RuleVariant {
    /// Its number in the program.
    pub index: usize,
    /// The levels that `block` and `row` mean here.
    pub block: Level,
    pub row: Level,
    pub is_matrix: bool,
}

impl RuleVariant {
    /// The level that a word means here. A block of one row has an element in each column.
    pub fn level(&self, word: &str) -> Option<Level> {
        match word {
            "row" => Some(self.row),
            "column" if self.is_matrix && self.block <= Level::Block => Some(Level::Column),
            "column" => Some(Level::Element),
            "block" => Some(self.block),
            "tensor" => Some(Level::Tensor),
            _ => None,
        }
    }

    /// The value of one of [`SHAPE`].
    fn shape(&self, graph: &mut Graph, name: &str) -> Typed {
        let id = match (name, self.block) {
            ("is_matrix", _) => return Typed::new(graph.number(self.is_matrix.into()), Level::Tensor),
            ("numel", _) => return Typed::new(graph.count(self.index, Level::Element, Level::Tensor), Level::Tensor),
            ("rows", Level::Row) | (_, Level::Element) => graph.number(1.0),
            _ => graph.size(self.index, if name == "rows" { Dim::Rows } else { Dim::Columns }),
        };
        Typed::new(id, if self.block == Level::Block { Level::Block } else { Level::Tensor })
    }
}

/// What an expression can see.
#[derive(Clone)]
pub struct Scope<'a> {
    pub variants: Vec<RuleVariant>,
    /// For each variant of the whole program, whether a tensor counts in a reduction over `all`.
    pub covered: Vec<Id>,
    pub names: HashMap<String, Value>,
    pub visible: Visible<'a>,
    /// The tensors that its reductions are needed for.
    pub cover: Cover,
    /// Whether it has the names of [`SHAPE`].
    pub sees_tensors: bool,
    /// Whether `bf16` and `fp16` round.
    pub casts: bool,
    /// What it is, if that can have no product.
    pub without_products: Option<&'static str>,
    pub spent: Rc<Spent>,
}

/// How much of a rule has been lowered. Calls and loops can make that far more than its text.
#[derive(Default)]
pub struct Spent {
    operations: Cell<usize>,
    pub(super) products: Cell<usize>,
}

/// The names that describe a block and its tensor.
const SHAPE: [&str; 4] = ["rows", "columns", "is_matrix", "numel"];
const CONSTANTS: [(&str, f64); 2] = [("pi", std::f64::consts::PI), ("inf", f64::INFINITY)];
const FUNCTIONS: [(&str, usize); 13] = [
    ("sqrt", 1),
    ("abs", 1),
    ("sign", 1),
    ("exp", 1),
    ("log", 1),
    ("cos", 1),
    ("tanh", 1),
    ("atan2", 2),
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

fn built_in() -> impl Iterator<Item = &'static str> {
    FUNCTIONS.iter().map(|function| function.0).chain(REDUCTIONS).chain(matrix::FUNCTIONS)
}

/// Whether the language has a function of this name.
pub fn is_built_in(name: &str) -> bool {
    built_in().any(|known| known == name)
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
    let names = names.iter().map(|&(name, id)| (name.to_owned(), vec![Typed::new(id, Level::Run)]));
    let variants = vec![RuleVariant { index: 0, block: Level::Tensor, row: Level::Row, is_matrix: true }];
    let scope = Scope { names: names.collect(), ..Scope::new(variants, vec![graph.number(1.0)]) };
    Ok(scope.lower(graph, expr)?[0].id)
}

impl Scope<'_> {
    /// One with no names, which sees no tensors.
    pub fn new(variants: Vec<RuleVariant>, covered: Vec<Id>) -> Self {
        let (names, visible, spent) = Default::default();
        Self {
            variants,
            covered,
            names,
            visible,
            cover: Cover::Active,
            sees_tensors: false,
            casts: true,
            without_products: None,
            spent,
        }
    }

    /// Gives a value a name.
    pub fn bind(&mut self, graph: &mut Graph, name: &Span, value: Value) {
        value.iter().for_each(|typed| _ = graph.name(typed.id, name.text()));
        self.names.insert(name.text().to_owned(), value);
    }

    pub(super) fn spend(&self, operations: usize, place: &Span) -> Result<()> {
        self.spent.operations.set(self.spent.operations.get() + operations);
        limits::INLINED.check(self.spent.operations.get(), place)
    }

    /// The same run-level node in every variant.
    pub fn broadcast(&self, id: Id) -> Value {
        vec![Typed::new(id, Level::Run); self.variants.len()]
    }

    /// Checks an expression and adds it to the graph.
    pub fn lower(&self, graph: &mut Graph, expr: &Expr) -> Result<Value> {
        limits::NODES.check(graph.ids().len(), &expr.span)?;
        self.spend(1, &expr.span)?;
        match &expr.form {
            Form::Number(value) => Ok(self.broadcast(graph.number(*value))),
            Form::Name(name) => self.look_up(graph, name, &expr.span),
            Form::Call(function, operands) if REDUCTIONS.contains(&function.text()) => {
                self.reduce(graph, function, operands)
            }
            Form::Call(function, operands) => {
                if let Some(callee) = self.visible.function(function.text()) {
                    return self.inline(graph, function, operands, callee);
                }
                self.check_call(function, operands)?;
                let values = operands.iter().map(|operand| self.lower(graph, operand)).collect::<Result<Vec<_>>>()?;
                self.apply(graph, function, operands, &values)
            }
        }
    }

    /// Lowers a checked call of a function or an operator of the language.
    fn apply(&self, graph: &mut Graph, function: &Span, operands: &[Expr], values: &[Value]) -> Result<Value> {
        let in_variant = |(n, variant)| {
            let values: Vec<Typed> = values.iter().map(|value| value[n]).collect();
            if matrix::is_call(function.text()) {
                return self.matrix_call(graph, variant, function, operands, &values);
            }
            let ids: Vec<Id> = values.iter().map(|value| value.id).collect();
            let level = values.iter().map(|value| value.level).fold(Level::Run, Level::join);
            let matrix = MatrixType::common(operands, &values, function)?;
            Ok(Typed { id: call(graph, function.text(), &ids), level, matrix })
        };
        self.variants.iter().enumerate().map(in_variant).collect()
    }

    fn look_up(&self, graph: &mut Graph, name: &str, span: &Span) -> Result<Value> {
        if let Some(value) = self.names.get(name) {
            return Ok(value.clone());
        }
        if let Some(&(_, value)) = CONSTANTS.iter().find(|(known, _)| *known == name) {
            return Ok(self.broadcast(graph.number(value)));
        }
        let shape = SHAPE.into_iter().filter(|_| self.sees_tensors);
        if shape.clone().any(|known| known == name) {
            return Ok(self.variants.iter().map(|variant| variant.shape(graph, name)).collect());
        }
        if self.visible.table(name).is_some() {
            return Err(span.error(
                format!("`{name}` is a table, not a value"),
                format!("loop over it with `repeat a, b in {name} {{ .. }}`"),
            ));
        }
        let mut known: Vec<&str> =
            self.names.keys().map(String::as_str).chain(CONSTANTS.map(|c| c.0)).chain(shape).collect();
        known.sort_unstable();
        let habit = habits::in_name(name, &known);
        Err(span.error(format!("unknown name `{name}`"), habit.unwrap_or_else(|| suggest(name, &known))))
    }

    fn check_call(&self, function: &Span, operands: &[Expr]) -> Result<()> {
        let (name, given) = (function.text(), operands.len());
        let is_operator = ["if", "and", "or", "not"].contains(&name)
            || name.starts_with(['+', '-', '*', '/', '%', '^', '<', '>', '=', '!', '@', '\'']);
        let texts: Vec<&str> = operands.iter().map(|operand| operand.span.text()).collect();
        let scope = texts.get(1).copied().filter(|word| SCOPES.contains(word) && !self.names.contains_key(*word));
        match FUNCTIONS.into_iter().chain(matrix::FUNCTIONS.map(|name| (name, 1))).find(|(known, _)| *known == name) {
            Some(_) if matches!(name, "min" | "max") && (given == 1 || scope.is_some()) => {
                let hint = habits::in_extreme(name, texts[0], scope.unwrap_or("tensor"));
                Err(function.error(format!("`{name}` compares two values, and is no reduction"), hint))
            }
            Some((_, wanted)) if wanted != given => {
                let hint = format!("write `{name}({})`", ["a", "b", "c"][..wanted].join(", "));
                Err(function.error(format!("`{name}` is given {given} values, and takes {wanted}"), hint))
            }
            None if !is_operator => {
                let known: Vec<&str> =
                    built_in().map(|name| name as &str).chain(self.visible.function_names()).collect();
                let hint = habits::in_call(name, &texts).unwrap_or_else(|| suggest(name, &known));
                Err(function.error(format!("unknown function `{name}`"), hint))
            }
            _ => Ok(()),
        }
    }
}

/// A condition that chooses among these values. Elements would round a coarser one, and a tiny one to 0.
fn as_condition<const N: usize>(graph: &mut Graph, condition: Id, values: [Id; N]) -> Id {
    let own = graph[condition].level;
    if own < Level::Element && own.join(graph.level_of(&values)) == Level::Element {
        graph.truth(condition)
    } else {
        condition
    }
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
        ("%", &[a, b]) => {
            // A true division, since a product with the reciprocal could miss a whole multiple.
            let quotient = graph.apply(Prim::Div, &[a, b]);
            let whole = graph.apply(Prim::Floor, &[quotient]);
            let multiple = graph.mul(whole, b);
            graph.sub(a, multiple)
        }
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
        ("tanh", _) => graph.apply(Prim::Tanh, operands),
        ("atan2", _) => graph.apply(Prim::Atan2, operands),
        ("floor", _) => graph.apply(Prim::Floor, operands),
        ("min", _) => graph.apply(Prim::Min, operands),
        ("max", _) => graph.apply(Prim::Max, operands),
        _ => unreachable!("`{name}` passed `check_call`"),
    }
}
