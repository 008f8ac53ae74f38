"""Loop-invariant code motion. No pure operation can fault, so one may leave even a loop that never runs."""

from despina.ir import CARRYING_LOOPS, Block, Effect, Value, effects_of
from despina.ir.rewrite import inputs_of


def hoist_invariants(block: Block) -> None:
    ops = []
    for op in block.ops:
        for region in op.regions:
            hoist_invariants(region)
        if op.name in CARRYING_LOOPS:
            for region in op.regions:
                varying: set[Value] = set(region.args)
                staying = []
                for inner in region.ops:
                    # Inline assembly that calls itself pure may still rely on the loop having been entered.
                    pinned = inner.name in ("for", "while", "asm", "dot") or effects_of(inner) != Effect.NONE
                    if pinned or not varying.isdisjoint(inputs_of(inner)):
                        staying.append(inner)
                        varying.update(inner.results)
                    else:
                        ops.append(inner)
                region.ops = staying
        ops.append(op)
    block.ops = ops
