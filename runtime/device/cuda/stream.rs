//! Streams and events of our own, for work that runs beside the caller's.

use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUevent_flags, CUresult};

use super::driver::{Context, call, check};
use crate::Result;
use crate::runtime::device::Stream;

/// A stream that is ordered with no other, the default one included.
pub struct CudaStream {
    context: Arc<Context>,
    handle: Stream,
}

impl CudaStream {
    /// A new one.
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        Ok(Self { context: context.clone(), handle: context.create_stream()? })
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> Stream {
        self.handle
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        // SAFETY: this is the stream of `new`. The driver lets its queued work end.
        let _ = self.context.enter(|| unsafe { call!(cuStreamDestroy_v2(self.handle as sys::CUstream)) });
    }
}

/// A point in a stream's work.
pub struct CudaEvent {
    context: Arc<Context>,
    handle: usize,
}

impl CudaEvent {
    /// The present end of a stream's work.
    ///
    /// # Safety
    ///
    /// The stream must be a live one of this context.
    pub unsafe fn record(context: &Arc<Context>, stream: Stream) -> Result<Self> {
        // A thread that waits for it sleeps, and so leaves its core to the step.
        let flags = CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32 | CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        let mut handle = null_mut();
        // SAFETY: the call writes one handle.
        context.enter(|| unsafe { call!(cuEventCreate(&mut handle, flags)) })?;
        let event = Self { context: context.clone(), handle: handle as usize };
        // SAFETY: the caller's promise.
        context.enter(|| unsafe { call!(cuEventRecord(handle, stream as sys::CUstream)) })?;
        Ok(event)
    }

    /// Makes a stream's later work wait for it.
    ///
    /// # Safety
    ///
    /// As for [`record`](Self::record).
    pub unsafe fn hold(&self, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        self.context.enter(|| unsafe { call!(cuStreamWaitEvent(stream as sys::CUstream, self.handle as _, 0)) })
    }

    /// Whether the work before it has ended.
    pub fn query(&self) -> Result<bool> {
        // SAFETY: the event is live.
        self.context.enter(|| match unsafe { sys::cuEventQuery(self.handle as _) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }

    /// Waits until then.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is live.
        self.context.enter(|| unsafe { call!(cuEventSynchronize(self.handle as _)) })
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: this is the event of `record`. Waits that are queued for it still hold.
        let _ = self.context.enter(|| unsafe { call!(cuEventDestroy_v2(self.handle as _)) });
    }
}
