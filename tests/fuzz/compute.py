"""Statements that compute a new tile from those in scope."""

import math

from draft import (
    BF16,
    BOOL,
    E4M3,
    E5M2,
    FLOATS,
    FP16,
    FP32,
    FP64,
    INT8,
    INT32,
    INT64,
    INTEGERS,
    KINDS,
    NUMBERS,
    WILD,
    along,
    convert,
    tame,
)
from memory import operand

# Each is associative. Those that a reduction uses are commutative too.
HELPERS = {
    "smallest_with_sum": """
def smallest_with_sum(a, a_total, b, b_total):
    if a < b:
        smallest = a
    else:
        smallest = b
    return smallest, a_total + b_total
""",
    "compose": """
def compose(a_scale, a_shift, b_scale, b_shift):
    return a_scale * b_scale, a_shift * b_scale + b_shift
""",
}
DOT_KINDS = [FP16, BF16, FP32, INT8, E4M3, E5M2, FP16, FP64]


def _pair(draft, kinds, bound=WILD):
    left = operand(draft, kinds, bound=bound)
    return left, operand(draft, [left.kind], left.shape, bound=bound)


def _define_like(draft, text, tile, bound):
    return draft.define(text, tile.kind, tile.shape, bound)


def index(draft):
    """A tile that depends only on positions, which a compiler may recompute in any layout."""
    shape = draft.shape()
    terms = [
        along(f"tl.arange({start}, {start + extent})", axis, len(shape)) + f" * {draft.number(factor)}"
        for axis, extent in enumerate(shape)
        for start, factor in [(draft.pick("start", [0, 0, 8]), draft.pick("factor", [1, 2, -1, 16, 3]))]
    ]
    shift = draft.pick("shift", ["0", "tl.program_id(0)", "-37", *(name for name, _, _ in draft.counters)])
    draft.define(f"{' + '.join(terms)} + tl.cast({shift}, tl.int32)", INT32, shape, 40000)


def scalar(draft):
    value = draft.pick("value", [2, 0, 1, -7, 48, 100])
    text = draft.pick("what", ["tl.program_id(0)", "tl.num_programs(0)", *(name for name, _, _ in draft.counters)])
    draft.define(f"tl.cast({text} + {draft.number(value)}, tl.int32)", INT32, (), 200)


def constant(draft):
    kind, shape, value = draft.pick("kind", NUMBERS), draft.shape(), draft.pick("value", [0, 1, 5])
    draft.define(f"tl.full({shape}, {value}, {kind})", kind, shape, value)


def integer_arithmetic(draft):
    left, right = _pair(draft, INTEGERS)
    kind = left.kind
    symbol = draft.pick("operator", ["+", "-", "*", "&", "|", "^", "//", "%", "//", "%", "<<", ">>"])
    if draft.chance("literal", 0.5):
        literals = [1, 2, 3, 7, 8, 10, 64, 127, kind.exact] + [-2, -5, -8] * (kind.family == "int")
        text = draft.pick("value", range(kind.bits) if symbol in ("<<", ">>") else literals)
    elif symbol in ("//", "%"):
        text = f"tl.where(({right} == 0) | ({right} + 1 == 0), 3, {right})"
    else:
        text = f"({right} & {kind.bits - 1})" if symbol in ("<<", ">>") else right
    _define_like(draft, f"{left} {symbol} {text}", left, kind.largest)


def float_arithmetic(draft):
    left, right = _pair(draft, FLOATS)
    symbol = draft.pick("operator", ["+", "-", "*", "* +", "fma"])
    if symbol in ("+", "-"):
        _define_like(draft, f"{left} {symbol} {right}", left, (left.bound + right.bound) * 1.01)
        return
    if symbol != "fma":
        left, right = (tame(tile, math.isqrt(left.kind.exact)) for tile in (left, right))
    third = operand(draft, [left.kind], left.shape) if symbol != "*" else left._replace(bound=0)
    text = {"*": f"{left} * {right}", "* +": f"{left} * {right} + {third}", "fma": f"tl.fma({left}, {right}, {third})"}
    bound = WILD if WILD in (left.bound, right.bound) else (left.bound * right.bound + third.bound) * 1.01
    _define_like(draft, text[symbol], left, bound)


def rounded_function(draft):
    left, right = _pair(draft, [FP32])
    texts = [f"tl.floor({left})", f"tl.ceil({left})", f"tl.sqrt_rn({left})"]
    texts.append(f"tl.sin({left} * {draft.pick('scale', [0.37, 9000.0])})")
    texts.append(f"tl.div_rn({left}, tl.where({right} == 0, 3.0, {right}))")
    _define_like(draft, draft.pick("function", texts), left, WILD)


