"""Checks the arguments that attention's entry points share, and brings each to one form."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch

from despina.ops.checks import FLOATS, INDICES, OperandError, check_shape, check_tensor, common_device
from despina.ops.flash_attention.problem import TENSORS, Problem

MAX_HEAD_SIZE = 256
# Positions and their differences are 32-bit numbers in the kernels.
_MAX_TOKENS = 1 << 29

Window = tuple[int | None, int | None]


def as_batch(name: str, tensor: torch.Tensor, dtypes: Collection[torch.dtype], packed: bool) -> torch.Tensor:
    """Packed tokens may come with a batch axis of one, or without."""
    check_tensor(name, tensor, dtypes)
    if packed and tensor.dim() == 3:
        return tensor[None]
    meaning = "[tokens, heads, dim] or [1, tokens, heads, dim]" if packed else "[batch, tokens, heads, dim]"
    check_shape(name, tensor.shape, (1 if packed else None, None, None, None), meaning)
    return tensor


def check_heads(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, k_name: str = "k", v_name: str = "v") -> None:
    if k.shape[3] != q.shape[3]:
        raise OperandError(f"`{k_name}` has heads of size {k.shape[3]} and `q` of {q.shape[3]}; they must be equal")
    check_shape(v_name, v.shape, (*k.shape[:3], None), f"like `{k_name}` on all but the last axis")
    heads, key_heads = q.shape[2], k.shape[2]
    if heads % key_heads if key_heads else heads:
        raise OperandError(
            f"`q` has {heads} heads, which is no multiple of the {key_heads} of `{k_name}`; "
            "the axes are [batch, tokens, heads, dim]"
        )
    for name, size in (("q", q.shape[3]), (v_name, v.shape[3])):
        if size > MAX_HEAD_SIZE:
            raise OperandError(f"`{name}` has heads of size {size}, and the most is {MAX_HEAD_SIZE}")


def reach(causal: bool, window: Window | None) -> Window:
    """How far a query sees to the left and to the right."""
    if not isinstance(causal, bool):
        raise OperandError(f'`causal` is {causal!r}, and must be True or False; `align="top_left"` moves the diagonal')
    window = (None, None) if window is None else window
    if not isinstance(window, Sequence) or len(window) != 2 or not all(map(_is_reach, window)):
        raise OperandError(
            f"`window` is {window!r}, and must be (left, right): how many keys a query sees on each side of its own, "
            "with None or -1 for all. The last n keys are (n - 1, 0)"
        )
    left, right = (None if side is None or not 0 <= side < _MAX_TOKENS else side for side in window)
    return left, 0 if causal else right


def _is_reach(side: object) -> bool:
    return side is None or (isinstance(side, (int, torch.SymInt)) and side >= -1)


def number(name: str, value: float | None, above: float = -math.inf) -> float | None:
    if value is not None and not (isinstance(value, (int, float, torch.SymFloat)) and above < value < math.inf):
        bound = "" if above == -math.inf else f" above {above:g}"
        raise OperandError(f"`{name}` is {value!r}, and must be a finite number{bound}, or None")
    return value


def offsets(name: str, given: torch.Tensor | None, sequences: int | None) -> torch.Tensor | None:
    if given is not None:
        check_tensor(name, given, INDICES)
        check_shape(name, given.shape, (None if sequences is None else sequences + 1,), "[sequences + 1]")
        if given.shape[0] == 0:
            raise OperandError(f"`{name}` is empty; it holds where each sequence starts, and then where the last ends")
    return given


def one_for_each(
    name: str, given: torch.Tensor | None, count: int, meaning: str, dtypes: Collection[torch.dtype] = INDICES
) -> torch.Tensor | None:
    """A vector of `count`, for which one number may stand."""
    if given is None:
        return None
    check_tensor(name, given, dtypes)
    if given.numel() == 1 and given.shape != (count,):
        return given.reshape(1).expand(count)
    check_shape(name, given.shape, (count,), f"one number or {meaning}")
    return given


def cache_scale(name: str, given: torch.Tensor | float | None, cache: torch.Tensor) -> torch.Tensor | None:
    if given is not None and cache.dtype in FLOATS:
        raise OperandError(f"`{name}` dequantises an FP8 cache, but this one is {cache.dtype}; leave it out")
    if given is not None and not isinstance(given, torch.Tensor):
        given = torch.full((1,), number(name, given, above=0), dtype=torch.float32, device=cache.device)
    return one_for_each(name, given, cache.shape[2], "[key heads]", FLOATS)


def _over_scores(
    name: str, given: torch.Tensor | None, dtypes: Collection[torch.dtype], problem: Problem
) -> torch.Tensor | None:
    if given is None:
        return None
    check_tensor(name, given, dtypes)
    full = (problem.q.shape[0], problem.q.shape[2], problem.q.shape[1], problem.key_capacity)
    if given.dim() > 4 or any(size != 1 and size != whole for size, whole in zip(given.shape[::-1], full[::-1])):
        raise OperandError(
            f"`{name}` has shape {list(given.shape)}, and must broadcast to [batch, heads, queries, keys], "
            f"here {list(full)}"
        )
    return given[(None,) * (4 - given.dim())]


def completed(problem: Problem) -> Problem:
    """Checks the fields that every entry point passes on as the caller gave them."""
    heads, sinks, slopes = problem.q.shape[2], problem.sinks, problem.slopes
    if max(problem.q.shape[1], problem.key_capacity) >= _MAX_TOKENS:
        raise OperandError(f"attention takes fewer than {_MAX_TOKENS} tokens in a row of the batch; split the call")
    if isinstance(problem.bias, torch.Tensor) and problem.bias.dtype == torch.bool:
        raise OperandError("`bias` is added to the scores, and has dtype torch.bool; pass it as `mask`")
    if sinks is not None:
        check_tensor("sinks", sinks)
        check_shape("sinks", sinks.shape, (heads,), "[heads]")
    if slopes is not None:
        check_tensor("alibi_slopes", slopes)
        wanted = (problem.sequences, heads) if slopes.dim() == 2 else (heads,)
        check_shape("alibi_slopes", slopes.shape, wanted, "[heads] or [sequences, heads]")
        if slopes.requires_grad and torch.is_grad_enabled():
            raise OperandError("`alibi_slopes` get no gradient; detach them, or learn a `bias`")
        slopes = slopes.expand(problem.sequences, heads)
    if problem.splits is not None and not (isinstance(problem.splits, int) and problem.splits > 0):
        raise OperandError(f"`splits` is {problem.splits!r}, and must be a positive integer, or None to have it chosen")
    return problem._replace(
        bias=_over_scores("bias", problem.bias, FLOATS, problem),
        mask=_over_scores("mask", problem.mask, (torch.bool,), problem),
        slopes=slopes,
        scale=number("scale", problem.scale),
        softcap=number("softcap", problem.softcap, above=0),
    )


def check_devices(problem: Problem, **public_names: str) -> None:
    names = {"slopes": "alibi_slopes", **public_names}
    common_device(**{names.get(name, name): tensor for name, tensor in zip(Problem._fields[:TENSORS], problem)})
