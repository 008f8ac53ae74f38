"""The matmul kernels that serving engines use on Hopper: vLLM's Marlin, Machete and CUTLASS, and Humming.

Each function gives the peers that are installed, with `turns` copies of the weight in their own layouts.
"""

from __future__ import annotations

import copy
import importlib.util

import torch

from despina import ops
from despina.bench.operators.case import Contender


def _is_at_hand(package: str, tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability()[0] == 9 and bool(importlib.util.find_spec(package))


def for_int4(x: torch.Tensor, weight: ops.QuantizedTensor, turns: int) -> dict[str, Contender]:
    """`weight` is symmetric, in groups of 128. Machete and Humming take only a multiple of 128 rows."""
    peers = {}
    if _is_at_hand("vllm", x):
        plain = weight.in_layout("plain")
        assert plain.block_scales is not None
        # Both start from GPTQ's arrays: [K / 8, N] words, and [K / 128, N] scales.
        words, scales = plain.data.view(torch.int32).T, plain.block_scales.T.contiguous()
        peers["Marlin"] = _marlin(x, words, scales, turns)
        if weight.shape[0] % 128 == 0:
            peers["Machete"] = _machete(x, words, scales, turns)
    if _is_at_hand("humming", x) and weight.shape[0] % 128 == 0:
        peers["Humming"] = _humming(x, weight.dequantize(), turns)
    return peers


def _marlin(x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, turns: int) -> Contender:
    from vllm import _custom_ops as vllm
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    k, n, nothing = x.shape[-1], words.shape[1], words.new_empty(0)
    arrays = (
        vllm.gptq_marlin_repack(words.contiguous(), nothing, k, n, 4),
        marlin.marlin_permute_scales(scales, k, n, 128),
    )
    copies = [copy.deepcopy(arrays) for _ in range(turns)]
    rest = nothing, nothing, nothing, marlin.marlin_make_workspace_new(x.device), scalar_types.uint4b8, n, k, True
    return lambda turn: marlin.apply_gptq_marlin_linear(x, *copies[turn], *rest)


def _machete(x: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, turns: int) -> Contender:
    from vllm import _custom_ops as vllm
    from vllm.scalar_type import scalar_types

    kind = scalar_types.uint4b8
    packed = vllm.machete_prepack_B(words, x.dtype, kind, scales.dtype)
    copies = [(packed.clone(), scales.clone()) for _ in range(turns)]
    return lambda turn: vllm.machete_mm(x, copies[turn][0], kind, b_group_scales=copies[turn][1], b_group_size=128)


def _humming(x: torch.Tensor, weight: torch.Tensor, turns: int) -> Contender:
    """It compiles a kernel for each range of token counts. Asking its own heuristics spares all but the one in use."""
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    layers = []
    for _ in range(turns):
        layer = HummingLayer(*weight.shape, weight_config={"dtype": "int4", "group_size": 128}, torch_dtype=x.dtype)
        layer.cuda().load_from_unquantized(weight)
        layer.transform()
        layers.append(layer)
    ranges = get_heuristics_config(layers[0].humming_config)
    config = next(config for low, high, config in ranges if low < len(x) <= high)
    return lambda turn: layers[turn](x, tuning_config=config)


def for_block_fp8(x: ops.QuantizedTensor, weights: list[ops.QuantizedTensor]) -> dict[str, Contender]:
    """`x` is in blocks of 1 by 128, and the weights in blocks of 128 by 128."""
    if not _is_at_hand("vllm", x.data):
        return {}
    from vllm import _custom_ops as vllm

    assert x.block_scales is not None
    scales = x.block_scales.T.contiguous().T
    arrays = [(weight.data.T, scales, weight.block_scales.T) for weight in weights if weight.block_scales is not None]
    return {"CUTLASS": lambda turn: vllm.cutlass_scaled_mm(x.data, *arrays[turn], x.dtype)}
