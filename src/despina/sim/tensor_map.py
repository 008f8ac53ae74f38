"""Tensor maps. The driver's encoding is private, so these 128 bytes are the simulator's own.

Only bit 85 is where the driver has it, since programs clear it themselves.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from despina.sim.errors import InvalidLaunch
from despina.sim.scalars import Array

TENSOR_MAP_BYTES = 128
_MAGIC = b"TILEDMAP"
_LAYOUT = struct.Struct("<8sQQ5Q4Q5H5B17x")
LARGE_TENSOR_BYTES = 128 * 1024
"""A map that declares this much gets bit 85, with which Blackwell takes that much after the base to be mapped."""
_LARGE_TENSOR_FLAG = 1 << (85 - 64)
_KINDS = {"uint": (1, 2, 4, 8), "int": (4, 8), "float": (2, 4, 8), "bfloat": (2,), "padded_fp4": (1,)}
_PREFIXES = ("u", "s", "f", "bf", "u")


@dataclass(frozen=True)
class TensorMap:
    """Dimensions are innermost first, and `strides` has one entry in bytes for each."""

    address: int
    element_bytes: int
    element_type: str
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int
    nan_fill: bool
    padded: bool
    """Sizes count four-bit elements. Each 16 take 8 bytes of global memory, and the first 8 of 16 in shared memory."""
    large: bool
    """Whether bit 85 is set."""

    @property
    def piece_bytes(self) -> int:
        """The widest unit in which a box is either inside the tensor or outside it."""
        row = self.dims[0] * self.element_bytes
        return 8 if self.padded else min(16, row & -row)

    def locate(self, corner: Sequence[int]) -> tuple[Array, Array]:
        """The global address of each piece of the box at `corner`, in box order, and whether it is in the tensor.

        Addresses wrap modulo 2**64, as an H100's do, so a large stride can reach memory below the base.
        """
        addresses, inside = np.array(self.address, np.uint64), np.array(True)
        for axis in reversed(range(len(self.dims))):
            step = 1 if axis else (self.piece_bytes << self.padded) // self.element_bytes
            indices = corner[axis] + np.arange(0, self.box[axis], step, dtype=np.int64)
            steps = indices // 2 if self.padded and not axis else indices
            addresses = addresses[..., None] + steps.view(np.uint64) * np.uint64(self.strides[axis])
            inside = inside[..., None] & (indices >= 0) & (indices < self.dims[axis])
        return addresses.ravel().view(np.int64), inside.ravel()


def swizzle(addresses: Array, swizzle_bytes: int, base_offset: int = 0) -> Array:
    """Within each 128 bytes of shared memory, 16-byte chunks are permuted by the next bits of the address."""
    if not swizzle_bytes:
        return addresses
    return addresses ^ ((((addresses >> 7) - base_offset) & (swizzle_bytes // 16 - 1)) << 4)


def encode_tensor_map(
    address: int,
    element_bytes: int,
    dims: Sequence[int],
    strides_bytes: Sequence[int],
    box: Sequence[int],
    swizzle_bytes: int,
    nan_fill: bool = False,
    kind: str = "uint",
) -> bytes:
    """As `cuTensorMapEncodeTiled`: innermost dimension first, and strides for the dimensions after the first."""
    rank = len(dims)
    row = box[0] * element_bytes if len(box) else 0
    rules = [
        (element_bytes in _KINDS.get(kind, ()), f"there is no {element_bytes}-byte {kind!r} element"),
        (1 <= rank <= 5, f"the rank must be 1 to 5, not {rank}"),
        (len(box) == rank and len(strides_bytes) == rank - 1, f"rank {rank} needs as many box sizes, one stride fewer"),
        (0 <= address < 2**63 and address % 16 == 0, f"the address {address:#x} must be a multiple of 16"),
        (all(1 <= size <= 2**32 for size in dims), f"each of the dimensions {list(dims)} must be 1 to 2**32"),
        (
            all(0 <= stride < 2**40 and stride % 16 == 0 for stride in strides_bytes),
            f"each of the strides {list(strides_bytes)} must be a multiple of 16 bytes, below 2**40",
        ),
        (all(1 <= size <= 256 for size in box), f"each size of the box {list(box)} must be 1 to 256"),
        (row % 16 == 0, f"a row of the box has {row} bytes, which must be a multiple of 16"),
        (swizzle_bytes in (0, 32, 64, 128), f"the swizzle must be 0, 32, 64 or 128 bytes, not {swizzle_bytes}"),
        (not swizzle_bytes or row <= swizzle_bytes, f"a row of the box has {row} bytes, more than the swizzle spans"),
        (not nan_fill or "float" in kind, f"only floats can be filled with NaN, and the kind is {kind!r}"),
    ]
    if kind == "padded_fp4":
        rules += [
            (row == 128 and all(size % 128 == 0 for size in dims[:1]), "padded rows come in runs of 128 elements"),
            (all(each % 32 == 0 for each in (address, *strides_bytes)), "padded rows must start on 32 bytes"),
        ]
    for holds, problem in rules:
        if not holds:
            raise InvalidLaunch(f"Invalid tensor map: {problem}.")
    padding = [0] * (5 - rank)
    details = (rank, element_bytes, list(_KINDS).index(kind), swizzle_bytes, bool(nan_fill))
    span = element_bytes + sum((size - 1) * stride for size, stride in zip(dims, (element_bytes, *strides_bytes)))
    flags = _LARGE_TENSOR_FLAG if span >> (kind == "padded_fp4") >= LARGE_TENSOR_BYTES else 0
    return _LAYOUT.pack(_MAGIC, flags, address, *dims, *padding, *strides_bytes, *padding, *box, *padding, *details)


@lru_cache(maxsize=64)
def decode_tensor_map(encoded: bytes) -> TensorMap | None:
    magic, flags, address, *numbers, rank, element_bytes, kind, swizzle_bytes, nan_fill = _LAYOUT.unpack(encoded)
    if magic != _MAGIC:
        return None
    dims, strides, box = (tuple(each[:rank]) for each in (numbers, [element_bytes, *numbers[5:]], numbers[9:]))
    element_type = f"{_PREFIXES[kind]}{8 * element_bytes}"
    padded = list(_KINDS)[kind] == "padded_fp4"
    large = bool(flags & _LARGE_TENSOR_FLAG)
    return TensorMap(
        address, element_bytes, element_type, dims, strides, box, swizzle_bytes, bool(nan_fill), padded, large
    )
