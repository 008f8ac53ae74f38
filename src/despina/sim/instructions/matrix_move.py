"""`ldmatrix`, `stmatrix` and `movmatrix`, on 8x8 matrices of 16-bit elements and on matrices of bytes.

Lanes 8i to 8i+7 give the addresses of the rows of matrix i. Register i of lane 4r+q holds elements 2q and 2q+1 of
row r of that matrix, or with `.trans` of column r.

The `.b8` forms always transpose, and their rows in memory are 16 bytes too. A loaded matrix has 16 rows and fills two
registers: lane 4r+q gets rows 4q to 4q+3 of column r, and then of column r+8. A stored one has 8 rows: lane 4r+q gives
rows 2q and 2q+1 of column r, and then of column r+8.
"""

from __future__ import annotations

import numpy as np

from despina.sim.block import Block
from despina.sim.convergence import require_every_lane, whole_warps
from despina.sim.decoding import Builder, Opcode, decodes
from despina.sim.global_memory import ROW
from despina.sim.operands import Address, Operands
from despina.sim.scalars import B32, WARP, Array, Mask
from despina.sim.signals import Step
from despina.sim.spaces import WINDOWS


def _form(opcode: Opcode, shape_of_bytes: str) -> tuple[int, bool, bool, str]:
    """The count of registers, whether it transposes, whether its elements are bytes, and the state space."""
    shape = opcode.require("m8n8", shape_of_bytes)
    of_bytes = shape != "m8n8"
    opcode.require("b8" if of_bytes else "b16")
    opcode.require("sync")
    opcode.require("aligned")
    count = 2 * int(opcode.require("x1", "x2")[1]) if shape == "m16n16" else int(opcode.require("x1", "x2", "x4")[1])
    transposed = opcode.require("trans") if of_bytes else opcode.take("trans")
    return count, bool(transposed), of_bytes, opcode.space("shared")


def _rows(block: Block, address: Address, count: int, mask: Mask) -> tuple[Array, Array]:
    """The shared addresses of the rows, and the threads that give them."""
    require_every_lane(block, mask)
    addresses, threads = address.evaluate(block, mask), block.active(mask)
    if count < 4:
        addresses, threads = (each.reshape(-1, WARP)[:, : 8 * count].ravel() for each in (addresses, threads))
    return addresses - WINDOWS["shared"] if address.space == "generic" else addresses, threads


@decodes("ldmatrix")
def _load(opcode: Opcode) -> Builder:
    count, transposed, of_bytes, space = _form(opcode, "m16n16")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        address = operands.address(second, space)
        destinations = [operands.destination(text, B32) for text in operands.vector(first, count)]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            addresses, threads = _rows(block, address, count, mask)
            # No lane has its result until every row has been read, so any lane can vouch for the whole read.
            rows = block.shared.load(addresses, threads, 16, block.ordering.warp_agents(threads))
            registers: Array
            if of_bytes:
                # The axes are: warp, matrix, row, half of the columns, r.
                registers = rows.view(np.uint8).reshape(-1, count // 2, 16, 2, 8).transpose(1, 3, 0, 4, 2).copy()
            else:
                matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
                registers = matrices.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3)).copy()
            for destination, value in zip(destinations, registers.reshape(count, -1).view(np.uint32)):
                block.write_active(destination, value, mask)

        return step

    return build


@decodes("stmatrix")
def _store(opcode: Opcode) -> Builder:
    count, transposed, of_bytes, space = _form(opcode, "m16n8")

    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        address = operands.address(first, space)
        sources = [operands.source(text, B32) for text in operands.vector(second, count)]
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            addresses, threads = _rows(block, address, count, mask)
            registers = np.array([block.read(slot, mask) for slot in sources]).view(np.uint16).reshape(count, -1, 8, 8)
            matrices: Array
            if of_bytes:
                # The axes are: matrix, warp, r, q, half of the columns, row of the pair.
                matrices = registers.view(np.uint8).reshape(count, -1, 8, 4, 2, 2).transpose(1, 0, 3, 5, 4, 2)
            else:
                matrices = registers.transpose((1, 0, 3, 2) if transposed else (1, 0, 2, 3))
            block.shared.store(addresses, threads, matrices.ravel().view(ROW[16]))

        return step

    return build


@decodes("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose(opcode: Opcode) -> Builder:
    def build(operands: Operands) -> Step:
        first, second = operands.exactly(2)
        source, destination = operands.source(second, B32), operands.destination(first, B32)
        operands.convergence = whole_warps

        def step(block: Block, mask: Mask) -> None:
            require_every_lane(block, mask)
            matrices = block.values[source].view(np.uint16).reshape(-1, 8, 8)
            block.write(destination, matrices.transpose(0, 2, 1).ravel().view(np.uint32), mask)

        return step

    return build
