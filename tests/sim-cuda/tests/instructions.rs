//! Instructions give the results that PTX and IEEE 754 define.

use half::{bf16, f16};

use super::*;
use crate::float::{BF16, F16, F32, Format, Rounding};

/// The `%r0` of each thread.
fn results(text: &str, threads: u32) -> Vec<u32> {
    let function = load(&text.replace("ret; }", "st.global.u32 [%own], %r0; ret; }")).unwrap();
    let buffer = allocate(4 * threads as usize);
    assert_eq!(launch(function, 1, threads, buffer), 0);
    download(buffer, threads as usize)
}

#[test]
fn scalar_results() {
    for (body, expected) in [
        ("mul.hi.s32 %r0, -2, 3;", u32::MAX),
        ("mul.hi.u64 %rd0, -1, -1; cvt.u32.u64 %r0, %rd0;", 0xffff_fffe),
        ("mul.wide.s16 %r0, 0xffff, 2;", -2i32 as u32),
        ("rem.s32 %r0, -7, 2;", u32::MAX),
        ("min.u32 %r0, -1, 5;", 5),
        ("min.s32 %r0, -1, 5;", u32::MAX),
        ("shr.s32 %r0, 0x80000000, 99;", u32::MAX),
        ("shl.b32 %r0, 1, 32;", 0),
        ("shf.l.wrap.b32 %r0, 0xa0000000, 1, 36;", 0x1a),
        ("shf.r.clamp.b32 %r0, 1, 2, 36;", 2),
        ("bfe.s32 %r0, 0xa50, 8, 4;", -6i32 as u32),
        ("bfe.u32 %r0, -1, 28, 8;", 15),
        ("bfi.b32 %r0, 0xab, 0x1111, 4, 4;", 0x11b1),
        ("prmt.b32 %r0, 0x33221180, 0x77665544, 0x8714;", 0xff77_1144),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x6a;", 0x6a),
        ("clz.b32 %r0, 0x100;", 23),
        ("popc.b32 %r0, -1;", 32),
        ("brev.b32 %r0, 3;", 0xc000_0000),
        ("{ .reg.b16 a, b; mov.b32 {a, b}, 0x11112222; mov.b32 %r0, {b, a}; }", 0x2222_1111),
        ("st.shared.u8 [tile], 0x80; ld.shared.s8 %r0, [tile];", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, -5;", 0),
        ("cvt.s32.s8 %r0, 0x1ff;", u32::MAX),
        ("cvt.rni.s32.f32 %r0, 0f40200000;", 2),
        ("cvt.rzi.s32.f64 %r0, 0d41f2a05f20000000;", 0x7fff_ffff),
        ("cvt.rzi.u32.f32 %r0, 0f7fc00000;", 0),
        ("cvt.rz.f32.u32 %r0, -1;", 0x4f7f_ffff),
        ("cvt.rz.f16.f32 %r0, 0f4788b800;", 0x7bff),
        ("cvt.rn.f16.f64 %r0, 0d3ff0020000000001;", 0x3c01),
        ("cvt.rn.bf16x2.f32 %r0, 0f3f800000, 0fc0000000;", 0x3f80_c000),
        ("cvt.sat.f32.f32 %r0, 0f3fc00000;", 0x3f80_0000),
        ("add.rp.f32 %r0, 0f3f800000, 0f00000001;", 0x3f80_0001),
        ("add.rm.f32 %r0, 0f3f800000, 0fbf800000;", 0x8000_0000),
        ("mul.rm.f32 %r0, 0f00000000, 0f3f800000;", 0),
        ("mul.rn.f32 %r0, 0f00800000, 0f3f000000;", 0x0040_0000),
        ("div.rn.f32 %r0, 0f00000000, 0f00000000;", 0x7fff_ffff),
        ("min.f32 %r0, 0f00000000, 0f80000000;", 0x8000_0000),
        ("max.f32 %r0, 0f7fc00000, 0f3f800000;", 0x3f80_0000),
        ("copysign.f32 %r0, 0fbf800000, 0f40000000;", 0xc000_0000),
        ("ex2.approx.ftz.f32 %r0, 0f40400000;", 0x4100_0000),
        ("setp.ne.f32 %p0, 0f7fc00000, 0f3f800000; selp.u32 %r0, 1, 0, %p0;", 0),
        ("setp.ltu.f32 %p0, 0f7fc00000, 0f3f800000; selp.u32 %r0, 1, 0, %p0;", 1),
        ("set.lt.u32.s32 %r0, -1, 0;", u32::MAX),
        ("set.hi.f32.u32 %r0, -1, 0;", 0x3f80_0000),
        ("fma.rm.f32 %r0, 0f00000001, 0f80000001, 0f3f800000;", 0x3f7f_ffff),
        ("cvt.rn.f32.u64 %r0, 0x8000008000000001;", 0x5f00_0001),
        ("cvt.rn.f32.s32 %r0, -3;", 0xc040_0000),
        ("rcp.approx.ftz.f32 %r0, 0f00400000;", 0x7f80_0000),
        ("prefetch.global.L2 [%base+4096]; st.shared.u32 [tile], 5; atom.shared.cas.b32 %r0, [tile], 5, 6;", 5),
        ("st.shared.u32 [tile], 5; red.shared.max.s32 [tile], 6; ld.shared.u32 %r0, [tile];", 6),
    ] {
        assert_eq!(results(&source(body), 1), [expected], "{body}");
    }
}

#[test]
fn lanes_exchange_and_diverge() {
    type ByThread = fn(u32) -> u32;
    let cases: [(&str, ByThread); 5] = [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |t| t ^ 5),
        ("shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1;", |t| if t % 8 < 6 { t + 2 } else { t }),
        ("shfl.sync.up.b32 %r0|%p0, %t, 1, 0, -1; @!%p0 mov.u32 %r0, 99;", |t| if t % 32 == 0 { 99 } else { t - 1 }),
        ("and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; shfl.sync.idx.b32 %r0, %t, 3, 0x101f, %r1;", |t| {
            t / 16 * 16 + 3
        }),
        (
            "rem.u32 %r1, %t, 3; mov.u32 %r0, 0; T: .branchtargets A, B, C; brx.idx %r1, T;
            A: add.u32 %r0, %r0, 1; B: add.u32 %r0, %r0, 10; C: shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;",
            |t| [11, 10, 0][(t ^ 1) as usize % 3],
        ),
    ];
    for lockstep in [c"1", c"0"] {
        set(c"lockstep", lockstep);
        for (body, expected) in cases {
            assert_eq!(results(&source(body), 64), Vec::from_iter((0..64).map(expected)), "{body}");
        }
    }
}

