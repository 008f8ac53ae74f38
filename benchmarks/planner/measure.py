#!/usr/bin/env python3
"""Times many tilings of many GEMMs on the card, for `fit.py`.

    measure.py timings.csv [--seconds 600] [--workers 16]

Compiling takes most of the time, so several processes share the cases, and take turns on the card. A time is the best
of a CUDA graph's replays, since another process may be preparing its operands. The graph goes through copies of the
weight, so that it is not found in the L2 cache.
"""

import argparse
import copy
import csv
import itertools
import multiprocessing
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from problems import Case, cases, request_of, weight_of

from despina import OutOfResources
from despina.ops.device import device_info
from despina.ops.gemm import tuning
from despina.ops.gemm.launch import Launch, tile_table
from despina.ops.gemm.plans import Choice

# The planner's favourites are all timed, and some of the others that it expects to take under twice as long.
FAVOURITES, OTHERS = 8, 6
ROTATED_BYTES, MAX_COPIES = 128 << 20, 32
REPLAYS = 5

card: Any = None


def share_card(lock: Any) -> None:
    global card
    card = lock
    torch.set_num_threads(1)


def candidates(case: Case, default: Launch) -> Iterator[Choice]:
    """The planner's own choice comes first. It would pass over one whose blocks an SM cannot hold."""
    ranking = tuning.ranked(default.problem, {})
    rest = [choice for cycles, choice in ranking[FAVOURITES:] if cycles < 2 * ranking[0][0]]
    others = random.Random(str(case)).sample(rest, min(OTHERS, len(rest)))
    for choice in dict.fromkeys([default.plan.choice, *(choice for _, choice in ranking[:FAVOURITES]), *others]):
        try:
            if choice.blocks_per_sm == 1 or default.lower(choice, 2).blocks_per_sm >= choice.blocks_per_sm:
                yield choice
        except OutOfResources:
            continue


def microseconds(run: Callable[[], None]) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        run()
        graph.capture_end()
    with card:
        graph.replay()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
        events[0].record()
        for event in events[1:]:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
    return 1e3 * min(times)


def timings(case: Case, deadline: float) -> Iterator[tuple[Choice, float]]:
    weight = weight_of(case, "cuda")
    copies = max(2, min(MAX_COPIES, ROTATED_BYTES // weight.nbytes))
    request = request_of(case, weight)
    weights = [weight, *(copy.deepcopy(weight) for _ in range(copies - 1))]
    out = torch.empty(request.out_shape, dtype=request.out_dtype, device="cuda")
    gpu, expected = device_info(out.device), None
    for choice in candidates(case, Launch(request, gpu, out)):
        if time.time() > deadline:
            return
        constraints = tuple((name, int(value)) for name, value in choice._asdict().items())
        launches = [Launch(request._replace(b=each.mT, constraints=constraints), gpu, out) for each in weights]
        table = tile_table(request, choice.block_m)
        try:
            launches[0].run(table)
        except OutOfResources:
            continue

        def run(launches: list[Launch] = launches, table: torch.Tensor | None = table) -> None:
            for launch in launches:
                launch.run(table)

        torch.cuda.synchronize()
        elapsed = microseconds(run) / copies
        # The last rows are enough to show a tiling that computes something else.
        result = out[-64:].float()
        expected = result if expected is None else expected
        if not (result - expected).norm() <= 0.01 * expected.norm():
            raise ArithmeticError(f"{choice} gives another result than the default")
        yield choice, elapsed


def measure(job: tuple[Case, float]) -> list[tuple[object, ...]]:
    """A case that fails is reported, and the others go on."""
    case, deadline = job
    if time.time() > deadline:
        return []
    rows = []
    try:
        for choice, elapsed in timings(case, deadline):
            rows.append((*case, *map(int, choice), f"{elapsed:.4g}"))
    except Exception as error:
        print(f"{case}: {type(error).__name__}: {str(error)[:300]}", file=sys.stderr, flush=True)
    torch.cuda.empty_cache()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--seconds", type=float, default=600, help="start no timing after this long")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    options = parser.parse_args()
    deadline, context = time.time() + options.seconds, multiprocessing.get_context("spawn")
    with context.Pool(options.workers, share_card, (context.Lock(),)) as pool, options.file.open("w") as file:
        gpu = device_info(torch.device("cuda"))
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([torch.cuda.get_device_name(), gpu.target.name, gpu.sms, round(gpu.bandwidth)])
        writer.writerow([*Case._fields, *Choice._fields, "microseconds"])
        for rows in pool.imap_unordered(measure, [(case, deadline) for case in cases()]):
            writer.writerows(rows)
            file.flush()


if __name__ == "__main__":
    main()
