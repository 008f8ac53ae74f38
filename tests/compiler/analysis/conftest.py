"""Random integer programs, built directly in the IR, whose every value the interpreter can be asked for."""

import random

import numpy as np
import pytest

from despina.core import dtypes
from despina.core.dtypes import PointerType
from despina.core.options import CompileOptions
from despina.interp import Interpreter, Region
from despina.ir import Builder, Function, Param

SHAPE = (4, 8)
GRID = (2, 1, 1)
# The parameters are `out`, `table`, then integers with these types and divisors.
INTEGERS = [(dtypes.int32, 16), (dtypes.int32, 16), (dtypes.int32, 1), (dtypes.int32, 1), (dtypes.int64, 1)]
CONSTANTS = [1, 2, 3, 4, 8, 16, 64, -1, -8, -16, 7, 2**16, 2**30, 2**31 - 1, -(2**31), 2**31 - 8]
OPERATIONS = ["add"] * 5 + ["sub", "sub", "mul", "mul", "div", "rem", "rem", "min", "max", "and", "xor"]
RELATIONS = ["lt", "lt", "le", "gt", "ge"]
TRIPS = 2


class Program:
    """It has a loop with a second counter. Expressions are added to its body, and read in every turn and program."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        params = [Param(name, PointerType(dtypes.int64), 16) for name in ("out", "table")]
        params += [Param(f"n{at}", *integer) for at, integer in enumerate(INTEGERS)]
        self.function = Function("kernel", params)
        builder = self.builder = Builder(self.function)
        self.out, table, *self.scalars = self.function.body.args
        loaded = builder.emit("load", table, builder.const(1, dtypes.int1), builder.const(0, dtypes.int64))
        self.scalars += [loaded, builder.cast(loaded, dtypes.int32), builder.emit("program_id", axis=0)]
        step = self.random.choice([1, 8, 64, -8])
        counting = [builder.const(number, dtypes.int32) for number in (0, TRIPS * step, step)]
        first = self.scalar(dtypes.int32)
        with builder.region([first.type, first.type]) as self.body:
            self.body.yields = (builder.emit("add", self.body.args[1], self.scalar(dtypes.int32)),)
        builder.create("for", [*counting, first], regions=[self.body])
        self.scalars += self.body.args
        builder.block = self.body

    def scalar(self, dtype):
        choose, builder = self.random, self.builder
        if choose.random() < 0.35:
            return builder.const(choose.choice(CONSTANTS), dtype)
        fitting = [value for value in self.scalars if value.dtype.bits <= max(dtype.bits, 32)]
        value = builder.cast(choose.choice(fitting), dtype, implicit=True)
        if choose.random() < 0.4:
            value = builder.emit(choose.choice(["mul", "mul", "add", "sub"]), value, self.scalar(dtype))
        return value

    def ramp(self, dtype=dtypes.int32):
        """A scalar plus an iota along one axis, as kernels make their indices."""
        choose, builder = self.random, self.builder
        shape = choose.choice([(SHAPE[0], 1), (1, SHAPE[1])])
        steps = builder.cast(builder.reshape(builder.emit("iota", size=max(shape)), shape), dtype, implicit=True)
        start = builder.broadcast(self.scalar(dtype), shape)
        return builder.broadcast(builder.emit(choose.choice(["add"] * 5 + ["sub"]), start, steps), SHAPE)

    def uniform(self, dtype=dtypes.int32):
        return self.builder.broadcast(self.scalar(dtype), SHAPE)

    def expression(self, depth, dtype=dtypes.int32):
        choose, builder = self.random, self.builder
        if depth == 0:
            return self.ramp(dtype)
        luck = choose.random()
        if luck < 0.15:
            other = choose.choice([dtypes.int32, dtypes.int32, dtypes.int64, dtypes.int8, dtypes.uint32])
            return builder.cast(self.expression(depth - 1, other), dtype, implicit=choose.choice([True, None]))
        left = self.expression(depth - 1, dtype)
        if luck < 0.22:
            return builder.emit("select", self.comparison(), left, self.uniform(dtype))
        if luck < 0.3:
            return builder.emit(choose.choice(["shl", "shr"]), left, builder.const(choose.randrange(7), dtype, SHAPE))
        name = choose.choice(OPERATIONS)
        right = self.uniform(dtype) if choose.random() < 0.7 else self.expression(depth - 1, dtype)
        if name in ("div", "rem"):
            # A zero divisor gives any value.
            divisors = [builder.const(number, dtype) for number in (3, 4, 16, -4)]
            divisors.append(builder.emit("max", self.scalar(dtype), builder.const(4, dtype)))
            if dtype.bits >= 32:
                divisors += [builder.cast(value, dtype) for value in self.scalars[:3]]
            right = builder.broadcast(choose.choice(divisors), SHAPE)
        return builder.emit(name, left, right)

    def comparison(self):
        choose = self.random
        dtype = choose.choice([dtypes.int32, dtypes.int32, dtypes.int64])
        left = self.builder.cast(self.ramp(choose.choice([dtypes.int32, dtype])), dtype, implicit=True)
        sides = [left, self.ramp(dtype) if choose.random() < 0.25 else self.uniform(dtype)]
        if choose.random() < 0.2:
            sides.reverse()
        return self.builder.emit("cmp", *sides, relation=choose.choice(RELATIONS))

    def _number(self, dtype, divisor):
        choose = self.random
        limit = 1 << choose.choice([31, dtype.bits - 1])
        ordinary, extreme = choose.randrange(1, 20), choose.choice([limit // divisor - 1, -limit // divisor + 3])
        number = choose.choice([ordinary] * 3 + [-ordinary, extreme - choose.randrange(3)]) * divisor
        return dtype.wrap(number)

    def launches(self, values, count=4):
        """For each launch, a function that evaluates host expressions, and each value as [program, turn, *shape]."""
        builder = self.builder
        cells = builder.reshape(builder.emit("iota", size=SHAPE[0] * SHAPE[1]), SHAPE)
        (loop,) = (op for op in self.function.body.ops if op.name == "for")
        turn = builder.emit("div", self.body.args[0], loop.operands[2])
        first = builder.emit("mul", builder.emit("program_id", axis=0), builder.const(TRIPS, dtypes.int32))
        place = builder.emit("mul", builder.emit("add", first, turn), builder.const(cells.type.size, dtypes.int32))
        out = np.zeros((len(values), GRID[0], TRIPS, *SHAPE), np.int64)
        for position, value in enumerate(values):
            start = builder.emit("add", place, builder.const(position * out[0].size, dtypes.int32))
            offsets = builder.emit("add", builder.broadcast(start, SHAPE), cells)
            pointers = builder.emit("addptr", builder.broadcast(self.out, SHAPE), offsets)
            data = builder.broadcast(builder.cast(value, dtypes.int64), SHAPE)
            builder.create("store", (pointers, data, builder.const(1, dtypes.int1, SHAPE)))
        interpreter = Interpreter(self.function, CompileOptions())
        for _ in range(count):
            table = np.array([self._number(dtypes.int64, 1)], np.int64)
            regions = [Region("out", out.ctypes.data, out.nbytes), Region("table", table.ctypes.data, table.nbytes)]
            arguments = [region.address for region in regions] + [self._number(*integer) for integer in INTEGERS]
            interpreter.launch(GRID, arguments, regions)
            yield Launch(arguments), out.copy()


class Launch:
    def __init__(self, arguments):
        self.names = {f"p{at}": value for at, value in enumerate(arguments)}
        self.names |= {f"g{axis}": extent for axis, extent in enumerate(GRID)}

    def __repr__(self):
        return repr(self.names)

    def evaluate(self, text):
        return eval(text, dict(self.names))

    def meets(self, conditions):
        return conditions is not None and all(map(self.evaluate, conditions))


@pytest.fixture
def programs():
    return lambda count: map(Program, range(count))
