"""One pass of the original model over all the calibration text, in which each layer's inputs are summarised.

All sequences go in as one batch. So a layer sees all its inputs in one call, can be rounded there and then, and nothing
depends on how a model arranges its blocks or what it passes between them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from despina.models.calibration.streaming import Streamed
from despina.models.slots import Slot

# Experts are handed over together, with this many elements at most in their weights or their Hessians. A batch
# takes as many launches as one expert does, which matters most on a GPU.
_BATCH_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 26}
# A product of BF16 matrices is rounded to BF16. Summing many short ones in FP32 averages that error away.
_TOKENS_AT_ONCE = {torch.bfloat16: 512, torch.float32: 4096}
# A few tokens, such as a sequence's first, have inputs hundreds of times the usual size. None counts for more than
# one of this many times the median size, or the weights would be fitted to those alone.
_LONGEST_INPUT = 8.0
# An expert sees few tokens, so its Hessian also gets this many typical ones of the whole layer for each input.
_BORROWED_TOKENS = 0.5


class Problem(NamedTuple):
    """Matrices to round, as [matrices, out, in]: a group's weights one above another, or its experts from `first` on.

    `hessians` are the sums of `x.T @ x` over each one's inputs, of which there were `tokens`.
    """

    group: Sequence[Slot]
    first: int
    weights: torch.Tensor
    hessians: torch.Tensor
    tokens: list[int]


class Ranges(NamedTuple):
    """The largest magnitudes of each slot's input, and of the keys and the values of each layer by its index."""

    inputs: dict[str, float]
    cache: dict[int, tuple[float, float]]


def observe(
    streamed: Streamed,
    groups: Sequence[Sequence[Slot]],
    tokens: torch.Tensor,
    solve: Callable[[Problem], None] | None,
    advance: Callable[[], None],
    with_cache: bool = False,
) -> Ranges:
    """Calls `solve` for each group that the text reaches, and `advance` after each. No weight is changed."""
    model, observer = streamed.model, _Observer(streamed, solve, advance)
    group_of = {slot.name: group for group in groups for slot in group}
    cache = _MeasuringCache(observer.ranges.cache, model.config) if with_cache else None
    with contextlib.ExitStack() as undo:
        for module, name in {slot.module: slot.module_name for group in groups for slot in group}.items():
            if group := group_of.get(f"{name}.weight"):
                undo.enter_context(module.register_forward_pre_hook(functools.partial(observer.linear, group)))
            else:
                first = group_of[f"{name}.gate_up_proj" if module.has_gate else f"{name}.up_proj"]
                module.forward = functools.partial(observer.experts, first[0], group_of[f"{name}.down_proj"][0])
                undo.callback(delattr, module, "forward")
        if (head := model.get_output_embeddings()) is not None:
            # The logits of so many tokens would be the largest tensor of all. Given a strided input, PyTorch would
            # copy the weight for each sequence.
            undo.enter_context(head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., :1, :].contiguous()))
        caching = {"past_key_values": cache} if with_cache else {}
        model(input_ids=tokens.to(streamed.device), use_cache=with_cache, **caching)
    return observer.ranges


class _MeasuringCache(transformers.DynamicCache):
    """Sees keys and values as a cache would hold them, which is after RoPE, and keeps only their ranges."""

    def __init__(self, ranges: dict[int, tuple[float, float]], config: Any) -> None:
        super().__init__(config=config)
        self.ranges = ranges

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.ranges[layer_idx] = _amax(key_states), _amax(value_states)
        return key_states, value_states


