"""Reductions, scans and histograms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from despina.core import dtypes
from despina.language.arithmetic import elementwise, where, without_bfloat16
from despina.language.context import builder, current, primitive, require
from despina.language.conversions import as_dtype, as_tensor, convert
from despina.language.math import exp, fdiv
from despina.language.memory import as_mask
from despina.language.shapes import positions, ravel, reshaped, stretched
from despina.language.values import as_tuple, method, operation, static_axis, static_shape, tensor

Combiner = Callable[..., Any]


def _combine(name: str, tiles: tuple[tensor, ...], combiner: Combiner, **attrs: Any) -> tuple[tensor, ...]:
    require(len({tile.shape for tile in tiles}) == 1, f"a {name} takes tiles of one shape, and was given {tiles}")
    scalars = [tile.handle.type._replace(shape=()) for tile in tiles]
    with builder().region(scalars * 2) as region:
        results = [as_tensor(result).handle for result in as_tuple(combiner(*map(tensor, region.args)))]
        require(
            [result.type for result in results] == scalars,
            f"this combining function must return {scalars}, and returns {[result.type for result in results]}",
            "cast its results to the types of its operands",
        )
        region.yields = tuple(results)
    return tuple(map(tensor, builder().create(name, [tile.handle for tile in tiles], attrs, [region])))


def _reduce(
    tiles: tuple[tensor, ...], axis: int | None, combiner: Combiner, keep_dims: bool, **attrs: Any
) -> tuple[tensor, ...]:
    shape = tiles[0].shape
    if axis is None:
        if not shape:
            return tiles
        results, kept = _combine("reduce", tuple(map(ravel, tiles)), combiner, axis=0, **attrs), (1,) * len(shape)
    else:
        axis = static_axis(axis, len(shape))
        results, kept = _combine("reduce", tiles, combiner, axis=axis, **attrs), (*shape[:axis], 1, *shape[axis + 1 :])
    return tuple(reshaped(result, kept) for result in results) if keep_dims else results


def _scan(tiles: tuple[tensor, ...], axis: int, combiner: Combiner, reverse: bool) -> tuple[tensor, ...]:
    return _combine("scan", tiles, combiner, axis=static_axis(axis, len(tiles[0].shape)), reverse=bool(reverse) or None)


def _calling(combine_fn: Any) -> Combiner:
    return lambda *operands: current().call(combine_fn, operands, {})


def _by(name: str) -> Combiner:
    return functools.partial(elementwise, name)


def _numbers(input: Any, user: str) -> tensor:
    input = as_tensor(input)
    require(input.dtype.kind != "pointer", f"`tl.{user}` takes numbers, and was given {input}", "load them first")
    return input


@method
@primitive
def reduce(input: Any, axis: int | None, combine_fn: Any, keep_dims: bool = False) -> Any:
    """Combine a tile, or a tuple of tiles, along `axis` in any order. `axis=None` combines every element."""
    results = _reduce(tuple(map(as_tensor, as_tuple(input))), axis, _calling(combine_fn), keep_dims)
    return results if isinstance(input, tuple) else results[0]


@method
@primitive
def associative_scan(input: Any, axis: int, combine_fn: Any, reverse: bool = False) -> Any:
    """The running combination of a tile, or a tuple of tiles. `combine_fn` receives the accumulated part first."""
    results = _scan(tuple(map(as_tensor, as_tuple(input))), axis, _calling(combine_fn), reverse)
    return results if isinstance(input, tuple) else results[0]


def _summable(input: tensor, dtype: Any) -> tensor:
    if dtype is not None:
        return convert(input, as_dtype(dtype))
    if input.dtype.is_int() and input.dtype.bits < 32:
        return convert(input, dtypes.integer_type(32, input.dtype.is_int_signed()))
    return input


@method
@primitive
def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> tensor:
    """Add in `dtype`. By default floats keep their type, and narrow integers widen to 32 bits."""
    return _reduce((_summable(_numbers(input, "sum"), dtype),), axis, _by("add"), keep_dims)[0]


@method
@primitive
def cumsum(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    return _scan((_summable(without_bfloat16(_numbers(input, "cumsum")), dtype),), axis, _by("add"), reverse)[0]


@method
@primitive
def cumprod(input: Any, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    input = without_bfloat16(_numbers(input, "cumprod"))
    return _scan((input if dtype is None else convert(input, as_dtype(dtype)),), axis, _by("mul"), reverse)[0]


def _bitwise(name: str, input: Any, axis: int | None, keep_dims: bool) -> tensor:
    input = as_tensor(input)
    require(input.dtype.is_int(), f"a reduction by `{name}` takes integers, and was given {input}", "bitcast them")
    return _reduce((input,), axis, _by(name), keep_dims)[0]


@method
@primitive
def xor_sum(input: Any, axis: int | None = None, keep_dims: bool = False) -> tensor:
    return _bitwise("xor", input, axis, keep_dims)


@method
@primitive
def reduce_or(input: Any, axis: int | None = None, keep_dims: bool = False) -> tensor:
    return _bitwise("or", input, axis, keep_dims)


def _extreme(name: str, input: Any, axis: int | None, with_indices: bool, keep_dims: bool) -> Any:
    input = without_bfloat16(_numbers(input, name))
    numbers = input
    if input.dtype.bits < 32:
        numbers = convert(input, dtypes.float32 if input.dtype.is_floating() else dtypes.int32)
    if not with_indices:
        return _reduce((numbers,), axis, _by(name), keep_dims)[0]

    def better(left: tensor, left_at: tensor, right: tensor, right_at: tensor) -> tuple[tensor, tensor]:
        wins, ties = left > right if name == "max" else left < right, left == right
        if left.dtype.is_floating():
            left_is_nan, right_is_nan = left != left, right != right
            wins, ties = wins | (right_is_nan & ~left_is_nan), ties | (left_is_nan & right_is_nan)
        wins = wins | (ties & (left_at < right_at))
        return where(wins, left, right), where(wins, left_at, right_at)

    shape = input.shape
    if axis is None:
        indices = reshaped(positions(input.numel), shape)
    else:
        along = static_axis(axis, len(shape))
        indices = stretched(positions(shape[along], along, len(shape)), shape)
    extreme = name if numbers.dtype.bits == 32 else None
    best, index = _reduce((numbers, indices), axis, better, keep_dims, extreme=extreme)
    return best if input.dtype.is_fp8() else convert(best, input.dtype), index


@method
@primitive
def max(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The largest element, skipping NaN, in at least 32 bits; or that and the first index at which it occurs."""
    return _extreme("max", input, axis, return_indices, keep_dims)


