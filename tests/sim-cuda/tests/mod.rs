//! Small PTX kernels, run through the exported functions. Each test has a thread, and so settings, of its own.

mod capture;
mod detectors;
mod driver_calls;
mod instructions;

use std::ffi::{CStr, CString};
use std::ptr::null;

use crate::driver::*;

/// Calls an exported function.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {{
        #[allow(clippy::useless_conversion)]
        // SAFETY: the tests pass live references, C strings, and buffers of the sizes that they state.
        let result = unsafe { $function($($argument.into()),*) };
        result
    }};
}
use call;

impl<T> From<&mut T> for Out<T> {
    fn from(place: &mut T) -> Self {
        Self(place)
    }
}

impl From<&CStr> for Text {
    fn from(text: &CStr) -> Self {
        Self(text.as_ptr())
    }
}

fn open() {
    let mut context = 0;
    assert_eq!(call!(cuInit(0u32)), 0);
    assert_eq!(call!(cuDevicePrimaryCtxRetain(&mut context, 0)), 0);
    assert_eq!(call!(cuCtxPushCurrent_v2(context)), 0);
}

fn set(key: &CStr, value: &CStr) {
    assert_eq!(call!(simCudaSet(key, value)), 0);
}

fn count(name: &CStr) -> u64 {
    call!(simCudaCount(name))
}

#[track_caller]
fn assert_fault(code: u32, expected: u32, text: &str) {
    // SAFETY: the string lives until this thread's next failure.
    let line = unsafe { CStr::from_ptr(simCudaLastFault()) }.to_string_lossy();
    assert!(code == expected && line.contains(text), "got {code}: {line}");
}

fn allocate(bytes: usize) -> u64 {
    let mut address = 0;
    assert_eq!(call!(cuMemAlloc_v2(&mut address, bytes)), 0);
    address
}

fn zeros(bytes: usize) -> u64 {
    let address = allocate(bytes);
    assert_eq!(call!(cuMemsetD8Async(address, 0u8, bytes, 0usize)), 0);
    address
}

fn download(address: u64, words: usize) -> Vec<u32> {
    let mut values = vec![0; words];
    let host = values.as_mut_ptr().cast::<u8>();
    assert_eq!(call!(cuMemcpyDtoHAsync_v2(host, address, 4 * words, 0usize)), 0);
    values
}

/// A kernel `k` whose body starts on line 7. `%base` is its argument, and `%own` is `%base + 4 * %t`.
fn source(body: &str) -> String {
    format!(
        ".version 9.0 .target sm_90 .address_size 64
        .visible .entry k(.param .u64 arg) .maxntid 256, 1, 1 {{
        .reg .pred %p<4>; .reg .b32 %r<8>, %t, %b; .reg .b64 %rd<4>, %base, %own;
        .shared .align 4 .b8 tile[256];
        ld.param.u64 %base, [arg]; mov.u32 %t, %tid.x; mov.u32 %b, %ctaid.x;
        mad.wide.u32 %own, %t, 4, %base;
        {body}
        ret; }}"
    )
}

fn load(text: &str) -> Result<usize, u32> {
    open();
    let (text, mut module, mut function) = (CString::new(text).unwrap(), 0, 0);
    match call!(cuModuleLoadData(&mut module, text.as_c_str())) {
        0 => assert_eq!(call!(cuModuleGetFunction(&mut function, module, c"k")), 0),
        code => return Err(code),
    }
    Ok(function)
}

fn kernel(body: &str) -> usize {
    load(&source(body)).unwrap()
}

fn launch(function: usize, blocks: u32, threads: u32, argument: u64) -> u32 {
    let arguments = [(&raw const argument).cast()];
    // SAFETY: every test kernel has one parameter of 8 bytes.
    unsafe { cuLaunchCooperativeKernel(function, blocks, 1, 1, threads, 1, 1, 0, 0, arguments.as_ptr()) }
}

fn launch_plain(function: usize, blocks: u32, threads: u32, argument: u64) -> u32 {
    let arguments = [(&raw const argument).cast()];
    // SAFETY: every test kernel has one parameter of 8 bytes.
    unsafe { cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, 0, arguments.as_ptr(), null()) }
}
