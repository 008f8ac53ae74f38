"""A differential fuzzer: random kernels, interpreted as written, against compiled code.

    python tests/fuzz/fuzz.py --seeds 0:1000 --jobs 8        in the simulator, for sm_80 and sm_90
    python tests/fuzz/fuzz.py --seeds 0:1000 --device cuda   on the card
    python tests/fuzz/fuzz.py --seeds 0:1000 --target native compiled for the CPU
    python tests/fuzz/fuzz.py --show 17 --target sm_90       shrink seed 17, and print it as a script

A seed names one program for each `--kind`. Results are exact, so any difference is a fault. A sweep also counts
the runs that reached each of the compiler's transformations.
"""

import argparse
import queue
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

from choices import Choices
from programs import KINDS, generate
from shrink import script, shrink
from trial import REFUSED, Setup, Worker

_SEEDS_LISTED = 20
# Programs are drawn to fit, so more refusals than a few, or than this share of the runs, are the compiler's fault.
_FEW_REFUSALS, _REFUSED_SHARE = 2, 0.02


def _seed_range(text):
    first, colon, stop = text.partition(":")
    return range(int(first), int(stop) if colon else int(first) + 1)


def _parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=_seed_range, default=range(100), metavar="A:B")
    parser.add_argument("--show", type=int, metavar="SEED")
    parser.add_argument("--kind", choices=["all", *KINDS], default="all")
    parser.add_argument("--target", action="append", help='repeatable; "interpreter" checks only the folding of IR')
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--disable", action="append", default=[], metavar="CAPABILITY")
    parser.add_argument("--assemble", action="store_true", help="also pass simulated PTX to ptxas")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one program")
    parser.add_argument("--seconds", type=float, help="stop starting programs, or stop shrinking, after this long")
    return parser.parse_args()


def _setups(options):
    targets = options.target or (["sm_80", "sm_90"] if options.device == "cpu" else [None])
    return [
        Setup(None if target == "interpreter" else target, options.device, tuple(options.disable), options.assemble)
        for target in targets
    ]


def show(options, worker):
    program = generate(Choices(options.show), options.kind)
    setups = _setups(options)
    setup = next((setup for setup in setups if worker.run(program, setup)), None)
    if setup is None:
        print(script(program, setups[0], f"Seed {options.show} of kind {options.kind} passes."))
        return 0
    program, failure = shrink(options.show, options.kind, lambda next: worker.run(next, setup), options.seconds or 120)
    outcome = failure.detail if failure else "It failed once, and then passed."
    print(script(program, setup, f"Seed {options.show} of kind {options.kind}, shrunk, on {setup}.\n\n{outcome}"))
    return 1


def too_many_refusals(refused, runs):
    return refused > max(_FEW_REFUSALS, _REFUSED_SHARE * runs)


def sweep(options, workers):
    idle, causes, finished = queue.SimpleQueue(), defaultdict(list), []
    for worker in workers:
        idle.put(worker)
    began = time.monotonic()

    def try_seed(seed):
        if options.seconds and time.monotonic() - began > options.seconds:
            return
        program, worker = generate(Choices(seed), options.kind), idle.get()
        try:
            for setup in _setups(options):
                if failure := worker.run(program, setup):
                    if failure.cause not in causes:
                        print(f"seed {seed} on {setup}: {failure.cause}", flush=True)
                    causes[failure.cause].append((str(setup), seed))
            finished.append(seed)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(try_seed, options.seeds))
    for name, count in sum((worker.reached for worker in workers), Counter()).most_common():
        print(f"{count:6} runs reached: {name}")
    for cause, cases in sorted(causes.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(cases)} x {cause}")
        for place in dict(sorted(cases)):
            seeds = sorted(seed for where, seed in cases if where == place)
            print(f"    {place}:", *seeds[:_SEEDS_LISTED], *["..."] * (len(seeds) > _SEEDS_LISTED))
    failed = {seed for cause, cases in causes.items() if cause != REFUSED for _, seed in cases}
    refused = causes.get(REFUSED, [])
    if too_many_refusals(len(refused), len(finished) * len(_setups(options))):
        print(f"\n{len(refused)} refusals are too many, so they count as failures")
        failed.update(seed for _, seed in refused)
    print(f"\n{len(finished)} programs in {time.monotonic() - began:.0f} s, {len(failed)} failed")
    return int(bool(failed))


def main():
    options = _parse()
    with tempfile.TemporaryDirectory() as cache_dir:
        workers = [Worker(cache_dir, options.timeout) for _ in range(options.jobs)]
        try:
            return sweep(options, workers) if options.show is None else show(options, workers[0])
        finally:
            for worker in workers:
                worker.stop()


if __name__ == "__main__":
    sys.exit(main())
