#!/usr/bin/env python3
"""What Despina costs on the host: importing it, launching a kernel from the disk cache, and compiling long kernels.

Names select from "import", "cached" (which needs a GPU and PyTorch) and the kinds of generated kernel, by prefix.
Exits 0 where importing takes under 150 ms, a cached kernel launches within 10 ms, and ten times the statements
compile in at most 15 times as long.
"""

import argparse
import cProfile
import functools
import gc
import importlib.util
import json
import os
import pstats
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import despina
from despina.runtime.gpu import cuda

MAX_IMPORT_MS, MAX_CACHED_MS, MAX_GROWTH = 150, 10, 15
IMPORT_RUNS, CACHED_RUNS, COMPILE_RUNS = 11, 3, 3
PROFILED_FUNCTIONS = 30
TIME_IMPORT = "import time; began = time.perf_counter(); import despina; print(time.perf_counter() - began)"

KERNEL = """
import despina
import despina.language as tl

@despina.jit
def kernel(x_ptr, y_ptr, a_ptr, b_ptr, n):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    x = tl.load(x_ptr + at)
    total = tl.load(x_ptr + square)
    weights = tl.load(b_ptr + square)
{body}
    tl.store(y_ptr + at, x)
    tl.store(y_ptr + n + square, total)
"""
SIGNATURE = {"x_ptr": "*fp32", "y_ptr": "*fp32", "a_ptr": "*fp16", "b_ptr": "*fp16", "n": "i32"}
# Each is repeated with a new `step`, so that no copy folds into another.
STATEMENTS = {
    "elementwise": ["x = x * 1.{step}5 + tl.exp(x)", "x = tl.where(x > {step}, x - 1.0, tl.abs(x))"],
    "loads-and-stores": [
        "x += tl.load(x_ptr + {step} * n + at, mask=at < n - {step}, other=0.0)",
        "tl.store(y_ptr + {step} * n + at, x, mask=at < n)",
    ],
    "reductions": ["x -= tl.max(x * {step}, axis=0)", "total += tl.sum(total, axis=0)[None, :]"],
    "chained-dots": ["total = tl.dot((total * 0.{step}5).to(tl.float16), weights)"],
    "summed-dots": [
        "a = tl.load(a_ptr + {step} * n + square)",
        "b = tl.load(b_ptr + {step} * n + square)",
        "total = tl.dot(a, b, total)",
    ],
    "branches": ["if n > {step}:", "    x += tl.load(x_ptr + {step} * n + at)", "else:", "    x *= 0.5"],
    "loops": ["for index in range({step}, n):", "    x = x * 0.5 + tl.load(x_ptr + index * 512 + at)"],
    "loops-of-dots": [
        "for index in range({step}, n):",
        "    a = tl.load(a_ptr + index * 4096 + square)",
        "    b = tl.load(b_ptr + index * 4096 + square)",
        "    total = tl.dot(a, b, total)",
    ],
}


def output_of(*arguments: str, **variables: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True).stdout


