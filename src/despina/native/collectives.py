"""Reductions, scans, gathers and histograms. Elements combine in the interpreter's order, so sums have its bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from despina.ir import Block, Op, Type, Value
from despina.native import indices
from despina.native.code import Unsupported, Vector, constant, constants
from despina.native.elementwise import ELEMENTWISE
from despina.native.formats import kind_of, literal, stored_kind
from despina.native.indices import Index, Lane, axis_positions, renumbered, width_of
from despina.native.tiles import Buffer, Tiles

# A pass of a reduction halves the axis up to this many times in registers, and its code doubles with each.
_HALVINGS = 3

Fetch = Callable[[Index], Sequence[Vector]]


def _combine(tiles: Tiles, region: Block, left: Sequence[Vector], right: Sequence[Vector]) -> list[Vector]:
    """Run a region of scalar operations on every lane. It is pure, so both sides of a branch run."""
    code, width = tiles.code, left[0].width
    values = dict(zip(region.args, [*left, *right]))

    def read(wanted: Sequence[Value]) -> list[Vector]:
        return [values[value] if value in values else tiles.vector(value, (), width) for value in wanted]

    def run(block: Block) -> list[Vector]:
        for op in block.ops:
            if any(result.shape for result in op.results):
                raise Unsupported("a tile in a combining function")
            if op.name == "const":
                values[op.result] = code.splat(literal(code, op.attrs["value"], op.result.dtype), width)
            elif op.name == "hint":
                (values[op.result],) = read(op.operands)
            elif op.name == "if":
                for result, *sides in zip(op.results, *map(run, op.regions)):
                    values[result] = code.select(*read(op.operands), *sides)
            elif op.name in ELEMENTWISE:
                values[op.result] = ELEMENTWISE[op.name](code, op, *read(op.operands))
            else:
                raise Unsupported(f"`{op.name}` in a combining function")
        return read(block.yields)

    return run(region)


def _halved(tiles: Tiles, region: Block, fetch: Fetch, position: int) -> Fetch:
    """The tiles in which each pair of elements that differ in the bit at `position` is combined to one."""
    code = tiles.code

    def combined(index: Index) -> Sequence[Vector]:
        below, above = index[:position], index[position:]
        if width_of(above) == 1:
            return _combine(tiles, region, fetch((*below, 0, *above)), fetch((*below, 1, *above)))
        # The pairs are neighbours among the lanes, so fetch two whole vectors and deal their lanes out.
        whole, width, run = (*below, Lane(0), *above), width_of(index), width_of(below)
        top = max(at for at, bit in enumerate(whole) if isinstance(bit, Lane))
        halves = list(zip(*(fetch(renumbered(indices.fixed(whole, [top], half))) for half in (0, 1))))
        evens = [lane // run * 2 * run + lane % run for lane in range(width)]
        left = [code.shuffle(evens, *pair) for pair in halves]
        right = [code.shuffle([lane + run for lane in evens], *pair) for pair in halves]
        return _combine(tiles, region, left, right)

    return combined


def _reader(tiles: Tiles, buffers: Sequence[Buffer]) -> Fetch:
    return lambda index: [tiles.read(buffer, index) for buffer in buffers]


def reduce(tiles: Tiles, op: Op) -> None:
    axis, shape = op.attrs["axis"], list(op.operands[0].shape)
    position = axis_positions(op.operands[0].shape)[axis].start
    results = [tiles.allocate(result.type) for result in op.results]
    fetch: Fetch = lambda index: [tiles.vector(operand, index) for operand in op.operands]  # noqa: E731
    with tiles.temporaries():
        buffers = None
        while buffers is not results:
            for _ in range(min(_HALVINGS, indices.log2(shape[axis]))):
                fetch = _halved(tiles, op.regions[0], fetch, position)
                shape[axis] //= 2
            types = [Type(result.dtype, tuple(shape)) for result in op.results]
            buffers = results if shape[axis] == 1 else [tiles.allocate(type) for type in types]
            with tiles.each_vector(types[0]) as index:
                for buffer, vector in zip(buffers, fetch(index)):
                    tiles.write(buffer, index, vector)
            fetch = _reader(tiles, buffers)
    for result, buffer in zip(op.results, results):
        tiles.adopt(result, buffer)


def scan(tiles: Tiles, op: Op) -> None:
    """Each round doubles the run of elements that every position has taken in."""
    code, type, reverse = tiles.code, op.operands[0].type, op.attrs.get("reverse")
    along = axis_positions(type.shape)[op.attrs["axis"]]
    results = [tiles.fill(tiles.allocate(operand.type), operand) for operand in op.operands]
    with tiles.temporaries():
        # The lanes that have no partner read up to half a tile beyond either end of a copy, and discard it.
        margin = max((result.type for result in results), key=lambda type: type.dtype.bytes)
        tiles.allocate(margin)
        copies = [tiles.allocate(result.type) for result in results]
        tiles.allocate(margin)
        with code.when(constant(bool(along), "i1")), code.loop(len(along)) as round_:
            run = code.op("shl", constant(1), round_)
            distance = code.op("mul", run, (1 if reverse else -1) << along.start)
            with tiles.each_vector(type) as index:
                for copy, result in zip(copies, results):
                    tiles.write(copy, index, tiles.read(result, index))
            with tiles.each_vector(type) as index:
                width = width_of(index)
                first = code.splat(code.resize(indices.position_of(code, index), "i32"), width)
                places = code.op("lshr", code.op("add", first, constants(range(width), "i32")), along.start)
                places = code.op("and", code.invert(places) if reverse else places, (1 << len(along)) - 1)
                has_partner = code.compare("uge", places, code.splat(code.resize(run, "i32"), width))
                own = [tiles.read(copy, index) for copy in copies]
                partners = [_read_shifted(tiles, copy, index, distance) for copy in copies]
                for result, old, new in zip(results, own, _combine(tiles, op.regions[0], partners, own)):
                    tiles.write(result, index, code.select(has_partner, new, old))
    for value, buffer in zip(op.results, results):
        tiles.adopt(value, buffer)


def _read_shifted(tiles: Tiles, buffer: Buffer, index: Index, distance: Vector) -> Vector:
    code, dtype = tiles.code, buffer.type.dtype
    address = code.offset(tiles.address(buffer, index), distance, stored_kind(dtype))
    return code.convert("trunc", code.load(address, stored_kind(dtype), width_of(index)), kind_of(dtype))


def gather(tiles: Tiles, op: Op) -> None:
    code, (source, chosen), axis = tiles.code, op.operands, op.attrs["axis"]
    replaced = axis_positions(chosen.shape)[axis]
    result = tiles.allocate(op.result.type)
    with tiles.temporaries():
        whole = tiles.fill(tiles.allocate(source.type), source)
        with tiles.each_element(result.type) as index:
            # An index outside the source may give any value.
            place = code.variable(code.resize(tiles.vector(chosen, index), "i64"))
            bits = [indices.Counter(place, bit) for bit in range(indices.log2(source.shape[axis]))]
            tiles.write(result, index, tiles.read(whole, (*index[: replaced.start], *bits, *index[replaced.stop :])))
    tiles.adopt(op.result, result)


def histogram(tiles: Tiles, op: Op) -> None:
    code, (values, mask) = tiles.code, op.operands
    counts = tiles.allocate(op.result.type)
    with tiles.each_vector(counts.type) as index:
        tiles.write(counts, index, constant(0, "i32", width_of(index)))
    with tiles.each_element(values.type) as index:
        value = tiles.vector(values, index)
        with code.when(code.op("and", tiles.vector(mask, index), code.compare("ult", value, op.attrs["bins"]))):
            address = code.offset(tiles.address(counts), code.resize(value, "i64"), "i32")
            code.store(address, code.op("add", code.load(address, "i32"), 1))
    tiles.adopt(op.result, counts)
