"""`print` and `assert`, in the formats that a GPU gives them."""

from __future__ import annotations

import sys

import numpy as np

from despina.core.dtypes import DType
from despina.interp.errors import DeviceAssertionError
from despina.interp.formats import Array, bits_of, widen
from despina.interp.frame import Frame, Step
from despina.ir import Op


def _texts(values: Array, dtype: DType, hexadecimal: bool) -> list[str]:
    if dtype.kind == "pointer":
        return [f"{bits:#x}" for bits in bits_of(values).ravel().tolist()]
    if hexadecimal:
        return [f"0x{bits:0{dtype.bits // 4}x}" for bits in bits_of(values).ravel().tolist()]
    if dtype.kind == "float":
        return [f"{number:f}" for number in widen(values, dtype).ravel().tolist()]
    return [str(int(number)) for number in values.ravel().tolist()]


def _spaced(prefix: str, has_operands: bool) -> str:
    """Triton ends a prefix with a colon where values follow, and sets all but the shortest off with a space."""
    if has_operands and not prefix.endswith(": "):
        prefix = prefix.removesuffix(" ") + ": "
    return f" {prefix}" if len(prefix) > 2 and not prefix.startswith(" ") else prefix


def print_step(op: Op) -> Step:
    prefix = _spaced(op.attrs["prefix"], bool(op.operands))

    def step(frame: Frame) -> None:
        lines = [] if op.operands else [f"pid {frame.program_id}{prefix}\n"]
        for number, operand in enumerate(op.operands):
            label = f"(operand {number}) " if len(op.operands) > 1 else ""
            widths = [len(str(extent - 1)) for extent in operand.shape]
            texts = _texts(frame.values[operand], operand.dtype, bool(op.attrs.get("hex")))
            for index, text in zip(np.ndindex(operand.shape), texts):
                position = ", ".join(f"{at:{width}}" for at, width in zip(index, widths))
                lines.append(f"pid {frame.program_id} idx ({position}){prefix}{label}{text}\n")
        sys.stdout.write("".join(lines))

    return step


def assert_step(op: Op) -> Step:
    def step(frame: Frame) -> None:
        holds = frame.values[op.operands[0]]
        if not holds.all():
            element = [int(index) for index in np.unravel_index(np.argmin(holds), holds.shape)]
            place = f"in program {frame.program_id}" + (f", at element {element} of the tile" if element else "")
            message = f"device-side assert triggered {place}: Assertion `{op.attrs['message']}` failed."
            raise DeviceAssertionError(message, location=op.location)

    return step
