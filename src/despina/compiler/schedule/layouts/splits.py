"""Layouts for a chain of `split`s, as in a Hadamard transform or an FFT.

A `split` takes both halves of a pair from one thread. Where a lane or a warp tells them apart, both threads could fetch
the other half, but each such step would double what every thread holds. So the tile is transposed instead, and one
transpose serves for as many of the coming steps as a thread has register bits:

    loaded          {0 1 2 10 11 | 3 4 5 6 7 | 8 9}         the splits will take bits 11, 10, 9, ... 0
    after two       {9 8 7 6 5 | 3 4 11 10 2 | 1 0}
    after seven     {4 3 2 1 0 | ...}
"""

from __future__ import annotations

from collections.abc import Mapping

from despina.compiler.analysis.movement import embedding_of
from despina.compiler.schedule.layouts.rematerialization import pair_embedding
from despina.ir import THREAD_LOCAL, Block, Op, Value
from despina.ir.rewrite import ops_behind
from despina.layout.bits import Bits, all_bits, apply, without
from despina.layout.registers import Layout


def split_bits(tile: Value, users: Mapping[Value, list[Op | Block]]) -> Bits:
    """The bits of a tile's index along which it and the tiles that follow from it are split, in that order."""
    own = all_bits(tile.type.size)
    # The bit of `tile` that each bit of the latest tile stands for.
    origins, found = dict(zip(own, own)), []
    while user := next(filter(_keeps_elements, users[tile]), None):
        assert isinstance(user, Op)
        if user.name == "split":
            found.append(origins.get(1, 0))
            origins = {bit >> 1: origin for bit, origin in origins.items() if bit > 1}
        elif user.name in ("join", "reshape", "permute"):
            embedding = pair_embedding(tile) if user.name == "join" else embedding_of(user)
            origins = {apply(embedding, bit): origin for bit, origin in origins.items()}
        tile = user.results[0]
    return without(found, ())


def _keeps_elements(user: Op | Block) -> bool:
    return isinstance(user, Op) and user.name in THREAD_LOCAL and user.name not in ("broadcast", "addptr")


def holding(layout: Layout, bits: Bits, kept: Bits = ()) -> Layout:
    """Threads trade the first of `bits` for register bits, as far as those go. The register bits `kept` stay."""
    wanted = without(bits, kept)[: len(layout.registers) - len(kept)]
    spare = without(reversed(layout.registers), wanted + kept)
    traded = dict(zip(without(wanted, layout.registers), spare))
    traded |= {register: bit for bit, register in traded.items()}
    return Layout(*(tuple(traded.get(bit, bit) for bit in part) for part in layout))


def would_copy_again(join: Op, layout: Layout) -> bool:
    """Whether a demand on a `join` would give two threads the same halves, and then ask a `split` for whole pairs."""
    behind = ops_behind(join.operands, lambda op: op.name in THREAD_LOCAL and op.name != "broadcast")
    return 1 in layout.threads and any(op.name == "split" for op in behind)
