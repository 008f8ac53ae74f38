"""From a tile of dot products to scores: which keys a query sees, and what is added to them.

`rows` and `columns` are positions of queries and of keys in their sequence. One is a column and the other a row, either
way round, so the backward pass can work on transposed tiles. Scores are in units of log 2.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

import despina.language as tl
from despina.language.extra import libdevice
from despina.ops.flash_attention import dropout, problem
from despina.ops.flash_attention.kernels.sequences import is_padded
from despina.ops.flash_attention.kernels.tensors import Scores, Vector, load_or
from despina.runtime.jit import jit

LOG2_E = tl.constexpr(problem.LOG2_E)
HIDDEN = tl.constexpr(-math.inf)
_MULTIPLIERS = tl.constexpr(dropout.MULTIPLIERS)
_HASH_BITS = tl.constexpr(dropout.HASH_BITS)


class Rule(NamedTuple):
    """The parts of a `Problem` that no kernel is specialised on, but for which of them are None."""

    scale: Any
    left: Any
    right: Any
    bottom_right: Any
    softcap: Any
    heads: Any
    group: Any
    slopes: Any
    slopes_stride: Any
    sinks: Any
    seed: Any
    threshold: Any
    survivors_gain: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    # Whether scores are the products times a positive number, which then joins the exponential's subtraction.
    plain: tl.constexpr

    @classmethod
    def of(cls, given: problem.Problem) -> Rule:
        slopes, scale = given.slopes, given.softmax_scale
        return cls(
            float(scale),
            given.left,
            given.right,
            given.bottom_right,
            None if given.softcap is None else float(given.softcap),
            given.q.shape[2],
            given.group,
            None if slopes is None else Vector(slopes, slopes.stride(1)),
            None if slopes is None else slopes.stride(0),
            Vector.of(given.sinks),
            given.seed,
            dropout.threshold(given.dropout),
            1 / (1 - given.dropout),
            Vector.of(given.q_scale),
            Vector.of(given.k_scale),
            Vector.of(given.v_scale),
            tl.constexpr(scale > 0 and given.softcap is None and slopes is None and given.bias is None),
        )


class Terms(NamedTuple):
    bias: Any
    mask: Any

    @classmethod
    def of(cls, given: problem.Problem) -> Terms:
        # The language casts a pointer to booleans, which would hide the tile's shape from TMA.
        return cls(Scores.of(given.bias), Scores.of(None if given.mask is None else given.mask.view(torch.uint8)))


class Pair(NamedTuple):
    """The spans of one sequence's queries and keys. Query i stands at key `i + shift`."""

    sequence: Any
    queries: Any
    keys: Any
    shift: Any


class Head(NamedTuple):
    """A query head, the scale of its products, and its ALiBi slope in units of log 2."""

    index: Any
    scale: Any
    steepness: Any


class Band(NamedTuple):
    """Some tokens meet those of the other side from `start` to `stop`, and all of them meet those of the core."""

    start: Any
    stop: Any
    core_start: Any
    core_stop: Any


@jit
def pair_of(rule: Any, sequence: Any, queries: Any, keys: Any) -> Any:
    return Pair(sequence, queries, keys, tl.where(rule.bottom_right, keys.length - queries.length, 0))


@jit
def band_of(side: Any, own: Any, other: Any, first: Any, COUNT: tl.constexpr, shift: Any, left: Any, right: Any) -> Any:
    """For `COUNT` tokens from `first` in the span `own` of a side."""
    last = tl.minimum(first + COUNT, own.length) - 1
    start, stop, core_start, core_stop = 0, other.length, 0, other.length
    if left is not None:
        start, core_start = tl.maximum(first + shift - left, 0), last + shift - left
    if right is not None:
        stop, core_stop = tl.minimum(stop, last + shift + right + 1), tl.minimum(stop, first + shift + right + 1)
    if is_padded(side):
        stop = tl.where(first < own.length, stop, 0)
    return Band(start, stop, core_start, core_stop)


@jit
def is_cut(band: Any, first: Any, COUNT: tl.constexpr) -> Any:
    return (first < band.core_start) | (first + COUNT > band.core_stop)


