"""Matrix products. Split precisions expand to plain dots, and so do block scales where the target cannot apply them."""

from __future__ import annotations

import math
from typing import Any

from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.errors import CompilationError
from despina.ir.mma import fastest_mma
from despina.ir.table import DOT_ACCUMULATORS
from despina.language.arithmetic import PropagateNan, clamp, maximum, where
from despina.language.context import current, primitive, require
from despina.language.conversions import SOFTWARE_FLOATS, as_bits, as_dtype, as_tensor, constant, convert, reinterpret
from despina.language.shapes import interleave, reshaped, stretched, trans
from despina.language.values import check_size, one_of, operation, static_int, tensor

_PRECISIONS = ("tf32", "tf32x3", "ieee", "bf16x3", "bf16x6")
_FORMATS = {"e4m3": dtypes.float8e4nv, "e5m2": dtypes.float8e5, "bf16": dtypes.bfloat16, "fp16": dtypes.float16}


def _accumulator_type(a: tensor, b: tensor, acc: tensor | None, out_dtype: Any) -> DType:
    require(
        a.dtype is b.dtype or (a.dtype.is_fp8() and b.dtype.is_fp8()),
        f"the operands of a dot must have the same dtype, and are {a.dtype} and {b.dtype}",
        "cast one of them, as in `a.to(b.dtype)`",
    )
    if a.dtype not in DOT_ACCUMULATORS:
        raise CompilationError(f"a dot cannot multiply {a.dtype}", "cast the operands to a float type or to `tl.int8`")
    allowed = DOT_ACCUMULATORS[a.dtype]
    wanted = as_dtype(out_dtype) if out_dtype is not None else None
    require(
        wanted is not dtypes.bfloat16,
        "a dot cannot accumulate in bfloat16",
        "accumulate in `tl.float32`, and cast the result with `.to(tl.bfloat16)`",
    )
    if acc is None:
        return wanted if wanted in allowed else allowed[0]
    require(
        acc.dtype in allowed and (wanted not in allowed or wanted is acc.dtype),
        f"this dot of {a.dtype} accumulates in {wanted if wanted in allowed else allowed[0]}, but `acc` is {acc.dtype}",
        "make the accumulator with that dtype",
    )
    return acc.dtype


def _precision(input_precision: str | None, allow_tf32: bool | None) -> str | None:
    require(
        input_precision is None or allow_tf32 is None,
        "a dot takes only one of `input_precision` and `allow_tf32`",
        "leave out `allow_tf32`",
    )
    default = current().options.fp32_default or ("tf32" if allow_tf32 is None or allow_tf32 else "ieee")
    return one_of(str(input_precision or default).lower(), _PRECISIONS, "`input_precision`")


def _terms(value: tensor, precision: str) -> list[tensor]:
    """Narrow values, largest first, whose sum is close to `value`."""
    if precision == "tf32x3":
        rounded = reinterpret((as_bits(value) + 0x1000) & 0xFFFFE000, dtypes.float32)
        # Rounding must not carry a large value into infinity, or a NaN into the sign.
        leading = where(operation("abs", value) < 2.0**127, rounded, value)
        return [leading, value - leading]
    terms = [convert(value, dtypes.bfloat16)]
    for _ in range(1 if precision == "bf16x3" else 2):
        value = value - convert(terms[-1], dtypes.float32)
        terms.append(convert(value, dtypes.bfloat16))
    return terms


def _split_dot(a: tensor, b: tensor, total: tensor, precision: str) -> tensor:
    """Sum the products of terms, smallest first, leaving out those below fp32's last place."""
    lefts, rights = _terms(a, precision), _terms(b, precision)
    unit = "tf32" if precision == "tf32x3" else None
    small = constant(0, dtypes.float32, total.shape)
    for order in range(len(lefts) - 1, 0, -1):
        for left in range(order + 1):
            small = operation("dot", lefts[left], rights[order - left], small, precision=unit)
    # The lesser terms of an infinity are NaN. The leading product alone decides such a result.
    return operation("dot", lefts[0], rights[0], total + where(small == small, small, 0), precision=unit)


