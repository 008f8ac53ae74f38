"""The pointer-origin analysis alone, against where the interpreter's accesses really go."""

import itertools

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.core.overlap import is_mixed_radix
from despina.ir import format_function
from despina.ir.pointers import PointerOrigins


@despina.jit
def route(a, b, c, choice, FORM: tl.constexpr):
    at = tl.arange(0, 2)
    pointer = a + at
    if FORM == "select":
        pointer = tl.where(at == choice, b + at, pointer)
    if FORM == "branch" and choice == 2:
        pointer = c + at
    if FORM == "swapped in a loop":
        other = b + at
        for _ in range(choice):
            pointer, other = other, pointer
    if FORM == "left early":
        for step in range(choice):
            if step == 1:
                pointer = c + at
                break
            pointer = b + at
    if FORM == "joined":
        pointer = tl.reshape(tl.trans(tl.join(b + at, c + at)), (4,))
    if FORM == "another type":
        pointer = c.to(tl.pointer_type(tl.int16)) + at
    if FORM == "integer":
        pointer = (b.to(tl.int64) + 4).to(tl.pointer_type(tl.int32))
    tl.store(pointer, 1)


@pytest.mark.parametrize(
    "form", ["plain", "select", "branch", "swapped in a loop", "left early", "joined", "another type", "integer"]
)
def test_the_origins_are_just_the_arguments_that_some_run_writes(form):
    written = set()
    for choice in (0, 1, 2, 3):
        arrays = [np.zeros(2, np.int32) for _ in range(3)]
        compiled = route[(1,)](*arrays, choice, form)
        written.update(index for index, array in enumerate(arrays) if array.any())
    function = compiled.ir
    before = format_function(function)
    (store,) = (op for op in function.body.walk() if op.name == "store")
    origins = PointerOrigins(function).of(store.operands[0])
    assert origins == (None if form == "integer" else tuple(sorted(written)))
    assert format_function(function) == before


def test_a_mixed_radix_gives_no_sum_twice():
    accepted = 0
    for strides in itertools.product(range(-2, 8), repeat=3):
        for counts in ((2, 3, 2), (1, 4, 2)):
            if is_mixed_radix(*itertools.chain(*zip(strides, counts))):
                sums = [np.dot(strides, digits) for digits in itertools.product(*map(range, counts))]
                assert len(set(sums)) == len(sums)
                accepted += 1
    assert accepted > 100
