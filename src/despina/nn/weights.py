"""Quantised weights, kept from one call to the next."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from despina.nn.operands import Operand

_optimizer_steps = 0


@functools.cache
def _count_optimizer_steps() -> None:
    """Fused optimisers, and those that write through `.data`, change a weight and leave its version as it was."""

    def count(*_: Any) -> None:
        global _optimizer_steps
        _optimizer_steps += 1

    register_optimizer_step_post_hook(count)


@dataclasses.dataclass
class CachedWeight:
    """The first backward pass adds the copy by columns."""

    stamp: Any
    rowwise: Operand
    columnwise: Operand | None = None


class WeightCache:
    """One entry for each matmul of a layer. It is neither copied nor pickled with the layer."""

    def __init__(self) -> None:
        self._entries: dict[int, CachedWeight] = {}
        self._in_graphs: list[CachedWeight] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        self._entries.clear()

    def entry(
        self, index: int, weights: Sequence[torch.Tensor], how: Any, refresh: bool, quantize: Callable[[], Operand]
    ) -> CachedWeight:
        """The one that is kept, unless the weights or `how` they are quantised are seen to have changed."""
        _count_optimizer_steps()
        stamp = how, [_stamp(weight) for weight in weights]
        if refresh or index not in self._entries or self._entries[index].stamp != stamp:
            self._entries.pop(index, None)
            # What inference mode makes cannot be saved for a later backward pass.
            with torch.inference_mode(False), torch.no_grad():
                self._entries[index] = CachedWeight(stamp, quantize())
        if is_capturing(weights[0]):
            self._in_graphs.append(self._entries[index])
        return self._entries[index]


def _stamp(weight: torch.Tensor) -> tuple[Any, ...]:
    version = None if weight.is_inference() else weight._version
    is_trained = (weight if weight._base is None else weight._base).requires_grad
    return weight.data_ptr(), weight.dtype, version, _optimizer_steps if is_trained else None


def is_capturing(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
