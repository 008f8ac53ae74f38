"""`activation(x + bias)`. `width` and a tile's columns count the activation's results: half of a gated input."""

import despina
import despina.language as tl
from despina.ops.quantization.kernels import tiles
from despina.ops.rowwise.kernels import activations
from despina.ops.rowwise.kernels.output import OutputArgs, emit
from despina.ops.rowwise.kernels.rows import Strided, load_vector, tile_columns


@despina.jit
def _corner(width: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    strips = tl.cdiv(width, TILE[1])
    return (tl.program_id(0) // strips).to(tl.int64) * TILE[0], tl.program_id(0) % strips * TILE[1]


@despina.jit
def _biased(
    x: Strided,
    bias: Strided | None,
    corner: tuple[tl.tensor, tl.tensor],
    ends: tuple[tl.tensor, tl.tensor],
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
) -> tl.tensor:
    values = tiles.load_tile(x[0], corner, ends, x[1:], TILE, PATCH)
    if bias is not None:
        column = tile_columns(corner[1], TILE[1])
        values += load_vector(bias, column, column < ends[1])
    return values


@despina.jit
def _gate_and_up(
    x: Strided,
    bias: Strided | None,
    corner: tuple[tl.tensor, tl.tensor],
    shape: tuple[tl.tensor, tl.tensor],
    INTERLEAVED: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    (first_row, first), (rows, width) = corner, shape
    if INTERLEAVED:
        both = _biased(x, bias, (first_row, 2 * first), (rows, 2 * width), _doubled(TILE), _doubled(PATCH))
        return both.reshape(TILE[0], TILE[1], 2).split()
    gate = _biased(x, bias, corner, shape, TILE, PATCH)
    return gate, _biased(x, bias, (first_row, width + first), (rows, 2 * width), TILE, PATCH)


@despina.constexpr_function
def _doubled(extents: tuple[int, int]) -> tuple[int, int]:
    return extents[0], 2 * extents[1]


@despina.jit(do_not_specialize=["rows"])
def bias_activation_kernel(
    x: Strided,
    bias: Strided | None,
    rows: tl.tensor,
    width: tl.tensor,
    output_args: OutputArgs,
    OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
) -> None:
    corner = _corner(width, TILE)
    if ACTIVATION.is_gated:
        gate, up = _gate_and_up(x, bias, corner, (rows, width), ACTIVATION.interleaved, TILE, PATCH)
        values = activations.gated(gate, up, ACTIVATION)
    else:
        values = activations.plain(_biased(x, bias, corner, (rows, width), TILE, PATCH), ACTIVATION)
    emit(output_args, values, corner, rows, OUTPUT)


@despina.jit
def _epilogue(
    output_args: OutputArgs,
    sums: tl.tensor | None,
    values: tl.tensor,
    corner: tuple[tl.tensor, tl.tensor],
    rows: tl.tensor,
    OUTPUT: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    emit(output_args, values, corner, rows, OUTPUT, HALF)
    if sums is not None and not OUTPUT.measures:
        band = corner[0] // values.shape[0]
        tiles.store_column_sums(
            sums, values, band if HALF is None else 2 * band + HALF, corner[1], output_args.out.columns
        )


@despina.jit(do_not_specialize=["rows"])
def bias_activation_backward_kernel(
    gradients: Strided,
    x: Strided,
    bias: Strided | None,
    bias_sums: tl.tensor | None,
    rows: tl.tensor,
    width: tl.tensor,
    output_args: OutputArgs,
    OUTPUT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TILE: tl.constexpr,
    PATCH: tl.constexpr,
) -> None:
    """Each band of tiles leaves one row of partial sums for the bias."""
    corner = _corner(width, TILE)
    gradient = tiles.load_tile(gradients[0], corner, (rows, width), gradients[1:], TILE, PATCH)
    if ACTIVATION.is_gated:
        gate, up = _gate_and_up(x, bias, corner, (rows, width), ACTIVATION.interleaved, TILE, PATCH)
        grad_gate, grad_up = activations.gated_gradients(gradient, gate, up, ACTIVATION)
        if ACTIVATION.interleaved:
            _epilogue(
                output_args,
                bias_sums,
                tl.interleave(grad_gate, grad_up),
                (corner[0], 2 * corner[1]),
                rows,
                OUTPUT,
                None,
            )
        else:
            _epilogue(output_args, bias_sums, grad_gate, corner, rows, OUTPUT, 0)
            _epilogue(output_args, bias_sums, grad_up, corner, rows, OUTPUT, 1)
    else:
        values = activations.plain_gradient(gradient, _biased(x, bias, corner, (rows, width), TILE, PATCH), ACTIVATION)
        _epilogue(output_args, bias_sums, values, corner, rows, OUTPUT, None)
