"""Loads PTX: parses it, and decodes each statement to a step."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from despina.sim.block import Block
from despina.sim.decoding import builder_for
from despina.sim.errors import InvalidPtx
from despina.sim.instructions import wgmma
from despina.sim.operands import Operands
from despina.sim.parser import Kernel, parse
from despina.sim.scalars import PRED, Array, Mask
from despina.sim.signals import Convergence, Signal, Step
from despina.sim.symbols import Symbols
from despina.sim.targets import require_on_target


@dataclass(eq=False, repr=False)
class Program:
    """A decoded kernel, good for any number of launches."""

    kernel: Kernel
    symbols: Symbols
    steps: list[Step] = field(default_factory=list)
    convergences: dict[int, Convergence] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.kernel.name


def load(ptx: str) -> Program:
    """Parse and decode a module with one `.entry`."""
    kernel = parse(ptx)
    program = Program(kernel, Symbols(kernel))
    operands = Operands(program.symbols)
    uses: dict[int, tuple[list[int], list[int]]] = {}
    guards: dict[int, tuple[int, bool]] = {}
    borrowed: set[int] = set()
    for pc, statement in enumerate(kernel.statements):
        try:
            operands.begin(statement)
            program.steps.append(builder_for(statement.opcode)(operands))
            if kernel.target:
                require_on_target(statement.opcode, len(statement.operands), kernel.target)
            if statement.guard:
                guards[pc] = operands.source(statement.guard.removeprefix("!"), PRED), statement.guard[0] == "!"
        except InvalidPtx as error:
            raise type(error)(f"{error}\n    {kernel.describe(pc)}") from None
        if operands.convergence:
            program.convergences[pc] = operands.convergence
        if operands.borrows:
            borrowed.update(operands.borrows)
        else:
            uses[pc] = operands.reads, operands.writes
    if borrowed:
        _watch_registers(program, uses, borrowed)
    for pc, (slot, negated) in guards.items():
        program.steps[pc] = _guarded(program.steps[pc], slot, negated)
        if pc in program.convergences:
            program.convergences[pc] = _guarded_convergence(program.convergences[pc], slot, negated)
    return program


def _watch_registers(program: Program, uses: dict[int, tuple[list[int], list[int]]], borrowed: set[int]) -> None:
    """Only the statements that touch a register of some asynchronous instruction pay for checking it."""
    for pc, (reads, writes) in uses.items():
        if not (borrowed.isdisjoint(reads) and borrowed.isdisjoint(writes)):
            program.steps[pc] = wgmma.watch_registers(
                program.steps[pc],
                [slot for slot in reads if slot in borrowed],
                [slot for slot in writes if slot in borrowed],
            )


def _guarded(step: Step, slot: int, negated: bool) -> Step:
    """A step never sees an empty mask, and sees the strand's own mask when the guard holds throughout."""

    def guarded(block: Block, mask: Mask) -> Signal | None:
        chosen = ~block.values[slot] if negated else block.values[slot]
        if mask is not None:
            chosen = chosen & mask
        count = np.count_nonzero(chosen)
        if not count:
            return None
        return step(block, mask if count == (block.size if mask is None else np.count_nonzero(mask)) else chosen)

    return guarded


def _guarded_convergence(convergence: Convergence, slot: int, negated: bool) -> Convergence:
    def ready(block: Block, present: Array) -> Array:
        return convergence(block, present) | (block.values[slot] == negated)

    return ready
