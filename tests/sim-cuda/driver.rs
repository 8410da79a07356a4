//! The exported functions: part of the CUDA driver API, and the `simCuda` controls.
//!
//! All work is done before a call returns, unless its stream is capturing. Handles are numbers that are looked up,
//! never pointers. For every function, the caller promises what `cuda.h` asks: each pointer is valid for its purpose.
#![allow(non_snake_case)]

use std::collections::{BTreeMap, HashMap};
use std::ffi::{CStr, CString, c_char, c_void};
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::capture::{self, Stream};
use crate::control::{self, COUNTERS, Control};
use crate::fault::{self, Fault, Result, bail, ensure};
use crate::kernel::Kernel;
use crate::launch::{BLOCKS_PER_SM, Launch};
use crate::memory::{self, Allocation, lock};
use crate::opcode::Space;
use crate::{decode::decode, parse::Tokens};

const NAME: &str = "recipe stand-in driver (no GPU)";
const PRIMARY_CONTEXT: usize = 0xc0de;

static INITIALISED: AtomicBool = AtomicBool::new(false);
static RETAINED: AtomicUsize = AtomicUsize::new(0);
/// Modules by handle. The handle of a module's nth kernel is the module's plus n + 1.
static MODULES: Mutex<BTreeMap<usize, Module>> = Mutex::new(BTreeMap::new());
/// Events by handle, and whether each has been recorded.
static EVENTS: Mutex<BTreeMap<usize, bool>> = Mutex::new(BTreeMap::new());
/// Page-locked allocations, by host address.
static PINNED: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(BTreeMap::new());

#[derive(Default)]
struct Module {
    kernels: Vec<Arc<Kernel>>,
    globals: Vec<u64>,
}

impl Drop for Module {
    fn drop(&mut self) {
        self.globals.iter().for_each(|&address| _ = memory::free(address));
    }
}

/// What must have happened before a call.
#[derive(PartialEq)]
enum Needs {
    Nothing,
    Init,
    Context,
}

/// Runs a call, and turns a fault or a panic into a line on stderr and a `CUresult`.
pub fn report(name: &str, body: impl FnOnce(&mut Control) -> Result) -> u32 {
    let outcome = catch_unwind(AssertUnwindSafe(|| control::with(body)));
    let Err(fault) = outcome.unwrap_or_else(|_| bail!(UNKNOWN, "the stand-in itself panicked")) else {
        return 0;
    };
    let line = format!("sim-cuda: {name}: {}", fault.message);
    // Trying a cubin first is what a caller should do, so its refusal is not worth a line.
    if fault.code != fault::NO_BINARY_FOR_GPU {
        _ = writeln!(std::io::stderr(), "{line}");
    }
    control::with(|control| control.last_fault = CString::new(line).unwrap_or_default());
    fault.code
}

/// Exports driver calls. Each body has the thread's [`Control`] under the name given first, and may `bail!`.
macro_rules! driver_calls {
    ($control:ident; $($needs:ident fn $name:ident($($argument:ident: $ty:ty),* $(,)?) $body:block)+) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $ty),*) -> u32 {
            report(stringify!($name), |$control| {
                $control.admit(stringify!($name))?;
                let (needs, has_context) = (Needs::$needs, $control.contexts > 0 && RETAINED.load(Relaxed) > 0);
                ensure!(needs == Needs::Nothing || INITIALISED.load(Relaxed), NOT_INITIALIZED, "cuInit was not called");
                ensure!(needs != Needs::Context || has_context, INVALID_CONTEXT, "no context is current");
                $control.captures.admit(stringify!($name))?;
                $body;
                Ok(())
            })
        }
    )+};
}

/// A real driver lets a wait for an event that was never recorded return at once, which no caller means.
fn check_recorded(event: usize) -> Result {
    ensure!(lock(&EVENTS).get(&event) == Some(&true), INVALID_HANDLE, "{event:#x} is no recorded event");
    Ok(())
}

/// Where the caller wants a result. Only a caller across the C interface, or a test, can make one.
#[repr(transparent)]
pub struct Out<T>(pub(crate) *mut T);

