//! Checks and lowers reductions.

use super::ast::Expr;
use super::expr::{RuleVariant, Scope, Typed, Value};
use super::matrix;
use crate::Result;
use crate::compiler::front::text::span::Span;
use crate::compiler::ir::{Cover, Domain, Graph, Id, Level, Op, Prim, Reduction};

pub const REDUCTIONS: [&str; 5] = ["sum", "mean", "norm", "rms", "amax"];
pub const SCOPES: [&str; 5] = ["row", "column", "block", "tensor", "all"];

/// How many reductions of a tensor's elements may wait for one another. Each can cost a pass over memory.
const MAX_CHAIN: usize = 6;

impl Scope<'_> {
    pub(super) fn reduce(&self, graph: &mut Graph, function: &Span, operands: &[Expr]) -> Result<Value> {
        let name = function.text();
        let [operand, scope] = operands else {
            let hint = format!("write `{name}(value, scope)`, where the scope is row, column, block, tensor or all");
            return Err(function.error(format!("`{name}` takes a value and a scope"), hint));
        };
        let kind = match name {
            "sum" | "mean" => Reduction::Sum,
            "norm" | "rms" => Reduction::SumSquares,
            _ => Reduction::AbsMax,
        };
        let (mut reduced, mut counts, mut levels) = (vec![], vec![], vec![]);
        for (variant, value) in self.variants.iter().zip(self.lower(graph, operand)?) {
            let to = checked_scope(graph, variant, value, name, [&operand.span, &scope.span])?;
            let within = [value.level, to.join(Level::Tensor)];
            // The square of a single element could leave f32.
            let kind = if to == Level::Element && kind == Reduction::SumSquares { Reduction::AbsMax } else { kind };
            let domain = Domain::of(value.matrix.dims);
            let id = if domain == Domain::Block { value.id } else { matrix::elements(graph, variant, value) };
            reduced.push(graph.reduce(variant.index, kind, id, within, self.cover));
            if chain(graph, reduced[reduced.len() - 1]) > MAX_CHAIN {
                let message = format!("too many passes: this reduction waits for a chain of {MAX_CHAIN} others");
                let hint = "each reads every element again; use a value that the last step left in state instead";
                return Err(function.error(message, hint));
            }
            counts.push(count(graph, variant, domain, within));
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
            Typed::new(id, level)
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

/// The level of a scope, if the value can be reduced over it.
fn checked_scope(
    graph: &Graph,
    variant: &RuleVariant,
    value: Typed,
    name: &str,
    [operand, scope]: [&Span; 2],
) -> Result<Level> {
    let (word, per) = (scope.text(), value.level.noun());
    let Some(to) = variant.level(word).or((word == "all").then_some(Level::Run)) else {
        return Err(scope.unknown("scope", word, &SCOPES));
    };
    if value.level < to.join(Level::Tensor) {
        let hint = format!("`{name}` needs a value that varies within its scope, `{word}`");
        Err(operand.error(format!("there is nothing to reduce: this has one value per {per}"), hint))
    } else if value.level.crosses(to) {
        let message = format!("this has one value per {per}, so every {word} of a block would get the same");
        Err(operand.error(message, "reduce it over `block`"))
    } else if to > Level::Block && !value.matrix.is_block() {
        Err(operand
            .error(format!("this is {}, and so has none of the block's {word}s", value.matrix), value.matrix.hint()))
    } else if to == Level::Run && (graph.follows_matrix(value.id) || Domain::of(value.matrix.dims) != Domain::Block) {
        let hint = "tensors are multiplied a few at a time, after all totals are known: reduce it over `tensor`";
        Err(operand.error("a matrix product cannot feed a reduction over `all`", hint))
    } else {
        Ok(to)
    }
}

/// How many values a reduction takes.
fn count(graph: &mut Graph, variant: &RuleVariant, domain: Domain, [over, to]: [Level; 2]) -> Id {
    let Domain::Square(side) = domain else { return graph.count(variant.index, over, to) };
    let side = graph.size(variant.index, side);
    graph.reduce(variant.index, Reduction::SumSquares, side, [variant.block, to], Cover::Active)
}

/// The longest chain of reductions of a tensor's elements that leads to a node. Beside a product, a pass is cheap.
fn chain(graph: &Graph, end: Id) -> usize {
    let mut lengths = vec![0; end.index() + 1];
    for id in graph.ancestors([end], |_| true) {
        let op = &graph[id].op;
        let reads_elements = matches!(op, Op::Reduce(_, operand, _) if graph[*operand].level == Level::Element);
        let longest = op.operands().iter().map(|operand| lengths[operand.index()]).max();
        let is_product = matches!(op, Op::Matrix(..));
        lengths[id.index()] = if is_product { 0 } else { longest.unwrap_or(0) + usize::from(reads_elements) };
    }
    lengths[end.index()]
}
