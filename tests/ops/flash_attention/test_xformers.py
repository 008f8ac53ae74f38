"""`ops.memory_efficient_attention` against PyTorch's attention, with masks that are written out here."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from despina import ops
from despina.ops import attn_bias

from .reference import assert_near, inputs, noise


def blocks():
    return attn_bias.BlockDiagonalMask.from_seqlens([1, 2], [2, 4], device="cpu")


# Each picture has a word for each of three queries, with an x for each of six keys that it sees.
MASKS = {
    "x..... xx.... xxx...": attn_bias.LowerTriangularMask,
    "xxxx.. xxxxx. xxxxxx": attn_bias.LowerTriangularFromBottomRightMask,
    "..xx.. ...xx. ....xx": lambda: attn_bias.LowerTriangularFromBottomRightMask().make_local_attention(2),
    "..xxx. ...xxx ....xx": lambda: attn_bias.LocalAttentionFromBottomRightMask(window_left=1, window_right=1),
    "xx.... ..xxxx ..xxxx": blocks,
    "x..... ..x... ..xx..": lambda: blocks().make_causal(),
    "xx.... ..xxx. ..xxxx": lambda: blocks().make_causal_from_bottomright(),
    "x..... ..x... ...x..": lambda: blocks().make_local_attention(1),
    "xx.... ...xx. ....xx": lambda: blocks().make_local_attention_from_bottomright(2),
    "xxx... ...xx. ...xx.": lambda: attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 2], 3, [3, 2]),
    "xx.... ...x.. ...xx.": lambda: attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [1, 2], 3, [2, 2]
    ),
}


def library(q, k, v, bias=None, **options):
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    bias = None if bias is None else bias.double()
    return scaled_dot_product_attention(q, k, v, bias, **options).transpose(1, 2)


@pytest.mark.parametrize("picture", MASKS)
def test_each_mask(fast_device, picture):
    dense = torch.tensor([[0 if mark == "x" else -math.inf for mark in row] for row in picture.split()])
    mask, (q, k, v) = MASKS[picture](), inputs(1, 3, 6, 2, 2, 16, torch.float16).values()
    assert torch.equal(mask.materialize((1, 2, 3, 6)), dense.expand(1, 2, 3, 6))
    out = ops.memory_efficient_attention(*(x.to(fast_device) for x in (q, k, v)), mask.to(fast_device), scale=0.5)
    assert_near(out, library(q, k, v, dense, scale=0.5), 2e-3)


def test_a_causal_mask_with_a_tensor_compiles():
    (q, k, v), bias = inputs(2, 5, 5, 2, 2, 8, torch.float32).values(), noise(2, 2, 5, 5)
    compiled = torch.compile(ops.memory_efficient_attention, fullgraph=True, backend="eager")
    out = compiled(q, k, v, ops.LowerTriangularMask().add_bias(bias))
    assert_near(out, library(q, k, v, bias + torch.full((5, 5), -math.inf).triu(1)), 1e-5)


def test_three_axes_are_one_head():
    (q, k, v), bias = inputs(2, 5, 7, 1, 1, 8, torch.float32).values(), noise(2, 5, 7)
    out = ops.memory_efficient_attention(q[:, :, 0], k[:, :, 0], v[:, :, 0], bias)
    assert_near(out, library(q, k, v, bias[:, None])[:, :, 0], 1e-5)


def test_five_axes_are_groups_of_heads_with_expanded_keys():
    q, k, v = (x.requires_grad_() for x in inputs(2, 5, 7, 6, 2, 8, torch.float32).values())
    bias = noise(2, 2, 3, 5, 7)
    expanded = [x[:, :, :, None].expand(-1, -1, -1, 3, -1) for x in (k, v)]
    out = ops.memory_efficient_attention(q.unflatten(2, (2, 3)), *expanded, bias)
    expected = library(q, k, v, bias.flatten(1, 2), enable_gqa=True).unflatten(2, (2, 3))
    assert_near(out, expected, 1e-5)
    assert_near(*(torch.autograd.grad(x.square().sum(), k)[0] for x in (out, expected)), 1e-5)


def test_a_list_of_tensors_is_packed_and_split_again():
    tensors = [noise(2, 3, 2, 8), noise(1, 5, 2, 8)]
    mask, x = ops.BlockDiagonalMask.from_tensor_list(tensors)
    for out, tensor in zip(mask.split(ops.memory_efficient_attention(x, x, x, mask)), tensors, strict=True):
        assert_near(out, library(tensor, tensor, tensor), 1e-5)
    with pytest.raises(ops.OperandError, match="describes 11 queries and 11 keys, but there are 10 and 11"):
        ops.memory_efficient_attention(x[:, 1:], x, x, mask)
