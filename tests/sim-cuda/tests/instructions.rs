//! Instructions give the results that PTX and IEEE 754 define.

use half::{bf16, f16};

use super::*;
use crate::float::{Format, Rounding};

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
        ("add.cc.u32 %r1, -1, 1; addc.u32 %r0, 5, 0;", 6),
        ("sub.cc.u32 %r1, 0, 1; subc.u32 %r0, 5, 0;", 4),
        ("{ .reg.b16 a, b; mov.b32 {a, b}, 0x11112222; mov.b32 %r0, {b, a}; }", 0x2222_1111),
        ("st.shared.u8 [tile], 0x80; ld.shared.s8 %r0, [tile];", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, -5;", 0),
        ("cvt.s32.s8 %r0, 0x1ff;", u32::MAX),
        ("cvt.rni.s32.f32 %r0, 2.5;", 2),
        ("cvt.rzi.s32.f64 %r0, 5000000000.0;", 0x7fff_ffff),
        ("cvt.rzi.u32.f32 %r0, 0f7fc00000;", 0),
        ("cvt.rz.f32.u32 %r0, -1;", 0x4f7f_ffff),
        ("cvt.rz.f16.f32 %r0, 70000.0;", 0x7bff),
        ("cvt.rn.f16.f64 %r0, 0d3ff0020000000001;", 0x3c01),
        ("cvt.rn.bf16x2.f32 %r0, 1.0, -2.0;", 0x3f80_c000),
        ("cvt.sat.f32.f32 %r0, 1.5;", 0x3f80_0000),
        ("add.rp.f32 %r0, 1.0, 0f00000001;", 0x3f80_0001),
        ("sub.rm.f32 %r0, 1.0, 1.0;", 0x8000_0000),
        ("mul.rm.f32 %r0, 0.0, 1.0;", 0),
        ("div.rz.f32 %r0, 1.0, 3.0;", 0x3eaa_aaaa),
        ("sqrt.rp.f32 %r0, 2.0;", 0x3fb5_04f4),
        ("mul.rn.f32 %r0, 0f00800000, 0.5;", 0x0040_0000),
        ("mul.rn.ftz.f32 %r0, 0f00800000, 0.5;", 0),
        ("div.rn.f32 %r0, 0.0, 0.0;", 0x7fff_ffff),
        ("min.f32 %r0, 0.0, -0.0;", 0x8000_0000),
        ("max.f32 %r0, 0f7fc00000, 1.0;", 0x3f80_0000),
        ("copysign.f32 %r0, -1.0, 2.0;", 0xc000_0000),
        ("ex2.approx.ftz.f32 %r0, 3.0;", 0x4100_0000),
        ("setp.ne.f32 %p0, 0f7fc00000, 1.0; selp.u32 %r0, 1, 0, %p0;", 0),
        ("setp.ltu.f32 %p0, 0f7fc00000, 1.0; selp.u32 %r0, 1, 0, %p0;", 1),
        ("setp.lt.s32 %p0|%p1, -1, 0; setp.hi.and.u32 %p2, -1, 0, !%p1; selp.u32 %r0, 1, 0, %p2;", 1),
        ("testp.subnormal.f32 %p0, 0f00000001; selp.u32 %r0, 1, 0, %p0;", 1),
    ] {
        assert_eq!(results(&source(body), 1), [expected], "{body}");
    }
}

#[test]
fn lanes_exchange_and_diverge() {
    type ByThread = fn(u32) -> u32;
    let cases: [(&str, ByThread); 7] = [
        ("shfl.sync.bfly.b32 %r0, %t, 5, 31, -1;", |t| t ^ 5),
        ("shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1;", |t| if t % 8 < 6 { t + 2 } else { t }),
        ("shfl.sync.up.b32 %r0|%p0, %t, 1, 0, -1; @!%p0 mov.u32 %r0, 99;", |t| if t % 32 == 0 { 99 } else { t - 1 }),
        ("and.b32 %r1, %t, 16; shl.b32 %r1, 0xffff, %r1; shfl.sync.idx.b32 %r0, %t, 3, 0x101f, %r1;", |t| {
            t / 16 * 16 + 3
        }),
        ("setp.lt.u32 %p0, %t, 35; vote.sync.ballot.b32 %r0, %p0, -1;", |t| if t < 32 { u32::MAX } else { 7 }),
        ("setp.lt.u32 %p0, %t, 35; bar.red.popc.u32 %r0, 0, %p0;", |_| 35),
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
    let module = ".const .align 4 .u32 table[3] = {7, 9}; .global .u32 base = 100;
        .func (.param .b32 out) look(.param .b32 in) {
            .reg .b32 %r<2>; .reg .b64 %a;
            ld.param.b32 %r0, [in+0]; mad.wide.u32 %a, %r0, 4, table; ld.const.u32 %r0, [%a];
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
        assert_eq!(Format::F16.widen(bits.into()).to_bits(), f16::from_bits(bits).to_f64().to_bits());
    }
    // Every tie, and its neighbours.
    let floats = (0..1 << 20).flat_map(|high: u32| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low)));
    for x in floats.filter(|x| !x.is_nan()) {
        let narrow = |format: Format| format.narrow(x.into(), Rounding::Nearest) as u16;
        assert_eq!(narrow(Format::F16), f16::from_f32(x).to_bits(), "{x:e}");
        assert_eq!(narrow(Format::BF16), bf16::from_f32(x).to_bits(), "{x:e}");
    }
}

#[test]
fn roundings_agree_with_the_host_and_enclose_it() {
    let values: Vec<_> = patterns().map(f64::from_bits).filter(|x| x.is_finite()).take(90_000).collect();
    let format = Format::F64;
    for &[a, b, c] in values.as_chunks().0 {
        let cases: [(f64, &dyn Fn(Rounding) -> u64); 5] = [
            (a.mul_add(b, c), &|rounding| format.fma(a, b, c, rounding)),
            (a.mul_add(b, -(a * b)), &|rounding| format.fma(a, b, -(a * b), rounding)),
            (a * b, &|rounding| format.multiply(a, b, rounding)),
            (a / b, &|rounding| format.divide(a, b, rounding)),
            (a.abs().sqrt(), &|rounding| format.sqrt(a.abs(), rounding)),
        ];
        for (host, operation) in cases {
            let [nearest, zero, down, up] = [Rounding::Nearest, Rounding::Zero, Rounding::Down, Rounding::Up]
                .map(|rounding| f64::from_bits(operation(rounding)));
            assert_eq!(nearest.to_bits(), host.to_bits(), "{a:e} {b:e} {c:e}");
            assert!((down == host || up == host) && (down == up || down.next_up() == up));
            assert_eq!(zero, if down < 0.0 { up } else { down });
        }
    }
}
