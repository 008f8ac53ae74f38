"""Attention beside cuDNN, PyTorch's FlashAttention-2 and vLLM's FlashAttention-3, with 32 query heads."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from despina import ops
from despina.bench.operators.case import Case, Contender, device_for, turns_for

_HEADS = 32
_GROUPED_HEADS = 8
_PAGE_SIZE = 16
_TOLERANCE = 1e-2
# Rounding the weights to E4M3 costs 2.7% on noise.
_FP8_TOLERANCE = 4e-2
# The reference, in FP32, takes this many queries at a time.
_CHECKED_ROWS = 512


def _libraries(small: bool) -> dict[str, SDPBackend]:
    if small:
        return {"PyTorch": SDPBackend.FLASH_ATTENTION}
    return {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def _by_head(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    """The library's attention, whose result has its heads before its tokens."""
    with sdpa_kernel(backend):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _flash_attention_3(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, **descales: torch.Tensor
) -> dict[str, Contender]:
    """Where vLLM is installed, on Hopper. Its build has the forward pass only, and takes packed sequences."""
    if not (q.is_cuda and torch.cuda.get_device_capability()[0] == 9 and importlib.util.find_spec("vllm")):
        return {}
    (batch, tokens), packed = q.shape[:2], [x.flatten(0, 1) for x in (q, k, v)]
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * tokens

    def attend(turn: int) -> torch.Tensor:
        flash = importlib.import_module("vllm.vllm_flash_attn").flash_attn_varlen_func
        return flash(*packed, tokens, offsets, tokens, offsets, causal=causal, fa_version=3, **descales).view(q.shape)

    return {"FlashAttention-3": attend}


def _noise(small: bool, *shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device_for(small))


