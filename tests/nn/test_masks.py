"""Masks and `cu_seqlens` mean what they mean in TransformerEngine. Each sequence is compared with itself, alone."""

import itertools

import pytest
import torch

from despina import nn
from despina.ops import OperandError

TOLERANCE = 3e-3
PADDING_TYPES = ("padding", "padding_causal", "padding_causal_bottom_right")


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def without_padding(mask_type):
    return mask_type.removeprefix("padding").removeprefix("_") or "no_mask"


def transformer(format, **options):
    torch.manual_seed(0)
    init = {"init_method": lambda weight: torch.nn.init.normal_(weight, std=0.2)}
    return nn.TransformerLayer(32, 16, 2, attn_input_format=format, **init, **options).eval()


@pytest.mark.parametrize("format", ["sbhd", "bshd"])
@pytest.mark.parametrize("mask_type", ["no_mask", "causal", "causal_bottom_right"])
def test_other_types_read_no_mask_and_no_lengths(device, agree, format, mask_type):
    layer = transformer(format, layer_type="decoder", self_attn_mask_type=mask_type, enc_dec_attn_mask_type=mask_type)
    x, memory = torch.randn(2, 3, 3, 32)
    lengths = {"cu_seqlens_q": cumulative([1, 2, 3]), "cu_seqlens_kv": cumulative([2, 2, 1])}
    # transformers passes a boolean mask in which True attends, or an additive one.
    for mask in (torch.ones(3, 1, 3, 3).tril().bool(), torch.randn(3, 1, 3, 3)):
        got = layer(x, mask, encoder_output=memory, enc_dec_attn_mask=mask, **lengths)
        agree(got, layer(x, encoder_output=memory))


@pytest.mark.parametrize("mask_type", PADDING_TYPES)
@pytest.mark.parametrize("layer_type", ["encoder", "decoder"])
@pytest.mark.parametrize("form", ["thd", "thd with gaps", "lengths", "masks", "query lengths and key mask"])
def test_a_batch_equals_its_sequences(device, agree, mask_type, layer_type, form):
    queries, keys, is_decoder = [4, 1, 3], [5, 2, 6], layer_type == "decoder"
    x, memory, angles = torch.randn(3, 4, 32), torch.randn(3, 6, 32), nn.RotaryPositionEmbedding(16)(6)
    real_queries, real_keys = (torch.arange(max(n)) < torch.tensor(n)[:, None] for n in (queries, keys))

    def run(format, mask_type, x, memory, **options):
        types = {"self_attn_mask_type": mask_type, "enc_dec_attn_mask_type": mask_type}
        layer = transformer(format, layer_type=layer_type, **types)
        return layer(x, encoder_output=memory if is_decoder else None, rotary_pos_emb=angles, **options)

    alone = [
        run("bshd", without_padding(mask_type), x[None, i, : queries[i]], memory[None, i, : keys[i]])[0]
        for i in range(3)
    ]
    # An encoder has no use for the keys' lengths, which need not be the queries'.
    lengths = {"cu_seqlens_q": cumulative(queries), "cu_seqlens_kv": cumulative(keys)}
    masks = ~real_queries[:, None, None], ~real_keys[:, None, None]
    if form == "thd":
        # Tokens after the last sequence are padding, and a mask is not read.
        packed = torch.cat((x[real_queries], torch.randn(7, 32)))
        got = run("thd", mask_type, packed, memory[real_keys], attention_mask=masks[0], **lengths)[: sum(queries)]
    elif form == "thd with gaps":
        starts = {"cu_seqlens_q_padded": cumulative([4] * 3), "cu_seqlens_kv_padded": cumulative([6] * 3)}
        got = run("thd", mask_type, x.flatten(0, 1), memory.flatten(0, 1), **lengths, **starts)[real_queries.flatten()]
    elif form == "lengths":
        got = run("sbhd", mask_type, x.transpose(0, 1), memory.transpose(0, 1), **lengths).transpose(0, 1)[real_queries]
    elif form == "masks":
        got = run("bshd", mask_type, x, memory, attention_mask=masks[0], enc_dec_attn_mask=masks)[real_queries]
    else:
        unread = torch.zeros_like(masks[0])
        options = {"cu_seqlens_q": lengths["cu_seqlens_q"], "enc_dec_attn_mask": (unread, masks[1])}
        got = run("bshd", mask_type, x, memory, attention_mask=unread, **options)[real_queries]
    agree(got, torch.cat(alone), TOLERANCE)


@pytest.mark.parametrize(
    ("mask_type", "options"),
    [
        ("padding", {}),
        ("padding", {"window_size": (1, 1)}),
        ("padding", {"core_attention_bias_type": "alibi"}),
        ("padding_causal_bottom_right", {}),
        ("padding_causal_bottom_right", {"core_attention_bias_type": "post_scale_bias"}),
    ],
)
def test_padding_may_lie_anywhere(device, step, agree, mask_type, options):
    layer, bias = nn.DotProductAttention(2, 16, qkv_format="bshd"), torch.randn(1, 2, 4, 6)
    real_queries = torch.tensor([[0, 0, 1, 1], [1, 0, 1, 1]]).bool()
    real_keys = torch.tensor([[0, 1, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0]]).bool()

    def attend(q, k, v, bias, mask_type, mask=None):
        has_bias = options.get("core_attention_bias_type") == "post_scale_bias"
        return layer(q, k, v, mask, attn_mask_type=mask_type, core_attention_bias=bias if has_bias else None, **options)

    def together(x):
        masks = ~real_queries[:, None, None], ~real_keys[:, None, None]
        return attend(x[0, :, :4], x[1], x[2], bias, mask_type, masks)

    def alone(x):
        out = x.new_zeros(2, 4, 32)
        for i, (rows, columns) in enumerate(zip(real_queries, real_keys)):
            inputs = x[0, i, :4][None, rows], x[1, i][None, columns], x[2, i][None, columns]
            out[i, rows] = attend(*inputs, bias[:, :, rows][..., columns], without_padding(mask_type))[0]
        return out

    x = torch.randn(3, 2, 6, 2, 16)
    agree(step(layer, x, call=together), step(layer, x, call=alone), TOLERANCE)


def test_a_mask_type_may_be_assigned(device, agree):
    layer, x = transformer("bshd"), torch.randn(2, 5, 32)
    layer.self_attn_mask_type, layer.window_size = "no_mask", (1, 2)
    agree(layer(x), transformer("bshd", self_attn_mask_type="no_mask", window_size=(1, 2))(x))


def test_lengths_for_another_batch_are_refused(device):
    layer = transformer("bshd", self_attn_mask_type="padding")
    with pytest.raises(OperandError, match=r"batch \+ 1"):
        layer(torch.randn(3, 4, 32), cu_seqlens_q=cumulative([2]))
