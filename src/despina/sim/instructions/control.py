"""Branches, exits, and instructions that only tune the hardware."""

from __future__ import annotations

from despina.sim.block import Block
from despina.sim.convergence import require, whole_warpgroups
from despina.sim.decoding import Builder, Opcode, decodes, no_effect
from despina.sim.errors import InvalidPtx, Trap
from despina.sim.operands import Operands
from despina.sim.scalars import U32, Mask
from despina.sim.signals import Exit, Jump, Step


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
        operands.convergence = whole_warpgroups
        return lambda block, mask: require(block, mask, whole_warpgroups)

    return build