#[test]
fn calls_and_tables() {
    let module = ".global .align 4 .u32 table[3] = {7, 9}; .global .u32 base = 100;
        .func (.param .b32 out) look(.param .b32 in) {
            .reg .b32 %r<2>; .reg .b64 %a;
            ld.param.b32 %r0, [in+0]; mad.wide.u32 %a, %r0, 4, table; ld.global.u32 %r0, [%a];
            ld.global.u32 %r1, [base]; add.u32 %r0, %r0, %r1; st.param.b32 [out+0], %r0; ret;
        } .visible";
    let body = "{ .param .b32 a; .param .b32 b; st.param.b32 [a], %t;
        call.uni (b), look, (a); ld.param.b32 %r0, [b]; }";
    assert_eq!(results(&source(body).replace(".visible", module), 3), [107, 109, 100]);
}

/// Bit patterns from a fixed xorshift sequence.
fn patterns() -> impl Iterator<Item = u64> {
    std::iter::successors(Some(0x2545_f491_4f6c_dd1d_u64), |&x| {
        let x = x ^ x << 13;
        let x = x ^ x >> 7;
        Some(x ^ x << 17)
    })
}

#[test]
fn sixteen_bit_formats_agree_with_half() {
    for bits in (0..=u16::MAX).filter(|&bits| !f16::from_bits(bits).is_nan()) {
        assert_eq!(F16.widen(bits.into()).to_bits(), f16::from_bits(bits).to_f64().to_bits());
    }
    // Every tie, and its neighbours.
    let floats = (0..1 << 20).flat_map(|high: u32| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)));
    for x in floats.filter(|x| !x.is_nan()) {
        let narrow = |format: Format| format.narrow(x.into(), Rounding::Nearest) as u16;
        assert_eq!(narrow(F16), f16::from_f32(x).to_bits(), "{x:e}");
        assert_eq!(narrow(BF16), bf16::from_f32(x).to_bits(), "{x:e}");
    }
}

#[test]
fn roundings_agree_with_the_host_and_enclose_it() {
    let values: Vec<_> = patterns().map(|x| f32::from_bits(x as u32)).filter(|x| x.is_finite()).take(90_000).collect();
    for &[a, b, c] in values.as_chunks().0 {
        for c in [c, 0.0, -(a * b).clamp(f32::MIN, f32::MAX)] {
            let fma = |rounding: Rounding| F32.narrow(rounding.sum(f64::from(a) * f64::from(b), c.into()), rounding);
            let [nearest, zero, down, up] = [Rounding::Nearest, Rounding::Zero, Rounding::Down, Rounding::Up]
                .map(|rounding| f32::from_bits(fma(rounding) as u32));
            let host = a.mul_add(b, c);
            assert_eq!(nearest.to_bits(), host.to_bits(), "{a:e} {b:e} {c:e}");
            assert!((down == host || up == host) && (down == up || down.next_up() == up));
            assert_eq!(zero, if down < 0.0 { up } else { down });
        }
    }
}