def special_function(draft):
    """Of powers of two, at which the hardware's approximations are exact too."""
    tile = operand(draft, [FP32], ranks=(1, 2))
    if draft.chance("sigmoid", 0.5):
        exponent = f"tl.where({operand(draft, [BOOL], tile.shape)}, 0.0, {draft.pick('far', [-140.0, 127.0, 200.0])})"
        _define_like(draft, f"{draft.pick('top', [tile, '1.0', '-2.0'])} / (1 + tl.exp2({exponent}))", tile, WILD)
        return
    choices = [draft.pick("divisor", [0.5, -8.0, 2.0**127, 2.0**-130, 0.0]) for _ in range(2)]
    divisors = [f"tl.full({tile.shape[-1:]}, {choice}, tl.float32)" for choice in choices]
    condition = operand(draft, [BOOL], tile.shape[-1:])
    _define_like(draft, f"{tile} / tl.where(tl.max({condition}.to(tl.int32)) > 0, {', '.join(divisors)})", tile, WILD)


def decode(draft):
    """A tree of choices on the bits of a code, as for a 4-bit float."""
    packed = operand(draft, INTEGERS, ranks=(1, 2))
    kind, width = draft.pick("kind", [FP32, FP16, BF16, INT32, INT8]), draft.between("width", 2, 5)
    code = draft.let("code", f"({packed} >> {draft.between('shift', 0, 3)}) & {2**width - 1}")
    value = f"{code}.to({kind})"
    for bit in [*range(width)] * 2:
        test = draft.pick("test", [f"({code} & {1 << bit}) != 0", f"{code} == {bit}", f"{code} > {2 * bit}"])
        change = draft.pick("change", ["-{}", "{} + 3", "2 - {}", "tl.abs({})"]).format(value)
        value = draft.let("step", f"tl.where({test}, {change}, {value}).to({kind})")
    draft.define(value, kind, packed.shape, 64 if kind.is_float else kind.largest)


def butterflies(draft):
    tile = operand(draft, [INT32], ranks=(1, 2))
    size, value = math.prod(tile.shape), tile.text
    for _ in range(draft.between("steps", 2, 6) if size > 2 else 0):
        distance = 2 ** draft.between("bit", 0, size.bit_length() - 2)
        pairs = f"tl.permute(tl.reshape({value}, {(size // distance // 2, 2, distance)}), (0, 2, 1))"
        low, high = draft.name("low"), draft.name("high")
        draft.write(f"{low}, {high} = tl.split({pairs})")
        value = draft.let("joined", f"tl.permute(tl.join({low} + {high}, {low} - {high}), (0, 2, 1))")
    draft.define(f"tl.reshape({value}, {tile.shape})", INT32, tile.shape, INT32.largest)


def unary(draft):
    tile = operand(draft, NUMBERS)
    forms = ["tl.abs({})", "-{}"] + ["~{}"] * (not tile.kind.is_float)
    bound = tile.bound if tile.kind.is_float else tile.kind.largest
    _define_like(draft, draft.pick("form", forms).format(tile), tile, bound)


def extremum(draft):
    left, right = _pair(draft, NUMBERS)
    nan = ", propagate_nan=tl.PropagateNan.ALL" if left.kind.is_float and draft.chance("propagate", 0.3) else ""
    text = f"tl.{draft.pick('which', ['minimum', 'maximum'])}({left}, {right}{nan}).to({left.kind})"
    if left.kind in (FP16, BF16) and draft.chance("widened", 0.5):
        text = f"tl.clamp(tl.abs({left}).to(tl.float32), {right}.to(tl.float32), 6.0{nan}).to({left.kind})"
    _define_like(draft, text, left, max(left.bound, right.bound, 6))


def comparison(draft):
    left, right = _pair(draft, NUMBERS)
    other = draft.pick("value", [0, 1, 16, 37]) if draft.chance("literal", 0.4) else right
    draft.define(f"{left} {draft.pick('relation', ['<', '<=', '==', '!=', '>', '>='])} {other}", BOOL, left.shape, 1)


def logic(draft):
    left, right = _pair(draft, [BOOL])
    _define_like(draft, f"{left} {draft.pick('operator', ['&', '|', '^', '& ~', '=='])} {right}", left, 1)


def selection(draft):
    left, right = _pair(draft, KINDS)
    text = f"tl.where({operand(draft, [BOOL], left.shape)}, {left}, {right})"
    _define_like(draft, text, left, max(left.bound, right.bound))


