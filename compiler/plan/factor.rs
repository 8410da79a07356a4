//! Takes a reduction's operand apart: into a base, and the coarser factors and choices that are applied to it.

use std::collections::HashMap;

use crate::compiler::ir::{Graph, Id, Level, Op, Prim, Reduction};

/// Something that is done to a base, and can be done to the base's reduction instead.
///
/// A choice never turns into a factor of 0, because the side that it leaves out may be infinite or NaN.
#[derive(Clone, Copy, PartialEq)]
pub enum Layer {
    /// A product with a coarser factor.
    Times(Id),
    /// The value where a coarser condition holds, and else 0.
    Gate(Id),
    /// The same for a condition of the base's own level. The base is 0 already where it fails, but the
    /// factors before this layer must not reach the result unless it holds somewhere.
    Mask(Id),
}

/// A value, as a base and its layers from the inside out.
#[derive(Clone)]
pub struct Factored {
    pub base: Id,
    pub layers: Vec<Layer>,
}

impl Factored {
    /// Takes apart a node of the first level, which is to be reduced to the second.
    pub fn new(graph: &mut Graph, id: Id, levels: [Level; 2]) -> Self {
        Splitter { graph, levels, known: HashMap::new() }.split(id)
    }

    /// The same for the operand of a reduction, with each factor as it acts on the result. The sum of a
    /// square becomes another kind of reduction.
    pub fn for_reduction(graph: &mut Graph, kind: Reduction, id: Id, levels: [Level; 2]) -> (Reduction, Self) {
        let whole = Self::new(graph, id, levels).outside(graph, kind);
        let Some((a, b)) = graph.factors(whole.base).filter(|_| kind == Reduction::Sum) else { return (kind, whole) };
        let [left, right] = [a, b].map(|side| Self::new(graph, side, levels));
        let mut square = match (left.factor(graph), right.factor(graph)) {
            (Some(x), Some(y)) if left.base == right.base => Self::plain(left.base).times(graph.mul(x, y), graph),
            _ if a == b => left.outside(graph, Reduction::SumSquares),
            _ => return (kind, whole),
        };
        square.layers.extend(whole.layers);
        (Reduction::SumSquares, square)
    }

    /// The same with each factor as it acts on a reduction's result.
    pub fn outside(mut self, graph: &mut Graph, kind: Reduction) -> Self {
        for layer in &mut self.layers {
            let Layer::Times(factor) = layer else { continue };
            *factor = match kind {
                Reduction::Sum => *factor,
                Reduction::SumSquares => graph.mul(*factor, *factor),
                Reduction::AbsMax | Reduction::Bound => graph.apply(Prim::Abs, &[*factor]),
            };
        }
        self
    }

    fn plain(base: Id) -> Self {
        Self { base, layers: vec![] }
    }

    fn times(mut self, factor: Id, graph: &Graph) -> Self {
        self.layers.extend((graph.constant(factor) != Some(1.0)).then_some(Layer::Times(factor)));
        self
    }

    /// The product of its layers, if they are all factors.
    fn factor(&self, graph: &mut Graph) -> Option<Id> {
        self.layers.iter().try_fold(graph.number(1.0), |product, layer| match *layer {
            Layer::Times(factor) => Some(graph.mul(product, factor)),
            Layer::Gate(_) | Layer::Mask(_) => None,
        })
    }
}

struct Splitter<'a> {
    graph: &'a mut Graph,
    levels: [Level; 2],
    /// Both sides of a choice may lead to one node, so without this a chain of choices takes exponential time.
    known: HashMap<Id, Factored>,
}

impl Splitter<'_> {
    /// It keeps a stack of its own, since a chain may be as long as a rule.
    fn split(&mut self, root: Id) -> Factored {
        let mut pending = vec![root];
        while let Some(&id) = pending.last() {
            match self.split_node(id) {
                Ok(parts) => {
                    self.known.insert(id, parts.unwrap_or(Factored::plain(id)));
                    pending.pop();
                }
                Err(operand) => pending.push(operand),
            }
        }
        self.known[&root].clone()
    }

    /// Whether a factor or a condition can leave the reduction. A row's cannot leave that of a column.
    fn can_leave(&self, id: Id) -> bool {
        self.graph[id].level < self.levels[0] && !self.graph[id].level.crosses(self.levels[1])
    }

    /// A node's parts if it has any, or an operand that must be split first.
    fn split_node(&mut self, id: Id) -> Result<Option<Factored>, Id> {
        let (node, parts_of) = (self.graph[id].clone(), |operand| self.known.get(&operand).cloned().ok_or(operand));
        Ok(match (&node.op, node.op.operands()) {
            _ if node.level < self.levels[0] => None,
            (Op::Apply(Prim::Mul, _), &[a, b]) if self.can_leave(b) => Some(parts_of(a)?.times(b, self.graph)),
            (Op::Apply(Prim::Abs, _), &[a]) => {
                let parts = parts_of(a)?.outside(self.graph, Reduction::AbsMax);
                Some(Factored { base: self.graph.apply(Prim::Abs, &[parts.base]), ..parts })
            }
            (Op::Apply(Prim::Select, _), &[condition, a, b]) => {
                self.choice(condition, [a, b], [parts_of(a)?, parts_of(b)?])
            }
            _ => None,
        })
    }

    fn choice(&mut self, condition: Id, [a, b]: [Id; 2], [yes, no]: [Factored; 2]) -> Option<Factored> {
        let (is_coarse, g) = (self.can_leave(condition), &mut *self.graph);
        let zero = g.number(0.0);
        if a != zero && b != zero {
            let [x, y] = [yes.factor(g)?, no.factor(g)?];
            return if is_coarse {
                (yes.base == no.base).then(|| Factored::plain(yes.base).times(g.select(condition, x, y), g))
            } else {
                (yes.layers == no.layers).then(|| Factored { base: g.select(condition, yes.base, no.base), ..yes })
            };
        }
        let (mut kept, holds) = if b == zero { (yes, condition) } else { (no, g.not(condition)) };
        if is_coarse {
            kept.layers.push(Layer::Gate(holds));
            return Some(kept);
        }
        kept.base = if b == zero { g.only(condition, kept.base) } else { g.select(condition, zero, kept.base) };
        for layer in &mut kept.layers {
            if let Layer::Mask(inner) = layer {
                *inner = g.only(holds, *inner);
            }
        }
        // An earlier mask now includes this one, so only the factors after it need another.
        let mut latest = kept.layers.iter().rev().take_while(|layer| !matches!(layer, Layer::Mask(_)));
        if latest.any(|layer| matches!(layer, Layer::Times(_))) {
            kept.layers.push(Layer::Mask(g.truth(holds)));
        }
        Some(kept)
    }
}
