//! Corners of the instruction set, with values worked out from the PTX manual.

use crate::harness::run;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(code, expected) in cases {
        let code = code.replace('$', "result");
        assert_eq!(run(1, &format!("{code};"))[0], expected, "{code} should give {expected:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("div.s32 $, -7, 2", -3i32 as u32),
        ("rem.s32 $, -7, 2", u32::MAX),
        ("div.s32 $, 0x80000000, -1", 0x8000_0000),
        ("mul.hi.s32 $, -2, 0x40000001", u32::MAX),
        ("mul.hi.u64 %d0, -1, -1; cvt.u32.u64 $, %d0", 0xffff_fffe),
        ("mul.wide.s16 $, -300, 300", -90000i32 as u32),
        ("mul24.lo.s32 $, 0xffffff, 5", -5i32 as u32),
        ("add.sat.s32 $, 0x7fffffff, 1", 0x7fff_ffff),
        ("add.cc.u32 %r0, -1, 1; addc.u32 $, 4, 5", 10),
        ("sub.cc.u32 %r0, 0, 1; subc.u32 $, 9, 5", 3),
        ("mad.lo.cc.u32 %r0, -1, 2, 2; madc.hi.u32 $, -1, 2, 0", 2),
        ("add.s16 %h0, 0x7fff, 1; shr.s16 %h0, %h0, 20; cvt.u32.u16 $, %h0", 0xffff),
        ("dp2a.lo.u32.u32 $, 0xffff0003, 0x01010205, 7", 7 + 3 * 5 + 0xffff * 2),
        ("dp2a.hi.s32.u32 $, 0xffff0003, 0x02ff0101, 7", 7 + 3 * 255 - 2),
        ("dp4a.u32.s32 $, 0xff030201, 0x01ff0504, 7", 7 + 4 + 10 - 3 + 255),
        ("add.s16x2 $, 0x0001ffff, 0x00020002", 0x0003_0001),
        ("min.s16x2 $, 0x0001ffff, 0x80000002", 0x8000_ffff),
        ("shl.b32 $, 1, 32", 0),
        ("shf.l.wrap.b32 $, 0x80000000, 1, 33", 3),
        ("shf.r.clamp.b32 $, 1, 7, 40", 7),
        ("bfe.s32 $, 0xf00, 8, 4", u32::MAX),
        ("bfe.u32 $, 0x80000000, 31, 8", 1),
        ("bfi.b32 $, 0xab, 0x11111111, 28, 8", 0xb111_1111),
        ("prmt.b32 $, 0x33221180, 0x77665544, 0x8714", 0xff77_1144),
        ("lop3.b32 $, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("ld.global.nc.L1::no_allocate.L2::256B.u32 $, [input+8]", 2),
        (
            "createpolicy.fractional.L2::evict_first.b64 %d0, 1.0; ld.global.L2::cache_hint.u32 $, [input+12], %d0",
            3,
        ),
        ("clz.b32 $, 0", 32),
        ("bfind.s32 $, -5", 2),
        ("brev.b32 $, 6", 0x6000_0000),
        ("mov.b32 {%h0, %h1}, 0x12345678; mov.b32 $, {%h1, %h0}", 0x5678_1234),
        ("st.shared.u8 [tile], 0x80; ld.shared.s8 %d0, [tile]; mov.b64 {_, $}, %d0", u32::MAX),
        ("setp.lt.and.s32 %p0|%p1, 1, -1, first; selp.u32 $, 3, 4, %p1", 3),
        ("atom.global.inc.u32 %r0, [input+20], 5; ld.global.u32 $, [input+20]", 0),
    ]);
}

