"""RMSNorm and LayerNorm. `means` is None for the former. With `WHOLE`, a row fits in a tile and is read once.

    y  = (x - mean) * rstd        rstd = 1 / sqrt(mean((x - mean)**2) + eps)        out = y * gain + bias
    g  = d_out * gain             dx   = rstd * (g - y * mean(g * y) - mean(g))

RMSNorm has neither `mean` nor `mean(g)`.
"""

import despina
import despina.language as tl
from despina.ops.rowwise.kernels.output import OutputArgs, emit
from despina.ops.rowwise.kernels.rows import Strided, load_rows, load_vector, tile_columns, tile_rows

# x, the residual, and where their sum goes.
Terms = tuple[Strided, Strided | None, tl.tensor | None]
# The result's gradient, what was normalised, and each row's mean and rstd.
Saved = tuple[Strided, Strided, tl.tensor | None, tl.tensor]


@despina.jit
def _gain(weight: Strided | None, column: tl.tensor, width: tl.tensor, ZERO_CENTERED: tl.constexpr) -> tl.tensor:
    if weight is None:
        return 1.0
    gain = load_vector(weight, column, column < width)
    return gain + 1.0 if ZERO_CENTERED else gain


@despina.jit
def _gain_and_shift(
    weight: Strided | None, bias: Strided | None, column: tl.tensor, width: tl.tensor, ZERO_CENTERED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    # Adding -0.0 changes nothing, not even the sign of a zero.
    shift = -0.0 if bias is None else load_vector(bias, column, column < width)
    return _gain(weight, column, width, ZERO_CENTERED), shift


@despina.jit
def _row_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@despina.jit
def _summed(
    terms: Terms, row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor, KEEP: tl.constexpr
) -> tl.tensor:
    """`x + residual`, rounded as it is stored, so that the backward pass sees the values that were normalised."""
    x, residual, total = terms
    inside = (row < rows) & (column < width)
    values = load_rows(x, row, column, inside)
    if residual is not None:
        values = values.to(tl.float32) + load_rows(residual, row, column, inside).to(tl.float32)
        values = values.to(total.dtype.element_ty)
        if KEEP:
            tl.store(total + row * width + column, values, mask=inside)
    return values.to(tl.float32)


@despina.jit(do_not_specialize=["rows"])
def norm_kernel(
    terms: Terms,
    weight: Strided | None,
    bias: Strided | None,
    means: tl.tensor | None,
    rstds: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    output_args: OutputArgs,
    OUTPUT: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    WHOLE: tl.constexpr,
    FEW_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The variance is that of the centred values: mean(x**2) - mean(x)**2 would lose it under a large mean."""
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row, mean = tile_rows(first_row, ROWS), 0.0
    if WHOLE:
        column = tile_columns(0, COLUMNS)
        # A lone row waits for each load in turn, while many would rather have the registers for more blocks.
        if FEW_ROWS:
            gain, shift = _gain_and_shift(weight, bias, column, width, ZERO_CENTERED)
        values = _summed(terms, row, column, rows, width, True)
        if means is not None:
            mean = _row_sums(values) / width
            values = tl.where(column < width, values - mean, 0.0)
        rstd = tl.rsqrt(_row_sums(values * values) / width + eps)
        if not FEW_ROWS:
            gain, shift = _gain_and_shift(weight, bias, column, width, ZERO_CENTERED)
        emit(output_args, values * rstd * gain + shift, (first_row, 0), rows, OUTPUT)
    else:
        if means is not None:
            sums = tl.zeros([ROWS, COLUMNS], tl.float32)
            for first in range(0, width, COLUMNS):
                sums += _summed(terms, row, tile_columns(first, COLUMNS), rows, width, False)
            mean = _row_sums(sums) / width
        squares = tl.zeros([ROWS, COLUMNS], tl.float32)
        for first in range(0, width, COLUMNS):
            column = tile_columns(first, COLUMNS)
            values = tl.where(column < width, _summed(terms, row, column, rows, width, False) - mean, 0.0)
            squares += values * values
        rstd = tl.rsqrt(_row_sums(squares) / width + eps)
        for first in range(0, width, COLUMNS):
            column = tile_columns(first, COLUMNS)
            gain, shift = _gain_and_shift(weight, bias, column, width, ZERO_CENTERED)
            values = _summed(terms, row, column, rows, width, True) - mean
            emit(output_args, values * rstd * gain + shift, (first_row, first), rows, OUTPUT)
    if means is not None:
        tl.store(means + row, mean, mask=row < rows)
    tl.store(rstds + row, rstd, mask=row < rows)


@despina.jit
def _fetch(saved: Saved, row: tl.tensor, column: tl.tensor, rows: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """A tile's operands as they are stored, which takes the fewest registers."""
    gradient, total, means, rstds = saved
    inside = (row < rows) & (column < width)
    mean = 0.0 if means is None else tl.load(means + row, mask=row < rows, other=0.0)
    rstd = tl.load(rstds + row, mask=row < rows, other=0.0)
    return load_rows(gradient, row, column, inside), load_rows(total, row, column, inside), mean, rstd


@despina.jit
def _unpacked(fetched: tuple[tl.tensor, ...]) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    gradient, total, mean, rstd = fetched
    return gradient.to(tl.float32), (total.to(tl.float32) - mean) * rstd, rstd


@despina.jit
def _added(
    first: tl.tensor, second: tl.tensor, other_first: tl.tensor, other_second: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return first + other_first, second + other_second


@despina.jit
def _row_means(gy: tl.tensor, g: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The means of `g * y` and of `g`, from one exchange between the warps."""
    sum_gy, sum_g = tl.reduce((gy, g), 1, _added, keep_dims=True)
    return sum_gy / width, sum_g / width


@despina.jit(do_not_specialize=["rows"])
def row_means_kernel(
    saved: Saved,
    weight: Strided | None,
    row_means: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Gives `norm_backward_kernel` the two means that it needs of a row that is wider than its tile."""
    row = tile_rows(tl.program_id(0).to(tl.int64) * ROWS, ROWS)
    gy, g = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, width, COLUMNS):
        column = tile_columns(first, COLUMNS)
        gradient, normalized, _ = _unpacked(_fetch(saved, row, column, rows, width))
        scaled = gradient * _gain(weight, column, width, ZERO_CENTERED)
        gy, g = gy + scaled * normalized, g + scaled
    mean_gy, mean_g = _row_means(gy, g, width)
    tl.store(row_means + 2 * row, mean_gy, mask=row < rows)
    tl.store(row_means + 2 * row + 1, mean_g, mask=row < rows)


@despina.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    saved: Saved,
    weight: Strided | None,
    row_means: tl.tensor | None,
    grad_total: Strided | None,
    grad_x: tl.tensor,
    weight_sums: tl.tensor | None,
    bias_sums: tl.tensor | None,
    rows: tl.tensor,
    width: tl.tensor,
    ZERO_CENTERED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program takes every so many rows of one strip of columns, and leaves one row of partial sums.

    Those sums fill the registers, so an SM holds few programs. Each keeps memory busy by fetching a tile ahead.
    """
    subtracts_mean: tl.constexpr = saved[2] is not None
    column = tile_columns(tl.program_id(1) * COLUMNS, COLUMNS)
    start, step = tl.program_id(0).to(tl.int64) * ROWS, tl.num_programs(0) * ROWS
    gain = _gain(weight, column, width, ZERO_CENTERED)
    grad_weight, grad_bias = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    fetched = _fetch(saved, tile_rows(start, ROWS), column, rows, width)
    for first in range(start, rows, step):
        row = tile_rows(first, ROWS)
        inside = (row < rows) & (column < width)
        gradient, normalized, rstd = _unpacked(fetched)
        if grad_total is not None:
            passed_on = load_rows(grad_total, row, column, inside)
        fetched = _fetch(saved, row + step, column, rows, width)
        grad_weight, grad_bias = grad_weight + gradient * normalized, grad_bias + gradient
        scaled = gradient * gain
        if row_means is not None:
            mean_gy = tl.load(row_means + 2 * row, mask=row < rows, other=0.0)
            mean_g = tl.load(row_means + 2 * row + 1, mask=row < rows, other=0.0)
        elif subtracts_mean:
            mean_gy, mean_g = _row_means(scaled * normalized, scaled, width)
        else:
            mean_gy = _row_sums(scaled * normalized) / width
        result = scaled - normalized * mean_gy
        if subtracts_mean:
            result -= mean_g
        result *= rstd
        if grad_total is not None:
            result += passed_on.to(tl.float32)
        tl.store(grad_x + row * width + column, result, mask=inside)
    place = tl.program_id(0).to(tl.int64) * width + column
    if weight_sums is not None:
        tl.store(weight_sums + place, tl.sum(grad_weight, 0, keep_dims=True), mask=column < width)
    if bias_sums is not None:
        tl.store(bias_sums + place, tl.sum(grad_bias, 0, keep_dims=True), mask=column < width)
