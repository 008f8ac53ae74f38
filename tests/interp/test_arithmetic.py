"""Each operation against exact arithmetic on Python integers and fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from despina.core import dtypes
from despina.core.floats import float_bits, float_value
from despina.interp.formats import bits_of, storage
from despina.interp.steps import PURE, STATEFUL
from despina.ir import OPS
from despina.ir.fold import truncated_quotient

pytestmark = pytest.mark.filterwarnings("error")

INTEGERS = [dtypes.integer_type(bits, signed) for bits in (8, 16, 32, 64) for signed in (True, False)]
COUNT = 256


def rounded(exact, dtype, mode):
    """A non-zero fraction, rounded to `dtype`."""
    size = abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > size
    unit = Fraction(2) ** (max(exponent, 1 - dtype.exponent_bias) - dtype.fp_mantissa_width)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / unit) * unit
    sign, largest = (1 if exact > 0 else -1), (2 - Fraction(2) ** -dtype.fp_mantissa_width) * 2**dtype.exponent_bias
    if abs(result) > largest:
        return sign * (math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else float(largest))
    return float(result)


def random_floats(dtype, seed):
    """Half span every finite exponent, and half are near 1, where sums cancel."""
    generator = np.random.default_rng(seed)
    anywhere = [
        float_value(int(bits) >> (64 - dtype.bits), dtype)
        for bits in generator.integers(2**64, size=COUNT // 2, dtype=np.uint64)
    ]
    finite = [value if math.isfinite(value) and value else 1.0 for value in anywhere]
    return np.array([*finite, *generator.uniform(-2, 2, COUNT // 2)]).astype(storage(dtype))


def random_integers(dtype, seed):
    generator = np.random.default_rng(seed)
    words = generator.integers(2**64, size=COUNT - 4, dtype=np.uint64).tolist()
    edges = [-1, 1 << (dtype.bits - 1), 1, -1] if seed % 2 else [1 << (dtype.bits - 1), -1, 0, -1]
    return [dtype.wrap(number) for number in edges + [word >> (word % 64) * (word % 3 == 0) for word in words]]


def test_every_operation_is_interpreted():
    assert PURE.keys() | STATEFUL.keys() == OPS.keys()


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_operations_wrap_and_truncate(evaluate, dtype):
    left, right = random_integers(dtype, 0), [number or 1 for number in random_integers(dtype, 1)]
    references = {
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "mul": lambda a, b: a * b,
        "div": truncated_quotient,
        "rem": lambda a, b: a - b * truncated_quotient(a, b),
        "min": min,
        "xor": lambda a, b: a ^ b,
        **({"mulhi": lambda a, b: a * b >> dtype.bits} if dtype.bits >= 32 else {}),
    }
    for name, reference in references.items():
        expected = [dtype.wrap(reference(a, b)) for a, b in zip(left, right)]
        assert evaluate(name, dtype, left, right).tolist() == expected, name
    counts = [index % 128 for index in range(COUNT)]
    assert evaluate("shl", dtype, left, counts).tolist() == [dtype.wrap(a << n) for a, n in zip(left, counts)]
    assert evaluate("shr", dtype, left, counts).tolist() == [a >> n for a, n in zip(left, counts)]
    assert evaluate("div", dtype, left, [0] * COUNT).shape == (COUNT,)


@pytest.mark.parametrize("dtype", INTEGERS[4:], ids=str)
def test_bit_counts(evaluate, dtype):
    numbers = random_integers(dtype, 0)
    texts = [f"{number % 2**dtype.bits:0{dtype.bits}b}" for number in numbers]
    assert evaluate("bits", dtype, numbers, function="popc").tolist() == [text.count("1") for text in texts]
    assert evaluate("bits", dtype, numbers, function="clz").tolist() == [(text + "1").index("1") for text in texts]
    reversals = [dtype.wrap(int(text[::-1], 2)) for text in texts]
    assert evaluate("bits", dtype, numbers, function="brev").tolist() == reversals


@pytest.mark.parametrize(
    ("dtype", "mode"),
    [(dtype, mode) for dtype in (dtypes.float32, dtypes.float64) for mode in ("rn", "rz", "rm", "rp")]
    + [(dtypes.float16, "rn"), (dtypes.bfloat16, "rn")],
    ids=str,
)
def test_float_operations_round_once(evaluate, dtype, mode):
    a, b, c = (random_floats(dtype, seed) for seed in range(3))
    c[-32:] = -(a[-32:] * b[-32:])
    cases = [
        ("add", (a, b), lambda x, y: x + y),
        ("sub", (a, b), lambda x, y: x - y),
        ("mul", (a, b), lambda x, y: x * y),
        ("fma", (a, b, c), lambda x, y, z: x * y + z),
        *([("fdiv", (a, b), lambda x, y: x / y)] if dtype.bits >= 32 else []),
    ]
    for name, operands, reference in cases:
        attrs = {"mode" if name == "fdiv" else "rounding": mode} if dtype.bits >= 32 else {}
        exact = [reference(*(Fraction(float(x)) for x in numbers)) for numbers in zip(*operands)]
        expected = [rounded(number, dtype, mode) if number else 0.0 for number in exact]
        assert evaluate(name, dtype, *operands, **attrs).astype(np.float64).tolist() == expected, name


@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=str)
def test_directed_square_roots_bracket_the_root(evaluate, dtype):
    values = np.abs(random_floats(dtype, 0))
    low, high = (evaluate("sqrt", dtype, values, mode=mode) for mode in ("rm", "rp"))
    assert np.all(high <= np.nextafter(low, storage(dtype).type(np.inf)))
    for below, value, above in zip(low.tolist(), values.tolist(), high.tolist()):
        assert Fraction(below) ** 2 <= Fraction(value) <= Fraction(above) ** 2


@pytest.mark.parametrize("target", [dtypes.float8e4nv, dtypes.float8e5, dtypes.float16, dtypes.bfloat16], ids=str)
def test_narrowing_rounds_once_and_fp8_saturates(evaluate, target):
    grid = [float_value(bits << (target.bits - 8), target) for bits in range(256)]
    following = [float_value((bits << (target.bits - 8)) + 1, target) for bits in range(256)]
    ties = [(low + high) / 2 if math.isfinite(low + high) else math.inf for low, high in zip(grid, following)]
    values = [tie * factor for tie in ties for factor in (1, 1 + 2.0**-40, 1 - 2.0**-40, 1e6)]
    converted = evaluate("cast", dtypes.float64, values, dtype=target)
    assert bits_of(converted).tolist() == [float_bits(value, target) for value in values]


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("target", [dtypes.bfloat16, dtypes.float32, dtypes.float64], ids=str)
@pytest.mark.parametrize("source", INTEGERS[4:], ids=str)
def test_integers_convert_with_one_rounding(evaluate, source, target, mode):
    numbers = [number or source.wrap(2**62 + 2**54 + 1) for number in random_integers(source, 0)]
    converted = evaluate("cast", source, numbers, dtype=target, rounding=mode)
    assert converted.astype(np.float64).tolist() == [rounded(Fraction(number), target, mode) for number in numbers]


@pytest.mark.parametrize("target", INTEGERS, ids=str)
def test_floats_truncate_and_saturate_to_integers(evaluate, target):
    limits = np.iinfo(storage(target))
    converted = evaluate("cast", dtypes.float32, [2.9, -2.9, math.inf, -1e30], dtype=target)
    assert converted.tolist() == [2, max(-2, limits.min), limits.max, limits.min]


def test_extrema_order_zeros_and_skip_nan(evaluate):
    left, right = [0.0, -0.0, math.nan, 1.0], [-0.0, 0.0, 2.0, math.nan]
    assert str(evaluate("min", dtypes.float32, left, right).tolist()) == "[-0.0, -0.0, 2.0, 1.0]"
    assert str(evaluate("max", dtypes.float32, left, right, propagate_nan=True).tolist()) == "[0.0, 0.0, nan, nan]"


def test_tf32_dot_truncates_its_operands(evaluate):
    a, b, total = [[1 + 2.0**-10 - 2.0**-20]], [[1 + 2.0**-10]], [[0.0]]
    assert evaluate("dot", dtypes.float32, a, b, total, precision="tf32").item() == 1 + 2.0**-10
    assert evaluate("dot", dtypes.float32, a, b, total).item() > 1 + 2.0**-10
