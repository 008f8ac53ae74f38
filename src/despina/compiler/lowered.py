"""What the compiler hands to the launcher: PTX, and everything needed to launch it."""

from __future__ import annotations

from typing import Any, NamedTuple

from despina.core.tensor_map import TensorMap


class Note(NamedTuple):
    """A compiler's decision. `kind` is "declined", "emulated", "chosen", "spilled", or "fitted", which also warns."""

    kind: str
    text: str
    file: str = ""
    line: int = 0


class LedgerEntry(NamedTuple):
    """One owner of "shared" memory, in bytes, or of "tensor" memory, in columns.

    Entries overlap where their lifetimes do not. A ring of tiles grows with its `stages`.
    """

    owner: str
    offset: int
    size: int
    memory: str = "shared"
    stages: int = 1


class LoweredKernel(NamedTuple):
    """The parameter buffer holds, each at its natural alignment:

    1. the function's parameters (a boolean takes a byte);
    2. 128 bytes for each of `tensor_maps`, aligned to 64;
    3. where there are `assertions`, the address of four zeroed, host-visible uint32. One that fails stores its
       index plus one and the program id there, and traps;
    4. where `resident` is set, the three extents of the grid as uint32. The kernel is then persistent: it is launched
       on a line of `resident` blocks for each SM, or of one for each program if that is fewer.

    `guard` is an expression like those of `TensorMap`, which may also name the grid as `g0`, `g1` and `g2`. `disjoint`
    lists pairs of pointer parameters whose tensors must not overlap. The variant that is lowered with `noalias=False`
    has no such pairs, and the one with `guarded=False` has no guard either.
    """

    name: str
    ptx: str
    threads: int
    shared_bytes: int
    tensor_maps: tuple[TensorMap, ...] = ()
    guard: str = ""
    assertions: tuple[str, ...] = ()
    ledger: tuple[LedgerEntry, ...] = ()
    notes: tuple[Note, ...] = ()
    disjoint: tuple[tuple[int, int], ...] = ()
    resident: int = 0
    tensor_columns: int = 0
    # How many blocks an SM holds at once. Without a producer this rests on an estimate of their registers.
    blocks_per_sm: int = 1

    @staticmethod
    def from_json(fields: list[Any]) -> LoweredKernel:
        """The inverse of passing one through `json`, which writes tuples as lists."""
        kernel = LoweredKernel(*_tuples(fields))
        return kernel._replace(
            tensor_maps=tuple(TensorMap(*entry) for entry in kernel.tensor_maps),
            ledger=tuple(LedgerEntry(*entry) for entry in kernel.ledger),
            notes=tuple(Note(*entry) for entry in kernel.notes),
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
