//! A graph, together with the memory it works on and what it writes there.

use super::{DType, Domain, Format, Graph, Id, Level, MatrixOp, Op};

macro_rules! variables {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)+) => {
        /// The run's own variables, which come first in [`Program::variables`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Var { $($(#[$doc])* $variant,)+ }

        impl Var {
            /// Their names, in order. Checkpoints store them under these.
            pub const NAMES: &[&str] = &[$($name),+];
        }
    };
}

variables! {
    /// The loss scale for the next backward pass.
    Scale = "scale",
    /// Applied steps since the scale last grew or overflowed.
    Growth = "growth_count",
    /// Overflows since the last applied step.
    Overflows = "overflow_streak",
    /// The clock.
    Step = "step",
    /// Applied steps.
    Applied = "applied",
    /// What the clock read in the last applied step. Resets up to there are done.
    Settled = "settled",
    /// The [`Outcome`] of the last call.
    Outcome = "outcome",
    /// Skipped steps.
    Skipped = "skipped_total",
    /// Calls since the last applied step or stall.
    Streak = "skip_streak",
    /// How often the streak has reached `max_skips`.
    Stalls = "stalls",
    /// The outcome of the call that stalled last.
    StallOutcome = "stall_outcome",
    /// The scale after that call.
    StallScale = "stall_scale",
    /// The offender of that call.
    StallOffender = "stall_offender",
    /// One more than the index of the last skip's first non-finite tensor; 0 if it had none.
    Offender = "offender",
    /// The last call's gradient norm.
    Norm = "grad_norm",
    /// The first tensor's learning rate in the last applied step.
    Lr = "lr",
    /// Whether the last call made a reset.
    Reset = "reset",
    /// Calls of any outcome.
    Calls = "calls",
    /// Whether the last call was skipped.
    WasSkipped = "skipped",
    /// The scale that the last call's gradients had.
    UsedScale = "used_scale",
}

/// The variables that the host warns of when they leave 0. They come last in [`Program::variables`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flag {
    /// One more than the index of the first tensor that was given a weight or a state that is not finite.
    Diverged,
    /// Whether the last call was applied with a factor of 0, after the schedule's last step.
    Ended,
}

impl Flag {
    /// All of them, in order.
    pub const ALL: [Self; 2] = [Self::Diverged, Self::Ended];
    /// Their names.
    pub const NAMES: [&str; 2] = ["diverged", "schedule_ended"];
    /// A step reports one word to the host: the count of stalls in these bits, and above them each flag's.
    pub const STALLS: u64 = (1 << 30) - 1;

    /// Its position among this many variables.
    pub fn index(self, variables: usize) -> usize {
        variables - Self::ALL.len() + self as usize
    }

    /// Its bit in the word that a step reports.
    pub fn bit(self) -> u64 {
        (Self::STALLS + 1) << self as u32
    }
}

/// How many earlier copies of the variables follow them in memory. Each call starts by copying them to
/// the one that [`Var::Calls`] gives, modulo this.
pub const HISTORY: usize = 1024;

/// How a call ended.
#[derive(Clone, Copy, Debug)]
pub enum Outcome {
    /// It updated the parameters.
    Applied,
    /// A gradient was not finite, or too large.
    Overflow,
    /// A rule skipped it.
    Vetoed,
    /// It had no gradient.
    Idle,
}

impl Outcome {
    /// Its value in a variable.
    pub fn code(self) -> f64 {
        (self as u8).into()
    }
}

/// A number that every tensor has, in eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorField {
    /// Its update count, as an i64. The others are f64.
    Count,
    /// The norm of its gradient in the last call.
    Norm,
    /// The bits of the f32 above which a magnitude reset keeps an element.
    Threshold,
    /// The weight of the next digit in the search for that threshold; 0 outside a search.
    Digit,
    /// One of the values that the first half of a released step leaves for the second.
    Carried(usize),
}

impl TensorField {
    /// How many every plan has.
    pub const COUNT: usize = Self::Carried(0).index();

