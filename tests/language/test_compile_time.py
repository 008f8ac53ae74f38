"""Tuples, aggregates, constexpr functions and other projects' builtins."""

import math
from typing import NamedTuple

import pytest
import torch

import despina
import despina.language as tl
from despina.core.errors import CompilationError

WIDTH = tl.constexpr(4)


def stored_by(kernel, *arguments, size=4, device="cpu"):
    out = torch.zeros(size, device=device)
    kernel[(1,)](out, *arguments)
    return out.tolist()


@tl.aggregate
class Line:
    values: tl.tensor
    slope: tl.constexpr = 2

    @despina.jit
    def advanced(self, amount):
        return tl.aggregate_replace(self, values=self.values + amount * self.slope)

    @despina.jit
    def __getitem__(self, index):
        return tl.sum(tl.where(tl.arange(0, WIDTH) == index, self.values, 0))


@tl.aggregate
class ScaledLine(Line):
    scale: tl.tensor

    @despina.constexpr_function
    def __init__(self, values, scale):
        self.values, self.scale, self.slope = values, scale, tl.constexpr(3)


def test_aggregates_pass_through_loops_and_branches(backend):
    @despina.jit
    def kernel(out, n):
        line, other = Line(tl.arange(0, WIDTH)), ScaledLine(tl.arange(0, WIDTH), 10)
        for step in range(n):
            line = line.advanced(step)
            if step == 2:
                other = other.advanced(1)
        tl.store(out + tl.arange(0, WIDTH), line.values + other[3] * other.scale)

    assert stored_by(kernel, 3, device=backend.device) == [66, 67, 68, 69]


@tl.aggregate
class Counter:
    total: tl.tensor

    def add(self, amount, _semantic=None):
        self.total = self.total + amount


def test_a_python_method_changes_its_aggregate_through_loops_and_branches(backend):
    @despina.jit
    def kernel(out, n):
        counter = Counter(tl.arange(0, WIDTH))
        counter.add(1)
        for step in range(n):
            if step == 1:
                counter.add(100)
            elif step == 2:
                continue
            counter.add(10)
        while tl.max(counter.total) < 140:
            counter.add(5)
        if n < 0:
            counter.add(1000)
        tl.store(out + tl.arange(0, WIDTH), counter.total)

    assert stored_by(kernel, 4, device=backend.device) == [141, 142, 143, 144]


def test_a_change_that_another_name_would_miss_is_refused():
    @despina.jit
    def aliased(out):
        counter = Counter(0)
        other = counter
        counter.add(1)
        tl.store(out, other.total)

    @despina.jit
    def nested(out):
        counters = (Counter(0),)
        counters[0].add(1)

    with pytest.raises(CompilationError, match="`other` names the same aggregate"):
        stored_by(aliased)
    with pytest.raises(CompilationError, match="immutable"):
        stored_by(nested)


def test_a_constructor_cannot_assign_a_field_on_one_side_of_a_branch():
    @tl.aggregate
    class Clipped:
        value: tl.tensor

        @despina.jit
        def __init__(self, value):
            self.value = value
            if value > 3:
                self.value = value - 1

    @despina.jit
    def kernel(out, n):
        tl.store(out, Clipped(n).value)

    with pytest.raises(CompilationError, match="run-time branch"):
        stored_by(kernel, 2)


def test_aggregates_are_immutable():
    @despina.jit
    def kernel(out):
        line = Line(tl.arange(0, 4))
        line.values = line.values + 1

    with pytest.raises(CompilationError, match="aggregate_replace"):
        stored_by(kernel)


class Term(NamedTuple):
    data: torch.Tensor
    weight: float


@despina.jit
def add_all(first, *rest):
    return first + add_all(*rest) if len(rest) > 0 else first


def test_tuples_comprehensions_and_recursion(backend):
    @despina.jit
    def kernel(out, terms):
        at = tl.arange(0, WIDTH)
        first, *others = [tl.load(term.data + at) * term.weight for term in terms]
        tl.store(out + at, add_all(*others) - first)

    terms = tuple(Term(torch.arange(4.0, device=backend.device) + base, base / 2) for base in (2, 4, 6))
    assert stored_by(kernel, terms, device=backend.device) == [24, 28, 32, 36]


