"""Builds small functions directly in the IR, so that these tests do not depend on the front end."""

import numpy as np
import pytest

from despina.core import dtypes
from despina.core.dtypes import PointerType
from despina.core.options import CompileOptions
from despina.interp import Interpreter, Region
from despina.interp.formats import storage
from despina.ir import Builder, Function, Param, verify


class Sketch(Builder):
    """A function with a pointer parameter for each keyword, whose value is the dtype that it points at."""

    def __init__(self, **pointees):
        function = Function("kernel", [Param(name, PointerType(dtype)) for name, dtype in pointees.items()])
        super().__init__(function, simplify=False)
        self.pointers = dict(zip(pointees, function.body.args))

    def at(self, name, offsets):
        return self.emit("addptr", self.broadcast(self.pointers[name], offsets.shape), offsets)

    def span(self, name, shape):
        return self.at(name, self.reshape(self.emit("iota", size=int(np.prod(shape))), shape))

    def load(self, pointers, mask=None, **attrs):
        mask = mask or self.const(1, dtypes.int1, pointers.shape)
        return self.emit("load", pointers, mask, self.const(0, pointers.dtype.element_ty, pointers.shape), **attrs)

    def store(self, pointers, data):
        self.create("store", (pointers, data, self.const(1, dtypes.int1, pointers.shape)))

    def launch(self, *arrays, grid=(1, 1, 1)):
        verify(self.function)
        regions = [Region(name, array.ctypes.data, array.nbytes) for name, array in zip(self.pointers, arrays)]
        Interpreter(self.function, CompileOptions()).launch(grid, [region.address for region in regions], regions)


@pytest.fixture
def sketch():
    return Sketch


@pytest.fixture
def evaluate():
    """Runs one operation on arrays of the dtype `source`."""

    def run(name, source, *operands, gives=None, **attrs):
        arrays = [np.array(operand, storage(source)) for operand in operands]
        target = gives or attrs.get("dtype", source)
        kernel = Sketch(out=target, **{f"x{index}": source for index in range(len(arrays))})
        loaded = [kernel.load(kernel.span(f"x{index}", array.shape)) for index, array in enumerate(arrays)]
        result = kernel.emit(name, *loaded, **attrs)
        kernel.store(kernel.span("out", result.shape), result)
        out = np.zeros(result.shape, storage(target))
        kernel.launch(out, *arrays)
        return out

    return run