impl<T> Out<T> {
    fn put(self, value: T) -> Result {
        ensure!(!self.0.is_null(), INVALID_VALUE, "null pointer for a result");
        // SAFETY: the caller passes a pointer to room for a `T`.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

/// A C string from the caller.
#[repr(transparent)]
pub struct Text(pub(crate) *const c_char);

impl Text {
    fn get(&self) -> Result<std::borrow::Cow<'_, str>> {
        ensure!(!self.0.is_null(), INVALID_VALUE, "null pointer for a string");
        // SAFETY: the caller passes a string that ends in a zero byte. The header of a cubin holds one too.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

driver_calls! { control;
    Nothing fn cuInit(_flags: u32) {
        ensure!(control.settings.devices > 0, NO_DEVICE, "there are no devices");
        INITIALISED.store(true, Relaxed);
    }

    Nothing fn cuDriverGetVersion(version: Out<i32>) {
        version.put(control.settings.driver_version.into())?;
    }

    Init fn cuDeviceGetCount(count: Out<i32>) {
        count.put(control.settings.devices.into())?;
    }

    Init fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        check_device(control, ordinal)?;
        device.put(ordinal)?;
    }

    Init fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) {
        check_device(control, device)?;
        ensure!(capacity > 0, INVALID_VALUE, "no room for the name");
        let text = NAME.bytes().take(capacity as usize - 1).chain([0]);
        text.enumerate().try_for_each(|(i, byte)| Out(name.wrapping_add(i)).put(byte))?;
    }

    Init fn cuDeviceGetAttribute(value: Out<i32>, attribute: u32, device: i32) {
        check_device(control, device)?;
        value.put(match attribute {
            16 => control.settings.sms.into(), // MULTIPROCESSOR_COUNT
            75 => 9, // COMPUTE_CAPABILITY_MAJOR
            76 => 0, // COMPUTE_CAPABILITY_MINOR
            95 => control.settings.cooperative.into(), // COOPERATIVE_LAUNCH
            _ => bail!(INVALID_VALUE, "unknown attribute {attribute}"),
        })?;
    }

    Init fn cuDevicePrimaryCtxRetain(context: Out<usize>, device: i32) {
        check_device(control, device)?;
        context.put(PRIMARY_CONTEXT)?;
        RETAINED.fetch_add(1, Relaxed);
    }

    Init fn cuDevicePrimaryCtxRelease_v2(_device: i32) {
        let released = RETAINED.try_update(Relaxed, Relaxed, |count| count.checked_sub(1));
        ensure!(released.is_ok(), INVALID_CONTEXT, "the primary context is not retained");
    }

    Init fn cuCtxPushCurrent_v2(context: usize) {
        ensure!(context == PRIMARY_CONTEXT, INVALID_CONTEXT, "{context:#x} is not a context");
        control.contexts += 1;
    }

    Init fn cuCtxPopCurrent_v2(context: Out<usize>) {
        let Some(depth) = control.contexts.checked_sub(1) else { bail!(INVALID_CONTEXT, "no context is current") };
        control.contexts = depth;
        // The caller need not ask for the context.
        _ = context.put(PRIMARY_CONTEXT);
    }

    Context fn cuCtxSynchronize() {
        control.count("syncs", 1);
    }

    Context fn cuStreamCreate(stream: Out<Stream>, flags: u32) {
        stream.put(capture::create_stream(flags))?;
    }

    Context fn cuStreamDestroy_v2(stream: Stream) {
        capture::destroy_stream(stream)?;
    }

    Context fn cuStreamSynchronize(stream: Stream) {
        control.captures.run_now(stream)?;
        control.count("syncs", 1);
    }

    Context fn cuStreamQuery(stream: Stream) {
        control.captures.run_now(stream)?;
        control.count("syncs", 1);
    }

    Context fn cuEventCreate(event: Out<usize>, _flags: u32) {
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let handle = NEXT_HANDLE.fetch_add(1, Relaxed);
        lock(&EVENTS).insert(handle, false);
        event.put(handle)?;
    }

    Context fn cuEventRecord(event: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        let mut events = lock(&EVENTS);
        let Some(is_recorded) = events.get_mut(&event) else { bail!(INVALID_HANDLE, "{event:#x} is no event") };
        *is_recorded = true;
    }

    Context fn cuEventQuery(event: usize) {
        check_recorded(event)?;
    }

    Context fn cuEventSynchronize(event: usize) {
        check_recorded(event)?;
        control.count("syncs", 1);
    }

    Context fn cuStreamWaitEvent(stream: Stream, event: usize, _flags: u32) {
        control.captures.run_now(stream)?;
        check_recorded(event)?;
    }

    Context fn cuEventDestroy_v2(event: usize) {
        ensure!(lock(&EVENTS).remove(&event).is_some(), INVALID_HANDLE, "{event:#x} is no event");
    }

    Context fn cuStreamIsCapturing(stream: Stream, status: Out<u32>) {
        status.put(control.captures.status(stream)?)?;
    }

    Nothing fn cuThreadExchangeStreamCaptureMode(mode: &mut u32) {
        control.captures.exchange_mode(mode)?;
    }

    Context fn cuStreamBeginCapture_v2(stream: Stream, mode: u32) {
        control.captures.begin(stream, mode)?;
    }

    Context fn cuStreamEndCapture(stream: Stream, graph: Out<usize>) {
        graph.put(control.captures.end(stream)?)?;
    }

    Context fn cuGraphInstantiateWithFlags(executable: Out<usize>, graph: usize, _flags: u64) {
        control.captures.graph(graph)?;
        executable.put(graph)?;
    }

    Context fn cuGraphLaunch(executable: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        control.captures.graph(executable)?.iter().try_for_each(|launch| launch.run(control))?;
    }

    Context fn cuModuleLoadData(module: Out<usize>, image: Text) {
        static NEXT_HANDLE: AtomicUsize = AtomicUsize::new(1);
        let loaded = load(&image.get()?, control.settings.driver_version.into())?;
        let handle = NEXT_HANDLE.fetch_add(1 + loaded.kernels.len(), Relaxed);
        module.put(handle)?;
        lock(&MODULES).insert(handle, loaded);
    }

    Context fn cuModuleGetFunction(function: Out<usize>, module: usize, name: Text) {
        let (modules, name) = (lock(&MODULES), name.get()?);
        let Some(loaded) = modules.get(&module) else { bail!(INVALID_HANDLE, "the module is not loaded") };
        let index = loaded.kernels.iter().position(|kernel| kernel.name == name);
        let Some(index) = index else { bail!(NOT_FOUND, "the module has no kernel `{name}`") };
        function.put(module + 1 + index)?;
    }

    Context fn cuModuleUnload(module: usize) {
        lock(&MODULES).remove(&module).ok_or(Fault::new(fault::INVALID_HANDLE, "the module is not loaded"))?;
    }

    Context fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: Out<u32>, function: usize, threads: u32, _shared: usize,
    ) {
        blocks.put(if threads <= find_kernel(function)?.max_threads { BLOCKS_PER_SM } else { 0 })?;
    }

