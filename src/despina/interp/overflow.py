"""Finds signed 32-bit offsets that overflow on their way to an address.

Values wrap as usual. Beside a value that has wrapped, the frame keeps the difference from what 64-bit arithmetic would
have given, so an overflow that cancels out, or that is masked off, is no error.
"""

from __future__ import annotations

import numpy as np

from despina.core import dtypes
from despina.interp.dataflow import LINEAR
from despina.interp.elementwise import Compute
from despina.interp.errors import OffsetOverflowError
from despina.interp.formats import Array
from despina.interp.frame import Frame, Overflow, Step
from despina.ir import Op


def watched_step(op: Op, compute: Compute) -> Step:
    """Runs a pure operation whose result is on its way to an address."""
    may_overflow = op.name in LINEAR and op.result.dtype is dtypes.int32
    operands, results, single = op.operands, op.results, len(op.results) == 1

    def step(frame: Frame) -> None:
        arguments = frame.read(operands)
        computed = compute(*arguments)
        frame.values.update(zip(results, (computed,) if single else computed))
        if frame.overflows or (may_overflow and (compute(*map(_wide, arguments)) != computed).any()):
            _record(op, compute, frame, may_overflow)

    return step


def _wide(values: Array) -> Array:
    return values.astype(np.int64)


def _record(op: Op, compute: Compute, frame: Frame, may_overflow: bool) -> None:
    inherited = [frame.overflows.get(operand) for operand in op.operands]
    origin = next((overflow.origin for overflow in inherited if overflow), op)
    if origin is op and not may_overflow and not any(inherited):
        for result in op.results:
            frame.set_overflow(result, None)
        return
    exact = []
    for values, overflow in zip(frame.read(op.operands), inherited):
        wide = _wide(values) if values.dtype == np.int32 else values
        exact.append(wide + overflow.lost if overflow else wide)
    computed = compute(*exact)
    for result, values in zip(op.results, (computed,) if len(op.results) == 1 else computed):
        frame.set_overflow(result, Overflow(values - frame.values[result], origin))


def check_addresses(access: Op, frame: Frame, mask: Array) -> None:
    overflow = frame.overflows.get(access.operands[0])
    if overflow is None or not (affected := (overflow.lost != 0) & mask).any():
        return
    element = [int(index) for index in np.unravel_index(np.argmax(affected), np.shape(affected))]
    line = f" on line {access.location.line}" if access.location else ""
    raise OffsetOverflowError(
        f"a signed 32-bit offset overflowed in program {frame.program_id}, and the {access.name}{line} uses it"
        + (f" for element {element} of its tile" if element else ""),
        "compute the offset in 64 bits: cast an operand with `.to(tl.int64)` before this operation",
        overflow.origin.location,
    )
