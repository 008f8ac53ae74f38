"""One call of attention after its checks, in the form that the custom operators take."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

LOG2_E = math.log2(math.e)
# Scores are kept in units of log 2, and one below this counts as masked. A running maximum that starts here stays
# finite, so a row with nothing to see needs no special case, and a bias of `finfo.min` masks as -inf does.
MIN_SCORE = -1e38
# A log-sum-exp beyond this has too few bits after the point to give a row's weights back. Under a bias of -1e9 on every
# key, for instance, it is just -1e9, however many keys there are.
MAX_PRECISE_LSE = 1024.0
# The relative error of a log-sum-exp that was rounded to FP32 and converted between bases.
LSE_ROUNDING = 2.0**-21
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Problem(NamedTuple):
    """`q`, `k` and `v` are [batch, tokens, heads, dim], and packed (varlen) sequences are one batch.

    With a `table`, `k` and `v` are [pages, page size, heads, dim] instead, and `key_offsets` count its entries.
    Query i sees the keys from `i + shift - left` to `i + shift + right`, where None is no limit. The shift is 0, or
    with `bottom_right` the sequence's keys less its queries. The `*_scale` tensors dequantise FP8.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    mask: torch.Tensor | None = None
    slopes: torch.Tensor | None = None
    seed: torch.Tensor | None = None
    query_offsets: torch.Tensor | None = None
    key_offsets: torch.Tensor | None = None
    query_lengths: torch.Tensor | None = None
    key_lengths: torch.Tensor | None = None
    table: torch.Tensor | None = None
    q_scale: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None
    scale: float | None = None
    left: int | None = None
    right: int | None = None
    bottom_right: bool = True
    softcap: float | None = None
    dropout: float = 0.0
    splits: int | None = None
    dtype: torch.dtype = torch.float32

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.query_offsets is None else self.query_offsets.shape[0] - 1

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.q.shape[2] // max(1, self.k.shape[2])

    @property
    def key_capacity(self) -> int:
        """No sequence has more keys."""
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[-1])

    @property
    def softmax_scale(self) -> float:
        return max(1, self.q.shape[3]) ** -0.5 if self.scale is None else self.scale

    def empty_results(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The output, and the logarithm of each row's sum of exponentials."""
        batch, tokens, heads, _ = self.q.shape
        out = self.q.new_empty((batch, tokens, heads, self.v.shape[3]), dtype=self.dtype)
        return out, self.q.new_empty((batch, heads, tokens), dtype=torch.float32)


class Gradients(NamedTuple):
    """Of the first fields of a `Problem`. One that is not wanted has no elements."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor
    sinks: torch.Tensor

    @classmethod
    def empty(cls, problem: Problem, needs_grad_bias: bool) -> Gradients:
        inputs = problem.q, problem.k, problem.v, problem.bias if needs_grad_bias else None, problem.sinks
        return cls(*(problem.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in inputs))


TENSORS = Problem._fields.index("scale")
SCHEMA = (
    "Tensor q, Tensor k, Tensor v, "
    + ", ".join(f"Tensor? {name}" for name in Problem._fields[3:TENSORS])
    + ", float? scale, SymInt? left, SymInt? right, bool bottom_right, float? softcap, float dropout, SymInt? splits"
    + ", ScalarType dtype"
)
