#!/usr/bin/env python3
"""Time other projects' unchanged kernels under Triton and under Despina, on this GPU.

    run.py --tutorials TRITON/python/tutorials --packages FOLDER --json FILE [NAME...]
    run.py --assemble FILE ROW DIR                 with no GPU: Triton's source, PTX and cubin for a row of FILE
    despina run run.py --assemble FILE ROW DIR     the same from Despina

FOLDER holds liger_kernel, fla and einops; leave it out if they are installed. Names select rows by prefix.
All rows first compile at once. Then they are tuned and timed one at a time, with the compilers taking turns.
Exits 0 where the results agree, the geometric mean is at least 1.05 and no row is under 0.90.
"""

import argparse
import json
import math
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from catalogue import GROUP_OF, GROUPS
from processes import PREFIXES, WorkerProcess

ROUNDS = 3
# The share of a result's norm by which the compilers may differ. Both round to 16 bits, in different orders.
TOLERANCE = 2e-2
LEAST_MEAN, LEAST_RATIO = 1.05, 0.90
METHOD = (
    "A row's time is the sum of its Triton-language kernels' median device times, from a cold L2 cache.\n"
    "Each autotuner is cut to the same 2 to 4 of its own candidates for both compilers."
)
Record = dict[str, Any]
Workers = dict[str, WorkerProcess]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help=f"from: {', '.join(GROUP_OF)}")
    parser.add_argument("--tutorials", type=Path, help="the folder of Triton's tutorials; without it they are left out")
    parser.add_argument("--packages", type=Path, help="a folder of packages to put on the path")
    parser.add_argument("--json", type=Path, help="receives every kernel's time, resources and specialisation")
    parser.add_argument("--only", choices=list(PREFIXES), help="run one compiler alone")
    parser.add_argument("--samples", type=int, default=5, help=f"timed runs in each of {ROUNDS} rounds")
    parser.add_argument("--compile-timeout", type=float, default=100, help="seconds for compiling everything")
    parser.add_argument("--timeout", type=float, default=40, help="seconds for tuning or timing one row")
    parser.add_argument("--assemble", nargs=3, metavar=("FILE", "ROW", "DIR"), help="ROW is a prefix too")
    return parser.parse_args()


def compile_rows(worker: WorkerProcess, names: list[str], share: tuple[int, int], deadline: float) -> None:
    """Failures are left for tuning to find and report. Only the first share's process is needed afterwards."""
    for name in names:
        if time.monotonic() < deadline:
            worker.ask(deadline - time.monotonic(), action="compile", row=name, share=share)
    if share[0]:
        worker.stop()


def difference(ours: list[list[float]], theirs: list[list[float]]) -> float:
    """The largest over a row's results, as a share of the norm. It is infinite if either has a NaN."""
    shares = [math.dist(a, b) / (math.hypot(*b) or 1.0) for a, b in zip(ours, theirs, strict=True)]
    return max(share if math.isfinite(share) else math.inf for share in shares)


def measure(name: str, workers: Workers, options: argparse.Namespace) -> Record:
    row: Record = {side: worker.ask(options.timeout, action="tune", row=name) for side, worker in workers.items()}
    samples: dict[str, list[list[float]]] = {side: [] for side in workers}
    for side in list(workers) * ROUNDS:
        if "error" not in row[side]:
            reply = workers[side].ask(options.timeout, action="time", row=name, count=options.samples)
            samples[side] += reply.pop("samples", [])
            row[side] |= reply
    sketches = {side: row[side].pop("sketches", None) for side in workers}
    timed = [side for side in workers if "error" not in row[side]]
    for side in timed:
        for kernel, times in zip(row[side]["kernels"], zip(*samples[side])):
            kernel |= {"us": statistics.median(times), "least_us": min(times), "most_us": max(times)}
        row[side]["us"] = sum(kernel["us"] for kernel in row[side]["kernels"])
    if len(timed) == len(PREFIXES):
        row["ratio"] = row["triton"]["us"] / row["despina"]["us"]
        row["difference"] = difference(sketches["despina"], sketches["triton"])
    return row


def problems(row: Record) -> list[str]:
    found = [f"{side}: {row[side]['error'].splitlines()[0][:70]}" for side in PREFIXES if "error" in row.get(side, {})]
    return [*found, f"RESULTS DIFFER by {row['difference']:.1e}"] if row.get("difference", 0) > TOLERANCE else found


