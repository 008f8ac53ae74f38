"""The epilogue, from the accumulators to the output, and the kernel that runs it after a split of K.

out[scatter[rows]] = USER_FN(activation(acc + bias) * gammas[rows]) + residual[scatter[rows]]
"""

import despina
import despina.language as tl
from despina.ops.gemm.kernels import operands, tile_scheduler
from despina.ops.gemm.kernels.params import Array, EpilogueArgs, GemmShape, Span
from despina.ops.quantization.kernels.tiles import store_quantized
from despina.ops.rowwise.kernels import activations


@despina.jit
def columns_of(column_tile: tl.tensor, part: tl.tensor, n: tl.tensor, TILING: tl.constexpr) -> Span:
    if TILING.halves:
        return tile_scheduler.span(part * (n // 2) + column_tile * TILING.part_n, (part + 1) * (n // 2), TILING.part_n)
    else:
        return tile_scheduler.span((column_tile * TILING.parts + part) * TILING.part_n, n, TILING.part_n)


@despina.jit
def count_column_tiles(n: tl.tensor, TILING: tl.constexpr) -> tl.tensor:
    return tl.cdiv(n, TILING.parts * TILING.part_n)


@despina.jit
def _biased(values: tl.tensor, bias: Array | None, group: tl.tensor, columns: Span) -> tl.tensor:
    if bias is not None:
        at = bias.at + group * bias.row_stride + columns.indices * bias.column_stride
        values += tl.load(at, columns.valid, 0.0).to(tl.float32)[None, :]
    return values


@despina.jit
def _store(
    values: tl.tensor,
    args: EpilogueArgs,
    matrix: tl.tensor,
    rows: Span,
    columns: Span,
    EPILOGUE: tl.constexpr,
    USER_FN: tl.constexpr,
) -> None:
    if args.gammas is not None:
        values *= tl.load(args.gammas + rows.indices, rows.valid, 0.0).to(tl.float32)[:, None]
    rows = tile_scheduler.mapped(rows, args.scatter, args.out_rows)
    inside = rows.valid[:, None] & columns.valid[None, :]
    if USER_FN is not None:
        values = USER_FN(values, rows.indices[:, None], columns.indices[None, :], inside, *args.extra)
    if args.residual is not None:
        values += operands.load(args.residual, matrix, rows, columns).to(tl.float32)
    values, out = values.to(EPILOGUE.dtype), args.out
    if EPILOGUE.scheme is None:
        tl.store(operands.address(out, matrix, rows, columns), values, inside)
    else:
        places = matrix * args.out_rows + rows.indices
        scale = None if out.scale is None else tl.load(out.scale)
        store_quantized(out, values.to(tl.float32), places, rows.valid, columns.start, EPILOGUE.scheme, scale)


@despina.jit
def _apply_to_part(
    values: tl.tensor,
    args: EpilogueArgs,
    matrix: tl.tensor,
    group: tl.tensor,
    rows: Span,
    columns: Span,
    EPILOGUE: tl.constexpr,
    USER_FN: tl.constexpr,
) -> None:
    values = _biased(values, args.bias, group, columns)
    if EPILOGUE.activation is not None and EPILOGUE.activation.interleaved:
        gate, up = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
        values = activations.gated(gate, up, EPILOGUE.activation)
        columns = tile_scheduler.span(columns.start // 2, columns.end // 2, values.shape[1])
    elif EPILOGUE.activation is not None:
        values = activations.plain(values, EPILOGUE.activation)
    _store(values, args, matrix, rows, columns, EPILOGUE, USER_FN)


@despina.jit
def apply(
    parts: tuple[tl.tensor, ...],
    args: EpilogueArgs,
    matrix: tl.tensor,
    group: tl.tensor,
    rows: Span,
    column_tile: tl.tensor,
    n: tl.tensor,
    TILING: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USER_FN: tl.constexpr,
) -> None:
    """`parts` are the FP32 tiles of the product, `matrix` is the output's and `group` the row of the bias."""
    ACTIVATION: tl.constexpr = EPILOGUE.activation
    if TILING.halves and ACTIVATION is not None:
        columns = columns_of(column_tile, 0, n, TILING)
        gate = _biased(parts[0], args.bias, group, columns)
        up = _biased(parts[1], args.bias, group, columns_of(column_tile, 1, n, TILING))
        _store(activations.gated(gate, up, ACTIVATION), args, matrix, rows, columns, EPILOGUE, USER_FN)
    elif TILING.parts == 2 and not TILING.halves and not TILING.swapped:
        # As one tile, it can leave by TMA while the next is computed.
        values = tl.join(parts[0], parts[1]).permute(0, 2, 1).reshape(parts[0].shape[0], 2 * TILING.part_n)
        columns = tile_scheduler.span(column_tile * 2 * TILING.part_n, n, 2 * TILING.part_n)
        _apply_to_part(values, args, matrix, group, rows, columns, EPILOGUE, USER_FN)
    else:
        for part in tl.static_range(TILING.parts):
            columns = columns_of(column_tile, part, n, TILING)
            _apply_to_part(parts[part], args, matrix, group, rows, columns, EPILOGUE, USER_FN)


@despina.jit
def _partial_columns(
    column_tile: tl.tensor, part: tl.constexpr, whole_tiles: tl.tensor, n: tl.tensor, TILING: tl.constexpr
) -> Span:
    """The partial sums are laid out like a product that lacks the columns of the whole tiles."""
    return columns_of(column_tile - whole_tiles, part, n - whole_tiles * (TILING.parts * TILING.part_n), TILING)


@despina.jit
def store_partials(
    parts: tuple[tl.tensor, ...],
    partials: Array,
    place: tl.tensor,
    rows: Span,
    column_tile: tl.tensor,
    whole_tiles: tl.tensor,
    n: tl.tensor,
    TILING: tl.constexpr,
) -> None:
    for part in tl.static_range(TILING.parts):
        columns = _partial_columns(column_tile, part, whole_tiles, n, TILING)
        inside = rows.valid[:, None] & columns.valid[None, :]
        # A matrix would leave by TMA, whose staging takes a stage from the main loop. This goes from the registers.
        tl.store(operands.address(partials, place, rows, columns)[None], parts[part][None], inside[None])


@despina.jit(do_not_specialize=["whole_tiles"])
def split_k_reduce_kernel(
    partials: Array,
    shape: GemmShape,
    args: EpilogueArgs,
    whole_tiles: tl.tensor,
    SPLIT_K: tl.constexpr,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
    EPILOGUE: tl.constexpr,
    USER_FN: tl.constexpr,
) -> None:
    """Adds the pieces of K in a fixed order, so that results repeat. The tiles of a ragged table have `ROWS` rows.

    `whole_tiles` counts this kernel's own tiles, of each row, that need nothing.
    """
    SLICES: tl.constexpr = ROWS // TILING.block_m
    column_tiles = count_column_tiles(shape.n, TILING) - whole_tiles
    row_tiles = tile_scheduler.count_row_tiles(shape, ROWS)
    tile_count = shape.matrices * row_tiles * SLICES * column_tiles
    for index in tl.range(tl.program_id(0), tile_count, tl.num_programs(0), independent=True):
        column_tile, row_slice = whole_tiles + index % column_tiles, index // column_tiles
        matrix = (row_slice // SLICES // row_tiles).to(tl.int64)
        (start, end), group = tile_scheduler.rows_of(shape, matrix, row_slice // SLICES % row_tiles, ROWS)
        rows = tile_scheduler.span(start + row_slice % SLICES * TILING.block_m, end, TILING.block_m)
        parts = ()
        for part in tl.static_range(TILING.parts):
            columns = _partial_columns(column_tile, part, whole_tiles, shape.n, TILING)
            acc = operands.load(partials, matrix, rows, columns)
            for piece in tl.static_range(1, SPLIT_K):
                acc += operands.load(partials, piece * shape.matrices + matrix, rows, columns)
            parts += (acc,)
        apply(parts, args, matrix, group, rows, column_tile, shape.n, TILING, EPILOGUE, USER_FN)
