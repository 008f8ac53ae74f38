"""From a finished tile of the product to the output: bias, activation, gammas, the user's epilogue, residual, store."""

from typing import Any

import despina
import despina.language as tl
from despina.ops.gemm.kernels import operands, tiles
from despina.ops.quantization.kernels.tiles import store_quantized
from despina.ops.rowwise.kernels import activations


@despina.jit
def columns_of(column_tile: Any, part: Any, n: Any, TILING: tl.constexpr) -> Any:
    if TILING.halves:
        return tiles.span(part * (n // 2) + column_tile * TILING.part_n, (part + 1) * (n // 2), TILING.part_n)
    else:
        return tiles.span((column_tile * TILING.parts + part) * TILING.part_n, n, TILING.part_n)


@despina.jit
def count_column_tiles(n: Any, TILING: tl.constexpr) -> Any:
    return tl.cdiv(n, TILING.parts * TILING.part_n)


@despina.jit
def _biased(values: Any, bias: Any, group: Any, columns: Any) -> Any:
    if bias is not None:
        at = bias.at + group * bias.row_stride + columns.indices * bias.column_stride
        values += tl.load(at, columns.valid, 0.0).to(tl.float32)[None, :]
    return values


@despina.jit
def _store(
    values: Any, ending: Any, matrix: Any, rows: Any, columns: Any, FINISH: tl.constexpr, EPILOGUE: tl.constexpr
) -> None:
    if ending.gammas is not None:
        values *= tl.load(ending.gammas + rows.indices, rows.valid, 0.0).to(tl.float32)[:, None]
    rows = tiles.mapped(rows, ending.scatter, ending.out_rows)
    inside = rows.valid[:, None] & columns.valid[None, :]
    if EPILOGUE is not None:
        values = EPILOGUE(values, rows.indices[:, None], columns.indices[None, :], inside, *ending.extra)
    if ending.residual is not None:
        values += operands.load(ending.residual, matrix, rows, columns).to(tl.float32)
    values, out = values.to(FINISH.dtype), ending.out
    if FINISH.scheme is None:
        tl.store(operands.address(out, matrix, rows, columns), values, inside)
    else:
        places, scale = matrix * ending.out_rows + rows.indices, None if out.scale is None else tl.load(out.scale)
        store_quantized(out, values.to(tl.float32), places, rows.valid, columns.start, FINISH.scheme, scale)


@despina.jit
def _finish_part(
    values: Any,
    ending: Any,
    matrix: Any,
    group: Any,
    rows: Any,
    columns: Any,
    FINISH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    values = _biased(values, ending.bias, group, columns)
    if FINISH.activation is not None and FINISH.activation.interleaved:
        gate, up = values.reshape(values.shape[0], values.shape[1] // 2, 2).split()
        values = activations.gated(gate, up, FINISH.activation)
        columns = tiles.span(columns.start // 2, columns.end // 2, values.shape[1])
    elif FINISH.activation is not None:
        values = activations.plain(values, FINISH.activation)
    _store(values, ending, matrix, rows, columns, FINISH, EPILOGUE)


@despina.jit
def finish(
    parts: Any,
    ending: Any,
    matrix: Any,
    group: Any,
    rows: Any,
    column_tile: Any,
    n: Any,
    TILING: tl.constexpr,
    FINISH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """`parts` are the FP32 tiles of the product, `matrix` is the output's and `group` the row of the bias."""
    ACTIVATION: tl.constexpr = FINISH.activation
    if TILING.halves and ACTIVATION is not None:
        columns = columns_of(column_tile, 0, n, TILING)
        gate = _biased(parts[0], ending.bias, group, columns)
        up = _biased(parts[1], ending.bias, group, columns_of(column_tile, 1, n, TILING))
        _store(activations.gated(gate, up, ACTIVATION), ending, matrix, rows, columns, FINISH, EPILOGUE)
    elif TILING.parts == 2 and not TILING.halves and not TILING.swapped:
        # As one tile, it can leave by TMA while the next is computed.
        values = tl.join(parts[0], parts[1]).permute(0, 2, 1).reshape(TILING.block_m, 2 * TILING.part_n)
        columns = tiles.span(column_tile * 2 * TILING.part_n, n, 2 * TILING.part_n)
        _finish_part(values, ending, matrix, group, rows, columns, FINISH, EPILOGUE)
    else:
        for part in tl.static_range(TILING.parts):
            columns = columns_of(column_tile, part, n, TILING)
            _finish_part(parts[part], ending, matrix, group, rows, columns, FINISH, EPILOGUE)


@despina.jit
def sum_and_finish(
    partials: Any,
    work: Any,
    ending: Any,
    ROWS: tl.constexpr,
    TILING: tl.constexpr,
    FINISH: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Adds the splits of K in a fixed order, so that results repeat. The tiles of a ragged table have `ROWS` rows."""
    PIECES: tl.constexpr = ROWS // TILING.block_m
    column_tiles = count_column_tiles(work.n, TILING)
    row_tiles = tiles.count_row_tiles(work, ROWS)
    for index in range(tl.program_id(0), work.matrices * row_tiles * PIECES * column_tiles, tl.num_programs(0)):
        column_tile, piece = index % column_tiles, index // column_tiles
        matrix = (piece // PIECES // row_tiles).to(tl.int64)
        whole, group = tiles.rows_of(work, matrix, piece // PIECES % row_tiles, ROWS)
        rows = tiles.span(whole.start + piece % PIECES * TILING.block_m, whole.end, TILING.block_m)
        parts = ()
        for part in tl.static_range(TILING.parts):
            columns = columns_of(column_tile, part, work.n, TILING)
            total = operands.load(partials, matrix, rows, columns)
            for split in tl.static_range(1, TILING.split_k):
                total += operands.load(partials, split * work.matrices + matrix, rows, columns)
            parts += (total,)
        finish(parts, ending, matrix, group, rows, column_tile, work.n, TILING, FINISH, EPILOGUE)
