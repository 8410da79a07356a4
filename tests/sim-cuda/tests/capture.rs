//! Graph capture, and what ends one.

use super::*;

const BLOCKING: u32 = 0;
const NON_BLOCKING: u32 = 1;
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// The result of some work during a capture, and then the graph or the capture's error.
fn during(flags: u32, work: impl FnOnce(usize) -> u32) -> (u32, Result<usize, u32>) {
    let (mut stream, mut graph) = (0, 0);
    assert_eq!(call!(cuStreamCreate(&mut stream, flags)), 0);
    assert_eq!(call!(cuStreamBeginCapture_v2(stream, GLOBAL)), 0);
    let result = work(stream);
    let ended = call!(cuStreamEndCapture(stream, &mut graph));
    (result, if ended == 0 { Ok(graph) } else { Err(ended) })
}

#[test]
fn a_captured_launch_runs_at_each_replay() {
    let (increment, word) = (kernel("atom.global.add.u32 %r0, [%base], 1;"), zeros(4));
    let arguments = [(&raw const word).cast()];
    // SAFETY: the kernel has one parameter of 8 bytes.
    let record = |stream| unsafe { cuLaunchKernel(increment, 1, 1, 1, 1, 1, 1, 0, stream, arguments.as_ptr(), null()) };
    let graph = during(NON_BLOCKING, record).1.unwrap();
    for replays in 0..3 {
        assert_eq!(download(word, 1), [replays]);
        assert_eq!(call!(cuGraphLaunch(graph, 0usize)), 0);
    }
    assert_eq!(call!(cuModuleUnload(increment - 1)), 0);
    assert_fault(call!(cuGraphLaunch(graph, 0usize)), 400, "not in a loaded module");
}

#[test]
fn only_a_relaxed_thread_may_free_and_none_may_wait_for_the_context() {
    open();
    let buffer = allocate(4);
    let free = |_| call!(cuMemFree_v2(buffer));
    assert_eq!(during(NON_BLOCKING, free), (900, Err(901)));
    let mut mode = RELAXED;
    assert_eq!((call!(cuThreadExchangeStreamCaptureMode(&mut mode)), mode), (0, GLOBAL));
    assert_eq!(during(NON_BLOCKING, free), (0, Ok(1)));
    assert_eq!(during(NON_BLOCKING, |_| call!(cuCtxSynchronize())), (900, Err(901)));
    assert_eq!(during(NON_BLOCKING, |own| call!(cuStreamSynchronize(own))), (900, Err(901)));
}

#[test]
fn the_legacy_stream_ends_only_a_blocking_streams_capture() {
    open();
    let buffer = allocate(4);
    let fill = |_| call!(cuMemsetD8Async(buffer, 0u8, 4usize, 0usize));
    assert_eq!(during(NON_BLOCKING, fill), (0, Ok(1)));
    assert_eq!(during(BLOCKING, fill), (906, Err(901)));
}
