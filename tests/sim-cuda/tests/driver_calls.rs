//! The driver's own checks, the settings and the counters.

use super::*;

#[test]
fn launch_limits() {
    let empty = kernel("");
    assert_eq!(launch(empty, 4, 256, 0), 0);
    assert_fault(launch(empty, 5, 256, 0), 720, "only 4 can be resident");
    assert_eq!(launch_plain(empty, 5, 256, 0), 0);
    assert_fault(launch(empty, 1, 257, 0), 1, "257 threads");
    set(c"sms", c"3");
    assert_eq!(launch(empty, 6, 256, 0), 0);
    set(c"share", c"50");
    assert_fault(launch(empty, 6, 256, 0), 720, "only 3 can be resident");
    assert_eq!(launch_plain(empty, 6, 256, 0), 0);
    set(c"cooperative", c"0");
    assert_fault(launch(empty, 1, 1, 0), 801, "no cooperative launch");
}

#[test]
fn cubins_and_newer_ptx_are_refused() {
    assert_eq!(load("\x7fELF\x02\x01"), Err(209));
    set(c"driver_version", c"12080");
    assert_eq!(load(&source("")), Err(222));
}

#[test]
fn context_and_device_are_needed() {
    open();
    let (mut context, mut address) = (0, 0);
    assert_eq!(call!(cuCtxPopCurrent_v2(&mut context)), 0);
    assert_fault(call!(cuMemAlloc_v2(&mut address, 4usize)), 201, "no context");
    set(c"devices", c"0");
    assert_eq!(call!(cuInit(0u32)), 100);
}

#[test]
fn bad_copies_and_frees() {
    open();
    let buffer = allocate(8);
    assert_fault(call!(cuMemsetD8Async(buffer + 1, 0u8, 8usize, 0usize)), 1, "out of bounds");
    assert_eq!(call!(cuMemFree_v2(buffer + 4)), 1);
    assert_eq!(call!(cuMemFree_v2(buffer)), 0);
    assert_eq!(call!(cuMemFree_v2(buffer)), 1);
}

#[test]
fn injected_failures() {
    open();
    let four_calls = || [(); 4].map(|()| call!(cuMemAlloc_v2(&mut 0, 4usize)));
    set(c"fail", c"cuMemAlloc_v2:2:3");
    assert_eq!(four_calls(), [0, 0, 2, 0]);
    set(c"fail", c"cuMemAlloc_v2:2");
    assert_eq!(four_calls(), [2; 4]);
    assert_eq!(call!(cuCtxSynchronize()), 0);
    let elsewhere = std::thread::spawn(move || (open(), four_calls()).1);
    assert_eq!(elsewhere.join().unwrap(), [0; 4]);
    set(c"fail", c"");
    assert_eq!(four_calls(), [0; 4]);
    assert_eq!(call!(simCudaSet(c"fail", c"cuInit")), 1);
    assert_eq!(call!(simCudaSet(c"colour", c"red")), 1);
}

#[test]
fn counters() {
    let copy = kernel("ld.global.u32 %r0, [%base]; ld.global.u16 %r1, [%own]; st.global.u32 [%own], %r0;");
    let (small, large) = (zeros(256), zeros(64 << 10));
    assert_eq!((launch(copy, 1, 64, small), launch(copy, 1, 64, large)), (0, 0));
    let read = 2 * 4 + 64 * 2;
    assert_eq!([c"bytes_read", c"bytes_written"].map(count), [2 * read, 2 * 256]);
    assert_eq!([c"stream_bytes_read", c"stream_bytes_written"].map(count), [read, 256]);
    assert_eq!(count(c"syncs"), 0);
    download(small, 1);
    assert_eq!(call!(cuStreamSynchronize(0usize)) + call!(cuStreamQuery(0usize)), 0);
    assert_eq!(call!(cuMemFree_v2(small)), 0);
    let names = [c"launches", c"syncs", c"allocations", c"frees", c"copies", c"typo"];
    assert_eq!(names.map(count), [2, 3, 2, 1, 1, u64::MAX]);
}

#[test]
fn kernels_store_to_mapped_host_memory() {
    let store = kernel("st.global.u8 [%base+3], 7;");
    let (mut host, mut device) = (std::ptr::null_mut::<u8>(), 0);
    assert_eq!(call!(cuMemHostAlloc(&mut host, 4usize, 2u32)), 0);
    assert_eq!(call!(cuMemHostGetDevicePointer_v2(&mut device, host.addr(), 0u32)), 0);
    assert_eq!(launch(store, 1, 1, device), 0);
    // SAFETY: the allocation has 4 bytes and is live.
    assert_eq!(unsafe { host.add(3).read_volatile() }, 7);
    assert_eq!(call!(cuMemFreeHost(host.addr())), 0);
    assert_eq!(launch(store, 1, 1, device), 700);
}