class _Observer:
    def __init__(
        self, streamed: Streamed, solve: Callable[[Problem], None] | None, advance: Callable[[], None]
    ) -> None:
        self.streamed, self.solve, self.advance = streamed, solve, advance
        self.ranges = Ranges({}, {})

    def linear(self, group: Sequence[Slot], _: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        x, is_new = inputs[0].flatten(0, -2), group[0].name not in self.ranges.inputs
        if not len(x):
            return
        # An engine that fuses the group has one scale for it.
        self._note(group, x)
        if is_new and self.solve:
            weights = [self.streamed.stored(slot.name) for slot in group]
            stacked = torch.cat([each.mT if slot.transposed else each for slot, each in zip(group, weights)])
            self.solve(Problem(group, 0, stacked[None], _hessian(x)[None], [len(x)]))
        if is_new:
            self.advance()

    def experts(
        self, up: Slot, down: Slot, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """What the module of experts computes. A token counts for an expert as much as the router makes it."""
        module, x = up.module, hidden_states
        solve = self.solve if up.name not in self.ranges.inputs else None
        activate = module._apply_gate if module.has_gate else module.act_fn
        self._note([up], x)
        count, width = up.get().shape[0], x.shape[-1]
        typical = _hessian(x) * (top_k_weights.float().square().mean() / len(x)) if solve else None
        largest = max(each.shape[-1] * max(each.shape[-2:]) for each in (up.get(), down.get()))
        out, step = torch.zeros_like(x, dtype=torch.float32), max(1, _BATCH_ELEMENTS[x.device.type] // largest)
        for first in range(0, count, step):
            outer, inner, tokens = [], [], []
            for expert in range(first, min(first + step, count)):
                rows, ranks = torch.where(top_k_index == expert)
                chosen, shares = x[rows], top_k_weights[rows, ranks].float()
                hidden = activate(_projected(up, expert, chosen))
                out.index_add_(0, rows, _projected(down, expert, hidden) * shares[:, None])
                self._note([down], hidden)
                if solve:
                    outer.append(_hessian(chosen, shares).add_(typical, alpha=_BORROWED_TOKENS * width))
                    inner.append(_hessian(hidden, shares))
                    tokens.append(len(rows))
            if solve:
                for slot, hessians, extra in ((up, outer, int(_BORROWED_TOKENS * width)), (down, inner, 0)):
                    weights = slot.get()[first : first + step].to(self.streamed.stored_dtype)
                    solve(Problem([slot], first, weights, torch.stack(hessians), [each + extra for each in tokens]))
        for _ in (up, down):
            self.advance()
        return out.to(x.dtype)

    def _note(self, group: Sequence[Slot], x: torch.Tensor) -> None:
        largest = _amax(x)
        for slot in group:
            self.ranges.inputs[slot.name] = max(largest, self.ranges.inputs.get(slot.name, 0.0))


def _projected(slot: Slot, expert: int, x: torch.Tensor) -> torch.Tensor:
    bias = getattr(slot.module, f"{slot.attribute}_bias")[expert] if slot.module.has_bias else None
    return nn.functional.linear(x, slot.get()[expert], bias)


def _amax(x: torch.Tensor) -> float:
    if not x.numel():
        return 0.0
    largest = torch.stack([x.amax(), -x.amin()]).max()
    if not largest.isfinite():
        raise FloatingPointError("its activations are not finite")
    return float(largest)


def _hessian(x: torch.Tensor, shares: torch.Tensor | None = None) -> torch.Tensor:
    hessian = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float32)
    if not len(x):
        return hessian
    # Only on the CPU is the time of an FP32 product worth saving.
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 and x.device.type == "cpu" else torch.float32
    step = _TOKENS_AT_ONCE[dtype]
    sizes = torch.cat([torch.linalg.vector_norm(rows.float(), dim=-1) for rows in x.split(step)])
    factors = (_LONGEST_INPUT * sizes[sizes > 0].nanmedian() / sizes).nan_to_num(1).clamp(max=1)
    factors = factors if shares is None else factors * shares
    for rows, own in zip(x.split(step), factors.to(dtype).split(step)):
        weighted = rows.to(dtype) * own[:, None]
        hessian += weighted.mT @ weighted
    return hessian
