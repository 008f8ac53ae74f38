"""`tcgen05.mma`, with descriptors and operands laid out by the manual's rules."""

import numpy as np
import pytest

from despina import sim

from .harness import aligned
from .layouts import ELEMENTS, matrix, narrow_matrix, pack_nibbles, random_scales
from .tensor_core import (
    B_START,
    FINISH,
    blank_image,
    fill_shared,
    in_tensor_memory,
    load_all,
    padded,
    place,
    store_all,
)

CODES = {"f16": 0, "bf16": 1, "tf32": 2, "u8": 0, "s8": 1, "e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
NARROW = {"e2m1": 4, "e2m3": 6, "e3m2": 6}
N, A_COLUMN, A_SCALES, B_SCALES = 48, 48, 56, 60


def describe(left, right, result="f32", rows=128, columns=N):
    return ("f16", "f32", "s32").index(result) << 4 | CODES[left] << 7 | CODES[right] << 10 | columns << 14 | rows << 20


def operand(seed, extent, element, transposed=False):
    """The values as [M or N, K], and their bytes line by line as shared memory and as tensor memory hold them."""
    depth = 32 // (1 if element in NARROW else np.dtype(ELEMENTS[element]).itemsize)
    values, codes = (narrow_matrix if element in NARROW else matrix)(seed, (extent, depth), element)
    lines = np.ascontiguousarray(codes.T if transposed else codes).view(np.uint8)
    return values, padded(lines, NARROW.get(element, 8)), lines << 2 * (element == "e2m1")


def execute(statement, image, cells):
    """Tensor memory after the statement, given what it held before."""
    cells, out = aligned(cells), aligned(np.zeros_like(cells))
    body = f"{fill_shared(0)} {store_all(1, cells)} @first tcgen05.mma.cta_group::1.{statement}; {FINISH}"
    in_tensor_memory(body + load_all(2, out), image, cells, out)
    return out


@pytest.mark.parametrize(
    ("kind", "result", "left", "right", "rows", "source", "swizzle"),
    [
        ("f16", "f32", "bf16", "bf16", 128, "shared", 0),
        ("f16", "f32", "f16", "f16", 64, "transposed", 128),
        ("f16", "f16", "f16", "f16", 64, "tensor", 32),
        ("tf32", "f32", "tf32", "tf32", 128, "tensor", 64),
        ("i8", "s32", "s8", "u8", 128, "transposed", 32),
        ("i8", "s32", "u8", "s8", 64, "shared", 128),
        ("f8f6f4", "f32", "e5m2", "e2m1", 128, "transposed", 64),
        ("f8f6f4", "f32", "e2m1", "e3m2", 128, "tensor", 0),
        ("f8f6f4", "f32", "e2m3", "e4m3", 64, "shared", 32),
    ],
)
def test_products(kind, result, left, right, rows, source, swizzle):
    transposed, image, cells = source == "transposed", blank_image(), np.zeros((128, 64), np.uint32)
    (a, a_shared, a_tensor), (b, b_shared, _) = operand(0, rows, left, transposed), operand(1, N, right, transposed)
    lanes = np.arange(128) if rows == 128 else np.arange(64) // 16 * 32 + 16 + np.arange(64) % 16
    c, c_bits = matrix(2, (rows, N), result)
    cells[lanes, :N] = c_bits.view(f"u{c_bits.itemsize}")
    if source == "tensor":
        cells[lanes, A_COLUMN:A_SCALES] = a_tensor.view(np.uint32)
    a_text = f"[tensor+{lanes[0] << 16 | A_COLUMN}]" if source == "tensor" else place(image, 0, a_shared, swizzle)
    descriptors = place(image, B_START, b_shared, swizzle), describe(left, right, result, rows) | 3 * transposed << 15
    out = execute(
        f"kind::{kind} [tensor+{lanes[0] << 16}], {a_text}, {descriptors[0]}, {descriptors[1]}, 1", image, cells
    )
    cells[lanes, :N] = (a @ b.T + c).astype(c_bits.dtype).view(f"u{c_bits.itemsize}")
    np.testing.assert_array_equal(out, cells)


def test_negation_disabled_lanes_and_a_scaled_accumulator():
    image, (a, a_bytes, _), (b, b_bytes, _) = blank_image(), operand(0, 128, "f16"), operand(1, N, "f16")
    c, cells = matrix(2, (128, 64), "f32")
    sources = f"{place(image, 0, a_bytes)}, {place(image, B_START, b_bytes)}, {describe('f16', 'f16') | 1 << 14}"
    out = execute(f"kind::f16.collector::a::fill [tensor], {sources}, {{1, 0, 6, 0}}, 1, 2", image, cells)
    expected = c[:, :N] / 4 - a @ b.T
    expected[[0, 65, 66]] = c[[0, 65, 66], :N]
    np.testing.assert_array_equal(out[:, :N], expected)


@pytest.mark.parametrize(("saturate", "expected"), [(0, 2**31 + 31), (8, 2**31 - 1)])
def test_integer_overflow(saturate, expected):
    image = blank_image()
    ones = place(image, 0, np.ones((128, 32), np.uint8))
    statement = f"kind::i8 [tensor], {ones}, {ones}, {describe('u8', 'u8', 's32') | saturate}, 1"
    assert (execute(statement, image, np.full((128, 64), 2**31 - 1, np.uint32))[:, :N] == expected).all()


def scaled_product(form, count, scale, from_tensor, identifiers):
    """The statement, shared memory, tensor memory, and the product."""
    image, cells, factors, texts = blank_image(), np.zeros((128, 64), np.uint32), [], []
    for seed, (extent, column, first) in enumerate(zip((128, N), (A_SCALES, B_SCALES), identifiers)):
        values, codes = narrow_matrix(seed, (extent, 32 if count == 1 else 64), "e2m1")
        texts.append(place(image, seed * B_START, padded(codes, 4) if count == 1 else pack_nibbles(codes), 32))
        if from_tensor and not seed:
            cells[:, A_COLUMN:A_SCALES] = (codes << 2 if count == 1 else pack_nibbles(codes)).view(np.uint32)
            texts[0] = f"[tensor+{A_COLUMN}]"
        scales, scale_codes = random_scales(seed, (extent, 4), scale)
        for row, word in enumerate(scale_codes.view(np.uint32)[:, 0]):
            cells[row % 32 :: 32, column + row // 32] = word
        factors.append(values * scales[:, first : first + count].repeat(values.shape[1] // count, axis=1))
    element = 5 if count == 1 else 1
    descriptor = element << 7 | element << 10 | N << 14 | (scale == "ue8m0") << 23 | 1 << 27
    descriptor |= identifiers[0] << 29 | identifiers[1] << 4
    operands = f"[tensor], {texts[0]}, {texts[1]}, {descriptor}, [tensor+{A_SCALES}], [tensor+{B_SCALES}], 0"
    return f"kind::{form}.block_scale {operands}", image, cells, factors[0] @ factors[1].T


@pytest.mark.parametrize(
    "case",
    [
        ("mxf8f6f4", 1, "ue8m0", False, (3, 1)),
        ("mxf8f6f4.block32", 1, "ue8m0", True, (0, 2)),
        ("mxf4", 2, "ue8m0", True, (2, 0)),
        ("mxf4nvf4.scale_vec::2X", 2, "ue8m0", False, (0, 2)),
        ("mxf4nvf4.scale_vec::4X", 4, "ue8m0", False, (0, 0)),
        ("mxf4nvf4.block16", 4, "ue4m3", True, (0, 0)),
    ],
)
def test_block_scales(case):
    *arguments, expected = scaled_product(*case)
    np.testing.assert_array_equal(execute(*arguments).view(np.float32)[:, :N], expected.astype(np.float32))


def test_scales_must_be_in_every_quarter():
    statement, image, cells, _ = scaled_product("mxf4", 2, "ue8m0", False, (0, 0))
    cells[96:] = 0
    with pytest.raises(sim.UndefinedBehavior, match="differ between the quarters"):
        execute(statement, image, cells)


PLAIN, SHARED = describe("f16", "f16"), place(blank_image(), 0, np.zeros((128, 32), np.uint8))


@pytest.mark.parametrize(
    ("operands", "objection", "message"),
    [
        (f"[tensor], {SHARED}, {SHARED}, {describe('f16', 'bf16')}", sim.UndefinedBehavior, "both be f16"),
        (f"[tensor], {SHARED}, {SHARED}, {describe('tf32', 'tf32')}", sim.UndefinedBehavior, "type code"),
        (f"[tensor], {SHARED}, {SHARED}, {describe('f16', 'f16', rows=32)}", sim.UndefinedBehavior, "M cannot be 32"),
        (f"[tensor], {SHARED}, {SHARED}, {PLAIN | 1 << 23}", sim.UndefinedBehavior, "reserved"),
        (f"[tensor], [tensor+48], {SHARED}, {PLAIN | 1 << 15}", sim.UndefinedBehavior, "cannot be transposed"),
        (f"[tensor], {SHARED}, {SHARED ^ 1 << 46}, {PLAIN}", sim.UndefinedBehavior, "not one of tcgen05"),
        (f"[tensor+0x100000], {SHARED}, {SHARED}, {PLAIN}", sim.BadAddress, "not at lane 16"),
        (f"[tensor+96], {SHARED}, {SHARED}, {PLAIN}", sim.BadAddress, "column 128 is not allocated"),
        (f"[tensor+32], {SHARED}, {SHARED}, {PLAIN}", sim.UninitializedRead, "column 64"),
    ],
)
def test_misuse(operands, objection, message):
    with pytest.raises(objection, match=message):
        execute(f"kind::f16 {operands}, 1", blank_image(), np.zeros((128, 64), np.uint32))
