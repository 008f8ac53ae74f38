"""Runs programs that have little to do on fewer threads, and several of them in one block.

Every warp repeats a program's scalar arithmetic, and an H100 starts only about 1.6 blocks in a nanosecond, in which its
memory could move 2 KB. So a kernel whose programs take 128 elements each is slow for two reasons, and gets two cures:

    as written      131072 blocks of 4 warps; each thread loads 2 bytes
    fewer warps     131072 blocks of 1 warp; each thread loads 8 bytes
    packed           16384 blocks of 8 warps, each of which is a program

The first is settled here, whatever the grid, so that the order of a sum does not depend on it. For the second the
kernel only reads its block's size, and each launch chooses that (`LoweredKernel.blocks_for`).
"""

from __future__ import annotations

import re

from despina.compiler.notes import Notes
from despina.compiler.schedule.placement import Schedule
from despina.core.options import CompileOptions
from despina.core.targets import WARP_SIZE
from despina.ir import DESCRIPTOR_ACCESSES, DOTS, ELEMENTWISE, LOOPS, POINTER_ACCESSES, Function, Op, constant_of
from despina.ir.table import pointee
from despina.layout.registers import VECTOR_BYTES

_MAX_ELEMENTS, _MAX_REDUCED_ELEMENTS = 8, 16
_SCHEDULERS = 4
# What a thread may take on in addition, in instructions. A grid too small to fill the card waits for them.
_MAX_ADDED_WORK = 128
_DIVISION_WORK = 8
# A program that moves more than this takes longer than a block does to start.
_SMALL_PROGRAM_BYTES = 8192
_PACKED_THREADS = 256
_NAMES_THREADS = re.compile(r"%[a-z]|bar|shfl|vote|redux|match")


def _is_straight(function: Function) -> bool:
    """Whether it is one of many programs that each run through once, and do not care which threads run them."""
    ops = list(function.body.walk())
    if any(op.name in (*LOOPS, *DOTS, *DESCRIPTOR_ACCESSES, "print", "assert") for op in ops):
        return False
    if any(op.name == "asm" and _NAMES_THREADS.search(op.attrs["text"]) for op in ops):
        return False
    return any(op.name == "program_id" for op in ops)


def _bytes_moved(access: Op) -> int:
    return access.operands[0].type.size * pointee(access.operands[0].dtype).bytes


def _instructions(op: Op) -> int:
    """For one element, roughly. No instruction divides integers."""
    if op.name in ("div", "rem") and constant_of(op.operands[1]) is None:
        return _DIVISION_WORK * max(1, op.result.dtype.bytes // 4)
    return 1


def with_fewer_warps(function: Function, options: CompileOptions, notes: Notes) -> CompileOptions:
    """Halves `num_warps` until each thread has a whole vector to load or store, or two where warps have to combine."""
    if options.exact_warps or not _is_straight(function):
        return options
    ops = list(function.body.walk())
    widest = max((_bytes_moved(op) for op in ops if op.name in POINTER_ACCESSES), default=0)
    largest = max(result.type.size for op in ops for result in op.results)
    # Addresses are not computed element by element.
    arithmetic = [op for op in ops if op.name in ELEMENTWISE and op.name != "addptr"]

    def work(threads: int) -> int:
        return sum(_instructions(op) * max(1, op.result.type.size // threads) for op in arithmetic)

    threads = asked = options.num_warps * WARP_SIZE
    while threads > WARP_SIZE and widest < VECTOR_BYTES * threads and largest <= _MAX_ELEMENTS * threads // 2:
        if work(threads // 2) - work(asked) > _MAX_ADDED_WORK:
            break
        threads //= 2
    if any(op.name in ("reduce", "scan") for op in ops):
        # Each warp repeats all that follows the step across lanes. An SM issues for four warps at a time anyway.
        while threads > _SCHEDULERS * WARP_SIZE and largest <= _MAX_REDUCED_ELEMENTS * threads // 2:
            threads //= 2
    if threads < asked:
        notes.add("chosen", f"a program runs on {threads} threads, since its tiles are too small for {asked}")
    return options._replace(num_warps=threads // WARP_SIZE)


def packing_limit(schedule: Schedule, options: CompileOptions, notes: Notes) -> int:
    """The most programs that a block may hold. They can share neither its memory nor its barrier."""
    function, threads = schedule.function, schedule.consumers.layouts.threads
    if options.exact_warps or threads >= _PACKED_THREADS or not _is_straight(function):
        return 1
    ops = list(function.body.walk())
    moved = sum(_bytes_moved(op) for op in ops if op.name in POINTER_ACCESSES and "edge" not in op.attrs)
    if moved > _SMALL_PROGRAM_BYTES:
        return 1
    if schedule.shared_bytes or (threads > WARP_SIZE and any(op.name == "barrier" for op in ops)):
        notes.add("declined", "these small programs do not share blocks: each needs shared memory or a barrier")
        return 1
    notes.add("chosen", f"in a large grid, up to {_PACKED_THREADS // threads} programs share a block")
    return _PACKED_THREADS // threads
