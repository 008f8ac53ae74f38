"""Autotuning, made short and the same for both compilers: a few candidates, and one timer."""

import math
import statistics
from collections.abc import Callable
from typing import Any

from catalogue import Settings
from stopwatch import ON_GPU, Launch, Stopwatch
from triton.runtime.autotuner import Autotuner

# Where a group wants nothing, the configurations nearest to these are kept: the rank of the tile's size from the
# largest, the warps and the stages.
USUAL_CANDIDATES = [(0, 4, 3), (0, 8, 2), (1, 4, 2)]
TRIALS = 7 if ON_GPU else 1


def agrees(config: Any, wanted: Settings) -> bool:
    own = config.all_kwargs()
    return all(own.get(name, value) == value for name, value in wanted.items())


def tile_size(config: Any) -> int:
    return math.prod(value for value in config.kwargs.values() if type(value) is int)


def usual_candidates(configs: list[Any]) -> list[Any]:
    sizes = sorted(set(map(tile_size, configs)), reverse=True)
    chosen: list[Any] = []
    for rank, warps, stages in USUAL_CANDIDATES[: len(configs)]:
        distances = {
            index: (
                abs(sizes.index(tile_size(config)) - rank),
                abs(math.log2(config.num_warps / warps)),
                abs(config.num_stages - stages),
            )
            for index, config in enumerate(configs)
            if not any(config is other for other in chosen)
        }
        chosen.append(configs[min(distances, key=distances.__getitem__)])
    return chosen


class Tuning:
    """While `share` is set, to an index and a count, that part of the candidates is compiled and none is timed."""

    def __init__(self, wanted: list[Settings], stopwatch: Stopwatch) -> None:
        self.share: tuple[int, int] | None = None
        self._wanted, self._stopwatch = wanted, stopwatch
        self._tuners: dict[int, Any] = {}
        prune = Autotuner.prune_configs
        Autotuner.prune_configs = lambda tuner, keywords: self._candidates(tuner, list(prune(tuner, keywords)))

    def forget(self) -> None:
        """Some tuning keys do not tell one row from another, and no choice made on a busy GPU may last."""
        for tuner in self._tuners.values():
            tuner.cache.clear()
        self._tuners.clear()

    def trials(self) -> dict[str, dict[str, float | None]]:
        """For each kernel tuned since `forget`, the microseconds of each candidate that was usable."""
        return {
            tuner.base_fn.__name__: {
                str(config.all_kwargs()): 1e3 * times[0] if math.isfinite(times[0]) else None
                for config, times in getattr(tuner, "configs_timings", {}).items()
            }
            for tuner in self._tuners.values()
        }

    def _candidates(self, tuner: Any, configs: list[Any]) -> list[Any]:
        self._tuners[id(tuner)] = tuner
        tuner._do_bench, tuner.cache_results = self._time, False
        kept = [config for wanted in self._wanted for config in configs if agrees(config, wanted)]
        kept = kept or usual_candidates(configs)
        if self.share is None:
            return kept
        index, count = self.share
        return kept[index::count] or kept[:1]

    def _time(self, call: Callable[[], object], quantiles: Any) -> list[float]:
        call()
        if self.share is not None:
            return [0.0] * len(quantiles)
        launches: list[Launch] = []
        for _ in range(TRIALS):
            with self._stopwatch.recording(launches):
                call()
        return [statistics.median(launch.microseconds() for launch in launches) / 1e3] * len(quantiles)
