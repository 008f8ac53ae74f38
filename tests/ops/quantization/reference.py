"""The formats again, one block at a time, from their definitions and with ml_dtypes' rounding. No code is shared."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import torch

F32 = np.float32
TINY = F32(2.0**-126)
TYPES = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
FLOATS = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16, torch.float32: F32}
BLOCKS = {
    "fp8": (1, 1),
    "fp8_block": (128, 128),
    "mxfp8": (1, 32),
    "mxfp4": (1, 32),
    "nvfp4": (1, 16),
    "int4": (1, 128),
}


def largest(element):
    return F32(ml_dtypes.finfo(TYPES[element]).max)


def rounded(x, element):
    """Codes and values, saturating. What is NaN gets the format's NaN, or else zero."""
    narrow = np.clip(np.nan_to_num(x), -largest(element), largest(element)).astype(TYPES[element])
    codes = np.where(np.isnan(x), 0 if element == "e2m1" else 0x7F, narrow.view(np.uint8))
    return codes, np.where(np.isnan(x), F32("nan"), narrow.astype(F32))


def exponent_above(amax, top):
    """The least e with amax <= top * 2**e."""
    ratio = Fraction(float(amax)) / Fraction(float(top))
    guess = math.floor(math.log2(ratio)) - 1
    return next(e for e in range(guess, guess + 4) if ratio <= Fraction(2) ** e)


def float_scale(amax, top, power_of_two=False, least=TINY):
    if amax == 0 or np.isnan(amax):
        return F32(1) + amax
    return max(F32(2.0 ** exponent_above(amax, top)) if power_of_two else F32(amax) / F32(top), F32(least))


def outer_scales(x, per, top, power_of_two, least):
    amax = np.nan_to_num(abs(x)).max({"tensor": None, "matrix": (1, 2), "row": 2}[per], keepdims=True)
    return np.vectorize(lambda one: float_scale(F32(one), top, power_of_two, least), [F32])(amax)


def one_block(x, format, element, outer, power_of_two, symmetric, dtype):
    """The codes, the values, the stored scale and the zero point."""
    amax = abs(x).max()
    if format == "int4":
        low, high = np.minimum(x.min(), F32(0)), np.maximum(x.max(), F32(0))
        reach = amax if symmetric else high / F32(2) - low / F32(2)
        scale = F32(FLOATS[dtype](float_scale(reach, 7.5, least=2.0**-24 if dtype == torch.float16 else TINY)))
        zero = 8 if symmetric else min(np.nan_to_num(np.rint(-low / scale)), 15)
        codes = np.nan_to_num(np.clip(np.rint(x / scale) + zero, 0, 15)).astype(F32)
        return codes, (codes - F32(zero)) * scale, scale, zero
    if format == "fp8_block":
        stored = scale = float_scale(amax, largest(element), power_of_two)
    elif format == "nvfp4":
        wanted = F32(1) if amax == 0 else np.maximum(amax / (F32(6) * outer), F32(2.0**-9))
        stored, scale = rounded(wanted, "e4m3")
    else:
        stored = 255 if np.isnan(amax) else 0 if amax == 0 else max(exponent_above(amax, largest(element)) + 127, 0)
        scale = np.uint8(stored).view(ml_dtypes.float8_e8m0fnu).astype(F32)
    codes, values = rounded(x / (scale * outer), element)
    return codes, values * scale * outer, stored, 0


@np.errstate(all="ignore")
def quantize(tensor, format, element="e4m3", per="tensor", block=None, scale=None, power_of_two=False, symmetric=True):
    """The four parts as `arrays` gives them, and the FP32 values."""
    x = torch.atleast_2d(tensor.cpu().float()).numpy()
    x = np.where(np.isfinite(x), x, F32("nan")).reshape(-1, *x.shape[-2:])
    matrices, rows, columns = x.shape
    element = "e2m1" if format.endswith("fp4") else element
    if scale is not None:
        scale = np.asarray(torch.as_tensor(scale).cpu(), F32)
    elif format == "fp8":
        scale = outer_scales(x, per, largest(element), power_of_two, TINY)
    elif format == "nvfp4":
        scale = outer_scales(x, per, 6 * 448, False, 2.0**-117)
    if format == "fp8":
        codes, values = rounded(x / scale, element)
        return [codes, None, scale, None], (values * scale).reshape(tensor.shape)

    height, width = (1, columns if block == -1 else block) if isinstance(block, int) else block or BLOCKS[format]
    outer = np.broadcast_to(F32(1) if scale is None else scale, (matrices, rows, 1))
    codes, values = np.zeros((matrices, rows, columns + columns % 2), np.uint8), np.zeros_like(x)
    scales, zeros = np.zeros((2, matrices, rows, -(-columns // width)))
    for matrix, down, across in np.ndindex(matrices, -(-rows // height), scales.shape[2]):
        band = matrix, slice(down * height, (down + 1) * height)
        at = *band, slice(across * width, min((across + 1) * width, columns))
        found = one_block(x[at], format, element, outer[band], power_of_two, symmetric, tensor.dtype)
        codes[at], values[at], scales[(*band, across)], zeros[(*band, across)] = (
            *found[:2],
            np.ravel(found[2]),
            found[3],
        )
    data = codes[..., 0::2] | codes[..., 1::2] << 4 if format[-1] == "4" else codes[..., :columns]
    scales = scales[:, ::height] if format == "fp8_block" else scales
    return [data, scales, scale, None if symmetric else zeros], values.reshape(tensor.shape)


def arrays(quantized):
    """The parts in NumPy: bytes as their bits, and wider floats as their values."""
    parts = [None if part is None else part.cpu() for part in quantized.parts]
    return [p if p is None else (p.view(torch.uint8) if p.element_size() == 1 else p.float()).numpy() for p in parts]


def assert_same_parts(got, wanted):
    for name, part, expected in zip(("data", "block_scales", "scale", "zero_points"), got, wanted):
        assert (part is None) == (expected is None), name
        if part is not None:
            np.testing.assert_array_equal(part.ravel(), expected.ravel(), err_msg=name)


def assert_same(got, wanted):
    assert (got.format, got.shape, got.block, got.dtype) == (wanted.format, wanted.shape, wanted.block, wanted.dtype)
    for part, other in zip(got.parts, wanted.parts):
        assert part is None or (part.is_contiguous() and (part.shape, part.dtype) == (other.shape, other.dtype))
    assert_same_parts(arrays(got), arrays(wanted))


def assert_same_bits(got, wanted):
    """Zeros have the same sign, and any NaN equals any other."""
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    got, wanted = (torch.where(x.isnan(), 7.0, x).float().cpu().view(torch.int32) for x in (got, wanted))
    np.testing.assert_array_equal(got.numpy(), wanted.numpy())


def assert_matches(quantized, tensor, format, **options):
    parts, values = quantize(tensor, format, **options)
    assert_same_parts(arrays(quantized), parts)
    limit = torch.finfo(tensor.dtype).max
    assert_same_bits(quantized.dequantize(), torch.from_numpy(values).clamp(-limit, limit).to(tensor.dtype))


def hadamard(tensor):
    matrix = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)])
    signs = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
    x = tensor.double().numpy().copy()
    for start in range(0, x.shape[-1] - 15, 16):
        x[..., start : start + 16] = x[..., start : start + 16] @ np.diag(signs) @ matrix / 4
    return torch.from_numpy(x)
