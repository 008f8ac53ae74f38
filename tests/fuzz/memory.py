"""Loads, stores and atomics. Every store has a buffer to itself, in which each program has its own slab."""

import math
from typing import NamedTuple

from draft import BOOL, FP16, FP32, FP64, INT32, INT64, KINDS, NUMBERS, UNSIGNED, WILD, Tile, along, convert, tame


class Index(NamedTuple):
    """An integer expression that lies from `low` to `high` wherever it is not masked off."""

    text: str
    low: int
    high: int


def operand(draft, kinds=KINDS, shape=None, ranks=None, bound=WILD):
    """A tile in scope, converted and stretched as needed, or else a new one."""

    def fits(tile):
        if shape is None:
            return ranks is None or len(tile.shape) in ranks
        padded = (1,) * (len(shape) - len(tile.shape)) + tile.shape
        return len(padded) == len(shape) and all(old in (1, new) for old, new in zip(padded, shape))

    with draft.choices.scope("operand"):
        candidates = [tile for tile in draft.tiles if fits(tile)]
        if candidates and not draft.chance("fresh", 0.15):
            fresh = [tile for tile in candidates if tile.origin in draft.unused]
            tile = draft.choices.favourite("tile", fresh if fresh and draft.chance("unused", 0.7) else candidates)
        else:
            tile = load(
                draft, draft.pick("kind", kinds), draft.shape(ranks or (1, 2, 2, 3, 0)) if shape is None else shape
            )
        draft.unused.discard(tile.origin)
        tile = tame(tile if tile.kind in kinds else convert(tile, draft.pick("convert", kinds)), bound)
        if shape is not None and tile.shape != shape:
            padded = (1,) * (len(shape) - len(tile.shape)) + tile.shape
            text = f"tl.reshape({tile}, {padded})" if tile.shape and padded != tile.shape else tile.text
            tile = tile._replace(text=f"tl.broadcast_to({text}, {shape})", shape=shape)
        return tile


def _start(draft, extent):
    options = ["zero", "zero", "program", "number", *["counter"] * 2 * bool(draft.counters)]
    match draft.pick("start", options):
        case "program":
            return Index(f"tl.program_id(0) * {extent} + ", 0, (draft.grid[0] - 1) * extent)
        case "number":
            value = draft.pick("shift", [1, 16, -3, -16, 8, 5])
            return Index(f"{draft.number(value)} + ", value, value)
        case "counter":
            name, low, high = draft.pick("counter", draft.counters)
            step = draft.pick("step", [1, extent])
            return Index(f"{name} * {step} + ", low * step, high * step)
    return Index("", 0, 0)


