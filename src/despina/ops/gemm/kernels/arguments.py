"""What the host tells the kernels. Both operands are described as [rows, K], so B is the transpose of the caller's."""

from typing import Any, NamedTuple

from despina.ops.quantization.formats import Scheme
from despina.ops.rowwise.activation import Activation


class Array(NamedTuple):
    """A stack of matrices in memory. Strides count elements, and are 0 along an axis that is broadcast."""

    at: Any
    matrix_stride: Any
    row_stride: Any
    column_stride: Any


class Operand(NamedTuple):
    """The arrays of a `QuantizedTensor`, or `data` alone. `rows` is how many there are to gather from."""

    data: Any
    block_scales: Any
    zero_points: Any
    scale: Any
    rows: Any


class Storage(NamedTuple):
    """How an operand is stored. Its blocks run along K, or else along its rows.

    It is `aligned` if each tile's rows are consecutive, and start at a multiple of their number.
    """

    format: str
    layout: str = "plain"
    block: tuple[int, int] = (1, 1)
    along_k: bool = True
    scaled_by_row: bool = False
    aligned: bool = True


class Work(NamedTuple):
    """`n` counts the product's columns, before any gate. `row_tiles` is the table that `tiles.py` describes."""

    matrices: Any
    m: Any
    n: Any
    k: Any
    row_tiles: Any
    k_offsets: Any
    gather: Any


class Ending(NamedTuple):
    """What follows the product. `extra` are the arguments of the user's epilogue.

    `out` has `out_rows` in each matrix. It is an `Array`, or if it is quantised a `Plain`.
    """

    out: Any
    out_rows: Any
    bias: Any = None
    gammas: Any = None
    residual: Any = None
    scatter: Any = None
    extra: Any = ()


class Tiling(NamedTuple):
    """A tile has `parts` accumulators side by side, each of `block_m` by `part_n`. With `swapped` they are transposed.

    With `halves` there are two, one from each half of the columns.
    """

    block_m: int
    part_n: int
    block_k: int
    parts: int
    swapped: bool
    split_k: int
    halves: bool


class Arithmetic(NamedTuple):
    """`method` is one of:

    - "decoded": both tiles are brought to `dtype` and multiplied;
    - "promoted": the same, but each step's sum is scaled and added in FP32, outside the tensor cores;
    - "scaled": the tensor cores apply the block scales.

    With `masks_k`, steps start at multiples of their depth, and what lies outside a group's range is zeroed.
    """

    method: str
    dtype: Any
    masks_k: bool = False


class Finish(NamedTuple):
    """A result that is quantised is rounded to `dtype` first, so it equals `quantize` of the dense one."""

    dtype: Any
    activation: Activation | None = None
    scheme: Scheme | None = None


class Span(NamedTuple):
    """A tile's place along one axis. Unless `indices` were gathered, they count up from `start`."""

    start: Any
    end: Any
    indices: Any
    valid: Any
