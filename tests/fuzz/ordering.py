"""Programs that depend on the order of their own accesses, with no barrier written, and programs that wait.

No store has one address twice and each program has its own slab, so the interpreter's result is the only right one.
"""

from contextlib import ExitStack

from draft import FP16, INT16, INT32, INT64
from matrices import DATA

# Every access stays within a slab of this many elements.
_SLAB = 1 << 16
_MARGIN = 2048


class _Memory:
    """One buffer, reached through several arguments, and accessed by tiles of one shape."""

    def __init__(self, draft):
        self.draft, self.kind = draft, draft.pick("kind", [INT32, INT32, INT16, INT64])
        name = draft.buffer("memory", self.kind, draft.grid[0] * _SLAB, 100)
        self.names = [name, draft.alias(name), draft.alias(name)]
        if draft.chance("through an integer", 0.1):
            self.names.append(draft.let("p", f"{name}.to(tl.int64).to(tl.pointer_type({self.kind}))"))
        self.shape = draft.pick("shape", [(128,), (256,), (64,), (1024,), (8, 32), (32, 16), (4, 128), ()])
        self.width = self.shape[-1] if self.shape else 1
        self.kept = max(1, self.width - draft.pick("masked off", [0, 0, 3, 16]))
        self.limit = draft.number(self.kept, 0.8)
        self.pitch = self.kept + draft.pick("padding", [0, 0, 16, 64, 1])
        self.pitch_text = draft.number(self.pitch, 0.7)
        self.size = self.pitch * self.shape[0] if len(self.shape) == 2 else self.kept
        self.start = draft.let("start", f"tl.program_id(0) * {_SLAB} + {_MARGIN}")
        self.total = draft.let("total", f"tl.zeros({self.shape}, {self.kind})")
        # What the enclosing loops add to every address.
        self.moves = []

    def pointers(self):
        draft = self.draft
        shift = draft.pick("shift", [0, 0, 0, 0, 1, 32, -40, self.size, self.width])
        terms = [draft.pick("through", self.names), self.start, *self.moves] + [draft.number(shift)] * bool(shift)
        if not self.shape:
            return " + ".join(terms), ""
        columns = f"tl.arange(0, {self.width})"
        order = draft.pick("order", [columns] * 5 + [f"({self.kept - 1} - {columns})", f"({columns} ^ 8)"])
        if len(self.shape) == 2:
            terms.append(f"tl.arange(0, {self.shape[0]})[:, None] * {self.pitch_text}")
            columns, order = f"{columns}[None, :]", f"{order}[None, :]"
        index = order if "^" in order else columns
        return " + ".join([*terms, order]), f", mask={index} < {self.limit}" if self.kept < self.width else ""

    def access(self):
        draft, total = self.draft, self.total
        pointers, mask = self.pointers()
        load = f"tl.load({pointers}{mask}{', other=0' * bool(mask)})"
        draft.write(f"{total} += 1")
        match draft.pick("what", ["store", "store", "store", "load", "load", "update", "exchange"]):
            case "load":
                draft.write(f"{total} += {load}")
            case "update":
                draft.write(f"tl.store({pointers}, {load} + {total}{mask})")
            case "exchange" if self.kind is not INT16:
                operation = draft.pick("operation", ["xchg", "add", "max"])
                draft.write(f'tl.atomic_{operation}({pointers}, {total}{mask}, sem="relaxed")')
            case _:
                draft.write(f"tl.store({pointers}, {total}{mask})")

    def loop(self):
        """Its tile stands still, or moves by less than, just as much as or more than its own size."""
        draft, trips = self.draft, self.draft.pick("trips", [2, 3])
        distance = draft.pick("advance", [self.size, self.size, 40, 0, 1, self.width, self.size - 1, 2 * self.size, -8])
        advance, counter = draft.number(distance, 0.6), draft.name("k")
        header, after = f"for {counter} in range({draft.number(trips, 0.8)}):", []
        match draft.pick("form", ["product", "step", "carried", "loaded", "while"]):
            case "step" if distance > 0:
                header, move = f"for {counter} in range(0, {draft.number(trips * distance, 0.8)}, {advance}):", counter
            case "carried":
                move = draft.let("moved", "tl.zeros((), tl.int32)")
                after = [f"{move} += {advance}"]
            case "loaded":
                move = f"tl.load({draft.table([1, 0, 1])} + {counter}) * {advance}"
            case "while":
                draft.write(f"{counter} = tl.zeros((), tl.int32)")
                header, move, after = f"while {counter} < {trips}:", f"{counter} * {advance}", [f"{counter} += 1"]
            case _:
                move = f"{counter} * {advance}"
        with draft.block(header):
            self.moves.append(move)
            self.statements()
            self.moves.pop()
            draft.write(*after)

    def statements(self):
        draft = self.draft
        for _ in range(draft.pick("length", [1, 1, 2, 3])):
            with draft.choices.scope("statement"):
                loops = draft.chance("loop", (0.7, 0.2, 0)[len(self.moves)])
                (self.loop if loops else self.access)()


