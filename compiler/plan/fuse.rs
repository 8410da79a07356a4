//! Puts the operands of matrix operations in memory, and moves the arithmetic that follows a product into it.
//!
//! `bf16(a * x + p @ x)` thus becomes one operation, where it would else take a pass of its own.

use crate::compiler::ir::{DType, Graph, Id, MatrixOp, Op, Prim, Product, Program, is_wide};

pub fn fuse(program: Program) -> Program {
    let old = &program.graph;
    let live = old.ancestors(program.outputs(), |_| true);
    if !live.iter().any(|&id| old.follows_matrix(id)) {
        return program;
    }
    let count = old.ids().len();
    let mut fuser = Fuser {
        old,
        graph: Graph::new(&program.variants),
        moved: vec![],
        users: vec![0; count],
        is_operand: vec![false; count],
    };
    program.outputs().iter().for_each(|id| fuser.users[id.index()] += 1);
    for op in live.iter().map(|&id| &old[id].op) {
        for operand in op.operands() {
            fuser.users[operand.index()] += 1;
            fuser.is_operand[operand.index()] |= matches!(op, Op::Matrix(..));
        }
    }
    for id in old.ids() {
        let node = &old[id];
        let mut new = fuser.matrix(id).unwrap_or_else(|| {
            fuser.graph.insert(node.op.map(|operand| fuser.moved[operand.index()]), node.level, node.variant)
        });
        // Later passes load it. Computing it again would need every matrix that led to it.
        if fuser.is_operand[id.index()] && old.follows_matrix(id) {
            new = fuser.stored(new, fuser.dtype(new));
        }
        fuser.moved.push(old.name_of(id).map_or(new, |name| fuser.graph.name(new, name)));
    }
    program.moved_to(fuser.graph, &fuser.moved)
}

struct Fuser<'a> {
    old: &'a Graph,
    graph: Graph,
    /// For each old node so far: the new one, how many others use it, and whether a matrix operation does.
    moved: Vec<Id>,
    users: Vec<usize>,
    is_operand: Vec<bool>,
}

/// An old node times a constant.
type Term = (Id, f32);

impl Fuser<'_> {
    /// The narrowest type that is known to hold a new node.
    fn dtype(&self, id: Id) -> DType {
        match self.graph[id].op {
            Op::Matrix(_, dtype, _) | Op::Pack(dtype, _) => dtype,
            _ => self.graph.as_cast(id).map_or(DType::F32, |(dtype, _)| dtype),
        }
    }

    /// A new node in memory, in a type that holds it.
    fn stored(&mut self, id: Id, dtype: DType) -> Id {
        let node = self.graph[id].clone();
        if matches!(node.op, Op::Matrix(_, own, _) | Op::Pack(own, _) if own == dtype) {
            return id;
        }
        // The store rounds as the cast would.
        let value = self.graph.as_cast(id).filter(|&(own, _)| own == dtype).map_or(id, |(_, operand)| operand);
        self.graph.insert(Op::Pack(dtype, value), node.level, node.variant)
    }

    fn is_private(&self, id: Id) -> bool {
        self.users[id.index()] == 1
    }

    /// The one operation that an old node comes to, if there is one.
    fn matrix(&mut self, id: Id) -> Option<Id> {
        let (dtype, mut inner) = self.old.as_cast(id).unwrap_or((DType::F32, id));
        let is_shared = inner != id && !self.is_private(inner);
        let (op, operands) = match self.old[inner].op {
            Op::Matrix(op @ MatrixOp::Identity(_), ..) => (op, vec![]),
            _ if is_shared => return None,
            Op::Matrix(op @ (MatrixOp::Transpose | MatrixOp::Mirror), _, ref operands) => {
                inner = operands[0];
                let fuses = op == MatrixOp::Mirror && self.is_private(inner);
                if let Some(product) = fuses.then(|| self.product(inner, dtype, true)).flatten() {
                    product
                } else {
                    let operand = self.moved[inner.index()];
                    let (own, node) = (self.dtype(operand), &self.old[id]);
                    let op =
                        Op::Matrix(op, if dtype == DType::F32 { own } else { dtype }, vec![self.stored(operand, own)]);
                    return Some(self.graph.insert(op, node.level, node.variant));
                }
            }
            _ => self.product(inner, dtype, self.old.is_symmetric(inner))?,
        };
        Some(self.graph.insert(Op::Matrix(op, dtype, operands), self.old[id].level, self.old[id].variant))
    }

    fn term(&self, id: Id) -> Term {
        let scaled = self.old.factors(id).filter(|_| self.is_private(id));
        scaled.and_then(|(x, factor)| Some((x, self.factor(factor)?))).unwrap_or((id, 1.0))
    }

    /// A constant that a product can apply. BLAS gives 0 a meaning of its own.
    fn factor(&self, id: Id) -> Option<f32> {
        self.old
            .constant(id)
            .filter(|&value| value.is_finite() && value != 0.0 && !is_wide(value))
            .map(|value| value as f32)
    }

    /// The product that an old node comes to, and its operands.
    fn product(&mut self, id: Id, dtype: DType, is_mirrored: bool) -> Option<(MatrixOp, Vec<Id>)> {
        let op = &self.old[id].op;
        let readings = match (op, op.operands()) {
            (Op::Matrix(..), _) => vec![((id, 1.0), None)],
            (Op::Apply(Prim::Mul, _), &[x, factor]) => vec![((x, self.factor(factor)?), None)],
            (Op::Apply(Prim::Fma | Prim::Add, _), &[x, .., y]) => {
                let first = if let [_, factor, _] = *op.operands() { (x, self.factor(factor)?) } else { (x, 1.0) };
                vec![(self.term(y), Some(first)), (first, Some(self.term(y)))]
            }
            _ => return None,
        };
        readings.into_iter().find_map(|((x, alpha), addend): (Term, Option<Term>)| {
            let Op::Matrix(MatrixOp::Product(product), _, sides) = &self.old[x].op else { return None };
            let is_in_memory =
                |y: Id| self.is_operand[y.index()] || matches!(self.graph[self.moved[y.index()]].op, Op::Matrix(..));
            // cuBLAS gives its operands' type or f32, and adds to what it is about to replace.
            let adds =
                |(y, _): Term| is_in_memory(y) && [self.dtype(self.moved[y.index()]), DType::F32].contains(&dtype);
            if !((x == id || self.is_private(x))
                && [product.operands, DType::F32].contains(&dtype)
                && addend.is_none_or(adds))
            {
                return None;
            }
            let mut operands: Vec<Id> =
                sides.iter().map(|side| self.stored(self.moved[side.index()], product.operands)).collect();
            let addend = addend.map(|(y, beta)| (self.moved[y.index()], beta));
            operands.extend(addend.map(|(y, _)| self.stored(y, self.dtype(y))));
            let factors = [alpha, addend.map_or(1.0, |(_, beta)| beta)].map(f32::to_bits);
            Some((MatrixOp::Product(Product { factors, is_mirrored, ..*product }), operands))
        })
    }
}
