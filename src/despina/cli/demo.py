"""`despina demo`: two kernels, checked against NumPy, wherever this machine can run them."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16
from rich.console import Console
from rich.table import Table

import despina
from despina.cli import demo_kernels
from despina.core import settings
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.placement import default_device
from despina.runtime.gpu import cuda

# Rounding the result to BF16 alone gives about 0.002.
_TOLERANCE = 0.01
_SIMULATED = ("sm_80", "sm_90")


class Problem(NamedTuple):
    """`launch` takes the inputs and the output. `expected` is the part `checked` of the output."""

    name: str
    inputs: list[Any]
    output_shape: tuple[int, ...]
    launch: Callable[..., Any]
    checked: Any
    expected: Any
    operations: int


def _noise(*shapes: tuple[int, ...]) -> list[Any]:
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape, np.float32).astype(bfloat16) for shape in shapes]


def _matmul(large: bool) -> Problem:
    m, n, k = (4096, 4096, 4096) if large else (200, 144, 176)
    tile, num_warps = ((128, 256), 8) if large else ((128, 64), 4)
    a, b = _noise((m, k), (k, n))
    rows = np.s_[:: 61 if large else 1]

    def launch(*arrays: Any) -> Any:
        grid = (despina.cdiv(m, tile[0]), despina.cdiv(n, tile[1]))
        return demo_kernels.matmul[grid](*arrays, m, n, k, *tile, num_warps=num_warps)

    expected = a[rows].astype(np.float32) @ b.astype(np.float32)
    return Problem(f"matmul {m}x{n}x{k}", [a, b], (m, n), launch, rows, expected, 2 * m * n * k)


def _attention(large: bool) -> Problem:
    heads, length, width = shape = (32, 4096, 128) if large else (2, 128, 64)
    inputs = _noise(shape, shape, shape)
    checked = np.s_[:, :: 127 if large else 1]
    roomy = large and cuda.get_device().target.shared_limit >= 200 * 1024
    block, num_warps = (128, 8) if roomy else (64, 4)

    def launch(*arrays: Any) -> Any:
        return demo_kernels.attention[length // block, heads](*arrays, length, width, block, num_warps=num_warps)

    q, k, v = (array.astype(np.float32) for array in inputs)
    weights = np.exp(q[checked] @ k.swapaxes(1, 2) / width**0.5)
    expected = weights / weights.sum(-1, keepdims=True) @ v
    name = f"attention {heads}x{length}x{width}"
    return Problem(name, inputs, shape, launch, checked, expected, 4 * heads * length * length * width)


def _run(problem: Problem, on_gpu: bool) -> tuple[bool, list[str]]:
    """Whether the result is right, and a row of the table."""
    arrays: list[Any] = [*problem.inputs, np.full(problem.output_shape, np.nan, bfloat16)]
    if on_gpu:
        arrays = [despina.DeviceArray.from_numpy(array) for array in arrays]
    launch = functools.partial(problem.launch, *arrays)
    began = time.perf_counter()
    target = launch().variant.target
    first_call = time.perf_counter() - began
    found = (arrays[-1].numpy() if on_gpu else arrays[-1])[problem.checked].astype(np.float32)
    error = float(np.linalg.norm(found - problem.expected) / np.linalg.norm(problem.expected))
    place = f"{cuda.get_device().name if on_gpu else 'simulator'}, {target.name}" if target else "interpreter"
    row = [problem.name, place, f"{error:.4f}", "right" if error < _TOLERANCE else "WRONG", f"{first_call:.2f} s"]
    if on_gpu:
        milliseconds = despina.testing.do_bench(launch, return_mode="median")
        row.append(f"{problem.operations / milliseconds / 1e9:.0f}")
    return error < _TOLERANCE, row


def run_demo() -> bool:
    """Whether every result was right."""
    current, console = settings.current(), Console()
    on_gpu = default_device(current) != CPU
    targets = [current.target] if on_gpu or current.target else [None, *_SIMULATED]
    if not on_gpu:
        console.print("No GPU is in use, so the kernels run on the CPU.")
    table = Table("BF16 kernel", "ran on", "error", "result", "first call", *["TFLOP/s"] * on_gpu, box=None)
    all_right = True
    for problem in (_matmul(on_gpu), _attention(on_gpu)):
        for target in targets:
            with despina.configure(target=target):
                right, row = _run(problem, on_gpu)
            all_right &= right
            table.add_row(*row)
    console.print(table)
    return all_right
