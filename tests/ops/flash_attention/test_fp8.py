"""Attention on FP8 inputs, against float64 on the same inputs. Hopper also rounds the weights, by about 2.7%."""

import math

import pytest
import torch

from despina import ops

from .reference import assert_near, dropout_mask, exact_attention, inputs, integers, moved, noise

BF16 = torch.bfloat16
# Of the worst row.
TOLERANCE = 3e-2


def check_fp8(device, given, tolerance=TOLERANCE, kept=None):
    quantised = {name: ops.quantize(given[name], "fp8", layout="plain") for name in "qkv"}
    exact = {name: x.dequantize(torch.float32) for name, x in quantised.items()}
    out, lse = ops.attention(**moved(given | quantised, device), return_lse=True)
    expected = exact_attention(**given | exact, kept=kept)
    assert out.dtype == BF16
    assert_near(out, expected[0], tolerance)
    assert_near(lse, expected[1], 2e-3, "the log-sum-exp")


@pytest.mark.parametrize("queries", [140, 2])
def test_each_input_has_its_scale(any_device, queries):
    given = inputs(1, queries, 150, 2, 1, 64, BF16)
    scaled = {name: x * factor for (name, x), factor in zip(given.items(), (4, 0.3, 50))}
    check_fp8(any_device, scaled | {"causal": True})


def test_packed_sequences_with_padding(device):
    given = inputs(1, 175, 600, 2, 2, 80, BF16) | {"sinks": noise(2), "key_lengths": integers(290, 0, 201)}
    check_fp8(device, given | {"query_offsets": integers(2, 100, 105, 170), "key_offsets": integers(1, 300, 333, 590)})


@pytest.mark.parametrize("dim", [128, 256])
def test_a_window_a_bias_and_dropout(fast_device, dim):
    given = inputs(2, 300, 700, 4, 2, dim, BF16) | {"window": (400, 9), "bias": noise(300, 700)}
    given |= {"dropout": 0.25, "seed": 7}
    check_fp8(fast_device, given, kept=dropout_mask("cpu", **given))


def test_keys_far_below_the_highest_score_keep_their_precision(device):
    """Beside the first key's weight, the others are less than E4M3 can hold. Only the last ones have values."""
    given = inputs(1, 65, 600, 1, 1, 128, BF16)
    given["q"][..., 0], given["k"][..., 0] = 8, 0
    given["k"][:, 0, :, 0] = 2 * math.sqrt(128)
    given["v"] *= 1e7
    given["v"][:, :256] = 0
    check_fp8(device, given)


def test_scores_too_large_to_weigh_are_right_or_not_finite(device):
    q, k, v = (ops.quantize(x, "fp8", layout="plain") for x in inputs(1, 65, 70, 1, 1, 128, BF16).values())
    chosen = v.dequantize()[0, (q.data[0, :, 0].double() @ k.data[0, :, 0].double().T).argmax(-1)]
    for scale in (1e5, 1e6, 1e7, 1e8):
        out = ops.attention(q.to(device), k.to(device), v.to(device), scale=scale).cpu()[0]
        assert (torch.isclose(out, chosen, rtol=0.08, atol=1e-3) | ~out.isfinite()).all()
        assert scale > 1e5 or out.isfinite().all()


@pytest.mark.gpu
def test_a_long_sum_does_not_shrink():
    """FP8 tensor cores cut a sum to about 14 bits at each step, which over these keys would lose several percent."""
    given = inputs(1, 65, 1 << 16, 1, 1, 128, BF16)
    check_fp8("cuda", given | {"v": given["v"] + 2}, tolerance=3e-3)
