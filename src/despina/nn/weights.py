"""Quantised weights, kept from one microbatch to the next where the caller asks for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from despina.nn.operands import Operand
from despina.nn.recipe import Recipe


@dataclasses.dataclass
class CachedWeight:
    """The first backward pass adds the columnwise copy."""

    stamp: Any
    rowwise: Operand
    columnwise: Operand | None = None


# The weights of one minibatch, by the number of their GEMM in the layer.
CachedWeights = dict[int, CachedWeight]


class WeightCache:
    """A layer's. It is neither copied nor pickled with the layer.

    Nothing can tell that a weight is unchanged: a write through `.data`, under `inference_mode` or by a fused optimiser
    leaves no trace. So a copy is reused only on the caller's word, which is `is_first_microbatch=False`.
    """

    def __init__(self) -> None:
        self._current: CachedWeights = {}
        self._read_by_graphs: list[CachedWeight] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        """Calls that await their backward pass keep the weights that they used."""
        self._current = {}

    def for_call(self, is_first_microbatch: bool | None) -> CachedWeights | None:
        """None if the call quantises its weights anew and keeps no copy."""
        if is_first_microbatch is None or is_first_microbatch:
            self.clear()
        return None if is_first_microbatch is None else self._current

    def entry(
        self,
        cached: CachedWeights,
        index: int,
        weights: Sequence[torch.Tensor],
        recipe: Recipe,
        quantize: Callable[[], Operand],
    ) -> CachedWeight:
        """The one that is kept, unless the weights or the recipe are seen to have changed after all."""
        stamp = recipe, [_stamp(weight) for weight in weights]
        if index not in cached or cached[index].stamp != stamp:
            cached.pop(index, None)
            # What inference mode makes cannot be saved for a later backward pass.
            with torch.inference_mode(False), torch.no_grad():
                cached[index] = CachedWeight(stamp, quantize())
        if weights[0].is_cuda and torch.cuda.is_current_stream_capturing():
            self._read_by_graphs.append(cached[index])
        return cached[index]


def _stamp(weight: torch.Tensor) -> tuple[Any, ...]:
    return weight.data_ptr(), weight.dtype, None if weight.is_inference() else weight._version
