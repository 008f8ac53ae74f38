"""A compiled kernel as text and files: `asm[...]`, `explain()` and DESPINA_DUMP_DIR."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from despina.compiler.lowered import Note
from despina.runtime.errors import AssemblerError, warn
from despina.runtime.gpu import assembler

if TYPE_CHECKING:
    from despina.runtime.compiled import CompiledKernel


class Listings(Mapping[str, Any]):
    """The forms of a kernel, each made when it is asked for. The interpreter has only the front end's IR."""

    _FRONT_END = ("ir", "source", "ttir")
    _SCHEDULED = ("ttgir", "llir")

    def __init__(self, kernel: CompiledKernel) -> None:
        self._kernel = kernel

    def __iter__(self) -> Iterator[str]:
        yield from self._FRONT_END + self._SCHEDULED
        if self._kernel.lowered:
            yield from ("passes", "ptx")
            if (assembly := self._kernel.assemble()) and assembly.cubin:
                yield "cubin"

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: object) -> bool:
        return any(name == listed for listed in self)

    def __getitem__(self, name: str) -> Any:
        from despina.ir import format_function

        kernel = self._kernel
        if name in self._FRONT_END or (name in self._SCHEDULED and not kernel.lowered):
            return format_function(kernel.ir)
        if name in self._SCHEDULED:
            _, scheduled = kernel.steps()[-1]
            return scheduled
        if name == "passes" and kernel.lowered:
            return _each_step(kernel.steps())
        if name == "ptx" and kernel.lowered:
            return kernel.lowered.ptx
        if name in ("cubin", "sass") and kernel.lowered:
            assembly = kernel.assemble()
            if not assembly or not assembly.cubin:
                raise AssemblerError("only ptxas makes a cubin, and no compatible one was found; put one on the PATH")
            return assembly.cubin if name == "cubin" else assembler.disassemble(assembly.cubin)
        raise KeyError(f"{kernel!r} has no {name!r}; it has {', '.join(self)}")


def _each_step(steps: list[tuple[str, str]]) -> str:
    parts, previous = [], ""
    for name, text in steps:
        parts.append(f"# ---- {name}: no change\n" if text == previous else f"# ---- {name}\n{text}")
        previous = text
    return "".join(parts)


def explanation(kernel: CompiledKernel) -> str:
    lines = [f"{kernel!r}: {kernel.metadata.threads} threads, {kernel.metadata.shared} bytes of shared memory"]
    lines += [f"  {format_note(note)}" for note in kernel.notes]
    ledger = kernel.lowered.ledger if kernel.lowered else ()
    lines += [f"  {entry.memory} {entry.offset:>7} +{entry.size:<7} {entry.owner}" for entry in ledger]
    return "\n".join(lines) + "\n"


def format_note(note: Note) -> str:
    return f"{note.kind}: {note.text}" + (f" ({note.file}:{note.line})" if note.file else "")


def dump(directory: str, name: str, key: str, files: dict[str, str | bytes]) -> None:
    """Write a file for each suffix. The user asked for these, so a failure is reported."""
    stem = os.path.join(directory, f"{re.sub(r'[^A-Za-z0-9_]', '_', name)[:100]}-{key[:12]}")
    try:
        os.makedirs(directory, exist_ok=True)
        for suffix, content in files.items():
            with open(f"{stem}.{suffix}", "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        warn(f"cannot write to DESPINA_DUMP_DIR: {error}")
