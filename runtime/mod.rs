//! Runs plans: devices and their memory, the optimizer, checkpoints, and the tools that check and
//! time a step.

pub mod bench;
mod builder;
mod checkpoint;
pub mod compare;
pub mod cpu;
pub mod cuda;
mod device;
pub mod files;
pub mod geometry;
pub mod hosted;
mod memory;
mod optimizer;
mod param;
mod ranks;
mod reference;
mod resume;
mod state;
mod stats;
pub mod trial;
pub mod verify;
mod view;
mod workspace;

pub use builder::{Engine, OptimizerBuilder, Options};
pub use checkpoint::Checkpoint;
pub use device::{Buffer, Device, Element};
pub use optimizer::Optimizer;
pub use param::{Param, RawParam};
pub use ranks::Partials;
pub use stats::Stats;

use std::ops::Range;

use self::workspace::Frame;
use crate::Result;
use crate::compiler::plan::Offset;

/// A CUDA stream's handle. 0 is the default stream, and the only value on the CPU.
type Stream = usize;

/// Adds a stretch of the shared buffer over all ranks.
type Exchange<'a> = &'a mut dyn FnMut(&Range<Offset>) -> Result<()>;

/// A plan, made ready for one way of running it.
trait Executor: Send + Sync {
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
