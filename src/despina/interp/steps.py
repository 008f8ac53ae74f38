"""Turns each operation, once, into a function that runs it on a frame."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from despina.core.errors import KernelError
from despina.core.options import CompileOptions
from despina.interp import callbacks, reports, tiles
from despina.interp.accesses import Access
from despina.interp.dataflow import deciding_carries
from despina.interp.elementwise import ELEMENTWISE, Compute
from despina.interp.formats import Array, storage
from despina.interp.frame import Frame, Pause, Step
from despina.interp.inline_ptx import InlinePtx
from despina.ir import OPS, Block, Effect, Function, Op, effects_of
from despina.ir.pointers import ACCESSES, PointerOrigins

PURE = ELEMENTWISE | tiles.TILES
# A loop that shows no sign of waiting may still be, so it lets other programs run this often.
_ITERATIONS_BETWEEN_PAUSES = 1024


def run(steps: Sequence[Step], frame: Frame) -> Iterator[Pause]:
    for step in steps:
        if (pauses := step(frame)) is not None:
            yield from pauses


def _pure_step(op: Op, compute: Compute) -> Step:
    operands, results = op.operands, op.results

    def of_any(frame: Frame) -> None:
        computed = compute(*frame.read(operands))
        frame.values.update(zip(results, (computed,) if len(results) == 1 else computed))

    def of_one(frame: Frame) -> None:
        values = frame.values
        values[results[0]] = compute(values[operands[0]])

    def of_two(frame: Frame) -> None:
        values = frame.values
        values[results[0]] = compute(values[operands[0]], values[operands[1]])

    return {(1, 1): of_one, (2, 1): of_two}.get((len(operands), len(results)), of_any)


def _is_lanewise(block: Block) -> bool:
    """Whether running a region of scalar operations on whole arrays gives each element its own result."""
    return all(op.name in ELEMENTWISE or op.name in ("const", "hint", "if") or _is_pure_asm(op) for op in block.walk())


def _is_pure_asm(op: Op) -> bool:
    return op.name == "asm" and op.attrs["pure"] and op.attrs["pack"] == 1


class Translator:
    def __init__(self, function: Function, options: CompileOptions) -> None:
        self.options = options
        self.origins = PointerOrigins(function)

    def block(self, block: Block) -> list[Step]:
        return [self.step(op) for op in block.ops]

    def step(self, op: Op) -> Step:
        if op.name not in PURE:
            return STATEFUL[op.name](self, op)
        return _pure_step(op, PURE[op.name](op))

    def grid_query(self, op: Op) -> Step:
        def step(frame: Frame) -> None:
            coordinates = frame.program_id if op.name == "program_id" else frame.grid
            frame.values[op.result] = np.int32(coordinates[op.attrs["axis"]])

        return step

    def access(self, op: Op) -> Step:
        return getattr(Access(op, self.origins.of(op.operands[0])), op.name)

    def branch(self, op: Op) -> Step:
        sides = [(self.block(region), region.yields) for region in op.regions]

        def step(frame: Frame) -> Iterator[Pause]:
            steps, yields = sides[0 if frame.values[op.operands[0]] else 1]
            yield from run(steps, frame)
            frame.copy(op.results, yields)

        return step

    def counted_loop(self, op: Op) -> Step:
        (body,), bounds, initial = op.regions, op.operands[:3], op.operands[3:]
        steps, index, carried = self.block(body), body.args[0], body.args[1:]
        make_index = storage(index.dtype).type

        def step(frame: Frame) -> Iterator[Pause]:
            start, stop, stride = map(int, frame.read(bounds))
            if stride == 0 and start < stop:
                raise KernelError(
                    f"in program {frame.program_id}, a loop from {start} up to {stop} has the step 0",
                    "the step of a range must not be zero",
                    op.location,
                )
            frame.copy(carried, initial)
            for number in range(start, stop, stride or 1):
                frame.values[index] = make_index(number)
                yield from run(steps, frame)
                frame.copy(carried, body.yields)
            frame.copy(op.results, carried)

        return step

    def open_loop(self, op: Op) -> Step:
        test, body = op.regions
        test_steps, body_steps = self.block(test), self.block(body)
        deciding = [test.args[index] for index in deciding_carries(op)]
        polls = bool(effects_of(op) & Effect.ORDERS)

        def state(frame: Frame) -> list[bytes]:
            return [values.tobytes() for values in frame.read(deciding)]

        def step(frame: Frame) -> Iterator[Pause]:
            frame.copy(test.args, op.operands)
            iterations = 0
            while True:
                before, version = state(frame), frame.memory.version
                yield from run(test_steps, frame)
                if not frame.values[test.yields[0]]:
                    break
                frame.copy(body.args, test.args)
                yield from run(body_steps, frame)
                frame.copy(test.args, body.yields)
                iterations += 1
                idle = frame.memory.version == version
                stuck = idle and state(frame) == before
                if stuck or (idle and polls) or iterations % _ITERATIONS_BETWEEN_PAUSES == 0:
                    yield Pause(op, stuck)
            frame.copy(op.results, test.args)

        return step

    def combination(self, op: Op) -> Step:
        (region,) = op.regions
        lanewise = _is_lanewise(region)
        steps = self._lanewise_block(region) if lanewise else self.block(region)
        algorithm = tiles.reduce if op.name == "reduce" else tiles.scan

        def call(frame: Frame, arguments: Sequence[Array]) -> list[Array]:
            frame.values.update(zip(region.args, arguments))
            for pause in run(steps, frame):
                if pause.stuck:
                    raise KernelError("this loop in a combining function never ends", location=pause.loop.location)
            return frame.read(region.yields)

        def step(frame: Frame) -> None:
            def combine(left: Sequence[Array], right: Sequence[Array]) -> list[Array]:
                shape, arguments = left[0].shape, [*left, *right]
                if lanewise:
                    results = call(frame, arguments)
                    return [result if result.shape == shape else np.full(shape, result) for result in results]
                rows = [call(frame, [argument[at] for argument in arguments]) for at in np.ndindex(shape)]
                return [np.stack(column).reshape(shape) for column in zip(*rows)]

            frame.values.update(zip(op.results, algorithm(op, frame.read(op.operands), combine)))

        return step

    def _lanewise_block(self, block: Block) -> list[Step]:
        return [self._lanewise_branch(op) if op.name == "if" else self.step(op) for op in block.ops]

    def _lanewise_branch(self, op: Op) -> Step:
        """Both sides are pure, so both run and each element picks its own."""
        taken, otherwise = op.regions
        steps = self._lanewise_block(taken) + self._lanewise_block(otherwise)

        def step(frame: Frame) -> Iterator[Pause]:
            yield from run(steps, frame)
            for result, first, second in zip(op.results, taken.yields, otherwise.yields):
                frame.values[result] = np.where(*frame.read((op.operands[0], first, second)))

        return step


STATEFUL: dict[str, Callable[[Translator, Op], Step]] = {
    "program_id": Translator.grid_query,
    "num_programs": Translator.grid_query,
    **dict.fromkeys(ACCESSES & OPS.keys(), Translator.access),
    "reduce": Translator.combination,
    "scan": Translator.combination,
    "asm": lambda translator, op: InlinePtx(op, translator.options.num_warps).step,
    "callback": lambda translator, op: callbacks.callback_step(op),
    "print": lambda translator, op: reports.print_step(op),
    "assert": lambda translator, op: reports.assert_step(op),
    # A program's operations run one after another, so they are already in order.
    "barrier": lambda translator, op: lambda frame: None,
    "for": Translator.counted_loop,
    "while": Translator.open_loop,
    "if": Translator.branch,
}
