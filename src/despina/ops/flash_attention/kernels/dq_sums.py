"""The FP32 sums of dQ, to which the program of each tile of keys adds its part.

They are [batch, heads, rows, width], where `rows` are whole slots as in `SoftmaxStats`. Within each 16 rows by 32
columns, elements lie in the order that a dot leaves them in: the eight that a thread holds of 16 columns are
neighbours. So a tile goes to shared memory, from where TMA adds it, in whole vectors and with no bank conflict.
"""

from __future__ import annotations

import despina.language as tl
from despina.runtime.jit import jit


@jit
def _addresses(sums: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    within = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    return sums + tl.cast(first_row, tl.int64) * WIDTH + within


@jit
def clear(sums: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    tl.store(_addresses(sums, first_row, ROWS, WIDTH), 0.0)


@jit
def add(sums: tl.tensor, first_row: tl.tensor, dq: tl.tensor) -> None:
    ROWS: tl.constexpr = dq.shape[0]
    WIDTH: tl.constexpr = dq.shape[1]
    # Axis 6 counts the four threads of a row. Each thread holds all of axes 7, 1, 5 and 4, in that order.
    parts = dq.reshape(ROWS // 16, 2, 8, WIDTH // 32, 2, 2, 4, 2)
    ordered = parts.permute(0, 4, 2, 3, 6, 5, 1, 7).reshape(ROWS, WIDTH)
    tl.atomic_add(_addresses(sums, first_row, ROWS, WIDTH), ordered, sem="relaxed")


@jit
def load(sums: tl.tensor, first_row: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    parts = tl.load(_addresses(sums, first_row, ROWS, WIDTH)).reshape(ROWS // 16, 2, 8, WIDTH // 32, 4, 2, 2, 2)
    return parts.permute(0, 6, 2, 3, 1, 5, 4, 7).reshape(ROWS, WIDTH)