@jit
def hide_unseen(rule: Any, pair: Any, rows: Any, columns: Any, scores: Any) -> Any:
    stop = pair.keys.length
    if rule.right is not None:
        stop = tl.minimum(stop, rows + (pair.shift + rule.right + 1))
    seen = columns < stop
    if rule.left is not None:
        seen = seen & (columns >= rows + (pair.shift - rule.left))
    return tl.where(seen, scores, HIDDEN)


@jit
def score_places(x: Any, pair: Any, head: Any, rows: Any, columns: Any) -> Any:
    """The addresses and the mask of a tile of `Scores`, without the axes that it broadcasts along."""
    addresses = x.pointer + pair.queries.batch * tl.cast(x.batch, tl.int64) + head * tl.cast(x.head, tl.int64)
    inside = True
    if x.query is not None:
        addresses += (pair.queries.start + rows) * tl.cast(x.query, tl.int64)
        inside = rows < pair.queries.length
    if x.key is not None:
        # The tensor's own end is more often aligned than the sequence's, and keys between the two are hidden later.
        addresses += (pair.keys.start + columns) * tl.cast(x.key, tl.int64)
        inside = inside & (pair.keys.start + columns < x.keys)
    return addresses, inside


@jit
def head_of(rule: Any, pair: Any, index: Any, key_head: Any) -> Any:
    steepness = None
    if rule.slopes is not None:
        # The sequences of padding have no slopes.
        own = rule.slopes.pointer + tl.where(pair.queries.length > 0, pair.sequence, 0) * rule.slopes_stride
        steepness = tl.load(own + index * rule.slopes.stride).to(tl.float32) * LOG2_E
    return Head(index, rule.scale * load_or(rule.q_scale, 0, 1.0) * load_or(rule.k_scale, key_head, 1.0), steepness)


@jit
def scored(rule: Any, terms: Any, pair: Any, head: Any, rows: Any, columns: Any, products: Any) -> Any:
    """The scores are the first result times the second, which is positive. The third is the soft cap's slope."""
    factor, slope = 1.0, None
    if rule.plain:
        scores, factor = products, tl.maximum(head.scale * LOG2_E, 1e-37)
    elif rule.softcap is None:
        scores = products * (head.scale * LOG2_E)
    else:
        tangents = libdevice.tanh(products * (head.scale / rule.softcap))
        scores, slope = tangents * (rule.softcap * LOG2_E), 1 - tangents * tangents
    if head.steepness is not None:
        scores -= head.steepness * tl.abs((rows + pair.shift).to(tl.float32) - columns.to(tl.float32))
    if terms.bias is not None:
        addresses, inside = score_places(terms.bias, pair, head.index, rows, columns)
        scores += tl.load(addresses, mask=inside, other=0.0).to(tl.float32) * LOG2_E
    if terms.mask is not None:
        addresses, inside = score_places(terms.mask, pair, head.index, rows, columns)
        scores = tl.where(tl.load(addresses, mask=inside, other=0) != 0, scores, HIDDEN)
    return scores, factor, slope


@jit
def _mixed(word: Any) -> Any:
    word = word.to(tl.uint32)
    word = (word ^ (word >> 16)) * _MULTIPLIERS[0]
    word = (word ^ (word >> 13)) * _MULTIPLIERS[1]
    return word ^ (word >> 16)


@jit
def seed_of(rule: Any) -> Any:
    if rule.seed is None:
        return None
    return tl.load(rule.seed)


@jit
def survives(rule: Any, seed: Any, pair: Any, head: Any, rows: Any, columns: Any) -> Any:
    """The hash that `dropout.py` describes. Only its last step is taken for each element."""
    row_salt = _mixed(_mixed(seed) + (pair.sequence * rule.heads + head).to(tl.uint32))
    key_salt = _mixed(row_salt ^ (seed >> 32).to(tl.uint32))
    hashed = _mixed(_mixed(_mixed(rows) + row_salt) + _mixed(columns.to(tl.uint32) ^ key_salt))
    return hashed >> (32 - _HASH_BITS) >= rule.threshold.to(tl.uint32)
