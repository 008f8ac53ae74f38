"""The forward pass of the fused families, written out so that each kernel takes on its neighbours' work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from despina import ops
from despina.models import attention, fusion, inspection, layers, obstacles
from despina.models.engine import kernels
from despina.models.engine.batches import Batch
from despina.models.engine.cache import Attention, LayerCache
from despina.models.engine.precision import Precision
from despina.ops.device import has_kernels


def why_not(model: nn.Module) -> str | None:
    if model.config.model_type in fusion.FUSED_FAMILIES and (reason := attention.why_not(model)):
        return f"it keeps its own attention, as {reason}"
    if not attention.is_fused_family(model) or not hasattr(model, "lm_head"):
        families = ", ".join(fusion.FUSED_FAMILIES)
        return f"a {type(model).__name__} is not a causal language model of the families {families}"
    if reason := why_changed(model):
        return reason
    pinned = obstacles.pinned_parameters(model)
    for name, module in model.named_modules():
        if fusion.parts_of(module) and (reason := fusion.why_not(module, pinned)):
            return f"{name} is not fused, as {reason}"
        if fusion.parts_of(module) or type(module) is nn.Linear:
            return f"{name} is not optimised; pass the model to despina.models.optimize first"
    for name, module in model.named_modules():
        if name.endswith((".mlp", ".experts")) and not _is_ours(module):
            return f"Despina has no operator for the activation of {name}"
    if (kind := model.model.rotary_emb.rope_type) in ("dynamic", "longrope"):
        return f"its {kind!r} RoPE changes as the sequence grows"
    if not getattr(model.config, "is_causal", True):
        return "its attention is not causal"
    if len({parameter.device for parameter in model.parameters()}) > 1:
        return "it is spread over several devices"
    return None


def why_changed(model: nn.Module) -> str | None:
    """This stands for the `forward` of the model and its blocks, and a graph's replay runs no Python at all."""
    kinds = {kind for kind in map(type, model.modules()) if not kind.__module__.startswith("despina.")}
    foreign = {kind for kind in kinds if not inspection.is_stock(kind)}
    for name, module in model.named_modules():
        reason = "its code is not transformers' own" if type(module) in foreign else obstacles.why_customised(module)
        if reason:
            return f"it would bypass {name or 'the model'}, and {reason}; use the model's own `generate`"
    return None


def _is_ours(block: nn.Module) -> bool:
    return isinstance(getattr(block, "experts", block), (fusion.GatedMLP, layers.Experts))


