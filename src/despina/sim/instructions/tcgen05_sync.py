"""`tcgen05.wait`, `commit` and `fence`: learning that an operation on tensor memory is complete."""

from __future__ import annotations

import numpy as np

from despina.sim.block import Block
from despina.sim.convergence import whole_warps
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.instructions.control import without_operands
from despina.sim.instructions.mbarrier import Deferred, Mbarrier, Mbarriers, each_mbarrier_at
from despina.sim.instructions.tcgen05_memory import each_warp, require_one_block
from despina.sim.operands import Operands
from despina.sim.scalars import WARP, Mask
from despina.sim.signals import Step
from despina.sim.tensor_memory import TensorMemory


@decodes("tcgen05.wait::ld.sync.aligned", "tcgen05.wait::st.sync.aligned")
def _wait(opcode: Opcode) -> Builder:
    name = "ld" if "::ld" in opcode.name else "st"

    def step(block: Block, mask: Mask) -> None:
        for threads in each_warp(block, mask):
            block.unit(TensorMemory).wait(name, int(threads[0]) // WARP)

    def build(operands: Operands) -> Step:
        operands.exactly(0)
        operands.convergence = whole_warps
        return step

    return build


def _arrive_when_complete(block: Block, mbarrier: Mbarrier, thread: int) -> None:
    """The arrival vouches for all of the thread's earlier products and copies, and for what the thread had seen."""
    memory = block.unit(TensorMemory)
    last, clock = memory.latest_issue(thread), block.ordering.release(np.array([thread]))

    def land() -> None:
        if last:
            block.ordering.note_completion(clock, last.agent, memory.complete_through(last))
        mbarrier.release(clock)

    mbarrier.check_room(1, thread)
    mbarrier.deferred.append(Deferred(1, 0, land, thread, block.site.pc))


@decodes("tcgen05.commit")
def _commit(opcode: Opcode) -> Builder:
    require_one_block(opcode)
    opcode.require("mbarrier::arrive::one")
    opcode.require("b64")
    space = opcode.space("shared")

    def build(operands: Operands) -> Step:
        address = operands.address(operands.exactly(1)[0], space, 8)

        def step(block: Block, mask: Mask) -> None:
            # Only the lower word counts: Triton passes a shared address, widened, where a generic one is due.
            addresses = address.evaluate(block, mask) & 0xFFFF_FFFF
            for mbarrier, threads in each_mbarrier_at(block, addresses, block.active(mask)):
                for thread in threads.tolist():
                    _arrive_when_complete(block, mbarrier, thread)

        return step

    return build


@decodes("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def _fence(opcode: Opcode) -> Builder:
    """These let a relaxed mbarrier order tensor memory. Other barriers do so without them, as Triton's code assumes."""
    before = "before" in opcode.name

    def step(block: Block, mask: Mask) -> None:
        mbarriers, threads = block.unit(Mbarriers), block.active(mask)
        for warp in set((threads // WARP).tolist()):
            lanes = threads[threads // WARP == warp]
            if before:
                mbarriers.fenced[warp] = block.ordering.release(lanes)
            elif warp in mbarriers.observed:
                block.ordering.acquire(lanes, mbarriers.observed[warp])

    return without_operands(step)
