"""Quantising a model's weights, and cutting and joining them without loss. A weight is [..., out, in]."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from despina import ops
from despina.core.integers import cdiv
from despina.models.errors import ModelError
from despina.ops import FORMATS, QuantizedTensor
from despina.ops.quantization.formats import FOUR_BIT

Weight: TypeAlias = torch.Tensor | QuantizedTensor

ARRAYS = ("data", "block_scales", "scale", "zero_points")
INT4_GROUPS = (128, 64, 32)
# A router's rounding changes which experts run, and it is tiny.
ROUTERS = ("gate", "router", "shared_expert_gate")


class Scheme(NamedTuple):
    """How a model's weights are quantised. Only "int4" heeds `group_size`."""

    format: str
    group_size: int = INT4_GROUPS[0]

    @classmethod
    def fitting(cls, format: str, widths: Iterable[int]) -> Scheme:
        """With the largest INT4 group that divides every input width, as other programs want whole groups."""
        check_format(format)
        widths = set(widths)
        whole = [group for group in INT4_GROUPS if not any(width % group for width in widths)]
        return cls(format, whole[0] if whole else INT4_GROUPS[-1])

    def quantize(self, weight: torch.Tensor) -> QuantizedTensor:
        options: dict[str, dict[str, Any]] = {
            "fp8": {"per": "row"},
            "fp8_block": {"block": (128, 128)},
            "nvfp4": {"per": "matrix" if weight.ndim > 2 else "tensor"},
            "int4": {"block": (1, self.group_size)},
        }
        return ops.quantize(weight.detach(), self.format, layout="plain", **options.get(self.format, {}))

    def quantize_siblings(self, weights: Sequence[torch.Tensor]) -> list[QuantizedTensor]:
        """Projections of one input share NVFP4's tensor scale, because engines that fuse them keep only one."""
        if self.format != "nvfp4" or len(weights) == 1:
            return [self.quantize(weight) for weight in weights]
        whole, edges = self.quantize(torch.cat(list(weights))), itertools.accumulate(map(len, weights), initial=0)
        return [whole[start:end] for start, end in itertools.pairwise(edges)]


def check_format(format: str | None) -> None:
    if format is not None and format not in FORMATS:
        raise ModelError(f"there is no weight format {format!r}; choose from {', '.join(FORMATS)}")


def format_of(weight: Weight) -> str:
    return weight.format if isinstance(weight, QuantizedTensor) else str(weight.dtype).removeprefix("torch.")


def joined(parts: Sequence[Weight], interleaved: bool = False) -> Weight | None:
    """The rows of all the matrices or biases, in runs or taking turns. None if they differ in kind."""
    if not _alike(parts):
        return None
    if isinstance(parts[0], torch.Tensor):
        whole = torch.cat(list(parts)).detach()
    else:
        plain = [part.in_layout("plain") for part in parts]
        if interleaved or any(part.shape[0] % part.block[0] for part in plain[:-1]):
            plain = [_with_scales_for_each_row(part) for part in plain]
        whole = ops.concatenate_quantized(plain)
        if whole.scale is not None and len(shared := whole.scale.unique()) == 1:
            whole = dataclasses.replace(whole, scale=shared.reshape(()))
    if interleaved:
        return whole[torch.arange(whole.shape[0], device=whole.device).reshape(len(parts), -1).T.flatten()]
    return whole


def stacked(parts: Sequence[Weight]) -> Weight | None:
    """Matrices along a new first axis. None if no single weight can hold them."""
    if not _alike(parts) or len({part.shape for part in parts}) > 1:
        return None
    return torch.stack(list(parts)) if isinstance(parts[0], torch.Tensor) else ops.stack_quantized(parts)


def rows_of(weight: Weight, rows: torch.Tensor) -> Weight:
    """The rows of a matrix that a vector of indices names, in any order."""
    if isinstance(weight, torch.Tensor):
        return weight[rows.to(weight.device)]
    start, stop = int(rows[0]), int(rows[0]) + len(rows)
    if start % weight.block[0] == 0 and rows.equal(torch.arange(start, stop, device=rows.device)):
        return weight[start:stop]
    return _with_scales_for_each_row(weight.in_layout("plain"))[rows.to(weight.device)]


def column_step(weight: Weight) -> int:
    """What `columns_of` must start at a multiple of."""
    return 1 if isinstance(weight, torch.Tensor) else weight.block[1]


def columns_of(weight: Weight, start: int, stop: int) -> Weight:
    """The inputs from `start`, where a block must begin, to `stop`, where one must end."""
    if isinstance(weight, torch.Tensor):
        return weight[..., start:stop].contiguous()
    plain = weight.in_layout("plain")

    def cut(array: torch.Tensor | None, columns_each: int) -> Any:
        return None if array is None else array[..., start // columns_each : cdiv(stop, columns_each)].contiguous()

    return dataclasses.replace(
        plain,
        stored_shape=(*plain.shape[:-1], stop - start),
        data=cut(plain.data, 2 if plain.format in FOUR_BIT else 1),
        block_scales=cut(plain.block_scales, plain.block[1]),
        zero_points=cut(plain.zero_points, plain.block[1]),
    )


def _alike(parts: Sequence[Weight]) -> bool:
    def kind(part: Weight) -> tuple[object, ...]:
        common = part.dtype, part.device, part.shape[1:]
        if isinstance(part, torch.Tensor):
            return common
        return *common, part.format, part.block, *[getattr(array, "dtype", None) for array in part.parts]

    return len({kind(part) for part in parts}) == 1


def _with_scales_for_each_row(part: QuantizedTensor) -> QuantizedTensor:
    height, width = part.block
    if height == 1 or part.block_scales is None:
        return part
    scales = part.block_scales.repeat_interleave(height, 0)[: part.shape[0]]
    return dataclasses.replace(part, block=(1, width), block_scales=scales)
