"""The epilogue of a kernel whose result may be quantised."""

from typing import NamedTuple

import torch

import despina
import despina.language as tl
from despina.ops.quantization.formats import Scheme
from despina.ops.quantization.kernels import codecs, tiles


class OutputArgs(NamedTuple):
    """Where a result goes. A dense one has only the data of `out`, and `columnwise` takes transposed FP8 codes.

    The scale is `given`, or follows from the amax that an earlier launch `measured`, or from a tile of whole rows.
    """

    out: tiles.Plain
    columnwise: tiles.Plain | None
    given: torch.Tensor | None
    measured: torch.Tensor | None
    amax: torch.Tensor | None


class OutputConfig(NamedTuple):
    """`dtype` is that of the dense result. A launch that `measures` writes only the `measured` amax."""

    dtype: tl.dtype
    scheme: Scheme | None
    measures: bool


@despina.jit
def _outer_scale(
    output_args: OutputArgs, row: tl.tensor, live: tl.tensor, leads: tl.tensor, SCHEME: tl.constexpr
) -> tl.tensor:
    """Of "fp8" or "nvfp4". The tile that `leads` its rows stores it."""
    by_row: tl.constexpr = SCHEME.per == "row"
    source = output_args.measured if output_args.given is None else output_args.given
    scale = tl.load(source + row, mask=live, other=1.0) if by_row else tl.load(source)
    if output_args.given is None:
        scale = codecs.scale_for(scale, SCHEME)
    tl.store(output_args.out.scale + (row if by_row else 0 * row), scale, mask=leads & (live if by_row else row == 0))
    return scale[:, None] if by_row else scale


@despina.jit
def emit(
    output_args: OutputArgs,
    values: tl.tensor,
    corner: tuple[tl.tensor, tl.tensor],
    rows: tl.tensor,
    OUTPUT: tl.constexpr,
    HALF: tl.constexpr = None,
) -> None:
    """Takes an FP32 tile at `corner` = (row, column). With `HALF`, each half of a row is a row of `output_args.out`."""
    out, (first_row, first_column) = output_args.out, corner
    row, column = first_row + tl.arange(0, values.shape[0]), first_column + tl.arange(0, values.shape[1])
    live, stored_row = row < rows, row if HALF is None else 2 * row + HALF
    dense = values.to(OUTPUT.dtype)
    values = tl.where(live[:, None] & (column < out.columns)[None, :], dense.to(tl.float32), 0.0)
    if OUTPUT.scheme is None:
        tiles.store_data(out, dense, stored_row, live, first_column)
    elif OUTPUT.measures:
        if OUTPUT.scheme.per == "row":
            tiles.atomic_amax(output_args.measured + row, codecs.finite_amax(values, 1), live)
        else:
            tiles.record_amax(output_args.measured, values)
    else:
        scale = None
        if output_args.given is not None or output_args.measured is not None:
            scale = _outer_scale(output_args, row, live, first_column == 0, OUTPUT.scheme)
        if OUTPUT.scheme.format == "fp8" and scale is not None:
            # What lies outside the tensor is not stored, and reaches no scale.
            codes = codecs.encode_fp8(dense.to(tl.float32), scale, OUTPUT.scheme.element)
            tiles.store_data(out, codes, stored_row, live, first_column)
            if output_args.columnwise is not None:
                columnwise_row = column + out.columns if HALF else column
                tiles.store_data(output_args.columnwise, codes.T, columnwise_row, column < out.columns, first_row)
        else:
            tiles.store_quantized(out, values, stored_row, live, first_column, OUTPUT.scheme, scale, None, True)
    if output_args.amax is not None and not OUTPUT.measures:
        tiles.record_amax(output_args.amax, values)
