"""Copying IR, with changes: the walk that passes share."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence

from despina.ir.builder import Builder
from despina.ir.nodes import Block, Function, Op, Value


class Rewriter:
    """Rebuilds operations through a builder. A pass overrides `rewrite` and calls `copy` for what it leaves alone."""

    def __init__(self, builder: Builder, mapping: MutableMapping[Value, Value] | None = None) -> None:
        self.builder = builder
        self.mapping = {} if mapping is None else mapping

    @staticmethod
    def builder_like(function: Function) -> Builder:
        return Builder(Function(function.name, function.params, function.location))

    def run(self, function: Function) -> Function:
        self.inline(function.body, self.builder.function.body.args)
        return self.builder.function

    def new(self, value: Value) -> Value:
        """A value that was defined outside the copied part stands for itself."""
        return self.mapping.get(value, value)

    def all_new(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self.mapping.get(value, value) for value in values)

    def inline(self, block: Block, args: Sequence[Value]) -> tuple[Value, ...]:
        """Rebuilds the block's operations where the builder stands, and returns its yields."""
        self.mapping.update(zip(block.args, args))
        self.replay(block.ops)
        return self.all_new(block.yields)

    def replay(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.builder.location = op.location
            self.mapping.update(zip(op.results, self.rewrite(op)))

    def rewrite(self, op: Op) -> Sequence[Value]:
        return self.copy(op)

    def copy(self, op: Op) -> Sequence[Value]:
        regions = []
        for region in op.regions:
            with self.builder.region([arg.type for arg in region.args]) as block:
                block.yields = self.inline(region, block.args)
            regions.append(block)
        self.builder.location = op.location
        return self.builder.create(op.name, self.all_new(op.operands), op.attrs, regions)


def copy_function(function: Function) -> Function:
    return Rewriter(Rewriter.builder_like(function)).run(function)


def blocks_of(block: Block) -> Iterator[Block]:
    yield block
    for op in block.walk():
        yield from op.regions


def inputs_of(op: Op) -> list[Value]:
    """The operands of an operation, and every value that its regions use."""
    inputs = list(op.operands)
    for region in op.regions:
        inputs += region.yields
        for inner in region.ops:
            inputs += inputs_of(inner)
    return inputs


def ops_behind(tiles: Iterable[Value], passes: Callable[[Op], bool]) -> Iterator[Op]:
    """The operations that some tiles follow from, nearest first. The walk goes on through those that `passes`."""
    pending, seen = deque(tiles), set()
    while pending:
        value = pending.popleft()
        if value.shape and (op := value.op) is not None and op not in seen:
            seen.add(op)
            yield op
            if passes(op):
                pending += inputs_of(op)


def users_of(block: Block) -> defaultdict[Value, list[Op | Block]]:
    """Each use of each value. A yield is listed as its block."""
    users: defaultdict[Value, list[Op | Block]] = defaultdict(list)
    for inner in blocks_of(block):
        for op in inner.ops:
            for operand in op.operands:
                users[operand].append(op)
        for value in inner.yields:
            users[value].append(inner)
    return users


def substitute(block: Block, replacements: dict[Value, Value]) -> None:
    """Change the uses of some values throughout a block that is still being built."""
    block.yields = tuple(replacements.get(value, value) for value in block.yields)
    for op in block.ops:
        op.operands = tuple(replacements.get(value, value) for value in op.operands)
        for region in op.regions:
            substitute(region, replacements)


def carried_of(loop: Op) -> Iterator[tuple[Value, tuple[Value, ...], Value, Value]]:
    """For each value that a `for` or `while` carries: its initial value, region arguments, next value and result."""
    count = len(loop.results)
    if count:
        args = zip(*(region.args[-count:] for region in loop.regions))
        yield from zip(loop.operands[-count:], args, loop.regions[-1].yields, loop.results)


def produced_by(value: Value, *names: str) -> Op | None:
    return value.op if value.op is not None and value.op.name in names else None
