"""Timing a function: with CUDA events where there is a GPU, and with the host's clock where there is none."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from despina.core import settings
from despina.core.errors import TargetError
from despina.runtime.arguments.arrays import CPU
from despina.runtime.arguments.placement import default_device
from despina.runtime.errors import ArgumentError
from despina.runtime.gpu import cuda
from despina.runtime.gpu.device_memory import scratch, synchronize
from despina.runtime.hooks import hooks

# Writing this much evicts the L2 cache of any card, and keeps the GPU busy while the host launches what is timed.
FLUSH_BYTES = 256 << 20
_ESTIMATING_RUNS = 5
_GRAPH_REPLAYS = 10
_MAX_CALLS_IN_GRAPH = 1000
_RETURN_MODES = ("min", "max", "mean", "median", "all")


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes, from a cold L2 cache. `warmup` and `rep` are budgets in milliseconds.

    The result is the `quantiles` if they are given, and otherwise what `return_mode` names.
    """
    _check_mode(return_mode)
    if hooks.timing_hook:
        return summarize([hooks.timing_hook(fn)], quantiles, return_mode)
    fn()
    on_cpu = default_device(settings.current()) == CPU
    flush = None if on_cpu else scratch(FLUSH_BYTES)
    tensors = list(grad_to_none or ())

    def prepare() -> None:
        _clear_gradients(tensors)
        if flush is not None:
            cuda.call("cuMemsetD32Async", flush.data_ptr(), 0, FLUSH_BYTES // 4, _stream())

    def sample(count: int) -> list[float]:
        return (_host_times if on_cpu else _event_times)(fn, count, prepare)

    runs = 1 if on_cpu else _ESTIMATING_RUNS
    sample(0)
    began = time.perf_counter()
    sample(runs)
    estimate = 1e3 * (time.perf_counter() - began) / runs
    sample(int(warmup / estimate))
    return summarize(sample(max(1, int(rep / estimate))), quantiles, return_mode)


def do_bench_cudagraph(
    fn: Callable[[], object],
    rep: float = 20,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """Like `do_bench`, but `fn` is replayed from a CUDA graph, without its host time and with a warm L2 cache."""
    _check_mode(return_mode)
    if hooks.timing_hook:
        return summarize([hooks.timing_hook(fn)], quantiles, return_mode)
    import torch

    if not torch.cuda.is_available():
        raise TargetError("a CUDA graph needs a GPU; use `do_bench`, which also times the CPU")
    tensors = list(grad_to_none or ())
    synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        fn()
        estimate = min(_event_times(fn, _ESTIMATING_RUNS, lambda: _clear_gradients(tensors)))
        calls = max(1, int(min(rep / max(estimate, 1e-6), _MAX_CALLS_IN_GRAPH)))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                _clear_gradients(tensors)
                fn()
        times = _event_times(graph.replay, _GRAPH_REPLAYS, lambda: None)
    return summarize([elapsed / calls for elapsed in times], quantiles, return_mode)


def summarize(times: list[float], quantiles: Sequence[float] | None, return_mode: str) -> Any:
    if quantiles is not None:
        found = [_quantile(times, fraction) for fraction in quantiles]
        return found[0] if len(found) == 1 else found
    summaries = {"min": min(times), "max": max(times), "mean": sum(times) / len(times), "all": times}
    return summaries.get(return_mode, _quantile(times, 0.5))


def _quantile(times: list[float], fraction: float) -> float:
    if not 0 <= fraction <= 1:
        raise ArgumentError(f"a quantile lies between 0 and 1, and {fraction} does not")
    ordered = sorted(times)
    index, weight = divmod(fraction * (len(ordered) - 1), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return low + weight * (high - low)


def _check_mode(return_mode: str) -> None:
    if return_mode not in _RETURN_MODES:
        raise ArgumentError(f"return_mode must be one of {', '.join(_RETURN_MODES)}, not {return_mode!r}")


def _clear_gradients(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _stream() -> int:
    return cuda.current_stream(cuda.current_device())


def _host_times(fn: Callable[[], object], count: int, prepare: Callable[[], None]) -> list[float]:
    times = []
    for _ in range(count):
        prepare()
        began = time.perf_counter()
        fn()
        times.append(1e3 * (time.perf_counter() - began))
    return times


def _event_times(fn: Callable[[], object], count: int, prepare: Callable[[], None]) -> list[float]:
    cuda.get_device().adopt_thread()
    stream = _stream()
    events = [(cuda.call("cuEventCreate", 0), cuda.call("cuEventCreate", 0)) for _ in range(count)]
    try:
        for start, end in events:
            prepare()
            cuda.call("cuEventRecord", start, stream)
            fn()
            cuda.call("cuEventRecord", end, stream)
        synchronize()
        return [float(cuda.call("cuEventElapsedTime", start, end)) for start, end in events]
    finally:
        for pair in events:
            for event in pair:
                cuda.bindings().cuEventDestroy(event)
