"""`print` and `assert` on the device."""

from __future__ import annotations

from collections.abc import Sequence

from despina.compiler.hidden_parameters import STATUS_PARAMETER
from despina.compiler.ptx import integers
from despina.compiler.ptx.casts import cast
from despina.compiler.ptx.control import program_id
from despina.compiler.ptx.elements import Element, both, extend
from despina.compiler.ptx.emitter import Emitter
from despina.compiler.ptx.writer import at
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.ir import Op, Type
from despina.layout.bits import axis_bits, span

PRINT_ARGUMENTS = "print_arguments"
# Three program ids, an index for each of at most 20 axes, and the value.
PRINT_ARGUMENT_BYTES = 104


def string_symbol(number: int) -> str:
    return f"print_format_{number}"


def _program(emitter: Emitter) -> list[str]:
    ops = (Op("program_id", (), {"axis": axis}, (), [Type(dtypes.int32)], None) for axis in range(3))
    return [program_id(emitter, op)[0][0] for op in ops]


def _printf(emitter: Emitter, text: str, arguments: Sequence[str], guard: str | None) -> None:
    writer, encoded = emitter.writer, text.encode() + b"\0"
    if encoded not in emitter.strings:
        emitter.strings.append(encoded)
    offset, local = 0, writer.pure("d", "mov.u64", PRINT_ARGUMENTS)
    for argument in arguments:
        size = 8 if argument[1] == "d" else 4
        offset += -offset % size
        writer.statement(f"st.local.b{8 * size}", at(local, offset), argument)
        offset += size
    symbol = writer.pure("d", "mov.u64", string_symbol(emitter.strings.index(encoded)))
    pointers = writer.pure("d", "cvta.global.u64", symbol), writer.pure("d", "cvta.local.u64", local)
    skip = writer.label("printed")
    if guard:
        writer.statement("bra", skip, guard=f"!{guard}")
    writer.line("{\n.param .b64 format;\n.param .b64 arguments;\n.param .b32 status;")
    for name, pointer in zip(("format", "arguments"), pointers):
        writer.statement("st.param.b64", at(name), pointer)
    writer.line(f"call (status), vprintf, (format, arguments);\n}}\n{skip}:")


def _formatted(emitter: Emitter, element: Element, dtype: DType, hexadecimal: bool) -> tuple[str, str]:
    writer, long = emitter.writer, "ll" * (dtype.bits == 64)
    if dtype.kind == "pointer":
        return "0x%llx", element
    if hexadecimal:
        return f"0x%0{dtype.bits // 4}{long}x", extend(writer, element, dtypes.integer_type(dtype.bits, False))
    if dtype.kind == "float":
        return "%f", cast(writer, emitter.target, [element], dtype, dtypes.float64)[0]
    return f"%{long}{'i' if dtype.kind == 'int' else 'u'}", extend(writer, element, dtype)


def print_values(emitter: Emitter, op: Op) -> None:
    writer, prefix, program = emitter.writer, op.attrs["prefix"].replace("%", "%%"), _program(emitter)
    if not op.operands:
        _printf(emitter, f"pid (%u, %u, %u){prefix}\n", program, emitter.first_among(emitter.threads - 1))
    for number, (value, layout) in enumerate(emitter.layouts.demands(op)):
        label = f"(operand {number}) " if len(op.operands) > 1 else ""
        position = ", ".join(f"%{len(str(extent - 1))}u" for extent in value.shape)
        for element, index in zip(emitter.tile(value, layout), span(layout.registers)):
            flat, coordinates = integers.add_constant(writer, emitter.by_thread(layout.threads), index), []
            for axis in range(len(value.shape)):
                bits = axis_bits(value.shape, axis)
                coordinates.append(writer.pure("r", "bfe.u32", flat, min(bits, default=1).bit_length() - 1, len(bits)))
            conversion, argument = _formatted(emitter, element, value.dtype, bool(op.attrs.get("hex")))
            text = f"pid (%u, %u, %u) idx ({position}){prefix}{label}{conversion}\n"
            _printf(emitter, text, [*program, *coordinates, argument], emitter.first_among(layout.copy_mask))


def check(emitter: Emitter, op: Op) -> None:
    """A call would make ptxas serialise every wgmma, so a failure leaves a note for the host and traps."""
    writer, where = emitter.writer, f"\n{op.location.excerpt()}" if op.location else ""
    message = f"Assertion `{op.attrs['message']}` failed.{where}"
    if message not in emitter.assertions:
        emitter.assertions.append(message)
    holds, passed = writer.constant("p", 1), writer.label("passed")
    for element in emitter.operands(op)[0]:
        holds = both(writer, holds, element)
    writer.statement("bra", passed, guard=holds)
    with writer.scope():
        status = writer.pure("d", "ld.param.u64", at(STATUS_PARAMETER))
        for field, word in enumerate([writer.constant("r", emitter.assertions.index(message) + 1), *_program(emitter)]):
            writer.statement("st.volatile.global.b32", at(status, 4 * field), word)
        writer.statement("fence.sc.sys")
        writer.statement("trap")
    writer.line(f"{passed}:")


LOWERINGS = {"print": print_values, "assert": check}
