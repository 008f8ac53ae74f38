"""Mixture of experts."""

from despina.ops.fused_moe.functions import experts, moe, route

__all__ = ["experts", "moe", "route"]
