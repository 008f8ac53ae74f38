#!/usr/bin/env python3
"""Fits the planner's `Costs` to the timings of `measure.py`, and judges them by the tilings that they choose.

    fit.py [timings.csv] [--prior WEIGHT]

The fit minimises squared errors in the logarithms of times. The order of one GEMM's tilings matters most, so the error
that they share counts once, and the rest counts for each of them, though less for slow ones. Several constants trade
off against each other, so each is also drawn toward its value in `PRIOR`.
"""

import argparse
import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from problems import HELD_OUT, Case, launch_of

from despina.core.targets import TARGETS
from despina.ops.device import DeviceInfo
from despina.ops.gemm.cost_model import Costs, cycles
from despina.ops.gemm.plans import Choice, Problem

# From an earlier fit on an H100, whose timings were not kept. They chose the tilings in `timings.csv`.
PRIOR = Costs(
    memory_bytes_per_cycle=0.524,
    cache_bytes_per_cycle=110.0,
    decode_fragments=12.5,
    decode_plain=50.0,
    promote=9.0,
    store=93.0,
    store_transposed=178.0,
    issue_loads=172.0,
    gather_row=3.7,
    wait_for_dot=256.0,
    tile=133.0,
    second_kernel=3600.0,
    partial_bytes_per_cycle=8.9,
    load_latency=2030.0,
    three_parts=1.03,
    sharpness=3.0,
)
PRIOR_WEIGHT = 1.0
STEPS = 4
# The same for every tiling, so the planner has no need of them. The clock is that of a Hopper card under load.
CYCLES_PER_MICROSECOND, LAUNCH_MICROSECONDS = 1755, 1.0


class Timed(NamedTuple):
    case: Case
    problem: Problem
    choices: list[Choice]
    microseconds: np.ndarray

    def predicted(self, costs: Costs) -> np.ndarray:
        return np.array([cycles(self.problem, choice, costs) for choice in self.choices])

    def errors(self, costs: Costs) -> np.ndarray:
        weights = (self.microseconds.min() / self.microseconds) ** 2
        errors = np.log((self.predicted(costs) / CYCLES_PER_MICROSECOND + LAUNCH_MICROSECONDS) / self.microseconds)
        common = np.average(errors, weights=weights**2)
        return np.append(weights * (errors - common), common)

    def slowdown(self, costs: Costs) -> float:
        """The time of the tiling that these costs choose, over that of the fastest."""
        return self.microseconds[self.predicted(costs).argmin()] / self.microseconds.min()


def read(path: Path) -> tuple[str, list[Timed]]:
    """The card's name, and its timings."""
    (card, target, sms, bandwidth), _, *rows = csv.reader(path.read_text().splitlines())
    gpu, by_case = DeviceInfo(TARGETS[target], int(sms), float(bandwidth)), defaultdict(dict)
    for model, layer, format, tokens, *choice, microseconds in rows:
        by_case[Case(model, layer, format, int(tokens))][Choice(*map(int, choice))] = float(microseconds)
    return card, [
        Timed(case, launch_of(case, gpu).problem, list(times), np.array(list(times.values())))
        for case, times in by_case.items()
    ]


def fit(timings: list[Timed], prior_weight: float) -> Costs:
    """Gauss-Newton steps on the logarithms of the constants, which keeps them positive."""

    def costs_at(shifts: np.ndarray) -> Costs:
        return Costs(*(np.array(PRIOR) * np.exp(shifts)).tolist())

    def residuals(shifts: np.ndarray) -> np.ndarray:
        costs = costs_at(shifts)
        return np.concatenate([*(timed.errors(costs) for timed in timings), prior_weight * shifts])

    shifts, nudge = np.zeros(len(PRIOR)), 1e-4
    for _ in range(STEPS):
        present = residuals(shifts)
        slopes = [(residuals(shifts + nudge * axis) - present) / nudge for axis in np.eye(len(PRIOR))]
        shifts -= np.linalg.lstsq(np.array(slopes).T, present, rcond=None)[0]
    return Costs(*(float(f"{value:.3g}") for value in costs_at(shifts)))


def summary(timings: list[Timed], costs: Costs) -> str:
    slowdowns = np.array([timed.slowdown(costs) for timed in timings])
    return f"{np.exp(np.log(slowdowns).mean()) - 1:.1%} | {slowdowns.max() - 1:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path, nargs="?", default=Path(__file__).with_name("timings.csv"))
    parser.add_argument("--prior", type=float, default=PRIOR_WEIGHT, help="how strongly constants keep to PRIOR")
    options = parser.parse_args()
    card, timings = read(options.file)
    fitted_on = [timed for timed in timings if timed.case.model not in HELD_OUT]
    held_out = [timed for timed in timings if timed.case.model in HELD_OUT]
    fitted = fit(fitted_on, options.prior)
    print(f"{sum(len(timed.choices) for timed in timings)} timings of {len(timings)} GEMMs on {card}\n{fitted}\n")
    print("How much slower the chosen tiling is than the fastest that was timed:\n")
    print("| GEMMs | Number | Mean | Worst | Mean with the prior | Worst with the prior |\n|---|---|---|---|---|---|")
    for name, some in ("Fitted on", fitted_on), ("Held out", held_out):
        print(f"| {name} | {len(some)} | {summary(some, fitted)} | {summary(some, PRIOR)} |")


if __name__ == "__main__":
    main()