class FusedNetwork:
    """For a model that `why_not` lets pass."""

    is_capturable = True

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.model, self.precision = model, precision
        self.vocabulary: int = model.lm_head.weight.shape[0]
        self.max_context: int | None = None
        self.calls = [
            Attention(name, block.heads[1], block.head_dim, block.head_dim, block.sliding_window)
            for name, block in model.named_modules()
            if isinstance(block, attention.SelfAttention)
        ]

    def prepare(self, context: int) -> None:
        """The tables of RoPE, with an entry for each pair."""
        places = torch.arange(context, device=self.model.device)[None]
        cos, sin = self.model.model.rotary_emb(places.float(), places)
        pairs = self.calls[0].key_size // 2
        self._tables = cos[0, :, :pairs].contiguous(), sin[0, :, :pairs].contiguous()

    def __call__(self, tokens: torch.Tensor, batch: Batch, caches: Sequence[LayerCache]) -> torch.Tensor:
        model, base = self.model, self.model.model
        hidden = base.embed_tokens(tokens)
        if (factor := getattr(base, "embedding_multiplier", 1)) != 1:
            hidden = hidden * factor
        for layer, cache in zip(base.layers, caches):
            block, factor = layer.self_attn, getattr(layer, "residual_multiplier", 1)
            qkv = self._linear(block.qkv_proj, self._normed(layer.input_layernorm, hidden, block.qkv_proj))
            q = self._rotated(block, qkv.view(qkv.shape[0], -1, block.head_dim), cache, batch)
            attended = cache.attend(q, batch, scale=block.scaling, sinks=block.sinks).flatten(1)
            hidden = _added(hidden, factor, self._linear, block.o_proj, attended)
            mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
            run = self._mlp if isinstance(mlp, fusion.GatedMLP) else self._mixture
            hidden = _added(hidden, factor, run, mlp, layer.post_attention_layernorm, hidden)
        if batch.shape.is_packed:
            hidden = hidden.index_select(0, batch.rows)
        logits = model.lm_head(base.norm(hidden), out_dtype=torch.float32)
        return logits.div_(model.config.logits_scaling) if model.config.model_type.startswith("granite") else logits

    def _linear(self, layer: nn.Module, x: Any, **fused: Any) -> torch.Tensor:
        if isinstance(layer, fusion.SideBySide):
            return torch.cat([self._linear(part, x) for part in layer], -1)
        return self.precision.linear(layer, x, **fused) if layer in self.precision.inputs else layer(x, **fused)

    def _normed(self, norm: nn.Module, x: torch.Tensor, consumer: nn.Module) -> Any:
        """Already in FP8, if that is what the `consumer` takes."""
        if consumer not in self.precision.inputs or consumer.columns is not None or not _is_plain(norm, x):
            return norm(x)
        rounding = dict(self.precision.inputs[consumer])
        return ops.rms_norm(x, norm.weight, norm.eps, out_format=rounding.pop("format"), **rounding)

    def _rotated(self, block: nn.Module, qkv: torch.Tensor, cache: LayerCache, batch: Batch) -> torch.Tensor:
        """The queries. The keys and values go to the cache."""
        q, k, v = qkv.split(block.heads, 1)
        norms = [] if block.q_norm is None else [block.q_norm, block.k_norm]
        if has_kernels(qkv.device) and all(_is_plain(norm, qkv) for norm in norms):
            q_norm, k_norm = [(norm.weight, norm.eps) for norm in norms] or (None, None)
            kernels.rope_and_append(qkv, self._tables, (q_norm, k_norm), cache, batch)
            return q
        if norms:
            q, k = block.q_norm(q), block.k_norm(k)
        q, k = ops.rope(q, k, *self._tables, positions=batch.positions, rotary_dim=block.head_dim, layout="thd")
        cache.append(k, v, batch)
        return q

    def _mlp(self, block: nn.Module, norm: nn.Module, x: torch.Tensor, **fused: Any) -> torch.Tensor:
        first, x = block.gate_up_proj, self._normed(norm, x, block.gate_up_proj)
        if isinstance(first, fusion.SideBySide):
            inner = ops.activate(self._linear(first, x), block.activation)
        else:
            inner = self._linear(first, x, activation=block.activation)
        return self._linear(block.down_proj, inner, **fused)

    def _mixture(self, block: nn.Module, norm: nn.Module, x: torch.Tensor, **fused: Any) -> torch.Tensor:
        router, x = block.router if hasattr(block, "router") else block.gate, norm(x)
        logits = ops.linear(x, router.weight, getattr(router, "bias", None))
        routes = ops.route(logits, router.top_k, renormalize=getattr(router, "norm_topk_prob", True))
        if rounding := self.precision.inputs.get(block.experts):
            fused["activation_format"] = rounding["format"]
        return block.experts(x, *routes, **fused)


def _is_plain(norm: nn.Module, x: torch.Tensor) -> bool:
    return isinstance(norm, layers.RMSNorm) and not norm.zero_centered and norm.weight.dtype == x.dtype


def _added(hidden: torch.Tensor, factor: float, run: Any, *arguments: Any) -> torch.Tensor:
    """`hidden + factor * run(*arguments)`, in the last kernel of `run` where it can be."""
    return run(*arguments, residual=hidden) if factor == 1 else hidden.add(run(*arguments), alpha=factor)