def remarks(row: Record) -> list[str]:
    """What went wrong, and in a row of several kernels the one that loses most time."""
    found = problems(row)
    if "ratio" in row and len(row["triton"]["kernels"]) > 1:
        pairs = zip(row["despina"]["kernels"], row["triton"]["kernels"])
        ours, theirs = max(pairs, key=lambda pair: pair[0]["us"] - pair[1]["us"])
        if theirs["us"] / ours["us"] < LEAST_RATIO:
            found.append(f"{ours['name']}: {theirs['us']:.0f} against {ours['us']:.0f}")
    return found


def print_table(rows: dict[str, Record]) -> bool:
    print(f"{METHOD}\n{'row':36}{'Triton us':>11}{'Despina us':>11}{'ratio':>7}")
    for name, row in rows.items():
        times = "".join(f"{row[side]['us']:11.1f}" if "us" in row.get(side, {}) else f"{'-':>11}" for side in PREFIXES)
        ratio = f"{row['ratio']:7.2f}" if "ratio" in row else f"{'-':>7}"
        print(f"{name:36}{times}{ratio}  {'; '.join(remarks(row))}".rstrip())
    ratios = {name: row["ratio"] for name, row in rows.items() if "ratio" in row and not problems(row)}
    failed = sum(bool(problems(row)) for row in rows.values())
    if not ratios:
        print(f"{failed} of {len(rows)} rows failed")
        return not failed
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.__getitem__)
    print(f"geometric mean {mean:.3f} over {len(ratios)} rows; minimum {ratios[worst]:.2f} ({worst}); {failed} failed")
    return not failed and mean >= LEAST_MEAN and ratios[worst] >= LEAST_RATIO


def save(rows: dict[str, Record], path: Path) -> None:
    sides = [row[side] for row in rows.values() for side in PREFIXES if "device" in row.get(side, {})]
    machine = {key: sides[0][key] for key in ("device", "architecture")} if sides else {}
    path.write_text(json.dumps({"method": METHOD, **machine, "rows": rows}, indent=1), encoding="utf-8")


def compare(names: list[str], options: argparse.Namespace) -> bool:
    began, workers_of, jobs = time.monotonic(), {}, []
    for group in GROUPS:
        chosen, workers = [name for name in group.rows if name in names], {}
        for side in [options.only] if options.only else PREFIXES:
            for index in range(group.shares if chosen else 0):
                worker = WorkerProcess(side, options.tutorials, options.packages)
                workers.setdefault(side, worker)
                jobs.append((worker, chosen, (index, group.shares), began + options.compile_timeout))
        workers_of |= dict.fromkeys(chosen, workers)
    rows: dict[str, Record] = {}
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            list(pool.map(lambda job: compile_rows(*job), jobs))
        print(f"compiled in {time.monotonic() - began:.0f} s by {len(jobs)} processes", flush=True)
        for name, workers in workers_of.items():
            rows[name] = measure(name, workers, options)
            print(f"{time.monotonic() - began:4.0f} s  {name}  {rows[name].get('ratio', math.nan):.2f}", flush=True)
            if options.json:
                save(rows, options.json)
    finally:
        with ThreadPoolExecutor(len(jobs)) as pool:
            pool.map(lambda job: job[0].stop(), jobs)
    return print_table(rows)


def assemble(file: str, prefix: str, folder: str) -> str | None:
    import specialisation

    results = json.loads(Path(file).read_text(encoding="utf-8"))
    names = [prefix] if prefix in results["rows"] else [name for name in results["rows"] if name.startswith(prefix)]
    for name in names:
        specialisation.assemble(results, name, Path(folder))
    return None if names else f"no row matches; {file} has {', '.join(results['rows'])}"


def main() -> int | str | None:
    options = parse_arguments()
    if options.assemble:
        return assemble(*options.assemble)
    available = [name for name, group in GROUP_OF.items() if options.tutorials or not group.tutorial]
    names = [name for name in available if name.startswith(tuple(options.names or [""]))]
    return int(not compare(names, options)) if names else f"no row matches; choose from {', '.join(available)}"


if __name__ == "__main__":
    sys.exit(main())
