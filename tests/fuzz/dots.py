"""Kernels built round dots in loops, written in the many ways that real ones are, with ragged edges.

Operands are small integers, so every sum is exact even at the reduced precision of FP8 tensor cores.
"""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from compute import DOT_KINDS, accumulator_of, dot_options
from draft import BF16, E4M3, FP16, FP32, FP64, INT8, INT32, Tile, convert, tame
from memory import descriptor

_DATA = 2
_SHARED_BYTES = 24 * 1024


class Axis(NamedTuple):
    """`limit` is the kernel's text for `size`, and `start` for where the current block begins."""

    size: int
    block: int
    limit: str
    start: str

    @property
    def blocks(self):
        return -(-self.size // self.block)

    @property
    def indices(self):
        return f"({self.start} + tl.arange(0, {self.block}))"


def _axis(draft, start, blocks, counts):
    with draft.choices.scope(start):
        if draft.tidy:
            blocks = [block for block in blocks if block >= (64 if start == "m" else 32)] or blocks
        block = draft.pick("block", blocks)
        draft.blocks.append(block)
        size = block * draft.pick("count", counts)
        if size and draft.chance("ragged", 0.55):
            size = max(
                1, size - draft.pick("short by", [16] * (1 + 12 * draft.tidy) + [48, 8, 1, block - 1, 5]) % block
            )
        if draft.chance("limit from memory", 0.06):
            return Axis(size, block, draft.let("limit", f"tl.load({draft.table([size])})"), start)
        return Axis(size, block, draft.number(size, 0.8), start)


def _pitch(draft, inner):
    aligned = inner.size + -inner.size % 16
    return draft.pick("pitch", [aligned, aligned, aligned + 16] + [inner.size, inner.size + 3] * (not draft.tidy))


def _array(draft, prefix, kind, inner, outer, pitch):
    """The text for the start of this program's batch, and the name of the argument."""
    size, stride = (outer.size - 1) * pitch + inner.size, outer.size * pitch + draft.pick("gap", [0, 0, 16, pitch])
    name = draft.buffer(prefix, kind, size + (draft.batches - 1) * stride, _DATA, misalign=0.06)
    return f"({name} + batch * {draft.number(stride, 0.8)})" if draft.batches > 1 else name, name


def _batches(draft):
    """The extent of the grid's last axis."""
    draft.batches = draft.pick("batches", [1, 1, 2, 3])
    if draft.batches > 1:
        order = draft.chance("order from memory", 0.25) and draft.table(list(range(draft.batches))[::-1])
        draft.write(f"batch = tl.load({order} + tl.program_id(2))" if order else "batch = tl.program_id(2)")
        if draft.chance("wide", 0.4):
            draft.write("batch = batch.to(tl.int64)")
        if draft.chance("one returns early", 0.15):
            with draft.block("if batch == 1:"):
                draft.write("return")
    return draft.batches


def _fitting(blocks, other, kind):
    """The blocks with which an operand stays small enough for a few stages to fit on any card."""
    return [block for block in blocks if block * other * kind.bits // 8 <= _SHARED_BYTES] or [min(blocks)]


class Matrix:
    """An operand in memory. `moving` is the axis that a loop walks; outside the other one it may hold anything."""

    def __init__(self, draft, name, kind, axes, moving):
        with draft.choices.scope(name):
            self.draft, self.label, self.kind, self.moving = draft, name, kind, moving
            narrow = {FP16: [INT8, E4M3, FP32], BF16: [INT8, E4M3, FP32], FP32: [FP16, BF16]}.get(kind)
            self.stored = draft.pick("stored", narrow) if narrow and draft.chance("converted", 0.15) else kind
            self.column_major = draft.chance("column-major", 0.45)
            styles = ["offsets", "carried", "carried", "descriptor", "block pointer", "wrapped", "gathered"]
            styles += ["offsets", "carried", "descriptor"] * 3 * draft.tidy
            self.style = draft.pick("style", styles)
            inner = axes[not self.column_major]
            if self.style == "descriptor" and (inner.block * self.stored.bits < 128 or not all(a.size for a in axes)):
                self.style = "offsets"
            # A transposed operand is loaded in the order in which it is stored, and turned round afterwards.
            self.transposed = self.column_major and (self.style == "descriptor" or draft.chance("transposed", 0.5))
            self.axes = axes[::-1] if self.transposed else axes
            self.walked = self.axes.index(axes[moving])
            self._allocate(inner, axes[self.column_major])

    def _allocate(self, inner, outer):
        draft = self.draft
        if self.style == "descriptor":
            sizes, blocks = [axis.size for axis in self.axes], [axis.block for axis in self.axes]
            self.base = descriptor(draft, self.label, self.stored, sizes, blocks, _DATA)
            return
        pitch = _pitch(draft, inner)
        self.base, _ = _array(draft, self.label, self.stored, inner, outer, pitch)
        self.strides = [draft.number(1 if axis is inner else pitch, 0.8) for axis in self.axes]
        if self.style == "gathered":
            fixed = self.axes[1 - self.walked]
            self.table = draft.buffer("table", INT32, fixed.blocks * fixed.block, 100)

    def _offsets(self, moving_indices):
        indices = [axis.indices for axis in self.axes]
        fixed = 1 - self.walked
        indices[self.walked] = moving_indices
        if self.style == "wrapped":
            indices[fixed] = f"({indices[fixed]} % {self.axes[fixed].limit})"
        elif self.style == "gathered":
            indices[fixed] = f"(tl.abs(tl.load({self.table} + {indices[fixed]})) % {self.axes[fixed].limit})"
        return f"{indices[0]}[:, None] * {self.strides[0]} + {indices[1]}[None, :] * {self.strides[1]}"

    def begin(self, first="0"):
        """Before the loop, whose first block starts at `first`."""
        draft, moving = self.draft, self.axes[self.walked]
        if self.style in ("carried", "wrapped", "gathered"):
            self.cursor = draft.let("p", f"{self.base} + {self._offsets(moving._replace(start=first).indices)}")
        elif self.style == "block pointer":
            starts = ", ".join(first if axis is moving else axis.start for axis in self.axes)
            geometry = f"({self.axes[0].limit}, {self.axes[1].limit}), ({', '.join(self.strides)}), ({starts})"
            blocks = tuple(axis.block for axis in self.axes)
            self.cursor = draft.let("p", f"tl.make_block_ptr({self.base}, {geometry}, {blocks}, (1, 0))")

    def _mask(self):
        masks = []
        for at, (axis, place) in enumerate(zip(self.axes, ["[:, None]", "[None, :]"])):
            in_range = at != self.walked and self.style in ("wrapped", "gathered")
            if not in_range and (axis.size % axis.block or self.draft.chance("needless mask", 0.3)):
                shifted = f"(tl.arange(0, {axis.block}){place} < {axis.limit} - {axis.start})"
                masks.append(self.draft.pick("form", [f"({axis.indices}{place} < {axis.limit})", shifted]))
        fill = self.draft.pick("fill", [0] * (7 + 20 * self.draft.tidy) + [1])
        return f", mask={' & '.join(masks)}, other={float(fill) if self.stored.is_float else fill}" if masks else ""

    def load(self):
        draft = self.draft
        with draft.choices.scope(self.label):
            if self.style == "descriptor":
                text = f"{self.base}.load([{self.axes[0].start}, {self.axes[1].start}])"
            elif self.style == "block pointer":
                text = f'tl.load({self.cursor}, boundary_check=(0, 1), padding_option="zero")'
            elif self.style == "offsets":
                text = f"tl.load({self.base} + {self._offsets(self.axes[self.walked].indices)}{self._mask()})"
            else:
                text = f"tl.load({self.cursor}{self._mask()})"
            tile = Tile(draft.let(self.label + "_", text) + ".T" * self.transposed, self.stored, (), _DATA)
            if not self.stored.is_fp8 and draft.chance("computed", 0.15):
                form = draft.pick("computation", ["(-{0})", "tl.where({0} > 0, {0}, 1)", "(tl.abs({0}) - 1)"])
                tile = tile._replace(text=form.format(tile))
            return convert(tile, self.kind)

    def advance(self, blocks):
        distance = blocks * self.axes[self.walked].block
        if self.style == "block pointer":
            self.draft.write(
                f"{self.cursor} = tl.advance({self.cursor}, {((distance, 0), (0, distance))[self.walked]})"
            )
        elif self.style in ("carried", "wrapped", "gathered"):
            self.draft.write(f"{self.cursor} += {distance} * {self.strides[self.walked]}")


@contextmanager
def _walk(draft, axis, matrices, first="0", stride=1, stop=None):
    """A loop over the blocks of `axis`, from the position `first`, that takes every `stride`th one."""
    form = draft.pick("loop", ["range", "range", "blocks", "staged", "backwards", "while"] + ["range"] * 2 * draft.tidy)
    step, stages = axis.block * stride, draft.between("stages", 1, 4)
    axis = axis._replace(limit=stop or axis.limit)
    if form == "backwards" and (first != "0" or stride != 1 or stop):
        form = "range"
    if form == "backwards":
        first, stride = str((axis.blocks - 1) * axis.block), -1
    for matrix in matrices:
        matrix.begin(first)
    headers = {
        "range": f"for {axis.start} in range({first}, {axis.limit}, {step}):",
        "staged": f"for {axis.start} in tl.range({first}, {axis.limit}, {step}, num_stages={stages}):",
        "blocks": f"for step in range(tl.cdiv({axis.limit} - {first}, {step})):",
        "backwards": f"for {axis.start} in range({first}, -1, -{step}):",
        "while": f"while {axis.start} < {axis.limit}:",
    }
    if form == "while":
        draft.write(f"{axis.start} = {first}")
    with draft.block(headers[form]):
        if form == "blocks":
            draft.write(f"{axis.start} = {first} + step * {step}")
        yield
        for matrix in matrices:
            matrix.advance(stride)
        if form == "while":
            draft.write(f"{axis.start} += {step}")


def _accumulate(draft, total, left, right, options):
    if draft.chance("added", 0.35):
        draft.write(f"{total} += tl.dot({left}, {right}{options})")
    else:
        draft.write(f"{total} = tl.dot({left}, {right}, {total}{options})")


def _store(draft, tile, rows, columns, atomic=False):
    """Writes one block of a new matrix."""
    with draft.choices.scope("store"):
        if not atomic:
            tile = convert(tile, draft.pick("kind", [tile.kind, FP16, BF16, FP32, E4M3, INT8]))
        one_box = not atomic and draft.batches == 1 and columns.block * tile.kind.bits >= 128
        if one_box and draft.chance("descriptor", 0.3):
            made = descriptor(draft, "out", tile.kind, (rows.size, columns.size), (rows.block, columns.block), 1)
            draft.write(f"{made}.store([{rows.start}, {columns.start}], {tile})")
            return
        inner, outer = (rows, columns) if draft.chance("column-major", 0.2) else (columns, rows)
        pitch = _pitch(draft, inner)
        strides = [draft.number(1 if axis is inner else pitch, 0.8) for axis in (rows, columns)]
        out, name = _array(draft, "out", tile.kind, inner, outer, pitch)
        down, across = f"{rows.indices}[:, None]", f"{columns.indices}[None, :]"
        mask = f"({down} < {rows.limit}) & ({across} < {columns.limit})"
        call = "tl.atomic_add" if atomic else "tl.store"
        offsets = f"{down} * {strides[0]} + {across} * {strides[1]}"
        if not atomic and not tile.kind.is_fp8 and draft.chance("added in place", 0.15):
            old = f"tl.load({out.replace(name, draft.alias(name))} + {offsets}, mask={mask})"
            tile = tile._replace(text=f"{tile} + {old}")
        draft.write(f"{call}({out} + {offsets}, {tile}, mask={mask})")


def _epilogue(draft, tile, rows, columns):
    for _ in range(2):
        with draft.choices.scope("epilogue"):
            if not draft.chance("present", 0.3):
                continue
            axis, place = draft.pick("axis", [(columns, "[None, :]"), (rows, "[:, None]")])
            match draft.pick("what", ["clip", "bias", "centre", "causal", "cumsum"]):
                case "clip":
                    text = f"tl.maximum({tile}, 0)"
                case "bias":
                    bias = draft.buffer("bias", tile.kind, axis.size, _DATA)
                    text = (
                        f"{tile} + tl.load({bias} + {axis.indices}, mask={axis.indices} < {axis.limit}, other=0){place}"
                    )
                case "centre":
                    text = f"{tile} - tl.max({tile}, {int(axis is rows)}){place}"
                case "causal":
                    text = f"tl.where({rows.indices}[:, None] >= {columns.indices}[None, :], {tile}, 0)"
                case "cumsum":
                    text = f"tl.cumsum({tame(tile, 7)}, {int(axis is rows)})"
            tile = tile._replace(text=draft.let("c", f"({text}).to({tile.kind})"), bound=2 * tile.bound + 2000)
    return tile


def matmul(draft):
    kind = draft.pick("kind", DOT_KINDS + [FP16, BF16] * draft.tidy)
    schedule = draft.pick("schedule", ["grid", "grid", "grid", "persistent", "persistent", "split"])
    layers = 2 if schedule == "split" else _batches(draft)
    sides = [16, 64, 64, 128, 32, 128, 8, 1] if kind is not FP64 else [16, 32, 64, 8]
    rows, columns = _axis(draft, "m", sides, [1, 1, 2]), _axis(draft, "n", sides, [1, 1, 2])
    depths = _fitting([32, 16, 64, 64, 128, 8], max(rows.block, columns.block), kind)
    depth = _axis(draft, "k", depths, [1, 2, 3, 0, 5, 4])
    total, options = accumulator_of(kind), dot_options(draft, kind, depth.block)
    if kind is FP16 and depth.size <= 256 and draft.chance("half accumulator", 0.15):
        total, options = FP16, ", out_dtype=tl.float16"
    right_kind = draft.pick("other format", [other for other in DOT_KINDS if other.is_fp8]) if kind.is_fp8 else kind
    matrices = [Matrix(draft, "a", kind, (rows, depth), 1), Matrix(draft, "b", right_kind, (depth, columns), 0)]
    twice = total is not FP16 and draft.chance("second product", 0.12)
    if twice:
        matrices.append(Matrix(draft, "b2", right_kind, (depth, columns), 0))
    with ExitStack() as outer:
        if schedule == "persistent":
            draft.grid = (draft.between("programs", 1, 2), 1, layers)
            tiles = draft.number(rows.blocks * columns.blocks, 0.8)
            flatten = ", flatten=True" * draft.chance("flatten", 0.5)
            outer.enter_context(
                draft.block(f"for tile in tl.range(tl.program_id(0), {tiles}, tl.num_programs(0){flatten}):")
            )
            draft.write(f"m = tile % {rows.blocks} * {rows.block}", f"n = tile // {rows.blocks} * {columns.block}")
        else:
            draft.grid = (rows.blocks, columns.blocks, layers)
            draft.write(f"m = tl.program_id(0) * {rows.block}", f"n = tl.program_id(1) * {columns.block}")
        initial = f"tl.full(({rows.block}, {columns.block}), {draft.pick('initial', [0, 0, 0, 3])}, {total})"
        totals = [draft.let("total", initial) for _ in matrices[1:]]
        slices = (f"tl.program_id(2) * {depth.block}", 2) if schedule == "split" else ("0", 1)
        with _walk(draft, depth, matrices, *slices), ExitStack() as inner:
            skips = draft.pick("skips", ["never"] * 8 + ["loads", "dot"])
            if skips == "loads":
                inner.enter_context(draft.block(f"if k != {depth.block}:"))
            left, *rights = [matrix.load() for matrix in matrices]
            if skips == "dot":
                inner.enter_context(draft.block(f"if k != {depth.block}:"))
            for name, right in zip(totals, rights):
                _accumulate(draft, name, left, right, options)
            if draft.chance("touched in the loop", 0.12):
                draft.write(f"{totals[0]} = {draft.pick('how', ['1 - {}', 'tl.abs({})']).format(totals[0])}")
        result = Tile(f"({' - '.join(totals)})" if twice else totals[0], total, (), 8 * depth.blocks * depth.block + 20)
        if schedule == "split":
            _store(draft, convert(result, FP32) if total is FP16 else result, rows, columns, atomic=True)
        else:
            _store(draft, _epilogue(draft, result, rows, columns), rows, columns)


def attention(draft):
    """The shape of flash attention, with a remainder in place of the exponential and a sign in place of the decay."""
    kind = draft.pick("kind", [FP16, BF16, FP16, BF16, FP32, E4M3])
    layers = _batches(draft)
    queries = _axis(draft, "m", [16, 64, 128, 64, 32], [1, 2])
    width = _axis(draft, "zero", _fitting([32, 16, 64, 128], queries.block, kind), [1])
    keys = _axis(draft, "n", _fitting([32, 16, 64, 128], width.block, kind), [1, 2, 3, 0, 4])
    options = dot_options(draft, kind, min(width.block, keys.block))
    query = Matrix(draft, "q", kind, (queries, width), 1)
    matrices = [Matrix(draft, "key", kind, (width, keys), 1), Matrix(draft, "value", kind, (keys, width), 0)]
    draft.grid = (queries.blocks, 1, layers)
    draft.write("zero: tl.constexpr = 0", f"m = tl.program_id(0) * {queries.block}")
    query.begin()
    draft.write(
        f"q = {query.load()}",
        f"out = tl.zeros(({queries.block}, {width.block}), tl.float32)",
        f"peak = tl.full(({queries.block},), -1000.0, tl.float32)",
        f"mass = tl.zeros(({queries.block},), tl.float32)",
    )
    diagonal = f"tl.minimum(m // {keys.block} * {keys.block}, {keys.limit})"
    for first, stop in draft.pick(
        "loops", [[("0", None)]] * 3 + [[("0", diagonal), (diagonal, None)], [("0", None)] * 2]
    ):
        with _walk(draft, keys, matrices, first, stop=stop):
            draft.write(f"scores = tl.dot(q, {matrices[0].load()}{options})")
            if draft.chance("causal", 0.4):
                draft.write(f"scores = tl.where({queries.indices}[:, None] >= {keys.indices}[None, :], scores, -999.0)")
            if draft.chance("running peak", 0.8):
                draft.write(
                    "new_peak = tl.maximum(peak, tl.max(scores, 1))",
                    "scores -= new_peak[:, None]",
                    "out *= tl.where(new_peak > peak, -1.0, 1.0)[:, None]",
                    "peak = new_peak",
                )
            draft.write("weights = (scores.to(tl.int32) % 2).to(tl.float32)", "mass += tl.sum(weights, 1)")
            _accumulate(draft, "out", f"weights.to({kind})", matrices[1].load(), options)
    _store(draft, Tile("(out + (mass + peak)[:, None])", FP32, (), 10000), queries, width)


def recurrence(draft):
    """A state that is both the result of one dot and an operand of the next, as in chunked linear attention."""
    kind = draft.pick("kind", [FP16, BF16, FP32, INT8])
    rows, columns = (_axis(draft, start, [16, 64, 32], [1]) for start in ("m", "n"))
    time = _axis(draft, "t", [32, 16, 64], [1, 2, 3, 0])
    total, options = accumulator_of(kind), dot_options(draft, kind, min(rows.block, time.block))
    shapes = {"q": ((time, rows), 0), "key": ((rows, time), 1), "value": ((time, columns), 0)}
    matrices = [Matrix(draft, name, kind, *shape) for name, shape in shapes.items()]
    size = rows.block * columns.block
    draft.write("m: tl.constexpr = 0", "n: tl.constexpr = 0")
    draft.write(f"state = tl.zeros(({rows.block}, {columns.block}), {total})")
    through_memory = draft.chance("through memory", 0.3)
    if through_memory:
        scratch = draft.buffer("scratch", kind, size * (time.blocks + 1), _DATA, misalign=0)
        draft.write(f"cells = {rows.indices}[:, None] * {columns.block} + {columns.indices}[None, :]", "turn = 0")
    with _walk(draft, time, matrices):
        query, key, value = [matrix.load() for matrix in matrices]
        small = convert(tame(Tile("state", total, (), 10000), _DATA), kind)
        previous = f"tl.load({scratch} + turn * {size} + cells)" if through_memory else small
        result = draft.let("o", f"tl.dot({query}, {previous}{options})")
        if time.size:
            _store(draft, Tile(result, total, (), 1000), time, columns)
        _accumulate(draft, "state", key, value, options)
        if through_memory:
            # The next iteration reads this, so its load must not be issued early.
            draft.write("turn += 1", f"tl.store({draft.alias(scratch)} + turn * {size} + cells, {small})")
            draft.write("tl.debug_barrier()")
    _store(draft, Tile("state", total, (), 10000), rows, columns)
