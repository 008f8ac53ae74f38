"""A guess at how far apart in memory a tile's neighbours lie, for when no axis is proved contiguous.

    i = pid * 128 + tl.arange(0, 128)
    p + (i % width + i // width * row_stride)[:, None] + (c * channel_stride)[None, :]

Here the first axis mostly steps by one element, though any step may cross the end of a row. The guess only picks the
axis that a warp's lanes run along, so a wrong one costs time and nothing else.
"""

from __future__ import annotations

from despina.compiler.analysis.axis_info import AxisInfoAnalysis
from despina.compiler.analysis.movement import embedding_of
from despina.ir import REARRANGEMENTS, Value, constant_of
from despina.layout.bits import axis_bits

# The size that is supposed of an unknown stride or extent, times what is known to divide it.
_USUAL_SIZE = 64
_MAX_KNOWN_DIVISOR = 16
ANYWHERE = float(1 << 20)


class Locality:
    def __init__(self, axis_info: AxisInfoAnalysis) -> None:
        self._axis_info = axis_info
        self._known: dict[tuple[Value, int], float] = {}

    def step_along(self, pointers: Value, axis: int) -> float:
        """The mean distance between neighbours, in elements. It is zero if they are equal, or if there are none."""
        bits = axis_bits(pointers.shape, axis)
        return self._step(pointers, bits[0]) if bits else 0.0

    def _step(self, value: Value, bit: int) -> float:
        """How much the value changes with one bit of its index."""
        if (value, bit) not in self._known:
            # A carried value that depends on itself is judged by what else it depends on.
            self._known[value, bit] = 0.0
            if value.shape and bit not in self._axis_info.constant_bits(value):
                self._known[value, bit] = self._derive(value, bit)
        return self._known[value, bit]

    def _derive(self, value: Value, bit: int) -> float:
        op = value.op
        if sources := self._axis_info.sources_of(value):
            return max(self._step(source, bit) for source in sources)
        if op is None:
            return ANYWHERE
        if op.name == "iota":
            return bit
        if op.name in REARRANGEMENTS:
            embedding = embedding_of(op)
            return self._step(op.operands[0], 1 << embedding.index(bit)) if bit in embedding else 0.0
        if op.name in ("add", "sub", "addptr", "or", "xor"):
            return sum(self._step(operand, bit) for operand in op.operands)
        if op.name in ("cast", "hint", "neg", "rem", "and", "min", "max", "select"):
            return max(self._step(operand, bit) for operand in op.operands[op.name == "select" :])
        if op.name not in ("mul", "div", "shl", "shr"):
            return ANYWHERE
        left, right = op.operands
        if op.name == "mul":
            return self._step(left, bit) * self._size(right) + self._step(right, bit) * self._size(left)
        factor = self._size(right) if op.name == "div" else 2 ** min(constant_of(right) or 0, 32)
        return self._step(left, bit) * factor if op.name == "shl" else self._step(left, bit) / factor

    def _size(self, value: Value) -> float:
        return abs(constant_of(value) or _USUAL_SIZE * min(self._axis_info.divisibility(value), _MAX_KNOWN_DIVISOR))
