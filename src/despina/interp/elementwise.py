"""The elementwise operations. Each entry takes an operation and returns a function of its operands' arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from despina.interp import rounding
from despina.interp.formats import Array, bits_of, convert, storage
from despina.ir import Op
from despina.ir.table import pointee

Compute = Callable[..., Array]

_SMALLEST_NORMAL = np.float32(2.0**-126)
_RELATIONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_ROUNDERS = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}
_SPECIAL_FUNCTIONS: dict[str, Compute] = {
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "rcp": np.reciprocal,
    "rsqrt": lambda values: 1.0 / np.sqrt(values),
}
_BYTE_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)
_BYTE_REVERSALS = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


def _rounded(nearest: Compute, directed: Compute, attribute: str = "rounding") -> Callable[[Op], Compute]:
    def prepare(op: Op) -> Compute:
        mode = op.attrs.get(attribute)
        if mode in ("rz", "rm", "rp"):
            return functools.partial(directed, dtype=op.result.dtype, rounding=mode)
        return nearest

    return prepare


def _flush(values: Array) -> Array:
    return np.where(np.abs(values) < _SMALLEST_NORMAL, np.copysign(np.float32(0), values), values)


def _sqrt(op: Op) -> Compute:
    if op.attrs.get("mode") == "approx":
        return lambda values: np.sqrt(_flush(values))
    return _rounded(np.sqrt, rounding.square_root, "mode")(op)


def _approx(op: Op) -> Compute:
    function = _SPECIAL_FUNCTIONS[op.attrs["function"]]

    def compute(values: Array) -> Array:
        return function(values.astype(np.float64)).astype(np.float32)

    return (lambda values: _flush(compute(_flush(values)))) if op.attrs.get("ftz") else compute


def _multiply_high(a: Array, b: Array) -> Array:
    if a.dtype.itemsize == 4:
        wide = np.dtype(f"{a.dtype.kind}8")
        return (a.astype(wide) * b.astype(wide) >> wide.type(32)).astype(a.dtype)
    shift, low = np.uint64(32), np.uint64(0xFFFFFFFF)
    x, y = bits_of(a), bits_of(b)
    first = (x >> shift) * (y & low) + ((x & low) * (y & low) >> shift)
    second = (x & low) * (y >> shift) + (first & low)
    high = (x >> shift) * (y >> shift) + (first >> shift) + (second >> shift)
    # Read as unsigned, a negative factor is 2**64 too large, which adds the other factor to the upper half.
    return (high - y * (a < 0) - x * (b < 0)).astype(a.dtype)


def _remainder(a: Array, b: Array) -> Array:
    # The host's own division traps on the most negative integer over -1.
    return np.fmod(a, np.where(b == -1, b.dtype.type(1), b) if b.dtype.kind == "i" else b)


def _quotient(a: Array, b: Array) -> Array:
    return np.floor_divide(a - _remainder(a, b), b)


def _extremum(op: Op) -> Compute:
    smaller = op.name == "min"
    if op.result.dtype.kind != "float":
        return np.minimum if smaller else np.maximum
    wins, merge_zeros = (np.less, np.bitwise_or) if smaller else (np.greater, np.bitwise_and)
    propagate = op.attrs.get("propagate_nan")

    def compute(a: Array, b: Array) -> Array:
        chosen: Array = np.where(wins(a, b) | np.isnan(a if propagate else b), a, b)
        # Equal operands differ only as zeros do, and the negative one counts as smaller.
        return np.where(a == b, np.asarray(merge_zeros(bits_of(a), bits_of(b))).view(chosen.dtype), chosen)

    return compute


def _sign_operation(op: Op) -> Compute:
    dtype = op.result.dtype
    if dtype.kind != "float":
        return np.negative if op.name == "neg" else np.abs
    sign = np.dtype(f"u{dtype.bytes}").type(1 << (dtype.bits - 1))
    change, mask = (np.bitwise_xor, sign) if op.name == "neg" else (np.bitwise_and, ~sign)
    return lambda values: np.asarray(change(bits_of(values), mask)).view(values.dtype)


def _bytes_of(values: Array) -> Array:
    return np.ascontiguousarray(np.asarray(values)[..., None]).view(np.uint8)


def _population(values: Array) -> Array:
    return _BYTE_COUNTS[_bytes_of(values)].sum(axis=-1).astype(values.dtype)


def _leading_zeros(values: Array) -> Array:
    smeared = bits_of(values)
    for shift in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> smeared.dtype.type(shift)
    return _population(~smeared).astype(values.dtype)


def _reverse_bits(values: Array) -> Array:
    return np.ascontiguousarray(_BYTE_REVERSALS[_bytes_of(values)[..., ::-1]]).view(values.dtype)[..., 0]


def _cast(op: Op) -> Compute:
    source, target, mode = op.operands[0].dtype, op.result.dtype, op.attrs.get("rounding", "rn")
    return lambda values: convert(values, source, target, mode)


def _bitcast(op: Op) -> Compute:
    target = storage(op.result.dtype)
    return lambda values: np.asarray(values).view(target)


def _addptr(op: Op) -> Compute:
    size = np.int64(pointee(op.result.dtype).bytes)
    return lambda pointers, offsets: pointers + offsets.astype(np.int64) * size


ELEMENTWISE: dict[str, Callable[[Op], Compute]] = {
    "add": _rounded(np.add, rounding.add),
    "sub": _rounded(np.subtract, rounding.subtract),
    "mul": _rounded(np.multiply, rounding.multiply),
    "fma": lambda op: functools.partial(rounding.fma, dtype=op.result.dtype, rounding=op.attrs.get("rounding", "rn")),
    "mulhi": lambda op: _multiply_high,
    "div": lambda op: _quotient,
    "rem": lambda op: _remainder,
    "fdiv": _rounded(np.divide, rounding.divide, "mode"),
    "sqrt": _sqrt,
    "min": _extremum,
    "max": _extremum,
    "neg": _sign_operation,
    "abs": _sign_operation,
    "and": lambda op: np.bitwise_and,
    "or": lambda op: np.bitwise_or,
    "xor": lambda op: np.bitwise_xor,
    "shl": lambda op: np.left_shift,
    "shr": lambda op: np.right_shift,
    "bits": lambda op: {"popc": _population, "clz": _leading_zeros, "brev": _reverse_bits}[op.attrs["function"]],
    "approx": _approx,
    "round": lambda op: _ROUNDERS[op.attrs["rounding"]],
    "cmp": lambda op: _RELATIONS[op.attrs["relation"]],
    "select": lambda op: np.where,
    "cast": _cast,
    "bitcast": _bitcast,
    "addptr": _addptr,
}
