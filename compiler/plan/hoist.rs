//! Moves factors out of reductions, so that a reduction waits for nothing but its data.
//!
//! The norm of a clipped gradient thus becomes the clip factor times the norm of the raw one, and
//! shares the first pass. This also spells out the planner's own nodes, `Fold` and `Share`, and for a
//! sharded step `Post` and `Collect`.

use super::factor::{Factored, Layer};
use crate::compiler::ir::{Cover, Domain, Graph, Id, Input, Level, Op, Prim, Program, Reduction};

pub fn hoist(program: &Program, sharded: bool) -> Program {
    let old = &program.graph;
    let mut graph = Graph::new(&program.variants);
    let mut moved: Vec<Id> = Vec::new();
    let mut totals: Vec<(Reduction, Vec<Id>)> = Vec::new();
    let in_totals = old.ancestors(old.ids().filter(|&id| matches!(old[id].op, Op::Total(..))), |_| true);
    for id in old.ids() {
        let node = &old[id];
        let new = match (node.op.map(|operand| moved[operand.index()]), node.variant) {
            (Op::Reduce(kind, operand, cover), Some(variant)) => {
                Reducer { graph: &mut graph, variant, cover, sharded }.reduce(kind, operand, node.level)
            }
            (Op::Input(Input::Active), Some(variant)) if sharded => active_anywhere(&mut graph, variant),
            (Op::Input(hyper @ Input::Hyper(_)), Some(variant)) if sharded && in_totals.binary_search(&id).is_ok() => {
                from_owners(&mut graph, variant, hyper)
            }
            (Op::Total(kind, operands), _) => total(&mut graph, kind, operands, &mut totals),
            (op, variant) => graph.insert(op, node.level, variant),
        };
        moved.push(old.name_of(id).map_or(new, |name| graph.name(new, name)));
    }
    program.moved_to(graph, &moved)
}

/// Merges a value with that of the other ranks.
fn exchanged(graph: &mut Graph, variant: usize, kind: Reduction, own: Id) -> Id {
    let post = graph.insert(Op::Post(kind, own), graph[own].level, Some(variant));
    graph.insert(Op::Collect(post), graph[own].level, Some(variant))
}

/// How many ranks have a gradient for the tensor.
fn owners(graph: &mut Graph, variant: usize) -> Id {
    let present = graph.input(variant, Input::Present);
    exchanged(graph, variant, Reduction::Sum, present)
}

fn active_anywhere(graph: &mut Graph, variant: usize) -> Id {
    let (zero, owners) = (graph.number(0.0), owners(graph, variant));
    graph.apply(Prim::Less, &[zero, owners])
}

/// A hyperparameter as the ranks with a gradient have it. A reduction over all tensors needs it on every rank,
/// and one that holds no part of a tensor does not know that tensor's group.
fn from_owners(graph: &mut Graph, variant: usize, hyper: Input) -> Id {
    let (own, present) = (graph.input(variant, hyper), graph.input(variant, Input::Present));
    let offered = graph.only(present, own);
    let (sum, owners) = (exchanged(graph, variant, Reduction::Sum, offered), owners(graph, variant));
    let mean = graph.div(sum, owners);
    graph.select(owners, mean, own)
}

/// Builds the reductions within one variant's tensors.
struct Reducer<'a> {
    graph: &'a mut Graph,
    variant: usize,
    cover: Cover,
    sharded: bool,
}

