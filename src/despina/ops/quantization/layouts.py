"""The orders in which a quantised weight is kept for the tensor cores.

They are made at load, and a `state_dict` holds the plain one. But a pickled or flattened tensor keeps its layout, so an
order that changes needs a new name.

**"fragments"** is for 4-bit weights that are decoded in registers. It cuts a matrix into bands of 16 rows and units of
64 columns, padded with zeros. Lane 4g + t of a warp finds in 16 bytes of a unit all that it gives the tensor cores: for
each step of 16 columns, a word with columns 2t, 2t + 1, 2t + 8 and 2t + 9 of rows 2g and 2g + 1. The two columns of a
pair lie in the word's two halves. A word of scales holds those of both rows.

**"swizzled"** keeps the data as it is, and the scales in the tiles of 128 by 4 that Blackwell's tensor cores read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from despina.ops.checks import OperandError
from despina.ops.device import device_info, has_kernels
from despina.runtime.helpers import cdiv

LAYOUTS = ("plain", "fragments", "swizzled")
BAND_ROWS = 16
UNIT_COLUMNS = 64
_SWIZZLED_ROWS, _SWIZZLED_SCALES = 128, 4

# Where the four bits of each pair's codes lie in a half of a word. Those of E2M1 are placed so that a shift and a mask
# leave them on a BF16's top mantissa bit, lowest exponent bits and sign.
_E2M1_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
_INT4_BITS = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))
# With a multiple of this many scales in a row, each band of them starts where TMA can.
_BLOCKS_FOR_ALIGNMENT = 4
_PAIR = 0x00010001
# An NVFP4 scale b is kept as the BF16 b * 2**118, less its three leading exponent bits, which are all ones.
_NVFP4_GAIN = 2.0**118
_NVFP4_REST = 2.0**8
_MAX_E8M0 = 254


class Arrays(NamedTuple):
    """The parts of a quantised tensor that a layout changes."""

    data: torch.Tensor
    block_scales: torch.Tensor | None
    zero_points: torch.Tensor | None
    scale: torch.Tensor | None = None


def preferred_layout(format: str, shape: tuple[int, ...], block: tuple[int, int], device: torch.device) -> str:
    """The layout in which this device multiplies fastest by such a weight."""
    if format in ("fp8", "fp8_block") or not has_kernels(device):
        return "plain"
    if _reads_swizzled_scales(device):
        return "plain" if format == "int4" else "swizzled"
    return "plain" if _obstacle("fragments", format, shape, block) else "fragments"


@torch.compiler.assume_constant_result
def _reads_swizzled_scales(device: torch.device) -> bool:
    gpu = device_info(device)
    return gpu is not None and gpu.target.has("tcgen05")


def _obstacle(layout: str, format: str, shape: Sequence[int], block: tuple[int, int]) -> str:
    if len(shape) < 2:
        return "it orders the rows of a matrix"
    if layout == "swizzled":
        return "" if format in ("mxfp8", "mxfp4", "nvfp4") else "it is for MX and NVFP4 scales"
    if format not in ("mxfp4", "nvfp4", "int4"):
        return "it is for 4-bit formats"
    is_power_of_two = block[1] & (block[1] - 1) == 0
    return "" if is_power_of_two or block[1] >= shape[-1] else "its groups are a power of two, or a whole row"


def arranged(plain: Arrays, layout: str, format: str, shape: tuple[int, ...], block: tuple[int, int]) -> Arrays:
    if layout == "plain":
        return plain
    if obstacle := _obstacle(layout, format, shape, block):
        raise OperandError(f'{format!r} {list(shape)} cannot take the layout {layout!r}, since {obstacle}; use "auto"')
    data, scales, zero_points, scale = plain
    assert scales is not None
    if layout == "swizzled":
        tiles = _padded(scales.view(torch.uint8), _SWIZZLED_ROWS, _SWIZZLED_SCALES)
        return Arrays(data, _swizzle(tiles).view(scales.dtype), None, scale)
    if format == "int4":
        zeros = None if zero_points is None else _to_row_pairs(zero_points.to(torch.int16))
        return Arrays(_to_words(data, _INT4_BITS), _to_row_pairs(scales), zeros, None)
    if format == "mxfp4":
        scales, scale = _rebased(scales)
    else:
        assert scale is not None
        data = _without_signs_or_zeros(data, scales.float())
        scales, scale = _shortened(scales), scale * _NVFP4_REST
    # [..., band, g, h, pair of blocks, block] to [..., band, pair of blocks, g, h, block]
    cells = _padded(scales, BAND_ROWS, _BLOCKS_FOR_ALIGNMENT).unflatten(-1, (-1, 2)).unflatten(-3, (-1, 8, 2))
    return Arrays(_to_words(data, _E2M1_BITS), _words(cells.movedim(-2, -4).flatten(-4)), None, scale)


def restored(arrays: Arrays, layout: str, format: str, shape: tuple[int, ...], block: tuple[int, int]) -> Arrays:
    if layout == "plain":
        return arrays
    data, scales, zero_points, scale = arrays
    assert scales is not None
    rows, blocks = shape[-2], cdiv(shape[-1], block[1])
    if layout == "swizzled":
        return Arrays(data, _cut(_unswizzle(scales.view(torch.uint8)), rows, blocks).view(scales.dtype), None, scale)
    data = _cut(_from_words(data, _INT4_BITS if format == "int4" else _E2M1_BITS), rows, cdiv(shape[-1], 2))
    if format == "int4":
        if zero_points is not None:
            zero_points = _cut(_from_row_pairs(zero_points), rows, blocks).to(torch.uint8)
        return Arrays(data, _cut(_from_row_pairs(scales), rows, blocks), zero_points, None)
    assert scale is not None
    cells = _bytes(scales).unflatten(-1, (-1, 8, 2, 2)).movedim(-4, -2)
    scales = _cut(cells.flatten(-2).flatten(-4, -2), rows, blocks)
    if format == "mxfp4":
        top = torch.where(scale.isnan(), _MAX_E8M0, (scale.view(torch.int32) >> 23) + 1)
        return Arrays(data, (scales + top - _MAX_E8M0).to(torch.uint8), None, None)
    values = ((scales.to(torch.int16) << 4) | 0x7000).view(torch.bfloat16).float() / _NVFP4_GAIN
    return Arrays(data, values.to(torch.float8_e4m3fn), None, scale / _NVFP4_REST)


def _padded(array: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return functional.pad(array, (0, -array.shape[-1] % columns, 0, -array.shape[-2] % rows))


def _cut(array: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return array[..., :rows, :columns].contiguous()


def _words(array: torch.Tensor) -> torch.Tensor:
    """PyTorch cannot view an empty tensor as a dtype of another size."""
    if not array.numel():
        return array.new_empty((*array.shape[:-1], array.shape[-1] // 4), dtype=torch.int32)
    return array.contiguous().view(torch.int32)


def _bytes(array: torch.Tensor) -> torch.Tensor:
    if not array.numel():
        return array.new_empty((*array.shape[:-1], array.shape[-1] * 4), dtype=torch.uint8)
    return array.view(torch.uint8)


def _swizzle(scales: torch.Tensor) -> torch.Tensor:
    cells = scales.unflatten(-1, (-1, _SWIZZLED_SCALES)).unflatten(-3, (-1, 4, 32))
    return cells.transpose(-4, -2).flatten(-4).contiguous()


def _unswizzle(scales: torch.Tensor) -> torch.Tensor:
    return scales.unflatten(-1, (-1, 32, 4, _SWIZZLED_SCALES)).transpose(-4, -2).flatten(-2).flatten(-4, -2)


def _to_words(data: torch.Tensor, places: Sequence[Sequence[int]]) -> torch.Tensor:
    # [..., band, g, h, unit, step, upper eight columns, t]
    cells = _padded(data, BAND_ROWS, UNIT_COLUMNS // 2).unflatten(-1, (-1, 4, 2, 4)).unflatten(-5, (-1, 8, 2))
    words = torch.zeros_like(cells[..., 0, :, :, 0, :], dtype=torch.int32)
    for pair, bits in enumerate(places):
        codes = cells[..., pair % 2, :, :, pair // 2, :].to(torch.int32)
        codes = codes & 15 | codes >> 4 << 16
        for bit, place in enumerate(bits):
            words |= (codes >> bit & _PAIR) << place
    # [..., band, g, unit, step, t] to [..., band, unit, g, t, step]
    return words.transpose(-4, -3).transpose(-2, -1).flatten(-4).contiguous()


def _from_words(data: torch.Tensor, places: Sequence[Sequence[int]]) -> torch.Tensor:
    words = data.unflatten(-1, (-1, 8, 4, 4)).transpose(-4, -3).transpose(-2, -1)
    pairs = []
    for bits in places:
        codes = torch.zeros_like(words)
        for bit, place in enumerate(bits):
            codes |= (words >> place & _PAIR) << bit
        pairs.append((codes & 15 | codes >> 12).to(torch.uint8))
    cells = torch.stack([torch.stack(pairs[h::2], -2) for h in (0, 1)], -5)
    return cells.flatten(-4).flatten(-4, -2)


def _rebased(scales: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Decoding needs 2**126 times each scale, which a BF16 holds once the row's largest has been taken out."""
    top = functional.pad(scales, (0, 1), value=2).amax(-1, keepdim=True).to(torch.int32)
    is_nan, top = top > _MAX_E8M0, top.clamp(max=_MAX_E8M0)
    factors = ((top - 1) << 23).view(torch.float32).masked_fill(is_nan, torch.nan)
    return scales + (_MAX_E8M0 - top).to(torch.uint8), factors