def _read_index(draft, extent, masks, place):
    """The positions that a load visits on one axis. Its conditions are added to `masks`."""
    start = _start(draft, extent)
    text, low, high = draft.let("i", f"{start.text}tl.arange(0, {extent})"), start.low, start.high + extent - 1
    if draft.chance("upper mask", 0.4):
        limit = draft.pick("limit", [high, high + 1, high // 16 * 16, high // 2, high - 2])
        limit = limit if limit > low or draft.chance("empty", 0.15) else high + 1
        masks.append(f"({place(text)} < {draft.number(limit, 0.8)})")
        high = max(low, min(high, limit - 1))
    if draft.chance("lower mask", 0.12):
        low = min(high, low + draft.pick("floor", [1, 3, 4, 16]))
        masks.append(f"({place(text)} >= {draft.number(low)})")
    while draft.chance("bend", 0.25):
        divisor = draft.pick("divisor", [2, 3, 4, 8, 16, 7, 48, 32])
        match draft.pick("how", ["reverse", "remainder", "remainder", "quotient", "mask", "gather", "wide", "split"]):
            case "reverse":
                text, low, high = f"({draft.number(divisor)} - {text})", divisor - high, divisor - low
            case "remainder":
                text, low, high = f"({text} % {draft.number(divisor)})", (1 - divisor) * (low < 0), divisor - 1
            case "quotient":
                text, low, high = f"({text} // {draft.number(divisor)})", int(low / divisor), int(high / divisor)
            case "mask":
                text, low, high = f"({text} & {divisor})", 0, divisor
            case "gather":
                text, low, high = f"({operand(draft, [INT32], (extent,))} % {divisor})", 1 - divisor, divisor - 1
            case "wide":
                text = f"{text}.to({INT64})"
            case "split":
                text = f"({text} // {divisor} * {draft.number(2 * divisor)} + {text} % {divisor})"
                low, high = min(2 * low, 0), max(2 * high, 0)
    return Index(text, low, high)


def _write_index(draft, extent, masks, place):
    """A permutation of one axis."""
    text = draft.let("i", f"tl.arange(0, {extent})")
    if draft.chance("upper mask", 0.3):
        limit = draft.pick("limit", [extent - 1, extent, extent // 2, extent - 16, extent - 3])
        limit = limit if limit > 0 else extent
        masks.append(f"({place(text)} < {draft.number(limit, 0.8)})")
    if draft.chance("bend", 0.25):
        reversal, rotation = f"({extent - 1} - {text})", f"(({text} + {draft.number(5)}) % {extent})"
        text = draft.pick("how", [reversal, rotation, f"({text} ^ {extent // 2})", f"({text} * 3 % {extent})"])
    return Index(text, 0, extent - 1)


def offsets(draft, shape, writes):
    """The offsets of an access, which start at zero or above, and its mask or None."""
    order = list(reversed(range(len(shape))))
    if draft.chance("transposed", 0.25):
        order = order[1:] + order[:1] if draft.chance("rotated", 0.5) else order[::-1]
    terms, masks, low, high = [], [], 0, 0
    stride = draft.pick("inner stride", [2, 3]) if draft.chance("strided", 0.12) else 1
    for axis in order:
        with draft.choices.scope("axis"):

            def place(text, axis=axis):
                return along(text, axis, len(shape))

            index = (_write_index if writes else _read_index)(draft, shape[axis], masks, place)
            terms.insert(0, place(index.text) + (f" * {draft.number(stride)}" if stride > 1 else ""))
            low, high = low + index.low * stride, high + index.high * stride
            stride = stride * shape[axis] + draft.pick("padding", [0, 0, 0, 16] + [1, 4] * (not draft.tidy))
    if writes:
        terms.insert(0, f"tl.program_id(0) * {draft.number(stride)}")
        high += (draft.grid[0] - 1) * stride
    if low < 0:
        terms.insert(0, str(-low + low % 16))
        low, high = low % 16, high - low + low % 16
    if draft.chance("opaque mask", 0.12):
        masks.append(operand(draft, [BOOL], shape).text)
    text = " + ".join(terms) or "0"
    return Index(f"({text})" if draft.chance("summed first", 0.4) else text, low, high), " & ".join(masks) or None


def data_bound(draft, kind):
    if draft.chance("any bits", 0.15 if kind.is_float else 0.5):
        return WILD if kind.is_float else kind.largest
    return min(draft.pick("bound", [3, 7, 100]), max(kind.exact - 1, 1))


def load_text(draft, pointers, mask, kind):
    options = f", mask={mask}" if mask else ""
    if mask and draft.chance("other", 0.6):
        options += f", other={draft.pick('fill', [0.0, 1.0] if kind.is_float else [0, 1])}"
    if draft.chance("modifier", 0.08):
        options += draft.pick("which", [', cache_modifier=".cg"', ', eviction_policy="evict_last"', ", volatile=True"])
    return f"tl.load({pointers}{options})"


def load(draft, kind=None, shape=None):
    kind, shape = kind or draft.pick("kind", KINDS), draft.shape() if shape is None else shape
    bound = data_bound(draft, kind)
    index, mask = offsets(draft, shape, writes=False)
    buffer = draft.buffer("x", kind, index.high + 1, bound)
    return draft.define(load_text(draft, f"{buffer} + {index.text}", mask, kind), kind, shape, bound)


def store(draft, tile=None):
    tile = tile or operand(draft)
    draft.unused.discard(tile.origin)
    index, mask = offsets(draft, tile.shape, writes=True)
    text, size = index.text, index.high + 1
    for name, low, high in draft.counters:
        if draft.chance("each iteration", 0.7):
            size += -size % 16
            text, size = f"({name} - {low}) * {size} + {text}", size * (high - low + 1)
    buffer = draft.buffer("out", tile.kind, size, 3)
    draft.write(f"tl.store({buffer} + {text}, {tile}{f', mask={mask}' if mask else ''})")


def update_in_place(draft):
    other = operand(draft, NUMBERS, bound=7)
    index, mask = offsets(draft, other.shape, writes=True)
    buffer = draft.buffer("both", other.kind, index.high + 1, 7)
    at, masked = draft.let("at", index.text), f", mask={mask}" if mask else ""
    draft.write(f"tl.store({draft.alias(buffer)} + {at}, tl.load({buffer} + {at}{masked}) + {other}{masked})")
    draft.maybe_barrier()


def round_trip(draft):
    """Writes a tile, and reads it back in another order."""
    tile = operand(draft, ranks=(1, 2, 3))
    size = math.prod(tile.shape)
    buffer = draft.buffer("scratch", tile.kind, draft.grid[0] * size, 1)
    slab, lanes = f"tl.program_id(0) * {size}", f"tl.arange(0, {size})"
    draft.write(f"tl.store({buffer} + {slab} + tl.reshape({lanes}, {tile.shape}), {tile})")
    draft.maybe_barrier()
    order = draft.pick("order", [lanes, f"({size - 1} - {lanes})", f"({lanes} * 5 + 3) % {size}", f"{lanes} // 2"])
    draft.define(f"tl.load({draft.alias(buffer)} + {slab} + {order})", tile.kind, (size,), tile.bound)
    draft.maybe_barrier()


def _atomic_options(draft, mask):
    order = draft.pick("order", ["", ', sem="relaxed"', ', sem="acquire"', ', sem="release"', ', scope="sys"'])
    return (f", mask={mask}" if mask else "") + order


def shared_atomic(draft):
    """Elements and programs collide, so the operation is commutative and its result is not used."""
    kind = draft.pick("kind", [INT32, INT64, *UNSIGNED[:2], FP32, FP64, FP16])
    operations = ["add"] if kind is FP16 else ["add", "max", "min"] + ["and", "or", "xor"] * (not kind.is_float)
    shape = draft.shape((1, 2, 0), 64) if kind is FP16 else None
    tile = operand(draft, [kind], shape, bound=WILD if not kind.is_float else 1 if kind is FP16 else 7)
    if kind is FP16 and draft.counters:
        tile = convert(tile, FP32)
    index, mask = offsets(draft, tile.shape, writes=False)
    buffer = draft.buffer("total", tile.kind, index.high + 1, 7)
    call = f"tl.atomic_{draft.pick('operation', operations)}"
    draft.write(f"{call}({buffer} + {index.text}, {tile}{_atomic_options(draft, mask)})")


def private_atomic(draft):
    """Each element has its own address, so the old value is defined wherever the mask is true."""
    tile = operand(draft, [INT32, INT64, UNSIGNED[0]])
    index, mask = offsets(draft, tile.shape, writes=True)
    pointers = f"{draft.buffer('cell', tile.kind, index.high + 1, 1)} + {index.text}"
    operation = draft.pick("operation", ["add", "xchg", "max", "cas"])
    if operation == "cas":
        text = f"tl.atomic_cas({pointers}, tl.full({tile.shape}, 1, {tile.kind}), {tile})"
    else:
        text = f"tl.atomic_{operation}({pointers}, {tile}{_atomic_options(draft, mask)})"
        text = f"tl.where({mask}, {text}, 0)" if mask else text
    draft.define(text, tile.kind, tile.shape, tile.kind.largest)


def descriptor(draft, prefix, kind, extents, block, bound):
    """Of a new array with padded rows, made on the host or in the kernel."""
    unit, strides = 128 // kind.bits, [1]
    for extent in reversed(extents[1:]):
        strides.insert(0, -(-strides[0] * extent // unit) * unit + unit * draft.pick("row padding", [0, 0, 1]))
    size = 1 + sum((extent - 1) * stride for extent, stride in zip(extents, strides))
    name = draft.buffer(prefix, kind, size, bound, misalign=0)
    if draft.chance("on the host", 0.5):
        draft.arguments[name] |= {"shape": list(extents), "strides": strides, "block": list(block)}
        return name
    sizes, steps = (", ".join(draft.number(number) for number in numbers) for numbers in (extents, strides[:-1]))
    return draft.let(
        "d", f"tl.make_tensor_descriptor({name}, [{sizes}], [{steps}{', ' * bool(steps)}1], {list(block)})"
    )


def window(draft):
    """A load or a store through a descriptor, which may hang over the edges."""
    kind = draft.pick("kind", [kind for kind in KINDS if kind is not BOOL])
    unit = 128 // kind.bits
    *outer, inner = draft.shape(largest=512)
    block = (*outer, min(max(inner, unit), 256))
    writes = draft.chance("writes", 0.4)
    extents = [max(1, extent + draft.pick("overhang", [0, 16, -1, -5, extent])) for extent in block]
    steps = [1] * len(outer) + [unit]
    starts = [draft.number(step * draft.pick("start", [0, 1, 3] + [-1] * (not writes))) for step in steps]
    extents[0] += (draft.grid[0] - 1) * block[0]
    starts[0] += f" + tl.program_id(0) * {block[0]}"
    bound = data_bound(draft, kind)
    made = descriptor(draft, "out" if writes else "x", kind, extents, block, bound)
    if writes:
        draft.write(f"{made}.store([{', '.join(starts)}], {operand(draft, [kind], block)})")
    else:
        draft.define(f"{made}.load([{', '.join(starts)}])", kind, block, bound)


def cursor(draft, trips):
    """Pointers that a loop advances. Returns a function that loads through them and moves them on."""
    kind, shape = draft.pick("kind", KINDS), draft.shape()
    bound, step = data_bound(draft, kind), draft.pick("advance", [shape[-1], 1, 16, -16, math.prod(shape), 3])
    index, mask = offsets(draft, shape, writes=False)
    reach = abs(step) * trips
    buffer = draft.buffer("x", kind, index.high + 1 + reach, bound)
    pointers, amount = draft.let("p", f"{buffer} + {reach * (step < 0)} + {index.text}"), draft.number(step)

    def advance() -> Tile:
        tile = draft.define(load_text(draft, pointers, mask, kind), kind, shape, bound)
        draft.write(f"{pointers} += {amount}")
        return tile

    return advance
