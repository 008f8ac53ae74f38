"""Arithmetic on two 16-bit floats at a time (PTX ISA 9.7.4)."""

from __future__ import annotations

from despina.compiler.ptx.casts import type_name
from despina.compiler.ptx.elements import constant
from despina.compiler.ptx.writer import Writer
from despina.core import dtypes
from despina.core.dtypes import DType
from despina.core.targets import Target

_ON_SIGNS = {"neg": ("xor.b32", "0x80008000"), "abs": ("and.b32", "0x7fff7fff")}


def half_arithmetic(
    writer: Writer, target: Target, name: str, dtype: DType, *words: str, propagate_nan: bool = False
) -> str:
    pair = f"{type_name(dtype)}x2"
    if name in _ON_SIGNS:
        opcode, mask = _ON_SIGNS[name]
        return writer.pure("r", opcode, *words, mask)
    if name in ("min", "max"):
        return writer.pure("r", f"{name}{'.NaN' if propagate_nan else ''}.{pair}", *words)
    if name != "fma" and dtype is dtypes.bfloat16 and not target.has("bf16"):
        # Only the fused operation exists. Adding -0 changes no product, not even a zero.
        left, right = words
        extra = constant(writer, {"add": 1.0, "sub": -1.0, "mul": -0.0}[name], dtype)[0]
        name, words = "fma", (left, right, extra) if name == "mul" else (right, extra, left)
    return writer.pure("r", f"{name}.rn.{pair}", *words)
