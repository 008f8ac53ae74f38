"""Inline PTX."""

from __future__ import annotations

from typing import Any

from despina.language.context import builder, primitive, require
from despina.language.conversions import as_dtype, as_tensor
from despina.language.shapes import aligned
from despina.language.values import as_tuple, static_int, tensor


@primitive
def inline_asm_elementwise(asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int) -> Any:
    """Run PTX on `pack` elements of the broadcast `args` at a time. A tuple of dtypes gives a tuple of results.

    `$0`, `$1`, ... are the registers that `constraints` lists, results first. Elements narrower than 32 bits are
    packed into registers.
    """
    require(isinstance(asm, str) and isinstance(constraints, str), "inline PTX and its constraints must be strings")
    pack = static_int(pack, "`pack`")
    require(pack >= 1, f"`pack` must be at least 1, and is {pack}")
    operands = [operand.handle for operand in aligned(*map(as_tensor, as_tuple(args)))]
    attrs = {
        "text": asm,
        "constraints": constraints,
        "dtypes": tuple(map(as_dtype, as_tuple(dtype))),
        "pure": bool(is_pure),
        "pack": pack,
    }
    results = tuple(map(tensor, builder().create("asm", operands, attrs)))
    return results if isinstance(dtype, tuple) else results[0]
