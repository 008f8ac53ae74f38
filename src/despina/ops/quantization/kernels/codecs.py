"""Between FP32 tiles and codes, for any kernel to fuse. The bits equal those of the PyTorch path.

`SCHEME` is a `Scheme`, its text or a format's name.
"""

import struct

import despina
import despina.language as tl
from despina.language.extra import libdevice
from despina.ops.quantization import formats

_MIN_NORMAL = tl.constexpr(formats.MIN_NORMAL)
_MIN_E4M3 = tl.constexpr(formats.MIN_E4M3)
_MAX_OVERSHOOT = tl.constexpr(formats.MAX_OVERSHOOT)
_SIGN = tl.constexpr(-(1 << 31))
_EXPONENT = tl.constexpr(0x7F800000)
# Beside this number the last place of an FP32 is 1, so adding it rounds to an integer, which the low bits then hold.
_WHOLE = tl.constexpr(2.0**23)

# How far each int4 group extends below zero, and above it.
GroupRange = tuple[tl.tensor, tl.tensor]


@despina.constexpr_function
def resolved(scheme: formats.Scheme | str) -> formats.Scheme:
    return formats.as_scheme(scheme)


@despina.constexpr_function
def _element(name: str) -> formats.Element:
    return formats.ELEMENTS[name]


@despina.constexpr_function
def _bits_of(number: float) -> int:
    return struct.unpack("<i", struct.pack("<f", number))[0]


