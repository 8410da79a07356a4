//! Gradient release: which rules can update a tensor before the other gradients exist, and the two halves of their step.
//!
//! The lowered step gives each tensor a verdict of its own, and is a whole step like any other. The halves are made
//! from it by putting in what each knows: a tensor that is being updated is in an applied call, and afterwards only
//! the others are left to reset.

use super::Lowering;
use super::rule::Lowered;
use crate::Result;
use crate::compiler::front::rule::ast::{Kind, Rule};
use crate::compiler::ir::{
    Cover, Graph, Id, Level, Op, Place, Prim, Program, Reduction, TensorField, Turn, Update, Variant,
};

/// For each node, whether it is or depends on a total, and so cannot be known before the last gradient.
fn needs_total(graph: &Graph) -> Vec<bool> {
    let mut needs: Vec<bool> = Vec::new();
    for op in graph.ids().map(|id| &graph[id].op) {
        needs.push(matches!(op, Op::Total(..)) || op.operands().iter().any(|operand| needs[operand.index()]));
    }
    needs
}

impl Lowering<'_> {
    /// Keeps the tensors whose gradient is not finite out of the clip rule's totals.
    pub(super) fn leave_out_non_finite(&mut self, grads: &[Id]) {
        let g = &mut self.graph;
        for (variant, (active, &grad)) in self.active.iter_mut().zip(grads).enumerate() {
            let peak = g.reduce(variant, Reduction::Bound, grad, [Level::Element, Level::Tensor], Cover::Active);
            let is_finite = g.with(Prim::AtMost, peak, f32::MAX.into());
            *active = g.only(*active, is_finite);
        }
    }

    /// Refuses a rule that needs every gradient at once.
    pub(super) fn check_releasable(&self, rule: &Rule, lowered: &Lowered) -> Result<()> {
        let (graph, needs) = (&self.graph, needs_total(&self.graph));
        let states = || lowered.states.iter().flat_map(|state| &state.value);
        let mut of_tensors = lowered.result.iter().chain(states()).filter(|value| value.level > Level::Run);
        let of_run = states().map(|value| value.id).chain(lowered.reports.iter().map(|report| report.1));
        let is_nested = |id: Id| match &graph[id].op {
            Op::Total(_, operands) => operands.iter().any(|operand| needs[operand.index()]),
            _ => false,
        };
        let cause = if of_tensors.any(|value| needs[value.id.index()]) || lowered.starts().any(|id| needs[id.index()]) {
            "needs a reduction over `all` tensors before it can update one"
        } else if !lowered.skips.is_empty() {
            "has a `skip if`, which decides for all tensors at once"
        } else if graph.ancestors(of_run, |_| true).into_iter().any(is_nested) {
            "has one reduction over `all` inside another"
        } else {
            return Ok(());
        };
        let others = match rule.kind {
            Kind::Clip => "clip each tensor by itself with `tensor_norm` or `agc`, or use `stable_adamw` with no clip",
            _ => "reduce over `tensor`, or use a value that the last step left in run-level state",
        };
        let (kind, name) = (rule.kind, rule.name.text());
        Err(self.recipe.header("step").error(
            format!("`step.release` updates each tensor during the backward pass, and the {kind} `{name}` {cause}"),
            format!("add `step.offload`, with which every rule works; or {others}"),
        ))
    }
}

/// A program's nodes in a new graph, with some replaced.
struct Rewritten<'a> {
    old: &'a Program,
    graph: Graph,
    moved: Vec<Id>,
}

impl<'a> Rewritten<'a> {
    /// The writes are left for the caller to add.
    fn new(old: &'a Program, mut replace: impl FnMut(&mut Graph, Id) -> Option<Id>) -> Self {
        let (mut graph, mut moved) = (Graph::new(&old.variants), Vec::<Id>::new());
        for id in old.graph.ids() {
            let node = &old.graph[id];
            let new = replace(&mut graph, id).unwrap_or_else(|| match node.op.map(|operand| moved[operand.index()]) {
                Op::Write(_, operands) => operands[0],
                Op::Apply(Prim::Select, operands) => graph.select(operands[0], operands[1], operands[2]),
                Op::Apply(prim, operands) => graph.apply(prim, &operands),
                op => graph.insert(op, node.level, node.variant),
            });
            moved.push(old.graph.name_of(id).map_or(new, |name| graph.name(new, name)));
        }
        Self { old, graph, moved }
    }

