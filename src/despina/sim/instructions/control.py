"""Branches, exits, and instructions that only tune the hardware."""

from __future__ import annotations

from despina.sim.block import Block
from despina.sim.convergence import require, whole_warps
from despina.sim.decoding import Builder, Opcode, decodes, no_effect
from despina.sim.errors import InvalidPtx, Trap, UndefinedBehavior
from despina.sim.operands import Operands
from despina.sim.scalars import U32, Mask
from despina.sim.signals import Exit, Jump, Step, Switch


def without_operands(step: Step) -> Builder:
    def build(operands: Operands) -> Step:
        operands.exactly(0)
        return step

    return build


@decodes("bra")
def _branch(opcode: Opcode) -> Builder:
    opcode.ignore("uni")

    def build(operands: Operands) -> Step:
        target = operands.label(operands.exactly(1)[0])
        return lambda block, mask: Jump(mask, target)

    return build


@decodes("brx.idx")
def _indexed_branch(opcode: Opcode) -> Builder:
    opcode.ignore("uni")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        index, targets = operands.source(first, U32), operands.branch_targets(second)

        def step(block: Block, mask: Mask) -> Switch:
            indices, flags = block.values[index], block.flags(mask)
            for thread in (flags & (indices >= len(targets))).nonzero()[0].tolist():
                problem = f"The index {indices[thread]} is beyond a list of {len(targets)} branch targets."
                raise block.site.error(UndefinedBehavior, problem, "test it before the branch", thread)
            return Switch([Jump(flags & (indices == each), targets[each]) for each in set(indices[flags].tolist())])

        return step

    return build


@decodes("ret", "exit")
def _exit(opcode: Opcode) -> Builder:
    opcode.ignore("uni")
    return without_operands(lambda block, mask: Exit(mask))


@decodes("trap", "brkpt")
def _trap(opcode: Opcode) -> Builder:
    def step(block: Block, mask: Mask) -> None:
        raise block.site.error(Trap, "The kernel trapped.", "", block.active(mask)[0])

    return without_operands(step)


@decodes("nanosleep")
def _sleep(opcode: Opcode) -> Builder:
    opcode.require("u32")

    def step(block: Block, mask: Mask) -> None:
        block.polled = True

    def build(operands: Operands) -> Step:
        operands.source(operands.exactly(1)[0], U32)
        return step

    return build


@decodes("griddepcontrol")
def _grid_dependency(opcode: Opcode) -> Builder:
    """Launches do not overlap here, so the grid before has always finished."""
    opcode.require("wait", "launch_dependents")
    return without_operands(no_effect)


@decodes("setmaxnreg.inc.sync.aligned", "setmaxnreg.dec.sync.aligned")
def _set_register_count(opcode: Opcode) -> Builder:
    opcode.require("u32")

    def build(operands: Operands) -> Step:
        count = operands.integer(operands.exactly(1)[0])
        if count not in range(24, 257, 8):
            raise InvalidPtx(f"The register count must be a multiple of 8 from 24 to 256, not {count}.")
        # The manual asks for the whole warpgroup, but the warps of Triton's roles each execute a copy of their own.
        operands.convergence = whole_warps
        return lambda block, mask: require(block, mask, whole_warps)

    return build
