"""How a warp's registers hold the matrices of tensor-core instructions, and the arithmetic on them.

Lane 4r+q works on rows r and r+8 of A and of the accumulator, and on column r of B. Along K, a register holds the q-th
of four equal parts of a run of 16 bytes (32 for f64). Along N, a lane holds columns 2q and 2q+1 of every eight.

Sums are made in float64 and rounded once for each instruction. Tensor cores keep fewer bits, FP8 wgmma far fewer.
"""

from __future__ import annotations

from functools import cache

import numpy as np

from despina.sim.rounding import FORMATS
from despina.sim.scalars import Array

ELEMENT_BITS = {"f16": 16, "bf16": 16, "tf32": 32, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8, "f64": 64}
PADDED_E2M1 = "e2m1 in the middle four bits of a byte"
_NATIVE = {"f32": np.float32, "s32": np.int32, "f64": np.float64, "s8": np.int8, "u8": np.uint8}


@cache
def _table(kind: str) -> Array:
    """The value of every byte, or of every 16 bits. A byte of e2m1 has two, and other spare bits are ignored."""
    codes = np.arange(1 << ELEMENT_BITS.get(kind, 8), dtype=np.uint16)
    if kind == "ue8m0":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0))
    if kind == "ue4m3":
        return _table("e4m3")[codes & 0x7F]
    if kind == PADDED_E2M1:
        return _table("e2m1")[codes >> 2, 0]
    form = FORMATS[kind]
    if kind == "e2m1":
        return form.decode(np.stack([codes & 15, codes >> 4], axis=1).astype(np.uint8))
    return form.decode((codes & 63 if kind in ("e3m2", "e2m3") else codes).astype(form.storage))


def decode(bits: Array, kind: str) -> Array:
    """The elements in contiguous raw bits, as float64. That holds every integer sum exactly too."""
    if kind == "tf32":
        return (bits.view(np.uint32) & 0xFFFF_E000).view(np.float32).astype(np.float64)
    if kind in _NATIVE:
        return bits.view(_NATIVE[kind]).astype(np.float64)
    if kind == "e2m1":
        return _table(kind).take(bits.view(np.uint8), axis=0).reshape(*bits.shape[:-1], -1)
    return _table(kind).take(bits.view(np.uint16 if ELEMENT_BITS.get(kind) == 16 else np.uint8))


def in_a_byte(kind: str) -> str:
    """What to decode when each element has a byte to itself, as in the f8f6f4 kinds."""
    return PADDED_E2M1 if kind == "e2m1" else kind


def matrix_a(registers: Array, kind: str, rows: int = 16) -> Array:
    """[register, thread] to [warp, row, k]."""
    count, threads = registers.shape
    halves = rows // 8
    elements = decode(registers, kind).reshape(count // halves, halves, threads // 32, 8, -1)
    return elements.transpose(2, 1, 3, 0, 4).reshape(threads // 32, rows, -1)


def matrix_b(registers: Array, kind: str) -> Array:
    """[register, thread] to [warp, k, column]."""
    count, threads = registers.shape
    elements = decode(registers, kind).reshape(count, threads // 32, 8, -1)
    return elements.transpose(1, 0, 3, 2).reshape(threads // 32, -1, 8)


def accumulate(product: Array, registers: Array | None, kind: str, result: str, saturate: bool) -> Array:
    """Add an accumulator of type `kind`, if there is one, to [warp, row, column]. Returns [register, thread]."""
    warps, rows, columns = product.shape
    # The axes are: eight columns, half of the rows, column of the pair, warp, r, q.
    total = product.reshape(warps, rows // 8, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    if registers is not None and kind == "f16":
        total = total + np.moveaxis(decode(registers, kind).reshape(*total.shape[:2], *total.shape[3:], 2), -1, 2)
    elif registers is not None:
        total = total + registers.view(_NATIVE[kind]).reshape(total.shape)
    if result == "f16":
        pairs = np.ascontiguousarray(np.moveaxis(total, 2, -1)).reshape(-1, 64 * warps)
        return FORMATS[result].encode(pairs).view(np.uint32)
    total = np.ascontiguousarray(total).reshape(-1, 32 * warps)
    if result == "s32":
        return (total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.int64).astype(np.uint32)
    return FORMATS[result].encode(total)