@method
@primitive
def min(
    input: Any,
    axis: int | None = None,
    return_indices: bool = False,
    return_indices_tie_break_left: bool = True,
    keep_dims: bool = False,
) -> Any:
    """The smallest element, skipping NaN, in at least 32 bits; or that and the first index at which it occurs."""
    return _extreme("min", input, axis, return_indices, keep_dims)


@method
@primitive
def argmax(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    return _extreme("max", input, axis, True, keep_dims)[1]


@method
@primitive
def argmin(input: Any, axis: int | None, tie_break_left: bool = True, keep_dims: bool = False) -> tensor:
    return _extreme("min", input, axis, True, keep_dims)[1]


@method
@primitive
def softmax(x: Any, dim: int | None = None, keep_dims: bool = False, ieee_rounding: bool = False) -> tensor:
    """The softmax along `dim`, which by default is the first axis."""
    axis = 0 if dim is None else dim
    weights = exp(x - max(x, axis, keep_dims=True))
    return fdiv(weights, sum(weights, axis, keep_dims=True), ieee_rounding)


@method
@primitive
def histogram(input: tensor, num_bins: int, mask: Any = None) -> tensor:
    """How often each of 0 to `num_bins - 1` occurs. Other values are not counted."""
    require(input.dtype.is_int() and input.shape, f"a histogram counts a tile of integers, and was given {input}")
    (bins,), counted = static_shape(num_bins), as_mask(mask, input.shape)
    if input.dtype.bits > 32:
        counted = counted & (input >= 0) & (input < bins)
    return operation("histogram", ravel(convert(input, dtypes.int32)), ravel(counted), bins=bins)
