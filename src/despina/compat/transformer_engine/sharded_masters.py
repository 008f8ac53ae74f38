"""Megatron's `fp8_param_gather`: each rank casts its part of the master weights, and the ranks exchange FP8 codes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from despina import ops
from despina.nn.arguments import Unsupported, refuse
from despina.nn.quantized_weight import Float8Tensor, QuantizedWeight
from despina.ops.checks import check_shape, check_tensor


def _codes_of(weight: QuantizedWeight) -> ops.QuantizedTensor:
    if not isinstance(weight, Float8Tensor) or weight.quantized is None:
        raise Unsupported(
            f"ranks can exchange only whole FP8 weights with one scale, and this is {weight!r}; "
            'in Megatron, choose the "delayed" or "tensorwise" recipe, or leave `fp8_param_gather` off'
        )
    return weight.quantized


def replace_raw_data(tensor: QuantizedWeight, new_raw_data: torch.Tensor) -> None:
    """Moves a weight's codes into the caller's buffer."""
    old = _codes_of(tensor)
    check_tensor("new_raw_data", new_raw_data, (torch.uint8,))
    check_shape("new_raw_data", new_raw_data.shape, old.shape, "shaped like the weight")
    data = new_raw_data.detach().copy_(old.data.view(torch.uint8)).view(old.data.dtype)
    tensor._shared.quantized = dataclasses.replace(old, data=data)


@torch.no_grad()
def cast_master_weights_to_fp8(
    model_weights: Sequence[QuantizedWeight],
    master_weights: Sequence[torch.Tensor | None],
    start_offsets: Sequence[int | None],
    group: Any,
    fsdp_shard_model_weights: None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """A master is this rank's run of a flattened weight, or None. All ranks get the scale of the whole weight.

    The other ranks' codes are stale until the caller gathers them.
    """
    refuse("cast_master_weights_to_fp8", fsdp_shard_model_weights=fsdp_shard_model_weights)
    if not model_weights:
        return
    zero = torch.zeros((), dtype=torch.float32, device=model_weights[0].device)
    amaxes = torch.stack([zero if master is None else ops.amax(master) for master in master_weights])
    dist.all_reduce(amaxes, dist.ReduceOp.MAX, group)
    for weight, master, start, amax in zip(model_weights, master_weights, start_offsets, amaxes, strict=True):
        codes, scale = _codes_of(weight), weight.encoding.encode(amax[None]).scale
        assert codes.scale is not None
        codes.scale.copy_(scale)
        if master is not None and start is not None:
            element = weight.encoding.options["element"]
            part = ops.quantize(master.flatten(), "fp8", element=element, scale=scale, layout="plain")
            codes.data.view(-1)[start : start + master.numel()].copy_(part.data)
        torch.autograd.graph.increment_version(weight)
        if hasattr(weight, "clear_high_precision_init_val"):
            weight.clear_high_precision_init_val()
