"""`triton.tools.ragged_tma`: descriptors over a run of rows that a kernel chooses, with nothing outside it touched.

A descriptor bounds each index from above. So the ragged axis is declared `_SPAN` long and indexed from its end, which
puts row `count` of the run just out of bounds. Two leading axes then move the address back to the run: one adds
`first + count` rows, and the other takes `_SPAN` rows away, by a stride that overflows 64 bits when it is multiplied.
"""

from collections.abc import Sequence
from typing import Any

import despina.language as tl
from despina.runtime.arguments.descriptor import DescriptorError, TensorDescriptor
from despina.runtime.jit import jit

_SPAN = tl.constexpr(2**30)
_UNBOUNDED = 2**31 - 2**16


def create_ragged_descriptor(T: Any, block_shape: Sequence[int], ragged_dim: int = 0) -> TensorDescriptor:
    shape, strides = list(T.shape), list(T.stride())
    axis = ragged_dim + len(shape) * (ragged_dim < 0)
    if not 0 <= axis < len(shape) - 1 or shape[axis] > _SPAN.value:
        raise DescriptorError(
            f"the ragged axis is not the last, and has at most 2**30 rows; axis {axis} of {shape} fails"
        )
    shape[axis] = _SPAN.value
    leading_strides = [2**64 // _SPAN.value - strides[axis], strides[axis]]
    return TensorDescriptor(T, [_UNBOUNDED] * 2 + shape, leading_strides + strides, [1, 1, *block_shape])


@jit
def to_ragged_indices(batch_offset: Any, batch_size: Any, row: Any) -> Any:
    """The indices of the two leading axes, and of the ragged one."""
    return _SPAN, batch_offset + batch_size, _SPAN - batch_size + row


@jit
def _indices(first: Any, count: Any, coords: Any, axis: tl.constexpr) -> Any:
    back, forward, row = to_ragged_indices(first, count, coords[axis])
    return (back, forward, *coords[:axis], row, *coords[axis + 1 :])


@jit
def load_ragged(TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, ragged_dim: tl.constexpr = 0) -> Any:
    block = TMA.load(_indices(batch_offset, batch_size, coords, ragged_dim))
    return block.reshape(block.shape[2:])


@jit
def store_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    TMA.store(_indices(batch_offset, batch_size, coords, ragged_dim), data.reshape(TMA.block_shape))


@jit
def atomic_add_ragged(
    TMA: Any, batch_offset: Any, batch_size: Any, coords: Any, data: Any, ragged_dim: tl.constexpr = 0
) -> None:
    TMA.atomic_add(_indices(batch_offset, batch_size, coords, ragged_dim), data.reshape(TMA.block_shape))
