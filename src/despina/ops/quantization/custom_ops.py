"""The custom operators, which see arrays in the plain layout and choose between PyTorch and the kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from despina.ops.custom_op import custom_op
from despina.ops.device import device_info
from despina.ops.quantization import launch, reference
from despina.ops.quantization.formats import Parts, Scheme, as_scheme

# A custom operator cannot return None, so an empty tensor stands for a part that a format does not have.
Returned = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def empty_parts(scheme: Scheme, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Parts:
    data, block_scales, scale, zero_points = [
        None if part is None else torch.empty(part.shape, dtype=part.dtype, device=device)
        for part in scheme.parts(shape, dtype)
    ]
    return data, block_scales, scale, zero_points


def returned(parts: Parts) -> Returned:
    data, block_scales, scale, zero_points = [parts[0].new_empty(0) if part is None else part for part in parts]
    return data, block_scales, scale, zero_points


def _quantized(
    tensor: torch.Tensor,
    scheme: Scheme,
    scale: torch.Tensor | None,
    seed: torch.Tensor | None,
    amax: torch.Tensor | None,
) -> Parts:
    if tensor.numel() and device_info(tensor.device) is None:
        return reference.quantize(tensor, scheme, scale, seed, amax)
    parts = empty_parts(scheme, tensor.shape, tensor.dtype, tensor.device)
    if tensor.numel():
        launch.quantize(tensor, launch.Request(scheme, parts, scale, amax), seed=seed)
    elif parts[2] is not None:
        parts[2][...] = 1 if scale is None else scale
    return parts


@custom_op("quantize", mutates_args=("amax",))
def quantize(
    tensor: torch.Tensor, scheme: str, scale: torch.Tensor | None, seed: torch.Tensor | None, amax: torch.Tensor | None
) -> Returned:
    return returned(_quantized(tensor, as_scheme(scheme), scale, seed, amax))


@quantize.register_fake
def _(tensor: torch.Tensor, scheme: str, *_: torch.Tensor | None) -> Returned:
    return returned(empty_parts(as_scheme(scheme), tensor.shape, tensor.dtype, tensor.device))


def _empty_both(tensor: torch.Tensor, schemes: Sequence[Scheme]) -> list[Parts]:
    shapes = tensor.shape, tensor.mT.shape
    return [empty_parts(scheme, shape, tensor.dtype, tensor.device) for scheme, shape in zip(schemes, shapes)]


def _empty_sums(tensor: torch.Tensor, wanted: bool) -> torch.Tensor:
    return tensor.new_empty((*tensor.shape[:-2], tensor.shape[-1]) if wanted else (0,), dtype=torch.float32)


@custom_op(
    "quantize_both",
    mutates_args=("amax",),
    schema="(Tensor tensor, str scheme, str columnwise_scheme, Tensor? scale, Tensor? columnwise_scale, Tensor? seed, "
    f"Tensor(a!)? amax, bool column_sums) -> ({', '.join(['Tensor'] * 9)})",
)
def quantize_both(
    tensor: torch.Tensor,
    scheme: str,
    columnwise_scheme: str,
    scale: torch.Tensor | None,
    columnwise_scale: torch.Tensor | None,
    seed: torch.Tensor | None,
    amax: torch.Tensor | None,
    column_sums: bool,
) -> tuple[torch.Tensor, ...]:
    """The parts of the tensor, those of its transpose, and the sums. A `scale` alone serves both."""
    schemes, sums = (as_scheme(scheme), as_scheme(columnwise_scheme)), _empty_sums(tensor, column_sums)
    columnwise_scale = scale if columnwise_scale is None else columnwise_scale
    if tensor.numel() and device_info(tensor.device) is not None:
        rowwise, columnwise = _empty_both(tensor, schemes)
        requests = (
            launch.Request(schemes[0], rowwise, scale, amax),
            launch.Request(schemes[1], columnwise, columnwise_scale),
        )
        launch.quantize(tensor, *requests, seed, sums if column_sums else None)
    else:
        rowwise = _quantized(tensor, schemes[0], scale, seed, amax)
        columnwise = _quantized(tensor.mT, schemes[1], columnwise_scale, seed, None)
        if column_sums:
            torch.sum(tensor, -2, dtype=torch.float32, out=sums)
    return *returned(rowwise), *returned(columnwise), sums


@quantize_both.register_fake
def _(tensor: torch.Tensor, scheme: str, columnwise_scheme: str, *others: object) -> tuple[torch.Tensor, ...]:
    rowwise, columnwise = _empty_both(tensor, (as_scheme(scheme), as_scheme(columnwise_scheme)))
    return *returned(rowwise), *returned(columnwise), _empty_sums(tensor, bool(others[-1]))


@custom_op("amax")
def amax(tensor: torch.Tensor, hadamard: bool) -> torch.Tensor:
    if tensor.numel() and device_info(tensor.device) is None:
        return reference.finite_amax(reference.transformed(tensor, hadamard), "tensor")
    found = tensor.new_zeros((), dtype=torch.float32)
    if tensor.numel():
        launch.record_amax(tensor, as_scheme("fp8")._replace(hadamard=hadamard), found)
    return found


@amax.register_fake
def _(tensor: torch.Tensor, hadamard: bool) -> torch.Tensor:
    return tensor.new_empty((), dtype=torch.float32)


@custom_op("dequantize")
def dequantize(
    data: torch.Tensor,
    block_scales: torch.Tensor | None,
    scale: torch.Tensor | None,
    zero_points: torch.Tensor | None,
    format: str,
    block: Sequence[int],
    columns: int,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = data.new_empty((*data.shape[:-1], columns), dtype=dtype)
    if out.numel():
        fill = reference.dequantize if device_info(out.device) is None else launch.dequantize
        fill((data, block_scales, scale, zero_points), format, (block[0], block[1]), out)
    return out


@dequantize.register_fake
def _(data: torch.Tensor, *arguments: object) -> torch.Tensor:
    *_, columns, dtype = arguments
    return data.new_empty((*data.shape[:-1], columns), dtype=dtype)
