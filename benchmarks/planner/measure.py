#!/usr/bin/env python3
"""Times many tilings of many GEMMs on the card, for `fit.py`.

    measure.py timings.csv [--formats bf16 int4] [--compile 300] [--seconds 120] [--workers 8]

Compiling takes most of the time, and one kernel serves many GEMMs. So the workers share out the kernels, the most
promising first. Each compiles its own, and then times them on every GEMM for which the planner rates them well. They
take turns on the card. A time is the best of a CUDA graph's replays, in which each launch has a weight of its own, so
that none is found in the L2 cache.
"""

import argparse
import csv
import dataclasses
import functools
import itertools
import math
import multiprocessing
import random
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from problems import FORMATS, Case, cases, problem_of, request_of, weight_of

from despina import OutOfResources, ops
from despina.ops.device import device_info
from despina.ops.gemm import tuning
from despina.ops.gemm.launch import Launch
from despina.ops.gemm.plans import Choice, Plan
from despina.ops.gemm.request import Matrix, Request

# A choice is timed if the planner expects it to take at most so many times as long as its favourite, and if it is one
# of the best few splits for its kernel.
SLOWEST, SPLITS_PER_KERNEL = 1.5, 3
POOL_BYTES = 1 << 30
GRAPH_CYCLES, MAX_LAUNCHES, REPLAYS = 250_000, 12, 2
GRAPHS_IN_A_TURN = 32


class Kernel(NamedTuple):
    """What is compiled. Its `choice` has a `split_k` of 1 or 2, since the number of pieces is an argument."""

    format: str
    choice: Choice


class Trial(NamedTuple):
    case: Case
    choice: Choice
    cycles: float


class Pool:
    """Random values, from which weights are cut in turn. Each kind of array has numbers that suit it."""

    def __init__(self) -> None:
        self.arrays: dict[tuple[torch.dtype, bool], torch.Tensor] = {}
        self.used: Counter[tuple[torch.dtype, bool]] = Counter()

    def like(self, array: torch.Tensor, is_scale: bool = False) -> torch.Tensor:
        key = array.dtype, is_scale
        if key not in self.arrays:
            self.arrays[key] = self._random(array.dtype, is_scale)
        values = self.arrays[key]
        start = self.used[key] if self.used[key] + array.numel() <= len(values) else 0
        self.used[key] = start + math.ceil(array.numel() / 1024) * 1024
        return values[start : start + array.numel()].view(array.shape)

    @staticmethod
    def _random(dtype: torch.dtype, is_scale: bool) -> torch.Tensor:
        count = POOL_BYTES // dtype.itemsize // (8 if is_scale else 1)
        if not dtype.is_floating_point:
            codes = torch.empty(count * dtype.itemsize, dtype=torch.uint8, device="cuda")
            return codes.random_(*((120, 128) if is_scale else (0, 256))).view(dtype)
        values = torch.empty(count, dtype=torch.bfloat16, device="cuda")
        return (values.uniform_(0.5, 1) if is_scale else values.normal_()).to(dtype)

    def matrix_like(self, matrix: Matrix) -> Matrix:
        if not isinstance(matrix, ops.QuantizedTensor):
            return self.like(matrix)
        scales = {name: getattr(matrix, name) for name in ("block_scales", "scale")}
        scales = {name: self.like(array, True) for name, array in scales.items() if array is not None}
        return dataclasses.replace(matrix, data=self.like(matrix.data), **scales)


@functools.cache
def outline_of(case: Case) -> Request:
    """On the "meta" device."""
    return request_of(case, weight_of(case, "meta"))


def trials_of(case: Case) -> Iterator[tuple[Kernel, Trial, float]]:
    """With how promising each is."""
    ranking = tuning.ranked(problem_of(case, device_info(torch.device("cuda"))), {})
    taken: Counter[Kernel] = Counter()
    for cycles, choice in itertools.takewhile(lambda entry: entry[0] <= SLOWEST * ranking[0][0], ranking):
        kernel = Kernel(case.format, choice._replace(split_k=min(choice.split_k, 2), whole_tiles=0))
        taken[kernel] += 1
        if taken[kernel] <= SPLITS_PER_KERNEL:
            yield kernel, Trial(case, choice, cycles), (ranking[0][0] / cycles) ** 12 * (taken[kernel] == 1)


