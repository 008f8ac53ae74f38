"""Programs like a norm or a GEMV: tiles of any size stream in, are reduced, and go out again. All is in integers."""

from draft import INT32


def stream(draft):
    draft.grid = (draft.pick("programs", [1, 2, 4]),)
    draft.warps = draft.pick("stream warps", [1, 1, 2, 4, 4, 8, 16])
    rows = draft.pick("rows", [1, 1, 2, 8, 32])
    columns = max(2, draft.warps * 32 * draft.pick("in a thread", [1, 2, 4, 8, 32, 32]) // rows)
    trips = draft.pick("trips", [None, None, None, 0, 1, 3, 8, 9] if rows * columns < 8192 else [None, 2])
    width = max(1, trips or 1) * columns - draft.pick("short by", [0, 0, 1, 16]) % columns
    size = draft.grid[0] * rows * width + 16
    x, n = draft.buffer("x", INT32, size, 100), draft.number(width, 0.7)
    draft.write(
        f"rows, columns = tl.program_id(0) * {rows} + tl.arange(0, {rows}), tl.arange(0, {columns})",
        f"at = rows[:, None] * {n} + columns[None, :]",
        f"inside = columns[None, :] < {n}",
    )
    if trips is None:
        draft.write(f"tile = tl.load({x} + at, inside, other=0)")
    else:
        _accumulate(draft, x, n if trips else draft.number(0, 1), rows, columns)
    for _ in range(2):
        with draft.choices.scope("reduction"):
            _reduce(draft, rows, columns)
    if draft.chance("stores the tile", 0.7):
        in_place = draft.chance("in place", 0.5)
        shift = draft.pick("shift", [0, 0, 16]) if draft.grid == (1,) else 0
        draft.write(f"tl.store({x if in_place else draft.buffer('y', INT32, size, 100)} + at + {shift}, tile, inside)")


def _accumulate(draft, x, stop, rows, columns):
    walks, stages = draft.chance("walks", 0.5), draft.pick("loop stages", [None, None, 3, 4])
    draft.write(f"tile, pointers = tl.zeros(({rows}, {columns}), tl.int32), {x} + at")
    with draft.block(f"for first in tl.range(0, {stop}, {columns}, num_stages={stages}):"):
        draft.write(
            f"part = tl.load(pointers{'' if walks else ' + first'}, columns[None, :] < {stop} - first, other=0)"
        )
        if draft.chance("gathers", 0.3):
            draft.write(f"part += tl.load({x} + (part & 15))" if draft.grid == (1,) else "part += first")
        draft.write("tile = 3 * tile + part", *([f"pointers += {columns}"] if walks else []))


def _reduce(draft, rows, columns):
    axis, function = (
        draft.pick("axis", [1, 1, 0]),
        draft.pick("function", ["sum", "max", "argmax", "argmin", "xor_sum"]),
    )
    kept = rows if axis else columns
    numbers = "(tile % 64).to(tl.float32)" if "max" in function and draft.chance("floats", 0.5) else "tile"
    result = draft.let("reduced", f"tl.{function}({numbers}, {axis}).to(tl.int32)")
    if draft.chance("stretches", 0.5):
        draft.write(f"tile -= tl.expand_dims({result}, {axis})")
    out = draft.buffer("out", INT32, draft.grid[0] * kept, 100)
    draft.write(f"tl.store({out} + tl.program_id(0) * {kept} + tl.arange(0, {kept}), {result})")
