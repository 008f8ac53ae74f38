"""Functions of integers."""

from __future__ import annotations

import despina.language as tl
from despina.language.extra.libdevice.blocks import larger, like, select, smaller
from despina.language.extra.libdevice.signatures import Tile, integer_arguments, of_integers, public
from despina.language.intrinsics import emit


@of_integers
def clz(x: Tile) -> Tile:
    return emit("bits", x, function="clz").to(tl.int32)


@of_integers
def popc(x: Tile) -> Tile:
    return emit("bits", x, function="popc").to(tl.int32)


@of_integers
def brev(x: Tile) -> Tile:
    return emit("bits", x, function="brev")


@of_integers
def ffs(x: Tile) -> Tile:
    return select(x == 0, 0, clz(brev(x)) + 1)


@of_integers
def mulhi(x: Tile, y: Tile) -> Tile:
    return emit("mulhi", x, y)


@of_integers
def mul24(x: Tile, y: Tile) -> Tile:
    return (x << 8 >> 8) * (y << 8 >> 8)


@of_integers
def hadd(x: Tile, y: Tile) -> Tile:
    return (x & y) + ((x ^ y) >> 1)


@of_integers
def rhadd(x: Tile, y: Tile) -> Tile:
    return (x | y) - ((x ^ y) >> 1)


def _sad(x: Tile, y: Tile, total: Tile) -> Tile:
    x, y = integer_arguments("sad", [x, y])
    return larger(x, y) - smaller(x, y) + integer_arguments("sad", [total])[0].to(x.dtype)


# The total is unsigned, and must not decide how the other two compare.
sad = public("sad", lambda name, values: values, _sad, 3)


@of_integers
def byte_perm(low: Tile, high: Tile, selectors: Tile) -> Tile:
    both = high.to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)
    result = like(low, 0)
    for place in tl.static_range(4):
        byte = both >> ((selectors >> 4 * place & 7) * 8).to(tl.uint64) & 0xFF
        result |= byte.to(low.dtype) << 8 * place
    return result


@of_integers
def hiloint2double(high: Tile, low: Tile) -> Tile:
    return (high.to(tl.uint64) << 32 | low.to(tl.uint32).to(tl.uint64)).to(tl.float64, bitcast=True)
