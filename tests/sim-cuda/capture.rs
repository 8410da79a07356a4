//! Streams, the capture of their launches into a graph, and the calls that end a capture.
//!
//! A capture restricts only the thread that began it, so that tests can run side by side. A real one in the global
//! mode restricts all threads in the same way.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::fault::{Result, bail, ensure};
use crate::launch::Launch;
use crate::memory::lock;

pub type Stream = usize;

const LEGACY: Stream = 0;
const NON_BLOCKING: u32 = 1;
/// The last of the three capture modes, after the global and the thread's own.
const RELAXED: u32 = 2;
/// What CUDA calls potentially unsafe: these end a capture, unless its mode or the thread's is relaxed.
const UNSAFE: &str = "cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuModuleLoadData cuModuleUnload \
    cuStreamSynchronize cuStreamQuery";

/// Whether each stream is ordered with the legacy stream.
static BLOCKING: Mutex<BTreeMap<Stream, bool>> = Mutex::new(BTreeMap::new());

pub fn create_stream(flags: u32) -> Stream {
    // 1 and 2 name the default streams.
    static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(3);
    let stream = NEXT_HANDLE.fetch_add(1, Relaxed);
    lock(&BLOCKING).insert(stream, flags & NON_BLOCKING == 0);
    stream
}

pub fn destroy_stream(stream: Stream) -> Result {
    ensure!(lock(&BLOCKING).remove(&stream).is_some(), INVALID_HANDLE, "{stream} is not a stream");
    Ok(())
}

struct Capture {
    stream: Stream,
    is_blocking: bool,
    mode: u32,
    launches: Vec<Launch>,
    /// Why it is no longer valid.
    broken_by: Option<String>,
}

/// One thread's mode, open capture and graphs.
#[derive(Default)]
pub struct Captures {
    mode: u32,
    open: Option<Capture>,
    /// A graph's handle is its position plus 1.
    graphs: Vec<Rc<[Launch]>>,
}

impl Captures {
    pub fn exchange_mode(&mut self, mode: &mut u32) -> Result {
        ensure!(*mode <= RELAXED, INVALID_VALUE, "{mode} is not a capture mode");
        std::mem::swap(&mut self.mode, mode);
        Ok(())
    }

    pub fn begin(&mut self, stream: Stream, mode: u32) -> Result {
        ensure!(self.open.is_none(), NOT_SUPPORTED, "a thread can have only one capture");
        let Some(&is_blocking) = lock(&BLOCKING).get(&stream) else {
            bail!(CAPTURE_UNSUPPORTED, "{stream} cannot capture")
        };
        self.open = Some(Capture { stream, is_blocking, mode, launches: Vec::new(), broken_by: None });
        Ok(())
    }

    pub fn end(&mut self, stream: Stream) -> Result<usize> {
        match self.open.take_if(|capture| capture.stream == stream) {
            None => bail!(ILLEGAL_STATE, "the stream is not capturing"),
            Some(Capture { broken_by: Some(cause), .. }) => {
                bail!(CAPTURE_INVALIDATED, "the capture was ended by {cause}")
            }
            Some(capture) => self.graphs.push(capture.launches.into()),
        }
        Ok(self.graphs.len())
    }

    pub fn graph(&self, handle: usize) -> Result<Rc<[Launch]>> {
        let Some(graph) = self.graphs.get(handle.wrapping_sub(1)) else {
            bail!(INVALID_HANDLE, "{handle} is not a graph")
        };
        Ok(graph.clone())
    }

    /// The stream's `CUstreamCaptureStatus`. Asking ends no capture.
    pub fn status(&self, stream: Stream) -> Result<u32> {
        match &self.open {
            Some(capture) if capture.stream == stream => Ok(1 + u32::from(capture.broken_by.is_some())),
            Some(capture) if stream == LEGACY && capture.is_blocking => {
                bail!(CAPTURE_IMPLICIT, "a blocking stream captures")
            }
            _ => Ok(0),
        }
    }

    /// Refuses a call that conflicts with the open capture. A wait for the whole context does so in every mode.
    pub fn admit(&mut self, call: &str) -> Result {
        let Some(capture) = &mut self.open else { return Ok(()) };
        let is_strict = self.mode != RELAXED && capture.mode != RELAXED;
        if call == "cuCtxSynchronize" || (is_strict && UNSAFE.split_whitespace().any(|name| name == call)) {
            capture.broken_by.get_or_insert(call.into());
            bail!(CAPTURE_UNSUPPORTED, "not permitted during a capture");
        }
        Ok(())
    }

    /// Where the stream's launches go, if it is capturing.
    pub fn recording(&mut self, stream: Stream) -> Result<Option<&mut Vec<Launch>>> {
        ensure!(stream == LEGACY || lock(&BLOCKING).contains_key(&stream), INVALID_HANDLE, "{stream} is not a stream");
        match &mut self.open {
            Some(capture) if stream == LEGACY && capture.is_blocking => {
                capture.broken_by.get_or_insert("work on the legacy stream".into());
                bail!(CAPTURE_IMPLICIT, "the legacy stream was used while a blocking stream captures");
            }
            Some(capture) if capture.stream == stream => {
                ensure!(capture.broken_by.is_none(), CAPTURE_INVALIDATED, "the capture is no longer valid");
                Ok(Some(&mut capture.launches))
            }
            _ => Ok(None),
        }
    }

    /// Admits work on a stream that a graph here cannot hold: anything but a kernel.
    pub fn run_now(&mut self, stream: Stream) -> Result {
        if self.recording(stream)?.is_some() {
            self.open.iter_mut().for_each(|capture| capture.broken_by = Some("work that is no kernel".into()));
            bail!(CAPTURE_UNSUPPORTED, "only kernels can be captured");
        }
        Ok(())
    }
}
