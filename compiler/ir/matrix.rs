//! Operations on whole blocks, as matrices.
//!
//! A matrix that is not square always lies as its block does, row by row, whichever way round its type is. So
//! transposing it costs nothing, and only a product has to know which way to read it.

use super::{DType, Graph, Id, Level, Op, Prim};

/// One of a matrix's two sizes, in terms of its block's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dim {
    /// The block's rows.
    Rows,
    /// Its columns.
    Columns,
    /// The smaller of the two.
    Short,
    /// The larger.
    Long,
}

impl Dim {
    /// All of them, in order.
    pub const ALL: [Self; 4] = [Self::Rows, Self::Columns, Self::Short, Self::Long];

    /// What errors call it.
    pub fn noun(self) -> &'static str {
        ["rows", "columns", "short", "long"][self as usize]
    }

    /// Its value for a block.
    pub fn of(self, [rows, columns]: [usize; 2]) -> usize {
        [rows, columns, rows.min(columns), rows.max(columns)][self as usize]
    }
}

/// The elements that an element-level node has in each block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Domain {
    /// The block's own.
    #[default]
    Block,
    /// Those of a square matrix.
    Square(Dim),
}

impl Domain {
    /// That of a matrix with these sizes.
    pub fn of([down, across]: [Dim; 2]) -> Self {
        if down == across { Self::Square(down) } else { Self::Block }
    }

    /// Its rows and columns for a block.
    pub fn size(self, block: [usize; 2]) -> [usize; 2] {
        if let Self::Square(side) = self { [side.of(block); 2] } else { block }
    }
}

/// How far apart the rows and the columns of a matrix with these sizes lie, in elements.
pub fn strides(dims: [Dim; 2], block @ [rows, columns]: [usize; 2]) -> [usize; 2] {
    let is_transposed = match dims {
        [down, across] if down == across => return [down.of(block), 1],
        [Dim::Rows, _] => false,
        [Dim::Columns, _] => true,
        [Dim::Short, _] => rows > columns,
        [Dim::Long, _] => rows <= columns,
    };
    if is_transposed { [1, columns] } else { [columns, 1] }
}

/// `alpha * (a @ b) + beta * addend`, where the addend is a third operand, if there is one.
///
/// Each sum starts from 0 and takes its terms in fused multiply-adds in f32, in the order 1, 0, 3, 2 and so on. That is
/// the order of x86's instruction for pairs of bf16. Only cuBLAS has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    /// The result's rows, the inner size and the result's columns.
    pub dims: [Dim; 3],
    /// Whether each of `a` and `b` is square, and is read transposed.
    pub transposed: [bool; 2],
    /// A type that holds `a` and `b` exactly.
    pub operands: DType,
    /// The bits of `alpha` and `beta`, as f32. Only the planner gives them other values than 1, or adds an addend.
    pub factors: [u32; 2],
    /// Whether the lower triangle is mirrored, so that only that needs to be computed.
    pub is_mirrored: bool,
}

impl Product {
    /// The [`strides`] of `a`, of `b` and of the result.
    pub fn strides(&self, block: [usize; 2]) -> [[usize; 2]; 3] {
        let [m, k, n] = self.dims;
        let mut all = [[m, k], [k, n], [m, n]].map(|dims| strides(dims, block));
        all.iter_mut()
            .zip(self.transposed)
            .filter(|(_, is_transposed)| *is_transposed)
            .for_each(|(own, _)| own.reverse());
        all
    }
}

/// What makes a matrix of each block. Any but a product's is square.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixOp {
    /// A product.
    Product(Product),
    /// The identity, from no operand.
    Identity(Dim),
    /// The operand, transposed.
    Transpose,
    /// The operand's lower triangle, mirrored.
    Mirror,
}

impl Prim {
    /// The one that rounds to a 16-bit type.
    pub fn rounding(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F32 => None,
            DType::BF16 => Some(Self::RoundBF16),
            DType::F16 => Some(Self::RoundF16),
        }
    }
}

impl Graph {
    /// The type that a node rounds to, and its operand, if it is a cast.
    pub fn as_cast(&self, id: Id) -> Option<(DType, Id)> {
        let Op::Apply(prim, operands) = &self[id].op else { return None };
        DType::ALL.into_iter().find(|&dtype| Prim::rounding(dtype) == Some(*prim)).map(|dtype| (dtype, operands[0]))
    }

