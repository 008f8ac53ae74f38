"""Inline PTX: the text is wrapped in a small kernel, which the simulator runs with a thread for each pack."""

from __future__ import annotations

import functools
import re
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from despina.core.dtypes import DType
from despina.core.errors import DespinaError, KernelError
from despina.core.integers import cdiv
from despina.interp.formats import Array, bits_of, storage
from despina.interp.frame import Frame
from despina.ir import Op

_REGISTER_TYPES = {"b": "pred", "c": "b16", "h": "b16", "r": "b32", "f": "f32", "l": "b64", "d": "f64", "n": "b32"}
# The table through which values pass has a row for each register and a column for each thread.
_CELL_BYTES = 8
_GRID_REGISTERS = [f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"]
# Text that may change memory or read a clock can end a loop that otherwise looks stuck.
_MAKES_PROGRESS = re.compile(r"\b(st|atom|red|cp|multimem)\.|%(clock|globaltimer)")

_KERNEL = """\
.version 8.7
.target sm_100a
.address_size 64
.visible .entry inline_ptx(.param .u64 table, {grid_parameters})
{{
.reg .b32 %wrapper_thread, %wrapper_block, %wrapper_flag, %wrapper_grid<6>;
.reg .b64 %wrapper_column, %wrapper_offset;
{declarations}
ld.param.u64 %wrapper_column, [table];
mov.u32 %wrapper_thread, %tid.x;
mov.u32 %wrapper_block, %ctaid.x;
mad.lo.u32 %wrapper_thread, %wrapper_block, {threads}, %wrapper_thread;
mul.wide.u32 %wrapper_offset, %wrapper_thread, {cell_bytes};
add.u64 %wrapper_column, %wrapper_column, %wrapper_offset;
{loads}
{{
{text}
}}
{stores}
ret;
}}
"""


def _elements_per_register(dtype: DType, pack: int) -> int:
    return min(pack, max(1, 4 // dtype.bytes))


class InlinePtx:
    """One `asm` operation. As on a GPU, every thread runs the text, and a small tile is replicated among them."""

    def __init__(self, op: Op, num_warps: int) -> None:
        self.op, self.threads, self.pack = op, 32 * num_warps, op.attrs["pack"]
        constraints = [part.strip() for part in op.attrs["constraints"].split(",")]
        self.constraints = tuple(part for part in constraints if part and not part.startswith("~"))
        self.outputs = sum(part.startswith(("=", "+")) for part in self.constraints)
        self.makes_progress = bool(_MAKES_PROGRESS.search(op.attrs["text"]))

    def step(self, frame: Frame) -> None:
        frame.values.update(zip(self.op.results, self.run(frame, frame.read(self.op.operands))))

    def run(self, frame: Frame, operands: Sequence[Array]) -> list[Array]:
        operands = np.broadcast_arrays(*operands)
        shape, count = (operands[0].shape, operands[0].size) if operands else ((), 1)
        blocks = cdiv(count, self.pack * self.threads)
        columns = blocks * self.threads
        rows = [np.zeros(columns, np.uint64)] * self.outputs
        for value, values in zip(self.op.operands, operands):
            packs = np.resize(bits_of(values), (columns, self.pack))
            registers = packs.view(f"u{value.dtype.bytes * _elements_per_register(value.dtype, self.pack)}")
            rows += list(registers.T.astype(np.uint64))
        widths = [self.pack // _elements_per_register(result.dtype, self.pack) for result in self.op.results]
        if len(rows) != len(self.constraints) or self.outputs not in (0, sum(widths)):
            raise KernelError(
                f"this inline PTX has {self.outputs} output and {len(self.constraints) - self.outputs} input "
                f"constraints, and its types need {sum(widths)} and {len(rows) - self.outputs} with pack={self.pack}",
                "give one constraint for each register; elements narrower than 32 bits share one",
                self.op.location,
            )
        table = np.array(rows or [np.zeros(columns, np.uint64)], np.uint64)
        self._simulate(frame, table, blocks)
        outputs = table if self.outputs else np.zeros((sum(widths), columns), np.uint64)
        results = []
        for result, block in zip(self.op.results, np.split(outputs, np.cumsum(widths))):
            register = f"u{result.dtype.bytes * _elements_per_register(result.dtype, self.pack)}"
            elements = np.ascontiguousarray(block.T, register).view(f"u{result.dtype.bytes}").ravel()[:count]
            typed = elements & 1 == 1 if result.dtype.kind == "bool" else elements.view(storage(result.dtype))
            results.append(typed.reshape(shape))
        return results

    def _simulate(self, frame: Frame, table: Array, blocks: int) -> None:
        from despina import sim

        regions = [sim.Region(*region) for region in frame.memory.regions]
        regions.append(sim.Region("the operands of inline PTX", table.ctypes.data, table.nbytes))
        parameters = struct.pack("<Q6I", table.ctypes.data, *frame.program_id, *frame.grid)
        try:
            program = _program(self.op.attrs["text"], self.constraints, self.threads, table.strides[0])
            sim.launch(program, (blocks, 1, 1), self.threads, 0, parameters, regions)
        except DespinaError as error:
            message = f"inline PTX failed in program {frame.program_id}: {error}"
            raise KernelError(message, location=self.op.location) from None
        frame.memory.version += self.makes_progress


@functools.lru_cache(maxsize=256)
def _program(text: str, constraints: tuple[str, ...], threads: int, row_bytes: int) -> Any:
    from despina import sim

    declarations, stores = [], []
    loads = [f"ld.param.u32 %wrapper_grid{index}, [grid{index}];" for index in range(len(_GRID_REGISTERS))]
    # An input whose constraint is a number shares the register of that output.
    owners = [int(constraint) if constraint.isdigit() else row for row, constraint in enumerate(constraints)]
    for row, owner in enumerate(owners):
        letter = constraints[owner].lstrip("=+&")
        if letter not in _REGISTER_TYPES:
            raise KernelError(f"{constraints[row]!r} is not a constraint; choose from {', '.join(_REGISTER_TYPES)}")
        kind, register, cell = _REGISTER_TYPES[letter], f"%operand{owner}", f"[%wrapper_column+{row * row_bytes}]"
        if owner == row:
            declarations.append(f".reg .{kind} {register};")
        load, store = f"ld.global.{kind} {register}, {cell};", f"st.global.{kind} {cell}, {register};"
        if kind == "pred":
            load = f"ld.global.b32 %wrapper_flag, {cell};\nsetp.ne.b32 {register}, %wrapper_flag, 0;"
            store = f"selp.b32 %wrapper_flag, 1, 0, {register};\nst.global.b32 {cell}, %wrapper_flag;"
        # Outputs are loaded too, as zeros, because text that is run only for its effect leaves them unwritten.
        loads.append(load)
        if constraints[row].startswith(("=", "+")):
            stores.append(store)

    def operand(match: re.Match[str]) -> str:
        number = int(match[1] or match[2])
        if number >= len(owners):
            raise KernelError(f"the text uses ${number}, and there are only {len(owners)} constraints")
        return f"%operand{owners[number]}"

    pieces = [re.sub(r"\$(?:(\d+)|\{(\d+)(?::\w+)?\})", operand, piece) for piece in text.split("$$")]
    text = "$".join(pieces).replace("${:uid}", "0")
    for index, name in enumerate(_GRID_REGISTERS):
        text = text.replace(name, f"%wrapper_grid{index}")
    return sim.load(
        _KERNEL.format(
            grid_parameters=", ".join(f".param .u32 grid{index}" for index in range(len(_GRID_REGISTERS))),
            declarations="\n".join(declarations),
            threads=threads,
            cell_bytes=_CELL_BYTES,
            loads="\n".join(loads),
            text=text,
            stores="\n".join(stores),
        )
    )
