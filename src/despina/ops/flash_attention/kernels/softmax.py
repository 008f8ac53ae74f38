"""Online softmax, in base 2. Each tile of scores S updates a row's state:

    new_max   = max(row_max, max(S))
    row_scale = exp2(row_max - new_max)
    P         = exp2(S - new_max)
    row_sum   = row_sum * row_scale + sum(P)
    acc       = acc * row_scale + P @ V

At the end the output is `acc / row_sum`, and the log-sum-exp is `(row_max + log2(row_sum)) * ln(2)`.
"""

from __future__ import annotations

import despina.language as tl
from despina.ops.flash_attention import problem
from despina.ops.flash_attention.kernels.scores import LOG2_E, Params
from despina.ops.flash_attention.kernels.varlen import Sequences
from despina.runtime.jit import jit

MIN_SCORE = tl.constexpr(problem.MIN_SCORE)
# In a dot's result, this many threads take turns along a row, two columns at a time.
THREADS_IN_ROW = tl.constexpr(4)
_FP8_HEADROOM = tl.constexpr(8.0)
# `acc` grows as the origin falls below `row_max`, and must not overflow. Weights this far down no longer count.
_MAX_DESCENT = tl.constexpr(32.0)
# Past the first, a score's rounding error could use up the room between 256 and 448. Past the second, all of the range.
_MAX_PRECISE_SCORE, _MAX_FP8_SCORE = tl.constexpr(2.0**22), tl.constexpr(2.0**26)


@jit
def init(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """`acc`, `row_max` and `row_sum` before any key."""
    row_sum = tl.zeros((ROWS, 1), tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((ROWS, 1), MIN_SCORE, tl.float32), row_sum


@jit
def online_softmax(
    row_max: tl.tensor, row_sum: tl.tensor, scores: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The new `row_max` and `row_sum`, P and `row_scale`, where S is `scores * factor`."""
    new_max = tl.maximum(row_max, tl.max(scores, axis=1, keep_dims=True) * factor)
    p, row_scale = tl.exp2(scores * factor - new_max), tl.exp2(row_max - new_max)
    return new_max, row_sum * row_scale + tl.sum(p, axis=1, keep_dims=True), p, row_scale


@jit
def follow_max(
    row_max: tl.tensor, origin: tl.tensor, scores: tl.tensor, factor: tl.tensor, FP8: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first half of `online_softmax`: the new `row_max`, the `origin` that has a weight of 1, and `row_scale`.

    The origin is `row_max`, unless the weights are to be FP8. E4M3 spans only 18 powers of two, so then each tile's
    own highest score gets a weight of 256, however low it is beside the row's.
    """
    tile_max = tl.max(scores, axis=1, keep_dims=True) * factor
    new_max = tl.maximum(row_max, tile_max)
    if not FP8:
        return new_max, new_max, tl.exp2(row_max - new_max)
    top = tl.maximum(tile_max, new_max - _MAX_DESCENT)
    new_origin = top - tl.where(tl.abs(top) < _MAX_PRECISE_SCORE, _FP8_HEADROOM, 0.0)
    return new_max, new_origin, tl.exp2(origin - new_origin)


@jit
def weigh(
    sums: tl.tensor, row_scale: tl.tensor, origin: tl.tensor, scores: tl.tensor, factor: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The second half: the new `sums`, and P. Each of the threads that share a row keeps its own part of `row_sum`."""
    p = tl.exp2(scores * factor - origin)
    pairs = p.reshape(p.shape[0], p.shape[1] // (2 * THREADS_IN_ROW), THREADS_IN_ROW, 2)
    return sums * row_scale + tl.sum(tl.sum(pairs, 3), 1), p


@jit
def nan_if_saturated(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    """The origin's rounding error takes a weight out of E4M3's range sooner than `finalize` would notice."""
    return tl.where((tl.abs(row_max) > _MAX_FP8_SCORE) & (row_sum > 0), float("nan"), row_sum)


@jit
def finalize(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor | None) -> tuple[tl.tensor, ...]:
    """The factor that normalises `acc`, `row_max` and `row_sum`. A `sink` is one more score, which has no value."""
    # The largest weight is 2**e, where e is the rounding error of `row_max`. Past about 2**28, that error makes the
    # weights vanish or overflow. The row is then NaN, and never a wrong number.
    is_lost = (row_max > MIN_SCORE) & ((row_sum < 2.0**-10) | (row_sum > 2.0**100))
    row_sum = tl.where(is_lost, float("nan"), row_sum)
    row_scale = 1.0
    if sink is not None:
        row_max, row_sum, _, row_scale = online_softmax(row_max, row_sum, tl.zeros_like(row_max) + sink * LOG2_E, 1.0)
    return tl.where(row_sum == 0, 0.0, row_scale / row_sum), row_max, row_sum


@jit
def log_sum_exp(row_max: tl.tensor, row_sum: tl.tensor) -> tl.tensor:
    return (row_max + tl.log2(row_sum)) * (1 / LOG2_E)


@jit
def row_addresses(
    pointer: tl.tensor, params: Params, sequences: Sequences, batch: tl.tensor, head: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """In a contiguous [batch, heads, queries]."""
    return pointer + (tl.cast(batch, tl.int64) * params.heads + head) * sequences.tokens + token
