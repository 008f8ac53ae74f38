"""Collects PTX statements. Pure ones are value-numbered, and leave an innermost loop that they do not depend on.

They go no further out than that: a value that is computed before an outer loop holds a register through the inner one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

Operand = str | int
# Predicates, and registers of 16, 32 and 64 bits.
_DECLARED = {"p": "pred", "h": "b16", "r": "b32", "d": "b64"}


class Extraction(NamedTuple):
    """`width` bits of `word`, from bit `offset` up."""

    word: str
    offset: int
    width: int


class _Scope:
    """What does not depend on the registers in `defined` moves to `outside`, where there is one."""

    def __init__(self, outside: _Scope | None, defined: set[Operand]) -> None:
        self.outside, self.defined = outside, defined
        self.lines: list[str] = []
        self.keys: list[Hashable] = []


class Writer:
    def __init__(self) -> None:
        self._scopes = [_Scope(None, set())]
        self._scope = self._scopes[0]
        self._counts = dict.fromkeys(_DECLARED, 0)
        self._labels = 0
        self.known: dict[Hashable, Any] = {}
        # The bits of each register that holds a constant.
        self.constants: dict[Operand, int] = {}
        # Registers that are known to be another plus a number.
        self.displaced: dict[Operand, tuple[str, int]] = {}
        # Registers whose low bits are known to be a field of another.
        self.extracted: dict[Operand, Extraction] = {}
        # Registers that are known to be another, shifted right by a third.
        self.shifted_by: dict[Operand, tuple[str, str]] = {}
        # For 32-bit registers with bits that are known to be zero, the others.
        self.possible_bits: dict[Operand, int] = {}
        # 64-bit registers that are known to be the sign extension of a word.
        self.sign_extended: dict[Operand, str] = {}
        # Registers that are known to be another, under a constant mask.
        self.masked: dict[Operand, tuple[str, str]] = {}
        # Registers that are known to be the XOR of two others.
        self.xored: dict[Operand, tuple[str, str]] = {}

    def fresh(self, kind: str) -> str:
        """A register for the caller to write with `statement`."""
        register = self._name(kind)
        self._scope.defined.add(register)
        return register

    def _name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"%{kind}{self._counts[kind]}"

    def label(self, purpose: str) -> str:
        self._labels += 1
        return f"${purpose}{self._labels}"

    def line(self, text: str) -> None:
        self._scope.lines.append(text)

    def statement(self, opcode: str, *operands: Operand, guard: str | None = None) -> None:
        if guard is not None and guard in self.constants:
            if not self.constants[guard]:
                return
            guard = None
        text = f"{opcode} {', '.join(map(str, operands))};" if operands else f"{opcode};"
        self._scope.lines.append(f"@{guard} {text}" if guard else text)

    def compute(self, kind: str, opcode: str, *operands: Operand) -> str:
        """An instruction with one result, which stays where it is written."""
        result = self.fresh(kind)
        self.statement(opcode, result, *operands)
        return result

    def pure(self, kind: str, opcode: str, *operands: Operand) -> str:
        """An instruction with one result, which depends on nothing but its operands."""
        key = (opcode, operands)
        result = self.known.get(key)
        if result is None:
            result = self._name(kind)
            self._place(key, result, (result,), operands, f"{opcode} {result}, {', '.join(map(str, operands))};")
        return result

    def pure_text(self, kinds: str, template: str, *operands: Operand) -> tuple[str, ...]:
        """As `pure`, for other syntax. The template's fields are the results, one for each kind, then the operands."""
        key = (template, operands)
        results = self.known.get(key)
        if results is None:
            results = tuple(self._name(kind) for kind in kinds)
            self._place(key, results, results, operands, template.format(*results, *operands))
        return results

    def _place(self, key: Hashable, entry: Any, results: tuple[str, ...], operands: tuple, text: str) -> None:
        scope = self._scope
        if scope.outside:
            if scope.defined.isdisjoint(operands):
                scope = scope.outside
            else:
                scope.defined.update(results)
        self.known[key] = entry
        scope.keys.append(key)
        scope.lines.append(text)

    def constant(self, kind: str, bits: int) -> str:
        bits &= (1 << 64) - 1 if kind == "d" else (1 << 32) - 1
        register = self.pure(kind, f"mov.{_DECLARED[kind]}", bits if bits < 1 << 16 else hex(bits))
        self.constants[register] = bits
        return register

    def move(self, target: str, source: Operand, guard: str | None = None) -> None:
        if target != source:
            self.statement(f"mov.{_DECLARED[target[1]]}", target, source, guard=guard)

    def copy(self, source: str) -> str:
        target = self.fresh(source[1])
        self.move(target, source)
        return target

    def remember(self, key: Hashable, entry: Any) -> None:
        """Keeps an entry in `known` until the current scope ends."""
        self.known[key] = entry
        self._scope.keys.append(key)

    def varies(self, register: str) -> bool:
        """Whether a register changes from one iteration of the innermost loop to the next."""
        return self._scope.outside is not None and register in self._scope.defined

    @contextmanager
    def scope(self, hoists: bool = False, varying: list[str] | None = None, likely: bool = False) -> Iterator[None]:
        """Code that may be skipped or repeated. With `hoists` it is a loop, which writes the registers `varying`.

        A `likely` branch hoists as the code around it does. Any other keeps its work, which may never be needed.
        """
        outer = self._scope
        if likely:
            scope = self._scope = _Scope(outer.outside, outer.defined)
        else:
            scope = self._scope = _Scope(outer if hoists else None, set(varying or ()))
        self._scopes.append(scope)
        yield
        for key in self._scopes.pop().keys:
            self.known.pop(key, None)
        self._scope = self._scopes[-1]
        self._scope.lines += scope.lines

    def body(self) -> list[str]:
        declarations = [f".reg .{_DECLARED[kind]} %{kind}<{count + 1}>;" for kind, count in self._counts.items()]
        return declarations + self._scope.lines


def braces(registers: list[str] | tuple[str, ...]) -> str:
    return "{" + ", ".join(registers) + "}"


def at(register: str, offset: int = 0) -> str:
    return f"[{register}+{offset}]" if offset else f"[{register}]"
