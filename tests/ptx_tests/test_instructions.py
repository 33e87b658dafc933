"""The corners of scalar instructions, where PTX differs from NumPy. The results are worked out from the manual."""

import pytest

pytest.importorskip("jax", minversion="0.11")

from tests.ptx.snippets import run_snippet

NAN = "0f7FC00000"
ONE = "0f3F800000"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("div.s32 value, -7, 2;", -3),
        ("rem.s32 value, -7, 2;", -1),
        ("mul.hi.s32 value, -2, 3;", -1),
        ("mul.hi.u32 value, -2, 3;", 2),
        ("mul.hi.u64 buffer, -2, 3; cvt.u32.u64 value, buffer;", 2),
        ("min.relu.s32 value, -5, 3;", 0),
        ("shl.b32 value, 1, 32;", 0),
        ("shr.s32 value, -8, 40;", -1),
        ("shr.u32 value, -8, 28;", 15),
        ("shf.l.wrap.b32 value, 0xF0000000, 1, 36;", 0x1F),
        ("bfe.u32 value, 0xABCD, 4, 8;", 0xBC),
        ("bfe.s32 value, 0xABCD, 4, 8;", 0xBC - 0x100),
        ("bfe.u32 value, 0xF0000000, 28, 8;", 0xF),
        ("bfi.b32 value, 0xFF, 0x1000, 4, 4;", 0x10F0),
        ("lop3.b32 value, 0xF0, 0xCC, 0xAA, 0x1A;", 0x1A),
        ("lop3.b32 value, 0x1234, 0x0F0F, 0x4000, 0xEA;", 0x4204),
        ("prmt.b32 value, 0x33221100, 0x77668544, 0xD527;", 0xFF852277),
        ("cvt.s32.s8 value, 0x180;", -128),
        ("mov.b32 {low, high}, 0x11112222; mov.b32 value, {high, low};", 0x22221111),
        (f"setp.ne.f32 last, {NAN}, {ONE}; selp.u32 value, 1, 0, last;", 0),
        (f"setp.ltu.f32 last, {NAN}, {ONE}; selp.u32 value, 1, 0, last;", 1),
        (f"max.f32 value, {NAN}, {ONE};", 0x3F800000),
        (f"max.NaN.f32 value, {NAN}, {ONE}; setp.nan.f32 last, value, value; selp.u32 value, 1, 0, last;", 1),
        (f"mul.f32 value, 0f80000001, {ONE};", 0x80000001),
        (f"mul.ftz.f32 value, 0f80000001, {ONE};", 0x80000000),
        # (1 + 2^-12)^2 - 1 keeps its last term only if the product is not rounded.
        ("fma.rn.f32 value, 0f3F800800, 0f3F800800, 0fBF800000;", 0x3A000400),
        ("cvt.rn.bf16x2.f32 value, 0f3F808000, 0f3F818000;", 0x3F803F82),  # Ties go to the even neighbour.
        (f"cvt.rn.satfinite.e4m3x2.f32 low, 0f7F800000, {ONE}; cvt.u32.u16 value, low;", 0x7E38),
        ("cvt.rn.f16x2.e4m3x2 value, 0x7E38;", 0x5F003C00),
        ("cvt.rzi.s32.f32 value, 0f7F800000;", 2**31 - 1),
    ],
)
def test_result(body, expected):
    assert run_snippet(f"{body} st.global.b32 [global], value;")[0] == expected % 2**32
