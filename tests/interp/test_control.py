"""Regions, waiting programs and reports."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from despina.core.dtypes import float32, int1, int32
from despina.core.options import CompileOptions
from despina.interp import DeadlockError, DeviceAssertionError, Interpreter, Region
from despina.ir import Type

pytestmark = pytest.mark.filterwarnings("error")

INDEX = Type(int32)


def wait_for_turn(kernel, turn):
    """Spins, counting its attempts, until the flag equals `turn`."""
    with kernel.region([INDEX]) as test:
        test.yields = (kernel.emit("cmp", kernel.load(kernel.pointers["flag"], volatile=True), turn, relation="ne"),)
    with kernel.region([INDEX]) as body:
        body.yields = (kernel.emit("add", body.args[0], kernel.const(1, int32)),)
    kernel.create("while", [kernel.const(0, int32)], regions=[test, body])


def test_programs_that_wait_for_later_ones_finish(sketch):
    kernel = sketch(flag=int32, order=int32)
    me = kernel.emit("program_id", axis=0)
    turn = kernel.emit("sub", kernel.const(7, int32), me)
    wait_for_turn(kernel, turn)
    kernel.store(kernel.at("order", kernel.load(kernel.pointers["flag"])), me)
    kernel.store(kernel.pointers["flag"], kernel.emit("add", turn, kernel.const(1, int32)))
    order = np.zeros(8, np.int32)
    kernel.launch(np.zeros(1, np.int32), order, grid=(8, 1, 1))
    assert order.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


def test_deadlock_is_reported(sketch):
    kernel = sketch(flag=int32)
    wait_for_turn(kernel, kernel.emit("program_id", axis=0))
    with pytest.raises(DeadlockError, match=r"\(1, 0, 0\), \(2, 0, 0\)"):
        kernel.launch(np.zeros(1, np.int32), grid=(3, 1, 1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("with_barrier", [False, True], ids=["on whole arrays", "element by element"])
def test_scan_keeps_order_through_a_branching_combiner(sketch, reverse, with_barrier):
    """The combiner carries the last non-zero element forward."""
    kernel = sketch(x=int32)
    with kernel.region([INDEX, INDEX]) as combiner:
        if with_barrier:
            kernel.create("barrier")
        empty = kernel.emit("cmp", combiner.args[1], kernel.const(0, int32), relation="eq")
        sides = []
        for argument in combiner.args:
            with kernel.region() as side:
                side.yields = (argument,)
            sides.append(side)
        combiner.yields = kernel.create("if", [empty], regions=sides)
    pointers = kernel.span("x", (2, 4))
    kernel.store(pointers, *kernel.create("scan", [kernel.load(pointers)], {"axis": 1, "reverse": reverse}, [combiner]))
    x = np.array([[1, 0, 0, 2], [0, 3, 4, 0]], np.int32)
    kernel.launch(x)
    assert x.tolist() == ([[1, 2, 2, 2], [3, 3, 4, 0]] if reverse else [[1, 1, 1, 2], [0, 3, 4, 4]])


def test_print_has_a_line_for_each_element(sketch, capsys):
    kernel = sketch()
    kernel.create("print", [kernel.reshape(kernel.emit("iota", size=32), (2, 16))], {"prefix": "x"})
    kernel.create("print", [kernel.const(1.5, float32), kernel.const(-1, int32)], {"prefix": ""})
    kernel.create("print", [kernel.const(-2, int32)], {"prefix": "h: ", "hex": True})
    kernel.create("print", [], {"prefix": "done"})
    kernel.launch()
    lines = capsys.readouterr().out.splitlines()
    assert lines[19] == "pid (0, 0, 0) idx (1,  3) x: 19"
    assert lines[32:] == [
        "pid (0, 0, 0) idx (): (operand 0) 1.500000",
        "pid (0, 0, 0) idx (): (operand 1) -1",
        "pid (0, 0, 0) idx () h: 0xfffffffe",
        "pid (0, 0, 0) done",
    ]


def test_assert_names_the_program_and_the_message(sketch):
    kernel = sketch()
    kernel.create("assert", [kernel.const(0, int1, (4,))], {"message": "x is positive"})
    with pytest.raises(DeviceAssertionError, match=r"\(0, 0, 0\).*Assertion `x is positive` failed"):
        kernel.launch()


def test_threads_share_one_interpreter(sketch):
    kernel = sketch(x=int32)
    pointers = kernel.span("x", (64,))
    kernel.store(pointers, kernel.emit("add", kernel.load(pointers), kernel.const(1, int32, (64,))))
    interpreter = Interpreter(kernel.function, CompileOptions())

    def count_from(start):
        x = np.full(64, start, np.int32)
        interpreter.launch((300, 1, 1), [x.ctypes.data], [Region("x", x.ctypes.data, x.nbytes)])
        return set(x.tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_from, range(4))) == [{300}, {301}, {302}, {303}]
