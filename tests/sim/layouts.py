"""Tensor-core fragments, element by element, written apart from the simulator's reshapes."""

import numpy as np

from .exact import DTYPES
from .harness import aligned

ELEMENTS = DTYPES | {"tf32": np.float32, "s8": np.int8, "u8": np.uint8, "s32": np.int32}


def matrix(seed, shape, kind):
    """Small integers, so that every product and sum is exact. TF32 gets low bits that must be cut off."""
    values = np.random.default_rng(seed).integers(0 if kind == "u8" else -3, 4, shape)
    return values, (values * (1 + 0.6 * 2**-10) if kind == "tf32" else values).astype(ELEMENTS[kind])


def _distribute(threads, count, element):
    return aligned(np.array([[element(thread, index) for index in range(count)] for thread in range(threads)]))


def fragment_a(a, rows=16):
    """[thread, element]. Each warp takes `rows` rows."""
    packed, halves = max(1, 4 // a.itemsize), rows // 8

    def element(thread, index):
        register, within = divmod(index, packed)
        row = thread // 32 * rows + thread % 32 // 4 + 8 * (register % halves)
        return a[row, (register // halves * 4 + thread % 4) * packed + within]

    return _distribute(len(a) // rows * 32, rows * a.shape[1] // 32, element)


def fragment_b(b):
    packed = max(1, 4 // b.itemsize)
    return _distribute(
        32, b.size // 32, lambda lane, i: b[(i // packed * 4 + lane % 4) * packed + i % packed, lane // 4]
    )


def fragment_c(c, rows=16):
    def element(thread, index):
        row = thread // 32 * rows + thread % 32 // 4 + 8 * (index // 2 % 2)
        return c[row, index // 4 * 8 + thread % 4 * 2 + index % 2]

    return _distribute(len(c) // rows * 32, rows * c.shape[1] // 32, element)


def move_registers(name, argument, fragment):
    """The statements that declare and load a fragment, its vector of registers, and the statements that store it."""
    size, row = max(4, fragment.itemsize), fragment[0].nbytes
    places = [(f"{name}{index}", f"[d{argument}+{index * size}]") for index in range(row // size)]
    load = f".reg .b{8 * size} {name}<{len(places)}>; mad.wide.u32 d{argument}, tid, {row}, arg{argument};"
    load += "".join(f"ld.global.b{8 * size} {register}, {place};" for register, place in places)
    store = "".join(f"st.global.b{8 * size} {place}, {register};" for register, place in places)
    return load, f"{{{', '.join(register for register, _ in places)}}}", store


def narrow_value(code, kind):
    """A sign, an exponent and a mantissa, by the definition. It knows nothing of NaN or infinity."""
    exponent_bits, mantissa_bits = int(kind[-3]), int(kind[-1])
    code = np.asarray(code, np.int64)
    mantissa, exponent = code % 2**mantissa_bits / 2**mantissa_bits, (code >> mantissa_bits) % 2**exponent_bits
    magnitude = (mantissa + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1)
    return np.where(code >> (exponent_bits + mantissa_bits), -magnitude, magnitude)


def narrow_matrix(seed, shape, kind):
    """Values below 8 in magnitude, and their codes."""
    codes = np.arange(2 << int(kind[1]) + int(kind[3]), dtype=np.uint8)
    codes = np.random.default_rng(seed).choice(codes[abs(narrow_value(codes, kind)) < 8], shape)
    return narrow_value(codes, kind), codes


def random_scales(seed, shape, kind):
    """Values near one, and their codes."""
    codes = np.random.default_rng(seed + 100).integers(*((124, 131) if kind == "ue8m0" else (40, 72)), shape, np.uint8)
    return 2.0 ** (codes - 127.0) if kind == "ue8m0" else narrow_value(codes, "e4m3"), codes


def pack_nibbles(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4
