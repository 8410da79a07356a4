//! Moves factors out of reductions, so that a reduction waits for nothing but its data.
//!
//! The norm of a clipped gradient thus becomes the clip factor times the norm of the raw one, and
//! shares the first pass. This also spells out the planner's own nodes, `Fold` and `Share`, and for a
//! sharded step `Post` and `Collect`.

use std::collections::HashMap;

use crate::compiler::ir::{Graph, Id, Input, Level, Op, Prim, Program, Reduction, Variant};

pub fn hoist(program: &Program, sharded: bool) -> Program {
    let old = &program.graph;
    let mut graph = Graph::default();
    let mut moved: Vec<Id> = Vec::new();
    let mut totals: Vec<(Reduction, Vec<Id>)> = Vec::new();
    for id in old.ids() {
        let node = &old[id];
        let new = match (node.op.map(|operand| moved[operand.index()]), node.variant) {
            (Op::Reduce(kind, operand), Some(variant)) => {
                let own = if kind == Reduction::Bound { Reduction::AbsMax } else { kind };
                reduce(&mut graph, variant, own, operand, node.level, sharded.then_some(kind.merge()))
            }
            (Op::Input(Input::Active), Some(variant)) if sharded => active_anywhere(&mut graph, variant),
            (Op::Total(kind, operands), _) => total(&mut graph, kind, operands, &mut totals),
            (op, variant) => graph.insert(op, node.level, variant),
        };
        moved.push(old.name_of(id).map_or(new, |name| graph.name(new, name)));
    }
    let variant = |variant: &Variant| Variant {
        updates: variant.updates.iter().map(|update| update.map(|id| moved[id.index()])).collect(),
        ..variant.clone()
    };
    let variants = program.variants.iter().map(variant).collect();
    Program { graph, variants, variables: program.variables.clone(), fused: program.fused }
}

/// Writes a node as a base times a factor that is coarser than `level`.
fn split(graph: &mut Graph, id: Id, level: Level) -> (Id, Id) {
    split_once(graph, id, level, &mut HashMap::new())
}

/// Both sides of a choice may lead to one node, so without `known` a chain of choices takes exponential time.
fn split_once(graph: &mut Graph, id: Id, level: Level, known: &mut HashMap<Id, (Id, Id)>) -> (Id, Id) {
    if let Some(&parts) = known.get(&id) {
        return parts;
    }
    let [zero, one] = [0.0, 1.0].map(|n| graph.number(n));
    let Op::Apply(prim, operands) = graph[id].op.clone() else { return (id, one) };
    let parts = match (prim, &operands[..]) {
        (Prim::Mul, &[a, b]) if graph[b].level < level && graph[a].level == level => {
            let (base, factor) = split_once(graph, a, level, known);
            (base, graph.mul(factor, b))
        }
        (Prim::Abs, &[a]) => {
            let (base, factor) = split_once(graph, a, level, known);
            (graph.apply(Prim::Abs, &[base]), graph.apply(Prim::Abs, &[factor]))
        }
        (Prim::Select, &[condition, a, b]) => {
            let [(base_a, factor_a), (base_b, factor_b)] = [a, b].map(|side| split_once(graph, side, level, known));
            if graph[condition].level == level {
                // The choice stays inside, so the two sides must agree on the factor.
                let agree = a == zero || b == zero || factor_a == factor_b;
                let factor = if a == zero { factor_b } else { factor_a };
                if agree { (graph.select(condition, base_a, base_b), factor) } else { (id, one) }
            } else if a == zero {
                (base_b, graph.select(condition, zero, factor_b))
            } else if b == zero || base_a == base_b {
                (base_a, graph.select(condition, factor_a, if b == zero { zero } else { factor_b }))
            } else {
                (id, one)
            }
        }
        _ => (id, one),
    };
    known.insert(id, parts);
    parts
}

/// What a factor of the operand does to a reduction's result.
fn outside(graph: &mut Graph, kind: Reduction, factor: Id) -> Id {
    match kind {
        Reduction::Sum => factor,
        Reduction::SumSquares => graph.mul(factor, factor),
        Reduction::AbsMax | Reduction::Bound => graph.apply(Prim::Abs, &[factor]),
    }
}

