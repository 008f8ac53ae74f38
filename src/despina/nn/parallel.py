"""Collectives with their gradients, for tensor, sequence and expert parallelism. A group of None is one process."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from despina.nn.arguments import share_of

_Collective = Callable[[torch.Tensor, Any], torch.Tensor]


def size_of(group: Any) -> int:
    return 1 if group is None else dist.get_world_size(group)


def _same(x: torch.Tensor, group: Any) -> torch.Tensor:
    return x.view_as(x)


def _all_reduce(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(x: torch.Tensor, group: Any) -> torch.Tensor:
    whole = x.new_empty(len(x) * size_of(group), *x.shape[1:])
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, x.contiguous(), group=group)
    return whole


def _reduce_scatter(x: torch.Tensor, group: Any) -> torch.Tensor:
    part = x.new_empty(share_of("inp.shape[0]", len(x), size_of(group)), *x.shape[1:])
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(part, x.contiguous(), group=group)
    return part


def _own_part(x: torch.Tensor, group: Any) -> torch.Tensor:
    return x.chunk(size_of(group))[dist.get_rank(group)]


def _all_to_all(x: torch.Tensor, group: Any, sent: list[int], received: list[int]) -> torch.Tensor:
    arrived = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(arrived, x.contiguous(), received, sent, group=group)
    return arrived


class _Adjoint(torch.autograd.Function):
    """One collective in the forward pass, and its adjoint in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any, forward: _Collective, backward: _Collective) -> torch.Tensor:
        ctx.group, ctx.adjoint = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        return ctx.adjoint(gradient, ctx.group), None, None, None


def _communicate(x: torch.Tensor, group: Any, forward: _Collective, backward: _Collective) -> torch.Tensor:
    return x if size_of(group) == 1 else _Adjoint.apply(x, group, forward, backward)


def enter_columns(x: torch.Tensor, group: Any, sequence_parallel: bool) -> torch.Tensor:
    """The whole input of a column-parallel matmul. Each rank finds one term of its gradient."""
    return _communicate(x, group, *((_all_gather, _reduce_scatter) if sequence_parallel else (_same, _all_reduce)))


def leave_rows(x: torch.Tensor, group: Any, sequence_parallel: bool) -> torch.Tensor:
    """The sum of the ranks' terms of a row-parallel matmul, or this rank's tokens of it."""
    return _communicate(x, group, *((_reduce_scatter, _all_gather) if sequence_parallel else (_all_reduce, _same)))


def gathered(x: torch.Tensor, group: Any) -> torch.Tensor:
    """Every rank's tokens, for work that all ranks then repeat."""
    return _communicate(x, group, _all_gather, _own_part)


def exchanged(x: torch.Tensor, group: Any, sent: list[int], received: list[int]) -> torch.Tensor:
    """Sends rank r the next `sent[r]` rows, and returns the `received[r]` rows from each."""
    there = functools.partial(_all_to_all, sent=sent, received=received)
    return _communicate(x, group, there, functools.partial(_all_to_all, sent=received, received=sent))


def reduce_replicated_gradients(module: torch.nn.Module, tp_group: Any) -> None:
    """Sums over `tp_group` the gradients of what each rank holds whole, and applies to its own tokens only.

    These are the norms and row-parallel biases under sequence parallelism. Call it once, before the optimiser's step.
    The layers cannot do it, since Megatron sums whatever is marked `sequence_parallel`, and would count it twice.
    """
    named = [getattr(layer, name) for layer in module.modules() for name in getattr(layer, "replicated_parameters", ())]
    places = [getattr(parameter, name, None) for parameter in dict.fromkeys(named) for name in ("grad", "main_grad")]
    gradients = list(dict.fromkeys(gradient for gradient in places if gradient is not None))
    if gradients and size_of(tp_group) > 1:
        total = _all_reduce(torch.cat([gradient.flatten().float() for gradient in gradients]), tp_group)
        for gradient, part in zip(gradients, total.split([gradient.numel() for gradient in gradients])):
            gradient.copy_(part.view_as(gradient))
