"""PTX's scalar types, and how a register holds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from despina.core.integers import cdiv

Array = NDArray[Any]
Mask = Array | None
"""Which threads of the block execute an instruction. None, the fast path, is all of them."""

WARP = 32
WARPGROUP = 128

STORAGE: dict[int, np.dtype] = {1: np.dtype(bool)} | {bits: np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)}
"""A register is a contiguous array of raw bits, one element per thread, and is never changed in place."""


@dataclass(frozen=True, eq=False)
class Scalar:
    """`dtype` is the view that arithmetic takes; half-precision and packed types are left as raw bits."""

    name: str
    bits: int
    storage: np.dtype
    dtype: np.dtype

    @property
    def signed(self) -> bool:
        return self.dtype.kind == "i"


def _scalar(name: str, bits: int, code: str = "u") -> Scalar:
    return Scalar(name, bits, STORAGE[bits], STORAGE[1] if bits == 1 else np.dtype(f"{code}{bits // 8}"))


SCALARS = {
    scalar.name: scalar
    for scalar in (
        _scalar("pred", 1),
        *(_scalar(f"{kind}{bits}", bits, "i" if kind == "s" else "u") for kind in "bus" for bits in (8, 16, 32, 64)),
        _scalar("f32", 32, "f"),
        _scalar("f64", 64, "f"),
        *(_scalar(name, 16) for name in ("f16", "bf16", "e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2")),
        _scalar("e2m1x2", 8),
        _scalar("f32x2", 64),
        *(_scalar(name, 32) for name in ("f16x2", "bf16x2", "tf32")),
    )
}
PRED, B32, B64, U32, S32, F32 = (SCALARS[name] for name in ("pred", "b32", "b64", "u32", "s32", "f32"))

SIGNED = ("s16", "s32", "s64")
INTEGERS = ("u16", "u32", "u64", *SIGNED)
BITS = ("b16", "b32", "b64")
HALVES = ("f16", "f16x2", "bf16", "bf16x2")
FLOATS = ("f32", "f64", *HALVES)


def poison(bits: int) -> int:
    """What unwritten storage holds: a NaN in every float format, a huge integer and a bad address."""
    return 0 if bits == 1 else 0x7FFF_7FFF_7FFF_7FFF & ((1 << bits) - 1)


def align_up(value: int, alignment: int) -> int:
    return cdiv(value, alignment) * alignment