def _shortened(scales: torch.Tensor) -> torch.Tensor:
    """A zero becomes the least byte, whose value is too small for E4M3."""
    magnitudes = scales.float().abs()
    bits = (magnitudes * _NVFP4_GAIN).view(torch.int32) >> 20
    return bits.masked_fill(magnitudes.isnan(), 255).to(torch.uint8)


def _without_signs_or_zeros(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """A shortened scale has no sign and no zero, so its codes take them over."""

    def for_each_byte(flags: torch.Tensor) -> torch.Tensor:
        return flags.to(torch.uint8).repeat_interleave(8, -1)[..., : data.shape[-1]]

    magnitude_bits, sign_bits = 0x77, 0x88
    cleared = data & ~(magnitude_bits * for_each_byte(scales == 0))
    return cleared ^ (sign_bits * for_each_byte(scales < 0))


def _to_row_pairs(values: torch.Tensor) -> torch.Tensor:
    """[..., band, group, 16 rows]"""
    return _padded(values, BAND_ROWS, 1).unflatten(-2, (-1, BAND_ROWS)).mT.flatten(-2).contiguous()


def _from_row_pairs(values: torch.Tensor) -> torch.Tensor:
    return values.unflatten(-1, (-1, BAND_ROWS)).mT.flatten(-3, -2)