    /// `a` rounded to a type.
    pub fn cast(&mut self, a: Id, dtype: DType) -> Id {
        let is_done = self.as_cast(a).is_some_and(|(own, _)| own == dtype);
        Prim::rounding(dtype).filter(|_| !is_done).map_or(a, |prim| self.apply(prim, &[a]))
    }

    /// `a` with a value for each element of a domain.
    pub fn spread(&mut self, variant: usize, a: Id, domain: Domain) -> Id {
        if self[a].level == Level::Element {
            a
        } else {
            self.insert(Op::Spread(domain, a), Level::Element, Some(variant))
        }
    }

    /// One of the sizes of a variant's blocks.
    pub fn size(&mut self, variant: usize, dim: Dim) -> Id {
        let varies = self.uneven.contains(&variant) && dim != Dim::Columns;
        self.insert(Op::Size(dim), if varies { Level::Block } else { Level::Tensor }, Some(variant))
    }

    /// A matrix operation with a result in f32.
    pub fn matrix(&mut self, variant: usize, op: MatrixOp, operands: &[Id]) -> Id {
        self.insert(Op::Matrix(op, DType::F32, operands.to_vec()), Level::Element, Some(variant))
    }

    /// A square matrix, transposed or mirrored.
    pub fn rearrange(&mut self, variant: usize, op: MatrixOp, a: Id) -> Id {
        match &self[a].op {
            _ if self.is_symmetric(a) => a,
            Op::Matrix(MatrixOp::Transpose, _, operands) if op == MatrixOp::Transpose => operands[0],
            _ => self.matrix(variant, op, &[a]),
        }
    }

    /// `a @ b`. An identity is left out, even if the other side is not finite.
    pub fn product(&mut self, variant: usize, dims @ [m, k, n]: [Dim; 3], operands: DType, [a, b]: [Id; 2]) -> Id {
        for (side, other) in [(a, b), (b, a)] {
            let uncast = self.as_cast(side).map_or(side, |(_, operand)| operand);
            if matches!(self[uncast].op, Op::Matrix(MatrixOp::Identity(_), ..)) {
                return other;
            }
        }
        let [(a, left), (b, right)] = [a, b].map(|side| match &self[side].op {
            Op::Matrix(MatrixOp::Transpose, _, operands) => (operands[0], true),
            _ => (side, false),
        });
        let is_mirrored = a == b && m == n && (m != k || left != right || self.is_symmetric(a));
        let product = Product { dims, transposed: [left, right], operands, factors: [1_f32.to_bits(); 2], is_mirrored };
        self.matrix(variant, MatrixOp::Product(product), &[a, b])
    }
}

/// What the graph works out about each node as it is added.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Facts {
    pub domain: Domain,
    pub is_symmetric: bool,
    pub follows_matrix: bool,
}

impl Facts {
    pub fn of(graph: &Graph, op: &Op, level: Level) -> Self {
        let operands = || op.operands().iter().copied();
        let mut elements = operands().filter(|&id| level == Level::Element && graph[id].level == Level::Element);
        let inherited = elements.clone().next().map_or(Domain::Block, |id| graph.domain(id));
        let (domain, is_symmetric) = match *op {
            Op::Matrix(MatrixOp::Product(Product { dims: [m, _, n], is_mirrored, .. }), ..) => {
                (Domain::of([m, n]), is_mirrored)
            }
            Op::Matrix(MatrixOp::Identity(side), ..) => (Domain::Square(side), true),
            Op::Matrix(MatrixOp::Mirror, ..) => (inherited, true),
            Op::Spread(domain, _) => (domain, true),
            _ => (inherited, elements.all(|id| graph.is_symmetric(id))),
        };
        // Only the rank that multiplies a block has its square matrices.
        let is_matrix = matches!(op, Op::Matrix(..) | Op::Pack(..)) || domain != Domain::Block;
        Self {
            domain,
            is_symmetric: is_symmetric && domain != Domain::Block,
            follows_matrix: is_matrix || operands().any(|id| graph.follows_matrix(id)),
        }
    }
}
