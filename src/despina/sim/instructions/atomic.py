"""`atom` and `red`. Threads that meet at one address take their turns in thread order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from despina.sim import spaces
from despina.sim.block import Block
from despina.sim.decoding import SCOPES, Builder, Opcode, decodes, on_values
from despina.sim.instructions.bits import LOGIC
from despina.sim.instructions.floating import arithmetic, extreme, flushing, format_of
from despina.sim.instructions.memory import gather_rows, policy_operands, scatter_rows, vector_length
from despina.sim.operands import Operands
from despina.sim.scalars import BITS, FLOATS, HALVES, Array, Mask, Scalar
from despina.sim.signals import Step

Combine = Callable[..., Array]
_WORDS = ("u32", "s32", "u64", "s64")
OPERAND_TYPES = {
    "add": (*_WORDS, *FLOATS),
    "min": (*_WORDS, *HALVES),
    "max": (*_WORDS, *HALVES),
    "inc": ("u32",),
    "dec": ("u32",),
    **dict.fromkeys((*LOGIC, "exch"), ("b32", "b64")),
    "cas": BITS,
}


def _compare_and_swap(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_ON_INTEGERS: dict[str, Combine] = {
    **LOGIC,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": _compare_and_swap,
}


def combiner(name: str, scalar: Scalar, space: str) -> Combine:
    """The operation on rows of any number of elements."""
    if scalar.name in FLOATS:
        form = format_of(scalar)
        element, combine = form.storage, arithmetic("add", form) if name == "add" else extreme(name, form)
        if scalar.name == "f32" and space == "global":
            # The adder in the L2 cache flushes subnormal numbers, and the one for shared memory does not.
            combine = flushing(form, combine)
    else:
        element, combine = scalar.storage, on_values(scalar, _ON_INTEGERS[name])
    return lambda old, *others: combine(old.view(element), *[rows.view(element) for rows in others]).view(old.dtype)


def _apply_in_order(
    block: Block, space: str, addresses: Array, threads: Array, combine: Combine, *arguments: Array
) -> Array:
    """Combine `arguments` into memory one access after another, and return what each access found."""
    found = np.empty_like(arguments[0])

    def change(before: Array) -> Array:
        _, first, places, counts = np.unique(addresses, return_index=True, return_inverse=True, return_counts=True)
        current, queue, starts = before[first], np.argsort(places, kind="stable"), np.cumsum(counts) - counts
        for turn in range(int(counts.max())):
            served = (counts > turn).nonzero()[0]
            chosen = queue[starts[served] + turn]
            found[chosen] = old = current[served]
            current[served] = combine(old, *[argument[chosen] for argument in arguments])
        return current[places]

    spaces.update(block, space, addresses, threads, found.itemsize, change)
    return found


@decodes("atom", "red")
def _atomic(opcode: Opcode) -> Builder:
    returns, space, name = opcode.name == "atom", opcode.space("global", "shared"), opcode.require(*OPERAND_TYPES)
    scalar, length, extra = opcode.scalar(*OPERAND_TYPES[name]), vector_length(opcode), policy_operands(opcode)
    order = opcode.take("relaxed", "acquire", "release", "acq_rel")
    opcode.ignore("noftz", *SCOPES)
    count, size = 2 if name == "cas" else 1, length * scalar.bits // 8
    if size > 16:
        raise opcode.unknown("an atomic covers at most 16 bytes")
    combine = {each: combiner(name, scalar, each) for each in ("global", "shared", "local", "param")}

    def build(operands: Operands) -> Step:
        texts = operands.exactly(returns + 1 + count + extra)
        address = operands.address(texts[returns], space, size)
        sources = [
            [operands.source(element, scalar) for element in operands.vector(text, length)]
            for text in texts[returns + 1 : returns + 1 + count]
        ]
        results = operands.vector(texts[0], length) if returns and texts[0] != "_" else []
        destinations = [operands.destination(text, scalar) for text in results]

        def step(block: Block, mask: Mask) -> None:
            addresses, threads = address.evaluate(block, mask), block.active(mask)
            arguments = [gather_rows(block, slots, scalar, mask) for slots in sources]
            found = np.empty_like(arguments[0])
            parts = spaces.split_generic(addresses) if address.space == "generic" else [(address.space, ..., addresses)]
            if order in ("release", "acq_rel"):
                block.global_races.release()
            for part, chosen, inner in parts:
                mine = [argument[chosen] for argument in arguments]
                found[chosen] = _apply_in_order(block, part, inner, threads[chosen], combine[part], *mine)
            if order in ("acquire", "acq_rel"):
                block.global_races.acquire()
            if destinations:
                scatter_rows(block, destinations, scalar, found, mask)
                block.polled = True

        return step

    return build
