"""Kernels built round dots in loops, written in the many ways that real ones are, with ragged edges.

Operands are small integers, so every sum is exact even at the reduced precision of FP8 tensor cores.
"""

from contextlib import ExitStack

from compute import DOT_KINDS, accumulator_of, dot_options
from draft import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, INT32, UINT8, Tile, convert, tame
from matrices import DATA, Matrix, accumulate, draw_axis, draw_batches, fitting, store_block, walk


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
                    bias = draft.buffer("bias", tile.kind, axis.size, DATA)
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
    layers = 2 if schedule == "split" else draw_batches(draft)
    sides = [16, 64, 64, 128, 32, 128, 8, 1] if kind is not FP64 else [16, 32, 64, 8]
    rows, columns = draw_axis(draft, "m", sides, [1, 1, 2]), draw_axis(draft, "n", sides, [1, 1, 2])
    depths = fitting([32, 16, 64, 64, 128, 8], max(rows.block, columns.block), kind)
    depth = draw_axis(draft, "k", depths, [1, 2, 3, 0, 5, 4])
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
        shape, batch_of_one = (rows.block, columns.block), draft.chance("batch of one", 0.12)
        initial = f"tl.full({(1,) * batch_of_one + shape}, {draft.pick('initial', [0, 0, 0, 3])}, {total})"
        totals = [draft.let("total", initial) for _ in matrices[1:]]
        slices = (f"tl.program_id(2) * {depth.block}", 2) if schedule == "split" else ("0", 1)
        with walk(draft, depth, matrices, *slices), ExitStack() as inner:
            skips = draft.pick("skips", ["never"] * 8 + ["loads", "dot"])
            if skips == "loads":
                inner.enter_context(draft.block(f"if k != {depth.block}:"))
            left, *rights = [matrix.load() for matrix in matrices]
            if skips == "dot":
                inner.enter_context(draft.block(f"if k != {depth.block}:"))
            is_small = rows.block * columns.block * depth.block <= 1 << 18
            for name, right in zip(totals, rights):
                if batch_of_one:
                    product = f"tl.dot({left}, {right}, {name}.reshape({shape}){options})"
                    draft.write(f"{name} = {product}.reshape({(1, *shape)})")
                elif total is FP32 and is_small and draft.chance("as a sum of products", 0.3):
                    a, b = (f"({factor}).to(tl.float32)" for factor in (left, right))
                    draft.write(f"{name} += tl.sum({a}[:, :, None] * {b}[None, :, :], 1)")
                else:
                    accumulate(draft, name, left, right, options)
            if draft.chance("touched in the loop", 0.12):
                draft.write(f"{totals[0]} = {draft.pick('how', ['1 - {}', 'tl.abs({})']).format(totals[0])}")
        totals = [f"{name}.reshape({shape})" for name in totals] if batch_of_one else totals
        result = Tile(f"({' - '.join(totals)})" if twice else totals[0], total, (), 8 * depth.blocks * depth.block + 20)
        if schedule == "split":
            store_block(draft, convert(result, FP32) if total is FP16 else result, rows, columns, atomic=True)
        else:
            store_block(draft, _epilogue(draft, result, rows, columns), rows, columns)


def _mask_scores(draft, queries, keys):
    down, across = f"{queries.indices}[:, None]", f"{keys.indices}[None, :]"
    match draft.pick("mask", ["causal", "ragged", "window"]):
        case "causal":
            mask = f"{down} + {draft.number(draft.pick('lead', [0, keys.block - 1, keys.block - 2]))} >= {across}"
        case "ragged":
            mask = f"{across} < {keys.limit}"
        case "window":
            # The widest window makes the sum wrap around.
            window = draft.number(draft.pick("window", [200, 64, 2**31 - 1]))
            mask = f"({across} + {window} > {down}) & ({across} < {keys.limit})"
    forms = [f"scores = tl.where({mask}, scores, -999.0)", f"scores += tl.where({mask}, 0.0, -999.0)"]
    draft.write(draft.pick("form", forms))


