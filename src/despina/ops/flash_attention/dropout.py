"""Which weights dropout keeps: a hash of the seed, the sequence and head, the query and the key.

Each element is hashed alone, so the forward pass, the transposed tiles of the backward pass and the CPU all find the
same mask without storing it. The kernels' copy of these steps is in `kernels/scores.py`.
"""

from __future__ import annotations

import torch

# Those of MurmurHash3's finaliser, which is a bijection of 32-bit words.
MULTIPLIERS = (0x85EBCA6B, 0xC2B2AE35)
# A weight is dropped where the hash's top bits are below the threshold.
HASH_BITS = 24
_WORD = (1 << 32) - 1


def threshold(probability: float) -> int:
    return round(probability * (1 << HASH_BITS))


def _mixed(word: torch.Tensor) -> torch.Tensor:
    word = word & _WORD
    word = (word ^ (word >> 16)) * MULTIPLIERS[0] & _WORD
    word = (word ^ (word >> 13)) * MULTIPLIERS[1] & _WORD
    return word ^ (word >> 16)


def kept(
    seed: torch.Tensor, streams: torch.Tensor, rows: torch.Tensor, keys: torch.Tensor, probability: float
) -> torch.Tensor:
    """The int64 arguments broadcast together. A stream is `sequence * heads + head`."""
    row_salt = _mixed(_mixed(seed) + streams)
    key_salt = _mixed(row_salt ^ (seed >> 32))
    hashed = _mixed(_mixed(_mixed(rows) + row_salt) + _mixed(keys ^ key_salt))
    return hashed >> (32 - HASH_BITS) >= threshold(probability)
