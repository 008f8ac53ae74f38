"""Drawing tokens from logits."""

from __future__ import annotations

from typing import TypeAlias

import torch
from torch import Tensor

from despina.ops.checks import FLOATS, INDICES, OperandError, check_shape, check_tensor, common_device
from despina.ops.custom_op import CustomOp
from despina.ops.device import DeviceInfo, device_info, launching_on
from despina.ops.rowwise.kernels import sampling as kernels
from despina.ops.rowwise.rows import Tile, as_rows, cdiv, check_rows, power_of_two, strided

# One value for each row, one for all, or None where it has no effect.
Setting: TypeAlias = Tensor | float | None

# Smaller groups let a filter skip more of a row, and fewer groups are quicker to choose among.
_MOST_GROUPS_FILTERED = 4096
_MOST_GROUPS_UNFILTERED = 1024
_LEAST_GROUP = 32
_SCANNED_AT_ONCE = 8192


def sample(
    logits: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor | None = 0,
    top_p: float | Tensor | None = 1.0,
    seed: int | Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """An int64 index into the last axis for each row, drawn from `softmax(logits / temperature)` over the kept tokens.

    `top_k` keeps a token if fewer than k are likelier. Of those, `top_p` keeps one if the likelier ones hold less than
    p of their probability. A temperature of 0 takes the first of the largest logits. Each setting is a number, or a
    tensor with one for all rows or for each.

    With no `seed`, randomness comes from `generator` or PyTorch's default one, and is fresh on each replay of a graph.
    """
    check_rows("logits", logits)
    rows = logits.shape[:-1]
    if not logits.shape[-1]:
        raise OperandError(f"`logits` has shape {list(logits.shape)}, so there is no token to choose")
    if seed is not None and generator is not None:
        raise OperandError("both `seed` and `generator` were given; choose one of them")
    temperatures, temperature = _setting("temperature", temperature, logits, FLOATS, 1.0, 0, torch.inf)
    top_ks, top_k = _setting("top_k", top_k, logits, INDICES, 0, -1, 2**63 - 1)
    top_ps, top_p = _setting("top_p", top_p, logits, FLOATS, 1.0, 0, 1)
    seeds, number = _setting("seed", seed, logits, INDICES, 0, -(2**63), 2**64 - 1)
    if temperature == 0:
        seeds = None
    elif seed is None:
        if generator is not None and generator.device.type != logits.device.type:
            raise OperandError(
                f"`generator` is on {generator.device} and `logits` is on {logits.device}; "
                f'make it with `torch.Generator("{logits.device}")`'
            )
        source = {} if generator is None else {"generator": generator}
        seeds = torch.randint(2**62, rows, device=logits.device, **source)
    elif seeds is None:
        seeds = torch.full((), number - 2**64 if number >= 2**63 else number, dtype=torch.int64, device=logits.device)
    tensors = logits.detach(), seeds, temperatures, top_ks, top_ps
    return _operator(*tensors, temperature, int(top_k), top_p)


def _setting(
    name: str,
    given: float | Tensor | None,
    logits: Tensor,
    dtypes: tuple[torch.dtype, ...],
    neutral: float,
    least: float,
    most: float,
) -> tuple[Tensor | None, float]:
    """A setting's tensor and its number, of which one has no effect."""
    if given is None:
        return None, neutral
    if isinstance(given, Tensor):
        check_tensor(name, given, dtypes)
        if given.ndim:
            check_shape(name, given.shape, logits.shape[:-1], "a scalar or one number for each row of `logits`")
        common_device(logits=logits, **{name: given})
        return given.detach(), neutral
    kind, types = ("an integer", (int,)) if dtypes == INDICES else ("a number", (int, float))
    if not isinstance(given, types) or not least <= given <= most:
        raise OperandError(f"`{name}` is {given!r}, and must be {kind} from {least} to {most}, or a tensor of those")
    return None, given


def _sample(
    logits: Tensor,
    seeds: Tensor | None,
    temperatures: Tensor | None,
    top_ks: Tensor | None,
    top_ps: Tensor | None,
    temperature: float,
    top_k: int,
    top_p: float,
) -> Tensor:
    """With no seeds it is greedy. One seed gives each row a stream; a row's own seed gives the same one in any row."""
    tokens = _result(logits)
    if not tokens.numel():
        return tokens
    numbers = float(temperature), top_k if 0 < top_k < logits.shape[-1] else None, top_p if top_p < 1 else None
    settings = [
        None if seeds is None else number if each is None else each.expand(tokens.shape).reshape(-1)
        for each, number in zip((temperatures, top_ks, top_ps), numbers)
    ]
    if (gpu := device_info(logits.device)) is None:
        return tokens.copy_(_sample_in_pytorch(as_rows(logits), seeds, *settings).view(tokens.shape))
    with launching_on(logits.device):
        _launch(gpu, as_rows(logits), tokens, seeds, *settings)
    return tokens


def _result(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[:-1], dtype=torch.int64)


_operator = CustomOp("sample", _sample)
_operator.register_fake(_result)


def _launch(
    gpu: DeviceInfo,
    logits: Tensor,
    tokens: Tensor,
    seeds: Tensor | None,
    temperature: Setting,
    top_k: Setting,
    top_p: Setting,
) -> None:
    rows, vocabulary = logits.shape
    filtered = top_k is not None or top_p is not None
    most_groups = _MOST_GROUPS_FILTERED if filtered else _MOST_GROUPS_UNFILTERED
    group = max(_LEAST_GROUP, power_of_two(cdiv(vocabulary, most_groups)))
    groups = power_of_two(cdiv(vocabulary, group))
    peaks = logits.new_empty(rows, groups, dtype=torch.float32)
    masses = None if seeds is None else torch.empty_like(peaks)
    listed = torch.empty_like(peaks, dtype=torch.int32) if filtered else None
    temperature, top_k, top_p = (
        (given, given.stride(0)) if isinstance(given, Tensor) else given for given in (temperature, top_k, top_p)
    )
    shared = strided(logits), peaks, masses, temperature, vocabulary
    spread_out = logits.numel() < gpu.sms * 4096
    elements = max(1024 if spread_out else 4096, kernels.VECTOR.value * group)
    tile = Tile.of(elements, groups, group, per_thread=8 if spread_out else 32)
    programs = rows * cdiv(vocabulary, tile.rows * group)
    kernels.summarize[(programs,)](*shared, GROUPS=groups, **tile.arguments)
    tile = Tile.of(_SCANNED_AT_ONCE if filtered else 2048, groups, group, per_thread=16)
    per_row = seeds is not None and seeds.ndim > 0
    seeds = None if seeds is None else seeds.contiguous()
    kernels.choose[(rows,)](*shared, top_k, top_p, seeds, listed, tokens, per_row, GROUPS=groups, **tile.arguments)


def _sample_in_pytorch(
    logits: Tensor, seeds: Tensor | None, temperature: Setting, top_k: Setting, top_p: Setting
) -> Tensor:
    logits = logits.float().nan_to_num(-torch.inf, neginf=-torch.inf)
    peak, greedy = logits.max(-1, keepdim=True)
    if seeds is None:
        return greedy
    temperature = torch.as_tensor(temperature, dtype=torch.float32).reshape(-1, 1)
    weights = ((logits - peak).double() / temperature).exp().nan_to_num(0.0)
    if top_k is not None or top_p is not None:
        ordered, order = logits.sort(-1, descending=True)
    if top_k is not None:
        count = torch.as_tensor(top_k).expand_as(greedy[:, 0]).clamp(max=logits.shape[-1]).long()
        weights *= logits >= ordered.gather(-1, torch.where(count > 0, count, logits.shape[-1])[:, None] - 1)
    if top_p is not None:
        running = weights.gather(-1, order).cumsum(-1)
        last = (running < torch.as_tensor(top_p).reshape(-1, 1).nan_to_num(1.0) * running[:, -1:]).sum(-1, keepdim=True)
        weights *= logits >= ordered.gather(-1, last.clamp(max=logits.shape[-1] - 1))
    running = weights.cumsum(-1)
    drawn = (running <= _uniform(seeds, len(logits)) * running[:, -1:]).sum(-1, keepdim=True)
    return torch.where((temperature > 0) & (running[:, -1:] > 0), drawn, greedy)


def _uniform(seeds: Tensor, rows: int) -> Tensor:
    """A float64 in [0, 1) for each row."""
    streams = torch.zeros(rows, dtype=torch.int64) if seeds.ndim else torch.arange(rows)
    bits = _mixed(_mixed(seeds.reshape(-1).long()) + streams)
    return (bits & (2**52 - 1)).double()[:, None] * 2.0**-52


def _mixed(bits: Tensor) -> Tensor:
    """A step of SplitMix64, in PyTorch's signed integers."""
    bits = bits + (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * factor
    return bits