impl Reducer<'_> {
    fn reduce(&mut self, kind: Reduction, operand: Id, to: Level) -> Id {
        let from = self.graph[operand].level;
        let (kind, Factored { base, layers }) = Factored::for_reduction(self.graph, kind, operand, [from, to]);
        // Layers that vary within the scope are applied half-way, at their own level.
        let levels = layers.iter().map(|layer| match *layer {
            Layer::Times(id) | Layer::Gate(id) => self.graph[id].level,
            Layer::Mask(_) => to,
        });
        let half_way = levels.fold(to, Level::join);
        let mut result = self.directly(kind, base, [from, half_way]);
        for layer in layers {
            result = match layer {
                // Rounded as the elements are, so that the largest of them equals their `amax`.
                Layer::Times(factor) if kind == Reduction::AbsMax && from == Level::Element => {
                    self.graph.apply(Prim::Scale, &[result, factor])
                }
                Layer::Times(factor) => self.graph.mul(result, factor),
                Layer::Gate(condition) => self.graph.only(condition, result),
                Layer::Mask(condition) => {
                    let anywhere = self.directly(Reduction::Sum, condition, [from, half_way]);
                    self.graph.only(anywhere, result)
                }
            };
        }
        if half_way == to {
            result
        } else if self.graph[result].level == half_way {
            self.reduce(kind.merge(), result, to)
        } else {
            self.directly(kind.merge(), result, [half_way, to])
        }
    }

    /// A reduction with nothing moved out of it.
    fn directly(&mut self, kind: Reduction, operand: Id, [from, to]: [Level; 2]) -> Id {
        let (own_kind, variant) = (if kind == Reduction::Bound { Reduction::AbsMax } else { kind }, Some(self.variant));
        let is_crossed = self.graph[operand].level.crosses(to);
        let operand = if is_crossed { self.graph.spread(self.variant, operand, Domain::Block) } else { operand };
        if self.graph[operand].level < Level::Element {
            return self.graph.reduce(self.variant, own_kind, operand, [from, to], Cover::Active);
        }
        let fold = if to == Level::Column { Op::ColumnFold } else { Op::Fold };
        let partial = self.graph.insert(fold(own_kind, operand, self.cover), from, variant);
        let own = self.graph.insert(Op::Reduce(own_kind.merge(), partial, self.cover), to, variant);
        if self.sharded { self.over_ranks(kind.merge(), own) } else { own }
    }

    /// Completes a reduction of this rank's elements. A pass cannot know yet whether another rank has a
    /// gradient, so it reduces every tensor, and the result is dropped here if none has.
    fn over_ranks(&mut self, kind: Reduction, mut own: Id) -> Id {
        if kind == Reduction::Bound {
            // The fourth power of any f32 fits in an f64.
            let power = (0..2).fold(own, |x, _| self.graph.mul(x, x));
            let sum = self.over_ranks(Reduction::Sum, power);
            return (0..2).fold(sum, |x, _| self.graph.apply(Prim::Sqrt, &[x]));
        }
        if kind == Reduction::Sum {
            let weight = self.graph.input(self.variant, Input::Weight);
            own = self.graph.mul(own, weight);
        }
        let whole = exchanged(self.graph, self.variant, kind, own);
        if self.cover == Cover::All {
            return whole;
        }
        let active = active_anywhere(self.graph, self.variant);
        self.graph.only(active, whole)
    }
}

/// A reduction over all tensors, with the layers that every variant has moved out of it.
fn total(graph: &mut Graph, kind: Reduction, operands: Vec<Id>, totals: &mut Vec<(Reduction, Vec<Id>)>) -> Id {
    let zero = graph.number(0.0);
    let parts: Vec<Factored> = operands
        .iter()
        .map(|&operand| Factored::new(graph, operand, [Level::Tensor, Level::Run]).outside(graph, kind))
        .collect();
    let used = || parts.iter().filter(|part| part.base != zero).map(|part| &part.layers);
    let agree = |pair: (&Layer, &Layer)| matches!(pair, (Layer::Mask(_), Layer::Mask(_))) || pair.0 == pair.1;
    let is_common =
        |first: &&Vec<Layer>| used().all(|own| own.len() == first.len() && own.iter().zip(*first).all(agree));
    let Some(layers) = used().next().filter(is_common) else { return shared_total(graph, kind, operands, totals) };

    let mut result = shared_total(graph, kind, parts.iter().map(|part| part.base).collect(), totals);
    for (n, layer) in layers.iter().enumerate() {
        result = match *layer {
            Layer::Times(factor) => graph.mul(result, factor),
            Layer::Gate(condition) => graph.only(condition, result),
            Layer::Mask(_) => {
                let mask = |part: &Factored| if let Some(&Layer::Mask(id)) = part.layers.get(n) { id } else { zero };
                let anywhere = shared_total(graph, Reduction::Sum, parts.iter().map(mask).collect(), totals);
                graph.only(anywhere, result)
            }
        };
    }
    result
}

/// A `Total` of these operands, whose shares are made once.
fn shared_total(graph: &mut Graph, kind: Reduction, operands: Vec<Id>, totals: &mut Vec<(Reduction, Vec<Id>)>) -> Id {
    let key = (kind, operands);
    let number = totals.iter().position(|known| *known == key).unwrap_or_else(|| {
        totals.push(key.clone());
        totals.len() - 1
    });
    let share = |(variant, operand)| graph.insert(Op::Share(number, operand), Level::Tensor, Some(variant));
    let shares = key.1.into_iter().enumerate().map(share).collect();
    graph.insert(Op::Total(kind, shares), Level::Run, None)
}
