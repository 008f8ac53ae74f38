"""Compile-time values.

While a kernel is lowered they are plain Python objects. `constexpr` is the wrapper that host code sees: it marks a
global as readable by kernels, and annotates parameters.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class constexpr_type:
    """The type of a constant, which is the constant itself."""

    def __init__(self, value: Any) -> None:
        self.value = unwrap(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, constexpr_type) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"constexpr_type[{self.value}]"


def _forward(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: constexpr, *others: Any) -> Any:
        result = operation(self.value, *map(unwrap, others))
        return result if isinstance(result, RuntimeValue) else constexpr(result)

    return method


def _both_ways(operation: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _forward(operation), _forward(lambda right, left: operation(left, right))


class RuntimeValue:
    """The base of everything that stands for values which exist only when the kernel runs."""

    __slots__ = ()


class constexpr:
    """A value that is known when the kernel is compiled. It computes as the value that it wraps."""

    def __init__(self, value: Any) -> None:
        self.value: Any = value.value if isinstance(value, constexpr) else value

    def __class_getitem__(cls, item: object) -> type[constexpr]:
        return cls

    @property
    def type(self) -> constexpr_type:
        return constexpr_type(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.value)

    def __getitem__(self, index: Any) -> Any:
        return self.value[unwrap(index)]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __eq__, __ne__ = _forward(operator.eq), _forward(operator.ne)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)
    __neg__, __pos__, __invert__ = _forward(operator.neg), _forward(operator.pos), _forward(operator.invert)
    logical_and = _forward(lambda left, right: left and right)
    logical_or = _forward(lambda left, right: left or right)


class const:
    """Annotates a pointer parameter that the kernel may not write through."""


def like(sequence: Any, items: Iterable[Any]) -> tuple[Any, ...]:
    """A tuple of `items`, which keeps the class of a named tuple."""
    return sequence._make(items) if hasattr(sequence, "_make") else tuple(items)


def unwrap(value: Any) -> Any:
    """The form that kernels compute with: no `constexpr` wrappers, and tuples in place of lists."""
    if isinstance(value, constexpr):
        value = value.value
    return like(value, map(unwrap, value)) if isinstance(value, (tuple, list)) else value


def wrap(value: Any) -> Any:
    """The form that other projects' builtins expect: every constant inside a `constexpr`."""
    if isinstance(value, tuple):
        return like(value, map(wrap, value))
    return value if isinstance(value, RuntimeValue) else constexpr(value)


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if isinstance(value, tuple) else not isinstance(value, RuntimeValue)
