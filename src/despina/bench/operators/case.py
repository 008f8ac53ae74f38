"""One problem, solved by Despina and by its peers, and how they are timed.

A module's `CASES` maps a name to a function that builds the `Case`. That function takes `small`, which is for a machine
without a GPU: it then builds a tiny problem on the CPU, with the peers that run there.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from despina.core.integers import cdiv

# Takes the number of the turn, and returns the result.
Contender = Callable[[int], torch.Tensor]

# Operands that come round again only after this many bytes are never in the L2 cache.
_PAST_THE_CACHE = 256 << 20
_SAMPLE_MS = 4.0
_MAX_CALLS = 200
_ROUNDS = 7


@dataclass
class Case:
    """`expected` gives the right result of turn 0, and `tolerance` is the allowed share of its norm.

    Turn t should use copy t of the large operands, of which there are `turns`. Without `graphed`, calls are timed as
    Python makes them.
    """

    ours: Contender
    expected: Callable[[], torch.Tensor]
    tolerance: float
    peers: dict[str, Contender] = field(default_factory=dict)
    turns: int = 1
    graphed: bool = True

    def error(self, contender: Contender | None = None) -> float:
        got, expected = (contender or self.ours)(0).detach().float(), self.expected().detach().float()
        return float((got - expected).norm() / expected.norm())


def device_for(small: bool) -> str:
    return "cpu" if small else "cuda"


def turns_for(operand_bytes: int, small: bool) -> int:
    """How many copies of an operand it takes for each use to come from memory, as it does in a model."""
    return 1 if small else min(32, cdiv(_PAST_THE_CACHE, operand_bytes))


def time_in_turns(contenders: dict[str, Contender], turns: int = 1, graphed: bool = True) -> dict[str, float]:
    """The median microseconds of a call. The contenders alternate, so that all meet the same clocks and heat."""
    samplers = {name: _sampler(contender, turns, graphed) for name, contender in contenders.items()}
    rounds = [{name: sample() for name, sample in samplers.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in samplers}


def _sampler(contender: Contender, turns: int, graphed: bool) -> Callable[[], float]:
    def run(calls: int) -> None:
        for call in range(calls):
            contender(call % turns)

    def replayable(calls: int) -> Callable[[], None]:
        if not graphed:
            return lambda: run(calls)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run(calls)
        graph.replay()
        return graph.replay

    run(turns)
    replay = replayable(turns)
    calls = turns * max(1, min(_MAX_CALLS // turns, round(_SAMPLE_MS / _elapsed_ms(replay))))
    if calls > turns:
        replay = replayable(calls)
    return lambda: 1e3 * _elapsed_ms(replay) / calls


def _elapsed_ms(work: Callable[[], None]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
