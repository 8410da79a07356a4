//! Memory that a framework allocates on the optimizer's behalf.

use std::fmt;
use std::sync::Arc;

/// The buffers that a step asks a framework for.
#[derive(Clone, Copy, Debug)]
pub enum Allocation {
    /// Tables, fields and scratch. It must be zeroed.
    Tables,
    /// The run's variables and their history, which the framework fills.
    Variables,
    /// What stands in for a gradient that this rank lacks. It must be zeroed, and is asked for when first needed.
    Zeros,
}

/// Given a buffer and its size in bytes, returns its address on the optimizer's device, or `None` if that fails.
#[derive(Clone)]
pub struct ExternalAllocator(pub Arc<dyn Fn(Allocation, usize) -> Option<u64> + Send + Sync>);

impl fmt::Debug for ExternalAllocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ExternalAllocator")
    }
}
