//! The planner: cuts a program into passes over the elements and sweeps over the coarser levels.
//!
//! # Meaning
//!
//! The phases of a [`Plan`] run in order, and the items of one phase in any order. A tensor's
//! elements are cut into *pieces*, none of which crosses an item of a level that its variant uses,
//! so every coarser value is constant within a piece. Each value above element level is computed
//! once, and later phases find it in a *cell* of f64 scratch memory. Element-level values are
//! computed again by each pass that needs them.
//!
//! A plan with matrix products ends in *waves*. Each is a run of tensors whose matrices fit in scratch memory together.
//! A block's pieces also share out any square matrix of that block, so passes and sweeps need nothing new for those.
//!
//! In a sharded plan a rank has the pieces of its own shards, and every item of the coarser levels.
//! Reductions of elements go through a *shared buffer*, of which an exchange adds a stretch over the
//! ranks. So each rank computes the same values above element level, wherever the shards are cut.

mod describe;
mod emit;
mod exchange;
mod factor;
mod fuse;
mod halves;
mod hoist;
mod place;
mod prune;
mod schedule;
mod scratch;
mod staging;
mod unfuse;

pub use exchange::{Offset, Slots};
pub use place::{Location, Need, assign};

use std::collections::BTreeSet;
use std::ops::Range;

use super::ir::{
    Array, Cover, Dim, DivergenceCheck, Domain, Fusion, Input, Level, MatrixOp, PerLevel, Place, Prim, Product,
    Program, Reduction, Role, Variant, is_wide,
};

/// A value above element level that a phase does not compute itself.
#[derive(Clone, Copy, Debug)]
pub enum ScalarOperand {
    /// A constant.
    Const(f64),
    /// A value given by the host.
    Input(Input),
    /// A numbered cell of the enclosing item of that level.
    Cell(Level, usize),
}

/// Equal operands are merged, so constants are compared by their bits: 0 must not stand in for -0.
impl PartialEq for ScalarOperand {
    fn eq(&self, other: &Self) -> bool {
        match (*self, *other) {
            (Self::Const(a), Self::Const(b)) => a.to_bits() == b.to_bits(),
            (Self::Input(a), Self::Input(b)) => a == b,
            (Self::Cell(a, m), Self::Cell(b, n)) => (a, m) == (b, n),
            _ => false,
        }
    }
}

/// An operation and, where the rule gave its result one, a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Named<T> {
    /// The operation.
    pub op: T,
    /// The name, which need not be an identifier.
    pub name: Option<String>,
}

/// An instruction of a sweep, in f64. Operands are the positions of earlier instructions.
#[derive(Clone, Debug, PartialEq)]
pub enum Scalar {
    /// Fetches a value.
    Get(ScalarOperand),
    /// Reads the item's lasting memory.
    Read(Place),
    /// Reduces a cell of the item's children at a finer level. The children at element level are
    /// pieces, of which a tensor that is not covered has none.
    Gather(Reduction, Level, usize, Cover),
    /// Reduces a column's entries in an array of [partial results](Role::Partials).
    GatherStrips(Reduction, usize, Cover),
    /// One of the sizes of the item's block, or of a tensor's first.
    Size(Dim),
    /// Puts a column's value in an array, for passes to load.
    Spread(usize, usize),
    /// Arithmetic.
    Apply(Prim, Vec<usize>),
    /// Puts a value in a cell of the item.
    Save(usize, usize),
    /// Writes the item's lasting memory.
    Write(Place, usize),
    /// Puts a value in the item's slot of the shared buffer, and 0 in any others.
    Post(Slots, usize),
    /// Reads the item's one slot, or the largest magnitude in several.
    Collect(Slots),
}

/// An operand in a loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arg {
    /// The result of an earlier instruction.
    Value(usize),
    /// One of [`Loop::uniforms`].
    Uniform(usize),
}

