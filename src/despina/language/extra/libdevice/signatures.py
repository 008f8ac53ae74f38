"""Decorators that make a jit function public: they check its arguments and bring them to one shape and dtype."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import despina.language as tl
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.language.context import primitive, require
from despina.language.source import jit

Tile = Any
Public = Callable[..., Tile]

FUNCTIONS: dict[str, Public] = {}


def broadcast_all(values: Sequence[Tile]) -> list[Tile]:
    widest = functools.reduce(lambda left, right: tl.broadcast(left, right)[0], values)
    return [tl.broadcast(value, widest)[0] for value in values]


def convert_all(values: Sequence[Any], dtype: DType) -> list[Tile]:
    """Tiles and Python numbers, as tiles of one shape."""
    return broadcast_all([value.to(dtype) if is_tile(value) else tl.full((), value, dtype) for value in values])


def is_tile(value: object) -> bool:
    return isinstance(value, tl.tensor)


def _check(name: str, values: Sequence[Any], kinds: Sequence[str], wanted: str, remedy: str) -> list[DType]:
    for value in values:
        fits = value.dtype.kind in kinds if is_tile(value) else isinstance(value, (int, float))
        seen = value.dtype if is_tile(value) else repr(value)
        require(fits, f"libdevice.{name} takes {wanted}, and was given {seen}", remedy)
    return [value.dtype for value in values if is_tile(value)]


def float_arguments(name: str, values: Sequence[Any]) -> list[Tile]:
    """In fp64 if any tile is, and otherwise in fp32."""
    seen = _check(name, values, ["float"], "floats", "convert the argument with `.to(tl.float32)`")
    return convert_all(values, dtypes.float64 if dtypes.float64 in seen else dtypes.float32)


def integer_arguments(name: str, values: Sequence[Any]) -> list[Tile]:
    """In the widest of the tiles' dtypes, and at least 32 bits."""
    seen = _check(name, values, ["int", "uint"], "integers", "convert the argument with `.to(tl.int32)`")
    wide = [dtype for dtype in seen if dtype.bits >= 32]
    return convert_all(values, max(wide, key=lambda dtype: (dtype.bits, dtype.kind == "uint"), default=dtypes.int32))


def public(name: str, prepare: Callable[[str, Sequence[Any]], Sequence[Tile]], body: Public, arity: int) -> Public:
    def call(*values: Any) -> Tile:
        require(len(values) == arity, f"libdevice.{name} takes {arity} arguments, and was given {len(values)}")
        return body(*prepare(name, values))

    call.__name__ = call.__qualname__ = name
    FUNCTIONS[name] = primitive(call)
    return FUNCTIONS[name]


def of_floats(fn: Public) -> Public:
    return public(fn.__name__, float_arguments, jit(fn), fn.__code__.co_argcount)


def of_integers(fn: Public) -> Public:
    return public(fn.__name__, integer_arguments, jit(fn), fn.__code__.co_argcount)


def of_singles(fn: Public) -> Public:
    def prepare(name: str, values: Sequence[Any]) -> list[Tile]:
        tiles = float_arguments(name, values)
        remedy = "convert the argument with `.to(tl.float32)`, or use the function without `fast_`"
        require(tiles[0].dtype is dtypes.float32, f"libdevice.{name} takes fp32, and was given fp64", remedy)
        return tiles

    return public(fn.__name__, prepare, jit(fn), fn.__code__.co_argcount)
