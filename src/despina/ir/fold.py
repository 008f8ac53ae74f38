"""Local identities that the builder applies as it goes. Each gives exactly the same bits."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from despina.core import dtypes
from despina.core.floats import float_value
from despina.ir.nodes import Type, Value, constant_of
from despina.ir.schema import Attrs
from despina.ir.specs import ELEMENTWISE, REARRANGEMENTS

if TYPE_CHECKING:
    from despina.ir.builder import Builder


def truncated_quotient(dividend: int, divisor: int) -> int:
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


_INTEGER_OPERATIONS: dict[str, Callable[..., int | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "neg": operator.neg,
    "abs": abs,
    "min": min,
    "max": max,
    "div": lambda a, b: truncated_quotient(a, b) if b else None,
    "rem": lambda a, b: a - b * truncated_quotient(a, b) if b else None,
    "shl": lambda a, b: a << b if 0 <= b < 128 else None,
    "shr": lambda a, b: a >> b if 0 <= b < 128 else None,
}
_COMMUTATIVE = frozenset({"add", "mul", "and", "or", "xor"})
_FOLDED_FLOATS = (dtypes.float16, dtypes.bfloat16, dtypes.float32)
# Every integer up to here is exact in a Python float, so converting it rounds only once.
_EXACT_INTEGER = 2**53


def fold(
    builder: Builder, name: str, operands: tuple[Value, ...], attrs: Attrs, types: Sequence[Type]
) -> tuple[Value, ...] | None:
    """Results that make the operation needless, or None."""
    if name in ELEMENTWISE:
        result = _fold_elementwise(builder, name, operands, attrs, types[0])
    elif name in REARRANGEMENTS:
        result = _fold_movement(builder, name, operands[0], attrs, types[0])
    elif name == "iota" and attrs["size"] == 1:
        result = builder.const(0, *types[0])
    elif name == "split" and operands[0].op is not None and operands[0].op.name == "join":
        return operands[0].op.operands
    else:
        return None
    return None if result is None else (result,)


def _fold_elementwise(
    builder: Builder, name: str, operands: tuple[Value, ...], attrs: Attrs, type: Type
) -> Value | None:
    known = [constant_of(operand) for operand in operands]
    if None not in known and (number := evaluate(name, known, attrs, operands[0].type, type)) is not None:
        return builder.const(number, *type)
    if name in ("cast", "bitcast") and operands[0].dtype is type.dtype:
        return operands[0]
    if name == "bitcast" and operands[0].op is not None and operands[0].op.name == "bitcast":
        return builder.emit("bitcast", operands[0].op.operands[0], dtype=type.dtype)
    if name == "cast" and type.dtype is dtypes.int1 and operands[0].op is not None and operands[0].op.name == "select":
        condition, *sides = operands[0].op.operands
        if list(map(constant_of, sides)) == [1, 0]:
            return condition
    if name == "cmp" and attrs["relation"] in ("eq", "ne") and (narrow := _before_extension(operands[0], known[1])):
        return builder.emit(name, narrow, builder.const(known[1], *narrow.type), **attrs)
    if name == "select" and (known[0] is not None or operands[1] is operands[2]):
        return operands[1 if known[0] else 2]
    if len(operands) == 2 and name != "cmp" and type.dtype.kind != "float":
        if name in _COMMUTATIVE and known[0] is not None and known[1] is None:
            return builder.emit(name, operands[1], operands[0], **attrs)
        if known[1] is not None and (result := _fold_constant_right(builder, name, operands, known[1])) is not None:
            return result
    return _compute_before_broadcast(builder, name, operands, attrs, type)


def _before_extension(value: Value, number: int | None) -> Value | None:
    """The 8- or 16-bit integer that `value` extends, if its type holds `number` too."""
    if number is None or value.dtype is not dtypes.int32 or value.op is None or value.op.name != "cast":
        return None
    (source,) = value.op.operands
    is_narrow = source.dtype.kind in ("int", "uint") and source.dtype.bits < 32
    return source if is_narrow and source.dtype.wrap(number) == number else None


def evaluate(name: str, numbers: list, attrs: Attrs, source: Type, result: Type) -> float | None:
    """An elementwise operation on constants, before it is wrapped or rounded to its type. None if it is not known."""
    if name == "cmp":
        return getattr(operator, attrs["relation"])(*numbers)
    if name == "cast" and "rounding" not in attrs:
        if result.dtype.kind == "float":
            return numbers[0] if source.dtype.kind == "float" or abs(numbers[0]) <= _EXACT_INTEGER else None
        if source.dtype.kind != "float":
            return numbers[0]
        # A whole number within range converts alike everywhere. `other=0.0` on a load of bytes is one.
        whole = int(numbers[0]) if float(numbers[0]).is_integer() else None
        return whole if whole is not None and result.dtype.wrap(whole) == whole else None
    if name == "neg" and result.dtype.kind == "float" and not math.isnan(numbers[0]):
        return -numbers[0]
    if name == "bitcast" and source.dtype.integral and result.dtype.integral:
        return numbers[0]
    if name == "bitcast" and source.dtype.integral and result.dtype in _FOLDED_FLOATS:
        number = float_value(numbers[0] & (1 << source.dtype.bits) - 1, result.dtype)
        # A constant does not keep a NaN's payload.
        return None if math.isnan(number) else number
    if name in _INTEGER_OPERATIONS and result.dtype.kind != "float":
        exact = _INTEGER_OPERATIONS[name](*numbers)
        # An int32 that overflows may be an offset into a large tensor, which is widened later.
        overflows = exact is not None and result.dtype is dtypes.int32 and result.dtype.wrap(exact) != exact
        return None if overflows else exact
    return None


def _fold_constant_right(builder: Builder, name: str, operands: tuple[Value, ...], number: int) -> Value | None:
    left, right = operands
    all_ones = number == right.dtype.wrap(-1)
    if number == 0 and name in ("add", "sub", "or", "xor", "shl", "shr", "addptr"):
        return left
    if (number == 1 and name in ("mul", "div")) or (all_ones and name == "and"):
        return left
    if (number == 0 and name in ("mul", "and")) or (all_ones and name == "or"):
        return right
    if number == 1 and name == "rem":
        return builder.const(0, *left.type)
    return None


def _compute_before_broadcast(
    builder: Builder, name: str, operands: tuple[Value, ...], attrs: Attrs, type: Type
) -> Value | None:
    """Where every operand is stretched along some axis, compute once and stretch the result."""
    sources = []
    for operand in operands:
        if operand.op is None or operand.op.name != "broadcast":
            return None
        sources.append(operand.op.operands[0])
    shape = tuple(map(max, zip(*(source.shape for source in sources if source.shape))))
    if shape == type.shape:
        return None
    narrow = builder.emit(name, *(builder.broadcast(source, shape) for source in sources), **attrs)
    return builder.broadcast(narrow, type.shape)


def _fold_movement(builder: Builder, name: str, source: Value, attrs: Attrs, type: Type) -> Value | None:
    if name == "permute":
        if attrs["order"] == tuple(range(len(type.shape))):
            return source
    elif source.shape == type.shape:
        return source
    if not source.shape:
        return None if name == "broadcast" else builder.broadcast(source, type.shape)
    producer = source.op
    if producer is None:
        return None
    if producer.name == "broadcast" and (name == "broadcast" or not producer.operands[0].shape):
        return builder.broadcast(producer.operands[0], type.shape)
    if producer.name == name == "reshape":
        return builder.reshape(producer.operands[0], type.shape)
    if producer.name == name == "permute":
        order = tuple(producer.attrs["order"][axis] for axis in attrs["order"])
        return builder.emit("permute", producer.operands[0], order=order)
    return None
