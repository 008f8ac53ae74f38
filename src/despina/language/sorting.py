"""Sorting networks and reversal.

All are built from one step, which gives each element the one whose index differs from its own in one bit. That is a
reduction over an axis of extent 2, so it costs a register move or one shuffle wherever the layout allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from despina.core import dtypes
from despina.language import reductions
from despina.language.arithmetic import elementwise, where
from despina.language.context import primitive, require
from despina.language.conversions import as_bits, convert, reinterpret
from despina.language.shapes import moved, positions, reshaped
from despina.language.values import known, method, static_axis, static_shape, tensor


def _partners(rows: tensor, distance: int) -> tensor:
    """Element i of the result is element i ^ distance, in row-major order."""
    pairs = reshaped(as_bits(rows), (rows.numel // (2 * distance), 2, distance))
    return reinterpret(reshaped(pairs ^ reductions.xor_sum(pairs, 1, keep_dims=True), rows.shape), rows.dtype)


def _merge(rows: tensor, length: int, descending: bool) -> tensor:
    """Sort each bitonic run of `length`. Runs alternate in direction, so that two of them form the next one."""
    index = positions(rows.shape[1], 1, 2)
    distance = length // 2
    while distance:
        others = _partners(rows, distance)
        wants_larger = ((index & distance) != 0) ^ ((index & length) != 0)
        wants_larger = ~wants_larger if descending else wants_larger
        rows = where(wants_larger, elementwise("max", rows, others), elementwise("min", rows, others))
        distance //= 2
    return rows


def _best(rows: tensor, count: int, descending: bool) -> tensor:
    """The first `count` elements of each row in sorted order."""
    for stage in range(1, count.bit_length()):
        rows = _merge(rows, 1 << stage, descending)
    while rows.shape[1] > count:
        # Of two runs in opposite directions, the elementwise winners are the better half, and are bitonic.
        height, width = rows.shape
        pairs = reshaped(rows, (height * width // (2 * count), 2, count))
        winners = reductions.max(pairs, 1) if descending else reductions.min(pairs, 1)
        rows = _merge(reshaped(winners, (height, width // 2)), count, descending)
    return rows


def _keys(x: tensor) -> tensor:
    """Integers of at least 32 bits in the order of `x`, of which the least or the greatest takes one instruction.

    Every float has its own: -0 comes before 0, and a NaN lies beyond the infinity of its sign.
    """
    if not x.dtype.is_floating():
        return convert(x, dtypes.int32) if x.dtype.bits < 32 else x
    return _flip_negatives(_keys(reinterpret(x, dtypes.integer_type(x.dtype.bits, True))), x.dtype.bits)


def _from_keys(keys: tensor, dtype: dtypes.DType) -> tensor:
    if not dtype.is_floating():
        return convert(keys, dtype)
    return reinterpret(convert(_flip_negatives(keys, dtype.bits), dtypes.integer_type(dtype.bits, True)), dtype)


def _flip_negatives(words: tensor, bits: int) -> tensor:
    return words ^ ((words >> (bits - 1)) & ((1 << bits - 1) - 1))


def _along(x: tensor, dim: int | None, change: Callable[[tensor], tensor]) -> tensor:
    """Apply a function of rows of keys along one axis, by default the last."""
    require(x.dtype.kind != "pointer", f"only numbers can be sorted, and this is {x}", "load them first")
    last = len(x.shape) - 1
    axis = static_axis(-1 if dim is None else dim, len(x.shape))
    x = moved(x, axis, last)
    rows = _from_keys(change(_keys(reshaped(x, (math.prod(x.shape[:-1]), x.shape[-1])))), x.dtype)
    return moved(reshaped(rows, (*x.shape[:-1], rows.shape[1])), last, axis)


@method
@primitive
def sort(x: tensor, dim: int | None = None, descending: Any = False) -> tensor:
    return _along(x, dim, lambda rows: _best(rows, rows.shape[1], bool(known(descending))))


@method
@primitive
def topk(x: tensor, k: int, dim: int | None = None, descending: Any = True) -> tensor:
    """The `k` largest elements, largest first; or with `descending=False` the smallest, smallest first."""
    (count,) = static_shape(k)

    def select(rows: tensor) -> tensor:
        require(count <= rows.shape[1], f"`tl.topk` cannot take {count} of {rows.shape[1]} elements")
        return _best(rows, count, bool(known(descending)))

    return _along(x, dim, select)


@primitive
def bitonic_merge(x: tensor, dim: int | None = None, descending: Any = False) -> tensor:
    """Sort rows that first rise and then fall."""
    return _along(x, dim, lambda rows: _merge(rows, rows.shape[1], bool(known(descending))))


@method
@primitive
def flip(x: tensor, dim: int | None = None) -> tensor:
    """Reverse an axis, by default the last."""
    axis = static_axis(-1 if dim is None else dim, len(x.shape))
    for bit in range(x.shape[axis].bit_length() - 1):
        x = _partners(x, math.prod(x.shape[axis + 1 :]) << bit)
    return x
