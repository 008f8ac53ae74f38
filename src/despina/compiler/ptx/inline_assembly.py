"""The user's own PTX. Outputs come first, and narrow elements share a 32-bit register as far as `pack` allows."""

from __future__ import annotations

import re

from despina.compiler.ptx.elements import Tile, extend, kind_of, pack, truncate, unpack, word_count
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.writer import Writer
from despina.core.dtypes import DType
from despina.core.errors import CompilationError
from despina.ir import Op
from despina.layout.bits import all_bits
from despina.layout.registers import register_numbers

_KINDS = {"b": "p", "c": "h", "h": "h", "r": "r", "f": "r", "l": "d", "d": "d", "n": "r"}
_WIDTHS = {"h": 16, "r": 32, "d": 64}
_PLACEHOLDER = re.compile(r"\$(\$|\d+|\{\d+(?::\w+)?\}|\{:uid\})")


def _resized(writer: Writer, register: str, kind: str) -> str:
    """The same bits in the kind of register that a constraint names."""
    if register[1] == kind:
        return register
    if kind == "p":
        return writer.pure("p", f"setp.ne.b{_WIDTHS[register[1]]}", register, 0)
    if register[1] == "p":
        return writer.pure(kind, f"selp.b{_WIDTHS[kind]}", 1, 0, register)
    return writer.pure(kind, f"cvt.u{_WIDTHS[kind]}.u{_WIDTHS[register[1]]}", register)


def _input_words(writer: Writer, part: Tile, dtype: DType) -> list[str]:
    return [extend(writer, part[0], dtype)] if len(part) == 1 and dtype.bits > 1 else pack(writer, part, dtype)


def asm(emitter: Emitter, op: Op) -> list[Tile]:
    writer, layout, each = emitter.writer, emitter.layouts.working(op), op.attrs["pack"]
    constraints = [entry.strip() for entry in op.attrs["constraints"].split(",") if entry.strip()[:1] not in ("", "~")]
    outputs = sum(word_count(result.dtype, each) for result in op.results)
    inputs = sum(word_count(operand.dtype, each) for operand in op.operands)
    letters = [entry.lstrip("=&+") for entry in constraints]
    letters = [letters[int(letter)] if letter.isdigit() and int(letter) < outputs else letter for letter in letters]
    if len(letters) != outputs + inputs or not _KINDS.keys() >= set(letters):
        raise CompilationError(
            f"with pack={each} this assembly has {outputs} output and {inputs} input registers, "
            f"but its constraints are {op.attrs['constraints']!r}",
            f"give each register one of the constraints {', '.join(_KINDS)}, with `=` before the outputs",
            op.location,
        )
    kinds = [_KINDS[letter] for letter in letters]
    order = layout.in_registers(all_bits(min(each, layout.per_thread)))
    tiles = [emitter.tile(operand, order) for operand in op.operands]
    results: list[Tile] = [[] for _ in op.results]
    for start in range(0, layout.per_thread, each):
        parts = ((tile * each)[:each] if len(tile) < each else tile[start : start + each] for tile in tiles)
        words = [
            word for part, operand in zip(parts, op.operands) for word in _input_words(writer, part, operand.dtype)
        ]
        registers = [writer.fresh(kind) for kind in kinds[:outputs]]
        for word, kind, constraint in zip(words, kinds[outputs:], constraints[outputs:]):
            # The text may well overwrite an input, which other code here still counts on.
            registers.append(registers[int(constraint)] if constraint.isdigit() else writer.fresh(kind))
            writer.move(registers[-1], _resized(writer, word, kind))
        writer.line("{\n" + _substituted(op, registers, writer.label("asm")[1:]) + "\n}")
        produced = iter(registers)
        for tile, result in zip(results, op.results):
            dtype = result.dtype
            words = [_resized(writer, next(produced), kind_of(dtype)) for _ in range(word_count(dtype, each))]
            tile += [truncate(writer, words[0], dtype)] if each == 1 and dtype.bits > 1 else unpack(words, dtype, each)
    return [[tile[number] for number in register_numbers(order.registers, layout.registers)] for tile in results]


def _substituted(op: Op, registers: list[str], unique: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        field = match[1].strip("{}")
        if field in ("$", ":uid"):
            return "$" if field == "$" else unique
        if (number := int(field.partition(":")[0])) >= len(registers):
            message = f"the assembly names ${number}, but has only {len(registers)} operands"
            raise CompilationError(message, "number the outputs from $0, and then the inputs", op.location)
        return registers[number]

    return _PLACEHOLDER.sub(replacement, op.attrs["text"])


LOWERINGS = {"asm": asm}