/// An instruction of a loop, in f32.
#[derive(Clone, Debug, PartialEq)]
pub enum Instr {
    /// Decodes an array's entry for the element, or for its column.
    Load(usize),
    /// A number in `[0, 1)` from one of [`Loop::keys`].
    Noise(usize),
    /// Arithmetic.
    Apply(Prim, Vec<Arg>),
}

impl Instr {
    /// The earlier instructions that it uses.
    pub fn values(&self) -> Vec<usize> {
        let Self::Apply(_, args) = self else { return vec![] };
        args.iter().filter_map(|arg| if let Arg::Value(value) = arg { Some(*value) } else { None }).collect()
    }
}

/// Where a pass leaves its part of a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partial {
    /// In one of the piece's cells.
    Cell(usize),
    /// In an array of [partial results](Role::Partials), with an entry for each column.
    Strips(usize),
}

/// Reduces a value over a piece, or over each column of a strip.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Fold {
    /// How.
    pub kind: Reduction,
    /// The instruction.
    pub value: usize,
    /// Where to.
    pub into: Partial,
    /// Whether the value is an fp16, so that f32 holds the sum of its squares.
    pub narrow: bool,
}

/// Encodes a value into an array. It is never a bare load, so stores can be made in any order.
#[derive(Clone, Debug, PartialEq)]
pub struct Put {
    /// The array.
    pub array: usize,
    /// The instruction.
    pub value: usize,
    /// One of [`Loop::keys`], if the array's format takes random bits.
    pub key: Option<usize>,
    /// The largest magnitude that passes the loop's watch, if that has to look. A value that is not finite may show
    /// in another put anyway.
    pub limit: Option<f32>,
}

/// Straight-line code for each element of a piece. All loads come before all stores.
#[derive(Clone, Debug, PartialEq)]
pub struct Loop {
    /// It runs for the tensors where this is not 0.
    pub guard: ScalarOperand,
    /// The elements that it runs over.
    pub domain: Domain,
    /// Whether an ordinary step leaves it out.
    pub seldom: bool,
    /// Values rounded to f32 once for the piece.
    pub uniforms: Vec<Named<ScalarOperand>>,
    /// Values taken as u32 once for the piece.
    pub keys: Vec<ScalarOperand>,
    /// The code.
    pub instrs: Vec<Named<Instr>>,
    /// Its reductions.
    pub folds: Vec<Fold>,
    /// Its stores.
    pub puts: Vec<Put>,
    /// The check of what it stores.
    pub watch: Option<DivergenceCheck<ScalarOperand>>,
}

impl Loop {
    /// The uniform that an instruction multiplies by, if that may need [splitting](super::ir::split_factor).
    pub fn factor(&self, instr: &Instr) -> Option<usize> {
        let Instr::Apply(Prim::Mul | Prim::Fma, args) = instr else { return None };
        let Arg::Uniform(uniform) = args[1] else { return None };
        (!matches!(self.uniforms[uniform].op, ScalarOperand::Const(value) if !is_wide(value))).then_some(uniform)
    }

    /// All such uniforms, each once.
    pub fn factors(&self) -> Vec<usize> {
        let factors: BTreeSet<usize> = self.instrs.iter().filter_map(|instr| self.factor(&instr.op)).collect();
        factors.into_iter().collect()
    }

    /// The arrays that it loads.
    pub fn loads(&self) -> impl Iterator<Item = usize> + '_ {
        self.instrs.iter().filter_map(|instr| if let Instr::Load(array) = instr.op { Some(array) } else { None })
    }

    /// The arrays that it stores.
    pub fn stores(&self) -> impl Iterator<Item = usize> + '_ {
        self.puts.iter().map(|put| put.array)
    }

    /// The arrays that it loads or stores, each once.
    pub fn arrays(&self) -> Vec<usize> {
        self.loads().chain(self.stores().filter(|array| self.loads().all(|load| load != *array))).collect()
    }
}

