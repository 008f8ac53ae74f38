"""Values, operations, blocks and functions. All compare by identity, so side tables can key on them."""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from despina.core.dtypes import DType
from despina.core.errors import Location

Shape = tuple[int, ...]


class Type(NamedTuple):
    """A scalar has the shape (). Every extent of a tile is a power of two."""

    dtype: DType
    shape: Shape = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}" if self.shape else self.dtype.name


class Value:
    """The result of `op`, or, where that is None, an argument of a block."""

    __slots__ = ("dtype", "op", "shape", "type")

    def __init__(self, type: Type, op: Op | None = None) -> None:
        self.type, self.op = type, op
        self.dtype, self.shape = type

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'argument'}: {self.type}>"


class Block:
    """The body of a function or of a region. It may use any value that is defined before it."""

    __slots__ = ("args", "ops", "yields")

    def __init__(self, arg_types: Sequence[Type] = ()) -> None:
        self.args = tuple(Value(type) for type in arg_types)
        self.ops: list[Op] = []
        self.yields: tuple[Value, ...] = ()

    def walk(self) -> Iterator[Op]:
        """Every operation, nested ones included, in program order."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


class Op:
    __slots__ = ("attrs", "location", "name", "operands", "regions", "results")

    def __init__(
        self,
        name: str,
        operands: tuple[Value, ...],
        attrs: dict[str, Any],
        regions: tuple[Block, ...],
        result_types: Sequence[Type],
        location: Location | None,
    ) -> None:
        self.name, self.operands, self.attrs, self.regions, self.location = name, operands, attrs, regions, location
        self.results = tuple(Value(type, self) for type in result_types)

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def walk(self) -> Iterator[Op]:
        """Itself, and then every operation within it."""
        yield self
        for region in self.regions:
            yield from region.walk()

    def __repr__(self) -> str:
        return f"<{self.name} {self.attrs}>"


class Param(NamedTuple):
    """A scalar that the launcher passes. `divisor` divides an integer's value, or a pointer's byte address.

    `is_large` says whether a pointer's storage is too large for int32 offsets, where every launch is checked for that.
    """

    name: str
    dtype: DType
    divisor: int = 1
    is_large: bool | None = None


class Function:
    """One kernel, with every call inlined. `body.args` are its parameters."""

    def __init__(self, name: str, params: Sequence[Param], location: Location | None = None) -> None:
        self.name, self.params, self.location = name, tuple(params), location
        self.body = Block([Type(param.dtype) for param in params])

    def with_sizes(self, indices: Collection[int], is_large: bool) -> Function:
        """The same body, with more known of some of its pointer parameters."""
        known = copy.copy(self)
        known.params = tuple(
            param._replace(is_large=is_large) if index in indices else param for index, param in enumerate(self.params)
        )
        return known


def constant_of(value: Value) -> Any:
    """The number that every element of `value` is known to equal, or None."""
    op = value.op
    if op is not None and op.name == "broadcast":
        op = op.operands[0].op
    return op.attrs["value"] if op is not None and op.name == "const" else None
