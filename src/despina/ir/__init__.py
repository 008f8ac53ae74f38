"""The typed tile IR: SSA values, structured regions, and one table of operations."""

from despina.ir.builder import Builder
from despina.ir.nodes import Block, Function, Op, Param, Type, Value, constant_of
from despina.ir.printer import format_function
from despina.ir.specs import SPECS, effects_of, own_effects
from despina.ir.table import OPS, Effect, OpSpec
from despina.ir.verify import verify

__all__ = [
    "OPS",
    "SPECS",
    "Block",
    "Builder",
    "Effect",
    "Function",
    "Op",
    "OpSpec",
    "Param",
    "Type",
    "Value",
    "constant_of",
    "effects_of",
    "format_function",
    "own_effects",
    "verify",
]