    /// Its position among a tensor's fields.
    pub const fn index(self) -> usize {
        match self {
            Self::Count => 0,
            Self::Norm => 1,
            Self::Threshold => 2,
            Self::Digit => 3,
            Self::Carried(n) => 4 + n,
        }
    }
}

/// Memory that a tensor has one entry of for each item of a level.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Array {
    /// What checkpoints call it.
    pub name: String,
    /// What it has entries for.
    pub level: Level,
    /// How they are stored. Above element level that is always f32.
    pub format: Format,
    /// What it is for.
    pub role: Role,
}

/// What an [`Array`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The parameter or its gradient, which belong to the caller.
    Model,
    /// State of the optimizer's rule. Only this is reset.
    OptimizerState,
    /// State of the clip's rule.
    ClipState,
    /// Whether the clip's state has had its start value.
    ClipStarted,
    /// A baseline's fp32 copy of the weights.
    MasterCopy,
    /// A baseline's intermediate result.
    Temporary,
    /// The weights that a preview has worked out. It has a main part only.
    Preview,
    /// A value of each column, for elements to use.
    Spread,
    /// For a reduction over columns, an f64 for each column in each strip, which is a job's rows within one block.
    Partials,
    /// An operand or a result of a product. It lasts for one wave.
    Matrix(Domain),
}

impl Role {
    /// Whether such an array is scratch memory, which no checkpoint or framework holds.
    pub fn is_scratch(self) -> bool {
        matches!(self, Self::Spread | Self::Partials | Self::Matrix(_))
    }
}

impl Array {
    /// The index of the parameter in [`Variant::arrays`].
    pub const PARAM: usize = 0;
    /// The index of the gradient.
    pub const GRAD: usize = 1;

    /// An array with an entry for each element.
    pub fn of_elements(name: impl Into<String>, format: Format, role: Role) -> Self {
        Self { name: name.into(), level: Level::Element, format, role }
    }
}

/// A value for each element of an array.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Store {
    /// The array.
    pub array: usize,
    /// The value.
    pub value: Id,
    /// A tensor-level key for the random bits, if the array's format takes any.
    pub key: Option<Id>,
    /// Whether the state starts from an infinity, so that in fp32 only a NaN is a sign of divergence.
    pub may_be_infinite: bool,
}

impl Store {
    /// The largest magnitude that is no sign of divergence, for an array of this format.
    pub fn limit(&self, format: Format) -> f32 {
        if self.may_be_infinite && format == Format::F32 { f32::INFINITY } else { format.largest() }
    }
}

/// When an [`Update`] happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// In the last pass of an ordinary step.
    Step,
    /// In the last pass, but seldom, so that its bytes are not counted.
    Seldom,
    /// Baselines only: before anything else, and seldom. Later reads see what it stored.
    Before,
    /// Baselines only: in a pass after the last. Its reads see what the step stored.
    After,
}

/// Has an update set [`Flag::Diverged`] if it stores a value above its [limit](Store::limit), or NaN.
/// Of the tensors that do so in one step, the flag names the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DivergenceCheck<T> {
    /// The flag before the step. If that is not 0, it stays.
    pub earlier: T,
    /// Whether the new state above element level is finite. If not, the tensor has diverged too.
    pub sound: T,
}

impl<T> DivergenceCheck<T> {
    /// The same with other operands.
    pub fn map<U>(self, mut to: impl FnMut(T) -> U) -> DivergenceCheck<U> {
        DivergenceCheck { earlier: to(self.earlier), sound: to(self.sound) }
    }
}

/// Element-level stores that happen together or not at all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Update {
    /// When.
    pub turn: Turn,
    /// For which tensors. The guards of a variant's `Step` and `Seldom` updates exclude each other.
    pub guard: Id,
    /// What.
    pub stores: Vec<Store>,
    /// The check of what it stores.
    pub watch: Option<DivergenceCheck<Id>>,
}

/// The code for tensors that share a rule, a kind of block and their formats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variant {
    /// A description for people, made of checked identifiers only.
    pub label: String,
    /// The level of its blocks.
    pub block: Level,
    /// Whether a tensor's blocks differ in their rows.
    pub is_uneven: bool,
    /// The parameter, the gradient, then the state.
    pub arrays: Vec<Array>,
    /// What it stores at element level.
    pub updates: Vec<Update>,
}

