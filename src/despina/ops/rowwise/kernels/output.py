"""The epilogue of a kernel whose result may be quantised."""

from typing import NamedTuple

import torch

import despina
import despina.language as tl
from despina.ops.quantization.formats import Scheme
from despina.ops.quantization.kernels import codecs, tiles


class Sink(NamedTuple):
    """Where a result goes. A dense one has only the data of `out`, and `turned` takes the transpose of FP8 codes.

    The scale is `given`, or follows from the `peaks` of an earlier launch, or from a tile of whole rows.
    """

    out: tiles.Plain
    turned: tiles.Plain | None
    given: torch.Tensor | None
    peaks: torch.Tensor | None
    amax: torch.Tensor | None


class Form(NamedTuple):
    """`dtype` is that of the dense result. A launch that `measures` writes only the peaks."""

    dtype: tl.dtype
    scheme: Scheme | None
    measures: bool


@despina.jit
def _outer_scale(sink: Sink, row: tl.tensor, live: tl.tensor, leads: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """Of "fp8" or "nvfp4". The tile that `leads` its rows stores it."""
    by_row: tl.constexpr = SCHEME.per == "row"
    source = sink.peaks if sink.given is None else sink.given
    scale = tl.load(source + row, mask=live, other=1.0) if by_row else tl.load(source)
    if sink.given is None:
        scale = codecs.scale_for(scale, SCHEME)
    tl.store(sink.out.scale + (row if by_row else 0 * row), scale, mask=leads & (live if by_row else row == 0))
    return scale[:, None] if by_row else scale


@despina.jit
def emit(
    sink: Sink,
    values: tl.tensor,
    corner: tuple[tl.tensor, tl.tensor],
    rows: tl.tensor,
    FORM: tl.constexpr,
    HALF: tl.constexpr = None,
) -> None:
    """Takes an FP32 tile at `corner` = (row, column). With `HALF`, each half of a row is a row of `sink.out`."""
    out, (first_row, first_column) = sink.out, corner
    row, column = first_row + tl.arange(0, values.shape[0]), first_column + tl.arange(0, values.shape[1])
    live, stored_row = row < rows, row if HALF is None else 2 * row + HALF
    dense = values.to(FORM.dtype)
    values = tl.where(live[:, None] & (column < out.columns)[None, :], dense.to(tl.float32), 0.0)
    if FORM.scheme is None:
        tiles.store_data(out, dense, stored_row, live, first_column)
    elif FORM.measures:
        if FORM.scheme.per == "row":
            tiles.atomic_amax(sink.peaks + row, codecs.finite_amax(values, 1), live)
        else:
            tiles.record_amax(sink.peaks, values)
    else:
        scale = None
        if sink.given is not None or sink.peaks is not None:
            scale = _outer_scale(sink, row, live, first_column == 0, FORM.scheme)
        if FORM.scheme.format == "fp8" and scale is not None:
            # What lies outside the tensor is not stored, and reaches no scale.
            codes = codecs.encode_fp8(dense.to(tl.float32), scale, FORM.scheme.element)
            tiles.store_data(out, codes, stored_row, live, first_column)
            if sink.turned is not None:
                turned_row = column + out.columns if HALF else column
                tiles.store_data(sink.turned, codes.T, turned_row, column < out.columns, first_row)
        else:
            tiles.store_quantized(out, values, stored_row, live, first_column, FORM.scheme, scale, None, True)
    if sink.amax is not None and not FORM.measures:
        tiles.record_amax(sink.amax, values)
