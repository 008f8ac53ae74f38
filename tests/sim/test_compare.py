"""Comparison, selection, predicates and moves."""

import itertools
import math
import operator

import numpy as np
import pytest

from .exact import DTYPES
from .harness import evaluate, per_thread

RELATIONS = ["eq", "ne", "lt", "le", "gt", "ge"]
TID = np.arange(32)


def pairs(values, dtype):
    return [np.array(column).astype(dtype) for column in zip(*itertools.product(values, repeat=2))]


@pytest.mark.parametrize("kind", ["u16", "s16", "u32", "s32", "u64", "s64"])
def test_integer_relations(kind):
    a, b = pairs([-2, 0, 1, 7], f"{kind[0].replace('s', 'i')}{int(kind[1:]) // 8}")
    for relation in RELATIONS:
        np.testing.assert_array_equal(
            evaluate(f"setp.{relation}.{kind}", bool, a, b), getattr(operator, relation)(a, b)
        )


@pytest.mark.parametrize("kind", ["f16", "bf16", "f32", "f64"])
def test_float_relations(kind):
    a, b = pairs([-2, -0.0, 0, 1, math.inf, math.nan], np.float64)
    unordered = np.isnan(a) | np.isnan(b)
    expected = {"num": ~unordered, "nan": unordered}
    for relation in RELATIONS:
        holds = getattr(operator, relation)(a, b)
        expected |= {relation: holds & ~unordered, f"{relation}u": holds | unordered}
    for name, flags in expected.items():
        actual = evaluate(f"setp.{name}.{kind}", bool, a.astype(DTYPES[kind]), b.astype(DTYPES[kind]))
        np.testing.assert_array_equal(actual, flags, name)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("setp.lt.and.u32 p0, tid, 9, !first;", (TID < 9) & (TID != 0)),
        ("setp.hi.or.u32 p1|p0, tid, 9, first;", TID <= 9),
        ("setp.lt.xor.u32 p0, tid, 9, first;", (TID < 9) & (TID != 0)),
        ("setp.lt.u32 p1, tid, 9; and.pred p0, p1, !first;", (TID < 9) & (TID != 0)),
        ("not.pred p1, first; mov.pred p2, -1; xor.pred p0, p1, p2;", TID == 0),
        ("mov.b32 r1, 0x3c000000; mov.b32 r2, 0; setp.gt.f16x2 p1|p2, r1, r2; and.pred p0, !p1, p2;", TID >= 0),
        ("setp.eq.ftz.f32 p0, tid, 0f00000000;", TID >= 0),
    ],
)
def test_predicates(body, expected):
    np.testing.assert_array_equal(per_thread(f"{body} selp.u32 r0, 1, 0, p0;"), expected)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("selp.u32 r0, 3, 4, !first;", 3 + (TID == 0)),
        ("sub.s32 r1, tid, 4; slct.u32.s32 r0, 1, 2, r1;", 1 + (TID < 4)),
        ("set.lt.u32.s32 r0, tid, 4;", (TID < 4) * 0xFFFF_FFFF),
        ("set.lt.and.f32.s32 r0, tid, 4, first;", (TID == 0) * 0x3F80_0000),
        ("mov.b32 r1, 0x3c000000; mov.b32 r2, 0; set.gt.u32.f16x2 r0, r1, r2;", 0xFFFF_0000),
        ("cvt.u16.u32 h0, tid; mov.b32 r0, {h0, 7};", TID + 0x70000),
        ("mov.b64 d0, 0x0004000300020001; mov.b64 {h0, h1, _, h3}, d0; mov.b32 r0, {h3, h1};", 0x20004),
        ("mov.b64 d0, {5, tid}; mov.b64 {_, r0}, d0;", TID),
        (".reg .b8 c<4>; mov.b32 {c0, c1, c2, c3}, tid; mov.b32 r0, {c3, c2, c1, c0};", TID << 24),
        ("mov.b32 r0, 1; @first mov.b32 r0, 2; @!first add.u32 r0, r0, 4;", 5 - 3 * (TID == 0)),
        ("mov.f32 r0, -1.5;", 0xBFC0_0000),
        ("mov.f32 r0, 0d3FF8000000000000;", 0x3FC0_0000),
        ("mov.u32 r0, 010; add.u32 r0, r0, 0b11; add.u32 r0, r0, 0x10U;", 27),
    ],
)
def test_selection_and_moves(body, expected):
    np.testing.assert_array_equal(per_thread(body), expected)
