#!/usr/bin/env python3
"""Fuzzes integers at the ends of their types: wrapping masks and offsets, loop bounds, and very large tensors.

    integers.py --seeds 0:200 --target sm_90 [--kind masks|loops|offsets|large]

A seed is one kernel and several launches of it. The same source also runs as plain Python on NumPy's integers, which is
the reference: its loops are Python's, and it wraps in int32 except where the tensor is large.
"""

import argparse
import random
import sys
import textwrap
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import despina
import despina.language as tl

MAX, MIN = 2**31 - 1, -(2**31)
LAUNCHES = 4


class Case(NamedTuple):
    """`launches` gives the arguments after `out`. The reference computes its indices in `index_type`."""

    parameters: str
    body: str
    grid: int
    launches: list
    index_type: type = np.int32

    @property
    def source(self):
        return f"def kernel(out, {self.parameters}):\n{textwrap.indent(textwrap.dedent(self.body).strip(), '    ')}\n"


def small_numbers(seed, *shape):
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float16)


def extreme(choose):
    near = choose.choice([0, 0, MAX, MAX, MIN, 2**30, -(2**30)])
    number = near + choose.choice([choose.randrange(-70, 70), 16 * choose.randrange(-5, 5)])
    return min(max(number, MIN), MAX)


def wrapping_mask(choose, index):
    left = choose.choice(["{i}", "{i} + u", "{i} + u", "u + pid * 64 + {i}", "u - {i}", "{i} + u * 64", "{i} * 4 + u"])
    left = choose.choice(["{}"] * 4 + ["({}) // 16", "({}) % 32", "({}).to(tl.int64)"]).format(left.format(i=index))
    right = choose.choice(["v", "v + pid + 1", "v - u", "v * 16", "16", "0"])
    return f"({left} {choose.choice(['<', '<', '<=', '>='])} {right})"


