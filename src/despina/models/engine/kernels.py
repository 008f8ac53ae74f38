"""What lies between the matmul that gives q, k and v and attention, as one kernel."""

from __future__ import annotations

import torch

import despina.language as tl
from despina.models.engine.batches import Batch
from despina.models.engine.cache import LayerCache
from despina.ops.device import launching_on
from despina.runtime.helpers import cdiv, next_power_of_2
from despina.runtime.jit import jit

# A gain, and the epsilon.
Norm = tuple[torch.Tensor, float]
_TILE_PAIRS = 1024


@jit
def _normed(
    halves: tuple[tl.tensor, tl.tensor], norm: Norm, chosen: tl.tensor, pair: tl.tensor, HALF: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """RMSNorm of the `chosen` heads, rounded as a kernel of its own would store it."""
    (a, b), (gain, eps) = halves, norm
    rstd = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
    new_a = (a * rstd * tl.load(gain + pair, pair < HALF, 0.0)).to(gain.dtype.element_ty)
    new_b = (b * rstd * tl.load(gain + HALF + pair, pair < HALF, 0.0)).to(gain.dtype.element_ty)
    return tl.where(chosen, new_a, a), tl.where(chosen, new_b, b)


@jit
def _append(
    cache: tl.tensor,
    scales: tl.tensor | None,
    halves: tuple[tl.tensor, tl.tensor],
    slot: tl.tensor,
    head: tl.tensor,
    pair: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    """A conversion to FP8 saturates."""
    is_own = (head >= 0) & (head < HEADS)
    at = cache + (slot * HEADS + head) * (2 * HALF) + pair
    for index in tl.static_range(2):
        half = halves[index]
        if scales is not None:
            half = tl.div_rn(half.to(tl.float32), tl.load(scales + head, is_own, 1.0))
        tl.store(at + index * HALF, half.to(cache.dtype.element_ty), is_own & (slot >= 0) & (pair < HALF))


@jit
def rope_append_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    q_norm: Norm | None,
    k_norm: Norm | None,
    keys: tl.tensor,
    values: tl.tensor,
    k_scale: tl.tensor | None,
    v_scale: tl.tensor | None,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
) -> None:
    """A program takes some heads of one token, be they of q, k or v. Element i pairs with i + HALF."""
    V_START: tl.constexpr = Q_HEADS + KV_HEADS
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_PAIRS)[None, :]
    at = qkv + (token * (V_START + KV_HEADS) + head) * (2 * HALF) + pair
    inside = (head < V_START + KV_HEADS) & (pair < HALF)
    position, slot = tl.load(positions + token).to(tl.int64), tl.load(slots + token).to(tl.int64)
    given = tl.load(at, inside, 0.0), tl.load(at + HALF, inside, 0.0)
    cosine = tl.load(cos + position * HALF + pair, pair < HALF, 0.0)
    sine = tl.load(sin + position * HALF + pair, pair < HALF, 0.0)

    a, b = given[0].to(tl.float32), given[1].to(tl.float32)
    if q_norm is not None:
        a, b = _normed((a, b), q_norm, head < Q_HEADS, pair, HALF)
        a, b = _normed((a, b), k_norm, head >= Q_HEADS, pair, HALF)
    rotated = (a * cosine - b * sine).to(qkv.dtype.element_ty), (b * cosine + a * sine).to(qkv.dtype.element_ty)
    tl.store(at, rotated[0], inside & (head < Q_HEADS))
    tl.store(at + HALF, rotated[1], inside & (head < Q_HEADS))
    _append(keys, k_scale, rotated, slot, head - Q_HEADS, pair, KV_HEADS, HALF)
    _append(values, v_scale, given, slot, head - V_START, pair, KV_HEADS, HALF)


def rope_and_append(
    qkv: torch.Tensor,
    tables: tuple[torch.Tensor, torch.Tensor],
    norms: tuple[Norm | None, Norm | None],
    cache: LayerCache,
    batch: Batch,
) -> None:
    """Normalises and rotates q in place, and k into the cache, where v goes too.

    `qkv` is [tokens, heads, dim], and the cosines and sines are [positions, dim / 2]. All are contiguous.
    """
    tokens, heads, size = qkv.shape
    kv_heads, pairs = cache.keys.shape[2], next_power_of_2(size // 2)
    together = min(next_power_of_2(heads), max(1, _TILE_PAIRS // pairs))
    with launching_on(qkv.device):
        rope_append_kernel[(tokens, cdiv(heads, together))](
            qkv,
            *tables,
            batch.positions,
            batch.slots,
            *norms,
            cache.keys,
            cache.values,
            cache.k_scale,
            cache.v_scale,
            Q_HEADS=heads - 2 * kv_heads,
            KV_HEADS=kv_heads,
            HALF=size // 2,
            BLOCK_HEADS=together,
            BLOCK_PAIRS=pairs,
        )
