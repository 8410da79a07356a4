//! Each kind of faulty kernel is caught, and its correct twin is not.

use super::*;

/// Each block stores its number plus 1, waits for all four, and copies its mirror image's value.
const GRID_BARRIER: &str = "
    mad.wide.u32 %rd0, %b, 4, %base; add.u32 %r0, %b, 1; st.global.u32 [%rd0], %r0;
    atom.add.acq_rel.gpu.global.u32 %r1, [%base+32], 1;
    WAIT: nanosleep.u32 20; ld.acquire.gpu.global.u32 %r1, [%base+32];
    setp.lt.u32 %p0, %r1, 4; @%p0 bra WAIT;
    sub.u32 %r2, 3, %b; mad.wide.u32 %rd1, %r2, 4, %base;
    ld.global.u32 %r3, [%rd1]; st.global.u32 [%rd0+16], %r3;";

#[test]
fn global_bounds() {
    let store = kernel("st.global.u32 [%own], %t;");
    let buffer = allocate(4 * 40);
    assert_eq!(launch(store, 1, 40, buffer), 0);
    let place = "kernel `k`, block 0, thread 40, PTX line 7";
    assert_fault(launch(store, 1, 41, buffer), 700, place);
    assert_fault(launch(store, 1, 1, buffer - 4), 700, "out of bounds: Write of 4 bytes at offset -4");
    assert_fault(launch(store, 1, 1, 0), 700, "illegal address");
    assert_eq!(call!(cuMemFree_v2(buffer)), 0);
    assert_fault(launch(store, 1, 1, buffer), 700, "freed");
}

#[test]
fn shared_and_parameter_bounds() {
    let store = kernel("mad.lo.u32 %r0, %t, 4, tile; st.shared.u32 [%r0], %t;");
    assert_eq!(launch(store, 1, 64, 0), 0);
    assert_fault(launch(store, 1, 65, 0), 700, "offset 256 of `tile`");
    let read = kernel("mad.wide.u32 %rd0, %t, 4, arg; ld.param.u32 %r0, [%rd0];");
    assert_eq!(launch(read, 1, 2, 0), 0);
    assert_fault(launch(read, 1, 3, 0), 700, "offset 8 of `arg`");
}

#[test]
fn state_spaces() {
    assert_fault(launch(kernel("st.global.u32 [tile], 0;"), 1, 1, 0), 717, "wrong state space");
    assert_fault(launch(kernel("st.u32 [arg], 0;"), 1, 1, 0), 717, "read-only");
}

#[test]
fn alignment() {
    let read = kernel("ld.global.cs.v4.f32 {%r0, %r1, %r2, %r3}, [%base];");
    let buffer = zeros(64);
    assert_eq!(launch(read, 1, 1, buffer + 16), 0);
    assert_fault(launch(read, 1, 1, buffer + 8), 716, "misaligned");
}

#[test]
fn uninitialised_reads() {
    let read = kernel("ld.global.u32 %r0, [%own];");
    let (buffer, copy) = (allocate(8), zeros(8));
    assert_eq!(call!(cuMemsetD8Async(buffer, 1u8, 7usize, 0usize)), 0);
    assert_eq!(launch(read, 1, 1, buffer), 0);
    assert_fault(launch(read, 1, 2, buffer), 719, "uninitialised");
    assert_eq!(call!(cuMemcpyDtoDAsync_v2(copy, buffer, 8usize, 0usize)), 0);
    assert_fault(launch(read, 1, 2, copy), 719, "uninitialised");
    let shared = kernel("setp.eq.u32 %p0, %b, 0; @%p0 st.shared.u32 [tile], 1; ld.shared.u32 %r0, [tile];");
    assert_fault(launch(shared, 2, 1, 0), 719, "block 1");
}

#[test]
fn grid_barrier_works_in_any_order() {
    let barrier = kernel(GRID_BARRIER);
    for order in [c"forward", c"reverse", c"1", c"2"] {
        set(c"order", order);
        let buffer = zeros(36);
        assert_eq!(launch(barrier, 4, 1, buffer), 0);
        assert_eq!(download(buffer + 16, 4), [4, 3, 2, 1]);
    }
}

#[test]
fn missing_grid_barrier_shows() {
    let hasty = kernel(&GRID_BARRIER.replace("@%p0 bra WAIT;", ""));
    for (order, seen) in [(c"forward", [0, 0, 2, 1]), (c"reverse", [4, 3, 0, 0])] {
        set(c"order", order);
        let buffer = zeros(36);
        assert_eq!(launch(hasty, 4, 1, buffer), 0);
        assert_eq!(download(buffer + 16, 4), seen);
    }
}