    Context fn cuMemAlloc_v2(address: Out<u64>, size: usize) {
        address.put(memory::allocate(size, false)?.address)?;
        control.count("allocations", 1);
    }

    Context fn cuMemFree_v2(address: u64) {
        if address != 0 {
            memory::free(address)?;
            control.count("frees", 1);
        }
    }

    Context fn cuMemHostAlloc(pointer: Out<*mut u8>, size: usize, _flags: u32) {
        // The host writes here unseen, so all of it counts as written.
        let allocation = memory::allocate(size, true)?;
        let host = lock(&allocation.bytes).data.as_mut_ptr();
        lock(&PINNED).insert(host.addr(), allocation);
        pointer.put(host)?;
        control.count("allocations", 1);
    }

    Context fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: usize, _flags: u32) {
        match lock(&PINNED).range(..=host).next_back() {
            Some((start, pinned)) if host - start < pinned.size => address.put(pinned.address + (host - start) as u64)?,
            _ => bail!(INVALID_VALUE, "{host:#x} is not in page-locked memory"),
        }
    }

    Context fn cuMemFreeHost(host: usize) {
        let Some(pinned) = lock(&PINNED).remove(&host) else { bail!(INVALID_VALUE, "{host:#x} is not page-locked") };
        memory::free(pinned.address)?;
        control.count("frees", 1);
    }

    Context fn cuMemsetD8Async(to: u64, value: u8, size: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        memory::with_range(to, size, |bytes, range| bytes.write(range).fill(value))?;
    }

    Context fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, size: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        // SAFETY: the caller passes `size` readable bytes, and the range is as long.
        memory::with_range(to, size, |bytes, range| unsafe { from.copy_to(bytes.write(range).as_mut_ptr(), size) })?;
        control.count("copies", 1);
    }

    Context fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, size: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        // SAFETY: the caller passes room for `size` bytes, and the range is as long.
        memory::with_range(from, size, |bytes, range| unsafe { to.copy_from(bytes.data[range].as_ptr(), size) })?;
        control.count("syncs", 1);
        control.count("copies", 1);
    }

    Context fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, size: usize, stream: Stream) {
        control.captures.run_now(stream)?;
        let (data, written) = memory::with_range(from, size, |bytes, range| {
            (bytes.data[range.clone()].to_vec(), bytes.written[range].to_vec())
        })?;
        memory::with_range(to, size, |bytes, range| {
            bytes.data[range.clone()].copy_from_slice(&data);
            bytes.written[range].copy_from_slice(&written);
        })?;
        control.count("copies", 1);
    }

    Context fn cuLaunchKernel(
        function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        _shared: u32, stream: Stream, arguments: *const *const u8, extra: *const c_void,
    ) {
        ensure!(extra.is_null(), NOT_SUPPORTED, "`extra` is not supported");
        // SAFETY: the caller passes a pointer to each of the kernel's parameters.
        unsafe { Launch::new(control, function, [gx, gy, gz], [bx, by, bz], arguments, false) }?.queue(control, stream)?;
    }

    Context fn cuLaunchCooperativeKernel(
        function: usize, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32,
        _shared: u32, stream: Stream, arguments: *const *const u8,
    ) {
        // SAFETY: the caller passes a pointer to each of the kernel's parameters.
        unsafe { Launch::new(control, function, [gx, gy, gz], [bx, by, bz], arguments, true) }?.queue(control, stream)?;
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetErrorString(code: u32, out: Out<*const c_char>) -> u32 {
    let text = fault::DESCRIPTIONS.iter().find(|known| known.0 == code).map(|known| known.1.as_ptr());
    if out.put(text.unwrap_or_default()).is_ok() && text.is_some() { 0 } else { fault::INVALID_VALUE }
}

/// NVRTC calls this while it compiles, and does without the table.
#[unsafe(no_mangle)]
pub extern "C" fn cuGetExportTable(_table: *mut c_void, _id: *const c_void) -> u32 {
    fault::NOT_SUPPORTED
}

/// Changes a setting of the calling thread, and returns 0 on success.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simCudaSet(key: Text, value: Text) -> u32 {
    report("simCudaSet", |control| {
        let (key, value) = (key.get()?, value.get()?);
        control.set(&key, &value).ok_or(Fault::new(fault::INVALID_VALUE, format!("cannot set `{key}` to `{value}`")))
    })
}

