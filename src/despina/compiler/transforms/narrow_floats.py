"""Dequantises with packed 16-bit arithmetic and no conversion instruction, where that gives the very same bits.

    q = (packed >> shift) & 15
    w = ((q.to(fp32) - zero) * scale.to(fp32)).to(bf16)      becomes      w = small_int_to_float(q, zero) * scale

1. An integer of a few bits becomes a float by being laid in a mantissa, from which a constant is then subtracted. A
   `cvt` runs at an eighth of the rate. Any whole zero point joins the constant.
2. A sum or a product of two 16-bit floats rounds the same whether or not it passes through FP32, which has more than
   twice their precision (Figueroa, 1995). So it is made in 16 bits, two at a time.
3. So is a minimum, a maximum or a choice among 16-bit floats, which rounds nothing. But a magnitude that is wanted in
   FP32 is taken there, where it costs no instruction.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from despina.compiler.analysis.ranges import RangeAnalysis
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.floats import float_bits, float_value, round_float
from despina.ir import REARRANGEMENTS, Function, Op, Value, constant_of
from despina.ir.rewrite import Rewriter, produced_by, users_of

_HALVES = (dtypes.float16, dtypes.bfloat16)
_FLOATS = (*_HALVES, dtypes.float32)
# A wider integer is not a quantised number, and costs as much to lay in a mantissa as to convert.
_MAX_BITS = 8
_CHOICES = ("min", "max", "select")


def narrow_floats(function: Function) -> Function:
    casts = [op for op in function.body.walk() if op.name == "cast" and op.result.shape and op.result.dtype in _FLOATS]
    if any(op.operands[0].dtype.integral or _rounds_arithmetic(op) or _follows_choice(op) for op in casts):
        return _Narrower(function).run(function)
    return function


def _rounds_arithmetic(cast: Op) -> bool:
    arithmetic = produced_by(cast.operands[0], "add", "sub", "mul")
    if arithmetic is None or arithmetic.result.dtype is not dtypes.float32 or cast.result.dtype not in _HALVES:
        return False
    return "rounding" not in cast.attrs and "rounding" not in arithmetic.attrs


def _follows_choice(cast: Op) -> bool:
    source = cast.operands[0]
    while op := produced_by(source, "reshape", "permute"):
        source = op.operands[0]
    return produced_by(source, *(_CHOICES if cast.result.dtype in _HALVES else ("abs",))) is not None


class _Narrower(Rewriter):
    """Values that are built and then not wanted are left to dead-code removal."""

    def __init__(self, function: Function) -> None:
        super().__init__(self.builder_like(function))
        self.ranges, self.users = RangeAnalysis(function), users_of(function.body)

    def rewrite(self, op: Op) -> Sequence[Value]:
        if op.name not in ("cast", "sub") or not op.result.shape or op.result.dtype not in _FLOATS:
            return self.copy(op)
        dtype = op.result.dtype
        narrowed = self._small_integer(op.result, dtype)
        if narrowed is None and op.name == "cast":
            narrowed = self._exactly_in(op.operands[0], dtype) if op.operands[0].dtype is dtypes.float32 else None
            narrowed = narrowed or self._in_halves(op) or self._through_fp32(op) or self._wide_magnitude(op)
        return self.copy(op) if narrowed is None else [narrowed]

    def _in_halves(self, cast: Op) -> Value | None:
        arithmetic = cast.operands[0].op
        if arithmetic is None or not _rounds_arithmetic(cast) or self.users[arithmetic.result] != [cast]:
            return None
        left, right = (self._exactly_in(side, cast.result.dtype) for side in arithmetic.operands)
        if arithmetic.name == "mul" and left and right and constant_of(right) == 1:
            return left
        return left and right and self.builder.emit(arithmetic.name, left, right)

    def _through_fp32(self, cast: Op) -> Value | None:
        """BF16's mantissa is too short for a byte."""
        wide = self._small_integer(cast.result, dtypes.float32) if "rounding" not in cast.attrs else None
        return wide and self.builder.cast(wide, cast.result.dtype)

    def _wide_magnitude(self, cast: Op) -> Value | None:
        magnitude = produced_by(cast.operands[0], "abs")
        if magnitude is None or magnitude.result.dtype not in _HALVES or cast.result.dtype is not dtypes.float32:
            return None
        return self.builder.emit("abs", self.builder.cast(self.new(magnitude.operands[0]), dtypes.float32))

    def _exactly_in(self, value: Value, dtype: DType) -> Value | None:
        """An FP32 value in a 16-bit type, if it is known to lose nothing there."""
        builder, op = self.builder, value.op
        if (number := constant_of(value)) is not None:
            is_held = math.isnan(number) or round_float(number, dtype) == number
            return builder.const(number, dtype, value.shape) if is_held else None
        if op is None:
            return None
        if op.name in REARRANGEMENTS:
            source = self._exactly_in(op.operands[0], dtype)
            return source and builder.emit(op.name, source, **op.attrs)
        if op.name == "lookup" and dtype in _HALVES and len(self.users[value]) == 1:
            numbers = [float_value(entry, value.dtype) for entry in op.attrs["table"]]
            attrs = op.attrs | {"table": tuple(float_bits(number, dtype) for number in numbers), "dtype": dtype}
            is_held = all(round_float(number, dtype) == number for number in numbers)
            return builder.emit("lookup", self.new(op.operands[0]), **attrs) if is_held else None
        if op.name in _CHOICES and dtype in _HALVES and len(self.users[value]) == 1:
            left, right = (self._exactly_in(side, dtype) for side in op.operands[-2:])
            return left and right and builder.emit(op.name, *self.all_new(op.operands[:-2]), left, right, **op.attrs)
        if op.name == "cast" and op.operands[0].dtype.kind == "float":
            source = op.operands[0]
            is_exact = source.dtype is dtype or (source.dtype.bits == 8 and dtype is dtypes.float16)
            return builder.cast(self.new(source), dtype) if is_exact else None
        return self._small_integer(value, dtype)

    def _small_integer(self, value: Value, dtype: DType) -> Value | None:
        """A float that is a small integer, or the difference of two, built in `dtype`."""
        integer, zero_point = _converted_integer(value), None
        if difference := produced_by(value, "sub"):
            integer, zero_point = _converted_integer(difference.operands[0]), difference.operands[1]
        if integer is None or not value.shape or (difference and "rounding" in difference.attrs):
            return None
        # The source's own float type must not have rounded anything.
        exact_bits = value.dtype.fp_mantissa_width if difference else value.dtype.fp_mantissa_width + 1
        mantissa = min(dtype.fp_mantissa_width, exact_bits)
        if zero_point is None and (parts := self._as_difference(integer)):
            separate = self._subtracted(*parts, dtype, mantissa)
            if separate is not None:
                return separate
        return self._subtracted(integer, zero_point, dtype, mantissa)

    def _as_difference(self, integer: Value) -> tuple[Value, Value] | None:
        while (cast := produced_by(integer, "cast")) and self._never_wraps(cast):
            integer = cast.operands[0]
        difference = produced_by(integer, "sub")
        return (
            (difference.operands[0], difference.operands[1]) if difference and self._never_wraps(difference) else None
        )

    def _never_wraps(self, op: Op) -> bool:
        return op.operands[0].dtype.integral and self.ranges.does_not_wrap(op.result) == frozenset()

    def _subtracted(self, integer: Value, zero_point: Value | None, dtype: DType, mantissa: int) -> Value | None:
        low, high = self.ranges.bounds(integer)
        signed = low < 0
        bits = max(max(high, -low - 1).bit_length() + signed, 1)
        if bits > min(mantissa, _MAX_BITS) or integer.dtype.bits > 32:
            return None
        # The bias and the zero point must add up exactly, and so must the integer less the zero point.
        room = (1 << mantissa) - (1 << bits - 1 if signed else 0)
        zero = (
            self.builder.const(0, dtype, integer.shape) if zero_point is None else self._whole(zero_point, dtype, room)
        )
        return zero and self.builder.emit("small_int_to_float", self.new(integer), zero, bits=bits, signed=signed)

    def _whole(self, value: Value, dtype: DType, limit: int) -> Value | None:
        """A tile of integers, or of floats that came from integers, in `dtype`, if none is beyond `limit`."""
        if (number := constant_of(value)) is not None:
            is_whole = abs(number) <= limit and number == int(number)
            return self.builder.const(number, dtype, value.shape) if is_whole else None
        if op := produced_by(value, *REARRANGEMENTS):
            source = self._whole(op.operands[0], dtype, limit)
            return source and self.builder.emit(op.name, source, **op.attrs)
        integer = value if value.dtype.integral else _converted_integer(value)
        if integer is None or max(map(abs, self.ranges.bounds(integer))) > limit:
            return None
        fast = self._subtracted(integer, None, dtype, dtype.fp_mantissa_width) if integer.shape else None
        return fast or self.builder.cast(self.new(integer), dtype)


def _converted_integer(value: Value) -> Value | None:
    cast = produced_by(value, "cast")
    return cast.operands[0] if cast and cast.operands[0].dtype.kind in ("int", "uint") else None
