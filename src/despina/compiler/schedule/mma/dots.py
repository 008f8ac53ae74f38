"""Which unit runs each dot, and which loads feed it."""

from __future__ import annotations

from despina.compiler.analysis.movement import rearranged_source
from despina.compiler.schedule.context import Context
from despina.core import dtypes
from despina.ir import Block, Op, Value
from despina.ir.rewrite import inputs_of, produced_by
from despina.layout.fragments import MMA_K_BYTES, WARPGROUP_WARPS, WGMMA_ROWS
from despina.layout.tensor_memory import TENSOR_COLUMNS, TENSOR_LANES, accumulator_columns

LOADS = ("load", "descriptor_load")


def uses_tensor_cores(dot: Op) -> bool:
    a = dot.operands[0]
    exact = a.dtype is dtypes.float64 or (a.dtype is dtypes.float32 and dot.attrs.get("precision") != "tf32")
    return not exact and a.shape[-1] * a.dtype.bytes >= MMA_K_BYTES


def is_asynchronous(op: Op, context: Context) -> bool:
    """Whether a dot runs on wgmma or tcgen05."""
    if op.name != "dot" or context.warps % WARPGROUP_WARPS or not uses_tensor_cores(op) or len(op.result.shape) != 2:
        return False
    rows, columns = shape = op.result.shape
    if not context.target.has("tcgen05"):
        return context.target.has("wgmma") and rows >= WGMMA_ROWS and columns >= 8
    fits = rows >= TENSOR_LANES and columns >= 16 and accumulator_columns(shape) <= TENSOR_COLUMNS
    return len(op.operands) > 3 or (fits and op.result.dtype is dtypes.float32 and context.choices.tensor_memory)


def fragment_bytes(dot: Op) -> int:
    """The element size that the fragments of an `mma.sync` are laid out for.

    A dot sums over K in any order, as long as A and B agree. So if an operand was widened from a narrower type, both
    take that type's fragments, in which it can be read by `ldmatrix` and converted a word at a time.
    """
    a = dot.operands[0]
    casts = (produced_by(rearranged_source(operand)[0], "cast") for operand in dot.operands[:2])
    sources = [cast.operands[0].dtype.bytes if cast else a.dtype.bytes for cast in casts]
    # An A that was narrowed is usually another dot's result, which is already in the right layout.
    return a.dtype.bytes if sources[0] > a.dtype.bytes else max(min(sources), MMA_K_BYTES // a.shape[-1])


def loaded_operands(dot: Op) -> list[Op]:
    """The loads whose tiles the dot multiplies as they are, or merely rearranged."""
    loads = (produced_by(rearranged_source(operand)[0], *LOADS) for operand in dot.operands[:2])
    return [load for load in loads if load]


def feeding_loads(body: Block) -> dict[Op, Op]:
    """The loads of a loop body whose data reaches an operand of one of its dots, each with the first such dot.

    A load that addresses another is left out, because it is needed earlier than the dot.
    """
    own = set(body.ops)
    found: dict[Op, Op] = {}
    seen: set[Value] = set()
    for dot in (op for op in body.ops if op.name == "dot"):
        pending = [*dot.operands[:2], *dot.operands[3:]]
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
