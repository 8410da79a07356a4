//! A thin layer over the CUDA driver: a context, its memory, and modules.

use std::ffi::{CStr, CString, c_void};
use std::fmt;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::nvrtc::Nvrtc;
use super::{cache, locate};
use crate::error::bail;
use crate::runtime::device::Stream;
use crate::{Error, ErrorKind, Result};

/// Calls the driver, and names the call in the error.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        check(stringify!($function), sys::$function($($argument),*))
    };
}
pub(super) use call;

pub(super) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver gives a static string, or leaves the pointer null.
    let meaning = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
    };
    bail!(Device, "the CUDA driver's {} failed: {meaning} ({status:?})", function.trim_end_matches("_v2"))
}

fn explain(error: Error, context: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Device, format!("{context}: {error}"))
}

/// The major and minor version of CUDA that the driver supports.
pub fn version() -> Result<(u32, u32)> {
    locate::driver()?;
    let mut version = 0;
    // SAFETY: the function exists, and writes one integer.
    unsafe { call!(cuDriverGetVersion(&mut version))? };
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// A GPU's primary context, which other libraries in the process share.
///
/// It is current only during a call, so the caller's own choice of device is left alone. Another library may be
/// capturing a graph at any time, which only [`synchronize`](Self::synchronize) and reading memory would end.
pub struct Context {
    /// The GPU's number.
    pub ordinal: usize,
    /// Its compute capability, such as 90.
    pub arch: u32,
    /// How many multiprocessors it has.
    pub multiprocessors: usize,
    /// Whether it has cooperative launch.
    pub cooperative: bool,
    /// The driver's version.
    pub driver: (u32, u32),
    /// The compiler.
    pub nvrtc: &'static Nvrtc,
    /// A stream that is ordered with no other, for filling new memory.
    pub(crate) setup: Stream,
    name: String,
    device: sys::CUdevice,
    handle: usize,
}

impl Context {
    /// Opens a GPU, if there is a compiler for it.
    pub fn new(ordinal: usize) -> Result<Self> {
        let driver = version()?;
        let (mut count, mut device, mut name, mut handle) = (0, 0, [0_u8; 256], null_mut());
        // SAFETY: the functions exist, and each writes what it is given room for.
        unsafe {
            call!(cuInit(0)).map_err(|error| explain(error, "no GPU can be used"))?;
            call!(cuDeviceGetCount(&mut count))?;
            if ordinal >= count as usize {
                bail!(Device, "there is no cuda:{ordinal}: the driver sees {count} GPUs");
            }
            call!(cuDeviceGet(&mut device, ordinal as i32))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
        }
        let attribute = |attribute: Attribute| {
            let mut value = 0;
            // SAFETY: as above.
            unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
        };
        let arch = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors = attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        let cooperative = attribute(Attribute::CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH)? != 0;
        let nvrtc = Nvrtc::load()?;
        if nvrtc.version.0 > driver.0 {
            let remedy =
                if driver.0 >= 12 { format!(", or {}", locate::remedy(Some(driver.0))) } else { String::new() };
            bail!(
                Device,
                "the driver supports CUDA {}.{}, which is older than {nvrtc}; update the driver{remedy}",
                driver.0,
                driver.1
            );
        }
        nvrtc.target(arch)?;
        // SAFETY: as above. `drop` releases it.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device))? };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let handle = handle as usize;
        let mut context =
            Self { ordinal, arch, multiprocessors, cooperative, driver, nvrtc, setup: 0, name, device, handle };
        context.setup = context.create_stream()?;
        Ok(context)
    }

    /// A stream that is ordered with no other. The caller destroys it.
    pub(super) fn create_stream(&self) -> Result<Stream> {
        let (flags, mut stream) = (sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, null_mut());
        // SAFETY: the call writes one handle.
        self.enter(|| unsafe { call!(cuStreamCreate(&mut stream, flags)) })?;
        Ok(stream as Stream)
    }

    /// Makes driver calls in the context, and in the relaxed capture mode. In any other, a call that allocates, frees
    /// or waits would end every graph capture in the process, although no graph depends on it.
    pub(super) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the call swaps one value with the thread's.
        let mut swap_mode = || unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) };
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle as sys::CUcontext))? };
        let result = swap_mode().and_then(|()| {
            let (result, swapped_back) = (work(), swap_mode());
            result.and_then(|value| swapped_back.map(|()| value))
        });
        // SAFETY: this undoes the push.
        let popped = unsafe { call!(cuCtxPopCurrent_v2(&mut null_mut())) };
        result.and_then(|value| popped.map(|()| value))
    }

    /// Waits for all work in the context.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the call takes nothing.
        self.enter(|| unsafe { call!(cuCtxSynchronize()) })
    }

    /// Waits for the set-up stream alone.
    pub(crate) fn finish_setup(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        self.enter(|| unsafe { call!(cuStreamSynchronize(self.setup as sys::CUstream)) })
    }

    pub(crate) fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the call writes one address.
        let allocated = self.enter(|| unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) });
        allocated
            .map(|()| address)
            .map_err(|error| explain(error, format!("cannot allocate {bytes} bytes on cuda:{}", self.ordinal)))
    }

    /// Host memory that the GPU can copy to and from while the host goes on.
    pub(crate) fn allocate_pinned(&self, bytes: usize) -> Result<u64> {
        let mut host = null_mut();
        // SAFETY: the call writes one address.
        let allocated = self.enter(|| unsafe { call!(cuMemHostAlloc(&mut host, bytes, 0)) });
        allocated.map(|()| host as u64)
    }

    /// Host memory that kernels can write: its address on the host, and on the device.
    pub(crate) fn allocate_mapped(&self, bytes: usize) -> Result<(usize, u64)> {
        let (mut host, mut device) = (null_mut(), 0);
        // SAFETY: each call writes one address, and the memory is zeroed within its size.
        self.enter(|| unsafe {
            call!(cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            host.cast::<u8>().write_bytes(0, bytes);
            call!(cuMemHostGetDevicePointer_v2(&mut device, host, 0)).inspect_err(|_| _ = sys::cuMemFreeHost(host))
        })?;
        Ok((host as usize, device))
    }
}

