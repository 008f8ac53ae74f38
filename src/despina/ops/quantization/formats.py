"""The formats, the choices that a quantisation makes within one, and the arrays that result."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from despina.ops.checks import OperandError, check_choice
from despina.runtime.helpers import cdiv

FORMATS = ("fp8", "fp8_block", "mxfp8", "mxfp4", "nvfp4", "int4")
FOUR_BIT = ("mxfp4", "nvfp4", "int4")
# The formats that have an FP32 `scale`.
SCALED = ("fp8", "nvfp4")
FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}

# The least divisor. Its reciprocal is finite.
MIN_NORMAL = 2.0**-126
MIN_E4M3 = 2.0**-9
# Quantising may round a value up past its dtype's largest, by at most 1/15 (int4's code -8 at a scale of amax / 7.5).
# Up to this multiple of the largest, dequantising saturates. Anything further out is a true overflow.
MAX_OVERSHOOT = 1.125
HADAMARD_WIDTH = 16
HADAMARD_SIGNS = "+++-+------+-+--"
# Odd multipliers that spread each bit of a word over the higher ones, as in MurmurHash3.
MIXERS = (0x85EBCA6B, 0xC2B2AE35)

# The first of each is the default.
_BLOCKS = {
    "fp8": ((1, 1),),
    "fp8_block": ((128, 128), (1, 128)),
    "mxfp8": ((1, 32), (32, 32)),
    "mxfp4": ((1, 32), (32, 32)),
    "nvfp4": ((1, 16), (16, 16)),
    "int4": ((1, 128),),
}


class Element(NamedTuple):
    """Neighbouring values are 2**-mantissa_bits of their binade apart, or of `min_normal` if that is more."""

    max_value: float
    min_normal: float
    mantissa_bits: int


ELEMENTS = {
    "e4m3": Element(448.0, 2.0**-6, 3),
    "e5m2": Element(57344.0, 2.0**-14, 2),
    "e2m1": Element(6.0, 1.0, 1),
    "int4": Element(15.0, 16.0, 4),
}


def max_unclipped(element: str) -> float:
    """Up to here, saturating to the element's largest value is no worse than rounding is elsewhere."""
    return ELEMENTS[element].max_value * (1 + 1 / 32)


# A tensor's data, block scales, scale and zero points. A format lacks some of the last three.
Parts = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, torch.Tensor | None]


