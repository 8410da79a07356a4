//! The graph, and the algebra that is applied as it grows.
//!
//! Equal nodes are shared and constants are folded. At element level three rewrites change rounding,
//! and they are made here so that every back end inherits the same ones: a division by a coarser
//! value becomes a multiplication, successive coarser factors are multiplied first, and a product
//! that is added to becomes a fused multiply-add. `docs/language.md` lists every rewrite that is allowed.

use std::collections::HashMap;
use std::ops::Index;

use super::matrix::Facts;
use super::{Cover, Dim, Domain, Id, Input, Level, Node, Op, Place, Prim, Reduction, Variant};

/// The nodes of a program.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    nodes: Vec<Node>,
    facts: Vec<Facts>,
    known: HashMap<Node, Id>,
    names: HashMap<Id, String>,
    /// The variants in which a tensor's blocks differ in their rows.
    pub(super) uneven: Vec<usize>,
}

impl Index<Id> for Graph {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.nodes[id.index()]
    }
}

impl Graph {
    /// An empty graph for these variants.
    pub fn new(variants: &[Variant]) -> Self {
        Self { uneven: (0..variants.len()).filter(|&n| variants[n].is_uneven).collect(), ..Self::default() }
    }

    /// Every node, operands first.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = Id> + ExactSizeIterator + use<> {
        (0..self.nodes.len() as u32).map(Id)
    }

    /// The roots and what they depend on, in order, not looking past nodes that `enter` refuses.
    pub fn ancestors(&self, roots: impl IntoIterator<Item = Id>, enter: impl Fn(Id) -> bool) -> Vec<Id> {
        let mut seen = vec![false; self.nodes.len()];
        roots.into_iter().for_each(|id| seen[id.index()] = true);
        for id in self.ids().rev() {
            if seen[id.index()] && enter(id) {
                self[id].op.operands().iter().for_each(|operand| seen[operand.index()] = true);
            }
        }
        self.ids().filter(|id| seen[id.index()]).collect()
    }

    /// For each node, whether it is or depends on a total, and so cannot be known before the last gradient.
    pub fn needs_total(&self) -> Vec<bool> {
        let mut needs: Vec<bool> = Vec::new();
        for op in self.nodes.iter().map(|node| &node.op) {
            needs.push(matches!(op, Op::Total(..)) || op.operands().iter().any(|operand| needs[operand.index()]));
        }
        needs
    }

    /// Adds a node as it is, unless there is an equal one.
    pub fn insert(&mut self, op: Op, level: Level, variant: Option<usize>) -> Id {
        let node = Node { op, level, variant: variant.filter(|_| level > Level::Run) };
        if let Some(&id) = self.known.get(&node) {
            return id;
        }
        let id = Id(self.nodes.len() as u32);
        self.facts.push(Facts::of(self, &node.op, level));
        self.nodes.push(node.clone());
        self.known.insert(node, id);
        id
    }

    /// The elements of an element-level node.
    pub fn domain(&self, id: Id) -> Domain {
        self.facts[id.index()].domain
    }

    /// Whether a node is a square matrix that equals its transpose, whatever the data.
    pub fn is_symmetric(&self, id: Id) -> bool {
        self.facts[id.index()].is_symmetric
    }

    /// Whether a node is, or depends on, a matrix that lies in scratch memory.
    pub fn follows_matrix(&self, id: Id) -> bool {
        self.facts[id.index()].follows_matrix
    }

    /// The level of an operation on these nodes.
    pub fn level_of(&self, operands: &[Id]) -> Level {
        operands.iter().map(|&id| self[id].level).fold(Level::Const, Level::join)
    }

    /// An operand of an operation at a level, which is spread if it is a column's and the operation is not.
    pub fn at_level(&mut self, id: Id, level: Level) -> Id {
        match (self[id].level, self[id].variant, level) {
            (Level::Column, Some(variant), Level::Element) => self.spread(variant, id, Domain::Block),
            _ => id,
        }
    }

    fn aligned(&mut self, sides: [Id; 2]) -> [Id; 2] {
        let level = self.level_of(&sides);
        sides.map(|id| self.at_level(id, level))
    }

    /// The node, if the graph has it.
    pub fn find(&self, op: Op, level: Level, variant: Option<usize>) -> Option<Id> {
        self.known.get(&Node { op, level, variant: variant.filter(|_| level > Level::Run) }).copied()
    }

    /// Gives a node a name for generated code, unless it has one. A constant serves too many purposes for that.
    pub fn name(&mut self, id: Id, name: &str) -> Id {
        if self.constant(id).is_none() {
            self.names.entry(id).or_insert_with(|| name.to_owned());
        }
        id
    }

    /// The name that a node was given.
    pub fn name_of(&self, id: Id) -> Option<&str> {
        self.names.get(&id).map(String::as_str)
    }

    /// A constant.
    pub fn number(&mut self, value: f64) -> Id {
        self.insert(Op::Const(value.to_bits()), Level::Const, None)
    }

    /// The node's value, if it is a constant.
    pub fn constant(&self, id: Id) -> Option<f64> {
        if let Op::Const(bits) = self[id].op { Some(f64::from_bits(bits)) } else { None }
    }

    /// An entry of the settings table.
    pub fn setting(&mut self, index: usize) -> Id {
        self.insert(Op::Input(Input::Setting(index)), Level::Run, None)
    }

    /// A fact about each tensor of a variant.
    pub fn input(&mut self, variant: usize, input: Input) -> Id {
        self.insert(Op::Input(input), Level::Tensor, Some(variant))
    }

    /// Stores a value above element level, after the place's old value has been read.
    pub fn write(&mut self, place: Place, level: Level, variant: Option<usize>, value: Id) {
        let old = self.insert(Op::Read(place), level, variant);
        if value != old {
            self.insert(Op::Write(place, vec![value, old]), level, variant);
        }
    }

    /// An operation with its constants folded, and no other algebra.
    pub fn apply(&mut self, prim: Prim, operands: &[Id]) -> Id {
        let level = self.level_of(operands);
        if level == Level::Const {
            let value = |i| operands.get(i).and_then(|&id| self.constant(id)).unwrap_or(0.0);
            return self.number(prim.f64(value(0), value(1), value(2)));
        }
        let variant = operands.iter().find_map(|&id| self[id].variant);
        let operands = operands.iter().map(|&id| self.at_level(id, level)).collect();
        self.insert(Op::Apply(prim, operands), level, variant)
    }

    /// The two sides of a product. The first is at least as fine as the second.
    pub fn factors(&self, id: Id) -> Option<(Id, Id)> {
        if let Op::Apply(Prim::Mul, sides) = &self[id].op { Some((sides[0], sides[1])) } else { None }
    }

    fn is_element(&self, id: Id) -> bool {
        self[id].level == Level::Element
    }

    /// `a + b`
    pub fn add(&mut self, a: Id, b: Id) -> Id {
        for (x, y) in [(a, b), (b, a)] {
            if self.constant(y) == Some(0.0) {
                return x;
            }
            if let Some((left, right)) = self.factors(x).filter(|_| self.is_element(x)) {
                return self.apply(Prim::Fma, &[left, right, y]);
            }
        }
        self.apply(Prim::Add, &[a, b])
    }

    /// `a - b`
    pub fn sub(&mut self, a: Id, b: Id) -> Id {
        let negated = self.neg(b);
        self.add(a, negated)
    }

    /// `-a`
    pub fn neg(&mut self, a: Id) -> Id {
        let minus_one = self.number(-1.0);
        self.mul(a, minus_one)
    }

    /// `a * b`. A constant 0 removes the other side, even if that is not finite.
    pub fn mul(&mut self, a: Id, b: Id) -> Id {
        let [a, b] = self.aligned([a, b]);
        let (a, b) = if self[a].level < self[b].level { (b, a) } else { (a, b) };
        match (self.constant(b), self.factors(a)) {
            (Some(1.0), _) => a,
            (Some(0.0), _) if self[a].level > Level::Const => b,
            (_, Some((x, factor))) if self.is_element(a) && !self.is_element(factor) && !self.is_element(b) => {
                let factor = self.mul(factor, b);
                self.mul(x, factor)
            }
            _ => self.apply(Prim::Mul, &[a, b]),
        }
    }

    /// `a / b`
    pub fn div(&mut self, a: Id, b: Id) -> Id {
        let [a, b] = self.aligned([a, b]);
        if self.is_element(a) && !self.is_element(b) {
            let one = self.number(1.0);
            let inverse = self.div(one, b);
            return self.mul(a, inverse);
        }
        if self.constant(b) == Some(1.0) { a } else { self.apply(Prim::Div, &[a, b]) }
    }

    /// `a ^ b`, without a call to `pow` for the usual constant exponents.
    pub fn pow(&mut self, a: Id, b: Id) -> Id {
        match self.constant(b).filter(|_| self[a].level > Level::Const) {
            Some(1.0) => a,
            Some(2.0) => self.mul(a, a),
            Some(0.5) => self.apply(Prim::Sqrt, &[a]),
            Some(n @ (3.0 | 4.0)) => {
                let square = self.mul(a, a);
                self.mul(square, if n == 3.0 { a } else { square })
            }
            Some(n @ (-0.5 | -1.0 | -2.0)) => {
                let (one, exponent) = (self.number(1.0), self.number(-n));
                let power = self.pow(a, exponent);
                self.div(one, power)
            }
            _ => self.apply(Prim::Pow, &[a, b]),
        }
    }

    /// `a` held between two bounds.
    pub fn clamp(&mut self, a: Id, low: Id, high: Id) -> Id {
        let raised = self.apply(Prim::Max, &[a, low]);
        self.apply(Prim::Min, &[raised, high])
    }

    /// `if condition then a else b`
    pub fn select(&mut self, condition: Id, a: Id, b: Id) -> Id {
        match self.constant(condition) {
            Some(0.0) => b,
            Some(_) => a,
            None if a == b => a,
            None => self.apply(Prim::Select, &[condition, a, b]),
        }
    }

    /// 1 where `a` is not 0, and else 0. Unlike `a`, that stays true when an element rounds it to f32.
    pub fn truth(&mut self, a: Id) -> Id {
        let (is_comparison, one) =
            (matches!(self[a].op, Op::Apply(Prim::Less | Prim::AtMost | Prim::Equal, _)), self.number(1.0));
        if is_comparison { a } else { self.only(a, one) }
    }

    /// `a` where the condition holds, and 0 elsewhere. On truth values this is `and`.
    pub fn only(&mut self, condition: Id, a: Id) -> Id {
        let zero = self.number(0.0);
        self.select(condition, a, zero)
    }

    /// `not a`
    pub fn not(&mut self, a: Id) -> Id {
        let zero = self.number(0.0);
        self.apply(Prim::Equal, &[a, zero])
    }

    /// `a or b`, for truth values.
    pub fn or(&mut self, a: Id, b: Id) -> Id {
        let one = self.number(1.0);
        self.select(a, one, b)
    }

    /// An operation whose second operand is a constant.
    pub fn with(&mut self, prim: Prim, a: Id, b: f64) -> Id {
        let b = self.number(b);
        self.apply(prim, &[a, b])
    }

    /// How many items of `fine` there are in each item of `coarse`, in a variant's tensors.
    pub fn count(&mut self, variant: usize, fine: Level, coarse: Level) -> Id {
        if fine == coarse {
            return self.number(1.0);
        }
        if self.uneven.contains(&variant) {
            let [rows, columns] = [Dim::Rows, Dim::Columns].map(|dim| self.size(variant, dim));
            match (fine, coarse) {
                (Level::Element, Level::Block) => return self.mul(rows, columns),
                (Level::Element, Level::Column) | (Level::Row, Level::Block) => return rows,
                _ => {}
            }
        }
        let [fine, coarse] = [fine, coarse].map(|level| match level {
            Level::Tensor => self.number(1.0),
            level => self.input(variant, Input::Items(level)),
        });
        self.div(fine, coarse)
    }

    /// Reduces `a` over the items of level `over` within each item of `to`, a tensor or finer.
    pub fn reduce(&mut self, variant: usize, kind: Reduction, a: Id, [over, to]: [Level; 2], cover: Cover) -> Id {
        let a = if self[a].level.crosses(to) { self.spread(variant, a, Domain::Block) } else { a };
        let level = self[a].level.join(to);
        // Where blocks differ, so do the numbers of items that their values stand for.
        let repeats = self.count(variant, over, level);
        if self[repeats].level > to && kind.merge() == Reduction::Sum {
            let term = if kind == Reduction::Sum { a } else { self.mul(a, a) };
            let term = self.mul(term, repeats);
            return self.insert(Op::Reduce(Reduction::Sum, term, cover), to, Some(variant));
        }
        let reduced = match (kind, self.factors(a)) {
            (Reduction::Sum, _) if level == to => a,
            (Reduction::SumSquares, _) if level == to => self.mul(a, a),
            (Reduction::AbsMax | Reduction::Bound, _) if level == to => self.apply(Prim::Abs, &[a]),
            (Reduction::Sum, Some((x, y))) if x == y => {
                self.insert(Op::Reduce(Reduction::SumSquares, x, cover), to, Some(variant))
            }
            _ => self.insert(Op::Reduce(kind, a, cover), to, Some(variant)),
        };
        if matches!(kind, Reduction::AbsMax | Reduction::Bound) {
            return reduced;
        }
        // Folding may have left `a` coarser than `over`, and then each value stands for several.
        self.mul(reduced, repeats)
    }

    /// Reduces one value of each tensor for which `covered` holds. Both lists have one node for each variant.
    pub fn total(&mut self, kind: Reduction, values: &[Id], covered: &[Id]) -> Id {
        let operands = covered.iter().zip(values).map(|(&is_covered, &value)| self.only(is_covered, value)).collect();
        self.insert(Op::Total(kind, operands), Level::Run, None)
    }
}
