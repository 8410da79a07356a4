//! A step that several ranks take together.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::error::bail;
use crate::runtime::device::Stream;
use crate::runtime::device::memory::Memory;
use crate::{Error, ErrorKind, Result};

/// The caller's reduction.
pub(crate) type Reduce =
    dyn Fn(&mut Partials<'_>) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

/// This rank's partial results: f64 values on the optimizer's device, or with `step.offload` on the host, which are to be replaced by their
/// sums over all ranks. See [`OptimizerBuilder::sharded`](crate::OptimizerBuilder::sharded).
pub struct Partials<'a> {
    memory: &'a mut Memory,
    bytes: Range<usize>,
    stream: Stream,
}

impl Partials<'_> {
    /// How many values there are. It is the same on every rank.
    pub fn len(&self) -> usize {
        self.bytes.len() / 8
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The address of the first, for a reduction in place.
    pub fn address(&self) -> u64 {
        self.memory.address() + self.bytes.start as u64
    }

    /// The step's `CUstream`, which such a reduction must be ordered on. It is 0 on the CPU.
    pub fn stream(&self) -> usize {
        self.stream
    }

    /// Copies the values to the host. On a GPU that waits for them.
    pub fn read(&self) -> Result<Vec<f64>> {
        self.memory.read(self.bytes.start, self.len())
    }

    /// Replaces the values.
    pub fn write(&mut self, sums: &[f64]) -> Result<()> {
        if sums.len() != self.len() {
            bail!(Usage, "there are {} partial results, and {} sums were given", self.len(), sums.len());
        }
        self.memory.write(self.bytes.start, sums, self.stream)
    }
}

impl fmt::Debug for Partials<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Partials({} values)", self.len())
    }
}

/// This rank's number, the count of ranks, and the caller's all-reduce.
#[derive(Clone)]
pub(crate) struct Ranks {
    pub own: usize,
    pub count: usize,
    pub reduce: Arc<Reduce>,
}

impl Ranks {
    /// Adds some bytes of a workspace over all ranks.
    pub fn add(&self, memory: &mut Memory, bytes: Range<usize>, stream: Stream) -> Result<()> {
        (self.reduce)(&mut Partials { memory, bytes, stream })
            .map_err(|cause| Error::new(ErrorKind::Io, format!("the sum over the ranks failed: {cause}")))
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.own, self.count)
    }
}
