"""Index arithmetic of any form, aimed at the analyses that decide how wide an access may be.

Each expression is evaluated as it is written, for every program and iteration. So a buffer ends exactly at the last
element that is used, and an expression serves for a store only if no two of its elements meet.
"""

from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from draft import FP16, FP32, INT8, INT32, INT64, along

_LARGEST_BUFFER = 1 << 20
_NUMBERS = [16, 4, 8, 32, 64, 2, 1, 0, 3, 48, 128, 7, 15, 256, -16, -4, -1, -64]
_DIVISORS = [16, 4, 8, 32, 2, 64, 48, 3, 12]


class Expression(NamedTuple):
    """`values` has an axis for the program and one for the iteration, and then those of the tile."""

    text: str
    values: np.ndarray


def _quotient(a, b):
    return (a - np.fmod(a, b)) // b


_BINARY = {
    "({} + {})": np.add,
    "({} - {})": np.subtract,
    "tl.minimum({}, {})": np.minimum,
    "tl.maximum({}, {})": np.maximum,
    "({} & {})": np.bitwise_and,
    "({} | {})": np.bitwise_or,
    "({} ^ {})": np.bitwise_xor,
}
_RELATIONS = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


def _apply(form, function, *operands):
    return Expression(form.format(*(item.text for item in operands)), function(*(item.values for item in operands)))