#[test]
fn missing_block_barrier_shows() {
    let swap = |distance: u32, barrier: &str| {
        let body = format!(
            "mad.lo.u32 %r0, %t, 4, tile; st.shared.u32 [%r0], %t; {barrier}
            xor.b32 %r1, %t, {distance}; mad.lo.u32 %r0, %r1, 4, tile; ld.shared.u32 %r2, [%r0];"
        );
        launch(kernel(&body), 1, 64, 0)
    };
    assert_eq!(swap(32, "bar.sync 0;"), 0);
    assert_fault(swap(32, ""), 719, "uninitialised");
    set(c"lockstep", c"0");
    assert_eq!(swap(1, "bar.warp.sync -1;"), 0);
    assert_fault(swap(1, ""), 719, "uninitialised");
}

#[test]
fn shuffled_order_shares_out_tickets() {
    let draw = kernel(
        "NEXT: atom.global.add.u32 %r0, [%base], 1; setp.ge.u32 %p0, %r0, 32; @%p0 ret;
        mad.wide.u32 %rd0, %r0, 4, %base; st.global.u32 [%rd0+4], %b; bra NEXT;",
    );
    let owners = |order| {
        set(c"order", order);
        let buffer = zeros(4 * 33);
        assert_eq!(launch(draw, 4, 1, buffer), 0);
        download(buffer + 4, 32)
    };
    assert_eq!(owners(c"reverse"), [3; 32]);
    let shuffled = owners(c"5");
    assert!((0..4).all(|block| shuffled.contains(&block)));
    assert_eq!(owners(c"5"), shuffled);
    assert_ne!(owners(c"6"), shuffled);
}

#[test]
fn deadlocks() {
    let barrier = kernel(GRID_BARRIER);
    assert_fault(launch(barrier, 3, 1, zeros(36)), 702, "deadlock: waiting on memory");
    assert_fault(launch_plain(barrier, 4, 1, zeros(36)), 702, "not cooperative");
    assert_fault(launch(kernel("SPIN: bra SPIN;"), 1, 1, 0), 702, "endless loop");
    assert_fault(launch(kernel("SPIN: bar.sync 0; bra SPIN;"), 1, 1, 0), 702, "endless loop");
    let absent = kernel("setp.lt.u32 %p0, %t, 8; @%p0 shfl.sync.bfly.b32 %r0, %t, 1, 31, -1; bar.sync 0;");
    assert_fault(launch(absent, 1, 32, 0), 702, "never arrives");
}

#[test]
fn misused_collectives_and_traps() {
    let split = kernel("setp.lt.u32 %p0, %t, 32; @%p0 bar.sync 0; @!%p0 bar.sync 0;");
    assert_fault(launch(split, 1, 64, 0), 715, "divergent barrier");
    let outsider = kernel("shfl.sync.idx.b32 %r0, %t, 0, 31, 0xff;");
    assert_fault(launch(outsider, 1, 9, 0), 715, "member mask; kernel `k`, block 0, thread 8");
    let trap = kernel("setp.eq.u32 %p0, %t, 35; @%p0 trap;");
    assert_fault(launch(trap, 1, 64, 0), 719, "trap; kernel `k`, block 0, thread 35");
}

#[test]
fn unknown_ptx_is_refused_by_name() {
    for (body, message) in [
        ("sad.u32 %r0, %t, %t, 0;", "unknown instruction: `sad.u32` at PTX line 7"),
        ("add.rq.f32 %r0, %t, %t;", "unknown modifier `.rq`"),
        ("ld.global.L3::keep.u32 %r0, [%base];", "unknown modifier `.L3::keep`"),
        ("add.u32 %r0, %t;", "unexpected operands"),
        ("mov.u32 %r0, %clock;", "unknown name `%clock`"),
        ("add.rz.f64 %rd0, %rd1, %rd1;", "unknown instruction: `add.rz.f64`"),
        ("mul.ftz.f32 %r0, %t, %t;", "unknown modifier `.ftz`"),
        ("mov.u64 %rd0, tile+4;", "unknown name `+`"),
        ("mov.f32 %r0, 1.5;", "expected a number"),
        ("bra NOWHERE;", "unknown label `NOWHERE`"),
        (".tex .u32 t;", "unknown directive `.tex` at PTX line 7"),
    ] {
        assert_fault(load(&source(body)).unwrap_err(), 218, message);
    }
}
