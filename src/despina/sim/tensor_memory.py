"""A block's tensor memory: its allocations, its contents, and the order of the operations on it.

Every operation takes effect when it issues, and owns its cells until it completes. A cell is one column of 16 lanes,
the least that any operation touches, and a set of cells is an integer with a bit for each.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from despina.sim.block import Block, Unit
from despina.sim.errors import BadAddress, Deadlock, MissingWait, RaceError, UndefinedBehavior, UninitializedRead
from despina.sim.scalars import WARP, Array, poison
from despina.sim.shared_memory import Lease

LANES, COLUMNS = 128, 512
_CELL_LANES = 16
WAIT_FOR_COMMIT = "commit it to an mbarrier (tcgen05.commit) and wait on that first"
_WAIT_FOR = {
    "ld": "let its warp execute tcgen05.wait::ld first",
    "st": "let its warp execute tcgen05.wait::st first",
    "mma": WAIT_FOR_COMMIT,
    "cp": WAIT_FOR_COMMIT,
}


@dataclass(eq=False)
class Operation:
    """`name` is the instruction's, after `tcgen05`. `threads` issue it: one thread, or a warp."""

    name: str
    threads: Array
    reads: int = 0
    writes: int = 0
    chain: tuple[int, ...] = ()
    """Of a product, its accumulator and shape."""
    leases: list[Lease] = field(default_factory=list)
    pc: int = 0
    agent: int = 0
    issued: int = 0
    completed: int | None = None

    def is_queued_behind(self, earlier: Operation) -> bool:
        """Whether the tensor core keeps the two in the order of their issue.

        The manual promises that for a product after a copy, or after a product of the same accumulator and shape. A
        copy is taken to keep its place too: Triton copies new scales over those of a product that it has not awaited.
        """
        if self.name == earlier.name == "mma":
            return self.chain == earlier.chain
        return {self.name, earlier.name} <= {"mma", "cp"}


def split_address(address: int) -> tuple[int, int]:
    """The lane and the column."""
    return address >> 16, address & 0xFFFF


def _first_cell(cells: int) -> str:
    group, column = divmod((cells & -cells).bit_length() - 1, COLUMNS)
    return f"tensor-memory column {column} (lanes {group * _CELL_LANES}-{(group + 1) * _CELL_LANES - 1})"


