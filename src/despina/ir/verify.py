"""Checks that a function is well formed: definitions dominate uses, and every type rule holds."""

from despina.core.errors import InternalError
from despina.ir.nodes import Block, Function, Value
from despina.ir.specs import SPECS


def verify(function: Function) -> None:
    _verify_block(function.body, set())


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.args)
    for op in block.ops:
        if not visible.issuperset(op.operands):
            raise InternalError(f"{op} uses a value that is not in scope")
        for region in op.regions:
            _verify_block(region, visible)
        expected = SPECS[op.name].rule([operand.type for operand in op.operands], op.attrs, op.regions)
        if list(expected) != [result.type for result in op.results]:
            raise InternalError(f"{op} should give {expected}")
        if any(extent < 1 or extent & (extent - 1) for type in expected for extent in type.shape):
            raise InternalError(f"{op} gives a tile whose extents are not powers of two: {expected}")
        visible.update(op.results)
    if not visible.issuperset(block.yields):
        raise InternalError("a block yields a value that is not in scope")
    visible.difference_update(block.args, *(op.results for op in block.ops))
