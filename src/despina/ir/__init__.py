"""The typed tile IR: SSA values, structured regions, and one table of operations."""

from despina.ir.builder import Builder
from despina.ir.nodes import Block, Function, Op, Param, Type, Value, constant_of
from despina.ir.printer import format_function
from despina.ir.table import OPS, Effect, OpSpec, effects_of
from despina.ir.verify import verify

__all__ = [
    "OPS",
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
    "verify",
]
