"""Whether a kernel that was compiled for some arguments computes rightly with others."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

from despina.core.dtypes import DType, PointerType
from despina.language.arguments import Argument, ConstantArgument, DescriptorArgument, TupleArgument
from despina.language.constants import unwrap
from despina.runtime.arguments.arrays import as_array
from despina.runtime.arguments.binding import constant_key
from despina.runtime.errors import ArgumentError


def check_conformity(kernel: str, names: Iterable[str], arguments: Iterable[Argument], values: Iterable[Any]) -> None:
    for name, argument, value in zip(names, arguments, values):
        if assumption := _broken_assumption(argument, value):
            raise ArgumentError(
                f"this `{kernel}` was compiled for a launch in which `{name}` {assumption}, and here that is not so\n"
                "  Fix: launch the jit function, which compiles what each launch needs, or use `do_not_specialize`"
            )


def _broken_assumption(argument: Argument, value: Any) -> str:
    if isinstance(argument, ConstantArgument):
        return "" if _stands_for(value, argument) else f"is {argument.value!r}"
    if isinstance(argument, TupleArgument):
        if len(value) != len(argument.items):
            return f"has {len(argument.items)} items"
        broken = filter(None, map(_broken_assumption, argument.items, value))
        return next((f"has an item that {assumption}" for assumption in broken), "")
    if isinstance(argument, DescriptorArgument):
        if tuple(value.block_shape) != argument.block_shape or (value.padding == "nan") != argument.nan_fill:
            return f"has blocks of {list(argument.block_shape)}, padded with {'NaN' if argument.nan_fill else 'zero'}"
        if any(extent % divisor for extent, divisor in zip(value.shape, argument.extent_divisors)):
            return f"has extents that are multiples of {list(argument.extent_divisors)}"
        return _broken_pointer(argument.dtype, 1, value.base)
    if isinstance(value, numbers.Integral):
        return f"is a multiple of {argument.divisor}" if int(value) % argument.divisor else ""
    if isinstance(argument.dtype, PointerType):
        return _broken_pointer(argument.dtype.element_ty, argument.divisor, value)
    return ""


def _stands_for(value: Any, argument: ConstantArgument) -> bool:
    """Triton ignores what is passed in a constant's place, so callers often pass None."""
    if value is None or value is argument.value:
        return True
    given, compiled = unwrap(value), unwrap(argument.value)
    if isinstance(given, numbers.Number) and isinstance(compiled, numbers.Number):
        return bool(given == compiled)
    return constant_key(given) == constant_key(compiled)


def _broken_pointer(element: DType, divisor: int, value: Any) -> str:
    array = as_array(value)
    if array is None:
        return ""
    if array.address % divisor:
        return f"is aligned to {divisor} bytes"
    # Bytes are how callers pass raw memory, and the formats that their framework lacks.
    is_raw = any(dtype.bytes == 1 and dtype.kind != "float" for dtype in (element, array.dtype))
    differs_in_sign = {element.kind, array.dtype.kind} == {"int", "uint"} and element.bits == array.dtype.bits
    return "" if array.dtype is element or is_raw or differs_in_sign else f"holds {element}"
