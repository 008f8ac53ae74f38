"""Which unit runs each dot, and which loads feed it."""

from __future__ import annotations

from despina.core import dtypes
from despina.ir import Block, Op, Value
from despina.ir.rewrite import inputs_of, produced_by
from despina.layout.fragments import DEPTH_BYTES, WARPGROUP_WARPS, WGMMA_ROWS
from despina.passes.movement import rearranged_source
from despina.schedule.context import Context

LOADS = ("load", "load_window")


def uses_tensor_cores(dot: Op) -> bool:
    a = dot.operands[0]
    exact = a.dtype is dtypes.float64 or (a.dtype is dtypes.float32 and dot.attrs.get("precision") != "tf32")
    return not exact and a.shape[-1] * a.dtype.bytes >= DEPTH_BYTES


def uses_wgmma(op: Op, context: Context) -> bool:
    if op.name != "dot" or not context.target.has("wgmma") or context.warps % WARPGROUP_WARPS:
        return False
    shape = op.result.shape
    return uses_tensor_cores(op) and len(shape) == 2 and shape[0] >= WGMMA_ROWS and shape[1] >= 8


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
        pending = list(dot.operands[:2])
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
