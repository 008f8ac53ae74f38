"""Direct access to IR operations, for library code."""

from __future__ import annotations

from typing import Any

from despina.language.context import builder, primitive
from despina.language.conversions import as_tensor, constant
from despina.language.shapes import aligned
from despina.language.values import tensor


@primitive
def emit(name: str, *operands: Any, **attrs: Any) -> Any:
    """Emit the IR operation `name`, and give its result, a tuple of several, or None.

    Operands are broadcast to one shape. A Python number takes the dtype of the first tensor, not counting the mask of
    a "select".
    """
    typed = [operand for operand in operands[name == "select" :] if isinstance(operand, tensor)]
    tensors = [
        constant(operand, typed[0].dtype) if typed and not isinstance(operand, tensor) else as_tensor(operand)
        for operand in operands
    ]
    results = tuple(map(tensor, builder().create(name, [operand.handle for operand in aligned(*tensors)], attrs)))
    return results[0] if len(results) == 1 else results or None
