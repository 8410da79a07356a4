//! A decoded kernel: flat instructions over numbered registers, with every call inlined.

use std::collections::HashMap;

use crate::arithmetic::Function;
use crate::opcode::{Space, Type};

/// One register across the 32 lanes of a warp.
pub type Row = [u64; 32];
pub type Register = usize;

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

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub max_threads: u32,
    pub code: Vec<Instruction>,
    /// The instruction at each label.
    pub labels: Vec<usize>,
    pub registers: usize,
    /// The register that holds each literal and each variable's address.
    pub constants: HashMap<u64, Register>,
    /// Everything with an address outside global memory. The first `parameters` are the kernel's parameters.
    pub variables: Vec<Variable>,
    pub parameters: usize,
    /// The size of the variables in each [`Space`].
    pub bytes: [usize; 4],
}

pub struct Variable {
    pub name: String,
    pub space: Space,
    pub offset: usize,
    pub size: usize,
}

pub struct Instruction {
    pub operation: Operation,
    /// A predicate, and the value for which the instruction runs.
    pub guard: Option<(Register, bool)>,
    pub line: u32,
    /// Of the diverged parts of a warp, the one at the lowest rank runs first, so that they meet again early.
    pub rank: u32,
}

pub enum Operation {
    Compute { function: Function, to: Register, from: [Register; 4] },
    Memory(Access),
    Branch { label: usize },
    Barrier,
    Shuffle(Shuffle),
    Exit,
    Fail(u32, &'static str),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Use {
    Read,
    Write,
    Update,
}

/// A load, a store or an atomic.
pub struct Access {
    pub usage: Use,
    /// The state space, or nothing for a generic address.
    pub space: Option<Space>,
    /// A base and an offset.
    pub address: [Register; 2],
    pub ty: Type,
    /// The size of all the elements together.
    pub bytes: usize,
    pub to: Vec<Register>,
    pub from: Vec<Register>,
    /// Whether a load can see another thread's store, so that a loop can wait on it.
    pub polls: bool,
    /// What an atomic makes of the old value and `from`.
    pub update: Option<Function>,
}

pub struct Shuffle {
    /// The lane to read, if it is in range, given a lane, its operand, the segment mask and the segment's bound.
    pub source: fn(i32, i32, i32, i32) -> Option<i32>,
    /// The value, and whether its lane was in range.
    pub to: [Register; 2],
    /// The value, the lane operand, the clamp and the member mask.
    pub from: [Register; 4],
}

impl Kernel {
    pub fn new_register(&mut self) -> Register {
        self.registers += 1;
        self.registers - 1
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let register = self.constants.get(&value).copied().unwrap_or_else(|| self.new_register());
        *self.constants.entry(value).or_insert(register)
    }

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
                    Operation::Exit | Operation::Fail(..) => vec![],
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