@primitive
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> tensor:
    """`acc` plus the matrix product, over the last two axes. Operands of fp32 are cut to TF32 unless told otherwise."""
    a, b = as_tensor(input), as_tensor(other)
    require(
        len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2],
        f"a dot multiplies [..., M, K] by [..., K, N], and was given {list(a.shape)} and {list(b.shape)}",
        "transpose an operand with `.T`, or broadcast the leading axes",
    )
    shape = (*a.shape[:-1], b.shape[-1])
    check_size(shape)
    if a.dtype in SOFTWARE_FLOATS or b.dtype in SOFTWARE_FLOATS:
        a, b = convert(a, dtypes.float16), convert(b, dtypes.float16)
    acc = None if acc is None else as_tensor(acc)
    dtype, precision = _accumulator_type(a, b, acc, out_dtype), _precision(input_precision, allow_tf32)
    total = constant(0, dtype, shape) if acc is None else acc
    require(total.shape == shape, f"this dot gives the shape {list(shape)}, but `acc` has {list(total.shape)}")
    imprecise = None
    if a.dtype.is_fp8() and max_num_imprecise_acc is not None:
        imprecise = static_int(max_num_imprecise_acc, "`max_num_imprecise_acc`")
        require(0 <= imprecise <= a.shape[-1], f"max_num_imprecise_acc ({imprecise}) must be <= K ({a.shape[-1]})")
    if len(shape) > 3:
        a, b, total = (reshaped(tile, (math.prod(shape[:-2]), *tile.shape[-2:])) for tile in (a, b, total))
    if a.dtype is not dtypes.float32 or precision is None or precision == "ieee":
        return reshaped(operation("dot", a, b, total, max_imprecise=imprecise), shape)
    if precision == "tf32":
        return reshaped(operation("dot", a, b, total, precision=precision), shape)
    return reshaped(_split_dot(a, b, total, precision), shape)


def _unpack_e2m1(packed: tensor, dtype: DType) -> tensor:
    """Two values from each byte along the last axis, the low half first."""
    byte, lowest = convert(as_bits(packed), dtypes.uint32), dtype.fp_mantissa_width - 1
    # Each product is two copies of the byte, shifted so that each half of the word gets one nibble's bits in place.
    magnitudes = byte * (1 << lowest | 1 << lowest + 12) & (7 << lowest) * 0x10001
    signs = byte * (1 << 12 | 1 << 24) & 0x80008000
    pair = magnitudes | signs
    bits = interleave(convert(pair, dtypes.uint16), convert(pair >> 16, dtypes.uint16))
    # Placed at the bottom of the exponent, the value is right but for the difference of the biases.
    return reinterpret(bits, dtype) * 2.0 ** (dtype.exponent_bias - 1)


def _scale_values(scale: tensor, fast_math: bool) -> tensor:
    if scale.dtype is dtypes.float8e4nv:
        # The format is UE4M3: block-scaled instructions ignore the top bit, so every other target does too.
        scale = reinterpret(as_bits(scale) & 0x7F, scale.dtype)
    if scale.dtype.is_floating():
        return convert(scale, dtypes.float32)
    require(scale.dtype.bits == 8, f"an E8M0 scale is one byte, and these are {scale.dtype}", "cast it to `tl.uint8`")
    exponent = convert(as_bits(scale), dtypes.int32)
    # The code 0 is 2**-127, which is subnormal in fp32, and 255 is NaN.
    value = reinterpret(maximum(exponent << 23, 1 << 22), dtypes.float32)
    return value if fast_math else where(exponent == 255, math.nan, value)


