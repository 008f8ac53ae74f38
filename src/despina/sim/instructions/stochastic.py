"""`cvt.rs`: stochastic rounding (PTX ISA, "Data Movement and Conversion Instructions: cvt").

Random bits are added to the leading bits that the conversion discards. A carry rounds away from zero, and otherwise the
value is truncated.
"""

from __future__ import annotations

import numpy as np

from despina.sim.decoding import Builder, Opcode, assignment
from despina.sim.instructions.floating import clamp
from despina.sim.operands import Operands
from despina.sim.rounding import FORMATS, Format
from despina.sim.scalars import B32, F32, SCALARS, Array
from despina.sim.signals import Step

# The destination's type: its bits, the number of random bits for each input, and where those start in `rbits`.
# Of four inputs, the manual's text says only which 16 bits a pair shares. The first of a pair gets the upper byte here.
_FORMS = {
    "f16x2": (32, 13, (16, 0)),
    "bf16x2": (32, 16, (16, 0)),
    "e2m1x4": (16, 8, (24, 8, 16, 0)),
    **dict.fromkeys(("e4m3x4", "e5m2x4", "e2m3x4", "e3m2x4"), (32, 8, (24, 16, 8, 0))),
}


def _round(form: Format, values: Array, noise: Array, finite: bool) -> Array:
    """`noise` is a fraction of the last place that is kept. Every step is exact in float64, or far from a carry."""
    quantum = form.quantum(values)
    magnitude = np.floor(np.ldexp(np.abs(values), -quantum) + noise)
    return form.round(np.copysign(np.ldexp(magnitude, quantum), values), "rn", finite=finite)


def convert_stochastically(opcode: Opcode) -> Builder:
    name = opcode.require(*_FORMS)
    opcode.require("f32")
    (bits, random_bits, starts), form = _FORMS[name], FORMATS[name[:-2]]
    count, relu = len(starts), opcode.take("relu")
    finite = bool(opcode.require("satfinite") if count == 4 else opcode.take("satfinite"))
    target = SCALARS[f"b{bits}"]

    def convert(*registers: Array) -> Array:
        *inputs, random = registers
        packed = np.zeros(len(random), target.storage)
        for values, start in zip(inputs, starts):
            noise = (random >> start) % 2**random_bits / 2**random_bits
            codes = _round(form, FORMATS["f32"].decode(values), noise, finite)
            packed = packed << bits // count | (clamp(form, codes, "relu") if relu else codes)
        return packed

    def build(operands: Operands) -> Step:
        first, *inputs, random = operands.exactly(4 if count == 2 else 3)
        texts = inputs if count == 2 else operands.vector(inputs[0], 4)
        sources = [*(operands.source(text, F32) for text in texts), operands.source(random, B32)]
        return assignment(operands.destination(first, target), sources, convert)

    return build