class TensorMemory(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.data = np.full((LANES, COLUMNS), poison(32), np.uint32)
        self.highest_column = -1
        self.most_allocated = 0
        self.may_allocate = True
        self._allocations: dict[int, tuple[int, int]] = {}
        """By first column, the count of columns and the statement that allocated them."""
        self._latest_count = COLUMNS
        self._allocated_columns = 0
        self._initialized = 0
        self._operations: list[Operation] = []
        """Those that a later one could still race with."""
        self._in_flight: dict[tuple[bool, int], list[Operation]] = {}
        """In the order of issue, by whether a commit tracks them and by their first thread."""

    def allocate(self, count: int, thread: int) -> int:
        site = self.block.site
        if count not in (32, 64, 128, 256, 512):
            problem = f"Tensor memory cannot be allocated in {count} columns."
            raise site.error(UndefinedBehavior, problem, "ask for a power of two from 32 to 512", thread)
        if not self.may_allocate:
            problem = "The block allocates tensor memory after it has relinquished its permit."
            raise site.error(UndefinedBehavior, problem, "relinquish after the last allocation", thread)
        if count > self._latest_count:
            problem = f"An allocation of {count} columns follows one of {self._latest_count}, and they may not grow."
            raise site.error(UndefinedBehavior, problem, "allocate the largest first", thread)
        span = (1 << count) - 1
        start = next((at for at in range(0, COLUMNS, count) if not self._allocated_columns >> at & span), None)
        if start is None:
            held = self._allocated_columns.bit_count()
            problem = (
                f"Deadlock: the block holds {held} of {COLUMNS} tensor-memory columns, and waits for {count} more."
            )
            raise site.error(Deadlock, problem, "free some first, or use fewer", thread)
        self._allocations[start], self._latest_count = (count, site.pc), count
        self._allocated_columns |= span << start
        self.most_allocated = max(self.most_allocated, self._allocated_columns.bit_count())
        return start

    def free(self, address: int, count: int, threads: Array) -> None:
        if address not in self._allocations or self._allocations[address][0] != count:
            problem = f"There is no allocation of {count} columns at tensor-memory address {address:#x}."
            remedy = "free each allocation once, with the address and count that it was made with"
            raise self.block.site.error(UndefinedBehavior, problem, remedy, threads[0])
        columns = ((1 << count) - 1) << address
        cells = sum(columns << group * COLUMNS for group in range(LANES // _CELL_LANES))
        self._order(Operation("dealloc", threads, writes=cells))
        del self._allocations[address]
        self._allocated_columns &= ~columns
        self._initialized &= ~cells
        self.data[:, address : address + count] = poison(32)

    def finish(self) -> None:
        site = self.block.site
        for count, pc in self._allocations.values():
            problem = f"The block exits with {count} columns of tensor memory still allocated."
            remedy = "free them (tcgen05.dealloc) on every path to the exit"
            raise site.report(UndefinedBehavior, problem, remedy, [site.party("allocated by", pc)])

    def cells(self, lanes: Array, column: int, count: int, thread: int) -> int:
        """The cells of `count` columns in these lanes, which must have been allocated."""
        columns = ((1 << count) - 1) << column
        if stray := columns & ~self._allocated_columns:
            held = ", ".join(f"{start}-{start + size - 1}" for start, (size, _) in sorted(self._allocations.items()))
            problem = (
                f"Bad address: tensor-memory column {(stray & -stray).bit_length() - 1} is not allocated."
                f" The block has columns: {held or 'none'}."
            )
            raise self.block.site.error(BadAddress, problem, "correct the address, or allocate more columns", thread)
        self.highest_column = max(self.highest_column, column + count - 1)
        return sum(columns << group * COLUMNS for group in set((lanes // _CELL_LANES).tolist()))

    def begin(self, operation: Operation) -> None:
        """Check an operation against those before it, and give it its cells."""
        ordering, thread = self.block.ordering, int(operation.threads[0])
        self._order(operation)
        # A load only brings poison, which a kernel may go on to discard.
        if operation.name == "mma" and (unwritten := operation.reads & ~self._initialized):
            problem = f"Uninitialised read: nothing has written {_first_cell(unwritten)} yet."
            remedy = "write it first, or correct the address; start an accumulator with enable-input-d false"
            raise self.block.site.error(UninitializedRead, problem, remedy, thread)
        self._initialized |= operation.writes
        by_commit = operation.name in ("mma", "cp")
        operation.agent = (
            ordering.tensor_core_agent(thread) if by_commit else int(ordering.warp_agents(np.array(thread)))
        )
        operation.pc, operation.issued = self.block.site.pc, ordering.tick()
        self._operations.append(operation)
        self._in_flight.setdefault((by_commit, thread), []).append(operation)

    def wait(self, name: str, warp: int) -> None:
        """Complete a warp's loads, or its stores."""
        queue = self._in_flight.get((False, warp * WARP), [])
        for operation in queue:
            if operation.name == name:
                operation.completed = self.block.ordering.tick()
        queue[:] = [operation for operation in queue if operation.completed is None]

    def latest_issue(self, thread: int) -> Operation | None:
        """A thread's last product or copy, which a commit stands for along with all before it."""
        queue = self._in_flight.get((True, thread))
        return queue[-1] if queue else None

    def complete_through(self, last: Operation) -> int:
        """Complete a thread's products and copies up to `last`, and return the time at which that completed."""
        queue = self._in_flight[True, int(last.threads[0])]
        for operation in queue[: queue.index(last) + 1] if last.completed is None else []:
            if operation.completed is None:
                for lease in operation.leases:
                    self.block.shared.finish_read(lease)
                operation.completed = self.block.ordering.tick()
        # The newest stays, because a later commit must vouch for it even once it is complete.
        queue[:-1] = [operation for operation in queue[:-1] if operation.completed is None]
        assert last.completed is not None
        return last.completed

    def _order(self, operation: Operation) -> None:
        floor, remembered = self.block.ordering.floor, []
        for earlier in self._operations:
            if earlier.completed is not None and earlier.completed <= floor:
                continue
            if common := earlier.writes & (operation.reads | operation.writes) | earlier.reads & operation.writes:
                self._require_order(earlier, operation, common)
            # Whatever follows this operation follows what it overwrites, and the same reads by the same threads.
            repeats = earlier.name == operation.name and earlier.threads[0] == operation.threads[0]
            earlier.reads &= ~(
                operation.writes | (operation.reads if repeats and earlier.chain == operation.chain else 0)
            )
            earlier.writes &= ~operation.writes
            if earlier.reads or earlier.writes:
                remembered.append(earlier)
        self._operations = remembered

    def _require_order(self, earlier: Operation, operation: Operation, common: int) -> None:
        ordering, site, threads = self.block.ordering, self.block.site, operation.threads

        def follows(agent: int, time: int) -> bool:
            return bool(ordering.precedes(np.full(len(threads), agent), np.full(len(threads), time), threads).any())

        queued = operation.is_queued_behind(earlier)
        if queued and follows(int(earlier.threads[0]), earlier.issued):
            return
        if earlier.completed is not None and follows(earlier.agent, earlier.completed):
            return
        verb = "freed" if operation.name == "dealloc" else "written" if common & operation.writes else "read"
        other = site.party(
            f"{'written' if common & earlier.writes else 'read'} by {ordering.name(earlier.agent)}", earlier.pc
        )
        if earlier.completed is None and not queued:
            problem = f"Missing wait: {_first_cell(common)} is {verb} while a tcgen05.{earlier.name} owns it."
            raise site.error(MissingWait, problem, _WAIT_FOR[earlier.name], threads[0], other)
        problem = f"Race: {_first_cell(common)} is {verb} with nothing to order that after a tcgen05.{earlier.name}."
        remedy = "put a barrier or an mbarrier between the wait for that operation and this one"
        raise site.error(RaceError, problem, remedy, threads[0], other)
