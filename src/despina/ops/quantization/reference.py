"""Quantisation and dequantisation in plain PyTorch, for the CPU. The kernels give the same bits."""

from __future__ import annotations

import functools
import math

import torch
from torch.nn import functional

from despina.ops.quantization.formats import (
    ELEMENTS,
    FOUR_BIT,
    FP8_DTYPES,
    HADAMARD_SIGNS,
    HADAMARD_WIDTH,
    MAX_OVERSHOOT,
    MIN_E4M3,
    MIN_NORMAL,
    MIXERS,
    SCALED,
    Parts,
    Scheme,
    scale_shape,
)

_WORD = 0xFFFFFFFF
_EXPONENT = 0x7F800000
# The FP32 values of this many elements stay in the cache between the steps.
_CHUNK = 1 << 17
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def quantize(
    tensor: torch.Tensor,
    scheme: Scheme,
    scale: torch.Tensor | None = None,
    seed: torch.Tensor | None = None,
    amax: torch.Tensor | None = None,
) -> Parts:
    """The data, block scales, scale and zero points of a tensor that is not empty."""
    x = transformed(tensor, scheme.hadamard)
    if amax is not None:
        amax.copy_(amax.maximum(finite_amax(x, "tensor")))
    if scale is not None:
        scale = scale.expand(scale_shape(x.shape, scheme.per)).clone(memory_format=torch.contiguous_format)
    elif scheme.format in SCALED:
        scale = float_scale(finite_amax(x, scheme.per), scheme.max_value, scheme.min_scale, scheme.power_of_two)
    noise = None if seed is None else _noise(x.shape, seed)
    if scheme.format == "fp8":
        return _fp8_codes(_dithered(x / _usable(scale), noise, scheme.element), scheme.element), None, scale, None

    columns, width = x.shape[-1], scheme.block_columns
    blocks = _in_blocks(x, width)
    block_scales, divisors, zero_points = _block_scales(blocks, scheme, scale, tensor.dtype)
    quotients = (blocks / divisors[..., None]).flatten(-2)[..., :columns]
    quotients = _dithered(quotients, noise, scheme.element)
    if scheme.element in FP8_DTYPES:
        return _fp8_codes(quotients, scheme.element), block_scales.contiguous(), None, None
    if scheme.element == "e2m1":
        codes = _e2m1_codes(quotients)
    else:
        offsets = 8 if zero_points is None else zero_points.repeat_interleave(width, -1)[..., :columns]
        codes = (quotients.round() + offsets).clamp(0, 15).nan_to_num(0).to(torch.uint8)
    codes = functional.pad(codes, (0, columns % 2))
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous(), block_scales.contiguous(), scale, zero_points