    /// Each of the old writes that `value` gives a value for, from its variant, its new value and what memory holds.
    fn write(&mut self, mut value: impl FnMut(&mut Graph, Id, Option<usize>, [Id; 2]) -> Option<Id>) {
        for id in self.old.graph.ids() {
            let node = &self.old.graph[id];
            if let Op::Write(place, ref operands) = node.op
                && let sides = [0, 1].map(|n| self.moved[operands[n].index()])
                && let Some(value) = value(&mut self.graph, id, node.variant, sides)
            {
                self.graph.write(place, node.level, node.variant, value);
            }
        }
    }

    /// The program with the old updates of one turn, under the guards that `guard` makes of theirs.
    fn finish(mut self, turn: Turn, mut guard: impl FnMut(&mut Graph, usize, Id) -> Id) -> Program {
        let mut variants = Vec::new();
        for (n, variant) in self.old.variants.iter().enumerate() {
            let own = variant.updates.iter().filter(|update| update.turn == turn);
            let moved = own.map(|update| update.map(|id| self.moved[id.index()]));
            let updates = moved.map(|update| Update { guard: guard(&mut self.graph, n, update.guard), ..update });
            variants.push(Variant { updates: updates.collect(), ..variant.clone() });
        }
        Program { graph: self.graph, variants, variables: self.old.variables.clone(), fused: true, halves: None }
    }
}

/// See [`Program::halves`]. `updated` says for each variant whether a tensor is, and `applied` whether any is.
pub fn halves(program: &Program, applied: Id, updated: &[Id]) -> [Program; 2] {
    let (old, needs) = (&program.graph, needs_total(&program.graph));
    // What the first half leaves in each tensor's fields: whether it was updated, and its part of each total.
    let totals =
        old.ancestors(program.outputs(), |_| true).into_iter().filter(|&id| matches!(old[id].op, Op::Total(..)));
    let totals: Vec<Id> = totals.collect();
    let carried = [updated].into_iter().chain(totals.iter().map(|&total| old[total].op.operands()));
    let field = |n| Place::TensorField(TensorField::Carried(n));
    let read = |g: &mut Graph, n, variant| g.insert(Op::Read(field(n)), Level::Tensor, Some(variant));

    let mut first = Rewritten::new(program, |g, id| (id == applied).then(|| g.number(1.0)));
    let is_updated: Vec<Id> = updated.iter().map(|id| first.moved[id.index()]).collect();
    first.write(|g, id, variant, [new, old]| {
        variant.map(|variant| if needs[id.index()] { g.select(is_updated[variant], new, old) } else { new })
    });
    for (n, values) in carried.enumerate() {
        for (variant, value) in values.iter().enumerate() {
            first.graph.write(field(n), Level::Tensor, Some(variant), first.moved[value.index()]);
        }
    }

    let mut second = Rewritten::new(program, |g, id| match (&old[id].op, totals.binary_search(&id)) {
        (&Op::Total(kind, _), Ok(n)) => {
            let parts = (0..updated.len()).map(|variant| read(g, 1 + n, variant)).collect();
            Some(g.insert(Op::Total(kind, parts), Level::Run, None))
        }
        _ => updated.contains(&id).then(|| g.number(0.0)),
    });
    let unless_updated = |g: &mut Graph, variant, [new, old]: [Id; 2]| {
        let was_updated = read(g, 0, variant);
        g.select(was_updated, old, new)
    };
    second.write(|g, id, variant, sides| match variant {
        None => Some(sides[0]),
        Some(variant) => needs[id.index()].then(|| unless_updated(g, variant, sides)),
    });
    let zero = second.graph.number(0.0);
    [
        first.finish(Turn::Step, |_, _, guard| guard),
        second.finish(Turn::Seldom, |g, variant, guard| unless_updated(g, variant, [guard, zero])),
    ]
}
