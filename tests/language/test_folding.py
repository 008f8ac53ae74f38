"""Constants that later stages must be able to recognise."""

import math

import pytest

import despina
import despina.language as tl
from despina.core.options import CompileOptions
from despina.frontend.lowering import build_ir
from despina.ir import constant_of
from despina.language.arguments import ConstantArgument, ScalarArgument


@despina.jit
def masked_copy(x, n, OTHER: tl.constexpr):
    offsets = tl.arange(0, 16)
    tl.store(x + offsets, tl.load(x + offsets, mask=offsets < n, other=OTHER))


def fill_of(dtype, other):
    arguments = {"x": ScalarArgument(tl.pointer_type(dtype), 16), "n": ScalarArgument(tl.int32)}
    function = build_ir(masked_copy, arguments | {"OTHER": ConstantArgument(other)}, CompileOptions(), None)
    (load,) = [op for op in function.body.walk() if op.name == "load"]
    return constant_of(load.operands[2])


@pytest.mark.parametrize("zero", [0, 0.0, False])
@pytest.mark.parametrize("dtype", [tl.uint8, tl.int8, tl.int32, tl.uint64, tl.float8e4nv, tl.float8e5, tl.bfloat16])
def test_any_spelling_of_a_zero_fill_is_a_constant(dtype, zero):
    """Only then can the load become an asynchronous copy."""
    assert fill_of(dtype, zero) == 0


@pytest.mark.parametrize(
    ("other", "expected"), [(-3.0, -3), (127.0, 127), (128.0, None), (math.inf, None), (math.nan, None)]
)
def test_a_float_becomes_an_integer_constant_only_within_range(other, expected):
    assert fill_of(tl.int8, other) == expected
