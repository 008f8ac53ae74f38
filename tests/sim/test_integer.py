"""Integer and bit instructions against Python's own integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from .harness import evaluate, per_thread

TYPES = ["u16", "s16", "u32", "s32", "u64", "s64"]
COUNTS = [0, 1, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 259, 2**31, 2**32 - 1]


def samples(kind, count=12):
    bits = int(kind[1:])
    generator = random.Random(kind)
    edges = [0, 1, 2, 7, 2 ** (bits - 1) - 1, 2 ** (bits - 1), 2**bits - 7, 2**bits - 1]
    raw = edges + [generator.getrandbits(bits) >> generator.choice([0, 0, bits // 2]) for _ in range(count)]
    return [value - 2**bits if kind[0] == "s" and value >> (bits - 1) else value for value in raw]


def check(opcode, bits, reference, *operands, suffix=""):
    """Each operand is a width and its values; every combination is tried."""
    cases = list(itertools.product(*(values for _, values in operands)))
    columns = [
        np.array([value % 2**width for value in column], f"u{width // 8}")
        for (width, _), column in zip(operands, zip(*cases))
    ]
    actual = evaluate(opcode, f"u{bits // 8}", *columns, suffix=suffix).tolist()
    wrong = [(case, got) for case, got in zip(cases, actual) if got != reference(*case) % 2**bits]
    assert not wrong[:3]


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@pytest.mark.parametrize("kind", TYPES)
def test_arithmetic(kind):
    bits = int(kind[1:])
    operand, divisor = (bits, samples(kind)), (bits, samples(kind)[1:])
    for name, reference in {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "min": min,
        "max": max,
    }.items():
        check(f"{name}.{kind}", bits, reference, operand, operand)
    check(f"mul.hi.{kind}", bits, lambda a, b: a * b >> bits, operand, operand)
    check(f"mad.lo.{kind}", bits, lambda a, b, c: a * b + c, operand, operand, operand)
    check(f"mad.hi.{kind}", bits, lambda a, b, c: (a * b >> bits) + c, operand, operand, operand)
    check(f"sad.{kind}", bits, lambda a, b, c: abs(a - b) + c, operand, operand, operand)
    check(f"div.{kind}", bits, quotient, operand, divisor)
    check(f"rem.{kind}", bits, lambda a, b: a - quotient(a, b) * b, operand, divisor)
    check(f"div.{kind}", bits, lambda a, b: -1, operand, (bits, [0]))
    if bits < 64:
        addend = (2 * bits, samples(f"u{2 * bits}", 2))
        check(f"mul.wide.{kind}", 2 * bits, operator.mul, operand, operand)
        check(f"mad.wide.{kind}", 2 * bits, lambda a, b, c: a * b + c, operand, operand, addend)
    if kind[0] == "s":
        check(f"abs.{kind}", bits, abs, operand)
        check(f"neg.{kind}", bits, operator.neg, operand)


def test_saturation():
    operand = (32, samples("s32"))
    check("add.sat.s32", 32, lambda a, b: max(-(2**31), min(a + b, 2**31 - 1)), operand, operand)
    check("sub.sat.s32", 32, lambda a, b: max(-(2**31), min(a - b, 2**31 - 1)), operand, operand)
    check("min.relu.s32", 32, lambda a, b: max(0, min(a, b)), operand, operand)


def test_byte_dot():
    def dot(a, b, c):
        return c + sum((((a >> at & 255) ^ 128) - 128) * (b >> at & 255) for at in (0, 8, 16, 24))

    check("dp4a.s32.u32", 32, dot, *[(32, samples("u32", 4))] * 3)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("add.cc.u32 r1, tid, -16; addc.u32 r0, 5, 0;", lambda tid: 5 + (tid >= 16)),
        ("sub.cc.u32 r1, tid, 16; subc.cc.u32 r2, 0, 0; subc.u32 r0, 5, 0;", lambda tid: 5 - (tid < 16)),
        ("mad.lo.cc.u32 r1, tid, -1, 8; madc.hi.u32 r0, tid, -1, 0;", lambda tid: (tid * (2**32 - 1) + 8) >> 32),
    ],
)
def test_carries(body, expected):
    assert per_thread(body).tolist() == [expected(tid) for tid in range(32)]


@pytest.mark.parametrize("kind", TYPES)
def test_shifts(kind):
    bits = int(kind[1:])
    check(f"shr.{kind}", bits, operator.rshift, (bits, samples(kind)), (32, COUNTS))
    check(f"shl.b{bits}", bits, lambda a, count: a << min(count, 64), (bits, samples(kind)), (32, COUNTS))


@pytest.mark.parametrize("bits", [16, 32, 64])
def test_logic(bits):
    operand = (bits, samples(f"u{bits}"))
    for name, reference in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        check(f"{name}.b{bits}", bits, reference, operand, operand)
    check(f"not.b{bits}", bits, operator.invert, operand)
    check(f"cnot.b{bits}", bits, operator.not_, operand)


@pytest.mark.parametrize("formula", [lambda a, b, c: a & b | c, lambda a, b, c: (a | ~b) ^ c, lambda a, b, c: 0])
def test_lop3(formula):
    check("lop3.b32", 32, formula, *[(32, samples("u32", 3))] * 3, suffix=f", {formula(0xF0, 0xCC, 0xAA) & 255:#x}")


@pytest.mark.parametrize(
    ("mode", "limit"), [("wrap", lambda count: count % 32), ("clamp", lambda count: min(count, 32))]
)
def test_funnel_shifts(mode, limit):
    operands = (32, samples("u32", 3)), (32, samples("u32", 3)), (32, COUNTS)
    check(f"shf.l.{mode}.b32", 32, lambda a, b, count: (b << 32 | a) << limit(count) >> 32, *operands)
    check(f"shf.r.{mode}.b32", 32, lambda a, b, count: (b << 32 | a) >> limit(count), *operands)


def test_permute():
    def permute(a, b, control):
        result = 0
        for place in range(4):
            choice = control >> 4 * place & 15
            byte = (b << 32 | a) >> 8 * (choice & 7) & 255
            result |= ((255 if byte > 127 else 0) if choice & 8 else byte) << 8 * place
        return result

    words = (32, [0x83_02_81_00]), (32, [0x07_86_05_84])
    check("prmt.b32", 32, permute, *words, (32, samples("u32", 200)))
    check("prmt.b32.f4e", 32, lambda a, b, c: (b << 32 | a) >> 8 * (c & 3), *words, (32, range(8)))
    check("prmt.b32.rc8", 32, lambda a, b, c: (a >> 8 * (c & 3) & 255) * 0x01010101, *words, (32, range(8)))


@pytest.mark.parametrize("kind", ["u32", "s32", "u64", "s64"])
def test_bit_fields(kind):
    bits = int(kind[1:])
    operand, count = (bits, samples(kind, 3)), (32, COUNTS[:-2])

    def extract(a, position, length):
        position, length = position & 255, length & 255
        sign = kind[0] == "s" and length and a >> min(position + length - 1, bits - 1) & 1
        return sum((a >> position + i & 1 if i < length and position + i < bits else sign) << i for i in range(bits))

    def insert(a, b, position, length):
        place = (1 << (length & 255)) - 1 << (position & 255)
        return b & ~place | a << (position & 255) & place

    def find(a):
        return (~a if a < 0 else a).bit_length() - 1

    check(f"bfe.{kind}", bits, extract, operand, count, count)
    check(f"bfi.b{bits}", bits, insert, operand, (bits, samples(kind)[-2:]), count, count)
    check(f"bfind.{kind}", 32, find, operand)
    check(f"bfind.shiftamt.{kind}", 32, lambda a: -1 if find(a) < 0 else bits - 1 - find(a), operand)


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_counts(bits):
    operand = (bits, samples(f"u{bits}"))
    check(f"popc.b{bits}", 32, int.bit_count, operand)
    check(f"clz.b{bits}", 32, lambda a: bits - a.bit_length(), operand)
    check(f"brev.b{bits}", bits, lambda a: int(f"{a:0{bits}b}"[::-1], 2), operand)
