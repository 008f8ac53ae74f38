"""Rewrites pointers, or a tile of integers, that a loop only shifts, as the first value plus one carried scalar.

    for k, carrying p = base + offsets:                 for k, carrying shift = 0:
      load(p); p += 64                      becomes       load(base + offsets + shift); shift += 64

A tile then needs no registers across iterations, and address analysis sees through to the argument.
"""

from __future__ import annotations

from collections.abc import Sequence

from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, Function, Op, Type, Value
from despina.ir.rewrite import Rewriter, carried_of, produced_by

Steps = list[tuple[str, Value]]


def scalarize_carried_tiles(function: Function) -> Function:
    """An inner loop must be rewritten before the loop around it can be, so this repeats until nothing changes."""
    while any(_shifts(op) for op in function.body.walk()):
        function = _Scalarizer(Rewriter.builder_like(function)).run(function)
    return function


def _steps(arg: Value, following: Value) -> Steps | None:
    """The scalars that lead from `arg` to `following`."""
    steps = []
    while following is not arg:
        op = produced_by(following, "addptr", "add", "sub", "hint")
        if op is None:
            return None
        if op.name == "hint":
            (following,) = op.operands
            continue
        following, step = op.operands
        if op.name == "add" and _scalar_of(step) is None:
            following, step = step, following
        if (scalar := _scalar_of(step)) is None:
            return None
        steps.append(("sub" if op.name == "sub" else "add", scalar))
    return steps


def _scalar_of(tile: Value) -> Value | None:
    if not tile.shape:
        return tile
    op = produced_by(tile, "broadcast")
    return op.operands[0] if op and not op.operands[0].shape else None


def _shifts(op: Op) -> dict[int, Steps]:
    if op.name not in CARRYING_LOOPS:
        return {}
    found = {}
    for position, (initial, args, following, _) in enumerate(carried_of(op)):
        is_index = initial.dtype.kind == "pointer" or (initial.shape and initial.dtype.integral)
        if is_index and (steps := _steps(args[-1], following)) is not None:
            found[position] = steps
    return found


class _Scalarizer(Rewriter):
    def rewrite(self, op: Op) -> Sequence[Value]:
        shifts = _shifts(op)
        if not shifts:
            return self.copy(op)
        builder = self.builder
        operands = list(self.all_new(op.operands))
        first = len(operands) - len(op.results)
        tiles = {position: operands[first + position] for position in shifts}
        for position, tile in tiles.items():
            operands[first + position] = builder.const(0, tile.dtype if tile.dtype.integral else dtypes.int64)

        def expanded(carried: Sequence[Value]) -> list[Value]:
            values = list(carried)
            for position, tile in tiles.items():
                shift = builder.broadcast(values[position], tile.shape)
                values[position] = builder.emit("add" if tile.dtype.integral else "addptr", tile, shift)
            return values

        counter: list[Type] = [operands[0].type] if op.name == "for" else []
        regions = []
        for region in op.regions:
            with builder.region(counter + [value.type for value in operands[first:]]) as block:
                carried = block.args[len(counter) :]
                yields = list(self.inline(region, [*block.args[: len(counter)], *expanded(carried)]))
                if region is op.regions[-1]:
                    for position, steps in shifts.items():
                        total = carried[position]
                        for name, step in steps:
                            total = builder.emit(name, total, builder.cast(self.new(step), total.dtype, implicit=True))
                        yields[position] = total
                block.yields = tuple(yields)
            regions.append(block)
        builder.location = op.location
        return expanded(builder.create(op.name, operands, op.attrs, regions))
