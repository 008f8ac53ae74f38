"""vLLM's routed experts on `ops.experts`. vLLM keeps the routing, the shared experts and the communication."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from despina import ops
from despina.core.integers import cdiv
from despina.models.layers import Experts
from despina.models.weights import Weight, column_step, columns_of, joined, rows_of, stacked
from despina.vllm.activations import activation_of
from despina.vllm.loading import Inbox, Loading

# vLLM's names for the two products, and for the projections in them.
_FIRST, _SECOND = "w13", "w2"
_GATE, _UP, _DOWN = "w1", "w3", "w2"

_Pair = tuple[Weight, Weight]
_Biases = tuple[Tensor | None, Tensor | None]


class DespinaExpertsMethod(FusedMoEMethodBase):
    """A piece of the layer is (expert, projection), or one whole product if vLLM has cut this rank's share of it."""

    def __init__(self, moe: Any, loading: Loading) -> None:
        super().__init__(moe)
        self.loading = loading
        self.activation: Any = activation_of(moe)

    def get_fused_moe_quant_config(self, layer: nn.Module) -> None:
        return None

    def maybe_make_prepare_finalize(self, *_: Any, **__: Any) -> None:
        """Has vLLM 0.26 exchange tokens between data-parallel ranks itself, as later releases do unasked."""

    def create_weights(self, layer: nn.Module, *, params_dtype: torch.dtype, **attributes: Any) -> None:
        for product in (_FIRST, _SECOND):
            for field in [*self.loading.checkpoint.fields, *["bias"] * self.moe.has_bias]:
                receive = functools.partial(self._receive, layer.expert_map_manager.map_global_to_local, product, field)
                name = f"{product}_{field}"
                inbox = self.loading.add_inbox(layer, name, params_dtype, receive, attributes["weight_loader"])
                if field == "weight_scale_inv":
                    # Where a checkpoint stacks its experts transposed, this has vLLM turn the scales with the codes.
                    inbox.quant_method = "block"

    def _receive(
        self,
        local_index: Callable[[int], int],
        product: str,
        field: str,
        param: Inbox,
        loaded_weight: Tensor,
        weight_name: str = "",
        shard_id: str | None = None,
        expert_id: int = 0,
        return_success: bool = False,
    ) -> bool:
        if shard_id is None:
            self.loading.keep((product, "bias") if field == "bias" else product, field, loaded_weight)
            return True
        if shard_id not in (_GATE, _UP, _DOWN) or loaded_weight.ndim == 3 or self._is_interleaved:
            raise self.loading.error("has its experts in a layout that the plugin does not read; leave the plugin out")
        if (expert := local_index(expert_id)) >= 0:
            self.loading.keep(
                (expert, shard_id, "bias") if field == "bias" else (expert, shard_id), field, loaded_weight
            )
        return expert >= 0

    @property
    def _is_interleaved(self) -> bool:
        return isinstance(self.activation, ops.Activation) and self.activation.interleaved

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        loading, count = self.loading, layer.local_num_experts
        loading.check_first_time()
        if loading.is_dummy:
            weights, biases = self._random(count)
        elif _FIRST in loading.pieces:
            weights, biases = self._whole()
        else:
            weights, biases = self._one_by_one(count)
        hidden, inner = self.moe.hidden_dim, weights[1].shape[-1]
        wanted = [[count, inner * (2 if self.moe.is_act_and_mul else 1), hidden], [count, hidden, inner]]
        if (shapes := [list(weight.shape) for weight in weights]) != wanted:
            raise loading.error(f"has experts of {shapes[0]} and {shapes[1]}, and needs {wanted[0]} and {wanted[1]}")
        loading.finish(layer)
        layer.products = Experts(weights, biases, self.activation)

    def _random(self, count: int) -> tuple[_Pair, _Biases]:
        loading, hidden, inner = self.loading, self.moe.hidden_dim, self.moe.intermediate_size_per_partition
        shapes = (count, inner * (2 if self.moe.is_act_and_mul else 1), hidden), (count, hidden, inner)
        first, second = (loading.quantized([loading.random(*shape)])[0] for shape in shapes)
        first_bias, second_bias = (loading.random(*shape[:2]) if self.moe.has_bias else None for shape in shapes)
        return (first, second), (first_bias, second_bias)

    def _whole(self) -> tuple[_Pair, _Biases]:
        loading = self.loading
        for product in (_FIRST, _SECOND):
            # They would otherwise stay views of the file on a CPU.
            loading.pieces[product] = {field: each.clone() for field, each in loading.pieces[product].items()}
        first, second = (loading.quantized([self._decoded(product, product)])[0] for product in (_FIRST, _SECOND))
        return (first, second), (self._bias(_FIRST), self._bias(_SECOND))

    def _one_by_one(self, count: int) -> tuple[_Pair, _Biases]:
        roles = (_GATE, _UP) if self.moe.is_act_and_mul else (_GATE,)
        firsts, seconds, first_biases, second_biases = [], [], [], []
        for expert in range(count):
            *inputs, down = (self._decoded((expert, role), f"{expert}.{role}") for role in (*roles, _DOWN))
            inputs, (down,) = self.loading.quantized(inputs), self.loading.quantized([down])
            sizes = {down.shape[-1], *(each.shape[0] for each in inputs)}
            if sizes != {self.moe.intermediate_size}:
                raise self.loading.error(
                    f"has an expert of inner size {sorted(sizes)}, not {self.moe.intermediate_size}"
                )
            start, stop = self._share_of_inner(column_step(down))
            rows = torch.arange(start, stop, device="cpu")
            firsts.append(joined([rows_of(each, rows) for each in inputs]))
            seconds.append(columns_of(down, start, stop))
            if self.moe.has_bias:
                first_biases.append(torch.cat([self._bias(expert, role)[start:stop] for role in roles]))
                # The ranks' results are summed, so one of them adds the bias.
                second_biases.append(self._bias(expert, _DOWN) * (self.moe.tp_rank == 0))
        first = None if any(each is None for each in firsts) else stacked(firsts)
        if first is None or (second := stacked(seconds)) is None:
            raise self.loading.error("has experts that differ in shape or format, and they must all be alike")
        biases = (torch.stack(first_biases), torch.stack(second_biases)) if self.moe.has_bias else (None, None)
        return (first, second), biases

    def _share_of_inner(self, step: int) -> tuple[int, int]:
        """No other layer sees an expert's inner values, so the ranks may take unequal shares, in whole blocks."""
        inner, rank, ranks = self.moe.intermediate_size, self.moe.tp_rank, self.moe.tp_size
        if (blocks := cdiv(inner, step)) < ranks:
            raise self.loading.error(f"has too few blocks to share among {ranks} ranks; add --enable-expert-parallel")
        return rank * blocks // ranks * step, min((rank + 1) * blocks // ranks * step, inner)

    def _decoded(self, piece: Any, name: str) -> Weight:
        weight, columns = self.loading.decoded(piece, f"{self.loading.prefix}.{name}")
        if columns is not None:
            raise self.loading.error("has an expert in activation order, which Despina cannot multiply")
        return weight

    def _bias(self, *piece: Any) -> Any:
        if not self.moe.has_bias:
            return None
        if (*piece, "bias") not in self.loading.pieces:
            raise self.loading.error(f"lacks the bias of {'.'.join(map(str, piece))}")
        return self.loading.pieces[(*piece, "bias")]["bias"].to(self.loading.device, self.loading.dtype, copy=True)

    def apply(self, layer: nn.Module, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        if layer.expert_map is not None:
            # Another rank's expert is -1 in the map, and `ops.experts` skips it.
            topk_ids = layer.expert_map[topk_ids]
        if layer.apply_router_weight_on_input:
            if topk_ids.shape[1] != 1:
                raise self.loading.error("weighs its experts' inputs, which vLLM allows only with one expert a token")
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        if isinstance(self.activation, ops.Activation):
            return layer.products(x, topk_ids, topk_weights)
        return _unfused(layer.products, x, topk_ids, topk_weights)


def _unfused(experts: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """With vLLM's own kernel between the two products, for an activation that the first cannot apply itself."""
    chosen, order = indices.flatten().sort(stable=True)
    offsets = torch.searchsorted(chosen, torch.arange(experts.num_experts + 1, dtype=chosen.dtype, device=x.device))
    tokens, gammas = order // indices.shape[1], weights.flatten()[order]
    inner = ops.linear(x, experts.gate_up_proj, experts.gate_up_bias, ragged_m=offsets, gather=tokens)
    inner = experts.activation(inner)
    results = ops.linear(inner, experts.down_proj, experts.down_bias, ragged_m=offsets, scatter=order, gammas=gammas)
    return results.unflatten(0, indices.shape).sum(1, dtype=torch.float32).to(x.dtype)
