"""Looks an operation up in the portable table or in the scheduled one."""

from despina.ir.nodes import Op
from despina.ir.scheduled import SCHEDULED_OPS
from despina.ir.table import OPS, Effect

SPECS = OPS | SCHEDULED_OPS
_ON_CHIP = SCHEDULED_OPS.keys() - {"cp_async", "tma_load", "tma_store", "cta_barrier"}


def own_effects(op: Op) -> Effect:
    declared = SPECS[op.name].effects
    return declared(op.attrs) if callable(declared) else declared


def effects_of(op: Op) -> Effect:
    """Those of its regions included."""
    effects = own_effects(op)
    for region in op.regions:
        for inner in region.ops:
            effects |= effects_of(inner)
    return effects


def reaches_global_memory(op: Op) -> bool:
    """Whether it, or anything within it, may. Assembly that calls itself pure is not taken at its word."""
    within = (op, *(inner for region in op.regions for inner in region.walk()))
    return any(inner.name == "asm" or (inner.name not in _ON_CHIP and own_effects(inner)) for inner in within)