#[test]
fn floats() {
    check(&[
        ("add.rp.f32 $, 0f3f800000, 0f00000001", 0x3f80_0001),
        ("sub.rz.f32 $, 0f3f800000, 0f00000001", 0x3f7f_ffff),
        ("add.rm.f32 $, 0f3f800000, 0fbf800000", 0x8000_0000),
        ("mul.rz.f32 $, 0f7f000000, 0f7f000000", 0x7f7f_ffff),
        ("mul.ftz.f32 $, 0f80400000, 0f7f000000", 0x8000_0000),
        ("fma.rn.f32 $, 0f3f800001, 0f3f800001, 0fbf800002", 0x2880_0000),
        ("div.rz.f32 $, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.approx.f32 $, 0f7f000000, 0f7f000000", 0),
        ("sqrt.rp.f32 $, 2.0", 0x3fb5_04f4),
        ("div.rp.f64 %d0, 1.0, 3.0; mov.b64 {$, _}, %d0", 0x5555_5556),
        ("add.sat.f32 $, 0f7fc00000, 1.0", 0),
        ("max.f32 $, 0f7fc00000, 0fbf800000", 0xbf80_0000),
        ("max.NaN.f32 $, 0f7fc00000, 0fbf800000", 0x7fff_ffff),
        ("min.f32 $, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 $, 0fbf800000, 0f40000000", 0xc000_0000),
        ("ex2.approx.ftz.f32 $, 0fff800000", 0),
        ("fma.rn.f16x2 $, 0x40003c00, 0x42004200, 0x3c003c00", 0x4700_4400),
        // A product on a tie, which the least of addends breaks.
        ("fma.rn.bf16x2 $, 0x3fc03fc0, 0x3f813f81, 0x00018001", 0x3fc2_3fc1),
        ("sub.f16x2 $, 0x640f6400, 0x64086408", 0x4700_c800),
        ("rcp.approx.ftz.f32 $, 3.0", 0x3eaa_aaaa),
        ("ex2.approx.ftz.f32 $, 0.5", 0x3fb5_04f2),
        ("div.full.f32 $, 5.0, 3.0", 0x3fd5_5556),
        ("tanh.approx.f32 $, 1.0", 0x3f43_0000),
        ("set.gtu.f32.f32 $, 0f7fc00000, 0f00000000", 0x3f80_0000),
        ("testp.subnormal.f32 %p0, 0f00000001; selp.u32 $, 1, 0, %p0", 1),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.rni.s32.f32 $, 2.5", 2),
        ("cvt.rmi.s32.f32 $, -0.5", u32::MAX),
        ("cvt.rzi.u32.f32 $, -3.0", 0),
        ("cvt.rzi.s32.f32 $, 0f7f800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 $, 0f7fc00000", 0),
        ("cvt.rpi.f32.f32 $, -0.5", 0x8000_0000),
        ("cvt.rn.f32.u64 $, 0x8000008000000001", 0x5f00_0001),
        ("cvt.rz.f32.s32 $, 0x7fffffff", 0x4eff_ffff),
        ("cvt.sat.u8.s32 $, 300", 255),
        ("cvt.s32.s8 $, 0x180", -128i32 as u32),
        ("cvt.rn.f16x2.f32 $, 1.0, 65520.0", 0x3c00_7c00),
        ("cvt.rn.satfinite.f16x2.f32 $, 1.0, -65520.0", 0x3c00_fbff),
        ("cvt.rn.relu.bf16x2.f32 $, -1.0, 0f3f818000", 0x3f82),
        ("cvt.rn.f16.f64 %h0, 0d3ff0020000000001; cvt.u32.u16 $, %h0", 0x3c01),
        ("cvt.rna.tf32.f32 $, 0f3f801000", 0x3f80_2000),
    ]);
}

#[test]
fn tensor_cores_ignore_the_low_bits_of_tf32() {
    let body = "mov.b32 %r0, 0f3f801fff; mov.b32 %r1, 0;
        mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {result, %r2, %r3, %r4}, {%r0, %r0},
        {%r0}, {%r1, %r1, %r1, %r1};";
    assert_eq!(run(32, body), [4f32.to_bits(); 32]);
}

#[test]
fn integer_tensor_cores_take_each_operand_as_its_type_says() {
    for (types, start, expected) in [
        ("s32.s8.s8", 7, 7 + 32 * 2),
        ("s32.u8.s8", 7, 7 - 32 * 255 * 2),
        ("s32.s8.u8", 7, 7 - 32 * 254),
        ("s32.u8.u8", 7, 7 + 32 * 255 * 254),
        ("s32.s8.s8", i32::MAX, i32::MIN + 63),
        ("satfinite.s32.s8.s8", i32::MAX, i32::MAX),
    ] {
        let body = format!(
            "mov.b32 %r0, -1; mov.b32 %r1, 0xfefefefe; mov.b32 %r5, {start};
            mma.sync.aligned.m16n8k32.row.col.{types}.s32 {{result, %r2, %r3, %r4}}, {{%r0, %r0, %r0, %r0}},
            {{%r1, %r1}}, {{%r5, %r5, %r5, %r5}};"
        );
        assert_eq!(run(32, &body), [expected as u32; 32], "{types}");
    }
}
