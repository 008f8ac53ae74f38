"""How wide the global-memory instructions of an access can be."""

from __future__ import annotations

import math

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.locality import ANYWHERE, Locality
from despina.ir import Op, Value, operand
from despina.ir.table import pointee
from despina.layout.global_memory import SECTOR_BYTES, Pattern
from despina.layout.registers import VECTOR_BYTES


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