/// A counter of the calling thread, or `u64::MAX` for an unknown name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simCudaCount(name: Text) -> u64 {
    let Some(name) = COUNTERS.split(' ').find(|&known| name.get().is_ok_and(|name| name == known)) else {
        report("simCudaCount", |_| bail!(INVALID_VALUE, "unknown counter `{}`", name.get()?));
        return u64::MAX;
    };
    control::with(|control| control.counters.get(name).copied().unwrap_or(0))
}

/// The line printed for the calling thread's latest failure. It lives until the next one.
#[unsafe(no_mangle)]
pub extern "C" fn simCudaLastFault() -> *const c_char {
    control::with(|control| control.last_fault.as_ptr())
}

fn check_device(control: &Control, device: i32) -> Result {
    ensure!((0..control.settings.devices.into()).contains(&device), INVALID_DEVICE, "there is no device {device}");
    Ok(())
}

pub fn find_kernel(function: usize) -> Result<Arc<Kernel>> {
    let modules = lock(&MODULES);
    let kernel =
        modules.range(..function).next_back().and_then(|(handle, module)| module.kernels.get(function - handle - 1));
    kernel.cloned().ok_or(Fault::new(fault::INVALID_HANDLE, "the function is not in a loaded module"))
}

fn load(image: &str, driver_version: u32) -> Result<Module> {
    ensure!(!image.starts_with("\x7fELF"), NO_BINARY_FOR_GPU, "only PTX can be loaded, not a cubin");
    let tokens = &mut Tokens::new(image);
    let invalid = |what, line| Fault::new(fault::INVALID_PTX, format!("{what} at PTX line {line}"));
    let syntax = tokens.module().map_err(|what| invalid(what, tokens.line()))?;
    // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0.
    let (major, minor) = syntax.version;
    if (major + 4) * 1000 + minor * 10 > driver_version {
        bail!(UNSUPPORTED_PTX_VERSION, "PTX {major}.{minor} is newer than driver {driver_version}");
    }
    let (mut module, mut globals) = (Module::default(), HashMap::new());
    for variable in syntax.variables.iter().filter(|variable| variable.space == Space::Global) {
        let allocation = memory::allocate(variable.size, true)?;
        let initial = variable.initial.iter().copied().chain(std::iter::repeat(0));
        lock(&allocation.bytes).data = initial.take(variable.size).collect();
        module.globals.push(allocation.address);
        globals.insert(variable.name, allocation.address);
    }
    for entry in syntax.functions.iter().filter(|function| function.is_kernel) {
        let kernel = decode(tokens, &syntax, entry, &globals).map_err(|what| invalid(what, tokens.line()))?;
        module.kernels.push(Arc::new(kernel));
    }
    Ok(module)
}
