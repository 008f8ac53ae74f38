"""Puts a scheduled kernel into a PTX module: its parameters, its declarations and its body."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from despina.core.options import CompileOptions
from despina.core.targets import Target
from despina.layout.shared import SWIZZLE_ALIGNMENT
from despina.ptx import (
    atomics,
    collectives,
    control,
    global_memory,
    inline_assembly,
    mma,
    reports,
    roles,
    shared_memory,
    tma,
    wgmma,
)
from despina.ptx.elements import truncate
from despina.ptx.emitter import SHARED_SYMBOL, Emitter, Lowering
from despina.schedule.plan import Schedule
from despina.schedule.registers import PRODUCER_THREADS

_FAMILIES: tuple[Any, ...] = (
    atomics,
    collectives,
    control,
    global_memory,
    inline_assembly,
    mma,
    reports,
    roles,
    shared_memory,
    tma,
    wgmma,
)
LOWERINGS: dict[str, Lowering] = {name: lower for family in _FAMILIES for name, lower in family.LOWERINGS.items()}
_TENSOR_MAP_BYTES = 128


class Module(NamedTuple):
    name: str
    text: str
    threads: int
    assertions: tuple[str, ...]


def _entry_name(name: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return name if re.match(r"[A-Za-z]|_.", name) and name not in (SHARED_SYMBOL, "vprintf") else f"kernel_{name}"


def emit(schedule: Schedule, target: Target, options: CompileOptions) -> Module:
    # A caller who asks for a dependent launch places the wait themselves.
    function, dependent = schedule.function, target.has("pdl") and not options.launch_pdl
    emitter, producer = Emitter(schedule, target, LOWERINGS, dependent), schedule.producer
    writer, parameters = emitter.writer, []
    for position, value in enumerate(function.body.args):
        bits, name = 8 * value.dtype.bytes, f"argument_{position}"
        parameters.append(f".param .u{bits} {name}")
        register = writer.pure("d" if bits == 64 else "r", f"ld.param.u{bits}", f"[{name}]")
        emitter.tiles[value] = [truncate(writer, register, value.dtype)]
    if not producer:
        emitter.await_previous_kernel()
    emitter.run(function.body)
    writer.statement("ret")

    persistent = bool(producer and producer.persistent)
    parameters += [
        f".param .align 64 .b8 {tma.map_parameter(n)}[{_TENSOR_MAP_BYTES}]" for n in range(len(schedule.maps))
    ]
    parameters += [f".param .u64 {reports.STATUS_PARAMETER}"] * bool(emitter.assertions)
    parameters += [f".param .u32 {control.grid_parameter(axis)}" for axis in range(3 * persistent)]
    threads = emitter.threads + (PRODUCER_THREADS if producer else 0)
    registers = producer.registers.launch if producer else options.maxnreg
    name = _entry_name(function.name)
    lines = [f".version {target.ptx_version}", f".target {target.arch}", ".address_size 64"]
    lines += [f".extern .shared .align {SWIZZLE_ALIGNMENT} .b8 {SHARED_SYMBOL}[];"] * bool(schedule.buffers)
    if emitter.strings:
        lines.append(".extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 arguments);")
    for number, text in enumerate(emitter.strings):
        lines.append(
            f".global .align 1 .b8 {reports.string_symbol(number)}[{len(text)}] = {{{', '.join(map(str, text))}}};"
        )
    lines += [f".visible .entry {name}(", ",\n".join(parameters), ")", f".reqntid {threads}"]
    lines += [f".maxnreg {registers}"] * bool(registers) + ["{"]
    lines += [f".local .align 8 .b8 {reports.PRINT_ARGUMENTS}[{reports.PRINT_ARGUMENT_BYTES}];"] * bool(emitter.strings)
    lines += [*writer.body(), "}"]
    lines += [f'.file {number} "{_quotable(file)}"' for file, number in emitter.files.items()]
    return Module(name, "\n".join(lines) + "\n", threads, tuple(emitter.assertions))


def _quotable(path: str) -> str:
    """PTX is ASCII, and its strings have no escapes."""
    return re.sub(r'[^ -~]|"', "?", path.replace("\\", "/"))
