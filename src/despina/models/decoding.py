"""Decodes one sequence, with each token a replay of one CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from despina import ops
from despina.models import attention, fusion, inspection, layers, masks, obstacles
from despina.models.errors import ModelError
from despina.models.reports import unwrapped

_PREFILL_CHUNK = 4096


class Sampling(NamedTuple):
    """The arguments of `ops.sample`. A temperature of 0 is greedy, and a `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def check(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ModelError(f"{self} needs a temperature and a top_k of 0 or more, and a top_p above 0 and up to 1")


GREEDY = Sampling()


def why_not_decodable(model: nn.Module) -> str | None:
    if model.config.model_type in fusion.FUSED_FAMILIES and (reason := attention.why_not(model)):
        return f"it keeps its own attention, as {reason}"
    if not attention.is_fused_family(model) or not hasattr(model, "lm_head"):
        families = ", ".join(fusion.FUSED_FAMILIES)
        return f"a {type(model).__name__} is not a causal language model of the families {families}"
    if reason := _why_changed(model):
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


def _why_changed(model: nn.Module) -> str | None:
    """The decoder stands for the `forward` of the model and its blocks, and a graph's replay runs no Python at all."""
    kinds = {kind for kind in map(type, model.modules()) if not kind.__module__.startswith("despina.")}
    foreign = {kind for kind in kinds if not inspection.is_stock(kind)}
    for name, module in model.named_modules():
        reason = "its code is not transformers' own" if type(module) in foreign else obstacles.why_customised(module)
        if reason:
            return f"it would bypass {name or 'the model'}, and {reason}; use the model's own `generate`"
    return None


def _is_ours(block: nn.Module) -> bool:
    return isinstance(getattr(block, "experts", block), (fusion.GatedMLP, layers.Experts))


def _arrays_of(model: nn.Module) -> list[torch.Tensor]:
    holders = [module for module in model.modules() if isinstance(module, layers.Layer)]
    codes = [weight.data for holder in holders for weight in holder.quantized().values()]
    return [parameter.detach() for parameter in model.parameters()] + codes


def _in_own_dtype(method: Callable[..., Any]) -> Callable[..., Any]:
    """The KV cache has the model's dtype, whatever `torch.autocast` asks for."""

    @functools.wraps(method)
    def run(*arguments: Any, **named: Any) -> Any:
        with torch.no_grad(), contextlib.ExitStack() as stack:
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
            return method(*arguments, **named)

    return run


class Decoder:
    """One sequence of up to `capacity` tokens, with a static KV cache.

    `logits` and `token` are those that follow the last token fed. They are overwritten by each step, and stay on the
    model's device, so a step waits for nothing.
    """

    @_in_own_dtype
    def __init__(self, model: nn.Module, capacity: int, sampling: Sampling = GREEDY) -> None:
        if reason := why_not_decodable(model := unwrapped(model)):
            raise ModelError(f"Decoder cannot run this model: {reason}")
        sampling.check()
        if capacity < 1:
            raise ModelError(f"`capacity` is {capacity}, and must be at least 1")
        self.model, self.capacity, self.sampling, self.length = model, capacity, sampling, 0
        table = model.model.embed_tokens.weight
        self.device = table.device
        self.logits = table.new_zeros(model.lm_head.weight.shape[0], dtype=torch.float32)
        self.token = table.new_zeros(1, dtype=torch.int64)
        # The tokens in the cache before a step and after it.
        self._lengths = torch.tensor([0, 1], dtype=torch.int32, device=self.device)
        places = torch.arange(capacity, device=self.device)[None]
        self._cos, self._sin = (each[0] for each in model.model.rotary_emb(self.logits, places))
        self._caches = [
            table.new_zeros(2, 1, capacity, layer.self_attn.heads[1], layer.self_attn.head_dim)
            for layer in model.model.layers
        ]
        # A graph holds addresses, so the weights that it reads must stay where they are.
        self._arrays = _arrays_of(model)
        self._graph = self._captured() if self.device.type == "cuda" else None

    def _check_model(self) -> None:
        if reason := _why_changed(self.model):
            raise ModelError(f"Decoder cannot run this model: {reason}")
        if [each.data_ptr() for each in _arrays_of(self.model)] != [each.data_ptr() for each in self._arrays]:
            raise ModelError("the model's weights have been moved or replaced; make a new Decoder")

    def _captured(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.random.fork_rng([self.device]):
            # Kernels are compiled and loaded by their first launch, which a graph cannot hold.
            self._step()
            with torch.cuda.graph(graph):
                self._step()
        self.rewind()
        return graph

    def rewind(self, length: int = 0) -> None:
        """Forgets all but the first `length` tokens."""
        if not 0 <= length <= self.length:
            raise ModelError(f"cannot rewind to {length} tokens, as the sequence has {self.length}")
        self._move_to(length)

    def _move_to(self, length: int) -> None:
        self.length = length
        torch.arange(length, length + 2, out=self._lengths)

    @_in_own_dtype
    def feed(self, tokens: Sequence[int] | torch.Tensor) -> torch.Tensor:
        """Appends these tokens, such as a prompt, and returns the logits that follow them."""
        tokens, vocabulary = torch.as_tensor(tokens), self.model.model.embed_tokens.num_embeddings
        if tokens.ndim != 1 or not len(tokens) or tokens.is_floating_point():
            raise ModelError(f"`tokens` is {tokens.dtype} {list(tokens.shape)}, and must be one or more token ids")
        if not 0 <= tokens.min() <= tokens.max() < vocabulary:
            raise ModelError(f"`tokens` holds an id outside the vocabulary, which is 0 to {vocabulary - 1}")
        self._check_room(len(tokens))
        self._check_model()
        for chunk in tokens.to(self.device).split(_PREFILL_CHUNK):
            positions = torch.arange(self.length, self.length + len(chunk), dtype=torch.int32, device=self.device)
            hidden = self._hidden(chunk, positions, positions[-1:] + 1)
            self._move_to(self.length + len(chunk))
        self._choose(hidden[-1:])
        return self.logits

    @torch.no_grad()
    def step(self) -> torch.Tensor:
        """Appends `token`, which the caller may have changed in place, and returns the logits that follow it."""
        self._check_room(1)
        self._graph.replay() if self._graph else self._step()
        self.length += 1
        return self.logits

    def stream(self, prompt: Sequence[int], max_tokens: int, stop: Collection[int] = ()) -> Iterator[int]:
        """Starts a sequence, and yields up to `max_tokens` new tokens. A token in `stop` is the last."""
        if len(prompt) + max_tokens - 1 > self.capacity:
            raise ModelError(f"{len(prompt)} + {max_tokens} tokens exceed this decoder's capacity of {self.capacity}")
        self.rewind()
        self.feed(prompt)
        on_host = torch.empty(1, dtype=torch.int64, pin_memory=self._graph is not None)
        for remaining in reversed(range(max_tokens)):
            on_host.copy_(self.token, non_blocking=True)
            if self._graph:
                # The next step runs while the caller handles this token.
                copied = torch.cuda.current_stream(self.device).record_event()
                if remaining:
                    self.step()
                copied.synchronize()
            yield (token := int(on_host))
            if token in stop:
                return
            if remaining and not self._graph:
                self.step()

    def _check_room(self, count: int) -> None:
        if self.length + count > self.capacity:
            raise ModelError(f"{self.length} + {count} tokens exceed this decoder's capacity of {self.capacity}")

    @_in_own_dtype
    def _step(self) -> None:
        self._choose(self._hidden(self.token, self._lengths[:1], self._lengths[1:]))
        self._lengths += 1

    def _hidden(self, tokens: torch.Tensor, positions: torch.Tensor, length: torch.Tensor) -> torch.Tensor:
        """The residual stream after the last layer, [tokens, hidden]. `length` counts these tokens too."""
        hidden = self.model.model.embed_tokens(tokens)
        if (factor := getattr(self.model.model, "embedding_multiplier", 1)) != 1:
            hidden = hidden * factor
        for layer, (keys, values) in zip(self.model.model.layers, self._caches):
            block, factor = layer.self_attn, getattr(layer, "residual_multiplier", 1)
            q, k, v = block.project(layer.input_layernorm(hidden)[None], self._cos, self._sin, positions)
            ops.append_to_cache(k, v, keys, values, slots=positions)
            options = {
                "scale": block.scaling,
                "window": masks.causal_window(block.sliding_window),
                "sinks": block.sinks,
            }
            attended = ops.paged_attention(q, keys, values, None, length, **options)
            hidden = _added(hidden, block.o_proj, attended[0].flatten(-2), factor)
            mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
            hidden = _added(hidden, mlp, layer.post_attention_layernorm(hidden), factor)
        return hidden

    def _choose(self, hidden: torch.Tensor) -> None:
        logits = self.model.lm_head(self.model.model.norm(hidden), out_dtype=torch.float32)
        scaling = self.model.config.logits_scaling if self.model.config.model_type.startswith("granite") else 1
        torch.div(logits.flatten(), scaling, out=self.logits)
        self.token.copy_(ops.sample(self.logits[None], **self.sampling._asdict()))


def _added(hidden: torch.Tensor, block: nn.Module, x: torch.Tensor, factor: float) -> torch.Tensor:
    """`hidden + factor * block(x)`, in the block's last kernel where it can be."""
    run = functools.partial(_mixture, block) if hasattr(block, "experts") else block
    return run(x, residual=hidden) if factor == 1 else hidden.add(run(x), alpha=factor)


def _mixture(block: nn.Module, x: torch.Tensor, **fused: torch.Tensor) -> torch.Tensor:
    router = block.router if hasattr(block, "router") else block.gate
    logits = ops.linear(x, router.weight, getattr(router, "bias", None))
    routes = ops.route(logits, router.top_k, renormalize=getattr(router, "norm_topk_prob", True))
    return block.experts(x, *routes, **fused)
