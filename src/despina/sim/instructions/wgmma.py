"""`wgmma`: a warpgroup's asynchronous matrix product.

The result is computed when the instruction issues. Until its wait it owns its registers and its shared operands, so a
kernel that could tell the difference is stopped.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from despina.sim import fragments
from despina.sim.access_log import Kind
from despina.sim.block import Block, Unit
from despina.sim.convergence import require_every_lane, whole_warpgroups
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.errors import InvalidPtx, MissingFence, MissingWait, UndefinedBehavior
from despina.sim.instructions.mma import operand_types
from despina.sim.matrix_descriptor import chunk_addresses
from despina.sim.operands import Operands
from despina.sim.scalars import B32, B64, WARPGROUP, Array, Mask
from despina.sim.shared_memory import Lease
from despina.sim.signals import Signal, Step

_WAIT_FIRST = "commit the wgmma and wait for its group (wgmma.wait_group) first"
FENCED_WRITES = (Kind.STORE, Kind.ATOMIC)
"""Not cp.async: kernels in wide use, Triton's among them, hand its data to wgmma with a wait and a barrier alone."""


class _Form(NamedTuple):
    columns: int
    depth: int
    result: str
    left: str
    right: str
    saturate: bool


@dataclass(eq=False)
class _Product:
    pc: int
    shape: tuple[int, int]
    accumulators: list[int]
    inputs: list[int]
    leases: list[Lease]


@dataclass(eq=False)
class _Warpgroup:
    threads: Array
    fenced: bool = False
    uncommitted: list[_Product] = field(default_factory=list)
    groups: list[list[_Product]] = field(default_factory=list)
    accumulating: dict[int, _Product] = field(default_factory=dict)
    """By register, the latest product in flight that writes it."""
    consuming: dict[int, _Product] = field(default_factory=dict)
    """By register, the latest product in flight that takes it as A."""
    written: dict[int, int] = field(default_factory=dict)
    """By register, the statement that wrote it since the last fence."""
    read: dict[int, int] = field(default_factory=dict)


class _Warpgroups(Unit):
    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._all = [_Warpgroup(block.threads[at : at + WARPGROUP]) for at in range(0, block.size, WARPGROUP)]
        self._latest: tuple[Mask, list[_Warpgroup]] = None, self._all

    def executing(self, mask: Mask) -> list[_Warpgroup]:
        if mask is not self._latest[0]:
            self._latest = mask, [each for each in self._all if mask is None or mask[each.threads].any()]
        return self._latest[1]


def _executing_together(block: Block, mask: Mask) -> list[_Warpgroup]:
    require_every_lane(block, mask, WARPGROUP)
    return block.unit(_Warpgroups).executing(mask)


def _in_flight(block: Block, thread: int, verb: str, product: _Product) -> Exception:
    problem = f"Missing wait: a register is {verb} while a wgmma that uses it is in flight."
    return block.site.error(MissingWait, problem, _WAIT_FIRST, thread, block.site.party("the wgmma", product.pc))


def watch_registers(step: Step, reads: list[int], writes: list[int]) -> Step:
    """Wrap an ordinary statement that reads or writes these registers, which some wgmma also uses."""

    def watched(block: Block, mask: Mask) -> Signal | None:
        pc = block.site.pc
        for warpgroup in block.unit(_Warpgroups).executing(mask):
            for slot in reads:
                if slot in warpgroup.accumulating:
                    raise _in_flight(block, warpgroup.threads[0], "read", warpgroup.accumulating[slot])
                warpgroup.read[slot] = pc
            for slot in writes:
                if product := warpgroup.accumulating.get(slot) or warpgroup.consuming.get(slot):
                    raise _in_flight(block, warpgroup.threads[0], "written", product)
                warpgroup.written[slot] = pc
        return step(block, mask)

    return watched


def _claim_registers(block: Block, warpgroup: _Warpgroup, product: _Product) -> None:
    site, thread, accumulators = block.site, warpgroup.threads[0], product.accumulators
    remedy = "execute wgmma.fence after the last ordinary use of its registers, and before the first wgmma"
    if not warpgroup.fenced:
        raise site.error(MissingFence, "Missing wgmma.fence: the warpgroup has not executed one.", remedy, thread)
    for slots, touched in ((accumulators + product.inputs, warpgroup.written), (accumulators, warpgroup.read)):
        for slot in touched.keys() & slots:
            problem = "Missing wgmma.fence: one of its registers has been used since the last."
            raise site.error(MissingFence, problem, remedy, thread, site.party("used by", touched[slot]))
    for slots, owners in ((product.inputs, warpgroup.accumulating), (accumulators, warpgroup.consuming)):
        for slot in owners.keys() & slots:
            raise _in_flight(block, thread, "given to another wgmma", owners[slot])
    # Only products of one shape are ordered on an accumulator that they share.
    for other in set(map(warpgroup.accumulating.get, accumulators)):
        if other and other.shape != product.shape:
            raise _in_flight(block, thread, "given to a wgmma of another shape", other)
    warpgroup.accumulating.update(dict.fromkeys(accumulators, product))
    warpgroup.consuming.update(dict.fromkeys(product.inputs, product))
    warpgroup.uncommitted.append(product)


def _uniform(block: Block, values: Array, threads: Array, what: str) -> int:
    mine = values[threads]
    for thread in threads[mine != mine[0]]:
        problem = f"The {what} of a wgmma differs within the warpgroup."
        raise block.site.error(UndefinedBehavior, problem, "compute it from the warpgroup's index alone", thread)
    return int(mine[0])


