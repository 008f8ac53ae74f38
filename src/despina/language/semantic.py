"""The `_semantic` object that other projects' builtins receive, with the part of Triton's interface that they use."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from despina.language import arithmetic, conversions, shapes
from despina.language.constants import unwrap
from despina.language.context import Compilation
from despina.language.values import tensor


class TritonSemantic:
    """A builtin mostly passes this on to functions of `tl`, which accept it and have no need of it."""

    tensor = tensor

    def __init__(self, compilation: Compilation) -> None:
        self.builder = SimpleNamespace(options=compilation.options)

    def to_tensor(self, x: Any, check_type: bool = True) -> Any:
        return conversions.to_tensor(x) if check_type or conversions.is_number(unwrap(x)) else x

    def bitcast(self, input: Any, dst_ty: Any) -> Any:
        return conversions.cast(input, dst_ty, bitcast=True)

    def binary_op_type_checking_impl(self, lhs: Any, rhs: Any) -> tuple[Any, ...]:
        return tuple(arithmetic.promoted(unwrap(lhs), unwrap(rhs), "this builtin"))

    cast, full, arange = staticmethod(conversions.cast), staticmethod(shapes.full), staticmethod(shapes.arange)
    program_id, num_programs = staticmethod(shapes.program_id), staticmethod(shapes.num_programs)
    expand_dims, permute = staticmethod(shapes.expand_dims), staticmethod(shapes.permute)
    splat = broadcast_impl_shape = staticmethod(shapes.broadcast_to)
    broadcast_impl_value = staticmethod(shapes.broadcast)
    add, sub, mul = staticmethod(arithmetic.add), staticmethod(arithmetic.sub), staticmethod(arithmetic.mul)
    minimum, maximum = staticmethod(arithmetic.minimum), staticmethod(arithmetic.maximum)
    where = staticmethod(arithmetic.where)
