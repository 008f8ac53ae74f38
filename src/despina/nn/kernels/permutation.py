"""Moves tokens to their experts' rows, and back. Each kernel is the other's gradient.

`rows` is [tokens, slots]: the rows that a token goes to, with -1 in an unused slot. A slot may stand for an expert, and
then few are used, so a program visits only those.
"""

import despina.language as tl
from despina.runtime.jit import jit


@jit
def _used_slots(rows: tl.tensor, slots: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Each slot's number among the used ones, from 1, and 0 for the others."""
    each = tl.arange(0, SLOTS)
    is_used = tl.load(rows + each, each < slots, -1) >= 0
    return tl.where(is_used, tl.cumsum(is_used.to(tl.int32), 0), 0)


@jit
def _slot_numbered(numbers: tl.tensor, number: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(numbers == number, tl.arange(0, SLOTS), 0))


@jit
def scatter_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    other: tl.tensor | None,
    dots: tl.tensor | None,
    slots: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[row] = weight * x[token]`. `dots` gets this program's term of the product of `x[token]` and `other[row]`."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = tl.load(x + token * width + columns, columns < width, 0.0).to(tl.float32)
    numbers = _used_slots(rows + token * slots, slots, SLOTS)
    for number in range(1, tl.max(numbers) + 1):
        at = token * slots + _slot_numbered(numbers, number, SLOTS)
        offsets = tl.load(rows + at).to(tl.int64) * width + columns
        weighted = values
        if weights is not None:
            weighted *= tl.load(weights + at).to(tl.float32)
        tl.store(out + offsets, weighted.to(out.dtype.element_ty), columns < width)
        if dots is not None:
            products = values * tl.load(other + offsets, columns < width, 0.0).to(tl.float32)
            tl.store(dots + at * tl.num_programs(1) + tl.program_id(1), tl.sum(products))


@jit
def combine_kernel(
    x: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    slots: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`out[token]` is the sum of `weight * x[row]`, in the order of the slots."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    numbers = _used_slots(rows + token * slots, slots, SLOTS)
    acc = tl.zeros((COLUMNS,), tl.float32)
    for number in range(1, tl.max(numbers) + 1):
        at = token * slots + _slot_numbered(numbers, number, SLOTS)
        values = tl.load(x + tl.load(rows + at).to(tl.int64) * width + columns, columns < width, 0.0).to(tl.float32)
        if weights is not None:
            values *= tl.load(weights + at).to(tl.float32)
        acc += values
    tl.store(out + token * width + columns, acc.to(out.dtype.element_ty), columns < width)