def _dequantise(rows: tensor, scale: Any, format: str, along_k: bool, dtype: DType, fast_math: bool) -> tensor:
    """One operand of `dot_scaled`, given and returned with K last."""
    one_of(format or "none", ("e2m1", *_FORMATS), "a format of `dot_scaled`")
    stored = _FORMATS.get(format, dtypes.uint8)
    require(
        rows.dtype is stored or (rows.dtype.integral and rows.dtype.bits == stored.bits),
        f"an operand in the format {format} must be {stored} or its bits, and is {rows.dtype}",
    )
    require(along_k or format == "e2m1", f"only e2m1 is packed, so {format} cannot be packed along M or N")
    if format == "e2m1":
        rows = _unpack_e2m1(rows, dtype) if along_k else trans(_unpack_e2m1(trans(rows), dtype))
    else:
        rows = reinterpret(rows, stored)
    if scale is None:
        return convert(rows, dtype)
    *outer, depth = rows.shape
    groups = [depth // size for size in ((16, 32) if scale.dtype.is_floating() else (32,))]
    require(
        scale.shape[:-1] == tuple(outer) and scale.shape[-1] in groups,
        f"the scales of this operand must have the shape {[*outer, groups[0]]}, and have {list(scale.shape)}",
        "an E8M0 scale covers 32 elements along K, and an E4M3 one 16; K is the last axis of both operands' scales",
    )
    values = _scale_values(scale, fast_math)

    def repeated(factors: tensor, working: DType) -> tensor:
        factors = reshaped(convert(factors, working), (*scale.shape, 1))
        return reshaped(stretched(factors, (*scale.shape, depth // scale.shape[-1])), rows.shape)

    # BF16 holds every such scale and value exactly, and multiplies two at a time. FP16 lacks the range.
    if dtype is dtypes.bfloat16 and scale.dtype.bits == 8:
        return convert(rows, dtype) * repeated(values, dtype)
    if format == "e2m1" and not scale.dtype.is_floating():
        # So a power of two is applied in two steps. The first is exact, and the second rounds, overflows or vanishes.
        first = clamp(values, 2.0**-13, 2.0**13)
        # Dividing by a power of two negates its exponent.
        inverse = reinterpret((254 << 23) - as_bits(first), dtypes.float32)
        second = clamp(values * inverse, 2.0**-24, 2.0**15, propagate_nan=PropagateNan.ALL)
        return rows * repeated(first, dtype) * repeated(second, dtype)
    return convert(convert(rows, dtypes.float32) * repeated(values, dtypes.float32), dtype)


def _reason_to_expand(
    lhs: tensor, formats: tuple[str, str], scales: tuple[Any, Any], along_k: bool, shape: tuple[int, ...]
) -> str:
    """Why the target's block-scaled instructions cannot take a product, or nothing if they can."""
    target = current().target
    if target is None or not (mma := fastest_mma(target)).scaling_capability or not target.has(mma.scaling_capability):
        return "the target has no block-scaled instructions"
    packed = formats == ("e2m1", "e2m1")
    if any(scale is None for scale in scales) or not along_k or not (packed or set(formats) <= {"e4m3", "e5m2"}):
        return "the instructions want two scaled FP8 operands, or two FP4 ones that are packed along K"
    kinds = {(scale.dtype if scale.dtype.is_floating() else None, lhs.shape[1] // scale.shape[1]) for scale in scales}
    if kinds not in ([{(None, 16)}, {(dtypes.float8e4nv, 8)}] if packed else [{(None, 32)}]):
        return "the instructions want E8M0 scales for 32 elements, or with FP4, E4M3 scales for 16"
    fits = mma.takes_scaled(shape, current().options.num_warps)
    return "" if fits and lhs.shape[1] >= 32 else "the instructions do not take a tile of this size"


@primitive
def dot_scaled(
    lhs: tensor,
    lhs_scale: Any,
    lhs_format: str,
    rhs: tensor,
    rhs_scale: Any,
    rhs_format: str,
    acc: Any = None,
    fast_math: bool = False,
    lhs_k_pack: bool = True,
    rhs_k_pack: bool = True,
    out_dtype: Any = dtypes.float32,
) -> tensor:
    """A dot of block-scaled operands, in the formats "e2m1" (two to a byte), "e4m3", "e5m2", "bf16" and "fp16".

    Scales are E8M0 bytes or unsigned E4M3 floats, of shape [M, K / group] and [N, K / group], or None.
    """
    require(out_dtype is dtypes.float32, f"`dot_scaled` accumulates in fp32, and was asked for {out_dtype}")
    require(len(lhs.shape) == len(rhs.shape) >= 2, f"`dot_scaled` multiplies matrices, and was given {lhs} and {rhs}")
    dtype = dtypes.float16 if "fp16" in (lhs_format, rhs_format) else dtypes.bfloat16
    a = _dequantise(lhs, lhs_scale, lhs_format, lhs_k_pack, dtype, fast_math)
    b = _dequantise(trans(rhs), rhs_scale, rhs_format, rhs_k_pack, dtype, fast_math)
    product = dot(a, trans(b), acc, out_dtype=out_dtype)
    formats, scales = (lhs_format, rhs_format), (lhs_scale, rhs_scale)
    if len(product.shape) > 2:
        return product
    total = constant(0, dtypes.float32, product.shape) if acc is None else as_tensor(acc)
    if reason := _reason_to_expand(lhs, formats, scales, lhs_k_pack and rhs_k_pack, product.shape):
        return operation("dot", a, trans(b), total, expanded=f"{reason}, so its operands are decoded to {dtype.name}")
    operands = (reinterpret(tile, _FORMATS.get(format, dtypes.uint8)) for tile, format in zip((lhs, rhs), formats))
    stored = (scale if scale.dtype.is_floating() else reinterpret(scale, dtypes.uint8) for scale in scales)
    return operation("dot", *operands, total, *stored)