def attention(draft, rotates=False):
    """The shape of flash attention, with a remainder in place of the exponential and a sign in place of the decay."""
    kind = draft.pick("kind", [FP16, BF16] * (2 + 4 * draft.tuned) + [FP32, E4M3] * (not rotates))
    layers = draw_batches(draft)
    queries = draw_axis(draft, "m", [128] if rotates else [16, 64, 128, 64, 32] + [128] * draft.tuned, [1, 2])
    width = draw_axis(draft, "zero", fitting([32, 16, 64, 128], queries.block, kind), [1])
    counts = [1, 2, 3, 0, 4] + [5] * 3 * draft.tuned
    keys = draw_axis(draft, "n", fitting([32, 16, 64] + [128] * (not rotates), width.block, kind), counts)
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
        with walk(draft, keys, matrices, first, stop=stop):
            early = draft.chance("values first", 0.3) and matrices[1].load()
            draft.write(f"scores = tl.dot(q, {matrices[0].load()}{options})")
            if draft.chance("masked", 0.6):
                _mask_scores(draft, queries, keys)
            if draft.chance("running peak", 1 if rotates else 0.8):
                draft.write(
                    "new_peak = tl.maximum(peak, tl.max(scores, 1))",
                    "scores -= new_peak[:, None]",
                    "out *= tl.where(new_peak > peak, -1.0, 1.0)[:, None]",
                    "peak = new_peak",
                )
            draft.write("weights = (scores.to(tl.int32) % 2).to(tl.float32)", "mass += tl.sum(weights, 1)")
            accumulate(draft, "out", f"weights.to({kind})", early or matrices[1].load(), options)
            if draft.chance("touched afterwards", 0.25):
                draft.write(draft.pick("how", ["out = 1 - out", "out -= mass[:, None] % 2", "out = tl.abs(out)"]))
    store_block(draft, Tile("(out + (mass + peak)[:, None])", FP32, (), 10000), queries, width)


def tuned_attention(draft):
    """As it is written for Hopper, where its loop is rotated and two warpgroups take turns."""
    draft.tidy = draft.tuned = True
    draft.gathers, draft.warps = False, draft.pick("warps", [8, 8, 8, 4])
    attention(draft, rotates=True)


def attention_gradients(draft):
    """The shape of attention's backward pass: a loop of five dots, the result of one of which is summed in memory."""
    draft.tidy = draft.tuned = True
    draft.gathers, draft.warps = False, draft.pick("warps", [8, 8, 4])
    kind, layers = draft.pick("kind", [FP16, BF16]), draw_batches(draft)
    keys, width = draw_axis(draft, "m", [128, 64], [1, 2]), draw_axis(draft, "zero", [64, 32], [1])
    queries = draw_axis(draft, "n", [64, 64, 32], [5, 3, 1, 2])
    key = Matrix(draft, "key", kind, (keys, width), 1)
    matrices = [Matrix(draft, name, kind, (queries, width), 0) for name in ("q", "upstream")]
    statistics = draft.buffer("statistics", FP32, queries.blocks * queries.block, DATA, misalign=0)
    draft.grid = (keys.blocks, 1, layers)
    draft.write("zero: tl.constexpr = 0", f"m = tl.program_id(0) * {keys.block}")
    key.begin()
    zeros = f"tl.zeros(({keys.block}, {width.block}), tl.float32)"
    draft.write(f"key = {key.load()}", f"dk = {zeros}", f"dv = {zeros}")
    with walk(draft, queries, matrices):
        query, upstream = (draft.let("tile", matrix.load()) for matrix in matrices)
        draft.write(f"scores = tl.dot(key, {query}.T)", f"slopes = tl.dot(key, {upstream}.T)")
        if draft.chance("statistics", 0.7):
            draft.write(f"scores -= tl.load({statistics} + {queries.indices})[None, :]")
        draft.write(f"p = (scores.to(tl.int32) % 2).to({kind})", f"ds = (slopes.to(tl.int32) % 2).to({kind}) * p")
        steps = [f"dv = tl.dot(p, {upstream}, dv)", "dq = tl.dot(ds.T, key)", f"dk = tl.dot(ds, {query}, dk)"]
        turn = draft.between("first dot", 0, 2)
        draft.write(*steps[turn:], *steps[:turn])
        if draft.chance("reordered", 0.4):
            parts = f"{queries.block}, {width.block // 32}, 4, 4, 2"
            draft.write(f"dq = dq.reshape({parts}).permute(0, 1, 3, 2, 4).reshape({queries.block}, {width.block})")
        # Sums of a few signs are exact in 16 bits too.
        summed = convert(tame(Tile("dq", FP32, (), 1000), 7), draft.pick("summed as", [FP32, FP32, FP16, BF16, INT32]))
        store_block(draft, summed, queries, width, atomic=True)
    store_block(draft, Tile("(dk - 2 * dv)", FP32, (), 10000), keys, width)


