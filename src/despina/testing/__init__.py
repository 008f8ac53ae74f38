"""`despina.testing`: timers, benchmark sweeps, a comparison, and a card's nominal rates."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from despina.runtime.arguments.arrays import element_type
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import cuda
from despina.runtime.timing import do_bench, do_bench_cudagraph, summarize
from despina.testing.sweeps import Benchmark, Mark, perf_report

__all__ = [
    "Benchmark",
    "Mark",
    "assert_close",
    "do_bench",
    "do_bench_cudagraph",
    "do_bench_cudagraph_proton",
    "do_bench_proton",
    "get_dram_gbps",
    "get_max_simd_tflops",
    "get_max_tensorcore_tflops",
    "nvsmi",
    "perf_report",
]

_PARTITIONS_PER_MULTIPROCESSOR = 4

# There is no Proton, so these time with CUDA events too.
do_bench_proton, do_bench_cudagraph_proton = do_bench, do_bench_cudagraph
# Helion's autotuner takes its own times, and reduces them with this.
_summarize_statistics = summarize


def assert_close(x: Any, y: Any, atol: Any = None, rtol: Any = None, err_msg: str = "") -> None:
    """Tolerances are numbers or functions of the dtype, and default to 0.01 and 0. NaN equals NaN."""
    import numpy

    def tolerance(given: Any, default: float) -> float:
        return default if given is None else given(getattr(x, "dtype", None)) if callable(given) else given

    actual, expected = (item.detach().cpu().double() if hasattr(item, "detach") else item for item in (x, y))
    numpy.testing.assert_allclose(
        numpy.asarray(actual, numpy.float64),
        numpy.asarray(expected, numpy.float64),
        atol=tolerance(atol, 1e-2),
        rtol=tolerance(rtol, 0.0),
        err_msg=err_msg,
    )


def nvsmi(attrs: Sequence[str]) -> list[int]:
    """Integer properties of the first GPU, named as `nvidia-smi --query-gpu` names them."""
    import subprocess

    command = ["nvidia-smi", "--id=0", f"--query-gpu={','.join(attrs)}", "--format=csv,noheader,nounits"]
    return [int(field) for field in subprocess.check_output(command, text=True).split(",")]


def _card(device: Any) -> cuda.Device:
    index = device if isinstance(device, int) else getattr(device, "index", None)
    return cuda.get_device(index)


def get_dram_gbps(device: Any = None) -> float:
    """The nominal bandwidth of a card's memory, which moves data on both edges of its clock."""
    card = _card(device)
    return 2 * card.attribute("MEMORY_CLOCK_RATE") * (card.attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8) / 1e6


def _tflops(operations_of_32_bits: int, dtype: Any, clock_rate: float, device: Any) -> float:
    bits = element_type(dtype).bits
    if bits not in (8, 16, 32):
        raise ArgumentError(f"nominal rates are known for types of 8, 16 and 32 bits, not for {dtype}")
    partitions = _card(device).attribute("MULTIPROCESSOR_COUNT") * _PARTITIONS_PER_MULTIPROCESSOR
    return partitions * operations_of_32_bits * (32 // bits) * clock_rate * 1e-9


def get_max_tensorcore_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    """At the A100's operations per cycle, as Triton reckons it on every card. `clock_rate` is in kHz."""
    return _tflops(256, dtype, clock_rate, device)


def get_max_simd_tflops(dtype: Any, clock_rate: float, device: Any = None) -> float:
    """The same, without the tensor cores."""
    return _tflops(32, dtype, clock_rate, device)
