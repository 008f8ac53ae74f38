"""The cuBLAS wrapper that Triton's tests and tutorials use as their reference. PyTorch calls cuBLAS here."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any


class CublasLt:
    def __init__(self, workspace: Any) -> None:
        self.workspace = workspace

    def matmul(self, a: Any, b: Any, out: Any) -> None:
        """`out = a @ b.T`. FP8 is summed at the tensor cores' own precision, as kernels sum it."""
        import torch

        if a.element_size() == 1:
            one = torch.ones((), device=a.device)
            out.copy_(torch._scaled_mm(a, b.T, one, one, out_dtype=out.dtype, use_fast_accum=True))
        else:
            torch.matmul(a, b.T, out=out)


nvidia = SimpleNamespace(cublas=SimpleNamespace(CublasLt=CublasLt))
