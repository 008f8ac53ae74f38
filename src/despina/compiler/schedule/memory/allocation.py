"""Gives each buffer an offset in shared or tensor memory, by liveness: those that are never live together share."""

from __future__ import annotations

from despina.ir import LOOPS, Block, buffers_of
from despina.ir.buffers import Buffer

# Scratch this small keeps its own bytes, up to a total, because sharing them would cost a barrier each time.
_SMALL_BYTES = 512
_SMALL_TOTAL = 2048
_END = 1 << 60


def _lifetimes(body: Block) -> dict[Buffer, list[int]]:
    """The first and last position of each buffer. One that is live on entering a loop that uses it lasts through it."""
    lifetimes: dict[Buffer, list[int]] = {}
    forever: set[Buffer] = set()
    position = 0

    def visit(block: Block, outermost_loop: int | None) -> None:
        nonlocal position
        for op in block.ops:
            start = position = position + 1
            for buffer in buffers_of(op):
                lifetimes.setdefault(buffer, [position, position])[1] = position
                if op.name == "tma_store" or buffer.lasting:
                    # The hardware goes on using it, into the next iteration and to the end of the kernel.
                    lifetimes[buffer][0] = min(lifetimes[buffer][0], outermost_loop or position)
                    forever.add(buffer)
            for region in op.regions:
                visit(region, outermost_loop or (start if op.name in LOOPS else None))
            if op.name in LOOPS:
                for lifetime in lifetimes.values():
                    if lifetime[0] < start <= lifetime[1]:
                        lifetime[1] = position

    visit(body, None)
    for buffer in forever:
        lifetimes[buffer][1] = position
    return lifetimes


def footprint(buffers: list[Buffer], memory: str) -> int:
    return max((buffer.offset + buffer.size for buffer in buffers if buffer.memory == memory), default=0)


def allocate(body: Block, throughout: list[Buffer], minimize_smem: bool) -> list[Buffer]:
    """Places the largest buffers first, each at the lowest free offset. `minimize_smem` shares even the smallest."""
    lifetimes = _lifetimes(body) | {buffer: [0, _END] for buffer in throughout}
    spare = 0 if minimize_smem else _SMALL_TOTAL
    for buffer in lifetimes:
        if buffer.memory == "shared" and buffer.size <= min(_SMALL_BYTES, spare):
            spare -= buffer.size
            lifetimes[buffer] = [0, _END]
    placed: list[Buffer] = []
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):
        first, last = lifetimes[buffer]
        rivals = [other for other in placed if lifetimes[other][0] <= last and first <= lifetimes[other][1]]
        buffer.offset = 0
        for other in sorted(rivals, key=lambda other: other.offset):
            if buffer.overlaps(other):
                end = other.offset + other.size
                buffer.offset = end + -end % buffer.alignment
        placed.append(buffer)
    return sorted(placed, key=lambda buffer: (buffer.memory, buffer.offset))
