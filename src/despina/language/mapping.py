"""`tl.map_elementwise`: a scalar function is traced once, and its operations are then repeated on whole tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from despina.core import dtypes
from despina.ir import CARRYING_LOOPS, ELEMENTWISE, Block, Op, Value
from despina.language.arithmetic import where
from despina.language.context import builder, current, primitive, require
from despina.language.conversions import as_tensor, constant
from despina.language.reductions import reduce_or
from despina.language.shapes import aligned, interleave, reshaped, split, stretched
from despina.language.values import Shape, as_tuple, static_shape, tensor

# The operand that is the mask of each memory operation.
_MASK_AT = {"load": 1, "store": 2, "atomic": 2, "cas": 3}
_UNIFORM = ("const", "program_id", "num_programs")


class _Widener:
    """Replays scalar operations on tiles. `active` marks the elements whose own control flow reaches them."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.tiles: dict[Value, tensor] = {}

    def tile(self, value: Value) -> tensor:
        return self.tiles[value] if value in self.tiles else stretched(tensor(value), self.shape)

    def block(self, block: Block, args: Sequence[tensor], active: tensor) -> list[tensor]:
        self.tiles.update(zip(block.args, args))
        for op in block.ops:
            builder().location = op.location
            self.tiles.update(zip(op.results, self.op(op, list(map(self.tile, op.operands)), active)))
        return list(map(self.tile, block.yields))

    def op(self, op: Op, operands: list[tensor], active: tensor) -> Sequence[tensor]:
        if op.name == "if":
            taken = self.block(op.regions[0], (), active & operands[0])
            otherwise = self.block(op.regions[1], (), active & ~operands[0])
            return [where(operands[0], *pair) for pair in zip(taken, otherwise)]
        if op.name in CARRYING_LOOPS:
            return self.loop(op, operands, active)
        if op.name == "hint":
            return operands
        if op.name in _MASK_AT:
            operands[_MASK_AT[op.name]] &= active
        elif op.name == "assert":
            operands[0] |= ~active
        else:
            require(
                op.name in ELEMENTWISE or op.name in _UNIFORM or (op.name == "asm" and op.attrs["pure"]),
                f"a function that is mapped over elements computes on scalars, and cannot use `{op.name}`",
                "move this out of the function",
            )
        results = builder().create(op.name, [operand.handle for operand in operands], op.attrs)
        return [stretched(tensor(result), self.shape) for result in results]

    def loop(self, op: Op, operands: list[tensor], active: tensor) -> list[tensor]:
        """Iterate until the last element is done. Those that finish earlier keep their values."""
        counted = op.name == "for"
        step = op.operands[2].op if counted else None
        downward = step is not None and step.name == "const" and step.attrs["value"] < 0

        def going(state: list[tensor], active: tensor) -> tensor:
            if counted:
                return active & (state[0] > operands[1] if downward else state[0] < operands[1])
            return active & self.block(op.regions[0], state, active)[0]

        state = [operands[0], *operands[3:]] if counted else operands
        initial = [part.handle for part in (going(state, active), *state)]
        with builder().region([value.type for value in initial]) as test:
            test.yields = (reduce_or(tensor(test.args[0])).handle,)
        with builder().region([value.type for value in initial]) as body:
            active, *state = map(tensor, body.args)
            stepped = ([state[0] + operands[2]] if counted else []) + self.block(op.regions[-1], state, active)
            state = [where(active, new, old) for new, old in zip(stepped, state)]
            body.yields = tuple(part.handle for part in (going(state, active), *state))
        return list(map(tensor, builder().create("while", initial, regions=[test, body])[1 + counted :]))


def _deal(tile: tensor, hands: int) -> list[tensor]:
    """Hand i gets the elements i, i + hands, ... of a vector."""
    if hands == 1:
        return [tile]
    even, odd = (_deal(half, hands // 2) for half in split(reshaped(tile, (tile.numel // 2, 2))))
    return [hand for pair in zip(even, odd) for hand in pair]


def _collect(hands: Sequence[tensor]) -> tensor:
    return hands[0] if len(hands) == 1 else interleave(_collect(hands[::2]), _collect(hands[1::2]))


@primitive
def map_elementwise(scalar_fn: Any, *args: Any, pack: int = 1) -> Any:
    """Apply a jit function, which may branch, to each element of the broadcast `args`.

    With `pack`, it takes that many neighbouring elements of each argument, and returns as many of each result.
    """
    require(args, "`tl.map_elementwise` needs a tensor to map over")
    tiles, (pack,) = aligned(*map(as_tensor, args)), static_shape(pack)
    shape, location = tiles[0].shape, builder().location
    require(tiles[0].numel >= pack, f"`pack={pack}` is more than the elements of {tiles[0]}")
    if pack > 1:
        tiles = [hand for tile in tiles for hand in _deal(reshaped(tile, (tile.numel,)), pack)]
    with builder().region([tile.handle.type._replace(shape=()) for tile in tiles]) as traced:
        returned = current().call(scalar_fn, list(map(tensor, traced.args)), {})
        traced.yields = tuple(as_tensor(result).handle for result in as_tuple(returned))
    require(
        len(traced.yields) % pack == 0 and not any(result.shape for result in traced.yields),
        f"the mapped function must return {pack} scalars for each result, and returns {returned!r}",
    )
    hands = _Widener(tiles[0].shape).block(traced, tiles, constant(True, dtypes.int1, tiles[0].shape))
    builder().location = location
    results = tuple(reshaped(_collect(hands[at : at + pack]), shape) for at in range(0, len(hands), pack))
    return results if isinstance(returned, tuple) else results[0]
