"""Checks and times the cases, as the worker's subject."""

from __future__ import annotations

import gc
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch

from despina.bench.operators.case import Case, Contender, time_in_turns

_FAMILIES = (
    "four_bit",
    "experts",
    "llama",
    "unseen",
    "prompts",
    "block_fp8",
    "attention",
    "quantization",
    "rowwise",
    "eager",
    "layers",
    "decoding",
)
# A peer may round its operands further than Despina does. One that is this far off solves another problem.
_PEER_TOLERANCE = 0.15


class Operators:
    """Its public methods are the requests. `small` is for a machine without a GPU: it checks, and times nothing."""

    def __init__(self, small: bool) -> None:
        self._small = small
        self._builders: dict[str, Callable[[bool], Case]] = {}
        for family in _FAMILIES:
            cases = importlib.import_module(f"despina.bench.operators.{family}").CASES
            self._builders |= {f"{family} {name.removeprefix(f'{family} ')}": cases[name] for name in cases}

    def describe(self) -> dict[str, Any]:
        return {"names": list(self._builders)}

    def measure(self, name: str) -> dict[str, Any]:
        torch.manual_seed(0)
        try:
            return self._measure(self._builders[name](self._small))
        except ModuleNotFoundError as error:
            return {"missing": error.name}
        finally:
            gc.collect()
            torch.cuda.empty_cache()

    def _measure(self, case: Case) -> dict[str, Any]:
        error = case.error()
        if not error <= case.tolerance:
            return {"error": error if math.isfinite(error) else None, "problem": "wrong result"}
        left_out = {name: problem for name, peer in case.peers.items() if (problem := _problem_of(case, peer))}
        if self._small:
            return {"error": error, "left_out": left_out}
        peers = {name: peer for name, peer in case.peers.items() if name not in left_out}
        times = time_in_turns({"": case.ours, **peers}, case.turns, case.graphed)
        return {"us": times.pop(""), "peers": times, "error": error, "left_out": left_out}


def _problem_of(case: Case, peer: Contender) -> str:
    try:
        error = case.error(peer)
    except Exception as failure:
        return f"{type(failure).__name__}: {str(failure).strip().splitlines()[0]}"
    return "" if error <= max(_PEER_TOLERANCE, case.tolerance) else f"its result is off by {error:.0%}"