def _shared_matrix(
    block: Block, threads: Array, slot: int, extent: int, kind: str, transposed: bool, product: _Product
) -> Array:
    """An operand as [M or N, K]."""
    lines, chunks = (16, extent // 8) if transposed else (extent, 2)
    addresses = chunk_addresses(_uniform(block, block.values[slot], threads, "descriptor"), lines, chunks, transposed)
    agent = int(block.ordering.warpgroup_agents(threads[0]))
    rows, lease = block.shared.begin_read(addresses, threads, agent, f"{_WAIT_FIRST}, then a barrier", FENCED_WRITES)
    product.leases.append(lease)
    elements = fragments.decode(rows, kind)
    return elements.reshape(-1, extent).T if transposed else elements.reshape(extent, -1)


def _read_form(opcode: Opcode) -> _Form:
    shape = re.fullmatch(r"m64n(\d+)k(8|16|32)", opcode.qualifiers.pop(0) if opcode.qualifiers else "")
    if shape is None or int(shape[1]) not in range(8, 257, 8):
        raise opcode.unknown("its shape must be m64nNkK, with N a multiple of 8 up to 256")
    columns, depth = int(shape[1]), int(shape[2])
    allowed = tuple(kind for kind, bits in fragments.ELEMENT_BITS.items() if bits * depth == 256)
    result, left, right = operand_types(opcode, allowed)
    return _Form(columns, depth, result, left, right, result == "s32" and bool(opcode.take("satfinite")))


def _read_options(operands: Operands, form: _Form, from_registers: bool) -> tuple[int, bool, bool]:
    """The sign of the product, and whether A and B are transposed."""
    sign_count = 0 if form.result == "s32" else 2
    transpose_count = 2 - from_registers if form.depth == 16 else 0
    options = [operands.integer(text) for text in operands.exactly(4 + sign_count + transpose_count)[4:]]
    signs, transposes = options[:sign_count], [0, 0, *options[sign_count:]][-2:]
    if not (set(signs) <= {1, -1} and set(transposes) <= {0, 1}):
        raise InvalidPtx("The scales of A and B must be 1 or -1, and their transposes 0 or 1.")
    return int(np.prod(signs)), bool(transposes[0]), bool(transposes[1])


@decodes("wgmma.mma_async.sync.aligned")
def _multiply(opcode: Opcode) -> Builder:
    form = _read_form(opcode)

    def build(operands: Operands) -> Step:
        first, a_text, b_text, keep_text, *_ = operands.between(4, 8)
        from_registers = a_text[0] == "{"
        sign, transpose_a, transpose_b = _read_options(operands, form, from_registers)
        a_descriptor = -1 if from_registers else operands.source(a_text, B64)
        b_descriptor, keeps = operands.source(b_text, B64), operands.condition(keep_text)
        count = form.columns // (4 if form.result == "f16" else 2)
        accumulators = [operands.destination(text, B32) for text in operands.vector(first, count)]
        inputs = [operands.source(text, B32) for text in operands.vector(a_text, 4)] if from_registers else []
        operands.convergence, operands.borrows = whole_warpgroups, accumulators + inputs

        def step(block: Block, mask: Mask) -> None:
            values = block.values
            registers = np.array([values[slot] for slot in accumulators])
            for warpgroup in _executing_together(block, mask):
                threads = warpgroup.threads
                span = slice(threads[0], threads[-1] + 1)
                product = _Product(block.site.pc, form[:2], accumulators, inputs, [])
                _claim_registers(block, warpgroup, product)
                if from_registers:
                    a = fragments.matrix_a(np.array([values[slot][span] for slot in inputs]), form.left)
                else:
                    a = _shared_matrix(block, threads, a_descriptor, 64, form.left, transpose_a, product)
                b = _shared_matrix(block, threads, b_descriptor, form.columns, form.right, transpose_b, product)
                matrix = (sign * a.reshape(64, -1) @ b.T).reshape(4, 16, -1)
                old = registers[:, span].copy() if _uniform(block, keeps(block), threads, "scale-d") else None
                registers[:, span] = fragments.accumulate(matrix, old, form.result, form.result, form.saturate)
            for slot, value in zip(accumulators, registers):
                values[slot] = value

        return step

    return build


@decodes("wgmma.fence.sync.aligned")
def _fence(opcode: Opcode) -> Builder:
    def step(block: Block, mask: Mask) -> None:
        for warpgroup in _executing_together(block, mask):
            warpgroup.fenced, warpgroup.written, warpgroup.read = True, {}, {}

    return _collective(step)


@decodes("wgmma.commit_group.sync.aligned")
def _commit(opcode: Opcode) -> Builder:
    def step(block: Block, mask: Mask) -> None:
        for warpgroup in _executing_together(block, mask):
            warpgroup.groups.append(warpgroup.uncommitted)
            warpgroup.uncommitted = []

    return _collective(step)


def _collective(step: Step) -> Builder:
    def build(operands: Operands) -> Step:
        operands.exactly(0)
        operands.convergence = whole_warpgroups
        return step

    return build


@decodes("wgmma.wait_group.sync.aligned")
def _wait_group(opcode: Opcode) -> Builder:
    def build(operands: Operands) -> Step:
        allowed = operands.integer(operands.exactly(1)[0])
        operands.convergence = whole_warpgroups

        def step(block: Block, mask: Mask) -> None:
            for warpgroup in _executing_together(block, mask):
                while len(warpgroup.groups) > allowed:
                    _retire(block, warpgroup, warpgroup.groups.pop(0))

        return step

    return build


def _retire(block: Block, warpgroup: _Warpgroup, group: list[_Product]) -> None:
    done = set(group)
    for product in group:
        for lease in product.leases:
            block.shared.finish_read(lease)
    warpgroup.accumulating = {slot: owner for slot, owner in warpgroup.accumulating.items() if owner not in done}
    warpgroup.consuming = {slot: owner for slot, owner in warpgroup.consuming.items() if owner not in done}
