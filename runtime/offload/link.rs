//! The one interface for all that passes between the device and the host: copies, checksums, events and waits.

use std::fmt;
use std::sync::Arc;

use super::checksum::checksum;
use crate::Result;
use crate::runtime::device::Stream;

/// A stretch of memory.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Where it starts.
    pub address: u64,
    /// Its size in bytes.
    pub len: usize,
}

impl Span {
    /// # Safety
    ///
    /// It must be live host memory, which nothing writes meanwhile.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the caller's promise. An empty tensor may have no address.
        if self.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) } }
    }
}

/// A point in a [`Link`]'s queue.
pub trait Event: Send + Sync {
    /// Whether all that was queued before it has ended.
    fn has_happened(&self) -> Result<bool>;

    /// Blocks this thread until then.
    #[track_caller]
    fn wait(&self) -> Result<()>;
}

/// A queue of work on the device, which runs in order, but beside the caller's stream and at a time of its own.
///
/// # Safety
///
/// For each method: streams must be live, and memory must stay so until the work has ended. Host addresses must be
/// those of [pinned](crate::runtime::device::memory::Memory::pinned) memory.
#[allow(clippy::missing_safety_doc, reason = "the condition above holds for all of them")]
pub trait Link: Send + Sync + fmt::Debug {
    /// Makes later work in this queue wait for what the stream has now.
    #[track_caller]
    unsafe fn wait_for_stream(&self, stream: Stream) -> Result<()>;

    /// Makes the stream's later work wait for what this queue has now.
    #[track_caller]
    unsafe fn hold_stream(&self, stream: Stream) -> Result<()>;

    /// Queues a copy to the host.
    unsafe fn download(&self, to: u64, from: Span) -> Result<()>;

    /// Queues a copy to the device.
    unsafe fn upload(&self, to: Span, from: u64) -> Result<()>;

    /// Queues the [checksum] of each of these on the device, into a list of u64 on the host.
    unsafe fn checksums(&self, to: u64, spans: &[Span]) -> Result<()>;

    /// The present end of the queue.
    fn record(&self) -> Result<Arc<dyn Event>>;

    /// The worker thread calls this before each of its tasks, so that a test can delay it.
    fn before_task(&self) {}
}

/// The link to parameters that are in host memory themselves. Its work is done when a call returns.
#[derive(Debug)]
pub struct HostLink;

impl Event for HostLink {
    fn has_happened(&self) -> Result<bool> {
        Ok(true)
    }

    fn wait(&self) -> Result<()> {
        Ok(())
    }
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each has the promise of the trait's caller")]
impl Link for HostLink {
    unsafe fn wait_for_stream(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn hold_stream(&self, _: Stream) -> Result<()> {
        Ok(())
    }

    unsafe fn download(&self, to: u64, from: Span) -> Result<()> {
        unsafe { (to as *mut u8).copy_from_nonoverlapping(from.bytes().as_ptr(), from.len) };
        Ok(())
    }

    unsafe fn upload(&self, to: Span, from: u64) -> Result<()> {
        unsafe { self.download(to.address, Span { address: from, ..to }) }
    }

    unsafe fn checksums(&self, to: u64, spans: &[Span]) -> Result<()> {
        for (n, span) in spans.iter().enumerate() {
            unsafe { (to as *mut u64).add(n).write(checksum(span.bytes(), 0)) };
        }
        Ok(())
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(Self))
    }
}