def own_accesses(draft):
    draft.grid = (draft.between("programs", 1, 2),)
    memory = _Memory(draft)
    memory.statements()
    count = memory.width * (memory.shape[0] if len(memory.shape) == 2 else 1)
    out = draft.buffer("out", memory.kind, draft.grid[0] * count, 1)
    cells = f" + tl.reshape(tl.arange(0, {count}), {memory.shape})" if memory.shape else ""
    draft.write(f"tl.store({out} + tl.program_id(0) * {count}{cells}, {memory.total})")


def _product(draft, left, right, rows):
    """A pipelined loop, which leaves `rows` by 64 sums in `total`."""
    draft.write(f"total = tl.zeros(({rows}, 64), tl.float32)")
    with draft.block(f"for k in range(0, {draft.number(160, 0.8)}, 32):"):
        a = f"tl.load({left} + down * 160 + k + tl.arange(0, 32)[None, :])"
        b = f"tl.load({right} + (k + tl.arange(0, 32))[:, None] * 64 + across)"
        draft.write(f"total = tl.dot({a}, {b}, total)")


def _operands(draft, copies):
    rows = draft.pick("rows", [64, 128])
    draft.tidy = draft.tuned = True
    draft.write(f"down, across = tl.arange(0, {rows})[:, None], tl.arange(0, 64)[None, :]")
    return draft.buffer("a", FP16, copies * rows * 160, DATA), draft.buffer("b", FP16, 160 * 64, DATA), rows


def sliding_results(draft):
    """Each result may be stored over part of the last, or over the next one's operand."""
    left, right, rows = _operands(draft, 4)
    feeds_back = draft.chance("feeds back", 0.3)
    out = draft.alias(left) if feeds_back else draft.buffer("out", FP16, 4 * rows * 160, DATA)
    advance = draft.number(draft.pick("advance", [rows * 64, 16 * 64, 0, 8, rows * 160]), 0.6)
    with draft.block(f"for tile in range({draft.number(3, 0.8)}):"):
        _product(draft, f"{left} + tile * {rows * 160}", right, rows)
        result = "(total.to(tl.int32) % 3).to(tl.float16)"
        draft.write(f"tl.store({out} + (tile + 1) * {advance} + down * 64 + across, {result})")


def waiting(draft):
    """Programs finish from the last to the first, so that none can wait its turn behind another in one block."""
    programs = draft.between("programs", 3, 4)
    draft.grid = (programs,)
    left, right, rows = _operands(draft, programs)
    turn, out = draft.table([0]), draft.buffer("out", FP16, programs * rows * 64, DATA)
    _product(draft, f"{left} + tl.program_id(0) * {rows * 160}", right, rows)
    modifier = draft.pick("poll", ["", ', cache_modifier=".cv"', ', cache_modifier=".cg"', ", volatile=True"])
    poll, mine = f"tl.load({turn}{modifier})", f"{programs - 1} - tl.program_id(0)"
    with ExitStack() as loop:
        match draft.pick("form", ["test", "carried", "break"]):
            case "test":
                loop.enter_context(draft.block(f"while {poll} != {mine}:"))
            case "carried":
                draft.write("seen = -1")
                loop.enter_context(draft.block(f"while seen != {mine}:"))
                draft.write(f"seen = {poll}")
            case "break":
                loop.enter_context(draft.block(f"for attempt in range({draft.number(2**30, 1)}):"))
                loop.enter_context(draft.block(f"if {poll} == {mine}:"))
                draft.write("break")
    draft.write(f"tl.store({out} + tl.program_id(0) * {rows * 64} + down * 64 + across, total.to(tl.float16))")
    draft.write(f"tl.store({turn}, {programs} - tl.program_id(0))")