def _exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, top: int = 0) -> torch.Tensor:
    """In FP32, for the queries from `top` on."""
    grouped = q.float().unflatten(2, (k.shape[2], -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped, k.float()) * q.shape[3] ** -0.5
    if causal:
        scores = scores + torch.full_like(scores[0, 0, 0], -torch.inf).triu(top + 1)
    return torch.einsum("bhgqk,bkhd->bqhgd", scores.softmax(-1), v.float()).flatten(2, 3)


def _exact_in_parts(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool) -> torch.Tensor:
    tops = range(0, q.shape[1], _CHECKED_ROWS)
    return torch.cat([_exact(q[:, top : top + _CHECKED_ROWS], k, v, causal, top) for top in tops], 1)


def _training_inputs(batch: int, tokens: int, key_heads: int, dim: int, small: bool) -> list[torch.Tensor]:
    batch, tokens = (1, 96) if small else (batch, tokens)
    return [_noise(small, batch, tokens, heads, dim) for heads in (_HEADS, key_heads, key_heads)]


def forward(batch: int, tokens: int, key_heads: int, dim: int, causal: bool, small: bool) -> Case:
    q, k, v = _training_inputs(batch, tokens, key_heads, dim, small)

    def peer(backend: SDPBackend) -> Contender:
        return lambda _: _by_head(backend, q, k, v, causal).transpose(1, 2)

    peers = {name: peer(backend) for name, backend in _libraries(small).items()} | _flash_attention_3(q, k, v, causal)
    expected = functools.partial(_exact_in_parts, q, k, v, causal)
    return Case(lambda _: ops.attention(q, k, v, causal=causal), expected, _TOLERANCE, peers)


def fp8_forward(batch: int, tokens: int, key_heads: int, dim: int, causal: bool, small: bool) -> Case:
    """The inputs are already quantised. Despina's time includes its transposed copy of the values."""
    q, k, v = (ops.quantize(x, "fp8", layout="plain") for x in _training_inputs(batch, tokens, key_heads, dim, small))
    wide_q, wide_k, wide_v = (x.dequantize() for x in (q, k, v))
    descales = {
        f"{name}_descale": x.scale.expand(q.shape[0], key_heads).contiguous()
        for name, x in zip("qkv", (q, k, v))
        if x.scale is not None
    }
    peers: dict[str, Contender] = {"Despina BF16": lambda _: ops.attention(wide_q, wide_k, wide_v, causal=causal)}
    peers |= _flash_attention_3(q.data, k.data, v.data, causal, **descales)
    expected = functools.partial(_exact_in_parts, wide_q, wide_k, wide_v, causal)
    return Case(lambda _: ops.attention(q, k, v, causal=causal), expected, _FP8_TOLERANCE, peers)


def backward(batch: int, tokens: int, key_heads: int, dim: int, causal: bool, small: bool) -> Case:
    """All three gradients are timed, and the keys' is checked."""
    q, k, v = _training_inputs(batch, tokens, key_heads, dim, small)
    upstream = torch.randn_like(q)

    def expected() -> torch.Tensor:
        keys = k.float().requires_grad_()
        for top in range(0, q.shape[1], _CHECKED_ROWS):
            rows = slice(top, top + _CHECKED_ROWS)
            _exact(q[:, rows], keys, v, causal, top).backward(upstream[:, rows].float())
        return keys.grad

    def peer(backend: SDPBackend) -> Contender:
        # Calling the library's own node of the graph leaves out the autograd engine, which a capture cannot follow.
        queries, keys, values = (x.detach().requires_grad_() for x in (q, k, v))
        node = _by_head(backend, queries, keys, values, causal).grad_fn
        return torch.no_grad()(lambda _: node(upstream.transpose(1, 2))[1].transpose(1, 2))

    out, lse = ops.attention(q, k, v, causal=causal, return_lse=True)
    peers = {name: peer(backend) for name, backend in _libraries(small).items()}
    return Case(
        lambda _: ops.attention_backward(upstream, q, k, v, out, lse, causal=causal)[1], expected, _TOLERANCE, peers
    )


def paged_decode(batch: int, tokens: int, dtype: torch.dtype, small: bool) -> Case:
    """Despina reads shuffled pages, and the peers the same numbers from contiguous BF16, each head's together."""
    batch, tokens = (2, 64) if small else (batch, tokens)
    q = _noise(small, batch, 1, _HEADS, 128)
    table = torch.randperm(batch * tokens // _PAGE_SIZE, device=q.device).view(batch, -1)
    turns = turns_for(2 * batch * tokens * _GROUPED_HEADS * 128 * dtype.itemsize, small)
    paged, contiguous = [], []
    for _ in range(turns):
        caches = [_noise(small, table.numel(), _PAGE_SIZE, _GROUPED_HEADS, 128).to(dtype) for _ in range(2)]
        paged.append(caches)
        contiguous.append(
            [x.bfloat16()[table].flatten(1, 2).transpose(1, 2).contiguous().transpose(1, 2) for x in caches]
        )
    table, lengths = table.int(), torch.full((batch,), tokens, dtype=torch.int32, device=q.device)

    def peer(backend: SDPBackend) -> Contender:
        return lambda turn: _by_head(backend, q, contiguous[turn][0], contiguous[turn][1], False).transpose(1, 2)

    return Case(
        lambda turn: ops.paged_attention(q, paged[turn][0], paged[turn][1], table, lengths),
        lambda: _exact(q, contiguous[0][0], contiguous[0][1], causal=False),
        _TOLERANCE,
        {name: peer(backend) for name, backend in _libraries(small).items()},
        turns,
    )


# Sequences, their tokens, key heads, head size, and whether it is causal.
_TRAINING = [
    (2, 8192, _HEADS, 128, False),
    (2, 8192, _HEADS, 128, True),
    (2, 8192, _GROUPED_HEADS, 128, False),
    (2, 8192, _GROUPED_HEADS, 128, True),
    (4, 4096, _GROUPED_HEADS, 128, True),
    (16, 1024, _GROUPED_HEADS, 128, True),
    (32, 512, _HEADS, 128, True),
    (2, 8192, _HEADS, 64, False),
    (4, 4096, _GROUPED_HEADS, 64, True),
    (2, 4096, _GROUPED_HEADS, 256, True),
]
_FP8 = [
    (2, 8192, _HEADS, 128, False),
    (2, 8192, _HEADS, 128, True),
    (16, 1024, _GROUPED_HEADS, 128, True),
    (2, 8192, _HEADS, 64, False),
    (2, 4096, _GROUPED_HEADS, 256, True),
]
_KINDS = {"forward": (forward, _TRAINING), "in FP8": (fp8_forward, _FP8), "backward": (backward, _TRAINING)}
_DECODING = [
    (1, 131072, torch.bfloat16),
    (32, 8192, torch.bfloat16),
    (1, 2048, torch.bfloat16),
    (32, 8192, torch.float8_e4m3fn),
]


def _training_name(kind: str, batch: int, tokens: int, key_heads: int, dim: int, causal: bool) -> str:
    return f"attention {kind}, {batch} x {tokens}, head {dim}{', grouped' * (key_heads < _HEADS)}{', causal' * causal}"


CASES: dict[str, Callable[[bool], Case]] = {
    _training_name(kind, *shape): functools.partial(build, *shape)
    for kind, (build, shapes) in _KINDS.items()
    for shape in shapes
} | {
    f"paged decode, {batch} x {tokens}{', FP8' * (dtype.itemsize == 1)}": functools.partial(
        paged_decode, batch, tokens, dtype
    )
    for batch, tokens, dtype in _DECODING
}
