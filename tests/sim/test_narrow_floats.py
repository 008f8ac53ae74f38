"""Four- and six-bit floats and block scales, in `cvt` and in `mma.sync`."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

from despina import sim

from .exact import assert_identical
from .harness import aligned, evaluate, per_thread, run
from .layouts import (
    fragment_a,
    fragment_b,
    fragment_c,
    matrix,
    move_registers,
    narrow_matrix,
    narrow_value,
    pack_nibbles,
    random_scales,
)

BITS = {"e2m1": 4, "e2m3": 6, "e3m2": 6}


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("relu", ["", ".relu"])
def test_widening_every_code(kind, relu):
    codes = np.arange(2 ** BITS[kind], dtype=np.uint8)
    packed = pack_nibbles(codes) if kind == "e2m1" else codes.view(np.uint16)
    expected = narrow_value(codes, kind)
    actual = evaluate(f"cvt.rn{relu}.f16x2.{kind}x2", np.uint32, packed).view(np.float16)
    assert_identical(actual, np.where(expected > 0, expected, 0) if relu else expected)


@pytest.mark.parametrize("kind", BITS)
@pytest.mark.parametrize("relu", ["", ".relu"])
@pytest.mark.parametrize("source", ["f32", "f16x2"])
def test_narrowing_rounds_to_even_and_saturates(kind, relu, source):
    sign = 2 ** (BITS[kind] - 1)
    levels = narrow_value(np.arange(sign), kind)
    ties = (levels[1:] + levels[:-1]) / 2
    magnitudes = np.concatenate([levels, ties, ties * 0.98, ties * 1.02, [1000]]).astype(np.float16)
    nearest = [min(range(sign), key=lambda code: (abs(levels[code] - each), code % 2)) for each in magnitudes.tolist()]
    magnitudes, nearest = np.append(magnitudes, np.float16("inf")), [*nearest, sign - 1]
    values = np.concatenate([magnitudes, -magnitudes, np.float16([np.nan, -np.nan])])
    expected = np.uint8([*nearest, *(0 if relu else code + sign for code in nearest), sign - 1, sign - 1])
    expected = pack_nibbles(expected) if kind == "e2m1" else expected.view(np.uint16)
    sources = [np.float32(values[1::2]), np.float32(values[0::2])] if source == "f32" else [values.view(np.uint32)]
    actual = evaluate(f"cvt.rn.satfinite{relu}.{kind}x2.{source}", expected.dtype, *sources)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("qualifiers", "expected"),
    [
        ("rz", [0, 0, 0, 127, 127, 128, 254, 254, 255, 255]),
        ("rp", [0, 0, 1, 127, 128, 129, 254, 255, 255, 255]),
        ("rp.satfinite", [0, 0, 1, 127, 128, 129, 254, 254, 254, 255]),
    ],
)
def test_narrowing_to_scales(qualifiers, expected):
    values = np.float32([0, 2.0**-130, 1.5 * 2.0**-127, 1, 1.5, -3, 2.0**127, 1.5 * 2.0**127, np.inf, np.nan])
    for source, sources in (("f32", [values[1::2], values[0::2]]), ("bf16x2", [values.astype(bfloat16).view("u4")])):
        assert evaluate(f"cvt.{qualifiers}.ue8m0x2.{source}", np.uint16, *sources).view(np.uint8).tolist() == expected


def test_widening_every_scale():
    actual = evaluate("cvt.rn.bf16x2.ue8m0x2", np.uint32, np.arange(256, dtype=np.uint8).view(np.uint16))
    np.testing.assert_array_equal(actual.view(bfloat16).astype(np.float32), [*2.0 ** np.arange(-127, 128), np.nan])


def multiply(form, left, right, depth, factors=(1, 1), registers=(), selectors=()):
    """Run one product in a warp, and compare it with that of the elements times `factors`."""
    (a, a_codes), (b, b_codes) = narrow_matrix(0, (16, depth), left), narrow_matrix(1, (8, depth), right)
    a_bytes, b_bytes = (
        pack_nibbles(codes) if depth == 64 else codes << 2 * (kind == "e2m1")
        for codes, kind in ((a_codes, left), (b_codes, right))
    )
    c, c_bits = matrix(2, (16, 8), "f16" if ".f16" in form else "f32")
    fragments = fragment_a(a_bytes), fragment_b(b_bytes.T), fragment_c(c_bits), *registers
    loads, vectors, stores = zip(*(move_registers(*each) for each in zip("abcxy", range(5), fragments)))
    scales = [f"{name}0, {{{byte}, {thread}}}" for name, (byte, thread) in zip("xy", selectors)]
    product = f"mma.sync.aligned.m16n8k{depth}.row.col.{form} {', '.join([vectors[2], *vectors[:3], *scales])};"
    run("".join(loads) + product + stores[2], *fragments)
    expected = (a * factors[0]) @ (b * factors[1]).T + c
    np.testing.assert_array_equal(fragments[2], fragment_c(expected.astype(c_bits.dtype)))


@pytest.mark.parametrize(
    ("result", "left", "right"), [("f32", "e2m1", "e4m3"), ("f32", "e3m2", "e2m3"), ("f16", "e2m3", "e2m1")]
)
def test_products_without_scales(result, left, right):
    multiply(f"kind::f8f6f4.{result}.{left}.{right}.{result}", left, right, 32)


@pytest.mark.parametrize(
    ("kind", "count", "left", "right", "scale"),
    [
        ("mxf8f6f4.scale_vec::1X", 1, "e4m3", "e2m1", "ue8m0"),
        ("mxf8f6f4", 1, "e3m2", "e2m3", "ue8m0"),
        ("mxf4", 2, "e2m1", "e2m1", "ue8m0"),
        ("mxf4nvf4.scale_vec::2X", 2, "e2m1", "e2m1", "ue8m0"),
        ("mxf4nvf4.scale_vec::4X", 4, "e2m1", "e2m1", "ue8m0"),
        ("mxf4nvf4.scale_vec::4X", 4, "e2m1", "e2m1", "ue4m3"),
    ],
)
def test_every_selector(kind, count, left, right, scale):
    depth, form = 32 if count == 1 else 64, f"kind::{kind}.block_scale.f32.{left}.{right}.f32.{scale}"
    (x, x_codes), (y, y_codes) = random_scales(0, (32, 4), scale), random_scales(1, (32, 4), scale)
    for byte, thread in itertools.product(range(0, 4, count), range(4)):
        other = 4 - count - byte
        a_scales = np.array([x[row % 8 * 4 + thread % 2 * 2 + row // 8, byte : byte + count] for row in range(16)])
        b_scales = y[thread::4, other : other + count]
        factors = [each.repeat(depth // count, axis=1) for each in (a_scales, b_scales)]
        registers = aligned(x_codes), aligned(y_codes)
        multiply(form, left, right, depth, factors, registers, [(byte, thread % 2), (other, thread)])


@pytest.mark.parametrize("selectors", [[(1, 0), (0, 0)], [(0, 2), (0, 0)], [(0, 0), (4, 0)], [(0, 0), (0, 4)]])
def test_selectors_out_of_range(selectors):
    registers = [aligned(np.zeros((32, 4), np.uint8))] * 2
    with pytest.raises(sim.UndefinedBehavior, match="selectors"):
        multiply("kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0", "e2m1", "e2m1", 64, (1, 1), registers, selectors)


@pytest.mark.parametrize(
    "opcode",
    [
        "cvt.rn.e2m1x2.f32",
        "cvt.rn.satfinite.ue8m0x2.f32",
        "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.f32.e2m1.e2m1.f32.ue4m3",
        "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::2X.f32.e2m1.e2m1.f32.ue4m3",
        "mma.sync.aligned.m16n8k32.row.col.kind::mxf4.block_scale.f32.e2m1.e2m1.f32.ue8m0",
    ],
)
def test_forms_that_do_not_exist(opcode):
    with pytest.raises(sim.UnknownInstruction):
        run(f"{opcode} r0;")


def test_byte_registers_pack_into_words():
    body = """
        .reg .b8 byte<4>; mov.b32 r1, 0x7654a210; mov.b32 {byte0, byte1, byte2, byte3}, r1;
        cvt.rn.f16x2.e2m1x2 r2, byte1; cvt.rn.satfinite.e2m1x2.f16x2 byte0, r2;
        mov.b32 r0, {byte3, byte2, byte1, byte0};
    """
    assert per_thread(body)[0] == 0xA2A25476
