"""Estimates the registers that a thread needs, and shares an SM's registers between a producer and its consumers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from despina.compiler.schedule.layouts.assignment import Layouts
from despina.core.occupancy import occupancy
from despina.core.targets import SM_REGISTERS, WARP_SIZE, Target
from despina.ir import DOTS, LOOPS, THREAD_LOCAL, Block, Op, Value, operand
from despina.ir.mma import WGMMA
from despina.ir.rewrite import blocks_of, inputs_of
from despina.layout.bits import Shape, axis_bits, log2, without
from despina.layout.fragments import WGMMA_MAX_COLUMNS
from despina.layout.registers import Layout

PRODUCER_THREADS = 128
# `setmaxnreg` takes multiples of 8 (PTX ISA 9.7.19.5), and a thread can name 255 registers.
_GRANULE = 8
_MAX_REGISTERS = 248
# Addresses, counters and temporaries, beside the tiles.
_OVERHEAD = 48
# What ptxas wants beside one wgmma's accumulator.
_BESIDE_WGMMA = 30
# What a producer would like, and what it can do with. With cp.async it holds an address for each of its rows.
_TMA_PRODUCER = (40, 24)
_BUSY_TMA_PRODUCER = (56, 40)
_FEW_TRANSFERS = 3
_COPYING_PRODUCER = (88, 72, 56)


class RegisterSplit(NamedTuple):
    """Every thread starts with `acc_init` registers; `blocks` of them then fit an SM."""

    launch: int
    producer: int
    consumer: int
    blocks: int
    # Whether more would fit, were it not for their shared memory.
    limited_by_memory: bool


def peak_tile_registers(block: Block, layouts: Layouts, live_after: frozenset[Value] = frozenset()) -> int:
    """The most that is live between two operations. A running wgmma also holds on to its A."""

    def placed(values: Iterable[Value]) -> set[Value]:
        return {value for value in values if value in layouts.of}

    def words(values: Iterable[Value]) -> int:
        return sum(-(-layouts[value].per_thread * max(8, value.dtype.bits) // 32) for value in values)

    live, peak, decoding = set(live_after) | placed(block.yields), 0, _decoding(block)
    held = _held_operands(block, decoding)
    for op in reversed(block.ops):
        if op not in decoding:
            peak = max(peak, words(live | placed(held.get(op, ()))))
        live -= set(op.results)
        if op.regions:
            nested = [inner for region in op.regions for inner in blocks_of(region)]
            own = {value for inner in nested for value in (*inner.args, *(r for o in inner.ops for r in o.results))}
            outer = placed(inputs_of(op)[len(op.operands) :]) - own
            through = frozenset(live | outer if op.name in LOOPS else live)
            peak = max(peak, *(peak_tile_registers(region, layouts, through) for region in op.regions))
            live |= outer
        live |= placed(op.operands)
    return peak


def _held_operands(block: Block, decoding: set[Op]) -> dict[Op, list[Value]]:
    """For each wgmma, its own A and those that were decoded for others since the last wait."""
    held: dict[Op, list[Value]] = {}
    running: list[Value] = []
    for op in block.ops:
        if op.name == "async_dot":
            a = operand(op, "a")
            held[op] = [*running, a]
            if a.op in decoding:
                running.append(a)
        elif op.name == "mma_wait":
            running = []
    return held


def _decoding(block: Block) -> set[Op]:
    """The steps from a ring buffer to a dot's operand. ptxas takes a few words at a time through all of them."""
    steps: set[Op] = set()
    for op in block.ops:
        sources = [operand.op for operand in op.operands if operand.shape]
        if op.name in THREAD_LOCAL and all(
            source in steps or (source and source.name == "shared_load") for source in sources
        ):
            steps.add(op)
    return steps


def register_limit(threads: int, requested: int | None) -> int:
    return min(requested or _MAX_REGISTERS, SM_REGISTERS // threads)


def wgmma_columns(accumulator: Layout, shape: Shape, registers: int) -> int:
    """The width of one instruction. ptxas holds each to the launch's register limit, despite `setmaxnreg`."""
    own = 1 << len(without(axis_bits(shape, 1), accumulator.warps))
    return min(own, WGMMA_MAX_COLUMNS, 2 << log2(max(8, registers - _BESIDE_WGMMA)))


def estimate_registers(body: Block, layouts: Layouts) -> int:
    return min(_MAX_REGISTERS, peak_tile_registers(body, layouts) + _OVERHEAD)


def needs_every_register(body: Block, layouts: Layouts, limit: int) -> bool:
    """Whether the assembler should be told not to aim at several blocks on an SM. It would hold back loads for that."""
    has_dot = any(op.name in DOTS for op in body.walk())
    return not has_dot and limit == _MAX_REGISTERS and peak_tile_registers(body, layouts) >= limit


def _producer_registers(roles: Op, blocks: int) -> tuple[int, ...]:
    if roles.attrs["whole_warpgroup"]:
        return _COPYING_PRODUCER
    transfers = (sum(op.name == "tma_load" for op in block.ops) for block in blocks_of(roles.regions[0]))
    if max(transfers) <= _FEW_TRANSFERS:
        return _TMA_PRODUCER
    # In the last resort, a producer that spills costs less than consumers whose every wgmma is serialised.
    return (*_BUSY_TMA_PRODUCER, _TMA_PRODUCER[-1]) if blocks == 1 else _BUSY_TMA_PRODUCER


def split_registers(
    roles: Op, layouts: Layouts, target: Target, shared_bytes: int, tensor_columns: int
) -> RegisterSplit:
    """As many blocks on an SM as shared memory allows, while the consumers still get what they need."""
    consumer_body = roles.regions[1]
    needed, consumers = peak_tile_registers(consumer_body, layouts) + _OVERHEAD, layouts.warps * WARP_SIZE
    dots = [op.result for op in consumer_body.walk() if op.name == "async_dot" and op.attrs["mma"] is WGMMA]
    widest = max((wgmma_columns(layouts[dot], dot.shape, _MAX_REGISTERS) for dot in dots), default=0)
    threads = consumers + PRODUCER_THREADS
    by_memory = occupancy(target, threads, shared_bytes, tensor_columns).blocks
    roomy = False
    for blocks in range(occupancy(target, threads).blocks, 0, -1):
        launch = min(_MAX_REGISTERS, SM_REGISTERS // (blocks * threads) // _GRANULE * _GRANULE)
        for producer in _producer_registers(roles, blocks):
            consumer = (launch * threads - producer * PRODUCER_THREADS) // consumers // _GRANULE * _GRANULE
            split = RegisterSplit(launch, producer, min(consumer, _MAX_REGISTERS), blocks, roomy)
            if launch >= max(producer, widest // 2 + _BESIDE_WGMMA) and split.consumer >= needed:
                if blocks <= max(1, by_memory):
                    return split
                roomy = True
    return split
