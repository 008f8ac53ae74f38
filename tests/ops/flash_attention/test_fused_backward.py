"""Hopper's backward pass in one loop, which sums the gradient of `q` by atomics."""

import pytest
import torch

from despina import ops
from despina.ops.flash_attention import tuning

from .reference import check_attention, inputs, integers, moved, noise

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def at_any_length(monkeypatch):
    monkeypatch.setattr(tuning, "_MIN_KEYS_TO_FUSE", 0)


def test_packed_groups_with_sinks(device):
    given = inputs(1, 175, 300, 2, 1, 128, BF16) | {"causal": True, "sinks": noise(2)}
    check_attention(
        device, given | {"query_offsets": integers(2, 135, 135, 170), "key_offsets": integers(1, 200, 210, 280)}
    )


def test_keys_past_the_end_add_nothing(device):
    """They load as zeros, and beside scores this low a score of zero would have an infinite weight."""
    given = inputs(1, 70, 150, 1, 1, 128, FP16)
    given["q"][..., 0], given["k"][..., 0] = 16, -12
    check_attention(device, given)


@pytest.mark.parametrize(("dim", "options"), [(128, {"causal": True}), (80, {"window": (200, 50)})])
def test_long_sequences(fast_device, dim, options):
    check_attention(fast_device, inputs(2, 600, 777, 4, 2, dim, BF16) | options)


@pytest.mark.gpu
def test_deterministic_algorithms_give_the_same_bits_each_time():
    q, k, v = moved(inputs(1, 4096, 4096, 4, 4, 128, BF16), "cuda").values()
    out, lse = ops.attention(q, k, v, return_lse=True)
    # By the last of these, the call is being replayed.
    for _ in range(4):
        ops.attention_backward(out, q, k, v, out, lse)
    torch.use_deterministic_algorithms(True)
    try:
        first, *others = (ops.attention_backward(out, q, k, v, out, lse)[0] for _ in range(5))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(first, other) for other in others)
