"""Looks an operation up in the portable table or in the scheduled one."""

from despina.ir.nodes import Op
from despina.ir.scheduled import SCHEDULED_OPS
from despina.ir.table import OPS, Effect

SPECS = OPS | SCHEDULED_OPS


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
