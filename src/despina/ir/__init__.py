"""The typed tile IR: SSA values, structured regions, and one table of operations."""

from despina.ir.builder import Builder
from despina.ir.nodes import Block, Function, Op, Param, Type, Value, constant_of
from despina.ir.printer import format_function
from despina.ir.schema import Effect, OpSpec, Trait
from despina.ir.specs import (
    CARRYING_LOOPS,
    DESCRIPTOR_ACCESSES,
    DOTS,
    ELEMENTWISE,
    LOOPS,
    POINTER_ACCESSES,
    REARRANGEMENTS,
    SPECS,
    THREAD_LOCAL,
    buffers_of,
    effects_of,
    names_with,
    operand,
    own_effects,
    variadic,
)
from despina.ir.table import OPS
from despina.ir.verify import verify

__all__ = [
    "CARRYING_LOOPS",
    "DESCRIPTOR_ACCESSES",
    "DOTS",
    "ELEMENTWISE",
    "LOOPS",
    "OPS",
    "POINTER_ACCESSES",
    "REARRANGEMENTS",
    "SPECS",
    "THREAD_LOCAL",
    "Block",
    "Builder",
    "Effect",
    "Function",
    "Op",
    "OpSpec",
    "Param",
    "Trait",
    "Type",
    "Value",
    "buffers_of",
    "constant_of",
    "effects_of",
    "format_function",
    "names_with",
    "operand",
    "own_effects",
    "variadic",
    "verify",
]
