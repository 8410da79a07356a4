//! The intermediate representation: one dataflow graph for a whole step.
//!
//! # Meaning
//!
//! A node stands for one number for each item of its [`Level`]. Nodes refer backwards only, so
//! index order is evaluation order. A node below the run level belongs to one [`Variant`], and has
//! values for that variant's tensors alone. An operand of a coarser level is broadcast.
//!
//! Element-level nodes are f32, and all others f64. A coarser operand is rounded to f32 once, where
//! an element-level node uses it, except that the second side of a product is [split](split_factor)
//! so as to keep its range. Every [`Prim`] is rounded as IEEE 754 says, with subnormals kept, and
//! nothing is contracted or reassociated after this point, so back ends agree bit for bit. The
//! exceptions are the transcendental functions and the order of a reduction's additions. A truth
//! value is 1 or 0. Elements use a column's value only through an [`Op::Spread`].
//!
//! Every read sees memory as it was before the step.

mod build;
mod format;
mod level;
mod matrix;
mod prim;
mod program;

pub use build::Graph;
pub use format::{DType, Encoding, EntryType, Extra, Format, GROUP};
pub use level::{Level, PerLevel};
pub use matrix::{Dim, Domain, MatrixOp, Product, strides};
pub use prim::{GOLDEN, Prim, Reduction, SCRAMBLE, hash, is_wide, mix, noise, split_factor};
pub use program::{
    Array, DivergenceCheck, Flag, Fusion, HISTORY, Outcome, Program, Role, Store, TensorField, Turn, Update, Var,
    Variant, Verdicts,
};

/// A node's index in its [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(u32);

impl Id {
    /// The index, for tables kept beside the graph.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A value that no step changes, which any phase may therefore read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// An entry of the settings table.
    Setting(usize),
    /// An entry of the tensor's group, which is a row of the settings table.
    Hyper(usize),
    /// Whether the tensor has a gradient in this call.
    Active,
    /// Planner only: whether this rank has one. Under sharding `Active` also holds for the zeros that stand in.
    Present,
    /// Planner only: one over the number of ranks that hold the same shard.
    Weight,
    /// Whether this is the [preview](crate::compiler::plan::Plan::preview) of a step. It is 0 in the step itself.
    Preview,
    /// The tensor's position in the list of trained tensors.
    Index,
    /// A 32-bit hash of the tensor's name.
    Name,
    /// How many items of a level the tensor has.
    Items(Level),
}

/// Memory that lasts from step to step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// An f64 of the run: see [`Program::variables`].
    Variable(usize),
    /// A number of each tensor.
    TensorField(TensorField),
    /// One of [`Variant::arrays`].
    Array(usize),
}

/// The tensors for which a reduction reads the elements. For any other it gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cover {
    /// Those that have a gradient.
    Active,
    /// All of them, as a state's start value needs. The operand must not depend on the gradient.
    All,
}

/// What a node computes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The bits of an f64.
    Const(u64),
    /// A value given by the host.
    Input(Input),
    /// What a place held before the step.
    Read(Place),
    /// Arithmetic.
    Apply(Prim, Vec<Id>),
    /// [`noise`] of a tensor-level key and the element's index, scaled to `[0, 1)`.
    Noise(Id),
    /// One of the block's sizes.
    Size(Dim),
    /// A coarser value, rounded to f32, for each element of a domain.
    Spread(Domain, Id),
    /// An operation on each block of its operands, rounded to a type.
    Matrix(MatrixOp, DType, Vec<Id>),
    /// Reduces a finer node to this node's level.
    Reduce(Reduction, Id, Cover),
    /// Reduces over all tensors. There is one operand for each variant, in order.
    Total(Reduction, Vec<Id>),
    /// The first operand, stored above element level. Any further operand is only waited for.
    Write(Place, Vec<Id>),
    /// The operand, taken through memory in a pass of its own. This is how fusion is switched off.
    Keep(Id),
    /// Planner only: the reduction of an element-level operand over each piece of a tensor.
    Fold(Reduction, Id, Cover),
    /// Planner only: the same over each column, within the rows of one job.
    ColumnFold(Reduction, Id, Cover),
    /// Planner only: the operand, rounded to a type and stored for a `Matrix`.
    Pack(DType, Id),
    /// Planner only: a tensor's operand of a `Total`. The number tells the totals apart.
    Share(usize, Id),
    /// Planner only: this rank's part of a reduction, handed to the others.
    Post(Reduction, Id),
    /// Planner only: all ranks' parts of a `Post`, merged.
    Collect(Id),
}

impl Op {
    /// The nodes it refers to.
    pub fn operands(&self) -> &[Id] {
        match self {
            Self::Const(_) | Self::Input(_) | Self::Read(_) | Self::Size(_) => &[],
            Self::Apply(_, ids) | Self::Total(_, ids) | Self::Write(_, ids) | Self::Matrix(_, _, ids) => ids,
            Self::Noise(id) | Self::Keep(id) | Self::Share(_, id) | Self::Collect(id) => std::slice::from_ref(id),
            Self::Reduce(_, id, _) | Self::Fold(_, id, _) | Self::Post(_, id) => std::slice::from_ref(id),
            Self::Spread(_, id) | Self::ColumnFold(_, id, _) | Self::Pack(_, id) => std::slice::from_ref(id),
        }
    }

    /// The same operation on other nodes.
    pub fn map(&self, to: impl Fn(Id) -> Id) -> Self {
        let mut op = self.clone();
        match &mut op {
            Self::Const(_) | Self::Input(_) | Self::Read(_) | Self::Size(_) => {}
            Self::Apply(_, ids) | Self::Total(_, ids) | Self::Write(_, ids) | Self::Matrix(_, _, ids) => {
                ids.iter_mut().for_each(|id| *id = to(*id));
            }
            Self::Noise(id) | Self::Keep(id) | Self::Share(_, id) | Self::Collect(id) => *id = to(*id),
            Self::Reduce(_, id, _) | Self::Fold(_, id, _) | Self::Post(_, id) => *id = to(*id),
            Self::Spread(_, id) | Self::ColumnFold(_, id, _) | Self::Pack(_, id) => *id = to(*id),
        }
        op
    }
}

/// An operation, and the items it has values for.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    /// What it computes.
    pub op: Op,
    /// How many values it has.
    pub level: Level,
    /// Whose tensors those are. It is `None` at the run level and for constants.
    pub variant: Option<usize>,
}