def transformed(tensor: torch.Tensor, hadamard: bool) -> torch.Tensor:
    """The FP32 values that are quantised, with NaN for all that are not finite."""
    x = tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    if hadamard and (whole := x.shape[-1] // HADAMARD_WIDTH * HADAMARD_WIDTH):
        signs = x.new_tensor([0.25 if sign == "+" else -0.25 for sign in HADAMARD_SIGNS])
        groups = (x[..., :whole].unflatten(-1, (-1, HADAMARD_WIDTH)) * signs).unflatten(-1, (2, 2, 2, 2))
        for axis in (-1, -2, -3, -4):
            first, second = groups.unbind(axis)
            groups = torch.stack((first + second, first - second), axis)
        x[..., :whole] = groups.flatten(-5)
    return x.nan_to_num_(math.nan, math.nan, math.nan)


def finite_amax(x: torch.Tensor, per: str) -> torch.Tensor:
    """Of `transformed` values, in the shape of a scale."""
    magnitudes = x.abs().nan_to_num_(0)
    if per == "tensor":
        return magnitudes.max()
    return magnitudes.amax(-1 if per == "row" or x.ndim == 1 else (-2, -1), keepdim=True)


def float_scale(amax: torch.Tensor, max_value: float, min_scale: float, power_of_two: bool) -> torch.Tensor:
    """The FP32 factor that maps `amax` to `max_value`. It is 1 for an amax of zero, and NaN for NaN."""
    scale = (_exponent_above(amax, max_value) << 23).view(torch.float32) if power_of_two else amax / max_value
    return scale.clamp(min=min_scale).masked_fill(amax == 0, 1).masked_fill(amax.isnan(), math.nan)


def _exponent_above(amax: torch.Tensor, max_value: float) -> torch.Tensor:
    """127 + ceil(log2(amax / max_value)), exactly, and at least 0."""
    difference = amax.nan_to_num(0).view(torch.int32) - amax.new_tensor(max_value).view(torch.int32)
    return ((difference + 0x7FFFFF >> 23) + 127).clamp(min=0)


def _usable(divisor: torch.Tensor) -> torch.Tensor:
    return divisor.masked_fill(divisor.abs() < MIN_NORMAL, MIN_NORMAL)


def _in_blocks(x: torch.Tensor, width: int) -> torch.Tensor:
    padding = -x.shape[-1] % width
    return (functional.pad(x, (0, padding)) if padding else x).unflatten(-1, (-1, width))


def _block_scales(
    blocks: torch.Tensor, scheme: Scheme, scale: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The scales as they are stored, what each row of each block is divided by, and the zero points."""
    if scheme.format == "int4":
        return _int4_scales(blocks, scheme.symmetric, dtype)
    amax, max_value = blocks.abs().amax(-1), ELEMENTS[scheme.element].max_value
    height = scheme.block_rows if amax.ndim > 1 else 1
    if height > 1:
        amax_of_squares = _in_blocks(amax.mT, height).amax(-1).mT
        amax = amax_of_squares.repeat_interleave(height, -2)[..., : amax.shape[-2], :]
    if scheme.format == "fp8_block":
        divisors = float_scale(amax, max_value, MIN_NORMAL, scheme.power_of_two)
        return divisors[..., ::height, :] if height > 1 else divisors, divisors, None
    if scale is not None:
        wanted = (amax / (max_value * _usable(scale))).clamp(min=MIN_E4M3).masked_fill(amax == 0, 1)
        stored = _fp8_codes(wanted, "e4m3")
        return stored, _usable(stored.float() * scale), None
    stored = _exponent_above(amax, max_value).masked_fill(amax.isnan(), 255).to(torch.uint8)
    return stored, e8m0_values(stored), None


def _int4_scales(
    blocks: torch.Tensor, symmetric: bool, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    below, above = (-blocks.amin(-1)).clamp(min=0), blocks.amax(-1).clamp(min=0)
    half_range = below.maximum(above) if symmetric else 0.5 * below + 0.5 * above
    stored = float_scale(half_range, 7.5, 2.0**-24 if dtype == torch.float16 else MIN_NORMAL, False).to(dtype)
    divisors = stored.float()
    zero_points = None if symmetric else (below / divisors).round().clamp(max=15).nan_to_num(0).byte()
    return stored, divisors, zero_points


def e8m0_values(codes: torch.Tensor) -> torch.Tensor:
    """Codes 0 and 255 set the first bit of the mantissa, which makes them 2**-127 and NaN."""
    bits = codes.to(torch.int32)
    return (bits << 23 | (bits % 255 == 0).to(torch.int32) << 22).view(torch.float32)


def _fp8_codes(x: torch.Tensor, element: str) -> torch.Tensor:
    max_value, dtype = ELEMENTS[element].max_value, FP8_DTYPES[element]
    codes = x.clamp(-max_value, max_value).to(dtype, memory_format=torch.contiguous_format)
    return codes.view(torch.uint8).masked_fill_(x.isnan(), 0x7F).view(dtype)


def _e2m1_codes(x: torch.Tensor) -> torch.Tensor:
    """The code is a concave function of the magnitude, in three straight pieces. Adding 2**23 rounds each once."""
    size, whole = x.abs(), 2.0**23
    codes = (2 * size + whole).minimum(size + (whole + 2)).minimum(0.5 * size + (whole + 4)) - whole
    return (codes.clamp(max=7) + 8 * x.signbit()).nan_to_num(0).to(torch.uint8)


def _dithered(x: torch.Tensor, noise: torch.Tensor | None, element: str) -> torch.Tensor:
    """One of the two neighbouring values of the element type, the nearer the likelier."""
    if noise is None:
        return x
    max_value, min_normal, mantissa_bits = ELEMENTS[element]
    size = x.abs().clamp(max=max_value)
    step = (size.view(torch.int32) & _EXPONENT).view(torch.float32).clamp(min=min_normal) * 2.0**-mantissa_bits
    return ((size / step + noise).floor() * step).copysign(x)


def _mixed(word: torch.Tensor) -> torch.Tensor:
    for multiplier in MIXERS:
        word = (word ^ word >> 16) * multiplier & _WORD
    return word ^ word >> 16


def _noise(shape: torch.Size, seed: torch.Tensor) -> torch.Tensor:
    """A multiple of 2**-16 in [0, 1) for each element, which is a hash of the seed, its row and its column."""
    seed = seed.reshape(()).to(torch.int64)
    first = _mixed(seed & _WORD ^ _mixed(seed >> 32 & _WORD ^ MIXERS[0]))
    rows = _mixed(torch.arange(math.prod(shape[:-1]), device=seed.device) + first & _WORD)
    columns = _mixed(torch.arange(shape[-1], device=seed.device) + _mixed(first ^ MIXERS[1]) & _WORD)
    word = (rows[:, None] ^ columns) * MIXERS[0] & _WORD
    word = (word ^ word >> 16) * MIXERS[1] & _WORD
    return (word >> 16).reshape(shape) * 2.0**-16


def dequantize(parts: Parts, format: str, block: tuple[int, int], out: torch.Tensor) -> None:
    """Fills `out`, which is contiguous and not empty, from arrays in the plain layout.

    A model on the CPU does this for every matmul, so it looks the codes up in a table, two bytes at a time.
    """
    data, block_scales, scale, zero_points = parts
    columns, (height, width) = out.shape[-1], block
    table = _pair_table(format if format in FOUR_BIT else data.dtype, zero_points is not None)
    per_byte = 2 if format in FOUR_BIT else 1
    # Rows are padded to whole blocks, and to whole pairs of bytes.
    padded = columns + -columns % (2 if format == "fp8" else width)
    pairs = _byte_pairs(data, padded // per_byte)
    if block_scales is not None:
        block_scales = _as_floats(block_scales)
        if height > 1 and out.ndim > 1:
            block_scales = block_scales.repeat_interleave(height, -2)[..., : out.shape[-2], :]
        block_scales = block_scales.reshape(len(pairs), -1, 1)
    if zero_points is not None:
        zero_points = zero_points.reshape(len(pairs), -1, 1).float()
    if scale is not None:
        scale = scale.expand(*out.shape[:-1], 1).reshape(-1, 1)

    max_out = torch.finfo(out.dtype).max
    may_overflow = _bound(format, data.dtype, block_scales, scale) > max_out

    def apply_scales(values: torch.Tensor, rows: slice) -> torch.Tensor:
        if block_scales is not None:
            values.view(len(values), -1, width).mul_(block_scales[rows])
        return values if scale is None else values.mul_(scale[rows])

    out, step = out.view(-1, columns), max(1, _CHUNK // padded)
    in_place = out.dtype == torch.float32 and padded == columns
    scratch = None if in_place else out.new_empty(min(step, len(out)), padded, dtype=torch.float32)
    for start in range(0, len(out), step):
        rows = slice(start, start + step)
        codes = pairs[rows]
        values = out[rows] if scratch is None else scratch[: len(codes)]
        torch.index_select(table, 0, codes.flatten().to(torch.int32), out=values.view(-1).view(table.dtype))
        if zero_points is not None:
            values.view(len(codes), -1, width).sub_(zero_points[rows])
        half = apply_scales(0.5 * values, rows) if may_overflow else None
        apply_scales(values, rows)
        if half is not None:
            is_near = half.abs() <= 0.5 * MAX_OVERSHOOT * max_out
            values.copy_(torch.where(is_near, values.clamp(-max_out, max_out), values))
        if scratch is not None:
            out[rows] = values[:, :columns]


def _bound(format: str, dtype: torch.dtype, *scales: torch.Tensor | None) -> float:
    """No finite code, times any of these scales, has a larger magnitude."""
    bound = ELEMENTS["int4"].max_value if format in FOUR_BIT else torch.finfo(dtype).max
    for factors in scales:
        if factors is not None:
            bound *= factors.abs().nan_to_num_(0).max().item()
    return bound


def _byte_pairs(data: torch.Tensor, length: int) -> torch.Tensor:
    rows = data.view(torch.uint8).reshape(-1, data.shape[-1])
    if rows.shape[1] != length or rows.stride() != (length, 1) or rows.storage_offset() % 2:
        given, rows = rows, rows.new_zeros(len(rows), length)
        rows[:, : given.shape[1]] = given
    return rows.view(torch.uint16)


def _as_floats(scales: torch.Tensor) -> torch.Tensor:
    if scales.element_size() > 1:
        return scales.float()
    codes = scales.view(torch.uint8).flatten().to(torch.int32)
    return _byte_table(scales.dtype).index_select(0, codes).view(scales.shape)


@functools.cache
def _byte_table(dtype: torch.dtype) -> torch.Tensor:
    codes = torch.arange(256, device="cpu").to(torch.uint8)
    return e8m0_values(codes) if dtype == torch.uint8 else codes.view(dtype).float()


@functools.cache
def _pair_table(kind: str | torch.dtype, has_zero_points: bool) -> torch.Tensor:
    """For any two bytes, their two or four FP32 values as one element, which a look-up moves at once."""
    codes = torch.arange(1 << 16, device="cpu")[:, None]
    if isinstance(kind, torch.dtype):
        return _byte_table(kind)[codes >> codes.new_tensor([0, 8]) & 255].view(torch.int64).flatten()
    if kind == "int4":
        nibbles = [float(code if has_zero_points else code - 8) for code in range(16)]
    else:
        nibbles = [*_E2M1, *[-value for value in _E2M1]]
    values = codes.new_tensor(nibbles, dtype=torch.float32)
    return values[codes >> codes.new_tensor([0, 4, 8, 12]) & 15].view(torch.complex128).flatten()
