"""From a compiled kernel, or the error that took its place, to findings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from despina.compiler.lowered import LoweredKernel
from despina.core.errors import DespinaError, OutOfResources
from despina.core.occupancy import occupancy
from despina.core.targets import TENSOR_COLUMNS, WARP_SIZE
from despina.explain.findings import Failure, Kernel, Memory, Occupancy, Owner, Registers, Remark
from despina.explain.instructions import instructions_of
from despina.language.arguments import Argument, ConstantArgument, ScalarArgument
from despina.language.source import KernelFunction, SourceFunction
from despina.runtime.arguments.binding import signature_entry
from despina.runtime.compiled import CompiledKernel
from despina.runtime.errors import AssemblerError


def spelled(value: Any) -> str:
    return value.__name__ if isinstance(value, SourceFunction) else str(value)


def identify(
    kernel: KernelFunction, arguments: Sequence[Argument], options: Mapping[str, Any], candidate: dict[str, str] | None
) -> Kernel:
    types, constants, unaligned = {}, {}, []
    for name, argument in zip(kernel.arg_names, arguments):
        if not isinstance(argument, ConstantArgument):
            types[name] = str(signature_entry(argument)).replace("'", "")
        elif argument.constexpr:
            constants[name] = spelled(argument.value)
        if (
            isinstance(argument, ScalarArgument)
            and argument.dtype.kind not in ("float", "bool")
            and argument.divisor == 1
        ):
            unaligned.append(name)
    constants |= {name: spelled(value) for name, value in options.items()}
    own = {name: value for name, value in constants.items() if name not in (candidate or ())}
    return Kernel(kernel.__name__, kernel.source.file, kernel.starting_line_number, types, own, unaligned, candidate)


def failure_of(error: DespinaError, handled: bool) -> Failure:
    message = str(error)
    if not isinstance(error, OutOfResources):
        return Failure(type(error).__name__, message.splitlines()[0], message, handled=handled)
    unit = {"shared memory": "bytes of ", "tensor memory": "columns of "}.get(error.name, "")
    summary = f"needs {error.required:,} {unit}{error.name} and has {error.limit:,}"
    if error.suggestion:
        summary += f"; {error.remedy}"
    return Failure(type(error).__name__, summary, message, error.suggestion, handled)


def measure(found: Kernel, compiled: CompiledKernel, dump: bool) -> None:
    """Assembles the kernel, and fills in everything that `identify` left empty."""
    try:
        assembly = compiled.assemble()
    except AssemblerError as error:
        found.failure = failure_of(error, handled=False)
        return
    finally:
        if dump:
            found.ir, found.ptx = compiled.asm["ir"], compiled.asm["ptx"]
    lowered, target = compiled.lowered, compiled.variant.target
    assert lowered is not None and target is not None
    found.threads = lowered.threads
    found.shared_memory = Memory(lowered.shared_bytes, target.shared_limit, _owners(lowered, "shared"))
    if lowered.tensor_columns:
        found.tensor_memory = Memory(lowered.tensor_columns, TENSOR_COLUMNS, _owners(lowered, "tensor"))
    found.notes += [Remark(*note) for note in compiled.notes]
    if assembly:
        found.registers = Registers(compiled.n_regs, *assembly.spilled_bytes)
        found.notes += [Remark("slowed", message) for message in assembly.performance_messages]
    registers = compiled.n_regs if assembly else None
    resident = occupancy(target, lowered.threads, lowered.shared_bytes, lowered.tensor_columns, registers)
    warps = resident.blocks * lowered.threads // WARP_SIZE
    found.occupancy = Occupancy(resident.blocks, warps, target.multiprocessor.warps, resident.limited_by)
    found.instructions = instructions_of(lowered.ptx)


def _owners(lowered: LoweredKernel, memory: str) -> list[Owner]:
    return [Owner(entry.owner, entry.offset, entry.size) for entry in lowered.ledger if entry.memory == memory]
