"""The pure operations that make, rearrange or contract tiles, in the same form as the elementwise ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import ml_dtypes
import numpy as np

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.interp.elementwise import Compute
from despina.interp.formats import Array, bits_of, scalar, storage, widen
from despina.ir import Op

# Takes the left and the right operands of a combiner, as arrays of one shape, and returns its results.
Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]

_TF32_BITS = np.uint32(0xFFFFE000)


def _always(result: Array) -> Compute:
    return lambda: result


def _scaled(rows: Array, dtype: DType, scales: Array, scale_dtype: DType) -> Array:
    if dtype.integral:
        codes = np.stack([rows & 0xF, rows >> 4], axis=-1).reshape(len(rows), -1)
        values = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    else:
        values = widen(rows, dtype)
    factors = (
        scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) if scale_dtype.integral else widen(scales, scale_dtype)
    )
    return values * np.repeat(np.abs(factors), values.shape[1] // scales.shape[1], axis=1)


def _dot(op: Op) -> Compute:
    held = storage(op.result.dtype)
    a_dtype, b_dtype = (operand.dtype for operand in op.operands[:2])

    def of_integers(a: Array, b: Array, total: Array) -> Array:
        # Sums of 8-bit products are exact in fp64, which has a fast matrix product.
        return total + (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(held)

    def of_floats(a: Array, b: Array, total: Array) -> Array:
        return (widen(a, a_dtype) @ widen(b, b_dtype) + total).astype(held, copy=False)

    def of_tf32(a: Array, b: Array, total: Array) -> Array:
        return of_floats((bits_of(a) & _TF32_BITS).view(held), (bits_of(b) & _TF32_BITS).view(held), total)

    def of_blocks(a: Array, b: Array, total: Array, a_scale: Array, b_scale: Array) -> Array:
        scale_dtype = op.operands[3].dtype
        return _scaled(a, a_dtype, a_scale, scale_dtype) @ _scaled(b.T, b_dtype, b_scale, scale_dtype).T + total

    if len(op.operands) > 3:
        return of_blocks
    if a_dtype.integral:
        return of_integers
    return of_tf32 if a_dtype is dtypes.float32 and op.attrs.get("precision") == "tf32" else of_floats


def _gather(op: Op) -> Compute:
    axis = op.attrs["axis"]
    # An index outside the source may give any value, and kernels discard such elements afterwards.
    last = op.operands[0].shape[axis] - 1
    return lambda source, index: np.take_along_axis(source, index & last, axis)


def _histogram(op: Op) -> Compute:
    bins = op.attrs["bins"]

    def compute(values: Array, mask: Array) -> Array:
        counted = np.asarray(values)[mask & (values >= 0) & (values < bins)]
        return np.bincount(counted, minlength=bins).astype(np.int32)

    return compute


TILES: dict[str, Callable[[Op], Compute]] = {
    "const": lambda op: _always(scalar(op.attrs["value"], op.result.dtype)),
    "iota": lambda op: _always(np.arange(op.attrs["size"], dtype=np.int32)),
    "hint": lambda op: lambda values: values,
    "broadcast": lambda op: lambda values: np.full(op.attrs["shape"], values),
    "reshape": lambda op: lambda values: values.reshape(op.attrs["shape"]),
    "permute": lambda op: lambda values: values.transpose(op.attrs["order"]),
    "join": lambda op: lambda left, right: np.stack([left, right], axis=-1),
    "split": lambda op: lambda values: (values[..., 0], values[..., 1]),
    "dot": _dot,
    "gather": _gather,
    "histogram": _histogram,
}


def reduce(op: Op, tiles: Sequence[Array], combine: Combine) -> list[Array]:
    """Combine neighbours until one is left. A tree keeps the rounding error of a sum small, as on a GPU."""
    parts: Sequence[Array] = [np.moveaxis(tile, op.attrs["axis"], 0) for tile in tiles]
    while len(parts[0]) > 1:
        parts = combine([part[0::2] for part in parts], [part[1::2] for part in parts])
    return [part[0] for part in parts]


def scan(op: Op, tiles: Sequence[Array], combine: Combine) -> list[Array]:
    """Each round doubles the run of elements that every position has taken in."""
    axis, direction = op.attrs["axis"], -1 if op.attrs.get("reverse") else 1
    parts = [np.moveaxis(tile, axis, 0)[::direction] for tile in tiles]
    run = 1
    while run < len(parts[0]):
        longer = combine([part[:-run] for part in parts], [part[run:] for part in parts])
        parts = [np.concatenate([part[:run], rest]) for part, rest in zip(parts, longer)]
        run *= 2
    return [np.moveaxis(part[::direction], 0, axis) for part in parts]