def cast(draft):
    tile = convert(operand(draft), draft.pick("kind", KINDS))
    _define_like(draft, tile.text, tile, tile.bound)


def bitcast(draft):
    """Only from integers, since the bits of a NaN and the sign of a zero sum are not defined."""
    tile = operand(draft, INTEGERS)
    kind = draft.pick("kind", [kind for kind in KINDS if kind.bits == tile.kind.bits and kind is not BOOL])
    draft.define(f"{tile}.to({kind}, bitcast=True)", kind, tile.shape, WILD)


def reshape(draft):
    tile = operand(draft, ranks=(1, 2, 3))
    powers = math.prod(tile.shape).bit_length() - 1
    cuts = [0, *sorted(draft.between("cut", 0, powers) for _ in range(draft.between("cuts", 0, 2))), powers]
    shape = tuple(2 ** (cuts[at + 1] - cuts[at]) for at in range(len(cuts) - 1))
    draft.define(f"tl.reshape({tile}, {shape})", tile.kind, shape, tile.bound)


def permute(draft):
    tile = operand(draft, ranks=(2, 3))
    orders = [(1, 0)] if len(tile.shape) == 2 else [(0, 2, 1), (1, 0, 2), (2, 1, 0), (1, 2, 0), (2, 0, 1)]
    order = draft.pick("order", orders)
    draft.define(f"tl.permute({tile}, {order})", tile.kind, [tile.shape[axis] for axis in order], tile.bound)