/// A checked step. Only the front end makes one.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Program {
    /// All values. Every [`Op::Write`](super::Op::Write) in it takes effect.
    pub graph: Graph,
    /// The kinds of tensor.
    pub variants: Vec<Variant>,
    /// The names of the run's variables: [`Var`], the rules' run-level state and reports, a
    /// [restart](Self::RESTART) for each such state, and [`Flag`].
    pub variables: Vec<String>,
    /// Whether to fuse. If not, reductions run as early as they can.
    pub fused: bool,
    /// Under gradient release, what the planner needs to cut the step in two.
    pub verdicts: Option<Verdicts>,
}

/// The verdicts of a step in which each tensor has its own.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdicts {
    /// Whether any tensor is updated.
    pub applied: Id,
    /// For each variant, whether a tensor is.
    pub updated: Vec<Id>,
}

impl Program {
    /// The prefix of the variables that hold reports.
    pub const REPORT: &str = "report.";

    /// Before a run-level state's name, the variable that the host sets to 1 to have it start afresh.
    pub const RESTART: &str = "restart.";

    /// The state that a variable restarts, if it is one of those.
    pub fn restarted<'a>(variables: &[String], name: &'a str) -> Option<&'a str> {
        let is_state = |state: &&str| state.contains('.') && variables.iter().any(|known| known == state);
        name.strip_prefix(Self::RESTART).filter(is_state)
    }

    /// The same step in a rewritten graph, in which each of its nodes has become one of `moved`.
    pub fn moved_to(&self, graph: Graph, moved: &[Id]) -> Self {
        let variant = |variant: &Variant| Variant {
            updates: variant.updates.iter().map(|update| update.map(|id| moved[id.index()])).collect(),
            ..variant.clone()
        };
        let (variants, variables) = (self.variants.iter().map(variant).collect(), self.variables.clone());
        let verdicts = self.verdicts.as_ref().map(|Verdicts { applied, updated }| Verdicts {
            applied: moved[applied.index()],
            updated: updated.iter().map(|id| moved[id.index()]).collect(),
        });
        Self { graph, variants, variables, fused: self.fused, verdicts }
    }

    /// The variant and the operands' type of each product that reaches memory.
    pub fn multiplies(&self) -> impl Iterator<Item = (usize, DType)> {
        self.graph.ancestors(self.outputs(), |_| true).into_iter().filter_map(|id| match self.graph[id].op {
            Op::Matrix(MatrixOp::Product(product), ..) => Some((self.graph[id].variant?, product.operands)),
            _ => None,
        })
    }

    /// The nodes whose values reach memory, and those that decide whether they do.
    pub fn outputs(&self) -> Vec<Id> {
        let writes = self.graph.ids().filter(|&id| matches!(self.graph[id].op, Op::Write(..)));
        writes.chain(self.variants.iter().flat_map(|v| &v.updates).flat_map(Update::operands)).collect()
    }
}

impl Update {
    /// The nodes it refers to.
    pub fn operands(&self) -> impl Iterator<Item = Id> + '_ {
        let watched = self.watch.into_iter().flat_map(|watch| [watch.earlier, watch.sound]);
        self.stores.iter().flat_map(|store| [Some(store.value), store.key]).flatten().chain([self.guard]).chain(watched)
    }

    /// The same update from other nodes.
    pub fn map(&self, to: impl Fn(Id) -> Id) -> Self {
        let store = |s: &Store| Store { value: to(s.value), key: s.key.map(&to), ..*s };
        let watch = self.watch.map(|watch| watch.map(&to));
        Self { turn: self.turn, guard: to(self.guard), stores: self.stores.iter().map(store).collect(), watch }
    }
}

/// How much of a step is fused. Anything less than all of it is a baseline for benchmarks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Fusion {
    /// As few passes as the reductions allow.
    #[default]
    Fused,
    /// One pass each for the cast, the unscale and check, the norm, the clip, the update and the
    /// cast back, with master weights in a copy of their own.
    Staged,
    /// As `Staged`, with one pass for each operation.
    PerOp,
}
