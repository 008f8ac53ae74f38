"""Mixture of experts."""

from despina.ops.fused_moe.layer import experts, moe
from despina.ops.fused_moe.routing import route

__all__ = ["experts", "moe", "route"]
