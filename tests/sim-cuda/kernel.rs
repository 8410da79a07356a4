//! A decoded kernel: flat instructions over numbered registers, with every call inlined.

use crate::arithmetic::Function;
use crate::opcode::{Space, Type};

/// One register across the 32 lanes of a warp.
pub type Row = [u64; 32];

/// The lanes of a mask, lowest first.
#[inline]
pub fn lanes(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize & 31);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

/// The registers that a launch fills in. They are numbered from 0, in this order.
pub const SPECIAL: [&str; 6] = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%laneid", "%warpid"];

#[derive(Clone, Copy)]
pub enum Source {
    Register(u32),
    Constant(u32),
}

/// The first constant of every kernel.
pub const ZERO: Source = Source::Constant(0);

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub max_threads: u32,
    pub code: Vec<Instruction>,
    /// The instruction at each label.
    pub labels: Vec<usize>,
    pub registers: u32,
    pub constants: Vec<Row>,
    /// Everything with an address outside global memory. The first `parameters` are the kernel's parameters.
    pub variables: Vec<Variable>,
    pub parameters: usize,
    /// The first contents of [`Home::Launch`].
    pub image: Vec<u8>,
    pub block_bytes: usize,
    pub thread_bytes: usize,
}

pub struct Variable {
    pub name: String,
    pub space: Space,
    pub home: Home,
    pub offset: usize,
    pub size: usize,
}

/// What has its own copy of a variable.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    /// Read-only: kernel parameters and constants.
    Launch,
    Block,
    Thread,
}

pub struct Instruction {
    pub operation: Operation,
    /// A predicate, and the value for which the instruction runs.
    pub guard: Option<(Source, bool)>,
    pub line: u32,
    /// Of the diverged parts of a warp, the one at the lowest rank runs first, so that they meet again early.
    pub rank: u32,
}

pub enum Operation {
    Compute {
        function: Function,
        to: u32,
        from: [Source; 4],
    },
    /// A load `polls` if it can see another thread's store, so that a loop can wait on it.
    Load {
        access: Access,
        to: Vec<u32>,
        polls: bool,
    },
    Store {
        access: Access,
        from: Vec<Source>,
    },
    Atomic {
        access: Access,
        function: Function,
        to: u32,
        from: [Source; 2],
    },
    Branch {
        label: usize,
    },
    Switch {
        index: Source,
        labels: Vec<usize>,
    },
    /// Waits for the block. If `aligned`, all its threads must wait at this one instruction.
    Barrier {
        aligned: bool,
        reduce: Option<(Vote, u32, Source)>,
    },
    /// Waits for the lanes in `members`.
    Collective {
        members: Source,
        exchange: Exchange,
    },
    Exit,
    Trap,
}

pub struct Access {
    /// The state space, or nothing for a generic address.
    pub space: Option<Space>,
    pub base: Source,
    pub offset: u64,
    pub ty: Type,
    /// The size of all the elements together.
    pub bytes: usize,
}

pub enum Exchange {
    Nothing,
    Shuffle { mode: Shuffle, to: u32, in_range: u32, value: Source, lane: Source, clamp: Source },
    Vote { vote: Vote, to: u32, predicate: Source },
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub enum Vote {
    All,
    Any,
    Count,
    Ballot,
}

impl Vote {
    /// The outcome for a warp or a block, from masks of the lanes that voted for and against in each warp.
    pub fn outcome(self, mut ballots: impl Iterator<Item = (u32, u32)>) -> u64 {
        match self {
            Self::All => ballots.all(|(_, against)| against == 0).into(),
            Self::Any => ballots.any(|(yes, _)| yes != 0).into(),
            Self::Count => ballots.map(|(yes, _)| u64::from(yes.count_ones())).sum(),
            Self::Ballot => ballots.map(|(yes, _)| u64::from(yes)).sum(),
        }
    }
}

impl Kernel {
    /// Ranks the instructions in reverse postorder, which puts a join after both its arms wherever the compiler laid
    /// them out. The successor that is further down is visited first, which tends to put a loop's exit after its body.
    pub fn rank(&mut self) {
        let mut seen = vec![false; self.code.len()];
        let mut rank = self.code.len() as u32;
        let mut stack = vec![(0, false)];
        while let Some((pc, finished)) = stack.pop() {
            if finished {
                rank -= 1;
                self.code[pc].rank = rank;
            } else if !std::mem::replace(&mut seen[pc], true) {
                let mut next = match &self.code[pc].operation {
                    Operation::Branch { label } => vec![self.labels[*label]],
                    Operation::Switch { labels, .. } => labels.iter().map(|&label| self.labels[label]).collect(),
                    Operation::Exit | Operation::Trap => vec![],
                    _ => vec![pc + 1],
                };
                next.extend(self.code[pc].guard.map(|_| pc + 1));
                next.sort_by_key(|&pc| match self.code[pc] {
                    Instruction { operation: Operation::Branch { label }, guard: None, .. } => self.labels[label],
                    _ => pc,
                });
                stack.push((pc, true));
                stack.extend(next.into_iter().map(|pc| (pc, false)));
            }
        }
    }
}
