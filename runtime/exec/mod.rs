//! Runs a plan: on the CPU, on a CUDA GPU, or in the reference evaluator that checks both.

pub mod cpu;
pub(super) mod cuda;
mod matrices;
pub(super) mod reference;
pub(super) mod view;

use std::ops::Range;

use super::device::Stream;
use super::device::isa::Isa;
use super::layout::waves::Message;
use crate::Result;
use crate::compiler::back::abi::Frame;
use crate::compiler::back::cuda::Tuning;
use crate::compiler::ir::Fusion;
use crate::compiler::plan::Offset;

/// What runs the step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ExecutorKind {
    /// The device's back end.
    #[default]
    Native,
    /// The CPU back end, with this instruction set.
    Cpu(Isa),
    /// The reference evaluator, with elements in f32.
    Reference32,
    /// The reference evaluator, with elements in f64.
    Reference64,
}

impl ExecutorKind {
    /// The instruction set of its work on the CPU. The reference evaluator has none.
    pub(super) fn isa(self) -> Option<Isa> {
        match self {
            Self::Native => Some(Isa::best()),
            Self::Cpu(isa) => Some(isa),
            Self::Reference32 | Self::Reference64 => None,
        }
    }
}

/// Ways of running a step that only tests and benchmarks need.
#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// What runs it.
    pub executor: ExecutorKind,
    /// How much of it is fused.
    pub fusion: Fusion,
    /// On CUDA, whether to launch one kernel for each phase.
    pub split: bool,
    /// On CUDA, sizes in place of those that suit the model.
    pub tuning: Option<Tuning>,
    /// On CUDA, the most blocks in a launch.
    pub max_blocks: Option<usize>,
    /// On CUDA, the blocks in the fused launch, even if the GPU cannot hold them.
    pub fused_blocks: Option<usize>,
}

/// Something that all ranks do together.
pub(crate) enum Collective<'a> {
    /// Adds a stretch of the shared buffer over them.
    Sum(&'a Range<Offset>),
    /// Sends the first parts of the arena, and receives the second.
    AllToAll(&'a [Message], &'a [Message]),
}

pub(super) type Exchange<'a> = &'a mut dyn FnMut(Collective<'_>) -> Result<()>;

/// A plan, made ready for one way of running it.
pub(super) trait Executor: Send + Sync {
    /// Runs the plan once, or queues that. `grads` has an address for each tensor, or 0.
    ///
    /// Returns the count of stalls, with the bit of each [`Flag`](crate::compiler::ir::Flag) that is not 0. On a
    /// GPU these are 32 calls old, which avoids a sync.
    ///
    /// # Safety
    ///
    /// The frame must be that of a live workspace made for this plan on this executor's device. Its
    /// parameters and the gradients must have their tensors' types and sizes, must not overlap, and
    /// must be left alone until the work has ended.
    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], stream: Stream, exchange: Exchange<'_>) -> Result<u64>;

    /// Sets how many host threads it runs on, if it runs on the host.
    fn set_threads(&mut self, _: usize) {}
}
