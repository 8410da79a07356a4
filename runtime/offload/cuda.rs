//! The link to a GPU: a stream of its own, so that copies overlap the model's kernels.

use std::fmt;
use std::sync::Arc;

use super::link::{Event, Link, Span};
use crate::Result;
use crate::compiler::back::cuda::CHECKSUM;
use crate::error::bail;
use crate::runtime::device::cuda::{Context, CudaEvent, CudaStream, Function, Module};
use crate::runtime::device::memory::Memory;
use crate::runtime::device::{Device, Stream};

const THREADS: usize = 256;
/// The bytes that a thread should have before a checksum takes a further block.
const PER_THREAD: usize = 128;

pub struct CudaLink {
    /// Where the checksums are added up. It comes first, because freeing it waits for the queued work.
    sums: Memory,
    context: Arc<Context>,
    stream: CudaStream,
    checksum: Function,
    most_blocks: usize,
}

impl CudaLink {
    /// A link that can take this many checksums at once.
    pub fn new(device: &Device, context: &Arc<Context>, checksums: usize) -> Result<Self> {
        let checksum = Module::new(context, CHECKSUM)?.function("checksum")?;
        Ok(Self {
            sums: Memory::new(device, 8 * checksums)?,
            context: context.clone(),
            stream: CudaStream::new(context)?,
            most_blocks: checksum.resident_blocks(THREADS)?.max(1),
            checksum,
        })
    }
}

impl Event for CudaEvent {
    fn has_happened(&self) -> Result<bool> {
        self.query()
    }

    fn wait(&self) -> Result<()> {
        self.synchronize()
    }
}

#[allow(clippy::undocumented_unsafe_blocks, reason = "each has the promise of the trait's caller")]
impl Link for CudaLink {
    unsafe fn wait_for_stream(&self, stream: Stream) -> Result<()> {
        if unsafe { self.context.is_capturing(stream)? } {
            bail!(Usage, "with `step.offload` the host takes the step, so it cannot be captured in a CUDA graph");
        }
        unsafe { CudaEvent::record(&self.context, stream)?.hold(self.stream.handle()) }
    }

    unsafe fn hold_stream(&self, stream: Stream) -> Result<()> {
        unsafe { CudaEvent::record(&self.context, self.stream.handle())?.hold(stream) }
    }

    unsafe fn download(&self, to: u64, from: Span) -> Result<()> {
        unsafe { self.context.queue_download(to, from.address, from.len, self.stream.handle()) }
    }

    unsafe fn upload(&self, to: Span, from: u64) -> Result<()> {
        unsafe { self.context.upload(to.address, Span { address: from, ..to }.bytes(), self.stream.handle()) }
    }

    unsafe fn checksums(&self, to: u64, spans: &[Span]) -> Result<()> {
        let (stream, len) = (self.stream.handle(), 8 * spans.len());
        if spans.is_empty() {
            return Ok(());
        }
        unsafe { self.context.zero(self.sums.address(), len, stream)? };
        for (n, span) in spans.iter().enumerate().filter(|(_, span)| span.len > 0) {
            let values = [span.address, span.len as u64 / 2, self.sums.address() + 8 * n as u64];
            let mut arguments = values.each_ref().map(|value| std::ptr::from_ref(value).cast());
            let blocks = span.len.div_ceil(THREADS * PER_THREAD).min(self.most_blocks);
            unsafe { self.checksum.launch([blocks, THREADS], &mut arguments, stream)? };
        }
        unsafe { self.download(to, Span { address: self.sums.address(), len }) }
    }

    fn record(&self) -> Result<Arc<dyn Event>> {
        Ok(Arc::new(unsafe { CudaEvent::record(&self.context, self.stream.handle())? }))
    }
}

impl fmt::Debug for CudaLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the link to {}", self.context)
    }
}
