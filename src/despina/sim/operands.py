"""Reads the operands of one statement for its decoder."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from despina.sim.block import Block
from despina.sim.errors import InvalidPtx
from despina.sim.parser import Scope, Statement, Variable
from despina.sim.scalars import PRED, Array, Mask, Scalar
from despina.sim.signals import Convergence
from despina.sim.spaces import WINDOWS
from despina.sim.symbols import Symbols, parse_integer, parse_literal


class Address(NamedTuple):
    """A register or constant plus an offset, in a state space."""

    slot: int
    offset: int
    space: str

    def evaluate(self, block: Block, mask: Mask) -> Array:
        """The address of each executing thread, as signed 64-bit integers."""
        base = block.values[self.slot] if mask is None else block.values[self.slot][mask]
        if base.itemsize == 4:
            return (base + np.uint32(self.offset % 2**32) if self.offset else base).astype(np.int64)
        return base.view(np.int64) + self.offset if self.offset else base.view(np.int64)


class Operands:
    """`texts` are the operands as written. What the decoder asks for is noted, for the checks that wrap its step."""

    __slots__ = ("_literals", "borrows", "convergence", "reads", "scope", "symbols", "texts", "writes")

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self._literals: dict[tuple[str, Scalar], int] = {}

    def begin(self, statement: Statement) -> None:
        self.texts, self.scope = statement.operands, statement.scope
        if "" in self.texts:
            raise InvalidPtx("An operand is empty.")
        self.reads: list[int] = []
        self.writes: list[int] = []
        self.convergence: Convergence | None = None
        self.borrows: Sequence[int] = ()
        """The registers that the instruction goes on using after it has issued."""

    def exactly(self, count: int) -> list[str]:
        if len(self.texts) != count:
            raise InvalidPtx(f"This instruction takes {count} operands, and has {len(self.texts)}.")
        return self.texts

    def between(self, least: int, most: int) -> list[str]:
        if not least <= len(self.texts) <= most:
            raise InvalidPtx(f"This instruction takes {least} to {most} operands, and has {len(self.texts)}.")
        return self.texts

    def source(self, text: str, scalar: Scalar, *, wider: bool = False) -> int:
        """`wider` allows a register that is larger than the type, as `ld`, `st` and `cvt` do."""
        slot = self.scope.slots.get(text)
        if slot is None:
            slot = self._literals.get((text, scalar))
            if slot is not None:
                return slot
            slot = self._resolve(text, scalar)
        if self.symbols.widths[slot] != scalar.bits:
            self._check_width(text, slot, scalar, wider)
        self.reads.append(slot)
        return slot

    def destination(self, text: str, scalar: Scalar, *, wider: bool = False) -> int:
        slot = self.symbols.new_slot(scalar.bits) if text == "_" else self.symbols.register(self.scope, text)
        if slot is None:
            raise InvalidPtx(f"The destination {text} is not a declared register.")
        if self.symbols.widths[slot] != scalar.bits:
            self._check_width(text, slot, scalar, wider)
        self.writes.append(slot)
        return slot

    def destination_pair(self, text: str, first: Scalar) -> tuple[int, int | None]:
        """`d` or `d|p`."""
        value, _, predicate = text.partition("|")
        return self.destination(value, first), self.destination(predicate, PRED) if predicate else None

    def condition(self, text: str) -> Callable[[Block], Array]:
        """`p` or `!p`."""
        slot = self.source(text.removeprefix("!"), PRED)
        return (lambda block: ~block.values[slot]) if text[0] == "!" else (lambda block: block.values[slot])

    def is_predicate(self, text: str) -> bool:
        slot = self.symbols.register(self.scope, text.removeprefix("!"))
        return slot is not None and self.symbols.widths[slot] == 1

    @staticmethod
    def vector(text: str, count: int | None = None) -> list[str]:
        elements = text[1:-1].split(",") if text[0] == "{" else [text]
        if count is not None and len(elements) != count:
            raise InvalidPtx(f"Expected a vector of {count} registers, and found {len(elements)}.")
        return elements

    @staticmethod
    def integer(text: str) -> int:
        value = parse_integer(text)
        if value is None:
            raise InvalidPtx(f"The operand {text} must be an integer constant.")
        return value

    def address(self, text: str, space: str, size: int = 16) -> Address:
        """`[base]` or `[base+offset]`, for an access of `size` bytes."""
        if text[0] != "[" or text[-1] != "]":
            raise InvalidPtx(f"The operand {text} must be an address in brackets.")
        base, offset = self._split_offset(text[1:-1])
        slot = self.symbols.register(self.scope, base)
        if slot is not None:
            if self.symbols.widths[slot] < (64 if space in ("global", "generic") else 32):
                raise InvalidPtx(f"The register {base} is too narrow for a {space} address.")
            self.reads.append(slot)
        elif variable := self.variable(base):
            # A variable is in the space where it was placed, whichever name the instruction has for that.
            space, slot = variable.space, self.symbols.constant(self.symbols.addresses[variable], 64)
        else:
            slot = self.symbols.constant(self.integer(base) % 2**64, 64)
        if space in ("shared", "generic"):
            self.symbols.shared_granule = min(self.symbols.shared_granule, size)
        return Address(slot, offset, space if space in WINDOWS or space in ("param", "generic") else "global")

    def variable(self, name: str) -> Variable | None:
        scope: Scope | None = self.scope
        while scope and name not in scope.variables:
            scope = scope.parent
        return scope.variables[name] if scope else None

    def label(self, name: str) -> int:
        scope: Scope | None = self.scope
        while scope and name not in scope.labels:
            scope = scope.parent
        if scope is None:
            raise InvalidPtx(f"The label {name} is not defined.")
        return scope.labels[name]

    def branch_targets(self, name: str) -> list[int]:
        scope: Scope | None = self.scope
        while scope and name not in scope.branch_targets:
            scope = scope.parent
        if scope is None:
            raise InvalidPtx(f"The label {name} does not name a list of .branchtargets.")
        return [self.label(each) for each in scope.branch_targets[name]]

    def _resolve(self, text: str, scalar: Scalar) -> int:
        slot = self.symbols.register(self.scope, text)
        if slot is None:
            slot = self.symbols.special(text)
        if slot is not None:
            return slot
        value = parse_literal(text, scalar)
        if value is not None:
            slot = self._literals[text, scalar] = self.symbols.constant(value, scalar.bits)
            return slot
        name, offset = self._split_offset(text)
        variable = self.variable(name)
        if variable is None:
            raise InvalidPtx(f"The operand {text} is not a declared register, a variable or a constant.")
        return self.symbols.constant((self.symbols.addresses[variable] + offset) % (1 << scalar.bits), scalar.bits)

    def _split_offset(self, text: str) -> tuple[str, int]:
        base, *offsets = text.replace("+-", "-").replace("-", "+-").split("+")
        return base, sum(self.integer(offset) for offset in offsets)

    def _check_width(self, text: str, slot: int, scalar: Scalar, wider: bool) -> None:
        width = self.symbols.widths[slot]
        if not wider or width < scalar.bits:
            has = "is a predicate" if width == 1 else f"has {width} bits"
            raise InvalidPtx(f"The register {text} {has}, and is used as .{scalar.name}.")
