"""How wide the global-memory instructions of an access can be."""

from __future__ import annotations

from despina.compiler.analysis.axis_info import Facts
from despina.ir import Op, operand
from despina.ir.table import pointee
from despina.layout.global_memory import Pattern
from despina.layout.registers import VECTOR_BYTES


def pattern_of(access: Op, facts: Facts, masked: bool = True) -> Pattern:
    """Without `masked`, what the addresses alone would allow."""
    if "pattern" in access.attrs:
        # A copy's buffer is laid out for the load's pattern, which may not be provable of addresses that run ahead.
        return access.attrs["pattern"]
    pointers = access.operands[0]
    element_bytes = pointee(pointers.dtype).bytes
    widest = VECTOR_BYTES // element_bytes
    if access.name == "cas" or (access.attrs.get("order") and access.name != "atomic"):
        widest = 1
    patterns = []
    for axis, (along, mask) in enumerate(zip(facts[pointers], facts[operand(access, "mask")])):
        width = min(
            along.contiguous, max(1, along.divisor // element_bytes), mask.constant if masked else widest, widest
        )
        patterns.append(Pattern(pointers.shape, element_bytes, axis, along.contiguous, width, "edge" in access.attrs))
    return max(patterns, key=lambda pattern: (pattern.width, pattern.contiguous, pattern.axis))
