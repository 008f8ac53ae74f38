"""Which kind of MMA runs each dot, and which loads feed it."""

from __future__ import annotations

from despina.compiler.analysis.movement import rearranged_source
from despina.compiler.schedule.context import Context
from despina.ir import Block, Op, Value, operand, variadic
from despina.ir.mma import FMA, MMA_SYNC, MmaKind, suits_tensor_cores
from despina.ir.rewrite import inputs_of, produced_by
from despina.layout.fragments import MMA_K_BYTES

LOADS = ("load", "descriptor_load")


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


def has_fp8_instruction(dot: Op, context: Context) -> bool:
    return context.target.has("fp8") and (context.target.has("fp8_mma") or is_asynchronous(dot, context))


def factors_of(dot: Op) -> tuple[Value, Value]:
    return operand(dot, "a"), operand(dot, "b")


def fragment_bytes(dot: Op) -> int:
    """The element size that the fragments of an `mma.sync` are laid out for.

    A dot sums over K in any order, as long as A and B agree. So if an operand was widened from a narrower type, both
    take that type's fragments, in which it can be read by `ldmatrix` and converted a word at a time.
    """
    a = operand(dot, "a")
    casts = (produced_by(rearranged_source(factor)[0], "cast") for factor in factors_of(dot))
    sources = [cast.operands[0].dtype.bytes if cast else a.dtype.bytes for cast in casts]
    # An A that was narrowed is usually another dot's result, which is already in the right layout.
    return a.dtype.bytes if sources[0] > a.dtype.bytes else max(min(sources), MMA_K_BYTES // a.shape[-1])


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
