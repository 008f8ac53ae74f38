"""The library that every compiled kernel shares: the loop over programs, the look for signals, and accesses by element.

It is called with Python's lock held, and releases that itself. So it can take the lock again to run signal handlers,
and an exception from one of those is raised by the call.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from despina.native.code import Code, Vector, constant
from despina.native.context import LAUNCH, word
from despina.native.records import Frame, Launch, Status, Table
from despina.native.tiles import FRAME

PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "PyErr_CheckSignals")
# Some tens of milliseconds of work.
FUEL = 1 << 28

_TABLE, _DATA, _ADDRESSES, _MASK = (Vector(f"%{name}", "ptr") for name in ("table", "data", "addresses", "mask"))
_ADDRESS, _COUNT, _SIZE = (Vector(f"%{name}", "i64") for name in ("address", "count", "size"))


def _shared(code: Code, field: int) -> Vector:
    return code.emit(f"load atomic i64, {word(code, LAUNCH, field)} monotonic, align 8", "i64")


def _release_python(code: Code) -> None:
    code.store(word(code, FRAME, Frame.PYTHON_THREAD), code.call("PyEval_SaveThread", "ptr"))


def _acquire_python(code: Code) -> None:
    code.call("PyEval_RestoreThread", "void", code.load(word(code, FRAME, Frame.PYTHON_THREAD), "ptr"))


def _run(code: Code) -> None:
    """Go on with the frame's program if it has paused. Else run programs until none is left or one fails to end."""
    status, take, step, end = code.variable(constant(Status.DONE)), code.label(), code.label(), code.label()
    call = f"call i64 %program({LAUNCH}, {FRAME})"
    _release_python(code)
    with code.when(code.compare("ne", code.load(word(code, FRAME, Frame.SITE), "i64"), 0)):
        code.set(status, code.emit(call, "i64"))
        code.leave(end)
    code.enter(take)
    batch = _shared(code, Launch.BATCH)
    first = code.emit(f"atomicrmw add {word(code, LAUNCH, Launch.NEXT_PROGRAM)}, {batch} monotonic", "i64")
    following = code.variable(first)
    code.enter(step)
    program = code.get(following)
    code.leave_unless(code.compare("ult", code.op("sub", program, first), batch), take)
    code.leave_unless(code.compare("ult", program, _shared(code, Launch.LIMIT)), end)
    code.store(word(code, FRAME, Frame.PROGRAM), program)
    rest = program
    for axis in range(3):
        extent = _shared(code, Launch.GRID + axis)
        code.store(word(code, FRAME, Frame.PROGRAM_ID + axis), code.op("urem", rest, extent))
        rest = code.op("udiv", rest, extent)
    code.set(status, code.emit(call, "i64"))
    code.update(following, "add", 1)
    code.leave_unless(code.compare("ne", code.get(status), Status.DONE), step)
    # Earlier programs still run, so the fault that is reported is the first in the interpreter's order.
    with code.when(code.compare("eq", code.get(status), Status.FAULTED)):
        code.emit(f"atomicrmw umin {word(code, LAUNCH, Launch.LIMIT)}, {program} monotonic", "i64")
    code.enter(end)
    _acquire_python(code)
    code.line(f"ret {code.get(status)}")


def _poll(code: Code) -> None:
    """Whether the program must stop."""
    code.store(word(code, FRAME, Frame.FUEL), constant(FUEL))
    _acquire_python(code)
    raised = code.resize(code.call("PyErr_CheckSignals", "i32"), "i64")
    _release_python(code)
    code.line(f"ret {code.op('or', raised, _shared(code, Launch.STOP))}")


def _holds(code: Code, pair: Vector, lowest: Vector, highest: Vector) -> Vector:
    last = code.op("sub", code.load(word(code, pair, 1), "i64"), _SIZE)
    return code.op("and", code.compare("sge", lowest, code.load(pair, "i64")), code.compare("sle", highest, last))


