"""fp32 functions straight from the special function unit. They flush subnormals to zero."""

from __future__ import annotations

from despina.language.extra.libdevice.blocks import real, special
from despina.language.extra.libdevice.signatures import Tile, of_singles
from despina.language.intrinsics import emit


@of_singles
def fast_dividef(x: Tile, y: Tile) -> Tile:
    return emit("fdiv", x, y, mode="approx")


@of_singles
def fast_sinf(x: Tile) -> Tile:
    return special("sin", x)


@of_singles
def fast_cosf(x: Tile) -> Tile:
    return special("cos", x)


@of_singles
def fast_tanf(x: Tile) -> Tile:
    return special("sin", x) * special("rcp", special("cos", x))


@of_singles
def fast_tanhf(x: Tile) -> Tile:
    return special("tanh", x, False)


@of_singles
def fast_log2f(x: Tile) -> Tile:
    return special("lg2", x)


@of_singles
def fast_logf(x: Tile) -> Tile:
    return special("lg2", x) * real(x, "ln 2")


@of_singles
def fast_log10f(x: Tile) -> Tile:
    return special("lg2", x) * real(x, "log10 2")


@of_singles
def fast_expf(x: Tile) -> Tile:
    return special("ex2", x * real(x, "log2 e"))


@of_singles
def fast_exp10f(x: Tile) -> Tile:
    return special("ex2", x * real(x, "log2 10"))


@of_singles
def fast_powf(x: Tile, y: Tile) -> Tile:
    return special("ex2", y * special("lg2", x))
