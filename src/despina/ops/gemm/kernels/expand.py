"""Writes out a 4-bit weight as `rounding.py` rounds it, where there are so many tokens that it pays to do so once."""

import despina
import despina.language as tl
from despina.ops.gemm.kernels import fragments, operands, rounding
from despina.ops.gemm.kernels.params import Operand
from despina.ops.gemm.kernels.tile_scheduler import quotient, span


@despina.jit
def expand_kernel(
    weight: Operand,
    codes: tl.tensor,
    scales: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    STORAGE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """`codes` is [n, k] in E4M3, and `scales` has one for each row. A program takes `STEPS` tiles, side by side."""
    # Backward, so that the rows which the product reads first are still in the L2 cache.
    program, in_a_row = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(k, COLUMNS * STEPS)
    band = quotient(program, in_a_row)
    rows, place = span(band * ROWS, n, ROWS), program - band * in_a_row
    units = rounding.units(weight, 0, rows, k, STORAGE)
    for step in tl.static_range(STEPS):
        columns = span((place * STEPS + step) * COLUMNS, k, COLUMNS)
        values = rounding.rounded(weight, 0, rows, columns, rounding.reciprocal(units), STORAGE)
        values = fragments.in_row_order(values) if STORAGE.layout == "fragments" else values
        at = codes + rows.indices[:, None].to(tl.int64) * k + columns.indices[None, :]
        tl.store(at, values, rows.valid[:, None] & columns.valid[None, :])
    if place == 0:
        outer = operands.outer_scale(weight, 0, rows, STORAGE)
        tl.store(scales + rows.indices, (units if outer is None else units * outer).broadcast_to(ROWS), rows.valid)
