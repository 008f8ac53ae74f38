"""A check for each capability that `DESPINA_DISABLE` can turn off, and for what remains. These need only NumPy."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn, float8_e5m2

import despina
from despina.core.targets import TARGETS
from despina.doctor.selftest import kernels
from despina.doctor.selftest.checks import Check, Comparison, compare

Comparisons = Iterator[Comparison]
_ROW = 1024
_FP32_SUMS = 1e-4
_MXFP8_SUMS = 1e-2
_BF16_RESULT = 2.0**-8 + _FP32_SUMS

launched: list[despina.CompiledKernel] = []


def exercised(check: Check) -> bool:
    """Whether the kernels that were launched use what the check is about. A pass means nothing otherwise."""
    if check.capability == "large_shared":
        modest = TARGETS["sm_90"].without(["large_shared"]).shared_limit
        return any(kernel.metadata.shared > modest for kernel in launched)
    return not check.instruction or any(re.search(check.instruction, kernel.asm["ptx"]) for kernel in launched)


def _launch(on_gpu: bool, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """On NumPy arrays, wherever it runs."""
    placed = [_placed(on_gpu, value) if isinstance(value, np.ndarray) else value for value in arguments]
    launched.append(kernel[grid](*placed, **options))
    for value, copy in zip(arguments, placed):
        if copy is not value:
            value[...] = copy.numpy()


def _placed(on_gpu: bool, array: Any) -> Any:
    return despina.DeviceArray.from_numpy(array) if on_gpu else array


def _noise(dtype: Any, *shape: int, seed: int = 0) -> Any:
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def _wide(array: Any) -> Any:
    return array.astype(np.float64)


def _product(
    on_gpu: bool,
    dtype: Any,
    tile: tuple[int, int, int],
    out_dtype: Any = np.float32,
    described: bool = False,
    **options: int,
) -> Comparison:
    # Enough steps for every ring buffer to wrap around, and on a GPU more blocks than it has SMs.
    grid, steps = ((16, 12), 13) if on_gpu else ((1, 1), 5)
    m, n, k = (count * size - 8 * described for count, size in zip((*grid, steps), tile))
    a, b, out = _noise(dtype, m, k), _noise(dtype, n, k, seed=1), np.full((m, n), np.nan, out_dtype)
    if a.itemsize == 1:
        # Before SM100 the tensor cores keep about 14 bits of a sum of FP8 products, and these sums need fewer.
        a, b = ((2 * _wide(operand)).round().astype(dtype) for operand in (a, b))
    kernel = kernels.described_product if described else kernels.product
    _launch(on_gpu, kernel, grid, a, b, out, m, n, k, tile, **options)
    tolerance = _BF16_RESULT if out_dtype is bfloat16 else _FP32_SUMS
    return compare(f"a product of {a.dtype}", out, _wide(a) @ _wide(b).T, tolerance)


def _block_scaled(rows: int, depth: int, element: str, group: int) -> tuple[Any, Any, Any]:
    """Codes, their scales, and the values that they stand for."""
    generator = np.random.default_rng(rows)
    dtype = float4_e2m1fn if element == "e2m1" else float8_e4m3fn
    numbers = (2 * generator.standard_normal((rows, depth))).astype(dtype)
    codes: Any = numbers.view(np.uint8)
    if element == "e2m1":
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    if group == 32:
        scales: Any = generator.integers(125, 130, (rows, depth // group), np.uint8)
        factors = 2 ** (_wide(scales) - 127)
    else:
        scales = generator.uniform(0.25, 4, (rows, depth // group)).astype(float8_e4m3fn)
        factors = _wide(scales)
    return codes, scales, _wide(numbers) * factors.repeat(group, 1)


def _scaled_products(on_gpu: bool) -> Comparisons:
    m, n, k = (2048, 768, 896) if on_gpu else (128, 64, 256)
    for name, element, group in (("MXFP8", "e4m3", 32), ("MXFP4", "e2m1", 32), ("NVFP4", "e2m1", 16)):
        (*a, left), (*b, right) = (_block_scaled(rows, k, element, group) for rows in (m, n))
        out = np.full((m, n), np.nan, np.float32)
        _launch(on_gpu, kernels.scaled_product, (m // 128, n // 64), *a, *b, out, n, k, element, group)
        yield compare(f"a product of {name}", out, left @ right.T, _MXFP8_SUMS if element == "e4m3" else _FP32_SUMS)


def _reductions(on_gpu: bool) -> Comparisons:
    x = _noise(np.float32, 512 if on_gpu else 2, _ROW)
    out, weights = np.full_like(x, np.nan), np.exp(_wide(x))
    _launch(on_gpu, kernels.softmax, (len(x),), x, out)
    yield compare("a softmax", out, weights / weights.sum(1, keepdims=True), 1e-5)


def _mma(on_gpu: bool) -> Comparisons:
    yield _product(on_gpu, np.float16, (32, 64, 32), num_stages=3)


def _fp8(on_gpu: bool) -> Comparisons:
    for dtype in (float8_e4m3fn, float8_e5m2):
        # Every finite value, the ties between them, and the neighbours of the ties.
        values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        values = np.sort(values[np.isfinite(values)])
        ties = (values[1:] + values[:-1]) / 2
        x = np.resize(
            np.concatenate([values, ties, np.nextafter(ties, values[1:]), np.nextafter(ties, values[:-1])]), _ROW
        )
        narrow, wide = np.zeros(_ROW, dtype), np.full_like(x, np.nan)
        _launch(on_gpu, kernels.convert, (1,), x, narrow)
        yield compare(f"rounding to {narrow.dtype}", narrow, x.astype(dtype), 0)
        _launch(on_gpu, kernels.convert, (1,), narrow, wide)
        yield compare(f"widening {narrow.dtype}", wide, narrow, 0)


def _fp8_mma(on_gpu: bool) -> Comparisons:
    for dtype in (float8_e4m3fn, float8_e5m2):
        yield _product(on_gpu, dtype, (32, 64, 64))


def _atomic_sum(on_gpu: bool, dtype: Any) -> Comparison:
    """Of numbers so small that it is exact in any order."""
    x = np.random.default_rng(0).integers(-1, 2, (256 if on_gpu else 3, _ROW)).astype(dtype)
    out = np.zeros(_ROW, dtype)
    _launch(on_gpu, kernels.add_rows_atomically, (len(x),), x, out)
    return compare(f"atomic additions of {x.dtype}", out, _wide(x).sum(0), 0)


def _bf16(on_gpu: bool) -> Comparisons:
    x, y, sums, products = (_noise(bfloat16, 512 if on_gpu else 1, _ROW, seed=seed) for seed in range(4))
    _launch(on_gpu, kernels.add_and_multiply, (len(x),), x, y, sums, products)
    yield compare("sums", sums, (_wide(x) + _wide(y)).astype(bfloat16), 0)
    yield compare("products", products, (_wide(x) * _wide(y)).astype(bfloat16), 0)
    yield _atomic_sum(on_gpu, bfloat16)


def _stmatrix(on_gpu: bool) -> Comparisons:
    yield _product(on_gpu, bfloat16, (64, 128, 32), bfloat16, num_stages=1, exact_stages=True)


def _vector_atomics(on_gpu: bool) -> Comparisons:
    for dtype in (np.float32, np.float16):
        yield _atomic_sum(on_gpu, dtype)


def _tma(on_gpu: bool) -> Comparisons:
    yield _product(on_gpu, bfloat16, (128, 64, 64), bfloat16, described=True)


def _setmaxnreg(on_gpu: bool) -> Comparisons:
    yield _product(on_gpu, np.float16, (128, 128, 32), num_warps=8)


def _pdl(on_gpu: bool) -> Comparisons:
    x, launches = _noise(np.float32, 4096 if on_gpu else 3, _ROW).round(), 200 if on_gpu else 2
    one, other = _placed(on_gpu, x.copy()), _placed(on_gpu, np.zeros_like(x))
    for _ in range(launches):
        compiled = kernels.rotate_and_count[(len(x),)](one, other)
        one, other = other, one
    launched.append(compiled)
    yield compare("a chain of launches", one.numpy() if on_gpu else one, np.roll(_wide(x), launches, 0) + launches, 0)


def _asynchronous_dots(on_gpu: bool) -> Comparisons:
    yield _product(on_gpu, bfloat16, (128, 64, 64), num_stages=1, exact_stages=True)
    yield _product(on_gpu, bfloat16, (128, 64, 64), num_stages=3)
    yield _product(on_gpu, float8_e4m3fn, (128, 64, 128), num_stages=3)


def _tcgen05(on_gpu: bool) -> Comparisons:
    yield from _asynchronous_dots(on_gpu)
    yield from _scaled_products(on_gpu)


def _large_shared(on_gpu: bool) -> Comparisons:
    # Four stages of 32 KiB.
    yield _product(on_gpu, bfloat16, (64, 64, 128), num_stages=4)


CHECKS = {
    "reductions": Check(_reductions, instruction="shfl|redux"),
    "mma": Check(_mma, instruction=r"mma\.sync"),
    "fp8": Check(_fp8, "fp8", r"cvt\.rn\.satfinite\.e4m3x2"),
    "bf16": Check(_bf16, "bf16", r"mul\S*\.bf16"),
    "vector_atomics": Check(_vector_atomics, "vector_atomics", r"red\S*\.v4\.f32"),
    "pdl": Check(_pdl, "pdl", "griddepcontrol"),
    "fp8_mma": Check(_fp8_mma, "fp8_mma", r"mma\.sync\S*e4m3"),
    "wgmma": Check(_asynchronous_dots, "wgmma", r"wgmma\.mma_async"),
    "tcgen05": Check(_tcgen05, "tcgen05", r"tcgen05\.mma\S*block_scale"),
    "block_scale": Check(_scaled_products, "block_scale", r"mma\.sync\S*block_scale"),
    "stmatrix": Check(_stmatrix, "stmatrix", "stmatrix"),
    "tma": Check(_tma, "tma", r"cp\.async\.bulk\.tensor"),
    "setmaxnreg": Check(_setmaxnreg, "setmaxnreg", "setmaxnreg"),
    "large_shared": Check(_large_shared, "large_shared"),
}
