"""Floating-point arithmetic in every precision.

`add`, `sub` and `mul` without a rounding mode are never fused, though an assembler may fuse them. The approximate
instructions are computed in float64 and rounded, which is within their documented error but not bit for bit a GPU's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import numpy as np

from despina.sim.decoding import Builder, Opcode, decodes, pure
from despina.sim.rounding import FORMATS, MODES, Format, exactly, fused_double, odd_sum, redirect
from despina.sim.scalars import F32, FLOATS, HALVES, PRED, SCALARS, Array, Scalar

Function = Callable[..., Array]
_F32, _F64 = FORMATS["f32"], FORMATS["f64"]
_WITH_PAIRS = (*FLOATS, "f32x2")
_BASIC: dict[str, Callable] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "rcp": lambda value: 1 / value,
    "sqrt": np.sqrt,
}
_APPROXIMATE: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda value: 1 / np.sqrt(value),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_APPROXIMATE_TYPES = {"rcp": ("f64",), "rsqrt": ("f64",), "ex2": HALVES, "tanh": HALVES}
"""Beyond f32."""


def format_of(scalar: Scalar) -> Format:
    return FORMATS[scalar.name.removesuffix("x2")]


def flushing(form: Format, function: Function) -> Function:
    return lambda *sources: form.flush(function(*[form.flush(source) for source in sources]))


def clamp(form: Format, bits: Array, mode: str) -> Array:
    """`sat` keeps to [0, 1] and makes NaN zero; `relu` only lifts negative numbers to zero."""
    values = form.decode(bits)
    if mode == "sat":
        return form.encode(np.where(values > 0, np.minimum(values, 1), 0))
    return np.where(values <= 0, form.storage.type(0), bits)


def _instruction(opcode: Opcode, scalar: Scalar, count: int, function: Function, *clamps: str) -> Builder:
    """Add what the qualifiers ask around a function of single elements' bits, and apply it to packed pairs too."""
    form, mode = format_of(scalar), "" if scalar.name == "f32x2" else opcode.take(*clamps)
    flushed = flushing(form, function) if opcode.take("ftz") else function
    single: Function = (lambda *sources: clamp(form, flushed(*sources), mode)) if mode else flushed
    if not scalar.name.endswith("x2"):
        return pure(scalar, [scalar] * count, single)
    half, whole = form.storage, scalar.storage
    return pure(scalar, [scalar] * count, lambda *pairs: single(*[each.view(half) for each in pairs]).view(whole))


def arithmetic(name: str, form: Format, mode: str = "rn") -> Function:
    """One of the basic operations, correctly rounded, on raw bits."""
    operation, dtype, encode = _BASIC[name], form.dtype, form.encode
    if mode == "rn" and dtype.itemsize > 2:
        return lambda *sources: encode(operation(*[source.view(dtype) for source in sources]))
    if mode == "rn":
        # Single precision has more than twice the bits of a half, which makes rounding twice harmless.
        return lambda *sources: encode(operation(*[source.view(dtype).astype(np.float32) for source in sources]))
    if name in ("add", "sub"):
        add, one = _fused(form, mode), form.encode(np.ones(1))
        sign = form.sign_bit if name == "sub" else form.storage.type(0)
        return lambda left, right: add(left, np.broadcast_to(one, left.shape), right ^ sign)
    if form is _F32:
        # A product is exact in float64. A quotient or root is never so near a float32 that float64 lands on it.
        return lambda *sources: form.round(operation(*[form.decode(source) for source in sources]), mode)
    return lambda *sources: encode(_directed_double(name, mode, *[form.decode(source) for source in sources]))


def _directed_double(name: str, mode: str, *sources: Array) -> Array:
    nearest = _BASIC[name](*sources)
    ordinary = np.logical_and.reduce([np.isfinite(source) & (source != 0) for source in sources])
    if name != "sqrt":
        return exactly(_BASIC[name], mode, nearest, ordinary, *sources)
    lost = np.zeros(len(nearest))
    for index in (ordinary & (sources[0] > 0)).nonzero()[0]:
        shortfall = Fraction(float(sources[0][index])) - Fraction(float(nearest[index])) ** 2
        lost[index] = (shortfall > 0) - (shortfall < 0)
    return redirect(nearest, lost, mode)