/// Work on whole blocks, in arrays of [matrices](Role::Matrix).
#[derive(Clone, Debug, PartialEq)]
pub enum MatrixStep {
    /// Sets an array from others.
    Compute(MatrixOp, usize, Vec<usize>),
    /// Brings the ranks' rows of each block to the rank that multiplies it.
    Gather(usize),
    /// Takes them back.
    Scatter(usize),
}

/// One variant's steps in a phase of products.
#[derive(Clone, Debug, PartialEq)]
pub struct Products {
    /// Where this is 0, nothing reads the results. A back end may compute them all the same.
    pub guard: ScalarOperand,
    /// In order.
    pub steps: Vec<MatrixStep>,
}

/// Work that needs everything before it to have ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Phase {
    /// For each variant, the loops that run one after another on each piece.
    Pass(Vec<Vec<Loop>>),
    /// For each variant, the code for each item of a level. The run level has one body in all.
    Sweep(Level, Vec<Vec<Named<Scalar>>>),
    /// The caller adds this stretch of the shared buffer over all ranks.
    Exchange(Range<Offset>),
    /// The work on each variant's matrices. It occurs within waves only.
    Products(Vec<Products>),
    /// These phases run on one wave's tensors, then on the next's. It is a plan's last phase.
    Waves(Vec<Phase>),
}

/// The memory of one variant.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// A description for people.
    pub label: String,
    /// The program's arrays, then any scratch or temporary ones.
    pub arrays: Vec<Array>,
    /// Which levels it has values at.
    pub uses: PerLevel<bool>,
    /// Whether it needs the table of where each block starts.
    pub has_extents: bool,
}

impl Layout {
    fn new(variant: &Variant) -> Self {
        let mut uses = PerLevel::default();
        variant.arrays.iter().for_each(|array| uses[array.level as usize] = true);
        Self { label: variant.label.clone(), arrays: variant.arrays.clone(), uses, has_extents: false }
    }

    /// Its arrays of matrices, each with its index and its domain.
    pub fn matrices(&self) -> impl Iterator<Item = (usize, &Array, Domain)> {
        self.arrays.iter().enumerate().filter_map(|(n, array)| {
            if let Role::Matrix(domain) = array.role { Some((n, array, domain)) } else { None }
        })
    }
}

/// Everything that a back end needs. Only the planner makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Plan {
    /// The work.
    pub phases: Vec<Phase>,
    /// The memory of each variant.
    pub layouts: Vec<Layout>,
    /// How many cells an item of each level has.
    pub cells: PerLevel<usize>,
    /// How many fields a tensor has.
    pub fields: usize,
    /// The names of the run's variables.
    pub variables: Vec<String>,
}

impl Plan {
    /// Plans a program that was lowered with the same `fusion`.
    pub fn new(program: &Program, fusion: Fusion) -> Self {
        let mut plan = Self::for_ranks(program, None);
        if fusion == Fusion::PerOp {
            unfuse::split_loops(&mut plan);
        }
        plan
    }

    /// Plans a fused program, sharded if there is a number of ranks.
    pub fn for_ranks(program: &Program, ranks: Option<usize>) -> Self {
        Self::in_layouts(program, ranks, program.variants.iter().map(Layout::new).collect())
    }

    /// The same in the memory of another plan of these variants, to which it adds any arrays that it lacks.
    pub fn in_layouts(program: &Program, ranks: Option<usize>, layouts: Vec<Layout>) -> Self {
        Self::of_hoisted(hoist::hoist(program, ranks.is_some()), ranks, layouts)
    }

    /// The same for the two halves of a step under gradient release. The second has all the first's arrays.
    pub fn halves(program: &Program, ranks: Option<usize>, layouts: Vec<Layout>) -> Option<[Self; 2]> {
        let program = program.verdicts.is_some().then(|| hoist::hoist(program, ranks.is_some()))?;
        let [first, second] = halves::halves(&program, program.verdicts.as_ref()?);
        let first = Self::of_hoisted(first, ranks, layouts);
        let second = Self::of_hoisted(second, ranks, first.layouts.clone());
        Some([first, second])
    }

