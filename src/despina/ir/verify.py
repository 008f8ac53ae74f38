"""Checks a function against the operation table, and that each definition dominates its uses."""

from despina.core.errors import InternalError
from despina.ir.nodes import Block, Function, Op, Value
from despina.ir.scheduled import InFlight
from despina.ir.schema import OpSpec, Trait, require
from despina.ir.specs import SPECS


def verify(function: Function) -> None:
    _verify_block(function.body, set())


def _verify_block(block: Block, visible: set[Value]) -> None:
    visible.update(block.args)
    for op in block.ops:
        try:
            require(visible.issuperset(op.operands), "uses a value that is not in scope")
            _verify_op(op)
        except InternalError as broken:
            types = [operand.type for operand in op.operands]
            raise InternalError(f"`{op.name}` {broken}, and was given {types} with {op.attrs}") from None
        for region in op.regions:
            _verify_block(region, visible)
        visible.update(op.results)
    require(visible.issuperset(block.yields), "a block yields a value that is not in scope")
    visible.difference_update(block.args, *(op.results for op in block.ops))


def _verify_op(op: Op) -> None:
    require(op.name in SPECS, "is not in the operation table")
    spec = SPECS[op.name]
    names = spec.operands.split()
    if names and names[-1].startswith("*"):
        require(len(op.operands) >= len(names) - 1, f"takes ({spec.operands})")
    else:
        require(len(op.operands) == len(names), f"takes ({spec.operands})")
    require(len(op.regions) == spec.regions, f"has {spec.regions} regions")
    _verify_attributes(op, spec)
    if not spec.traits & Trait.TAKES_IN_FLIGHT:
        owned = any(isinstance(operand.dtype, InFlight) for operand in op.operands)
        require(not owned, "may not touch an accumulator that is in flight")
    expected = list(spec.rule([operand.type for operand in op.operands], op.attrs, op.regions))
    require(expected == [result.type for result in op.results], f"should give {expected}")
    require(all(result.op is op for result in op.results), "has another operation's result")
    extents = (extent for type in expected for extent in type.shape)
    require(all(extent > 0 and not extent & (extent - 1) for extent in extents), "gives extents of powers of two")


def _verify_attributes(op: Op, spec: OpSpec) -> None:
    for key, value in op.attrs.items():
        require(key in spec.attrs, f"has no attribute `{key}`")
        require(spec.attrs[key].accepts(value), f"cannot have {value!r} as `{key}`")
    for key, attribute in spec.attrs.items():
        require(key in op.attrs or not attribute.required, f"needs the attribute `{key}`")