def recurrence(draft):
    """A state that is both the result of one dot and an operand of the next, as in chunked linear attention."""
    kind = draft.pick("kind", [FP16, BF16, FP32, INT8])
    rows, columns = (draw_axis(draft, start, [16, 64, 32], [1]) for start in ("m", "n"))
    time = draw_axis(draft, "t", [32, 16, 64], [1, 2, 3, 0])
    total, options = accumulator_of(kind), dot_options(draft, kind, min(rows.block, time.block))
    shapes = {"q": ((time, rows), 0), "key": ((rows, time), 1), "value": ((time, columns), 0)}
    matrices = [Matrix(draft, name, kind, *shape) for name, shape in shapes.items()]
    size = rows.block * columns.block
    draft.write("m: tl.constexpr = 0", "n: tl.constexpr = 0")
    draft.write(f"state = tl.zeros(({rows.block}, {columns.block}), {total})")
    through_memory = draft.chance("through memory", 0.3)
    if through_memory:
        scratch = draft.buffer("scratch", kind, size * (time.blocks + 1), DATA, misalign=0)
        draft.write(f"cells = {rows.indices}[:, None] * {columns.block} + {columns.indices}[None, :]", "turn = 0")
    with walk(draft, time, matrices):
        query, key, value = [matrix.load() for matrix in matrices]
        small = convert(tame(Tile("state", total, (), 10000), DATA), kind)
        previous = f"tl.load({scratch} + turn * {size} + cells)" if through_memory else small
        result = draft.let("o", f"tl.dot({query}, {previous}{options})")
        if time.size:
            store_block(draft, Tile(result, total, (), 1000), time, columns)
        accumulate(draft, "state", key, value, options)
        if through_memory:
            # The next iteration reads this, so its load must not be issued early.
            draft.write("turn += 1", f"tl.store({draft.alias(scratch)} + turn * {size} + cells, {small})")
            draft.maybe_barrier()
    store_block(draft, Tile("state", total, (), 10000), rows, columns)


def _scales(draft, axis, depth, group, kind):
    """The text that loads one block's scales. `group` counts the operand's bytes."""
    with draft.choices.scope("scales"):
        count = depth.block // group
        pitch = max(depth.blocks, 1) * count
        pitch += -pitch % draft.pick("padding", [16, 1])
        name = draft.buffer("scales", kind, axis.blocks * axis.block * pitch, 3 if kind.is_fp8 else 128)
        draft.arguments[name]["least"] = 1 if kind.is_fp8 else 127
        groups = f"(k // {group} + tl.arange(0, {count}))[None, :]"
        return f"tl.load({name} + {axis.indices}[:, None] * {draft.number(pitch)} + {groups})"