/// Merges a value with that of the other ranks.
fn exchanged(graph: &mut Graph, variant: usize, kind: Reduction, own: Id) -> Id {
    let post = graph.insert(Op::Post(kind, own), graph[own].level, Some(variant));
    graph.insert(Op::Collect(post), graph[own].level, Some(variant))
}

/// Whether any rank has a gradient for the tensor.
fn active_anywhere(graph: &mut Graph, variant: usize) -> Id {
    let (present, zero) = (graph.input(variant, Input::Present), graph.number(0.0));
    let ranks = exchanged(graph, variant, Reduction::Sum, present);
    graph.apply(Prim::Less, &[zero, ranks])
}

/// Completes a reduction of this rank's elements. A pass cannot know yet whether another rank has a
/// gradient, so it reduces every tensor, and the result is dropped here if none has.
fn over_ranks(graph: &mut Graph, variant: usize, kind: Reduction, mut own: Id) -> Id {
    if kind == Reduction::Bound {
        // The fourth power of any f32 fits in an f64.
        let power = (0..2).fold(own, |x, _| graph.mul(x, x));
        let sum = over_ranks(graph, variant, Reduction::Sum, power);
        return (0..2).fold(sum, |x, _| graph.apply(Prim::Sqrt, &[x]));
    }
    if kind == Reduction::Sum {
        let weight = graph.input(variant, Input::Weight);
        own = graph.mul(own, weight);
    }
    let (whole, active) = (exchanged(graph, variant, kind, own), active_anywhere(graph, variant));
    graph.only(active, whole)
}

/// In a sharded step, `across` is how the ranks' results are merged.
fn reduce(
    graph: &mut Graph,
    variant: usize,
    mut kind: Reduction,
    operand: Id,
    to: Level,
    across: Option<Reduction>,
) -> Id {
    let from = graph[operand].level;
    let (mut base, factor) = split(graph, operand, from);
    let mut factor = outside(graph, kind, factor);
    if let (Reduction::Sum, Some(sides)) = (kind, graph.factors(base)) {
        let [(a, factor_a), (b, factor_b)] = [sides.0, sides.1].map(|side| split(graph, side, from));
        if a == b {
            let both = graph.mul(factor_a, factor_b);
            (kind, base, factor) = (Reduction::SumSquares, a, graph.mul(factor, both));
        }
    }
    // A factor that varies within the scope is applied half-way, at its own level.
    let half_way = graph[factor].level.max(to);
    let reduced = if graph[base].level < from {
        graph.reduce(variant, kind, base, from, half_way)
    } else if from == Level::Element {
        let partial = graph.insert(Op::Fold(kind, base), from, Some(variant));
        let own = graph.insert(Op::Reduce(kind.merge(), partial), half_way, Some(variant));
        across.map_or(own, |merge| over_ranks(graph, variant, merge, own))
    } else {
        graph.insert(Op::Reduce(kind, base), half_way, Some(variant))
    };
    let scaled = graph.mul(reduced, factor);
    if half_way == to {
        scaled
    } else if graph[scaled].level == half_way {
        reduce(graph, variant, kind.merge(), scaled, to, across)
    } else {
        graph.reduce(variant, kind.merge(), scaled, half_way, to)
    }
}

fn total(graph: &mut Graph, kind: Reduction, mut operands: Vec<Id>, totals: &mut Vec<(Reduction, Vec<Id>)>) -> Id {
    let [zero, mut factor] = [0.0, 1.0].map(|n| graph.number(n));
    let parts: Vec<(Id, Id)> = operands.iter().map(|&operand| split(graph, operand, Level::Tensor)).collect();
    let mut factors = parts.iter().filter(|part| part.0 != zero).map(|part| part.1);
    if let Some(common) = factors.next().filter(|&first| factors.all(|other| other == first)) {
        (operands, factor) = (parts.iter().map(|part| part.0).collect(), outside(graph, kind, common));
    }
    let key = (kind, operands);
    let number = totals.iter().position(|known| *known == key).unwrap_or_else(|| {
        totals.push(key.clone());
        totals.len() - 1
    });
    let share = |(variant, operand)| graph.insert(Op::Share(number, operand), Level::Tensor, Some(variant));
    let shares = key.1.into_iter().enumerate().map(share).collect();
    let total = graph.insert(Op::Total(kind, shares), Level::Run, None);
    graph.mul(total, factor)
}
