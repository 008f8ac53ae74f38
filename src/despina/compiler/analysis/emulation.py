"""Notes each operation that the target has no instruction for, and that the emitter builds from others."""

from despina.compiler.notes import Notes
from despina.core import dtypes
from despina.core.targets import Target
from despina.ir import Function, Op


def note_emulations(function: Function, target: Target, notes: Notes) -> None:
    for op in function.body.walk():
        if text := _emulation(op, target):
            notes.add("emulated", f"{text}, which {target.name} lacks", op)


def _emulation(op: Op, target: Target) -> str:
    types = {value.dtype for value in (*op.operands, *op.results)}
    if op.name == "cast" and types & {dtypes.float8e4nv, dtypes.float8e5} and not target.has("fp8"):
        return "integer arithmetic stands in for FP8 conversions"
    if op.name == "atomic" and dtypes.bfloat16 in types and not target.has("bf16"):
        return "a compare-and-swap loop stands in for BF16 atomic addition"
    if op.name in ("descriptor_load", "descriptor_store") and not target.has("tma"):
        return "pointers and masks stand in for TMA"
    return ""
