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