def trials_by_kernel(some: list[Case]) -> list[tuple[Kernel, list[Trial]]]:
    """A kernel comes early if it promises much for GEMMs that earlier ones serve little."""
    trials, promise, served = defaultdict(list), defaultdict(Counter), Counter()
    for case in some:
        for kernel, trial, weight in trials_of(case):
            trials[kernel].append(trial)
            promise[kernel][case] += weight
    ordered = []
    while promise:
        best = max(promise, key=lambda kernel: sum(w / (1 + served[case]) ** 2 for case, w in promise[kernel].items()))
        served.update(promise.pop(best))
        ordered.append((best, trials[best]))
    return ordered


class Worker:
    def __init__(self, card: Any) -> None:
        self.card, self.pool, self.gpu = card, Pool(), device_info(torch.device("cuda"))
        self.out = torch.empty(POOL_BYTES // 2, dtype=torch.bfloat16, device="cuda")
        self.memory, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.graphs: list[torch.cuda.CUDAGraph] = []
        self.warm: set[tuple[object, ...]] = set()

    def launches(self, case: Case, count: int) -> list[Launch]:
        request = outline_of(case)
        request = request._replace(a=self.pool.matrix_like(request.a))
        out = self.out[: math.prod(request.out_shape)].view(request.out_shape)
        weights = [self.pool.matrix_like(request.b.mT).mT for _ in range(count)]
        return [Launch(request._replace(b=weight), self.gpu, out) for weight in weights]

    def compiled(self, trials: list[Trial]) -> Plan | None:
        """The kernel's plan, once it has given what another gives. None if an SM cannot hold its blocks."""
        case, choice, _ = max(trials, key=lambda trial: trial.case.weight_shape[-1] // trial.choice.split_k)
        (launch,) = self.launches(case, 1)
        constraints = tuple((name, int(value)) for name, value in choice._asdict().items())
        out = torch.full(launch.request.out_shape, torch.nan, dtype=torch.bfloat16, device="cuda")
        launch = Launch(launch.request._replace(constraints=constraints), self.gpu, out)
        try:
            plan = launch.plan
        except OutOfResources:
            return None
        if choice.blocks_per_sm > 1 and launch.lower(choice, plan.stages).blocks_per_sm < choice.blocks_per_sm:
            return None
        launch.run(None)
        a, b = (m.dequantize() if isinstance(m, ops.QuantizedTensor) else m for m in launch.request[:2])
        expected = (a @ b).float()
        if not (out - expected).norm() <= (0.05 if launch.request.rounds_b else 0.02) * expected.norm():
            raise ArithmeticError(f"{choice} gives a wrong result for {case}")
        return plan

    def plan_of(self, trial: Trial, kernels_plan: Plan, launch: Launch) -> Plan:
        programs = min(trial.choice.max_tiles(launch.problem), self.gpu.sms * trial.choice.blocks_per_sm)
        return kernels_plan._replace(**trial.choice._asdict(), programs=programs)

    def warm_up(self, trial: Trial, plan: Plan) -> None:
        """Compiles the second kernel, and the variant for another alignment of the scales, if they are new."""
        case, choice, _ = trial
        second = choice.split_k, min(case.tokens, 8), choice.whole_tiles and choice.block_n // choice.parts
        first = plan.choice, case.format == "fp8_block" and case.weight_shape[-1] % (16 * 128) == 0
        if not self.warm >= {first, second}:
            self.warm |= {first, second}
            (launch,) = self.launches(case, 1)
            launch.run(None, self.plan_of(trial, plan, launch))

    def graph_of(self, trial: Trial, plan: Plan) -> tuple[torch.cuda.CUDAGraph, int]:
        launches = self.launches(trial.case, max(1, min(MAX_LAUNCHES, round(GRAPH_CYCLES / trial.cycles))))
        plan, graph = self.plan_of(trial, plan, launches[0]), torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.memory, capture_error_mode="relaxed")
            for launch in launches:
                launch.run(None, plan)
            graph.capture_end()
        return graph, len(launches)

    def microseconds(self, batch: list[tuple[Trial, Plan]]) -> list[float]:
        graphs, counts = zip(*(self.graph_of(*entry) for entry in batch))
        # The pool of memory lives as long as one of its graphs does.
        self.graphs = list(graphs)
        events = [torch.cuda.Event(enable_timing=True) for _ in range((1 + REPLAYS) * len(graphs) + 1)]
        with self.card:
            events[0].record()
            for graph, event in zip(itertools.cycle(graphs), events[1:]):
                graph.replay()
                event.record()
            torch.cuda.synchronize()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        return [1e3 * min(times[at :: len(graphs)]) / count for at, count in enumerate(counts)]


def row_of(trial: Trial, microseconds: float) -> tuple[object, ...]:
    *names, tokens, gated, short_first = trial.case
    return *names, tokens, int(gated), int(short_first), *map(int, trial.choice), f"{microseconds:.4g}"


def work(number: int, options: argparse.Namespace, card: Any, ready: Any, results: Any) -> None:
    """A worker has the formats, or its share of one format, that `number` stands for."""
    torch.set_num_threads(1)
    worker, compiled = Worker(card), []
    formats = options.formats[number :: options.workers] or [options.formats[number % len(options.formats)]]
    sharers = len(range(number % len(options.formats), options.workers, len(options.formats)))
    kernels = trials_by_kernel([case for format in formats for case in cases(format, options.rounds, options.seed)])
    for kernel, trials in kernels[number // len(options.formats) :: sharers]:
        if time.time() > options.began + options.compile:
            break
        try:
            if plan := worker.compiled(trials):
                for trial in trials:
                    worker.warm_up(trial, plan)
                    compiled.append((trial, plan))
        except Exception as error:
            print(f"{kernel}: {type(error).__name__}: {str(error)[:300]}", file=sys.stderr, flush=True)
    print(f"{formats}: {len({id(plan) for _, plan in compiled})} of {len(kernels)} kernels, {len(compiled)} trials")
    order = {case: random.Random(str(case)).random() for (case, *_), _ in compiled}
    compiled.sort(key=lambda entry: order[entry[0].case])
    torch.cuda.synchronize()
    ready.wait()
    ready.wait()
    deadline = time.time() + options.seconds
    for first in range(0, len(compiled), GRAPHS_IN_A_TURN):
        if time.time() < deadline:
            batch = compiled[first : first + GRAPHS_IN_A_TURN]
            results.put([row_of(trial, us) for (trial, _), us in zip(batch, worker.microseconds(batch))])
    results.put(None)


def main(arguments: list[str] | None = None, before_timing: Callable[[], None] = lambda: None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--rounds", type=int, default=12, help="each format has eight GEMMs in each")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--compile", type=float, default=300, help="start no compilation after so many seconds")
    parser.add_argument("--seconds", type=float, default=120, help="start no timing after so many more")
    parser.add_argument("--workers", type=int, default=8)
    options, context = parser.parse_args(arguments), multiprocessing.get_context("spawn")
    options.began = time.time()
    card, ready, results = context.Lock(), context.Barrier(options.workers + 1), context.Queue()
    for number in range(options.workers):
        context.Process(target=work, args=(number, options, card, ready, results), daemon=True).start()
    gpu = device_info(torch.device("cuda"))
    ready.wait()
    before_timing()
    ready.wait()
    with options.file.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([torch.cuda.get_device_name(), gpu.target.name, gpu.sms, round(gpu.bandwidth)])
        writer.writerow([*Case._fields, *Choice._fields, "microseconds"])
        for _ in range(options.workers):
            for rows in iter(results.get, None):
                writer.writerows(rows)
                file.flush()


if __name__ == "__main__":
    main()
