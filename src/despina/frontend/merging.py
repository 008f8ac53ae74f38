"""Joining what two paths through a kernel computed.

A variable may hold a tensor, a constant, or tuples and records of them. Only its tensors pass through the IR's
regions, so two values join leaf by leaf. A number that differs between the paths becomes a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from despina.core import dtypes
from despina.core.errors import CompilationError
from despina.ir import Block, Value
from despina.language.constants import like
from despina.language.context import builder
from despina.language.conversions import as_tensor, constant, is_number
from despina.language.values import Record, tensor


class Mismatch(Exception):
    """Two values cannot be one variable. The caller knows the variable's name and the kind of statement."""

    def __init__(self, left: Any, right: Any) -> None:
        self.left, self.right = left, right

    def error(self, subject: str, first: str, second: str) -> CompilationError:
        remedy = "give it one dtype and one shape on every path, with `.to(...)`, `tl.zeros` or `tl.broadcast_to`"
        return CompilationError(f"{subject} is {self.left!r} {first}, but {self.right!r} {second}", remedy)


def map_tensors(value: Any, change: Callable[[tensor], Any]) -> Any:
    if isinstance(value, tensor):
        return change(value)
    if isinstance(value, tuple):
        return like(value, [map_tensors(item, change) for item in value])
    if isinstance(value, Record):
        return value.replaced(**{name: map_tensors(getattr(value, name), change) for name in value.runtime_fields})
    return value


def zip_leaves(left: Any, right: Any, join: Callable[[Any, Any], Any]) -> Any:
    """Rebuild the structure that both values have, with `join` of each pair of tensors or unequal numbers."""
    if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
        return like(left, [zip_leaves(*pair, join) for pair in zip(left, right)])
    if isinstance(left, Record) and type(left) is type(right):
        fields = left.runtime_fields
        if any(name not in fields and part != vars(right)[name] for name, part in vars(left).items()):
            raise Mismatch(left, right)
        return left.replaced(**{name: zip_leaves(getattr(left, name), getattr(right, name), join) for name in fields})
    if not isinstance(left, tensor) and (left is right or (type(left) is type(right) and left == right)):
        return left
    if all(isinstance(side, tensor) or is_number(side) for side in (left, right)):
        return join(left, right)
    raise Mismatch(left, right)


def same_type(left: Any, right: Any) -> tuple[tensor, tensor]:
    """Two leaves as tensors of one type. A number takes the type of a tensor that can hold it."""

    def typed(side: Any, other: Any) -> tensor:
        if isinstance(other, tensor) and not isinstance(side, tensor):
            dtype = other.dtype
            whole = dtype.is_int() and isinstance(side, int)
            if dtype.is_floating() or (whole and dtype.get_int_min_value() <= side <= dtype.get_int_max_value()):
                return constant(side, dtype, other.shape)
        return as_tensor(side)

    first, second = typed(left, right), typed(right, left)
    if first.handle.type != second.handle.type:
        raise Mismatch(first, second)
    return first, second


class Branches:
    """The two regions of an `if`. Fill them, join their values, and then `finish`."""

    def __init__(self, condition: tensor) -> None:
        self.condition = condition
        self.blocks = Block(), Block()
        self._results: dict[tuple[Value, Value], tensor] = {}
        self._defined: dict[int, set[Value]] = {}

    def join(self, taken: Any, otherwise: Any) -> Any:
        return taken if taken is otherwise else zip_leaves(taken, otherwise, self._join_leaves)

    def lift(self, side: int, value: Any) -> Any:
        """A value of one region, where it does not matter what the other gives."""
        if side not in self._defined:
            self._defined[side] = {result for op in self.blocks[side].ops for result in op.results}

        def lift_leaf(leaf: tensor) -> tensor:
            if leaf.handle not in self._defined[side]:
                return leaf
            filler = constant(0, leaf.dtype, leaf.shape)
            return self._join_leaves(*((filler, leaf) if side else (leaf, filler)))

        return map_tensors(value, lift_leaf)

    def _join_leaves(self, taken: Any, otherwise: Any) -> tensor:
        if isinstance(taken, bool) and isinstance(otherwise, bool):
            return self.condition if taken else ~self.condition
        left, right = same_type(taken, otherwise)
        if left.handle is right.handle:
            return left
        # The stand-in gets its real value once the `if` exists.
        return self._results.setdefault((left.handle, right.handle), tensor(Value(left.handle.type)))

    def finish(self) -> None:
        pairs = list(self._results)
        if any(block.ops for block in self.blocks):
            for side, block in enumerate(self.blocks):
                block.yields = tuple(pair[side] for pair in pairs)
            results = list(builder().create("if", [self.condition.handle], regions=self.blocks))
        else:
            masks = [builder().broadcast(self.condition.handle, left.shape) for left, _ in pairs]
            results = [builder().emit("select", mask, *pair) for mask, pair in zip(masks, pairs)]
        for stand_in, result in zip(self._results.values(), results):
            stand_in.handle = result


def as_flag(value: Any) -> tensor:
    return value if isinstance(value, tensor) else constant(value, dtypes.int1)