    fn of_hoisted(program: Program, ranks: Option<usize>, layouts: Vec<Layout>) -> Self {
        let program = fuse::fuse(program);
        emit::emit(&program, &schedule::schedule(&program), ranks, layouts)
    }

    /// The phases of each wave, if it has waves.
    pub fn wave(&self) -> Option<&[Phase]> {
        if let Some(Phase::Waves(phases)) = self.phases.last() { Some(phases) } else { None }
    }

    /// Its phases, and after them those of a wave.
    pub fn all_phases(&self) -> impl Iterator<Item = &Phase> {
        self.phases.iter().chain(self.wave().unwrap_or_default())
    }

    /// The products of a variant.
    pub fn products(&self, variant: usize) -> impl Iterator<Item = &Product> {
        let steps = self.all_phases().flat_map(move |phase| {
            if let Phase::Products(variants) = phase { &variants[variant].steps[..] } else { &[] }
        });
        steps.filter_map(|step| {
            if let MatrixStep::Compute(MatrixOp::Product(product), ..) = step { Some(product) } else { None }
        })
    }

    /// Whether any variant needs the table of where each block starts.
    pub fn has_extents(&self) -> bool {
        self.layouts.iter().any(|layout| layout.has_extents)
    }

    /// Whether any variant has values for columns.
    pub fn has_columns(&self) -> bool {
        self.layouts.iter().any(|layout| layout.uses[Level::Column as usize])
    }

    /// The stretches of the shared buffer that a step exchanges, in order.
    pub fn exchanges(&self) -> impl Iterator<Item = &Range<Offset>> {
        self.all_phases().filter_map(|phase| if let Phase::Exchange(stretch) = phase { Some(stretch) } else { None })
    }

    /// The passes.
    pub fn passes(&self) -> impl Iterator<Item = &Vec<Vec<Loop>>> {
        self.all_phases().filter_map(|phase| if let Phase::Pass(loops) = phase { Some(loops) } else { None })
    }

    /// Whether a sweep writes this place.
    pub fn writes(&self, place: Place) -> bool {
        let writes = |step: &Named<Scalar>| matches!(step.op, Scalar::Write(to, _) if to == place);
        self.all_phases().any(|phase| matches!(phase, Phase::Sweep(_, bodies) if bodies.iter().flatten().any(writes)))
    }

    /// The loops of a variant that an ordinary step runs.
    pub fn usual_loops(&self, variant: usize) -> impl Iterator<Item = &Loop> {
        self.passes().flat_map(move |pass| &pass[variant]).filter(|code| !code.seldom)
    }

    /// The bytes that an ordinary step moves for each element of a variant: those of arrays that a
    /// loop only reads, and all others.
    pub fn traffic(&self, variant: usize) -> [f64; 2] {
        let bytes = |array: usize| self.layouts[variant].arrays[array].format.bytes();
        let mut traffic = [0.0; 2];
        let has_elements = |&array: &usize| self.layouts[variant].arrays[array].level == Level::Element;
        for code in self.usual_loops(variant).filter(|code| code.domain == Domain::Block) {
            for array in code.loads().chain(code.stores()).filter(has_elements) {
                traffic[usize::from(code.stores().any(|stored| stored == array))] += bytes(array);
            }
        }
        traffic
    }

    /// The bytes that an ordinary step reads and writes for each element of a variant.
    pub fn bytes_moved(&self, variant: usize) -> f64 {
        self.traffic(variant).iter().sum()
    }

    /// The bytes held for each element of a variant, weight and gradient included.
    pub fn bytes_held(&self, variant: usize) -> f64 {
        let arrays = self.layouts[variant]
            .arrays
            .iter()
            .filter(|array| array.level == Level::Element && !array.role.is_scratch());
        arrays.map(|array| array.format.bytes()).sum()
    }

    /// The most arrays that a variant has.
    pub fn arrays(&self) -> usize {
        self.layouts.iter().map(|layout| layout.arrays.len()).max().unwrap_or(0)
    }
}