def scaled(draft):
    """Block-scaled products. FP4 operands are any bytes, and scales are small enough for every sum to be exact."""
    kinds, group, scale_kind = draft.pick(
        "formats",
        [((E4M3, E4M3), 32, UINT8), ((E5M2, E4M3), 32, UINT8), ((UINT8,) * 2, 16, UINT8), ((UINT8,) * 2, 8, E4M3)],
    )
    rows, columns = draw_axis(draft, "m", [16, 128, 128, 128, 64], [1, 2]), draw_axis(draft, "n", [32, 64, 16], [1, 2])
    depth = draw_axis(draft, "k", [32, 64, 128], [1, 2, 3, 0, 5])
    names = [f"b{number}" for number in range(draft.pick("products", [1, 1, 1, 2]))]
    left = Matrix(draft, "a", kinds[0], (rows, depth), 1)
    rights = [Matrix(draft, name, kinds[1], (depth, columns), 0) for name in names]
    formats = [{E4M3: "e4m3", E5M2: "e5m2", UINT8: "e2m1"}[kind] for kind in kinds]
    draft.grid = (rows.blocks, columns.blocks, 1)
    draft.write(f"m = tl.program_id(0) * {rows.block}", f"n = tl.program_id(1) * {columns.block}")
    initial = f"tl.full(({rows.block}, {columns.block}), {draft.pick('initial', [0, 0, 3])}, tl.float32)"
    totals = [draft.let("total", initial) for _ in rights]
    with walk(draft, depth, [left, *rights]):
        draft.write(f"left, left_scales = {left.load()}, {_scales(draft, rows, depth, group, scale_kind)}")
        for total, right in zip(totals, rights):
            scales = _scales(draft, columns, depth, group, scale_kind)
            call = f'tl.dot_scaled(left, left_scales, "{formats[0]}", {right.load()}, {scales}, "{formats[1]}"'
            draft.write(f"{total} += {call})" if draft.chance("added", 0.3) else f"{total} = {call}, {total})")
    store_block(draft, Tile(f"({' - '.join(totals)})", FP32, (), 10**6), rows, columns)


def _between_phases(draft, matrices):
    match draft.pick("between", ["nothing", "overwrite", "overwrite", "overwrite", "barrier", "atomic"]):
        case "overwrite":
            draft.pick("operand", matrices).overwrite()
        case "barrier":
            draft.write("tl.debug_barrier()")
        case "atomic":
            draft.write(f"tl.atomic_add({draft.table([0])}, 1)")


def _phase(draft, depth, matrices, options):
    """One loop that adds to `total` and `other`, or a dot without a loop."""
    left, right = matrices
    form = draft.pick("form", ["plain", "plain", "short", "single", "kept", "swapped", "last", "exact"])
    if form in ("single", "kept"):
        draft.write("k = 0")
        for matrix in matrices:
            matrix.begin()
        kept = draft.let("kept", left.load())
        _between_phases(draft, matrices)
    if form == "single":
        accumulate(draft, "total", kept, right.load(), options)
        return
    stop = str(min(2 * depth.block, depth.size)) if form == "short" else None
    with walk(draft, depth, matrices, stop=stop):
        a, b = kept if form == "kept" else left.load(), right.load()
        if form == "swapped":
            draft.write(f"total, other = tl.dot({a}, {b}, other{options}), total")
        elif form == "last":
            draft.write("other += total", f"total = tl.dot({a}, {b}{options})")
        else:
            accumulate(draft, "total", a, b, options)
        if form == "exact":
            accumulate(draft, "other", f"{a}.to(tl.float32)", f"{b}.to(tl.float32)", ', input_precision="ieee"')


def phases(draft):
    """Loops of different depths in a row, with accesses between them that a producer must not run past."""
    kind = draft.pick("kind", [FP16, BF16, FP32, E4M3])
    rows, columns = draw_axis(draft, "m", [64, 128, 128, 16], [1]), draw_axis(draft, "n", [32, 64], [1])
    depth = draw_axis(draft, "k", [32, 64], [1, 3, 5])
    options = dot_options(draft, kind, depth.block)
    matrices = [Matrix(draft, "a", kind, (rows, depth), 1), Matrix(draft, "b", kind, (depth, columns), 0)]
    draft.write("m: tl.constexpr = 0", "n: tl.constexpr = 0")
    draft.write(*(f"{name} = tl.zeros(({rows.block}, {columns.block}), tl.float32)" for name in ("total", "other")))
    with ExitStack() as outer:
        if draft.chance("repeated", 0.3):
            outer.enter_context(draft.block(f"for repeat in range({draft.number(2, 0.8)}):"))
        for _ in range(draft.between("phases", 1, 3)):
            with draft.choices.scope("phase"):
                _phase(draft, depth, matrices, options)
                _between_phases(draft, matrices)
    store_block(draft, Tile("(total - 2 * other)", FP32, (), 10**6), rows, columns)
