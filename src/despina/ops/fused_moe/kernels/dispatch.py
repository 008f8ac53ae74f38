"""Dispatch and combine: assignments are sorted by expert for a grouped GEMM, and its rows are summed by token.

Two tokens that choose the experts [[1, 0], [1, 2]] give the sorted rows' `tokens` [0, 0, 1, 1], their assignments in
`order` [1, 0, 2, 3], and the experts' `offsets` [0, 1, 3, 4]. `positions` is the inverse of `order`.
"""

import despina
import despina.language as tl
from despina.ops.gemm.kernels.tile_scheduler import write_tile_table


@despina.jit
def _experts_of(indices: tl.tensor, assignments: tl.tensor, count: tl.tensor, experts: tl.tensor) -> tl.tensor:
    """-1 for an assignment that is skipped."""
    found = tl.load(indices + assignments, assignments < count, -1)
    return tl.where((found >= 0) & (found < experts), found, -1).to(tl.int32)


@despina.jit
def sort_kernel(
    indices: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor | None,
    order: tl.tensor | None,
    offsets: tl.tensor | None,
    table: tl.tensor | None,
    count: tl.tensor,
    experts: tl.tensor,
    block_m: tl.tensor,
    TOP_K: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """A stable counting sort with a program for each expert. Each counts for itself, so none waits for another.

    It writes each sorted row's token, and then either `order` and `offsets`, or `positions` and the table of tiles.
    """
    expert, each = tl.program_id(0), tl.arange(0, EXPERTS)
    counts = tl.zeros((EXPERTS,), tl.int32)
    for first in range(0, count, CHUNK):
        found = _experts_of(indices, first + tl.arange(0, CHUNK), count, experts)
        counts += tl.histogram(found, EXPERTS, found >= 0)
    start, end = tl.sum(tl.where(each < expert, counts, 0)), tl.sum(tl.where(each <= expert, counts, 0))
    if table is None:
        tl.store(offsets + expert + 1, end)
    else:
        write_tile_table(table, expert, start, end, counts, block_m)
    for first in range(0, count if end > start else 0, CHUNK):
        assignments = first + tl.arange(0, CHUNK)
        is_own = _experts_of(indices, assignments, count, experts) == expert
        rows = start + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(tokens + rows, assignments // TOP_K, is_own)
        if table is None:
            tl.store(order + rows, assignments, is_own)
        else:
            tl.store(positions + assignments, rows, is_own)
        start += tl.sum(is_own.to(tl.int32))


@despina.jit
def combine_kernel(
    results: tl.tensor,
    indices: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    width: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's weighted sum, in the order of its choices."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    acc = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(TOP_K):
        at = token * TOP_K + slot
        expert, row, weight = tl.load(indices + at), tl.load(positions + at), tl.load(weights + at).to(tl.float32)
        is_real = (expert >= 0) & (expert < experts)
        values = tl.load(results + row.to(tl.int64) * width + columns, is_real & (columns < width), 0.0)
        acc += tl.where(is_real, weight, 0.0) * values.to(tl.float32)
    if residual is not None:
        acc += tl.load(residual + token * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + token * width + columns, acc.to(out.dtype.element_ty), columns < width)
