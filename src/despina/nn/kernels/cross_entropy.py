"""Cross entropy over a rank's part of the vocabulary. A program reads one row of logits, a chunk at a time."""

import despina.language as tl
from despina.runtime.jit import jit

# A chunk of nothing but -inf must not make the running maximum -inf, whose difference from itself is NaN.
_LOWEST = tl.constexpr(-3.0e38)


@jit
def statistics_kernel(
    logits: tl.tensor, row_stride: tl.tensor, out: tl.tensor, width: tl.tensor, CHUNK: tl.constexpr
) -> None:
    """Each row's log-sum-exp, and its sum."""
    row = tl.program_id(0).to(tl.int64)
    top, exponentials, total = tl.full((), _LOWEST, tl.float32), 0.0, 0.0
    for first in range(0, width, CHUNK):
        columns = first + tl.arange(0, CHUNK)
        values = tl.load(logits + row * row_stride + columns, columns < width, 0.0).to(tl.float32)
        total += tl.sum(values)
        values = tl.where(columns < width, values, -float("inf"))
        new_top = tl.maximum(top, tl.max(values))
        exponentials = exponentials * tl.exp(top - new_top) + tl.sum(tl.exp(values - new_top))
        top = new_top
    tl.store(out + 2 * row, top + tl.log(exponentials))
    tl.store(out + 2 * row + 1, total)


@jit
def gradient_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    log_sum_exps: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    on_target: tl.tensor,
    on_each: tl.tensor,
    CHUNK: tl.constexpr,
) -> None:
    """`weight * (softmax - labels)`. The labels are `on_each` everywhere, and `on_target` more at the target."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    values = tl.load(logits + row * row_stride + columns, columns < width, 0.0).to(tl.float32)
    labels = tl.where(columns == tl.load(targets + row), on_target + on_each, on_each)
    weight = tl.load(weights + row)
    gradient = weight * (tl.exp(values - tl.load(log_sum_exps + row)) - labels)
    gradient = tl.where(weight == 0.0, 0.0, gradient)
    tl.store(out + row * width + columns, gradient.to(out.dtype.element_ty), columns < width)
