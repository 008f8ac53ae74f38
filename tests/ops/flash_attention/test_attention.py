"""`ops.attention` and its gradients against float64."""

import math

import pytest
import torch

import despina
from despina import ops
from despina.ops.flash_attention import tuning

from .reference import assert_near, check_attention, dropout_mask, exact_attention, inputs, integers, moved, noise

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def masked_rows(*shape):
    mask = torch.rand(*shape) > 0.3
    mask[..., 3, :] = False
    return mask


def everything():
    """Every option at once, on lengths that end inside a tile."""
    return inputs(2, 70, 150, 2, 1, 32, FP16) | {
        "window": (90, 20),
        "bias": noise(1, 2, 70, 150, dtype=FP16),
        "mask": masked_rows(2, 1, 70, 150),
        "alibi_slopes": torch.rand(2, 2) / 8,
        "sinks": noise(2),
        "softcap": 3.0,
        "query_lengths": integers(70, 41),
        "key_lengths": integers(131, 150),
    }


def packed():
    """With an empty sequence, one without keys, and tokens before the first and after the last."""
    return inputs(1, 175, 190, 2, 1, 32, BF16) | {
        "causal": True,
        "query_offsets": integers(2, 135, 135, 141, 170),
        "key_offsets": integers(1, 150, 160, 160, 180),
        "sinks": noise(2),
    }


CASES = {
    "plain": lambda: inputs(1, 130, 200, 1, 1, 64, BF16),
    "causal": lambda: inputs(1, 270, 270, 2, 1, 128, BF16) | {"causal": True},
    "more queries than keys": lambda: inputs(1, 200, 40, 1, 1, 80, FP16) | {"causal": True, "scale": 0.3},
    "top left": lambda: inputs(1, 100, 300, 1, 1, 80, FP16) | {"causal": True, "align": "top_left"},
    "window": lambda: inputs(1, 400, 400, 1, 1, 16, BF16) | {"causal": True, "window": (37, 0)},
    "head 256": lambda: inputs(1, 70, 70, 1, 1, 256, BF16) | {"causal": True},
    "FP32, odd sizes": lambda: inputs(1, 70, 50, 1, 1, 21, FP32, value_dim=7) | {"bias": noise(70, 50), "scale": -0.2},
    "few queries": lambda: inputs(2, 3, 200, 6, 2, 40, BF16) | {"causal": True, "bias": noise(2, 1, 1, 200)},
    "everything": everything,
    "packed": packed,
}


ON_EACH_TARGET = ["causal", "everything", "packed"]


@pytest.mark.parametrize("name", [name for name in CASES if name not in ON_EACH_TARGET])
def test_matches_float64(device, name):
    check_attention(device, CASES[name]())


@pytest.mark.parametrize("name", ON_EACH_TARGET)
def test_matches_float64_on_each_target(any_device, name):
    check_attention(any_device, CASES[name]())


def test_programs_walk_over_tiles_and_sum_over_a_group(device, two_sms, monkeypatch):
    monkeypatch.setattr(tuning, "_MIN_TILES_PER_PERSISTENT_PROGRAM", 2)
    options = {"causal": True, "alibi_slopes": torch.rand(4) / 8, "bias": noise(4, 1, 140)}
    check_attention(device, inputs(1, 140, 140, 4, 2, 64, BF16) | options)


