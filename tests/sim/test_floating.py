"""Float arithmetic against rational arithmetic."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from .exact import DTYPES, MODES, assert_identical, finite_samples, fractions, rounded
from .harness import evaluate

INF, NAN = math.inf, math.nan
FORMS = [(kind, mode) for kind in ("f32", "f64") for mode in MODES] + [("f16", "rn"), ("bf16", "rn")]


def on(opcode, *columns):
    dtype = DTYPES[opcode.rpartition(".")[2]]
    return evaluate(opcode, dtype, *(np.array(column, dtype) for column in columns))


def check(name, kind, mode, formula, *sources):
    exact = [formula(*case) for case in zip(*map(fractions, sources))]
    expected = [-0.0 if value == 0 and mode == "rm" else rounded(value, kind, mode) for value in exact]
    assert_identical(on(f"{name}.{mode}.{kind}", *sources), expected)


def root(value):
    """Exact if the root is rational, and otherwise strictly between the same two floats as the root."""
    scale = 2**1200
    floor = math.isqrt(int(value * scale**2))
    return Fraction(2 * floor + (floor**2 != value * scale**2), 2 * scale)


@pytest.mark.parametrize(("kind", "mode"), FORMS)
def test_correct_rounding(kind, mode):
    a, b, c = (finite_samples(kind, seed, 128) for seed in range(3))
    for name in ("add", "sub", "mul"):
        check(name, kind, mode, getattr(operator, name), a, b)
    check("sub", kind, mode, operator.sub, a, a)
    check("fma", kind, mode, lambda a, b, c: a * b + c, a, b, c)
    near = slice(128, 384)
    check("fma", kind, mode, lambda a, b, c: a * b + c, a[near], b[near], -(a[near] * b[near]))
    if kind in ("f32", "f64"):
        check("div", kind, mode, operator.truediv, a, b)
        check("rcp", kind, mode, lambda a: 1 / a, a)
        check("sqrt", kind, mode, root, abs(a))


@pytest.mark.parametrize(
    ("kind", "a", "b", "c"),
    [
        ("f32", 1 + 2**-12, 1 + 2**-12, 2**-100),
        ("f32", 2**-75 * (1 + 2**-23), 2**-75 * (1 - 2**-23), 2**-127 + 2**-149),
        ("f64", 1 + 2**-26, 1 + 2**-27, 2**-300),
        ("f64", 1.5 * 2.0**1023, 2, -1.5 * 2.0**1023),
        ("bf16", 1 + 2**-4, 1 + 2**-4, 2**-100),
    ],
)
def test_fma_rounds_once_where_rounding_twice_differs(kind, a, b, c):
    check("fma", kind, "rn", lambda a, b, c: a * b + c, *(np.array([value], DTYPES[kind]) for value in (a, b, c)))


@pytest.mark.parametrize(("kind", "mode"), FORMS)
def test_infinities_and_zeros(kind, mode):
    assert_identical(
        on(f"add.{mode}.{kind}", [INF, INF, NAN, -0.0, 0], [1, -INF, 1, -0.0, 0]), [INF, NAN, NAN, -0.0, 0]
    )
    assert_identical(on(f"mul.{mode}.{kind}", [INF, INF, -0.0], [-1, 0, 3]), [-INF, NAN, -0.0])
    assert_identical(on(f"fma.{mode}.{kind}", [INF, 0, 2, 0], [0, 2, 2, -1], [1, 5, -INF, -0.0]), [NAN, 5, -INF, -0.0])


def test_nan_results_have_the_hardware_bits():
    assert on("sub.f32", [INF], [INF]).view(np.uint32)[0] == 0x7FFF_FFFF
    assert on("mul.f16", [INF], [0]).view(np.uint16)[0] == 0x7FFF


@pytest.mark.parametrize("kind", ["f16", "bf16"])
@pytest.mark.parametrize(("name", "count"), [("add", 2), ("mul.rn", 2), ("fma.rn.relu", 3), ("max", 2), ("neg", 1)])
def test_packed_forms_work_on_each_half(kind, name, count):
    sources = [finite_samples(kind, seed) for seed in range(count)]
    packed = evaluate(f"{name}.{kind}x2", np.uint32, *(source.view(np.uint32) for source in sources))
    assert_identical(packed.view(DTYPES[kind]), on(f"{name}.{kind}", *sources))


def test_flushing_and_clamping():
    assert_identical(on("mul.ftz.f32", [2**-127, -(2**-100), 2**-126], [2**20, 2**-30, 1]), [0, -0.0, 2**-126])
    assert_identical(on("add.sat.f32", [0.25, 2, -1, NAN], [0.25] * 4), [0.5, 1, 0, 0])
    assert_identical(on("fma.rn.relu.f16", [2, -2, NAN], [3] * 3, [1] * 3), [7, 0, NAN])


@pytest.mark.parametrize("kind", ["f16", "bf16", "f32", "f64"])
def test_extremes_and_signs(kind):
    a, b = [1, NAN, 2, NAN, 0, -0.0], [-3, 5, NAN, NAN, -0.0, 0]
    assert_identical(on(f"min.{kind}", a, b), [-3, 5, 2, NAN, -0.0, -0.0])
    assert_identical(on(f"max.{kind}", a, b), [1, 5, 2, NAN, 0, 0])
    assert_identical(on(f"abs.{kind}", [-2, -0.0, 3]), [2, 0, 3])
    assert_identical(on(f"neg.{kind}", [-2, 0]), [2, -0.0])
    if kind != "f64":
        assert_identical(on(f"max.NaN.{kind}", a, b), [1, NAN, NAN, NAN, 0, 0])
        assert_identical(on(f"min.xorsign.abs.{kind}", [-5, -5, 1], [2, -2, 2]), [-2, 2, 1])


def test_copysign_takes_the_sign_of_its_first_operand():
    assert_identical(on("copysign.f32", [-1, 0], [5, -6]), [-5, 6])


@pytest.mark.parametrize(
    ("opcode", "function"),
    [
        ("ex2.approx.ftz.f32", np.exp2),
        ("lg2.approx.f32", np.log2),
        ("sin.approx.f32", np.sin),
        ("cos.approx.ftz.f32", np.cos),
        ("tanh.approx.f32", np.tanh),
        ("sqrt.approx.f32", np.sqrt),
        ("rsqrt.approx.f32", lambda x: x**-0.5),
        ("rcp.approx.ftz.f32", np.reciprocal),
        ("rcp.approx.ftz.f64", np.reciprocal),
        ("rsqrt.approx.f64", lambda x: x**-0.5),
        ("ex2.approx.f16", np.exp2),
        ("tanh.approx.bf16", np.tanh),
    ],
)
def test_approximations(opcode, function):
    x = np.arange(1, 65) / 8
    tolerance = 4e-3 if opcode.endswith("16") else 2e-6
    np.testing.assert_allclose(on(opcode, x).astype(np.float64), function(x), rtol=tolerance)


def test_only_the_full_division_takes_huge_divisors():
    assert_identical(on("div.full.f32", [2.0**127, 1], [2.0**127, 4]), [1, 0.25])
    assert_identical(on("div.approx.f32", [2.0**127, INF, 1], [2.0**127, 2.0**127, 4]), [0, NAN, 0.25])


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("finite", "11100"),
        ("infinite", "00010"),
        ("number", "11110"),
        ("notanumber", "00001"),
        ("normal", "11000"),
        ("subnormal", "00100"),
    ],
)
def test_testp(test, expected):
    flags = evaluate(f"testp.{test}.f32", bool, np.array([0, -2, 2**-140, -INF, NAN], np.float32))
    assert "".join(str(int(flag)) for flag in flags) == expected


@pytest.mark.parametrize("opcode", ["add", "sub.rm", "mul.rz.ftz", "fma.rn", "fma.rp"])
def test_pairs_of_singles(opcode):
    sources = [finite_samples("f32", seed) for seed in range(3 if "fma" in opcode else 2)]
    pairs = evaluate(f"{opcode}.f32x2", np.uint64, *(source.view(np.uint64) for source in sources))
    assert_identical(pairs.view(np.float32), evaluate(f"{opcode}.f32", np.float32, *sources))


@pytest.mark.parametrize(("opcode", "kind"), [("add", "f16"), ("sub.rz.sat", "bf16"), ("fma.rn", "bf16")])
def test_mixed_precision(opcode, kind):
    halves, single = [finite_samples(kind, seed) for seed in range(1 + ("fma" in opcode))], finite_samples("f32", 2)
    expected = evaluate(f"{opcode}.f32", np.float32, *(half.astype(np.float32) for half in halves), single)
    assert_identical(evaluate(f"{opcode}.f32.{kind}", np.float32, *halves, single), expected)


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [("max", [2, 1, 0.0]), ("min", [-3, -4, -0.0]), ("max.abs", [3, 4, 0.0]), ("min.NaN", [-3, NAN, -0.0])],
)
def test_extremes_of_three(opcode, expected):
    sources = np.float32([[1, NAN, -0.0], [2, 1, 0.0], [-3, -4, -0.0]])
    assert_identical(evaluate(f"{opcode}.f32", np.float32, *sources), expected)
