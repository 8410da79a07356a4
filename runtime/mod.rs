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
mod memory;
mod optimizer;
mod param;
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
pub use stats::Stats;

use self::workspace::Frame;
use crate::Result;

/// A CUDA stream's handle. 0 is the default stream, and the only value on the CPU.
type Stream = usize;

/// A plan, made ready for one way of running it.
trait Executor: Send + Sync {
    /// Runs the plan once, or queues that. `grads` has an address for each tensor, or 0.
    ///
    /// Returns how many stalls there are known to have been, which on a GPU is old news.
    ///
    /// # Safety
    ///
    /// The frame must be that of a live workspace made for this plan on this executor's device. Its
    /// parameters and the gradients must have their tensors' types and sizes, must not overlap, and
    /// must be left alone until the work has ended.
    unsafe fn run(&mut self, frame: &Frame, grads: &[u64], stream: Stream) -> Result<u64>;
}
