"""Matrix products. A block of the result stays in registers while the whole of K is summed into it."""

from __future__ import annotations

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op, Type, Value
from despina.native import indices
from despina.native.code import Unsupported, Vector, constant
from despina.native.formats import convert, kind_of
from despina.native.indices import Index, Nest, Order, axis_positions, log2, row_major
from despina.native.tiles import Buffer, Tiles

_TF32_BITS = 0xFFFFE000
# A block has at most this many rows, each of which needs an address register.
_MAX_ROWS = 8


def _packed(tiles: Tiles, op: Op, value: Value, dtype: DType, order: Order) -> Buffer:
    """An operand as a whole tile of the type that is multiplied."""
    code = tiles.code
    truncates = value.dtype is dtypes.float32 and op.attrs.get("precision") == "tf32"
    kept = tiles.buffers.get(value)
    if kept and kept.order == order and value.dtype is dtype and not truncates:
        return kept

    def produce(index: Index) -> Vector:
        vector = convert(code, tiles.vector(value, index), value.dtype, dtype)
        if truncates:
            return code.convert("bitcast", code.op("and", code.as_integer(vector), _TF32_BITS), "float")
        return vector

    buffer = tiles.allocate(Type(dtype, value.shape), order)
    tiles.fill_across(buffer, produce, tiles.order_of(value))
    return buffer


def dot(tiles: Tiles, op: Op, destination: Buffer | None = None) -> None:
    """`destination` may be the accumulator's own buffer."""
    if len(op.operands) > 3:
        raise Unsupported("a dot with block scales")
    code, (a, b, acc), shape = tiles.code, op.operands, op.result.shape
    dtype = dtypes.float32 if acc.dtype is dtypes.float16 else acc.dtype
    result = destination or tiles.allocate(acc.type)

    *batch, rows, columns = axis_positions(shape)
    lanes = columns[: tiles.lane_bits - (dtype.bits == 64)]
    block_bits = log2(tiles.machine.accumulators)
    block_columns = columns[len(lanes) :][: block_bits // 2]
    block_rows = rows[: min(block_bits - len(block_columns), log2(_MAX_ROWS))]
    # Rows are the inner loop, so that a strip of B stays in the nearest cache.
    looped = [*rows[len(block_rows) :], *columns[len(lanes) + len(block_columns) :], *(batch[0] if batch else ())]
    row_numbers, column_numbers = range(1 << len(block_rows)), range(1 << len(block_columns))

    with tiles.temporaries():
        # Elements of A are read one at a time, so any order suits it.
        left = _packed(tiles, op, a, dtype, tiles.order_of(a))
        right = _packed(tiles, op, b, dtype, row_major(b.shape))
        with Nest(code, shape, looped, lanes).run() as corner:
            places = {
                (row, column): indices.fixed(indices.fixed(corner, block_rows, row), block_columns, column)
                for row in row_numbers
                for column in column_numbers
            }
            width = 1 << len(lanes)
            sums = {key: code.variable(constant(0, kind_of(dtype), width)) for key in places}
            counter = code.variable(constant(0))
            with code.loop(a.shape[-1], counter):
                k = [indices.Counter(counter, bit) for bit in range(log2(a.shape[-1]))]
                strip = [
                    tiles.read(right, (*places[0, column][: columns.stop], *k, *corner[rows.stop :]))
                    for column in column_numbers
                ]
                for row in row_numbers:
                    factor = code.splat(tiles.read(left, (*k, *places[row, 0][rows.start :])), width)
                    for column, vector in enumerate(strip):
                        total = sums[row, column]
                        if dtype.integral:
                            code.update(total, "add", code.op("mul", factor, vector))
                        else:
                            code.set(total, code.intrinsic("fma", factor, vector, code.get(total)))
            for key, index in places.items():
                before = convert(code, tiles.vector(acc, index), acc.dtype, dtype)
                after = code.op("add" if dtype.integral else "fadd", code.get(sums[key]), before)
                tiles.write(result, index, convert(code, after, dtype, acc.dtype))
    tiles.adopt(op.result, result)
