"""What the code for one program is written with: its tiles, its tables of regions, and the places where it can end."""

from __future__ import annotations

from collections.abc import Sequence

from despina.ir import Function, Op, Value
from despina.ir.pointers import PointerOrigins
from despina.native.code import Code, Vector, constant
from despina.native.machine import Machine
from despina.native.records import Evidence, Frame, Launch, Layout, Site, Status
from despina.native.tiles import FRAME, Tiles

LAUNCH = Vector("%launch", "ptr")


def word(code: Code, record: Vector, number: int) -> Vector:
    """The address of a word of the launch or of the frame."""
    return code.offset(record, number, "i64")


class Context:
    """`descriptors` has the descriptor access that a load or a store was expanded from."""

    def __init__(self, function: Function, descriptors: dict[Op, Op], machine: Machine) -> None:
        self.code = Code()
        self.tiles = Tiles(self.code, machine)
        self.descriptors = descriptors
        self.origins = PointerOrigins(function)
        self._numbers = {op: number for number, op in enumerate(function.body.walk())}
        self.can_pause = any(op.name == "while" for op in self._numbers)
        self._first_table = Launch.ARGUMENTS + len(function.params)
        self._tables: dict[tuple[int, ...] | None, int] = {}
        self._written: set[int] = set()
        self._sites: list[Site] = []

    def layout(self) -> Layout:
        written = tuple(sorted(self._written))
        return Layout(self.tiles.frame_bytes, tuple(self._tables), written, tuple(self._sites), self.can_pause)

    def table(self, pointers: Value, writes: bool) -> Vector:
        """The regions that these pointers may reach."""
        number = self._tables.setdefault(self.origins.of(pointers), len(self._tables))
        if writes:
            self._written.add(number)
        return self.code.load(word(self.code, LAUNCH, self._first_table + number), "ptr")

    def get(self, field: int) -> Vector:
        return self.code.load(word(self.code, FRAME, field), "i64")

    def set(self, field: int, value: Vector) -> None:
        self.code.store(word(self.code, FRAME, field), self.code.resize(value, "i64"))

    def note_write(self, happened: Vector) -> None:
        self.set(Frame.WRITES, self.code.op("add", self.get(Frame.WRITES), self.code.resize(happened, "i64")))

    def leave(self, status: Status, op: Op, evidence: Sequence[Evidence] = ()) -> int:
        """Return to Python, and give the number of this site."""
        self._sites.append(Site(self._numbers[op], tuple(evidence)))
        self.set(Frame.SITE, constant(len(self._sites)))
        self.code.finish(constant(status))
        return len(self._sites)

    def fault(self, op: Op, operands: Sequence[Value]) -> None:
        """Leave the first operands of `op` in the frame, from which the interpreter works out the error."""
        tiles = self.tiles
        with tiles.temporaries():
            buffers = [tiles.fill(tiles.allocate(operand.type), operand) for operand in operands]
            self.leave(Status.FAULTED, op, [Evidence(at, buffer.offset, -1) for at, buffer in enumerate(buffers)])
