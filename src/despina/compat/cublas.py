"""The cuBLAS wrapper that Triton's tests and tutorials use as their reference. PyTorch calls cuBLAS here."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any


class CublasLt:
    def __init__(self, workspace: Any) -> None:
        self.workspace = workspace

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        """`out = a @ b.T`. FP8 operands are widened first, which is exact."""
        left, right = (operand.half() if operand.element_size() == 1 else operand for operand in (a, b))
        out.copy_(left @ right.T)


nvidia = SimpleNamespace(cublas=SimpleNamespace(CublasLt=CublasLt))