@despina.constexpr_function
def padded(shape, multiple):
    return [-(-extent // multiple) * multiple for extent in shape]


@despina.jit
def half_of(size):
    return size // 2


def test_constants_stay_constant_through_calls():
    @despina.jit
    def kernel(out, SHAPE: tl.constexpr, MODE: tl.constexpr):
        shape: tl.constexpr = padded(SHAPE, 2)
        tl.static_assert(shape == [2, 4] and MODE in ("fast", "slow") and WIDTH.value == 4)
        at = tl.arange(0, half_of(shape[1]) * tl.cdiv(despina.next_power_of_2(3), 2))
        tl.store(out + at, tl.sum(tl.full(shape, math.log2(8), tl.float32), 0) + int(MODE == "fast"))

    assert stored_by(kernel, [1, 3], "fast") == [7] * 4


@tl.core.builtin
def counted(value, count, _semantic=None):
    assert isinstance(count, tl.constexpr)
    return tl.add(_semantic.to_tensor(value), tl.arange(0, count * 2, _semantic=_semantic), _semantic=_semantic)


def test_foreign_builtins_receive_wrapped_constants_and_a_semantic():
    @despina.jit
    def kernel(out):
        tl.store(out + tl.arange(0, 4), counted(0.5, 2))

    assert stored_by(kernel) == [0.5, 1.5, 2.5, 3.5]


def test_an_integer_that_is_compiled_in_still_acts_as_a_scalar():
    @despina.jit
    def kernel(out, stride):
        tl.store(out + tl.arange(0, 4) * stride.to(tl.int64), stride.dtype.primitive_bitwidth)

    assert stored_by(kernel, 1) == [32] * 4


def test_printing(capsys):
    @despina.jit
    def kernel(out):
        values = tl.arange(0, 2) + 5
        tl.static_print("type", values, WIDTH)
        tl.device_print("values", values)

    stored_by(kernel)
    lines = capsys.readouterr().out.splitlines()
    assert lines == ["type int32[2] 4", "pid (0, 0, 0) idx (0) values: 5", "pid (0, 0, 0) idx (1) values: 6"]


def test_a_kernel_follows_a_callee_that_is_defined_again():
    @despina.jit
    def kernel(out):
        tl.store(out, helper())

    with pytest.raises(CompilationError, match="`helper` is not defined"):
        stored_by(kernel)

    @despina.jit
    def helper():
        return 1

    assert stored_by(kernel, size=1) == [1]

    @despina.jit
    def helper():  # noqa: F811
        return 2

    assert stored_by(kernel, size=1) == [2]


def test_the_constants_of_a_class_are_part_of_the_key():
    @despina.jit
    def kernel(out, settings: tl.constexpr):
        tl.store(out, settings.VALUE)

    assert [stored_by(kernel, type("Settings", (), {"VALUE": value}), size=1) for value in (1, 2)] == [[1], [2]]


def test_a_bare_annotation_keeps_the_next_assignment_constant():
    @despina.jit
    def kernel(out, SHAPE: tl.constexpr):
        width: tl.constexpr
        scale: tl.constexpr
        other, (width, scale) = SHAPE
        tl.static_assert(isinstance(other, tl.tensor) and (tl.zeros([1], tl.float16) * scale).dtype == tl.float16)
        tl.store(out + tl.arange(0, width), other * scale)
        scale = 1.0
        tl.static_assert(isinstance(scale, tl.tensor))

    assert stored_by(kernel, (3, (2, 0.5))) == [1.5, 1.5, 0, 0]


def test_an_aggregate_that_the_host_made_is_frozen_and_serves_a_kernel():
    @tl.aggregate
    class Settings:
        width: tl.constexpr
        fill: tl.constexpr = 7

    @despina.jit
    def kernel(out, SETTINGS: tl.constexpr):
        tl.store(out + tl.arange(0, SETTINGS.width), SETTINGS.fill)

    narrow = Settings(1)
    wide = tl.aggregate_replace(narrow, width=tl.constexpr(2))
    assert (narrow.width.value, wide.width.value, wide.fill.value) == (1, 2, 7)
    assert [stored_by(kernel, settings) for settings in (narrow, wide)] == [[7, 0, 0, 0], [7, 7, 0, 0]]
    with pytest.raises(AttributeError, match="immutable"):
        narrow.width = 4
    with pytest.raises(TypeError, match="no field `depth`"):
        tl.aggregate_replace(narrow, depth=4)