/// Each of these is safe if its addresses are live allocations of this context, of at least the given
/// size, and its stream is a live stream of it. A failure to free can only follow an error that was
/// already reported.
#[allow(clippy::undocumented_unsafe_blocks, reason = "the condition above holds for all of them")]
impl Context {
    /// The driver first waits for all queued work.
    pub(crate) unsafe fn free(&self, address: u64) {
        let _ = self.enter(|| unsafe { call!(cuMemFree_v2(address)) });
    }

    pub(crate) unsafe fn free_host(&self, host: usize) {
        let _ = self.enter(|| unsafe { call!(cuMemFreeHost(host as *mut c_void)) });
    }

    pub(crate) unsafe fn zero(&self, address: u64, bytes: usize, stream: Stream) -> Result<()> {
        self.enter(|| unsafe { call!(cuMemsetD8Async(address, 0, bytes, stream as sys::CUstream)) })
    }

    /// The driver has taken its copy of pageable memory by the time that it returns.
    pub(crate) unsafe fn upload(&self, to: u64, bytes: &[u8], stream: Stream) -> Result<()> {
        self.enter(|| unsafe {
            call!(cuMemcpyHtoDAsync_v2(to, bytes.as_ptr().cast(), bytes.len(), stream as sys::CUstream))
        })
    }

    /// Queues a copy into pinned memory.
    pub(crate) unsafe fn queue_download(&self, to: u64, from: u64, bytes: usize, stream: Stream) -> Result<()> {
        self.enter(|| unsafe { call!(cuMemcpyDtoHAsync_v2(to as *mut c_void, from, bytes, stream as sys::CUstream)) })
    }

    pub(crate) unsafe fn download(&self, from: u64, bytes: &mut [u8]) -> Result<()> {
        self.enter(|| unsafe {
            call!(cuCtxSynchronize())?;
            call!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), from, bytes.len(), null_mut()))?;
            call!(cuStreamSynchronize(null_mut()))
        })
    }

    pub(crate) unsafe fn copy(&self, to: u64, from: u64, bytes: usize) -> Result<()> {
        self.enter(|| unsafe { call!(cuMemcpyDtoDAsync_v2(to, from, bytes, null_mut())) })
    }

    /// Whether the stream's work is being recorded into a graph.
    pub(crate) unsafe fn is_capturing(&self, stream: Stream) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        self.enter(|| unsafe { call!(cuStreamIsCapturing(stream as sys::CUstream, &mut status)) })?;
        Ok(status != none)
    }

    /// Whether the stream has work left.
    pub(crate) unsafe fn is_busy(&self, stream: Stream) -> Result<bool> {
        self.enter(|| match unsafe { sys::cuStreamQuery(stream as sys::CUstream) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(true),
            status => check("cuStreamQuery", status).map(|()| false),
        })
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}, sm_{}, driver for CUDA {}.{}, {}",
            self.name, self.arch, self.driver.0, self.driver.1, self.nvrtc
        )
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.setup != 0 {
            // SAFETY: this is the stream of `new`.
            let _ = self.enter(|| unsafe { call!(cuStreamDestroy_v2(self.setup as sys::CUstream)) });
        }
        // SAFETY: this undoes the retain of `new`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) };
    }
}

