//! Cuts a released step in two. The first half runs once for each tensor, in any order, and updates it. The second runs
//! once afterwards, reads no gradient, and does all that needs a total.
//!
//! The halves are made by putting in what each knows: a tensor that is being updated is in an applied call, and
//! afterwards only the others are left to reset. The step is cut after its factors have been hoisted, so that its
//! totals are rounded as the whole step's are.

use crate::compiler::ir::{Graph, Id, Level, Op, Place, Prim, Program, TensorField, Turn, Update, Variant, Verdicts};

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
        Program { graph: self.graph, variants, variables: self.old.variables.clone(), fused: true, verdicts: None }
    }
}

/// The halves of a hoisted program.
pub fn halves(program: &Program, &Verdicts { applied, ref updated }: &Verdicts) -> [Program; 2] {
    let (old, needs) = (&program.graph, program.graph.needs_total());
    // What the first half leaves in each tensor's fields: whether it was updated, and its part of each total.
    let totals =
        old.ancestors(program.outputs(), |_| true).into_iter().filter(|&id| matches!(old[id].op, Op::Total(..)));
    let shares: Vec<&[Id]> = totals.map(|total| old[total].op.operands()).collect();
    let parts = shares.iter().map(|shares| shares.iter().map(|&share| old[share].op.operands()[0]).collect());
    let carried = [updated.clone()].into_iter().chain(parts);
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

    let mut second = Rewritten::new(program, |g, id| match (&old[id].op, old[id].variant) {
        (&Op::Share(total, _), Some(variant)) => {
            let part = read(g, 1 + shares.iter().position(|shares| shares[variant] == id)?, variant);
            Some(g.insert(Op::Share(total, part), Level::Tensor, Some(variant)))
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
