"""What the signature of a jit function says of each parameter."""

from __future__ import annotations

import inspect
from typing import Any

from despina.core.dtypes import DType, PointerType

_SHORT_NAMES = {
    **dict.fromkeys(("bool", "int1", "uint1", "i1"), "u1"),
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{form}": f"fp{form}" for form in ("8e4nv", "8e5", "8e4b15", "8e4b8", "8e5b16", "16", "32", "64")},
    "int": "i32",
    "half": "fp16",
    "bfloat16": "bf16",
    "float": "fp32",
    "double": "fp64",
}


def annotation_text(annotation: object) -> str:
    """An annotation as signatures spell it: "i32", "*fp16", or "*kfp16" for a pointer to constants."""
    if isinstance(annotation, PointerType):
        return ("*k" if annotation.const else "*") + annotation_text(annotation.element_ty)
    text = annotation.name if isinstance(annotation, DType) else str(getattr(annotation, "__name__", annotation))
    text = text.strip()
    if text.startswith("const "):
        return "*k" + annotation_text(text.removeprefix("const ")).removeprefix("*")
    if text.startswith("*") or text.endswith("*"):
        return "*" + annotation_text(text[1:] if text.startswith("*") else text[:-1])
    text = text.removeprefix("tl.").removeprefix("triton.language.").removeprefix("despina.language.")
    if text.startswith("pointer_type(") and text.endswith(")"):
        return "*" + annotation_text(text.removeprefix("pointer_type(")[:-1])
    return _SHORT_NAMES.get(text.removesuffix("_t"), text)


class KernelParam:
    """`annotation_type` is the annotation where that names a scalar or pointer type, and otherwise empty."""

    def __init__(
        self,
        num: int,
        param: inspect.Parameter,
        do_not_specialize: bool = False,
        do_not_specialize_on_alignment: bool = False,
    ) -> None:
        self.num, self.name = num, param.name
        self.do_not_specialize = do_not_specialize
        self.do_not_specialize_on_alignment = do_not_specialize_on_alignment
        self.default: Any = param.default
        self.has_default = param.default is not param.empty
        annotated = param.annotation is not param.empty and param.annotation is not None
        self.annotation = annotation_text(param.annotation) if annotated else ""
        element = self.annotation.removeprefix("*k").removeprefix("*")
        self.annotation_type = self.annotation if element in _SHORT_NAMES.values() else ""
        self.is_constexpr = "constexpr" in self.annotation or "constexpr" in str(param.annotation)
        self.is_const = self.annotation == "const" or self.annotation.startswith("*k")

    def __repr__(self) -> str:
        return f"KernelParam({self.num}, {self.name!r})"