/// Loaded code.
pub struct Module {
    context: Arc<Context>,
    handle: usize,
}

/// A kernel, which keeps its module loaded.
pub struct Function {
    module: Arc<Module>,
    handle: usize,
}

impl Module {
    /// Compiles and loads a source: as machine code if the driver takes that, and else as PTX.
    pub fn new(context: &Arc<Context>, source: &str) -> Result<Arc<Self>> {
        let compiled = cache::compile(context.nvrtc, source, context.arch)?;
        let load = |image: &[u8]| {
            let (image, mut handle) = ([image, &[0]].concat(), null_mut());
            // SAFETY: the image is NVRTC's own, and ends with a NUL.
            context.enter(|| unsafe { call!(cuModuleLoadData(&mut handle, image.as_ptr().cast())) })?;
            Ok(Arc::new(Self { context: context.clone(), handle: handle as usize }))
        };
        let native = Some(&compiled.cubin).filter(|cubin| !cubin.is_empty()).and_then(|cubin| load(cubin).ok());
        native
            .map_or_else(|| load(&compiled.ptx), Ok)
            .map_err(|error| explain(error, format!("cannot load the kernel on {context}")))
    }

    /// One of its kernels.
    pub fn function(self: &Arc<Self>, name: &str) -> Result<Function> {
        let (name, mut handle) = (CString::new(name).unwrap_or_default(), null_mut());
        // SAFETY: the module is loaded, and the name ends with a NUL.
        self.context.enter(|| unsafe {
            call!(cuModuleGetFunction(&mut handle, self.handle as sys::CUmodule, name.as_ptr()))
        })?;
        Ok(Function { module: self.clone(), handle: handle as usize })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: no function of it is left, and whoever launched one has waited for it.
        let _ = self.context.enter(|| unsafe { call!(cuModuleUnload(self.handle as sys::CUmodule)) });
    }
}

impl Function {
    /// How many blocks of this size the GPU can hold at once.
    pub fn resident_blocks(&self, threads: usize) -> Result<usize> {
        let (context, function, mut blocks) = (&self.module.context, self.handle as sys::CUfunction, 0);
        // SAFETY: the function is loaded, and the call writes one integer.
        context.enter(|| unsafe {
            call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut blocks, function, threads as i32, 0))
        })?;
        Ok(blocks as usize * context.multiprocessors)
    }

    /// Queues a launch.
    ///
    /// # Safety
    ///
    /// There must be a pointer to each of the kernel's arguments, with values that it is safe to run
    /// with, and the stream must be a live one of this context. The launch must have ended before the
    /// module is dropped.
    pub unsafe fn launch(
        &self,
        [blocks, threads]: [usize; 2],
        arguments: &mut [*const c_void],
        stream: Stream,
    ) -> Result<()> {
        let (function, stream, arguments) =
            (self.handle as sys::CUfunction, stream as sys::CUstream, arguments.as_mut_ptr().cast());
        let (blocks, threads) = (blocks as u32, threads as u32);
        // SAFETY: the caller's promise.
        self.module.context.enter(|| unsafe {
            call!(cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments, null_mut()))
        })
    }

    /// Queues a launch whose blocks are all resident at once, or says that the driver has refused to. It does where
    /// the process has only a part of the GPU, as under MPS, which [`resident_blocks`](Self::resident_blocks) cannot see.
    ///
    /// # Safety
    ///
    /// As for [`launch`](Self::launch).
    pub unsafe fn launch_cooperative(
        &self,
        [blocks, threads]: [usize; 2],
        arguments: &mut [*const c_void],
        stream: Stream,
    ) -> Result<bool> {
        let (function, stream, arguments) =
            (self.handle as sys::CUfunction, stream as sys::CUstream, arguments.as_mut_ptr().cast());
        let (blocks, threads) = (blocks as u32, threads as u32);
        self.module.context.enter(|| {
            // SAFETY: the caller's promise.
            match unsafe { sys::cuLaunchCooperativeKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, arguments) }
            {
                CUresult::CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE | CUresult::CUDA_ERROR_NOT_SUPPORTED => Ok(false),
                status => check("cuLaunchCooperativeKernel", status).map(|()| true),
            }
        })
    }
}