def masks(choose):
    loaded = "u, v = tl.load(table), tl.load(table + 1)" if choose.random() < 0.5 else "pass"
    load_mask = wrapping_mask(choose, choose.choice(["r[:, None]", "k + d[None, :]"]))
    store_mask = wrapping_mask(choose, choose.choice(["r[:, None]", "r[None, :]"]))
    body = f"""
        {loaded}
        pid, r, d = tl.program_id(0), tl.arange(0, 64), tl.arange(0, 32)
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, K, 32):
            x = tl.load(a + r[:, None] * K + k + d[None, :], {load_mask}, 0.0)
            total += tl.dot(x, tl.load(a + (k + d[:, None]) * 64 + r[None, :]))
        tl.store(out + pid * 4096 + r[:, None] * 64 + r[None, :], total, {store_mask})
    """
    # A number keeps its divisibility between launches, or each would compile anew.
    multiple = choose.choice([1, 16])
    pairs = [[extreme(choose) // multiple * multiple | multiple % 2 for _ in "uv"] for _ in range(LAUNCHES)]
    launches = [(small_numbers(0, 64 * 96), np.int32(pair), 96, *pair) for pair in pairs]
    return Case("a, table, K, u, v", body, 2, launches)


def loop_bounds(choose, dtype, step):
    """Of a loop of up to five turns, or of an empty one, that touches an end of the type or passes zero."""
    info, span = np.iinfo(dtype), step * choose.randrange(-1, 5) + choose.choice([0, 1, -1, step // 2])
    end = choose.choice([info.min, info.max, info.max, 3])
    bounds = choose.choice([(end - span, end), (end - span, end), (end, end + span)])
    return [min(max(bound, info.min), info.max) for bound in bounds]


_TURNS = {
    "sum": "total += (i % 7).to(tl.float32) * turn",
    "break": "total += (i % 7).to(tl.float32) * turn\n            if turn == 4:\n                break",
    "dot": "total += tl.dot(tl.load(a + cells), tl.load(a + (i & 3).to(tl.int32) * 1024 + cells))",
    "attention": """p = tl.dot(tl.load(a + cells), tl.load(a + (i & 3).to(tl.int32) * 1024 + cells)) > 0
            total = tl.dot(p.to(tl.float16), tl.load(a + (i & 1).to(tl.int32) * 512 + cells), total * 2)""",
}


def loops(choose):
    dtype = choose.choice([np.int32] * 4 + [np.int64, np.uint32, np.uint64, np.int8])
    step_type = choose.choice([dtype, dtype, np.int32])
    limits = np.iinfo(step_type)
    sizes = [1, 3, 64, limits.max // 2, limits.max]
    steps = sizes + [-size for size in sizes] + [limits.min] if limits.min else sizes
    given = choose.choice(["loaded", "loaded", "passed" if dtype is step_type is np.int32 else "loaded", "constant"])
    steps = [choose.choice(steps)] * LAUNCHES if given == "constant" else choose.choices(steps, k=LAUNCHES)
    written = {
        "loaded": "tl.load(ends), tl.load(ends + 1), tl.load(steps)",
        "passed": "start, stop, step",
        "constant": f"tl.load(ends), tl.load(ends + 1), {steps[0]}",
    }
    body = f"""
        cells, turn = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], 0
        total = tl.zeros((64, 64), tl.float32)
        for i in range({written[given]}):
            turn += 1
            {_TURNS[choose.choice(list(_TURNS))]}
        tl.store(out + cells, total + turn * 1000)
    """
    launches = []
    for step in steps:
        ends = loop_bounds(choose, dtype, step)
        passed = (*ends, step) if given == "passed" else (0, 0, 0)
        launches.append((small_numbers(1, 8192), np.array(ends, dtype), np.array([step], step_type), *passed))
    return Case("a, ends, steps, start, stop, step", body, 1, launches)


def offsets(choose):
    """Each offset is the same as `r * 64 + c` modulo 2**32, as long as `u + v` is 0 and `w` is 64 or 2**30 + 64."""
    rows = choose.choice(["r", "tl.load(table + 2 + r)", "r % 64", "(r + u + v)", "(tl.load(table + 2 + r) + u + v)"])
    products = ["{r} * 64", "{r} * 16 * w // 16", "{r} * (w * 4) - {r} * 192", "{r} * 4 * w - {r} * 192"]
    product = choose.choice(products).format(r=f"({rows})[:, None]")
    terms = [product, "c[None, :]", "u", "v"]
    choose.shuffle(terms)
    loaded = "u, v = tl.load(table), tl.load(table + 1)" if choose.random() < 0.5 else "pass"
    use = choose.choice(["x.to(tl.float32)", "tl.dot(x, x)"])
    body = f"""
        {loaded}
        r, c, total = tl.arange(0, 64), tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        at = {" + ".join(terms)}
        for k in range(K):
            x = tl.load({choose.choice(["a + at", "a + (at + k * 16)"])})
            total += {use}
            at += {choose.choice(["0", "64", "w * 4"])}
        tl.store(out + r[:, None] * 64 + c[None, :], total)
    """
    launches = []
    for _ in range(LAUNCHES):
        u = choose.choice([MIN, MIN, MAX - 15, 2**30, 32])
        pair = [u, MIN if u == MIN else -u]
        table = np.int32([*pair, *range(64)])
        launches.append((small_numbers(2, 8192), table, 3, *pair, choose.choice([64, 2**30 + 64])))
    return Case("a, table, K, u, v, w", body, 1, launches)


_WAYS_TO_A_ROW = [
    "x = tl.load(a + pid * stride + c)",
    "x = tl.load(a + (pid * stride + c), pid * stride + c < rows * stride - stride + 40, -1)",
    "x = tl.load(a + (pid * stride + c).to(tl.int64))",
    "x = tl.load(a + tl.load(table + pid) * stride + c)",
    "x = tl.load(a + (pid * stride + c) // stride * stride + (pid * stride + c) % stride)",
    "x = tl.load(a + (pid * stride * 2 + c * 2 >> 1))",
    "x = tl.load(a + tl.where(pid > 1, pid * stride, stride) + c) + tl.load(table + pid * stride // stride)",
    "x = tl.load(a + tl.minimum(pid * stride + c, (rows - 1) * stride + 20))",
    "x = tl.sum(tl.load(a + tl.arange(0, 8)[:, None] * stride + c, tl.arange(0, 8)[:, None] <= pid, 0), 0)",
    "at = c\nfor _ in range(pid):\n    at += stride\nx = tl.load(a + at)",
    "at = 0\nwhile at < pid * stride:\n    at += stride\nx = tl.load(a + at + c)",
    "x = c * 0\nfor at in range(0, (pid + 1) * stride, stride):\n    x += tl.load(a + at + c)",
    "x = c * 0\nfor at in range(pid * stride, -1, -stride):\n    x += tl.load(a + at + c)",
    "x = c * 0\nfor at in range(0, rows * stride, stride):\n    x += tl.load(a + at + c)\n"
    "    if at == pid * stride:\n        break",
    "if pid * stride > 5:\n    at = pid * stride\nelse:\n    at = pid\nx = tl.load(a + at + c)",
    "x = tl.load(a + tl.sum(tl.where(tl.arange(0, 8) < pid, stride, 0), 0) + c)",
]


def large(choose):
    """Pages that nothing touches take no memory."""
    rows, stride = 5, choose.choice([600_000_000, 1_100_000_001])
    a = np.zeros((rows, stride), np.int8)
    a[:, :64] = small_numbers(3, rows, 64) + 10 * np.arange(rows)[:, None]
    lines = ["pid, c = tl.program_id(0), tl.arange(0, 64)", choose.choice(_WAYS_TO_A_ROW)]
    lines.append("tl.store(out + pid * 64 + c, x)")
    view = choose.choice([a, a[:, :64], a[0, :64]])
    launches = [(view, np.int32([4, 0, 3, 1, 2]), rows, stride)]
    return Case("a, table, rows, stride", "\n".join(lines), rows, launches, np.int64)


KINDS = {"masks": masks, "loops": loops, "offsets": offsets, "large": large}


class Number(np.ndarray):
    """An array that divides and converts as a tile does."""

    def __floordiv__(self, other):
        return number(np.floor_divide(self - self % other, other))

    def __mod__(self, other):
        return number(np.fmod(self, other))

    def __iadd__(self, other):
        return self + other

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array.view(Number)

    def to(self, dtype):
        return self.astype(dtype)


def number(value, dtype=None):
    return np.asarray(value, dtype).view(Number)


class Pointer(NamedTuple):
    array: np.ndarray
    offsets: np.ndarray

    def __add__(self, offsets):
        return Pointer(self.array, self.offsets + np.asarray(offsets).astype(np.int64))


def reference(case, out, arguments):
    def argument(value):
        if not isinstance(value, np.ndarray):
            return number(value, case.index_type)
        return Pointer((value if value.base is None else value.base).reshape(-1), np.int64(0))

    def load(pointer, mask=True, other=0):
        loaded = np.where(mask, pointer.array[np.where(mask, pointer.offsets, 0)], other)
        return number(loaded, case.index_type if pointer.array.dtype == np.int32 else pointer.array.dtype)

    def store(pointer, value, mask=True):
        offsets, value, mask = np.broadcast_arrays(pointer.offsets, value, mask)
        pointer.array[offsets[mask]] = value[mask]

    def indices(*bounds):
        dtype = getattr(bounds[0], "dtype", case.index_type)
        return [number(value, dtype) for value in range(*map(int, bounds))]

    language = SimpleNamespace(
        **{name: getattr(np, name) for name in ("int32", "int64", "float16", "float32", "minimum")},
        arange=lambda start, stop: number(np.arange(start, stop), case.index_type),
        zeros=lambda shape, dtype: number(np.zeros(shape, dtype)),
        where=lambda *operands: number(np.where(*operands)),
        sum=lambda tile, axis: number(np.sum(tile, axis)),
        dot=lambda a, b, total=0: a.astype(np.float32) @ b.astype(np.float32) + total,
        load=load,
        store=store,
    )
    exec(case.source, scope := {"tl": language, "range": indices})
    for pid in range(case.grid):
        language.program_id = lambda axis, pid=pid: number(pid, case.index_type)
        scope["kernel"](*map(argument, (out, *arguments)))


def check(kind, seed, targets):
    case = KINDS[kind](random.Random(f"{kind}{seed}"))
    source = "@despina.jit\n" + case.source
    exec(source, scope := {"despina": despina, "tl": tl})
    for arguments in case.launches:
        with np.errstate(over="ignore"):
            reference(case, wanted := np.full(8192, -7, np.float32), arguments)
        for target in targets:
            with despina.configure(target=target):
                scope["kernel"][(case.grid,)](found := np.full(8192, -7, np.float32), *arguments)
            shown = [value for value in arguments if np.size(value) < 8]
            assert (found == wanted).all(), f"{kind} {seed} on {target or 'the interpreter'} with {shown}:\n{source}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", default="0:20")
    parser.add_argument("--target", action="append", help="a target to simulate, beside the interpreter")
    parser.add_argument("--kind", action="append", choices=KINDS)
    options = parser.parse_args()
    failed, seeds = 0, range(*map(int, options.seeds.split(":")))
    for kind in options.kind or KINDS:
        for seed in seeds:
            try:
                check(kind, seed, [None, *(options.target or ())])
            except Exception as error:
                failed += 1
                print(f"{kind} {seed}: {type(error).__name__}: {error}", flush=True)
    print(f"{len(seeds) * len(options.kind or KINDS)} kernels, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
