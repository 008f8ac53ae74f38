"""`mma.sync`, `ldmatrix` and `stmatrix`."""

import re

import numpy as np
import pytest

from despina import sim

from .harness import aligned, per_thread, run
from .layouts import ELEMENTS, fragment_a, fragment_b, fragment_c, matrix, move_registers


@pytest.mark.parametrize(
    "form",
    [
        "m16n8k16.f32.f16.f16",
        "m16n8k16.f16.f16.f16",
        "m16n8k16.f32.bf16.bf16",
        "m16n8k8.f32.bf16.bf16",
        "m16n8k8.f16.f16.f16",
        "m16n8k8.f32.tf32.tf32",
        "m16n8k4.f32.tf32.tf32",
        "m16n8k32.s32.s8.u8",
        "m16n8k16.s32.u8.s8",
        "m8n8k16.s32.s8.s8",
        "m16n8k32.f32.e4m3.e5m2",
        "m16n8k32.f16.e5m2.e4m3",
        "m8n8k4.f64.f64.f64",
        "m16n8k16.f64.f64.f64",
    ],
)
def test_products(form):
    shape, result, left, right = form.split(".")
    m, n, k = map(int, re.findall(r"\d+", shape))
    (a, a_bits), (b, b_bits), (c, c_bits) = (
        matrix(0, (2 * m, k), left),
        matrix(1, (k, n), right),
        matrix(2, (2 * m, n), result),
    )
    fragments = fragment_a(a_bits, m), aligned(np.tile(fragment_b(b_bits), (2, 1))), fragment_c(c_bits, m)
    loads, vectors, stores = zip(*(move_registers(*each) for each in zip("abc", range(3), fragments)))
    product = f"mma.sync.aligned.{shape}.row.col.{result}.{left}.{right}.{result} {vectors[2]}, {', '.join(vectors)};"
    run("".join(loads) + product + stores[2], *fragments, threads=64)
    np.testing.assert_array_equal(fragments[2], fragment_c((a @ b + c).astype(ELEMENTS[result]), m))


@pytest.mark.parametrize(("qualifier", "expected"), [("", 2**31 + 15), (".satfinite", 2**31 - 1)])
def test_integer_overflow(qualifier, expected):
    body = f"""
        mov.b32 r2, 0x01010101; mov.b32 r0, 0x7fffffff;
        mma.sync.aligned.m8n8k16.row.col{qualifier}.s32.s8.s8.s32 {{r0, r1}}, {{r2}}, {{r2}}, {{r0, r0}};
    """
    assert per_thread(body).tolist() == [expected] * 32


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", ["", ".trans"])
def test_matrix_loads_and_stores(count, transposed):
    rows = aligned(np.arange(64 * 8, dtype=np.uint16).reshape(64, 8))
    loaded, stored = aligned(np.zeros((64, 4, 2), np.uint16)), aligned(np.zeros_like(rows))
    form, vector = (
        f"sync.aligned.m8n8.x{count}{transposed}.shared.b16",
        f"{{{', '.join(f'r{i}' for i in range(count))}}}",
    )
    body = f"""
        mad.wide.u32 d0, tid, 16, arg0; mad.wide.u32 d1, tid, 16, arg1; mad.wide.u32 d2, tid, 16, arg2;
        mad.lo.u32 r8, tid, 16, base; xor.b32 r9, r8, 48;
        ld.global.v4.b32 {{r0, r1, r2, r3}}, [d0]; st.shared.v4.b32 [r8], {{r0, r1, r2, r3}}; bar.warp.sync -1;
        and.b32 r7, tid, 31; setp.lt.u32 p0, r7, {8 * count}; @!p0 mov.b32 r9, -1;
        ldmatrix.{form} {vector}, [r9]; st.global.v4.b32 [d1], {{r0, r1, r2, r3}};
        stmatrix.{form} [r9+1024], {vector}; bar.warp.sync -1;
        @p0 ld.shared.v4.b32 {{r0, r1, r2, r3}}, [r8+1024]; @p0 st.global.v4.b32 [d2], {{r0, r1, r2, r3}};
    """
    run(body, rows, loaded, stored, threads=64)
    for thread, index, half in np.ndindex(64, count, 2):
        row, column = (thread % 32 // 4, thread % 4 * 2 + half)[:: -1 if transposed else 1]
        assert loaded[thread, index, half] == rows[(thread // 32 * 32 + 8 * index + row) ^ 3, column]
    np.testing.assert_array_equal(stored, rows * (np.arange(64) % 32 < 8 * count)[:, None])


def test_movmatrix():
    elements = aligned(np.arange(64, dtype=np.uint16))
    moved = per_thread("ld.global.b32 r1, [mine0]; movmatrix.sync.aligned.m8n8.trans.b16 r0, r1;", elements)
    np.testing.assert_array_equal(moved.view(np.uint16).reshape(8, 8), elements.reshape(8, 8).T)


def test_every_lane_must_take_part():
    with pytest.raises(sim.UndefinedBehavior, match="collective"):
        run("@first ret; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r0}, [base];")


def test_matrices_of_bytes():
    rows = aligned(np.random.default_rng(0).integers(0, 256, (32, 16), np.uint8))
    loaded, stored = aligned(np.zeros((32, 4, 4), np.uint8)), aligned(np.zeros_like(rows))
    vector = "{r0, r1, r2, r3}"
    body = f"""
        mad.wide.u32 d0, tid, 16, arg0; mad.wide.u32 d1, tid, 16, arg1; mad.wide.u32 d2, tid, 16, arg2;
        mad.lo.u32 r8, tid, 16, base; ld.global.v4.b32 {vector}, [d0]; st.shared.v4.b32 [r8], {vector}; bar.sync 0;
        ldmatrix.sync.aligned.m16n16.x2.trans.shared.b8 {vector}, [r8]; st.global.v4.b32 [d1], {vector};
        stmatrix.sync.aligned.m16n8.x4.trans.shared.b8 [r8+512], {vector}; bar.sync 0;
        ld.shared.v4.b32 {vector}, [r8+512]; st.global.v4.b32 [d2], {vector};
    """
    run(body, rows, loaded, stored)
    for lane, register, byte in np.ndindex(loaded.shape):
        element = loaded[lane, register, byte]
        assert element == rows[register // 2 * 16 + lane % 4 * 4 + byte, lane // 4 + register % 2 * 8]
        assert element == stored[register * 8 + lane % 4 * 2 + byte % 2, lane // 4 + byte // 2 * 8]
