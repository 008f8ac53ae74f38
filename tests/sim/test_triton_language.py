"""Triton's PTX for more of the language than the suite uses: a second witness to layouts and conventions."""

import math

import numpy as np
import pytest

from despina import sim

from .harness import aligned, noise
from .layouts import ELEMENTS, matrix

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
libdevice = pytest.importorskip("triton.language.extra.libdevice")


@triton.jit
def dot(A, B, C, sam, sak, sbk, sbn, N: tl.constexpr, K: tl.constexpr):
    rows, columns, depth = tl.arange(0, 64)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    a = tl.load(A + rows * sam + depth[None, :] * sak)
    b = tl.load(B + depth[:, None] * sbk + columns * sbn)
    tl.store(C + rows * N + columns, tl.dot(a, b, out_dtype=C.dtype.element_ty))


@pytest.mark.parametrize(
    ("capability", "kind", "result", "n", "k", "orders"),
    [
        (80, "tf32", "f32", 32, 16, "CC"),
        (80, "f16", "f16", 32, 32, "FC"),
        (80, "s8", "s32", 32, 64, "CF"),
        (80, "f64", "f64", 16, 16, "CC"),
        (89, "e4m3", "f32", 32, 32, "CF"),
        (90, "tf32", "f32", 32, 16, "CC"),
        (90, "s8", "s32", 32, 32, "CF"),
        (90, "e5m2", "f32", 64, 128, "CC"),
        (90, "f16", "f16", 16, 16, "CC"),
        (90, "bf16", "f32", 32, 32, "FC"),
        (90, "f16", "f32", 128, 16, "FF"),
    ],
)
def test_dots(triton_compile, capability, kind, result, n, k, orders):
    (a, a_bits), (b, b_bits) = matrix(0, (64, k), kind), matrix(1, (k, n), kind)
    operands = [aligned(bits) if order == "C" else aligned(bits.T).T for bits, order in zip((a_bits, b_bits), orders)]
    strides = [stride // each.itemsize for each in operands for stride in each.strides]
    out = aligned(np.zeros((64, n), ELEMENTS[result]))
    report = triton_compile(capability, dot, *operands, out, *strides, n, k).run(1)
    np.testing.assert_array_equal(out, a @ b)
    assert report.count("wgmma.mma_async" if capability == 90 else "mma")


@triton.jit
def functions(X, OUT, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(X + at)
    tl.store(OUT + at, libdevice.exp(x))
    tl.store(OUT + N + at, libdevice.log(tl.abs(x)))
    tl.store(OUT + 2 * N + at, libdevice.erf(x))
    tl.store(OUT + 3 * N + at, libdevice.atan(x))
    tl.store(OUT + 4 * N + at, libdevice.cbrt(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_libdevice_is_as_accurate_as_it_is_on_hardware(triton_compile, dtype):
    x, out = aligned(noise(0, 128, dtype) * 5), aligned(np.zeros((5, 128), dtype))
    triton_compile(90, functions, x, out, 128).run(1)
    exact = x.astype(np.float64)
    expected = [np.exp(exact), np.log(abs(exact)), [math.erf(each) for each in exact], np.arctan(exact), np.cbrt(exact)]
    np.testing.assert_allclose(out, expected, rtol=3 * np.finfo(dtype).eps)


@triton.jit
def rearrange(X, OUT, N: tl.constexpr):
    at = tl.arange(0, N)
    x = tl.load(X + at)
    tl.store(OUT + at, tl.sort(x))
    tl.store(OUT + N + at, tl.gather(x, x, 0))
    tl.store(OUT + 2 * N + tl.arange(0, 32), tl.histogram(x % 32, 32))
    tl.store(OUT + 2 * N + 32, tl.argmax(x, 0))


def test_sort_gather_and_histogram(triton_compile):
    x, out = aligned(np.random.default_rng(0).integers(0, 256, 256, np.int32)), aligned(np.zeros(545, np.int32))
    triton_compile(90, rearrange, x, out, 256).run(1)
    assert out.tolist() == [*np.sort(x), *x[x], *np.bincount(x % 32, minlength=32), x.argmax()]


@triton.jit
def take_turns(TURN, OUT):
    while tl.atomic_cas(TURN, tl.program_id(0), -1) != tl.program_id(0):
        pass
    at = OUT + tl.arange(0, 128)
    tl.store(at, tl.load(at) * 10 + tl.program_id(0))
    tl.debug_barrier()
    tl.atomic_xchg(TURN, tl.program_id(0) - 1)


def test_a_spin_lock(triton_compile):
    turn, out = aligned(np.array([4], np.int32)), aligned(np.zeros(128, np.int32))
    triton_compile(80, take_turns, turn, out).run(5)
    assert out.tolist() == [43210] * 128


@triton.jit(debug=True)
def complain(X):
    x = tl.load(X + tl.arange(0, 128))
    tl.device_print("x", x)
    tl.device_assert(x < 100, "x is too large")


def test_print_and_assert(triton_compile, capsys):
    with pytest.raises(sim.Trap, match=r"x is too large(.|\n)*thread 100 "):
        triton_compile(90, complain, aligned(np.arange(128, dtype=np.int32))).run(1)
    assert capsys.readouterr().out.splitlines()[7] == "pid (0, 0, 0) idx (  7) x: 7"
