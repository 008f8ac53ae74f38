"""What the compiler hands to the launcher: PTX, and everything needed to launch it."""

from __future__ import annotations

from typing import Any, NamedTuple

from despina.compiler.hidden_parameters import HiddenParameter, hidden_parameters
from despina.core.overlap import Separation
from despina.core.tensor_map import TensorMap

# An int32 offset is trusted this many elements from zero. The other half of its range is left for the indices that
# overhang a tensor's edge, and for a tile's spread.
NARROW_REACH = 1 << 30

# Several for each SM of any card.
MIN_PACKED_BLOCKS = 1024


class Note(NamedTuple):
    """A compiler's decision. `kind` is "declined", "emulated", "chosen", "spilled", or "fitted", which also warns."""

    kind: str
    text: str
    file: str = ""
    line: int = 0


class LedgerEntry(NamedTuple):
    """One owner of "shared" memory, in bytes, or of "tensor" memory, in columns.

    Entries overlap where their lifetimes do not. A ring buffer grows with its `stages`.
    """

    owner: str
    offset: int
    size: int
    memory: str = "shared"
    stages: int = 1


class SizeCheck(NamedTuple):
    """When a launch needs the kernel with 64-bit offsets.

    It does if the storage behind a pointer parameter in `limits` has that many bytes or more, unless the expression
    `shortcut` shows that no offset can overflow.
    """

    limits: tuple[tuple[int, int], ...] = ()
    shortcut: str = ""

    @property
    def small(self) -> list[int]:
        """The parameters that are small in every launch that passes."""
        return [] if self.shortcut else [index for index, _ in self.limits]


class LoweredKernel(NamedTuple):
    """The parameter buffer holds the function's parameters and then `hidden_parameters`, each at its natural
    alignment. A boolean takes a byte.

    Where `resident` is set the kernel is persistent: it is launched on a line of `resident` blocks for each SM, or of
    one for each program if that is fewer.

    `guard` is an expression like those of `TensorMap`, which may also name the grid as `g0`, `g1` and `g2`. The
    variant that is lowered with `guarded=False` has none. `separations` are what it assumes of its arguments' memory.
    A variant makes none of the assumptions that its `overlaps` deny.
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
    separations: tuple[Separation, ...] = ()
    resident: int = 0
    tensor_columns: int = 0
    # How many blocks an SM holds at once. Without a producer this rests on an estimate of their registers.
    blocks_per_sm: int = 1
    size_check: SizeCheck = SizeCheck()
    # The most programs that one block can run side by side, each on `threads` of its own.
    packing: int = 1

    def blocks_for(self, x: int, y: int, z: int) -> tuple[int, int, int, int]:
        """The grid of blocks for a grid of programs, and a block's threads. Blocks stay many enough to share out."""
        programs = min(self.packing, x & -x)
        while programs > 1 and x * y * z < programs * MIN_PACKED_BLOCKS:
            programs //= 2
        return x // programs, y, z, programs * self.threads

    @property
    def hidden_parameters(self) -> list[HiddenParameter]:
        return hidden_parameters(len(self.tensor_maps), bool(self.assertions), bool(self.resident))

    @staticmethod
    def from_json(fields: list[Any]) -> LoweredKernel:
        """The inverse of passing one through `json`, which writes tuples as lists."""
        kernel = LoweredKernel(*_tuples(fields))
        return kernel._replace(
            tensor_maps=tuple(TensorMap(*entry) for entry in kernel.tensor_maps),
            separations=tuple(Separation(*entry) for entry in kernel.separations),
            ledger=tuple(LedgerEntry(*entry) for entry in kernel.ledger),
            notes=tuple(Note(*entry) for entry in kernel.notes),
            size_check=SizeCheck(*kernel.size_check),
        )


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