class Part(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Scheme(NamedTuple):
    """How a tensor is quantised. `block` is the rows and columns that share a block scale."""

    format: str
    element: str
    per: str
    block_rows: int
    block_columns: int
    power_of_two: bool = False
    symmetric: bool = True
    hadamard: bool = False

    @property
    def text(self) -> str:
        """What `as_scheme` reads, for the arguments of a custom operator."""
        flags = "".join(["1" if flag else "0" for flag in (self.power_of_two, self.symmetric, self.hadamard)])
        return f"{self.format},{self.element},{self.per},{self.block_rows},{self.block_columns},{flags}"

    @property
    def is_scaled(self) -> bool:
        return self.format in SCALED

    @property
    def is_four_bit(self) -> bool:
        return self.format in FOUR_BIT

    @property
    def stored_block(self) -> tuple[int, int]:
        """Tensor cores read MX and NVFP4 scales by the row, so each row of a square block stores its scale."""
        return self.block_rows if self.format == "fp8_block" else 1, self.block_columns

    @property
    def max_value(self) -> float:
        """The magnitude that the outer `scale` maps a tensor's amax to."""
        return ELEMENTS[self.element].max_value * (ELEMENTS["e4m3"].max_value if self.format == "nvfp4" else 1)

    @property
    def min_scale(self) -> float:
        """The least outer `scale` that is chosen. Times any block scale it is still a normal number."""
        return MIN_NORMAL / MIN_E4M3 if self.format == "nvfp4" else MIN_NORMAL

    def parts(self, shape: Sequence[int], dtype: torch.dtype) -> tuple[Part, Part | None, Part | None, Part | None]:
        """The data, block scales, scale and zero points of a tensor in the plain layout."""
        *rows, columns = shape
        if self.is_four_bit:
            data = Part((*rows, cdiv(columns, 2)), torch.uint8)
        else:
            data = Part(tuple(shape), FP8_DTYPES[self.element])
        scale = Part(scale_shape(shape, self.per), torch.float32) if self.is_scaled else None
        if self.format == "fp8":
            return data, None, scale, None
        height, width = self.stored_block
        block_rows = (*rows[:-1], cdiv(rows[-1], height)) if rows else ()
        blocks = (*block_rows, cdiv(columns, width))
        scale_dtypes = {"fp8_block": torch.float32, "nvfp4": torch.float8_e4m3fn, "int4": dtype}
        block_scales = Part(blocks, scale_dtypes.get(self.format, torch.uint8))
        zero_points = None if self.symmetric else Part(blocks, torch.uint8)
        return data, block_scales, scale, zero_points


def scale_shape(shape: Sequence[int], per: str) -> tuple[int, ...]:
    if per == "row":
        return (*shape[:-1], 1)
    return (*shape[:-2], *[1 for _ in shape[-2:]]) if per == "matrix" else ()


def scheme_of(
    format: str,
    *,
    element: str = "e4m3",
    per: str = "tensor",
    block: int | Sequence[int] | None = None,
    power_of_two: bool = False,
    symmetric: bool = True,
    hadamard: bool = False,
    columns: int | None = None,
) -> Scheme:
    """Checks the options of `quantize`. `columns` is needed only for an int4 group that is a whole row."""
    check_choice("format", format, FORMATS)
    check_choice("per", per, ("tensor", "row", "matrix"))
    if format in FOUR_BIT:
        own = "int4" if format == "int4" else "e2m1"
        if element not in ("e4m3", own):
            raise OperandError(f"the elements of {format!r} are always {own}, and not {element!r}; leave `element` out")
        element = own
    else:
        check_choice("element", element, tuple(FP8_DTYPES))
    if per != "tensor" and format not in SCALED:
        raise OperandError(f"{format!r} has only block scales, and so none per {per}; leave `per` out")
    if power_of_two and format in ("nvfp4", "int4"):
        raise OperandError(f"{format!r} has no power-of-two scales; leave `power_of_two` out, or use 'mxfp4'")
    if not symmetric and format != "int4":
        raise OperandError(f"only 'int4' has zero points, and {format!r} is always symmetric; leave `symmetric` out")
    rows, width = _checked_block(format, block, columns)
    return Scheme(format, element, per, rows, width, bool(power_of_two), bool(symmetric), bool(hadamard))


def _checked_block(format: str, block: int | Sequence[int] | None, columns: int | None) -> tuple[int, int]:
    if block is None:
        return _BLOCKS[format][0]
    pair = tuple(block) if isinstance(block, (tuple, list)) else (1, block)
    if len(pair) != 2 or not all([isinstance(extent, (int, torch.SymInt)) for extent in pair]):
        raise OperandError(f"`block` is {block!r}, and must be a number of columns or (rows, columns)")
    rows, width = operator.index(pair[0]), operator.index(pair[1])
    if format != "int4":
        check_choice("block", (rows, width), _BLOCKS[format])
    elif rows == 1 and columns is not None and (width == -1 or (width % 16 and width == columns)):
        width = max(16, cdiv(operator.index(columns), 16) * 16)
    elif rows != 1 or width <= 0 or width % 16:
        raise OperandError(f"`block` is {block!r}; an int4 group is a multiple of 16 columns, or -1 for a whole row")
    return rows, width


@functools.cache
def as_scheme(given: Scheme | str) -> Scheme:
    """A scheme, its `text`, or a format's name. A name stands for the usual choices for activations."""
    if isinstance(given, Scheme):
        return given
    if given.count(",") != 5:
        return scheme_of(given, block=(1, 128) if given == "fp8_block" else None)
    format, element, per, rows, columns, flags = given.split(",")
    return Scheme(format, element, per, int(rows), int(columns), *[flag == "1" for flag in flags])