class Indices:
    """Makes expressions for one shape. `scalars` and `tiles` are the variables that they may use."""

    def __init__(self, draft, shape):
        self.draft, self.shape = draft, shape
        self.scalars, self.tiles = [self.varying("tl.program_id(0)", 0, range(draft.grid[0]))], []

    def varying(self, text, axis, numbers):
        extents = [-1 if at == axis else 1 for at in range(2 + len(self.shape))]
        return Expression(text, np.array(numbers, np.int64).reshape(extents))

    def number(self, options=_NUMBERS):
        value = self.draft.pick("number", options)
        return self.varying(self.draft.number(value), 0, [value])

    def scalar(self):
        if self.draft.chance("varies", 0.3):
            return _apply("({} * {})", np.multiply, self.draft.pick("variable", self.scalars), self.number())
        return self.number()

    def lanes(self, axis):
        extent = self.shape[axis]
        start = self.draft.pick("first", [0] * 6 + [extent, 4])
        text = along(f"tl.arange({start}, {start + extent})", axis, len(self.shape))
        return self.varying(text, 2 + axis, range(start, start + extent))

    def tile(self, axis, depth):
        draft = self.draft
        with draft.choices.scope("tile"):
            if not depth or not draft.chance("present", 0.75):
                return (
                    draft.pick("carried", self.tiles) if self.tiles and draft.chance("old", 0.4) else self.lanes(axis)
                )
            inner = self.tile(axis, depth - 1)
            if not draft.chance("off centre", 0.2):
                return self._transformed(inner, axis, depth)
            # The result looks aligned, though whatever wraps or rounds in between does so inside a vector.
            shift = self.number([3, 1, 2, 126])
            moved = self._transformed(_apply("({} + {})", np.add, inner, shift), axis, depth)
            return _apply("({} - {})", np.subtract, moved, shift)

    def _transformed(self, inner, axis, depth):
        draft = self.draft
        forms = ["shift"] * 4 + ["remainder", "quotient"] * 2 + ["binary", "binary", "scale", "bits", "sign"]
        match draft.pick("form", [*forms, "select", "narrow", "wide", "mixed"]):
            case "shift":
                return _apply(draft.pick("order", ["({} + {})", "({1} + {0})"]), np.add, inner, self.scalar())
            case "remainder":
                return _apply("({} % {})", np.fmod, inner, self.number([*_DIVISORS, -16]))
            case "quotient":
                return _apply("({} // {})", _quotient, inner, self.number([*_DIVISORS, -4]))
            case "binary":
                form = draft.pick("operator", list(_BINARY))
                other = self.tile(axis, depth - 1) if draft.chance("of tiles", 0.4) else self.scalar()
                return _apply(form, _BINARY[form], *draft.pick("order", [(inner, other), (other, inner)]))
            case "scale":
                return _apply("({} * {})", np.multiply, inner, self.number([1, 2, -1, 4, 0]))
            case "bits":
                form, function = draft.pick("way", [("({} >> {})", np.right_shift), ("({} << {})", np.left_shift)])
                return _apply(form, function, inner, self.number([1, 2, 0, 3]))
            case "sign":
                return _apply(*draft.pick("how", [("(-{})", np.negative), ("tl.abs({})", np.abs)]), inner)
            case "select":
                other = self.tile(axis, depth - 1) if draft.chance("of tiles", 0.6) else self.scalar()
                return _apply("tl.where({}, {}, {})", np.where, self.condition(axis, depth - 1), inner, other)
            case "narrow":
                return _apply("{}.to(tl.int32)", lambda values: values, self.narrowed(inner))
            case "wide":
                return inner._replace(text=f"{inner.text}.to(tl.int64)")
        return _apply("({} + {})", np.add, inner, self.tile(draft.between("axis", 0, len(self.shape) - 1), 1))

    def narrowed(self, inner):
        """Wrapped round in a narrow type, before and after an addition."""
        name, step = self.draft.pick("narrow", ["int8", "uint8", "int16"]), self.draft.pick("step", [0, 16, 100, 3])
        values = (inner.values + step).astype(name).astype(np.int64)
        return Expression(f"({inner.text}.to(tl.{name}) + {step})", values)

    def condition(self, axis, depth):
        draft = self.draft
        with draft.choices.scope("condition"):
            left = self.tile(axis, depth)
            middle = int(np.median(left.values))
            near = self.number([middle // 16 * 16, middle // 4 * 4, middle, middle // 16 * 16 - 1, 0])
            right = self.tile(draft.between("axis", 0, len(self.shape) - 1), 1) if draft.chance("tile", 0.2) else near
            if draft.chance("unsigned", 0.1):
                left, right = (
                    Expression(f"tl.cast(tl.cast({text}, tl.int32), tl.uint32)", values % 2**32)
                    for text, values in (left, right)
                )
            symbol = draft.pick("relation", ["<", "<", *_RELATIONS])
            return _apply(
                f"({{}} {symbol} {{}})", _RELATIONS[symbol], *draft.pick("order", [(left, right), (right, left)])
            )

    def mask(self):
        axis = self.draft.pick("axis", [len(self.shape) - 1, *range(len(self.shape))])
        mask = self.condition(axis, self.draft.between("depth", 0, 2))
        if self.draft.chance("compound", 0.35):
            other = self.condition(self.draft.between("axis", 0, len(self.shape) - 1), 1)
            forms = [("({} & {})", np.logical_and), ("({} | {})", np.logical_or), ("({} & ~{})", np.greater)]
            mask = _apply(*self.draft.pick("how", forms), mask, other)
        return mask

    def offsets(self):
        total = self.tile(len(self.shape) - 1, self.draft.between("depth", 1, 3))
        if len(self.shape) == 2:
            pitch = self.number([self.shape[1], self.shape[1] + 16, 4 * self.shape[1], self.shape[1] + 4])
            total = _apply("({} * {} + {})", lambda row, by, column: row * by + column, self.tile(0, 2), pitch, total)
        return self.narrowed(total) if self.draft.chance("narrow offsets", 0.08) else total


def _access(draft, indices, everything):
    """Moves a tile between a plain array and one that is addressed by a random expression."""
    kind, shape = draft.pick("kind", [FP32, FP16, INT8, INT64]), indices.shape
    offsets = indices.offsets()
    mask = indices.mask() if draft.chance("masked", 0.6) else None
    scatters = draft.chance("scatters", 0.35)
    if scatters:
        for scalar, stride in zip(indices.scalars, [8192, 32768]):
            offsets = _apply(f"({{}} + {{}} * {stride})", lambda a, b, by=stride: a + b * by, offsets, scalar)
    active = np.broadcast_to(mask.values if mask else True, everything)
    used = np.broadcast_to(offsets.values, everything)[active]
    low, high = int(used.min(initial=0)) // 16 * 16, int(used.max(initial=0))
    if high - low > _LARGEST_BUFFER or np.abs(offsets.values).max() >= 2**30:
        return
    size = int(np.prod(shape))
    cells = " + ".join(
        f"{scalar.text} * {size * stride}" for scalar, stride in zip(indices.scalars, [everything[1], 1])
    )
    lanes = f"tl.arange(0, {shape[0]})[:, None] * {shape[1]} + " if len(shape) == 2 else ""
    lanes += along(f"tl.arange(0, {shape[-1]})", len(shape) - 1, len(shape))
    plain = f"{draft.buffer('plain', kind, active.size, 100, misalign=0)} + {cells} + {lanes}"
    random = f"{draft.buffer('x', kind, high - low + 1, 100, misalign=0.05)} + {-low} + {offsets.text}"
    random = f"tl.broadcast_to({random}, {shape})" + (f", mask={mask.text}" if mask else "")
    if scatters and len(np.unique(used)) == len(used):
        draft.write(f"tl.store({random}, value=tl.load({plain}))")
    else:
        draft.write(f"tl.store({plain}, tl.load({random}{', other=7' * (bool(mask) and draft.chance('other', 0.5))}))")


def _carry(draft, indices, trips):
    """An index tile that the loop advances. Returns it, and the statement that does so."""
    first = indices.tile(len(indices.shape) - 1, 2)
    name = draft.let("carried", f"{first.text}.to({draft.pick('width', [INT32, INT64])})")
    forms = {"{} + {}": np.add, "{} - {}": np.subtract, "({} + {}) % 96": lambda a, b: np.fmod(a + b, 96)}
    form, step, history = draft.pick("update", list(forms)), indices.number(), [first.values]
    for _ in range(trips - 1):
        history.append(forms[form](history[-1], step.values))
    return Expression(name, np.concatenate(history, axis=1)), f"{name} = {form.format(name, step.text)}"


def addresses(draft):
    draft.grid = (draft.between("programs", 1, 3),)
    shape = draft.pick("shape", [(512,), (1024,), (2048,), (32, 32), (16, 64), (64, 16), (8, 256), (128,)])
    indices, trips = Indices(draft, shape), draft.pick("trips", [1, 1, 3])
    with ExitStack() as loop:
        if trips > 1:
            with draft.choices.scope("carry"):
                carried, advance = _carry(draft, indices, trips)
            loop.enter_context(draft.block(f"for k in range({draft.number(trips)}):"))
            loop.callback(draft.write, advance)
            indices.scalars.append(indices.varying("k", 1, range(trips)))
            indices.tiles.append(carried)
        for _ in range(5):
            with draft.choices.scope("access"):
                if draft.chance("present", 0.9):
                    _access(draft, indices, (draft.grid[0], trips, *shape))
