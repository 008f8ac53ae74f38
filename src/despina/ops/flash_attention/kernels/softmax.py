"""The running softmax: each row keeps the `peak` of its scores so far, and the `mass` of its weights below that."""

from __future__ import annotations

from typing import Any

import despina.language as tl
from despina.ops.flash_attention import problem
from despina.ops.flash_attention.kernels.scores import LOG2_E
from despina.runtime.jit import jit

LEAST_SCORE = tl.constexpr(problem.LEAST_SCORE)


@jit
def nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Any:
    """The weighted sum, the peak and the mass."""
    column = tl.zeros((ROWS, 1), tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS, 1), LEAST_SCORE, tl.float32), column


@jit
def absorb(peak: Any, mass: Any, scores: Any, factor: Any) -> Any:
    """The new peak and mass, the tile's weights, and what the earlier weights shrink by."""
    top = tl.maximum(peak, tl.max(scores, axis=1, keep_dims=True) * factor)
    weights, decay = tl.exp2(scores * factor - top), tl.exp2(peak - top)
    return top, mass * decay + tl.sum(weights, axis=1, keep_dims=True), weights, decay


@jit
def conclude(peak: Any, mass: Any, sink: Any) -> Any:
    """What normalises the weighted sum, and the log-sum-exp."""
    decay = 1.0
    if sink is not None:
        peak, mass, _, decay = absorb(peak, mass, tl.zeros_like(peak) + sink * LOG2_E, 1.0)
    return tl.where(mass == 0, 0.0, decay / mass), (peak + tl.log2(mass)) * (1 / LOG2_E)


@jit
def row_places(pointer: Any, rule: Any, side: Any, batch: Any, head: Any, token: Any) -> Any:
    """In a contiguous [batch, heads, queries]."""
    return pointer + (tl.cast(batch, tl.int64) * rule.heads + head) * side.tokens + token