def _find(code: Code) -> None:
    """The pair of a region that holds the element, or else the table's first."""
    pairs = word(code, _TABLE, Table.PAIRS)
    with code.loop(code.load(word(code, _TABLE, Table.COUNT), "i64")) as number:
        pair = code.offset(pairs, number, "[2 x i64]")
        with code.when(_holds(code, pair, _ADDRESS, _ADDRESS)):
            code.finish(pair)
    code.line(f"ret {pairs}")


def _element(code: Code, number: Vector) -> tuple[Vector, Vector]:
    """Its address, and whether the mask lets it through."""
    address = code.load(code.offset(_ADDRESSES, number, "i64"), "i64")
    return address, code.compare("ne", code.load(code.offset(_MASK, number), "i8"), 0)


def _check(code: Code) -> None:
    """Whether each address that the mask lets through is aligned, and lies in a region."""
    lowest, highest, bits = (code.variable(constant(number)) for number in (2**63 - 1, -(2**63), 0))
    with code.loop(_COUNT) as number:
        address, is_used = _element(code, number)
        code.set(lowest, code.intrinsic("smin", code.get(lowest), code.select(is_used, address, 2**63 - 1)))
        code.set(highest, code.intrinsic("smax", code.get(highest), code.select(is_used, address, -(2**63))))
        code.update(bits, "or", code.select(is_used, address, 0))
    with code.when(code.compare("ne", code.op("and", code.get(bits), code.op("sub", _SIZE, 1)), 0)):
        code.finish(constant(0))
    pair = code.variable(code.call("despina_find", "ptr", _TABLE, code.get(lowest), _SIZE))
    with code.when(_holds(code, code.get(pair), code.get(lowest), code.get(highest))):
        code.finish(constant(1))
    with code.loop(_COUNT) as number:
        address, is_used = _element(code, number)
        with code.when(code.op("and", is_used, code.invert(_holds(code, code.get(pair), address, address)))):
            code.set(pair, code.call("despina_find", "ptr", _TABLE, address, _SIZE))
            with code.when(code.invert(_holds(code, code.get(pair), address, address))):
                code.finish(constant(0))
    code.line("ret i64 1")


def _move(code: Code, kind: str, stores: bool) -> None:
    with code.loop(_COUNT) as number:
        address, is_used = _element(code, number)
        with code.when(is_used):
            ends = code.convert("inttoptr", address, "ptr"), code.offset(_DATA, number, kind)
            source, target = reversed(ends) if stores else ends
            code.store(target, code.load(source, kind))
    code.line("ret void")


# The result, the parameters and the body of each function.
FUNCTIONS: dict[str, tuple[str, tuple[Vector, ...], Callable[[Code], None]]] = {
    "despina_run": ("i64", (Vector("%program", "ptr"), LAUNCH, FRAME), _run),
    "despina_poll": ("i64", (LAUNCH, FRAME), _poll),
    "despina_find": ("ptr", (_TABLE, _ADDRESS, _SIZE), _find),
    "despina_check": ("i64", (_TABLE, _ADDRESSES, _MASK, _COUNT, _SIZE), _check),
    **{
        f"despina_{direction}{size}": (
            "void",
            (_DATA, _ADDRESSES, _MASK, _COUNT),
            partial(_move, kind=f"i{8 * size}", stores=direction == "scatter"),
        )
        for direction in ("gather", "scatter")
        for size in (1, 2, 4, 8)
    },
}


def module() -> str:
    definitions = []
    declarations: dict[str, str] = {}
    for name, (result, parameters, write) in FUNCTIONS.items():
        code = Code()
        write(code)
        definitions.append(code.definition(f"{result} @{name}({', '.join(map(str, parameters))})"))
        declarations |= code.declarations
    return "\n".join([*definitions, *(text for name, text in declarations.items() if name not in FUNCTIONS)])