@pytest.mark.parametrize("dim", [8, 32, 64, 80, 96, 128, 192, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_of_each_head_size(fast_device, dim, causal):
    check_attention(
        fast_device, inputs(2, 600, 777, 4, 2, dim, BF16, min(dim, 128) if dim == 192 else dim) | {"causal": causal}
    )


@pytest.mark.parametrize("shape", [(2, 3, 90, 144), (90, 144), (2, 1, 1, 144), (3, 90, 1), (1,)])
def test_a_bias_broadcasts_and_its_gradient_is_summed(fast_device, shape):
    check_attention(fast_device, inputs(2, 90, 144, 3, 3, 32, FP32) | {"bias": noise(*shape), "sinks": noise(3)})


def test_random_combinations(fast_device):
    for seed in range(12):
        torch.manual_seed(seed)
        queries, keys, left, right, chosen = (int(torch.randint(1, most, ())) for most in (300, 300, 150, 150, 4))
        options = {
            "window": (left, right),
            "align": ["top_left", "bottom_right"][chosen % 2],
            "alibi_slopes": torch.rand(3) / 4,
            "query_lengths": torch.randint(queries + 1, (3,)),
            "key_lengths": torch.randint(keys + 1, (3,)),
        }
        check_attention(fast_device, inputs(3, queries, keys, 3, 1, 32, FP16) | options)


def test_padding_is_never_read_and_gives_zeros(device):
    given = inputs(2, 70, 70, 1, 1, 32, BF16)
    lengths = integers(50, 0)
    expected, _ = exact_attention(**given, query_lengths=lengths, key_lengths=lengths)
    for tensor in given.values():
        tensor[0, 50:] = tensor[1] = math.nan
    leaves = [tensor.to(device).requires_grad_() for tensor in given.values()]
    out = ops.attention(*leaves, query_lengths=lengths.to(device), key_lengths=lengths.to(device))
    assert_near(out, expected, 1e-2)
    for result in (out, *torch.autograd.grad(out, leaves, leaves[0].detach())):
        assert result.isfinite().all() and not result[0, 50:].any() and not result[1].any()


def test_rows_that_a_bias_masks_whole_give_zeros(fast_device):
    given = inputs(1, 80, 80, 1, 1, 32, BF16)
    bias = torch.zeros(80, 80)
    bias[5], bias[6], bias[7, 1:] = -math.inf, torch.finfo(FP32).min, -math.inf
    leaves = [tensor.to(fast_device).requires_grad_() for tensor in (*given.values(), bias)]
    out = ops.attention(*leaves[:3], bias=leaves[3])
    assert not out[0, 5:7].any() and torch.equal(out[0, 7].cpu(), given["v"][0, 0])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (3, 600)], ids=["many queries", "split keys"])
def test_rows_that_a_finite_bias_masks_whole_weigh_every_key(device, queries, keys):
    given = inputs(1, queries, keys, 1, 1, 32, FP16)
    bias = torch.zeros(queries, keys)
    bias[0], bias[1], bias[2, 1:] = -1e9, -1e30, -1e9
    leaves = [tensor.to(device).requires_grad_() for tensor in (*given.values(), bias)]
    exact = [tensor.detach().double().requires_grad_() for tensor in (*given.values(), bias)]
    q, k, v = (tensor[0, :, 0] for tensor in exact[:3])
    scores = q @ k.T / math.sqrt(32) + exact[3]
    # In FP32, as in PyTorch's own attention, such a bias leaves nothing of the products. Gradients pass all the same.
    scores = scores - scores.detach() + scores.detach().float().double()
    got, expected = ops.attention(*leaves[:3], bias=leaves[3]), (scores.softmax(-1) @ v)[None, :, None]
    assert_near(got, expected, 1.5e-3)
    upstream = noise(*got.shape, dtype=FP16)
    gradients = torch.autograd.grad(got, leaves, upstream.to(device))
    for name, gradient, right in zip("qkvb", gradients, torch.autograd.grad(expected, exact, upstream.double())):
        assert_near(gradient, right, 3e-3, f"the gradient of {name}")


def test_the_backward_pass_keeps_a_large_log_sum_exp_of_more_keys(device):
    q, k, v = moved(inputs(1, 8, 32, 1, 1, 32, FP16), device).values()
    bias = torch.full((8, 32), 900.0, device=device)
    out, lse = ops.attention(q, k, v, bias=bias, return_lse=True)
    upstream = torch.randn_like(out)
    whole = ops.attention_backward(upstream, q, k, v, out, lse, bias=bias)
    half = ops.attention_backward(upstream, q, k[:, :16], v[:, :16], out, lse, bias=bias[:, :16])
    assert_near(half[2], whole[2][:, :16].cpu(), 3e-3)


def test_large_scores_do_not_overflow(fast_device):
    given = inputs(1, 100, 200, 2, 2, 64, FP16)
    out = ops.attention(
        **moved(given, fast_device), scale=40.0, sinks=torch.tensor([1e4, -math.inf], device=fast_device)
    )
    weights = (torch.einsum("qd,kd->qk", given["q"][0, :, 1].double(), given["k"][0, :, 1].double()) * 40).softmax(-1)
    assert not out[0, :, 0].any()
    assert_near(out[0, :, 1], weights @ given["v"][0, :, 1].double(), 2e-3)


