"""Appends operations to a function, checking their types, folding them and sharing equal ones."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from despina.core.dtypes import DType
from despina.core.errors import InternalError, Location
from despina.core.floats import round_float
from despina.ir.fold import fold
from despina.ir.nodes import Block, Function, Op, Shape, Type, Value
from despina.ir.schema import Effect
from despina.ir.specs import SPECS, effects_of

Branch = Callable[[], Sequence[Value] | None]


class Builder:
    """New operations go to the end of `block` and carry `location`. With `simplify` off, they are kept as written."""

    def __init__(self, function: Function, simplify: bool = True) -> None:
        self.function = function
        self.block = function.body
        self.location: Location | None = function.location
        self.simplify = simplify
        self._known: dict[Hashable, tuple[Value, ...]] = {}
        self._scope_keys: list[Hashable] = []

    def emit(self, name: str, *operands: Value, **attrs: Any) -> Value:
        """An operation with one result."""
        (result,) = self.create(name, operands, attrs)
        return result

    def create(
        self,
        name: str,
        operands: Sequence[Value] = (),
        attrs: dict[str, Any] | None = None,
        regions: Sequence[Block] = (),
    ) -> tuple[Value, ...]:
        """Any operation. Attributes are hashable; one that is None is left out."""
        attrs = {key: value for key, value in attrs.items() if value is not None} if attrs else {}
        operands = tuple(operands)
        types = [operand.type for operand in operands]
        try:
            result_types = SPECS[name].rule(types, attrs, regions)
        except InternalError as broken:
            raise InternalError(f"`{name}` {broken}, and was given {types} with {attrs}") from None
        if self.simplify and not regions and (folded := fold(self, name, operands, attrs, result_types)) is not None:
            return folded
        op = Op(name, operands, attrs, tuple(regions), result_types, self.location)
        if self.simplify and not regions and effects_of(op) == Effect.NONE:
            # repr tells -0.0 from 0.0, and makes NaN equal itself.
            key = (name, repr(attrs)) if name == "const" else (name, operands, tuple(attrs.items()))
            if key in self._known:
                return self._known[key]
            self._known[key] = op.results
            self._scope_keys.append(key)
        self.block.ops.append(op)
        return op.results

    def const(self, value: float, dtype: DType, shape: Shape = ()) -> Value:
        """Integers wrap and floats round to `dtype`."""
        if dtype.kind == "float":
            value = round_float(float(value), dtype)
        else:
            value = int(bool(value)) if dtype.kind == "bool" else dtype.wrap(int(value))
        return self.broadcast(self.emit("const", value=value, dtype=dtype), shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit("broadcast", value, shape=shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return value if value.shape == shape else self.emit("reshape", value, shape=shape)

    def cast(self, value: Value, dtype: DType, **attrs: Any) -> Value:
        return value if value.dtype is dtype else self.emit("cast", value, dtype=dtype, **attrs)

    def either(self, condition: Value, taken: Branch, otherwise: Branch) -> tuple[Value, ...]:
        """An `if` whose sides these functions build, returning what they yield. `taken` is the usual one."""
        location, sides = self.location, []
        for build in (taken, otherwise):
            with self.region() as side:
                side.yields = tuple(build() or ())
            sides.append(side)
        self.location = location
        return self.create("if", (condition,), {"likely": True}, sides)

    @contextmanager
    def inside(self, block: Block) -> Iterator[Block]:
        """Append to `block`. It may be entered again, as long as the operation that owns it is created last."""
        outer = self.block, self._scope_keys
        self.block, self._scope_keys = block, []
        try:
            yield block
        finally:
            for key in self._scope_keys:
                del self._known[key]
            self.block, self._scope_keys = outer

    def region(self, arg_types: Sequence[Type] = ()) -> Any:
        """`with builder.region(types) as block:` fills a new block. Set its `yields`, then pass it to `create`."""
        return self.inside(Block(arg_types))
