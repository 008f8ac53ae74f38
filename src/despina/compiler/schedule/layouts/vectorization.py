"""How wide the global-memory instructions of an access can be."""

from __future__ import annotations

import math

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.locality import ANYWHERE, Locality
from despina.ir import DOTS, Op, Value, operand
from despina.ir.table import pointee
from despina.layout.global_memory import SECTOR_BYTES, Pattern
from despina.layout.registers import VECTOR_BYTES

_SHORTEST_GROUP, _LONGEST_GROUP = 16, 256


def pattern_of(access: Op, axis_info: AxisInfoAnalysis, masked: bool = True) -> Pattern:
    """Without `masked`, what the addresses alone would allow."""
    if "pattern" in access.attrs:
        # A copy's buffer is laid out for the load's pattern, which may not be provable of addresses that run ahead.
        return access.attrs["pattern"]
    pattern = _widest_pattern(access, axis_info, masked)
    conditions = axis_info.assumed(access.operands[0], *([operand(access, "mask")] if masked else []))
    if conditions and pattern.width > 1:
        proved = _widest_pattern(access, axis_info.proved, masked)
        if (proved.axis, proved.width) != (pattern.axis, pattern.width):
            return pattern._replace(conditions=conditions)
    return pattern


def with_runs_for_quantizing(ops: list[Op], patterns: dict[Op, Pattern], threads: int) -> dict[Op, Pattern]:
    """Has a thread load as many neighbours as it stores in one vector of narrower elements, up to a sector.

    Every lane that holds a part of a group repeats the work on the group's scale, so fewer lanes should. And a load
    that is no vector anyway then needs no change of layout. Dots and splits have their own claims on layouts.
    """
    if any(op.name in (*DOTS, "split") for op in ops):
        return patterns
    stores = [pattern for op, pattern in patterns.items() if op.name == "store"]
    reductions = [(op.operands[0].type.size, op.results[0].type.size) for op in ops if op.name == "reduce"]
    in_groups = {size for size, groups in reductions if _SHORTEST_GROUP <= size // groups <= _LONGEST_GROUP}

    def with_run(load: Op, pattern: Pattern) -> Pattern:
        size = math.prod(pattern.shape)
        if load.name != "load" or load.attrs.get("order") or not (size in in_groups or pattern.width == 1):
            return pattern
        narrower = [each for each in stores if each.element_bytes < pattern.element_bytes]
        stored = max((each.width for each in narrower if math.prod(each.shape) == size), default=1)
        run = min(stored, pattern.contiguous, SECTOR_BYTES // pattern.element_bytes, size // threads)
        return pattern._replace(run=run) if run > pattern.width else pattern

    return {op: with_run(op, pattern) for op, pattern in patterns.items()}


def _widest_pattern(access: Op, axis_info: AxisInfoAnalysis, masked: bool) -> Pattern:
    pointers = access.operands[0]
    element_bytes = pointee(pointers.dtype).bytes
    widest = VECTOR_BYTES // element_bytes
    if access.name == "cas" or (access.attrs.get("order") and access.name != "atomic"):
        widest = 1
    patterns = []
    for axis, (along, mask) in enumerate(zip(axis_info[pointers], axis_info[operand(access, "mask")])):
        aligned = max(1, along.divisibility // element_bytes)
        width = min(along.contiguity, aligned, mask.constancy if masked else widest, widest)
        patterns.append(Pattern(pointers.shape, element_bytes, axis, along.contiguity, width, "edge" in access.attrs))
    best = max(patterns, key=lambda pattern: (pattern.width, pattern.contiguous, pattern.axis))
    if best.contiguous > 1 or not pointers.shape:
        return best
    if len(patterns) > 1:
        return _likeliest(patterns, pointers, axis_info)
    # A flat index that is taken apart and put together again mostly runs on. L1 forgives a load that ignores this.
    is_computed = access.name != "load" and Locality(axis_info).step_along(pointers, 0) < ANYWHERE
    return best._replace(contiguous=pointers.shape[0]) if is_computed else best


def _likeliest(patterns: list[Pattern], pointers: Value, axis_info: AxisInfoAnalysis) -> Pattern:
    """Of axes that prove nothing, the one whose neighbours probably lie closest."""
    locality = Locality(axis_info)
    steps = [locality.step_along(pointers, pattern.axis) or math.inf for pattern in patterns]
    best = min(reversed(patterns), key=lambda pattern: steps[pattern.axis])
    shares_sectors = steps[best.axis] * best.element_bytes <= SECTOR_BYTES // 2
    return best._replace(contiguous=best.shape[best.axis]) if shares_sectors else best
