"""Which parameters a kernel may read through, and which it may write through."""

from __future__ import annotations

from typing import NamedTuple

from despina.ir import Effect, Function, Op, effects_of
from despina.ir.pointers import ACCESSES, PointerOrigins


class Accesses(NamedTuple):
    """Indices of parameters. None stands for a pointer that was loaded from memory or made from an integer."""

    read: frozenset[int | None]
    written: frozenset[int | None]


def accesses_of(function: Function) -> Accesses:
    pointer_origins = PointerOrigins(function)
    read: set[int | None] = set()
    written: set[int | None] = set()
    for op in function.body.walk():
        if op.name in ACCESSES:
            pointers, reads, writes = op.operands[:1], not _is(op, "store"), not _is(op, "load")
        elif op.name == "asm" and effects_of(op) & Effect.WRITES:
            # Inline assembly may do anything with a pointer that it is given.
            pointers, reads, writes = tuple(value for value in op.operands if value.dtype.kind == "pointer"), True, True
        else:
            continue
        for pointer in pointers:
            origins = pointer_origins.of(pointer) or (None,)
            read.update(origins if reads else ())
            written.update(origins if writes else ())
    return Accesses(frozenset(read), frozenset(written))


def _is(op: Op, kind: str) -> bool:
    return op.name in (kind, f"{kind}_window")