def import_milliseconds() -> float:
    """With bytecode already written, as it is after an installation."""
    with tempfile.TemporaryDirectory() as bytecode:
        variables = {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        times = [float(output_of("-c", TIME_IMPORT, **variables)) for _ in range(1 + IMPORT_RUNS)]
    return 1e3 * statistics.median(times[1:])


def print_profile(call: Callable[[], object]) -> None:
    profile = cProfile.Profile()
    profile.runcall(call)
    pstats.Stats(profile, stream=sys.stderr).sort_stats("cumulative").print_stats(PROFILED_FUNCTIONS)


def time_first_calls(profile: bool) -> dict[str, float]:
    """Milliseconds until each first call returns, in a process where PyTorch has made the context."""
    import torch

    despina.install()
    from despina.bench.suite import kernels

    device, size = "cuda" if torch.cuda.is_available() else "cpu", 256
    a, b, c, out = (torch.randn(size, size, device=device).bfloat16() for _ in range(4))
    launches = {
        "add, the process's first kernel": lambda: kernels.add[(size,)](a, b, out, size * size, size),
        "softmax": lambda: kernels.softmax[(size,)](a, out, size, size, size),
        "matmul": lambda: kernels.matmul[(2,)](a, b, out, *[size] * 3, *a.stride() * 3, 128, 256, 64, num_warps=8),
        "attention": lambda: kernels.attention[(2, 2)](a, b, c, out, size, 0.1, 128, 128, 128, True, num_warps=8),
    }
    times = {}
    for name, launch in launches.items():
        if device == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        if profile:
            print_profile(launch)
        else:
            launch()
        times[name] = 1e3 * (time.perf_counter() - began)
    return times


def cached_milliseconds(profile: bool) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        child = functools.partial(output_of, __file__, "--first-calls", DESPINA_CACHE_DIR=cache)
        # The first process fills the cache.
        runs = [json.loads(child()) for _ in range(1 + CACHED_RUNS)][1:]
        if profile:
            child("--profile")
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def generated_compilation(kind: str, repeats: int, folder: Path) -> Callable[[], object]:
    """A function that takes a generated kernel through the front end and the pipeline, to PTX for sm_90."""
    # Imported here, so that the processes which time a cached launch have not loaded the compiler.
    from despina.compiler.pipeline import lower
    from despina.core.options import CompileOptions
    from despina.core.targets import target_named
    from despina.frontend.lowering import build_ir

    lines = [f"    {line.format(step=step + 2)}" for step in range(repeats) for line in STATEMENTS[kind]]
    path = folder / f"{kind}-{repeats}.py"
    path.write_text(KERNEL.format(body="\n".join(lines)), encoding="utf-8")
    specification = importlib.util.spec_from_file_location("generated", path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    aligned = {name: [["tt.divisibility", 16]] for name in SIGNATURE}
    arguments = dict(zip(SIGNATURE, despina.ASTSource(module.kernel, SIGNATURE, attrs=aligned).arguments()))
    target, options = target_named("sm_90"), CompileOptions()
    return lambda: lower(build_ir(module.kernel, arguments, options, target), target, options)


def least_milliseconds(call: Callable[[], object]) -> float:
    """Processor time, which other programs on the machine disturb least."""
    times = []
    for _ in range(COMPILE_RUNS):
        gc.collect()
        began = time.process_time()
        call()
        times.append(time.process_time() - began)
    return 1e3 * min(times)


def compile_growth(kind: str, statements: int, profile: bool) -> dict[str, Any]:
    repeats = max(1, statements // len(STATEMENTS[kind]))
    with tempfile.TemporaryDirectory() as folder:
        short, long = (generated_compilation(kind, count, Path(folder)) for count in (repeats, 10 * repeats))
        short_ms, long_ms = least_milliseconds(short), least_milliseconds(long)
        if profile:
            print_profile(long)
    count = repeats * len(STATEMENTS[kind])
    return {"statements": count, "ms": short_ms, "ten_times_ms": long_ms, "growth": long_ms / short_ms}


def can_launch() -> bool:
    return bool(cuda.device_count() and importlib.util.find_spec("torch"))


def show(text: str, value: float, most: float) -> bool:
    print(f"{text}{f'  OVER {most}' if value > most else ''}", flush=True)
    return value <= most


def measure(options: argparse.Namespace) -> tuple[dict[str, Any], list[bool]]:
    chosen = [name for name in ("import", "cached", *STATEMENTS) if name.startswith(tuple(options.names or [""]))]
    results: dict[str, Any] = {"compile": {}}
    verdicts = []
    if "import" in chosen:
        taken = results["import_ms"] = import_milliseconds()
        verdicts.append(show(f"{'import despina':44}{taken:8.1f} ms", taken, MAX_IMPORT_MS))
    if "cached" in chosen and not can_launch():
        print("cached launch: left out, because it needs a GPU and PyTorch")
    elif "cached" in chosen:
        results["cached_ms"] = cached_milliseconds(options.profile)
        for name, taken in results["cached_ms"].items():
            verdicts.append(show(f"{f'cached {name}':44}{taken:8.1f} ms", taken, MAX_CACHED_MS))
    for kind in (name for name in chosen if name in STATEMENTS):
        try:
            row = results["compile"][kind] = compile_growth(kind, options.statements, options.profile)
        except despina.DespinaError as error:
            results["compile"][kind] = {"error": str(error)}
            print(f"compile {kind}: FAILED, {str(error).splitlines()[0]}", flush=True)
            verdicts.append(False)
            continue
        label = f"compile {kind}, {row['statements']} statements"
        text = f"{label:44}{row['ms']:8.1f} ms; ten times as many {row['ten_times_ms']:7.0f} ms, {row['growth']:4.1f}x"
        verdicts.append(show(text, row["growth"], MAX_GROWTH))
    return results, verdicts


def main() -> int | str:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"from: import, cached, {', '.join(STATEMENTS)}")
    parser.add_argument("--statements", type=int, default=100, help="in the shorter of the two generated kernels")
    parser.add_argument("--profile", action="store_true", help="also profile the cached launches and longer kernels")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--first-calls", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_calls:
        print(json.dumps(time_first_calls(options.profile)))
        return 0
    results, verdicts = measure(options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    return int(not all(verdicts)) if verdicts else "nothing was measured; see --help for the names"


if __name__ == "__main__":
    sys.exit(main())