def _fused(form: Format, mode: str) -> Function:
    if mode == "rm":
        # Mirroring the upward mode also gives an exact cancellation the negative zero that this mode requires.
        upward, sign = _fused(form, "rp"), form.sign_bit
        return lambda left, right, addend: form.encode(-form.decode(upward(left ^ sign, right, addend ^ sign)))
    decode = form.decode
    if form is _F64:
        return lambda left, right, addend: form.encode(fused_double(decode(left), decode(right), decode(addend), mode))
    if form is _F32 and mode == "rn":
        return _fused_single
    return lambda left, right, addend: form.round(odd_sum(decode(left) * decode(right), decode(addend)), mode)


def _fused_single(left: Array, right: Array, addend: Array) -> Array:
    product = np.multiply(left.view(np.float32), right.view(np.float32), dtype=np.float64)
    total = product + addend.view(np.float32)
    # Rounding twice goes wrong only from a float64 that is half way between two float32s, which ends in 28 zeros.
    if np.count_nonzero(total.view(np.int64) & 0x0FFF_FFFF) < len(total):
        total = odd_sum(product, _F32.decode(addend))
    return _F32.encode(total)


def _mode(opcode: Opcode, scalar: Scalar, *, optional: bool = False) -> str:
    modes = ("rn",) if scalar.name in HALVES else MODES
    return (opcode.take(*modes) or "rn") if optional else opcode.require(*modes)


def _mixed(opcode: Opcode, narrow: Scalar, count: int, function: Function) -> Builder:
    """An f32 operation whose operands, all but the last, are halves."""
    form, saturate = format_of(narrow), opcode.take("sat")

    def compute(*sources: Array) -> Array:
        result = function(*[_F32.encode(form.decode(source)) for source in sources[:-1]], sources[-1])
        return clamp(_F32, result, "sat") if saturate else result

    return pure(F32, [*[narrow] * (count - 1), F32], compute)


@decodes("add", "sub", "mul", types=_WITH_PAIRS)
def _basic(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*_WITH_PAIRS)
    function = arithmetic(opcode.name, format_of(scalar), _mode(opcode, scalar, optional=True))
    if scalar is F32 and opcode.name != "mul" and (narrow := opcode.take("f16", "bf16")):
        return _mixed(opcode, SCALARS[narrow], 2, function)
    return _instruction(opcode, scalar, 2, function, "sat")


@decodes("fma", "mad", types=_WITH_PAIRS)
def _multiply_add(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*_WITH_PAIRS)
    function = _fused(format_of(scalar), _mode(opcode, scalar))
    if scalar is F32 and (narrow := opcode.take("f16", "bf16")):
        return _mixed(opcode, SCALARS[narrow], 3, function)
    return _instruction(opcode, scalar, 3, function, "sat", "relu")


