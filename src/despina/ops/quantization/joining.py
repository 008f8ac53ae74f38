"""Joining quantised tensors without changing a value: experts into one stack, and projections into one weight."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from despina.ops.checks import OperandError, common_device
from despina.ops.quantization.formats import Parts, scale_shape
from despina.ops.quantization.tensor import QuantizedTensor, bytewise, checked_scale


def stack_quantized(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Along a new first axis. Each matrix keeps its own scale."""
    plain = _alike(tensors, lambda shape: shape)
    first = plain[0]
    if first.ndim == 1 and first.block[0] > 1:
        raise OperandError("these vectors have the blocks of a matrix; quantise them with block=(1, 128)")
    by_row = first.ndim == 1 or any(_per(tensor) == "row" for tensor in plain)
    return _joined(tensors[0], plain, torch.stack, "row" if by_row else "matrix")


def concatenate_quantized(tensors: Sequence[QuantizedTensor]) -> QuantizedTensor:
    """Along the stored rows, which are a weight's outputs. Each row keeps its own scale."""
    plain = _alike(tensors, lambda shape: (*shape[:-2], *[None for _ in shape[-2:-1]], shape[-1]))
    height = plain[0].block[0]
    if plain[0].ndim < 2:
        raise OperandError("vectors have no rows to concatenate; stack them")
    if any(tensor.stored_shape[-2] % height for tensor in plain[:-1]):
        rows = [tensor.stored_shape[-2] for tensor in plain]
        raise OperandError(
            f"{height} rows share each scale, so all but the last of {rows} must be multiples of {height}"
        )
    return _joined(tensors[0], plain, functools.partial(torch.cat, dim=-2), "row")


def _per(tensor: QuantizedTensor) -> str | None:
    return None if tensor.scale is None else checked_scale(tensor.scale, tensor.stored_shape)[1]


def _alike(tensors: Sequence[QuantizedTensor], shared: Callable[[tuple[int, ...]], object]) -> list[QuantizedTensor]:
    if not tensors or not all(isinstance(tensor, QuantizedTensor) for tensor in tensors):
        raise OperandError("`tensors` must be one or more QuantizedTensors")
    common_device(**{f"tensors[{index}]": tensor.data for index, tensor in enumerate(tensors)})
    plain = [tensor.in_layout("plain") for tensor in tensors]
    traits = [
        {
            "format": tensor.format,
            "shape": shared(tensor.stored_shape),
            "block": tensor.block,
            "transposed": tensor.transposed,
            "dtypes": [None if part is None else part.dtype for part in tensor.parts],
        }
        for tensor in plain
    ]
    for index, other in enumerate(traits):
        for name, value in other.items():
            if value != traits[0][name]:
                raise OperandError(
                    f"tensors[{index}] has {name} {value}, and must match tensors[0], with {traits[0][name]}"
                )
    return plain


def _joined(
    like: QuantizedTensor, plain: list[QuantizedTensor], join: Callable[[list[torch.Tensor]], torch.Tensor], per: str
) -> QuantizedTensor:
    def parts_of(tensor: QuantizedTensor) -> Parts:
        scale = None if tensor.scale is None else tensor.scale.expand(scale_shape(tensor.stored_shape, per))
        return tensor.data, tensor.block_scales, scale, tensor.zero_points

    data, block_scales, scale, zero_points = [
        None if same[0] is None else bytewise(join, same) for same in zip(*map(parts_of, plain))
    ]
    assert data is not None
    shape = (*data.shape[:-1], like.stored_shape[-1])
    parts = data, block_scales, scale, zero_points
    joined = QuantizedTensor(like.format, shape, like.dtype, *parts, like.block, "plain", like.transposed)
    return joined.in_layout(like.chosen_layout)
