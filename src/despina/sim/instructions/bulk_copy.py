"""`cp.async.bulk` and `cp.reduce.async.bulk`: the tensor memory accelerator, with and without a tensor map."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from despina.sim import spaces
from despina.sim.access_log import Kind
from despina.sim.block import Block, Unit
from despina.sim.copy_groups import CopyGroups
from despina.sim.decoding import Builder, Opcode, decodes, no_effect
from despina.sim.errors import BadAddress, InvalidPtx, MissingWait, UndefinedBehavior
from despina.sim.global_memory import ROW, check_alignment
from despina.sim.global_races import Access
from despina.sim.instructions.async_copy import Source
from despina.sim.instructions.atomic import OPERAND_TYPES, Combine, combiner
from despina.sim.instructions.control import without_operands
from despina.sim.instructions.mbarrier import Deferred, each_mbarrier
from despina.sim.instructions.memory import policy_operands
from despina.sim.operands import Address, Operands
from despina.sim.pending_stores import Claim, PendingStores
from despina.sim.scalars import S32, SCALARS, U32, Array, Mask
from despina.sim.shared_memory import Lease
from despina.sim.signals import Step
from despina.sim.site import name_thread
from despina.sim.targets import is_blackwell
from despina.sim.tensor_map import LARGE_TENSOR_BYTES, TENSOR_MAP_BYTES, TensorMap, decode_tensor_map, swizzle

_REDUCTIONS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
_WAIT_FOR_READ = "commit the store and wait for it (cp.async.bulk.wait_group.read), with a barrier after that"
_NAN_FILL = 0x7FF7
"""Repeated, this is a NaN in every float format that a tensor map has."""


@dataclass
class _Transfer:
    """The 16-byte shared rows of one copy, and in the same order its pieces of global memory."""

    shared: Array
    addresses: Array
    inside: Array
    piece_bytes: int
    element_type: str
    nan_fill: bool = False
    row_bytes: int = 16
    """How much of each shared row is written. The padding after four-bit elements is not."""


Planner = Callable[[Block, Array], _Transfer]
"""Finds the transfer that one thread, given as a mask, asks for."""


@dataclass(eq=False)
class _Store:
    lease: Lease | None
    claim: Claim | None
    write: Callable[[], object]


class _Stores(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.groups: CopyGroups[_Store] = CopyGroups(block.size)

    def wait(self, flags: Array, allowed: int, only_read: bool) -> None:
        for issue, chosen in self.groups.due(flags, allowed):
            if issue.copy.lease:
                self.block.shared.finish_read(issue.copy.lease)
                issue.copy.lease = None
            if not only_read:
                self._land(issue.copy)
                issue.in_flight = ~chosen
        self.groups.drop_completed()

    def finish(self) -> None:
        """A store may outlive its block, but the shared memory that it reads does not."""
        site = self.block.site
        for issue in self.groups.issues:
            if lease := issue.copy.lease:
                problem = "Missing wait: the block exits while a bulk store is reading its shared memory."
                remedy = "commit the store and wait for it (cp.async.bulk.wait_group.read 0) before exiting"
                party = site.party(f"issued by {name_thread(lease.agent)}", lease.pc)
                raise site.report(MissingWait, problem, remedy, [party])
            self._land(issue.copy)

    def _land(self, store: _Store) -> None:
        if store.claim:
            self.block.unit(PendingStores).claims.remove(store.claim)
            store.write()


def _linear(operands: Operands, shared: Address, text: str, size_text: str, element_type: str) -> Planner:
    other, size = operands.address(text, "global"), operands.source(size_text, U32)

    def plan(block: Block, alone: Array) -> _Transfer:
        nbytes = int(block.values[size][alone][0])
        if nbytes % 16 or not 0 < nbytes <= block.shared.size:
            problem = f"A bulk copy of {nbytes} bytes is not a positive multiple of 16 that fits in shared memory."
            raise block.site.error(UndefinedBehavior, problem, "correct its size", int(alone.argmax()))
        offsets = np.arange(0, nbytes, 16)
        addresses, inside = other.evaluate(block, alone) + offsets, np.ones(len(offsets), bool)
        return _Transfer(shared.evaluate(block, alone) + offsets, addresses, inside, 16, element_type)

    return plan


def _tiled(operands: Operands, shared: Address, text: str, rank: int, stores: bool, four_rows: bool) -> Planner:
    """With `four_rows`, the coordinates are a column and four rows, whose boxes follow each other in shared memory."""
    match = re.fullmatch(r"\[([^,]+),(.+)\]", text)
    if match is None:
        raise InvalidPtx(f"The operand {text} must be [tensor map, {{coordinates}}].")
    place = operands.address(f"[{match[1]}]", "generic")
    coordinates = [operands.source(each, S32) for each in operands.vector(match[2], 5 if four_rows else rank)]

    def plan(block: Block, alone: Array) -> _Transfer:
        site, thread = block.site, int(alone.argmax())
        tensor = _read_tensor_map(block, place, alone, rank)
        _check_large_tensor_bit(block, tensor, thread)
        corner = [int(block.values[slot].view(np.int32)[thread]) for slot in coordinates]
        start = shared.evaluate(block, alone)
        check_alignment(site, "shared", start, np.array([thread]), 128)
        if corner[0] * tensor.element_bytes % 16:
            problem = f"Misaligned address: the box starts at {corner}, and its rows must start on 16 bytes."
            raise site.error(BadAddress, problem, "align the innermost coordinate, or use ordinary accesses", thread)
        if tensor.padded and (stores or corner[0] % 128):
            problem = f"Padded four-bit elements can only be loaded, from a multiple of 128. The box is at {corner}."
            raise site.error(UndefinedBehavior, problem, "use a tensor map of bytes", thread)
        if stores and min(corner) < 0:
            problem = f"Bad address: the box of a store starts at {corner}, and no coordinate may be negative."
            raise site.error(BadAddress, problem, "use ordinary stores for this box", thread)
        if four_rows and tensor.box[1] != 1:
            problem = f"A gather or scatter needs a tensor map whose box has one row, and this has {tensor.box[1]}."
            raise site.error(UndefinedBehavior, problem, "encode the map with a box of one row", thread)
        corners = [[corner[0], row] for row in corner[1:]] if four_rows else [corner]
        addresses, inside = (np.concatenate(parts) for parts in zip(*map(tensor.locate, corners)))
        if not (inside.all() or block.memory.contains(tensor.address)):
            # An H100 faults here, even if every element that is inside the tensor is in mapped memory.
            problem = (
                f"Bad address: the box at {corner} reaches outside its tensor, and the tensor map's base address"
                f" {tensor.address:#x} is not inside any argument."
            )
            raise site.error(BadAddress, problem, "base the map on memory that exists", thread)
        row_bytes = 8 if tensor.padded else 16
        rows = swizzle(start + 16 * np.arange(len(addresses) * tensor.piece_bytes // row_bytes), tensor.swizzle_bytes)
        return _Transfer(rows, addresses, inside, tensor.piece_bytes, tensor.element_type, tensor.nan_fill, row_bytes)

    return plan


def _read_tensor_map(block: Block, place: Address, alone: Array, rank: int) -> TensorMap:
    site, threads, address = block.site, alone.nonzero()[0], place.evaluate(block, alone)
    check_alignment(site, "tensor map", address, threads, 64)
    pieces = address + np.arange(0, TENSOR_MAP_BYTES, 16)
    space = "param" if place.space == "param" else "global"
    tensor = decode_tensor_map(spaces.load(block, space, pieces, threads.repeat(len(pieces)), 16).tobytes())
    if tensor is None:
        problem, remedy = f"There is no tensor map at {address[0]:#x}.", "pass the result of encode_tensor_map"
    elif len(tensor.dims) != rank:
        problem, remedy = f"The tensor map has rank {len(tensor.dims)}.", "use the instruction of that rank"
    elif tensor.swizzle_bytes not in (0, row := tensor.box[0] * tensor.element_bytes):
        problem = f"The rows of the box have {row} bytes, so PTX does not say where a wider swizzle puts them."
        remedy = "make the swizzle as wide as a row of the box"
    else:
        return tensor
    raise site.error(UndefinedBehavior, problem, remedy, threads[0])


def _check_large_tensor_bit(block: Block, tensor: TensorMap, thread: int) -> None:
    target = block.site.kernel.target
    if (
        tensor.large
        and target
        and is_blackwell(target)
        and not block.memory.contains(tensor.address, LARGE_TENSOR_BYTES)
    ):
        problem = (
            f"Bad address: bit 85 of the tensor map is set, so {target} may touch the 128 KiB after its base"
            f" {tensor.address:#x}, and they are not all inside an argument."
        )
        raise block.site.error(BadAddress, problem, "clear bit 85 of the map after encoding it", thread)


def _each_thread(block: Block, mask: Mask) -> Iterator[tuple[Array, Array]]:
    """Every executing thread issues its own copy. Yields each as a mask and as a list of one."""
    for thread in block.active(mask):
        yield block.threads == thread, np.array([thread])


def _load(plan: Planner, signal: Address) -> Step:
    def issue(block: Block, alone: Array, thread: Array) -> None:
        transfer = plan(block, alone)
        mbarrier, _ = next(each_mbarrier(block, signal, alone))
        addresses = transfer.addresses[transfer.inside]
        source = Source(block, addresses, thread.repeat(len(addresses)), transfer.piece_bytes)
        box = np.full(len(transfer.shared) * transfer.row_bytes // 2, _NAN_FILL if transfer.nan_fill else 0, np.uint16)
        box.view(ROW[transfer.piece_bytes])[transfer.inside] = source.rows
        rows = box.view(ROW[transfer.row_bytes])
        granules = block.shared.begin_write(transfer.shared, thread.repeat(len(rows)), rows, Kind.BULK)

        def land() -> None:
            source.check_unchanged()
            block.shared.finish_write(granules, np.full(len(rows), mbarrier.agent))

        mbarrier.deferred.append(Deferred(0, box.nbytes, land, int(thread[0]), block.site.pc))

    def step(block: Block, mask: Mask) -> None:
        for alone, thread in _each_thread(block, mask):
            issue(block, alone, thread)

    return step


def _reducer(block: Block, reduction: str, element_type: str, thread: int) -> Combine:
    name = f"b{element_type[1:]}" if reduction in ("and", "or", "xor") and element_type[0] in "us" else element_type
    if name not in OPERAND_TYPES[reduction]:
        problem = f"A bulk reduction cannot {reduction} elements of type {element_type}."
        raise block.site.error(UndefinedBehavior, problem, "give the tensor map the elements' true kind", thread)
    return combiner(reduction, SCALARS[name], "global")


def _store(plan: Planner, reduction: str) -> Step:
    def issue(block: Block, alone: Array, thread: Array) -> None:
        transfer, issuer, pending = plan(block, alone), int(thread[0]), block.unit(PendingStores)
        combine = _reducer(block, reduction, transfer.element_type, issuer) if reduction else None
        fenced = (Kind.STORE, Kind.ATOMIC, Kind.CP_ASYNC)
        box, lease = block.shared.begin_read(transfer.shared, thread, issuer, _WAIT_FOR_READ, fenced)
        addresses, rows = transfer.addresses[transfer.inside], box.view(ROW[transfer.piece_bytes])[transfer.inside]
        threads = thread.repeat(len(addresses))
        # Reading the destination reports a bad address here, at the instruction that is to blame.
        memory, site = block.memory, block.site
        memory.load(site, addresses, threads, rows.itemsize)
        # It may write at any time from now until its wait, so it counts as a write at both.
        block.global_races.note(addresses, threads, rows, Access.WRITE, strong=bool(reduction))
        pc = site.pc

        def write() -> None:
            result = combine(memory.load(site, addresses, threads, rows.itemsize), rows) if combine else rows
            memory.store(site, addresses, threads, result)
            block.global_races.note(addresses, threads, rows, Access.WRITE, bool(reduction), pc)

        claim = pending.claim(addresses, transfer.piece_bytes, issuer) if len(addresses) else None
        block.unit(_Stores).groups.add(_Store(lease, claim, write), thread)

    def step(block: Block, mask: Mask) -> None:
        for alone, thread in _each_thread(block, mask):
            issue(block, alone, thread)

    return step


@decodes("cp.async.bulk", "cp.reduce.async.bulk")
def _copy(opcode: Opcode) -> Builder:
    rank = int(opcode.require("1d", "2d", "3d", "4d", "5d")[0]) if opcode.take("tensor") else 0
    reduction = opcode.require(*_REDUCTIONS) if "reduce" in opcode.name else ""
    element_type = opcode.require(*OPERAND_TYPES[reduction]) if reduction and not rank else ""
    direction = opcode.space("global", "shared"), opcode.space("global", "shared")
    stores = direction == ("global", "shared")
    if not stores and (reduction or direction != ("shared", "global")):
        raise opcode.unknown("the simulator copies between global and shared memory, and reduces into global")
    opcode.require("bulk_group" if stores else "mbarrier::complete_tx::bytes")
    opcode.ignore("tile", "noftz")
    four_rows = rank == 2 and not reduction and bool(opcode.take("tile::scatter4" if stores else "tile::gather4"))
    count = 2 + (not rank) + (not stores) + policy_operands(opcode)

    def build(operands: Operands) -> Step:
        texts = operands.exactly(count)
        shared, other = operands.address(texts[stores], "shared"), texts[not stores]
        if rank:
            plan = _tiled(operands, shared, other, rank, stores, four_rows)
        else:
            plan = _linear(operands, shared, other, texts[2], element_type)
        if stores:
            return _store(plan, reduction)
        return _load(plan, operands.address(texts[2 if rank else 3], "shared", 8))

    return build


@decodes("cp.async.bulk.prefetch")
def _prefetch(opcode: Opcode) -> Builder:
    opcode.require("L2")
    opcode.ignore("tensor", "1d", "2d", "3d", "4d", "5d", "global", "tile", "tile::gather4", "L2::cache_hint")
    return lambda operands: no_effect


@decodes("cp.async.bulk.commit_group")
def _commit(opcode: Opcode) -> Builder:
    return without_operands(lambda block, mask: block.unit(_Stores).groups.commit(block.flags(mask)))


@decodes("cp.async.bulk.wait_group")
def _wait_group(opcode: Opcode) -> Builder:
    only_read = bool(opcode.take("read"))

    def build(operands: Operands) -> Step:
        allowed = operands.integer(operands.exactly(1)[0])
        return lambda block, mask: block.unit(_Stores).wait(block.flags(mask), allowed, only_read)

    return build
