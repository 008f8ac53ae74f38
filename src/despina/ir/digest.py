"""A hash of a function, which is the same in every process."""

import hashlib
import struct

from despina.ir.nodes import Block, Function, Value


def digest(function: Function) -> str:
    """It covers more than the printed IR does: what is known of each parameter, and the place of each operation in
    the source, which notes, assertions and line tables quote.
    """
    numbers: dict[Value, int] = {}
    # Many operations share a location, and its text is long.
    locations: dict[object, int] = {}
    parts: list[object] = [function.name, function.params, function.location]

    def define(values: tuple[Value, ...]) -> None:
        for value in values:
            numbers[value] = len(numbers)
            parts.append((value.dtype.name, value.shape))

    def add(block: Block) -> None:
        define(block.args)
        for op in block.ops:
            operands = [numbers[value] for value in op.operands]
            parts.append((op.name, operands, op.attrs, locations.setdefault(op.location, len(locations))))
            # Every NaN is printed alike, whatever its sign and payload.
            parts.extend(struct.pack("<d", value) for value in op.attrs.values() if isinstance(value, float))
            parts.append(len(op.regions))
            for region in op.regions:
                add(region)
            define(op.results)
        parts.append([numbers[value] for value in block.yields])

    add(function.body)
    return hashlib.sha256(repr((parts, list(locations))).encode()).hexdigest()