@pytest.mark.parametrize("queries", [1, 100])
def test_scores_too_large_to_weigh_are_right_or_not_finite(device, queries):
    q, k, v = inputs(1, queries, 70, 1, 1, 32, FP16).values()
    out = ops.attention(q.to(device), k.to(device), v.to(device), scale=3e9).cpu()
    chosen = v[0, (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(-1)]
    assert (torch.isclose(out[0], chosen, rtol=1e-2, atol=1e-3) | ~out[0].isfinite()).all()


def test_gradients_of_scores_too_large_to_weigh_are_right_or_not_finite(device):
    q, k, v = inputs(1, 8, 40, 2, 2, 32, FP16).values()
    leaf, sinks = v.to(device).requires_grad_(), torch.tensor([1e9, 0.0], device=device)
    out = ops.attention(q.to(device), k.to(device), leaf, scale=1e6, sinks=sinks)
    gradient = torch.autograd.grad(out.sum(), leaf)[0].cpu().float()
    choosers = (q[0, :, 1].double() @ k[0, :, 1].double().T).argmax(-1).bincount(minlength=40)
    assert not gradient[0, :, 0].any()
    assert (torch.isclose(gradient[0, :, 1], choosers[:, None].float(), rtol=1e-2) | gradient[0, :, 1].isnan()).all()


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    given = inputs(2, 200, 200, 2, 2, 64, BF16)
    storage = torch.empty(5 << 30, dtype=BF16, device="cuda")
    far = [
        storage[128 * at :].as_strided(x.shape, ((1 << 31) + 512, 12 << 20, 64, 1))
        for at, x in enumerate(given.values())
    ]
    leaves = [view.copy_(x).detach().requires_grad_() for view, x in zip(far, given.values())]
    near = [x.cuda().requires_grad_() for x in given.values()]
    for tokens in (200, 1):
        got, expected = (ops.attention(q[:, -tokens:], k, v) for q, k, v in (leaves, near))
        assert_near(got, expected.cpu(), 1e-3)
        for gradient, right in zip(torch.autograd.grad(got.sum(), leaves), torch.autograd.grad(expected.sum(), near)):
            assert_near(gradient, right.cpu(), 4e-3)


def test_any_strides(device):
    torch.manual_seed(0)
    fused = noise(70, 2, 3, 2, 33, dtype=BF16).to(device)
    q = fused[:, :, 0, :, 1:].transpose(0, 1)
    k = noise(2, 2, 32, 70, dtype=BF16).to(device).permute(0, 3, 1, 2)
    v = fused[:, :1, 2, :, :32].transpose(0, 1).expand(2, -1, -1, -1)
    expected, _ = exact_attention(q.cpu(), k.cpu(), v.cpu())
    assert_near(ops.attention(q, k, v), expected, 1e-2)


@pytest.mark.parametrize(
    "shape",
    [
        (0, 4, 4, 2, 1, 16),
        (2, 0, 4, 2, 1, 16),
        (2, 4, 0, 2, 1, 16),
        (2, 4, 4, 0, 0, 16),
        (2, 4, 4, 0, 1, 16),
        (1, 4, 4, 1, 1, 0),
    ],
)
def test_empty_problems(device, shape):
    leaves = [x.to(device).requires_grad_() for x in inputs(*shape, BF16).values()]
    out = ops.attention(*leaves, causal=True)
    assert out.shape == leaves[0].shape and not out.any()
    for leaf, gradient in zip(leaves, torch.autograd.grad(out.sum(), leaves)):
        assert gradient.shape == leaf.shape and not gradient.any()


def test_dropout_uses_one_mask_forward_and_backward_and_on_every_device(device):
    given = inputs(2, 70, 140, 2, 1, 32, FP16) | {"dropout": 0.25, "seed": 12345678901234, "causal": True}
    with despina.configure(target=None):
        kept = dropout_mask("cpu", **given)
    check_attention(device, given, kept=kept)


def test_dropout_is_independent_along_every_axis():
    shapes = inputs(2, 256, 256, 2, 2, 16, FP32)
    masks = torch.stack([dropout_mask("cpu", **shapes, dropout=0.3, seed=seed) for seed in (0, 1, 1 << 32)]).double()
    assert abs(masks.mean() - 0.7) < 2e-3
    centred = (masks - 0.7) / math.sqrt(0.21)
    for other in (*(centred.roll(1, axis) for axis in range(5)), centred.roll((1, 1), (3, 4))):
        assert abs((centred * other).mean()) < 5e-3
    assert abs((centred * centred.mT).tril(-1).mean()) < 5e-3