@despina.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@despina.jit
def _number(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@despina.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@despina.jit
def finite_or_nan(x: tl.tensor) -> tl.tensor:
    """Infinity times zero is NaN. Every finite number, -0 included, is unchanged."""
    return tl.fma(x, 0.0, x)


@despina.jit
def finite_amax(x: tl.tensor, axis: tl.constexpr = None) -> tl.tensor:
    """The amax of an FP32 tile. `tl.max` skips NaN."""
    return tl.maximum(tl.max(tl.abs(finite_or_nan(x)), axis), 0.0)


@despina.jit
def max_or_nan(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The largest value, or NaN if that is infinite or any is NaN."""
    return finite_or_nan(tl.reduce(x, axis, _larger))


@despina.jit
def _usable(divisor: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(divisor) < _MIN_NORMAL, _MIN_NORMAL, divisor)


@despina.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x to nearest, for x in [1, 4). `tl.div_rn` hides a call, around which a tile's registers stay allocated.

    Two steps of Newton's method are enough, except for a mantissa of all ones, where the last may end in a tie.
    """
    estimate = libdevice.fast_dividef(1.0, x)
    for _ in tl.static_range(2):
        estimate = tl.fma(estimate, tl.fma(-x, estimate, 1.0), estimate)
    return _number(_bits(estimate) | ((~_bits(x) & 0x7FFFFF) == 0).to(tl.int32))


@despina.jit
def quotient(x: tl.tensor, divisor: tl.tensor, MAY_OVERFLOW: tl.constexpr = True) -> tl.tensor:
    """`x / divisor` to nearest, in four instructions for each element where many share a divisor, which is normal.

    A product with the rounded reciprocal, corrected once by its remainder, is the rounded quotient (Brisebarre, Muller
    and Raina, 2004). Both sides are first moved to the divisor's binade, so that the remainder underflows only where
    every format rounds the quotient to zero.
    """
    shift = _number(tl.maximum((254 << 23) - (_bits(divisor) & _EXPONENT), 1 << 23))
    x, divisor = x * shift, divisor * shift
    reciprocal = _reciprocal(divisor)
    estimate = x * reciprocal
    # With this sign, a zero keeps its own.
    excess = tl.fma(estimate, divisor, -x)
    if MAY_OVERFLOW:
        # An infinite estimate has a NaN excess, which this replaces.
        excess = tl.maximum(excess, -(2.0**127))
    return tl.fma(excess, -reciprocal, estimate)


@despina.jit
def _exponent_above(amax: tl.tensor, MAX_VALUE: tl.constexpr) -> tl.tensor:
    """127 + ceil(log2(amax / MAX_VALUE)), exactly, and at least 0."""
    return tl.maximum(((_bits(amax) + (0x7FFFFF - _bits_of(MAX_VALUE))) >> 23) + 127, 0)


@despina.jit
def _float_scale(
    amax: tl.tensor, MAX_VALUE: tl.constexpr, MIN_SCALE: tl.constexpr, POWER_OF_TWO: tl.constexpr
) -> tl.tensor:
    if POWER_OF_TWO:
        scale = tl.where(amax == amax, _number(_exponent_above(amax, MAX_VALUE) << 23), amax)
    else:
        # A small amax is lifted, so that its remainder does not underflow.
        lifted = quotient(amax * tl.where(amax < 1.0, 2.0**64, 1.0), tl.cast(MAX_VALUE, tl.float32), False)
        scale = lifted * tl.where(amax < 1.0, 2.0**-64, 1.0)
    return tl.where(amax == 0.0, 1.0, _larger(scale, MIN_SCALE))


@despina.jit
def scale_for(amax: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The FP32 scale of "fp8", "fp8_block" or "nvfp4" for this amax."""
    scheme: tl.constexpr = resolved(SCHEME)
    return _float_scale(amax, scheme.max_value, scheme.min_scale, scheme.power_of_two)


@despina.jit
def _dithered(x: tl.tensor, noise: tl.tensor | None, ELEMENT: tl.constexpr) -> tl.tensor:
    """With noise, one of the two neighbouring values of the element type, the nearer the likelier."""
    if noise is not None:
        element: tl.constexpr = _element(ELEMENT)
        size = tl.minimum(tl.abs(x), element.max_value, tl.PropagateNan.ALL)
        step = (_bits(tl.maximum(size, element.min_normal)) & _EXPONENT) - (element.mantissa_bits << 23)
        steps = tl.floor(tl.fma(size, _number((254 << 23) - step), noise.reshape(x.shape)))
        x = steps * _number(step | (_bits(x) & _SIGN))
    return x


@despina.jit
def _fp8(x: tl.tensor, ELEMENT: tl.constexpr) -> tl.tensor:
    return x.to(tl.float8e4nv if ELEMENT == "e4m3" else tl.float8e5)


@despina.jit
def _e2m1(x: tl.tensor) -> tl.tensor:
    """The code is the low nibble. It rises by 4 up to a magnitude of 2, by 2 up to 4, and by 1 up to 6.

    Only one of these ramps is ever part of the way up, so the sum is rounded once. Clamping to [0, 1] is free.
    """
    code = _WHOLE
    for ramp in tl.static_range(3):
        share = tl.minimum(tl.maximum(tl.fma(tl.abs(x), 0.5, -1.0 * ramp), 0.0), 1.0)
        code = tl.fma(share, 4.0 / 2**ramp, code)
    return _bits(code) | (_bits(x) >> 28 & 8)


@despina.jit
def _packed(codes: tl.tensor, divisors: tl.tensor) -> tl.tensor:
    """Bytes [R, C / 2] from the low nibbles of [R, blocks, width], whose next nibbles are zero.

    A block with a NaN scale gets zeros. Even a decoder that reads E8M0's NaN as infinity then gives NaN.
    """
    R: tl.constexpr = codes.shape[0]
    low, high = codes.reshape(R, codes.shape[1], codes.shape[2] // 2, 2).split()
    kept = tl.where(divisors == divisors, 255, 0).to(tl.uint8)
    return ((high * 16 + low).to(tl.uint8) & kept[:, :, None]).reshape(R, codes.shape[1] * codes.shape[2] // 2)


@despina.jit
def encode_fp8(
    x: tl.tensor, scale: tl.tensor, ELEMENT: tl.constexpr = "e4m3", noise: tl.tensor | None = None
) -> tl.tensor:
    """FP8 codes of `x / scale`. Finite numbers saturate, and the others become NaN."""
    return _fp8(_dithered(quotient(finite_or_nan(x), _usable(scale)), noise, ELEMENT), ELEMENT)


@despina.jit
def in_blocks(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    tl.static_assert(x.shape[1] % WIDTH == 0, "a tile must hold whole blocks")
    return x.reshape(x.shape[0], x.shape[1] // WIDTH, WIDTH)


@despina.jit
def encode_blocks(
    x: tl.tensor, SCHEME: tl.constexpr, scale: tl.tensor | None = None, noise: tl.tensor | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """The data and block scales, for each row, of an FP32 tile [R, C] in "fp8_block", "mxfp8", "mxfp4" or "nvfp4".

    `scale` is NVFP4's outer one, a scalar or [R, 1]. 4-bit data is [R, C / 2].
    """
    scheme: tl.constexpr = resolved(SCHEME)
    blocks = in_blocks(x, scheme.block_columns)
    amax = max_or_nan(tl.abs(blocks), 2)
    if scheme.block_rows > 1:
        squares = amax.reshape(x.shape[0] // scheme.block_rows, scheme.block_rows, amax.shape[1])
        amax = max_or_nan(squares, 1)[:, None, :].broadcast_to(squares.shape).reshape(amax.shape)
    if scheme.format == "fp8_block":
        stored = divisors = scale_for(amax, scheme)
        values = quotient(blocks, divisors[:, :, None], False)
    elif scheme.format == "nvfp4":
        wanted = _larger(quotient(amax, 6.0 * _usable(scale)), _MIN_E4M3)
        stored = _fp8(tl.where(amax == 0.0, 1.0, wanted), "e4m3")
        divisors = _usable(stored.to(tl.float32) * scale)
        values = quotient(blocks, divisors[:, :, None])
    else:
        exponents = _exponent_above(amax, scheme.max_value)
        stored, divisors = tl.where(amax == amax, exponents, 255).to(tl.uint8), amax
        values = blocks * tl.where(amax == amax, _number((254 - exponents) << 23), amax)[:, :, None]
    values = _dithered(values, noise, scheme.element)
    if scheme.element == "e2m1":
        return _packed(_e2m1(values), divisors), stored
    return _fp8(values, scheme.element).reshape(x.shape), stored


@despina.jit
def int4_range(blocks: tl.tensor, SYMMETRIC: tl.constexpr) -> GroupRange:
    """How far each of [R, blocks, width] extends below and above zero."""
    if SYMMETRIC:
        below = above = max_or_nan(tl.abs(blocks), 2)
    else:
        below, above = _larger(max_or_nan(-blocks, 2), 0.0), _larger(max_or_nan(blocks, 2), 0.0)
    return below, above


@despina.jit
def encode_int4(
    blocks: tl.tensor,
    group_range: GroupRange,
    SYMMETRIC: tl.constexpr,
    DTYPE: tl.constexpr,
    noise: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The data, the scales in `DTYPE` and the zero points of [R, blocks, width], given its `int4_range`."""
    below, above = group_range
    half = above if SYMMETRIC else tl.fma(0.5 * below, 1.0, 0.5 * above)
    stored = _float_scale(half, 7.5, 2.0**-24 if DTYPE.is_fp16() else _MIN_NORMAL, False).to(DTYPE)
    divisors = stored.to(tl.float32)
    if SYMMETRIC:
        zeros = tl.full(divisors.shape, 8, tl.int32)
    else:
        zeros = _bits(tl.minimum(tl.maximum(quotient(below, divisors, False), 0.0), 15.0) + _WHOLE) & 15
    values = _dithered(quotient(blocks, divisors[:, :, None], False), noise, "int4")
    # The zero point is added after rounding, since an odd one would turn the ties.
    codes = _bits(values + 1.5 * _WHOLE) + (zeros - _bits_of(1.5 * _WHOLE))[:, :, None]
    return _packed(tl.minimum(tl.maximum(codes, 0), 15), divisors), stored, zeros.to(tl.uint8)


@despina.jit
def nibbles(packed: tl.tensor) -> tl.tensor:
    """int32 codes [..., 2 * N] of uint8 [..., N]."""
    wide = packed.to(tl.int32)
    return tl.interleave(wide & 15, wide >> 4)


@despina.jit
def decode_e2m1(packed: tl.tensor) -> tl.tensor:
    """FP32 [..., 2 * N] of uint8 [..., N]. At the low end of an FP32's exponent, a code is 2**126 times too small."""
    wide = packed.to(tl.int32)
    return _number(tl.interleave(wide << 28, wide << 24) >> 6 & (_SIGN | 7 << 22)) * 2.0**126


@despina.jit
def decode_int4(packed: tl.tensor) -> tl.tensor:
    """The codes 0 to 15 as FP32 [..., 2 * N], of uint8 [..., N]. The caller subtracts the zero point."""
    return _number(nibbles(packed) | _bits_of(_WHOLE)) - _WHOLE


@despina.jit
def decode_scales(stored: tl.tensor) -> tl.tensor:
    """Any block scales as FP32. uint8 is E8M0, whose codes 0 and 255 need the first bit of the mantissa."""
    if stored.dtype.is_int():
        code = stored.to(tl.int32)
        return _number(code << 23 | tl.where((code + 1 & 254) == 0, 1 << 22, 0))
    return stored.to(tl.float32)


@despina.constexpr_function
def _max_of(dtype: tl.dtype) -> float:
    return (2.0 - 2.0**-dtype.fp_mantissa_width) * 2.0**dtype.exponent_bias


@despina.jit
def saturated(x: tl.tensor, half: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Dequantised values in `DTYPE`, finite if only rounding took them past it. `half` is x / 2, even past FP32."""
    MAX: tl.constexpr = _max_of(DTYPE)
    return tl.where(tl.abs(half) <= 0.5 * _MAX_OVERSHOOT * MAX, tl.clamp(x, -MAX, MAX), x).to(DTYPE)
