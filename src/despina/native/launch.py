"""Runs the programs of a launch on threads, and raises the interpreter's error for a fault."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import numpy as np

from despina.core.errors import InternalError
from despina.core.options import CompileOptions
from despina.interp import frame as interpreted
from despina.interp.formats import Array, scalar, storage
from despina.interp.interpreter import take_turns
from despina.interp.memory import Memory, Region, Window
from despina.interp.steps import Translator, run
from despina.ir import Function, Op, Value
from despina.native import llvm, support
from despina.native.program import ENTRY, prepare
from despina.native.records import Evidence, Frame, Launch, Layout, Status, Table
from despina.native.tiles import CACHE_LINE

# A thread takes its share in about this many batches, so that one that is slowed holds up little.
_BATCHES_PER_THREAD = 16
# A loop keeps its thread for this many pauses, if it makes progress or another thread may end its wait. After that it
# is set aside with its frame, and the thread starts the next program.
_PATIENCE = 64
_MAX_THREADS = 1024


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "despina")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Support:
    """The support library, loaded."""

    def __init__(self, image: bytes) -> None:
        functions = {name: getattr(ctypes.pythonapi, name) for name in support.PYTHON_FUNCTIONS}
        imports = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
        self._library = llvm.link(image, imports, support.FUNCTIONS)
        self.addresses = {name: self._library[name] for name in support.FUNCTIONS}
        self.run = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 3)(self.addresses["despina_run"])


class _Frame:
    """The scratch memory of one running program."""

    def __init__(self, nbytes: int) -> None:
        room = np.empty(nbytes + CACHE_LINE, np.uint8)
        self.bytes = room[-room.ctypes.data % CACHE_LINE :]
        self.address = self.bytes.ctypes.data
        self.words = (ctypes.c_int64 * Frame.TILES).from_address(self.address)
        self.words[:] = [0] * Frame.TILES
        self.words[Frame.FUEL] = support.FUEL

    @property
    def program_id(self) -> interpreted.Coordinates:
        x, y, z = self.words[Frame.PROGRAM_ID : Frame.PROGRAM_ID + 3]
        return x, y, z


class Executable:
    """A function that is compiled and loaded. A launch keeps its state to itself, so threads may share one of these."""

    def __init__(self, function: Function, image: bytes, layout: Layout, library: Support) -> None:
        self.function, self.layout, self.support = function, layout, library
        self._library = llvm.link(image, library.addresses, [ENTRY])
        self.entry = self._library[ENTRY]

    @functools.cached_property
    def prepared(self) -> tuple[Function, list[Op]]:
        """The function that was compiled, and the operation that each of its own stands for."""
        function, descriptors = prepare(self.function)
        return function, [descriptors.get(op, op) for op in function.body.walk()]

    def launch(
        self, grid: interpreted.Coordinates, arguments: Sequence[Any], regions: Sequence[Region], threads: int = 1
    ) -> None:
        """As `Interpreter.launch`."""
        _Launch(self, grid, Memory(regions, self.function.params, arguments)).run(min(threads, math.prod(grid)))


class _CheckedOnly(Memory):
    def locate(self, addresses: Array, size: int, origins: tuple[int, ...] | None) -> list[Window]:
        super().locate(addresses, size, origins)
        raise InternalError("compiled code refused an access that the interpreter permits")


class _Launch:
    def __init__(self, executable: Executable, grid: interpreted.Coordinates, memory: Memory) -> None:
        self._executable, self._grid, self._memory = executable, grid, memory
        self._faulted: list[_Frame] = []
        self._paused: list[_Frame] = []
        reaches = [memory.permitted(origins) for origins in executable.layout.origins]
        written = [region for number in executable.layout.written for region in reaches[number]]
        tables = [_table(regions, written) for regions in reaches]
        words = [0] * Launch.ARGUMENTS
        words[Launch.LIMIT] = min(math.prod(grid), 2**63)
        words[Launch.GRID : Launch.GRID + 3] = grid
        for param, number in zip(memory.params, memory.arguments):
            is_float = param.dtype.kind == "float"
            words.append(int.from_bytes(scalar(number, param.dtype).tobytes(), "little") if is_float else int(number))
        self._words = (ctypes.c_uint64 * (len(words) + len(tables)))(*words, *map(ctypes.addressof, tables))
        self._tables = tables

    def run(self, threads: int) -> None:
        # A program that pauses leaves its thread, and would take the rest of a batch with it.
        share = self._words[Launch.LIMIT] // (threads * _BATCHES_PER_THREAD)
        self._words[Launch.BATCH] = 1 if self._executable.layout.can_pause else max(share, 1)
        if threads > 1:
            self._work_together(threads)
        else:
            self._work(has_company=False)
        if self._faulted:
            self._raise(min(self._faulted, key=lambda frame: frame.words[Frame.PROGRAM]))
        if self._paused:
            self._paused.sort(key=lambda frame: frame.words[Frame.PROGRAM])
            take_turns({frame.program_id: self._turns(frame) for frame in self._paused}, self._memory)

    def _work_together(self, threads: int) -> None:
        """However this ends, no thread touches the arguments afterwards."""
        helpers: list[Future[None]] = []
        working = [threading.Lock() for _ in range(threads - 1)]

        def assist(lock: threading.Lock) -> None:
            with lock:
                self._work()

        try:
            # No thread can be started once Python has begun to exit.
            if threading.main_thread().is_alive():
                helpers += (_pool().submit(assist, lock) for lock in working)
            self._work()
            for helper in helpers:
                if not helper.cancel():
                    helper.result()
        except BaseException:
            self._words[Launch.LIMIT], self._words[Launch.STOP] = 0, 1
            while working:
                # A second Ctrl-C must not end this wait.
                with contextlib.suppress(KeyboardInterrupt), working[-1]:
                    working.pop()
            raise

    def _call(self, frame: _Frame) -> int:
        return int(self._executable.support.run(self._executable.entry, self._words, frame.address))

    def _work(self, has_company: bool = True) -> None:
        """Run programs until all have been started."""
        frame = _Frame(self._executable.layout.frame_bytes)
        while (status := self._call(frame)) == Status.PAUSED:
            for _ in range(_PATIENCE):
                may_end = has_company or not frame.words[Frame.STUCK]
                if status == Status.PAUSED and may_end and not self._words[Launch.STOP]:
                    status = self._call(frame)
            if status == Status.PAUSED:
                self._paused.append(frame)
                frame = _Frame(self._executable.layout.frame_bytes)
            elif status == Status.DONE:
                frame.words[Frame.SITE] = 0
            else:
                break
        if status == Status.FAULTED:
            self._faulted.append(frame)

    def _turns(self, frame: _Frame) -> Iterator[interpreted.Pause]:
        while True:
            writes = frame.words[Frame.WRITES]
            status = self._call(frame)
            self._memory.version += frame.words[Frame.WRITES] - writes
            if status == Status.FAULTED:
                self._raise(frame)
            if status != Status.PAUSED:
                return
            yield interpreted.Pause(self._site(frame)[0], bool(frame.words[Frame.STUCK]))

    def _site(self, frame: _Frame) -> tuple[Op, Sequence[Evidence]]:
        site = self._executable.layout.sites[frame.words[Frame.SITE] - 1]
        return self._executable.prepared[1][site.op], site.evidence

    def _raise(self, frame: _Frame) -> NoReturn:
        """Have the interpreter run the faulting operation on the operands that the program left."""
        op, evidence = self._site(frame)
        values = {operand: np.zeros(operand.shape, storage(operand.dtype)) for operand in op.operands}
        for position, offset, axis in evidence:
            values[op.operands[position]] = _read_tile(frame, op.operands[position], offset, axis)
        memory = _CheckedOnly(self._memory.regions, self._memory.params, self._memory.arguments)
        step = Translator(self._executable.prepared[0], CompileOptions()).step(op)
        with np.errstate(all="ignore"):
            next(run([step], interpreted.Frame(frame.program_id, self._grid, memory, values)), None)
        raise InternalError(f"compiled code found a fault in `{op.name}` that the interpreter does not")


def _table(regions: Sequence[Region], written: Sequence[Region]) -> Any:
    ends = [end for region in regions for end in (region.address, region.address + region.nbytes)] or [0, 0]
    lowest, highest = min(ends), max(ends)
    is_written = any(region.address < highest and lowest < region.address + region.nbytes for region in written)
    return (ctypes.c_int64 * (Table.PAIRS + len(ends)))(len(ends) // 2, not is_written, *ends)


def _read_tile(frame: _Frame, value: Value, offset: int, axis: int) -> Array:
    elements = frame.bytes[offset : offset + value.type.size * value.dtype.bytes].view(storage(value.dtype))
    if not value.shape:
        return elements[0]
    others = list(value.shape)
    fastest = others.pop(axis)
    return np.moveaxis(elements.reshape(*others, fastest), -1, axis)
