"""Which kind of MMA runs each dot, and which loads feed it."""

from __future__ import annotations

from collections.abc import Iterator

from despina.compiler.analysis.movement import embedding_of, rearranged_source
from despina.compiler.schedule.context import Context
from despina.ir import DOTS, REARRANGEMENTS, THREAD_LOCAL, Block, Op, Value, operand, variadic
from despina.ir.mma import FMA, MMA_SYNC, MmaKind, suits_tensor_cores
from despina.ir.rewrite import inputs_of, produced_by
from despina.layout.bits import Bits, all_bits, apply, axis_bits, without
from despina.layout.registers import VECTOR_BYTES, leading

LOADS = ("load", "descriptor_load")
_WORD_BYTES = 4
_LANES_IN_ROW = 4


def mma_kind(dot: Op, context: Context) -> MmaKind:
    a, fastest = operand(dot, "a"), context.mma
    if not suits_tensor_cores(a.dtype, a.shape[-1], dot.attrs.get("precision")):
        return FMA
    if variadic(dot, "scales"):
        # The front end has expanded any scaled dot that the instructions do not take.
        return fastest
    takes = fastest.takes(dot.result.shape, dot.result.dtype, context.warps)
    return fastest if takes and context.choices.asynchronous_mma else MMA_SYNC


def is_asynchronous(op: Op, context: Context) -> bool:
    """Whether it is a dot that will run on wgmma or tcgen05."""
    return op.name == "dot" and mma_kind(op, context).asynchronous


def factors_of(dot: Op) -> tuple[Value, Value]:
    return operand(dot, "a"), operand(dot, "b")


def is_loaded(factor: Value) -> bool:
    """Whether it is a load's tile as it is, or merely rearranged."""
    return produced_by(rearranged_source(factor)[0], *LOADS, "shared_load") is not None


def _sources(factor: Value) -> Iterator[tuple[Value, Bits]]:
    """The tiles that each thread computes an operand from, each with the operand's bit for each of its own bits."""
    pending, seen = [(factor, all_bits(factor.type.size))], set()
    while pending:
        value, embedding = entry = pending.pop()
        if entry in seen or not value.shape:
            continue
        seen.add(entry)
        op = value.op
        if op is None or op.name not in THREAD_LOCAL or op.name == "split":
            yield entry
        elif op.name in REARRANGEMENTS:
            pending.append((op.operands[0], tuple(apply(embedding, bit) for bit in embedding_of(op))))
        else:
            pending += [(source, embedding[1:] if op.name == "join" else embedding) for source in op.operands]


def _packed_source(factor: Value) -> tuple[Value, Bits] | None:
    """The largest tile from memory that an operand is computed from, if it is smaller than the operand."""
    sources = list(_sources(factor))
    if not sources or not all(is_loaded(value) or value.type.size < factor.type.size for value, _ in sources):
        return None
    value, embedding = max(sources, key=lambda entry: entry[0].type.size * entry[0].dtype.bits)
    is_smaller = value.type.size * value.dtype.bits < factor.type.size * factor.dtype.bits
    return (value, embedding) if is_loaded(value) and is_smaller else None


def is_decoded(factor: Value) -> bool:
    """Whether it is widened or unpacked from what was loaded, as quantised weights are."""
    return _packed_source(factor) is not None


def follows_from_dot(factor: Value) -> bool:
    """Whether each thread computes it from its part of another dot's result."""
    return not is_loaded(factor) and any(produced_by(value, *DOTS) for value, _ in _sources(factor))


def k_width(dot: Op) -> int:
    """How many neighbours along K a thread holds, in both operands of an `mma.sync`.

    The instruction asks for one word's worth, but a dot sums over K in any order, as long as A and B agree. So where an
    operand is decoded, each thread takes all that one word of its source decodes to.
    """
    a, b = factors_of(dot)
    widths = [_WORD_BYTES // a.dtype.bytes]
    if follows_from_dot(a):
        # Another dot's result is already in the instruction's own layout.
        return widths[0]
    for factor, k_axis in ((a, -1), (b, -2)):
        if source := _packed_source(factor):
            value, embedding = source
            k_bits = axis_bits(factor.shape, k_axis)
            unpacked = len(leading(k_bits, without(k_bits, embedding)))
            widths.append(max(1, _WORD_BYTES // value.dtype.bytes) << unpacked)
    # Four lanes share a row, and a thread reads at most one vector of the other operand.
    return max(widths[0], min(max(widths), a.shape[-1] // _LANES_IN_ROW, VECTOR_BYTES // a.dtype.bytes))


def loaded_operands(dot: Op) -> list[Op]:
    """The loads whose tiles the dot multiplies as they are, or merely rearranged."""
    loads = (produced_by(rearranged_source(factor)[0], *LOADS) for factor in factors_of(dot))
    return [load for load in loads if load]


def feeding_loads(body: Block) -> dict[Op, Op]:
    """The loads of a loop body whose data reaches an operand of one of its dots, each with the first such dot.

    A load that addresses another is left out, because it is needed earlier than the dot.
    """
    own = set(body.ops)
    found: dict[Op, Op] = {}
    seen: set[Value] = set()
    for dot in (op for op in body.ops if op.name == "dot"):
        pending = [*factors_of(dot), *variadic(dot, "scales")]
        while pending:
            value = pending.pop()
            if value in seen or value.op not in own or not value.shape:
                continue
            seen.add(value)
            if value.op.name in LOADS:
                found[value.op] = dot
            elif value.op.name != "dot":
                pending += inputs_of(value.op)
    return {op: found[op] for op in body.ops if op in found}


def scaling_loads(body: Block) -> dict[Op, Op]:
    """The loads of a loop body that scale a dot's result, if some scale varies by column, each with its dot.

    A thread holds a quarter of the columns, so it has no registers in which to fetch their scales early.
    """
    own = set(body.ops)
    found: dict[Op, Op] = {}
    for product in (op for op in body.ops if op.name in ("mul", "fma")):
        factors = product.operands[:2]
        for dot in filter(None, (produced_by(factor, "dot") for factor in factors)):
            pending, loads, by_column = [factor for factor in factors if factor.op is not dot], [], False
            while pending:
                value = pending.pop()
                by_column |= value.shape == (1, dot.result.shape[-1])
                if value.op in own and value.op.name == "load" and value.shape:
                    loads.append(value.op)
                elif value.op in own and value.op.name in ("mul", *REARRANGEMENTS, "broadcast"):
                    pending += value.op.operands
            found.update((load, dot) for load in loads if by_column and dot in own)
    return found
