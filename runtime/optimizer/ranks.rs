//! A step that several ranks take together.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::error::bail;
use crate::runtime::device::Stream;
use crate::runtime::device::memory::Memory;
use crate::runtime::exec::Collective;
use crate::runtime::layout::waves::Message;
use crate::runtime::layout::workspace::Workspace;
use crate::{Error, ErrorKind, Result};

/// The caller's reduction.
pub(crate) type Reduce =
    dyn Fn(&mut Partials<'_>) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

/// The caller's all-to-all.
pub(crate) type AllToAll =
    dyn Fn(&mut Transfers<'_>) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync;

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

/// Bytes that are to pass between this rank and the others, itself included. They lie on the optimizer's device, or
/// with `step.offload` on the host. See [`OptimizerBuilder::all_to_all`](crate::OptimizerBuilder::all_to_all).
///
/// What one rank sends to another has the same lengths, in the same order, as what that one receives from it.
pub struct Transfers<'a> {
    memory: &'a mut Memory,
    /// Where the messages' offsets start in it.
    arena: usize,
    sends: &'a [Message],
    receives: &'a [Message],
    stream: Stream,
}

impl Transfers<'_> {
    fn addresses(&self, messages: &[Message]) -> impl Iterator<Item = (usize, Range<u64>)> {
        let address = |offset: usize| self.memory.address() + (self.arena + offset) as u64;
        messages.iter().map(move |Message { rank, bytes }| (*rank, address(bytes.start)..address(bytes.end)))
    }

    /// Each rank to send to, with the addresses of the bytes. A rank may occur several times, or not at all.
    pub fn sends(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.addresses(self.sends)
    }

    /// The same for the bytes to receive.
    pub fn receives(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.addresses(self.receives)
    }

    /// The step's `CUstream`, which a transfer in place must be ordered on. It is 0 on the CPU.
    pub fn stream(&self) -> usize {
        self.stream
    }

    /// Copies all that goes to one rank to the host. On a GPU that waits for it.
    pub fn read(&self, to: usize) -> Result<Vec<u8>> {
        let own = self.sends.iter().filter(|message| message.rank == to);
        let parts = own.map(|Message { bytes, .. }| self.memory.read(self.arena + bytes.start, bytes.len()));
        Ok(parts.collect::<Result<Vec<Vec<u8>>>>()?.concat())
    }

    /// Takes in what one rank has [read](Self::read) for this one.
    pub fn write(&mut self, from: usize, mut received: &[u8]) -> Result<()> {
        let own = || self.receives.iter().filter(|message| message.rank == from).map(|message| &message.bytes);
        let expected: usize = own().map(|bytes| bytes.len()).sum();
        if received.len() != expected {
            bail!(Usage, "rank {from} has {expected} bytes for this one, and {} were given", received.len());
        }
        own().try_for_each(|bytes| {
            self.memory.write(
                self.arena + bytes.start,
                received.split_off(..bytes.len()).unwrap_or_default(),
                self.stream,
            )
        })
    }
}

impl fmt::Debug for Transfers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Transfers({} sends, {} receives)", self.sends.len(), self.receives.len())
    }
}

/// The caller's all-to-all, if it has given one.
#[derive(Clone, Default)]
pub(crate) struct Courier(pub Option<Arc<AllToAll>>);

impl fmt::Debug for Courier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Courier")
    }
}

/// This rank's number, the count of ranks, and the caller's collectives.
#[derive(Clone)]
pub(crate) struct Ranks {
    pub own: usize,
    pub count: usize,
    pub reduce: Arc<Reduce>,
    pub all_to_all: Courier,
}

impl Ranks {
    /// Has the caller carry out a collective on a workspace.
    pub fn run(&self, collective: Collective<'_>, workspace: &mut Workspace, stream: Stream) -> Result<()> {
        let (what, result) = match collective {
            Collective::Sum(stretch) => {
                let bytes = workspace.shared(stretch);
                ("sum over", (self.reduce)(&mut Partials { memory: &mut workspace.memory, bytes, stream }))
            }
            Collective::AllToAll(sends, receives) => {
                let all_to_all = self.all_to_all.0.as_ref().expect("the builder has required it");
                let arena = workspace.offset(workspace.waves.address);
                (
                    "all-to-all of",
                    all_to_all(&mut Transfers { memory: &mut workspace.memory, arena, sends, receives, stream }),
                )
            }
        };
        result.map_err(|cause| Error::new(ErrorKind::Io, format!("the {what} the ranks failed: {cause}")))
    }
}

impl fmt::Debug for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.own, self.count)
    }
}
