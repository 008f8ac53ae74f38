"""Where a matrix descriptor of wgmma or tcgen05 says that an operand lies in shared memory."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from despina.sim.scalars import Array
from despina.sim.tensor_map import swizzle

_SWIZZLE_BYTES = (0, 128, 64, 32)


@lru_cache(maxsize=1024)
def chunk_addresses(descriptor: int, lines: int, chunks: int, transposed: bool) -> Array:
    """The addresses of an operand's 16-byte chunks, line by line.

    A K-major operand has a line for each M or N, and a transposed one has a line for each K.
    Either is tiled by atoms of eight lines, each as long as the swizzle, or one chunk if there is none.
    """
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle_bytes, base_offset = _SWIZZLE_BYTES[descriptor >> 62], descriptor >> 49 & 7
    line, byte, line_bytes = np.arange(lines)[:, None], 16 * np.arange(chunks), swizzle_bytes or 16
    if transposed and not swizzle_bytes:
        # Only here does the leading offset step from eight lines to the next, and the stride offset along a line.
        leading, stride = stride, leading
    offsets = line % 8 * line_bytes + line // 8 * stride + byte % line_bytes + byte // line_bytes * leading
    return swizzle((start + offsets).ravel().astype(np.int64), swizzle_bytes, base_offset)
