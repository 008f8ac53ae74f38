"""GEMM: matrix products of dense and quantised operands, and their planner."""

from despina.ops.gemm.functions import linear, matmul, plan
from despina.ops.gemm.plans import Plan

__all__ = ["Plan", "linear", "matmul", "plan"]
