"""What the front end is told of each launch argument. These are hashable, and key the caches."""

from __future__ import annotations

from typing import Any, NamedTuple

from despina.core.dtypes import DType


class ScalarArgument(NamedTuple):
    """A number or a pointer: one parameter of the function."""

    dtype: DType
    divisor: int = 1


class ConstantArgument(NamedTuple):
    """A value that is compiled in, and takes no parameter. `constexpr` is False for a specialised integer 1."""

    value: Any
    constexpr: bool = True


class DescriptorArgument(NamedTuple):
    """A tensor descriptor made on the host.

    Its parameters are the base pointer, then an int32 extent for each axis, then an int64 stride in elements for each
    axis but the last, whose stride is 1. `extent_divisors` divide the extents.
    """

    dtype: DType
    block_shape: tuple[int, ...]
    extent_divisors: tuple[int, ...]
    nan_fill: bool = False


class TupleArgument(NamedTuple):
    """Its parameters are those of its items, in order. `fields` names the items of a named tuple."""

    items: tuple[Argument, ...]
    fields: tuple[str, ...] | None = None


Argument = ScalarArgument | ConstantArgument | DescriptorArgument | TupleArgument