def broadcast(draft):
    tile = operand(draft, ranks=(1, 2))
    axis = draft.between("axis", 0, len(tile.shape))
    extent = min(draft.pick("extent", [1, 2, 8, 32]), max(1, 4096 // math.prod(tile.shape)))
    shape = (*tile.shape[:axis], extent, *tile.shape[axis:])
    draft.define(f"tl.broadcast_to(tl.expand_dims({tile}, {axis}), {shape})", tile.kind, shape, tile.bound)


def join(draft):
    left = operand(draft, ranks=(1, 2, 0))
    right = operand(draft, [left.kind], left.shape)
    bound = max(left.bound, right.bound)
    if left.shape and draft.chance("interleave", 0.4):
        draft.define(f"tl.interleave({left}, {right})", left.kind, (*left.shape[:-1], left.shape[-1] * 2), bound)
    else:
        draft.define(f"tl.join({left}, {right})", left.kind, (*left.shape, 2), bound)


def split(draft):
    tile = operand(draft, ranks=(1, 2, 3))
    if tile.shape[-1] > 1:
        shape = tile.shape[:-1] + (tile.shape[-1] // 2,) * (tile.shape[-1] > 2)
        names = draft.name("v"), draft.name("v")
        draft.write(f"{', '.join(names)} = tl.split(tl.reshape({tile}, {(*shape, 2)}))")
        for name in names:
            draft.adopt(name, tile.kind, shape, tile.bound)


def _summable(draft, tile, count):
    """With a bound under which any sum of `count` elements is exact."""
    if not tile.kind.is_float:
        return tile
    return tame(tile if tile.kind.exact >= count else convert(tile, FP32), max(tile.kind.exact // count, 1))


def _two_results(draft, call, shape):
    names = draft.name("v"), draft.name("v")
    draft.write(f"{', '.join(names)} = {call}")
    for name in names:
        draft.adopt(name, INT32, shape, INT32.largest)


def reduction(draft):
    tile = operand(draft, NUMBERS, ranks=(1, 2, 3))
    axis = draft.between("axis", 0, len(tile.shape) - 1)
    keep = draft.chance("keep", 0.3)
    shape = tile.shape[:axis] + (1,) * keep + tile.shape[axis + 1 :]
    options, count = f"{axis}" + ", keep_dims=True" * keep, tile.shape[axis]
    match draft.pick("function", ["sum", "max", "min", "sum", "argmax", "argmin", "xor_sum", "custom", "everything"]):
        case "sum":
            tile = _summable(draft, tile, count)
            draft.define(f"tl.sum({tile}, {options}).to({tile.kind})", tile.kind, shape, _sum_bound(tile, count))
        case "everything":
            tile = _summable(draft, tile, count := math.prod(tile.shape))
            draft.define(f"tl.sum({tile}).to({tile.kind})", tile.kind, (), _sum_bound(tile, count))
        case "max" | "min" as function:
            draft.define(f"tl.{function}({tile}, {options}).to({tile.kind})", tile.kind, shape, tile.bound)
        case "argmax" | "argmin" as function:
            draft.define(f"tl.{function}({tame(tile, 2**62)}, {options})", INT32, shape, count)
        case "xor_sum":
            draft.define(f"tl.xor_sum({convert(tile, INT64)}, {options})", INT64, shape, INT64.largest)
        case "custom":
            tiles = f"({convert(tile, INT32)}, {operand(draft, [INT32], tile.shape)})"
            _two_results(draft, f"tl.reduce({tiles}, {axis}, smallest_with_sum, keep_dims={keep})", shape)


def _sum_bound(tile, count):
    return tile.bound * count if tile.kind.is_float else tile.kind.largest


def scan(draft):
    tile = operand(draft, NUMBERS, ranks=(1, 2, 3))
    axis, reverse = draft.between("axis", 0, len(tile.shape) - 1), draft.chance("reverse", 0.3)
    if draft.chance("custom", 0.35):
        tiles = f"({convert(tile, INT32)} | 1, {operand(draft, [INT32], tile.shape)})"
        _two_results(draft, f"tl.associative_scan({tiles}, {axis}, compose, reverse={reverse})", tile.shape)
    else:
        tile = _summable(draft, tile, tile.shape[axis])
        text = f"tl.cumsum({tile}, {axis}, reverse={reverse}).to({tile.kind})"
        _define_like(draft, text, tile, _sum_bound(tile, tile.shape[axis]))


def gather(draft):
    source = operand(draft, NUMBERS, ranks=(1, 2, 3))
    axis = draft.between("axis", 0, len(source.shape) - 1)
    extent = draft.pick("extent", [source.shape[axis], 1, 4, 2 * source.shape[axis]])
    shape = (*source.shape[:axis], extent, *source.shape[axis + 1 :])
    if math.prod(shape) <= 4096:
        indices = f"{operand(draft, [INT32], shape)} & {source.shape[axis] - 1}"
        draft.define(f"tl.gather({source}, {indices}, {axis})", source.kind, shape, source.bound)


def histogram(draft):
    tile, bins = operand(draft, [INT32], ranks=(1,)), draft.pick("bins", [4, 32, 128])
    mask = f", mask={operand(draft, [BOOL], tile.shape)}" if draft.chance("masked", 0.4) else ""
    draft.define(f"tl.histogram({tile} & {bins - 1}, {bins}{mask})", INT32, (bins,), tile.shape[0])


def reorder(draft):
    tile = operand(draft, [INT32, FP32, FP16], draft.shape((1, 2), 128), bound=2**31)
    text = draft.pick("function", [f"tl.flip({tile}, 0)", f"tl.sort({tile})", f"tl.sort({tile}, descending=True)"])
    _define_like(draft, f"{text}.to({tile.kind})", tile, tile.bound)


def accumulator_of(kind):
    return {INT8: INT32, FP64: FP64}.get(kind, FP32)


def dot_options(draft, kind, depth):
    if kind is FP32:
        return f', input_precision="{draft.pick("precision", ["tf32", "ieee", "tf32x3"])}"'
    if kind.is_fp8 and depth >= 32 and draft.chance("promoted", 0.3):
        return ", max_num_imprecise_acc=32"
    return f", out_dtype={accumulator_of(kind)}" if kind in (INT8, FP64) else ""


def dot(draft):
    kind = draft.pick("kind", DOT_KINDS)
    # Small enough for the reduced precision at which tensor cores add FP8 products.
    bound = 3 if kind.is_fp8 else WILD if kind is INT8 else 15
    left = operand(draft, [kind], ranks=(2, 2, 2, 3), bound=bound)
    if not 16 <= left.shape[-1] <= 128 and draft.chance("tensor-core size", 0.7):
        shape = (draft.pick("rows", [16, 64, 32]), draft.pick("depth", [32, 16, 64]))
        left = operand(draft, [kind], shape, bound=bound)
    *batch, rows, depth = left.shape
    columns = min(draft.pick("columns", [16, 32, 64, 8, 1]), max(1, 4096 // math.prod(batch) // max(rows, depth)))
    right = operand(draft, [kind], (*batch, depth, columns), bound=bound)
    shape, total = (*batch, rows, columns), accumulator_of(kind)
    start = f", {operand(draft, [total], shape, bound=100)}" if draft.chance("accumulates", 0.4) else ""
    if depth <= 256:
        text = f"tl.dot({left}, {right}{start}{dot_options(draft, kind, depth)})"
        draft.define(text, total, shape, left.bound * right.bound * depth + 100)