@decodes("div", types=FLOATS)
def _divide(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("f32", "f64")
    mode = opcode.require(*MODES, "full", "approx") if scalar.bits == 32 else opcode.require(*MODES)
    if mode != "approx":
        return _instruction(opcode, scalar, 2, arithmetic("div", format_of(scalar), "rn" if mode == "full" else mode))

    def by_reciprocal(left: Array, right: Array) -> Array:
        """The reciprocal of a divisor above 2**126 is flushed to zero."""
        divisor = right.view(np.float32)
        return _F32.encode(left.view(np.float32) / np.where(abs(divisor) > 2.0**126, divisor * np.inf, divisor))

    return _instruction(opcode, scalar, 2, by_reciprocal)


@decodes(*_APPROXIMATE)
def _function(opcode: Opcode) -> Builder:
    name = opcode.name
    if name in _BASIC and (mode := opcode.take(*MODES)):
        scalar = opcode.scalar("f32", "f64")
        return _instruction(opcode, scalar, 1, arithmetic(name, format_of(scalar), mode))
    opcode.require("approx")
    scalar = opcode.scalar("f32", *_APPROXIMATE_TYPES.get(name, ()))
    form, function = format_of(scalar), _APPROXIMATE[name]
    if form is _F64 and "ftz" in opcode.qualifiers:
        # These read and write only the upper word.
        upper = np.uint64(0xFFFF_FFFF << 32)
        return _instruction(opcode, scalar, 1, lambda bits: form.encode(function(form.decode(bits & upper))) & upper)
    return _instruction(opcode, scalar, 1, lambda bits: form.encode(function(form.decode(bits))))


@decodes("abs", "neg", types=FLOATS)
def _sign(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*FLOATS)
    sign = format_of(scalar).sign_bit
    if opcode.name == "abs":
        return _instruction(opcode, scalar, 1, lambda bits: bits & ~sign)
    return _instruction(opcode, scalar, 1, lambda bits: bits ^ sign)


@decodes("copysign")
def _copy_sign(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("f32", "f64")
    sign = format_of(scalar).sign_bit
    return pure(scalar, [scalar] * 2, lambda giver, taker: giver & sign | taker & ~sign)


def extreme(name: str, form: Format, keep_nan: bool = False) -> Function:
    """`min` or `max` on raw bits. A number beats NaN unless `keep_nan`, and negative zero is below positive zero."""
    choose = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[name][keep_nan]
    merge = np.bitwise_or if name == "min" else np.bitwise_and
    working = np.float64 if form is _F64 else np.float32

    def function(left: Array, right: Array) -> Array:
        # Multiplying by one makes a signalling NaN quiet; some C libraries' fmin would not pass it over.
        first, second = (bits.view(form.dtype).astype(working, copy=False) * 1 for bits in (left, right))
        return np.where(first == second, merge(left, right), form.encode(choose(first, second)))

    return function


def _extreme_single(opcode: Opcode, pairwise: Function) -> Builder:
    """Only the count of operands tells the form with three inputs apart, and only that form has a lone `.abs`."""
    magnitudes = opcode.take("abs")
    kept = ~_F32.sign_bit if magnitudes else ~np.uint32(0)
    if opcode.take("ftz"):
        pairwise = flushing(_F32, pairwise)
    of_two = pure(F32, [F32] * 2, pairwise)
    of_three = pure(F32, [F32] * 3, lambda *sources: reduce(pairwise, [source & kept for source in sources]))
    return lambda operands: (of_three if magnitudes or len(operands.texts) == 4 else of_two)(operands)


@decodes("min", "max", types=FLOATS)
def _extreme(opcode: Opcode) -> Builder:
    scalar = opcode.scalar(*FLOATS)
    form = format_of(scalar)
    pairwise, sign = extreme(opcode.name, form, bool(opcode.take("NaN"))), form.sign_bit
    if not opcode.take("xorsign"):
        return _extreme_single(opcode, pairwise) if scalar is F32 else _instruction(opcode, scalar, 2, pairwise)
    opcode.require("abs")

    def with_product_sign(left: Array, right: Array) -> Array:
        magnitude = pairwise(left & ~sign, right & ~sign)
        return np.where(np.isnan(form.decode(magnitude)), magnitude, magnitude | (left ^ right) & sign)

    return _instruction(opcode, scalar, 2, with_product_sign)


@decodes("testp")
def _test(opcode: Opcode) -> Builder:
    scalar = opcode.scalar("f32", "f64")
    form = format_of(scalar)

    def subnormal(value: Array) -> Array:
        return (value != 0) & (abs(value) < 2.0**form.least_exponent)

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda value: ~np.isnan(value),
        "notanumber": np.isnan,
        # Zero counts as normal.
        "normal": lambda value: np.isfinite(value) & ~subnormal(value),
        "subnormal": subnormal,
    }
    test = tests[opcode.require(*tests)]
    return pure(PRED, [scalar], lambda bits: test(bits.view(form.dtype)))
