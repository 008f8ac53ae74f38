"""Attention under torch.compile, CUDA graphs and checkpointing, its memory, and what it refuses."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from despina import ops

from .reference import assert_near, inputs, integers, noise

BF16 = torch.bfloat16


def leaves_on(device, given):
    return [x.to(device).requires_grad_() for x in given.values()]


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_as_one_graph_with_its_gradients(fast_device, dynamic):
    def model(q, k, v, bias, sinks, lengths):
        options = {"causal": True, "window": (20, None), "dropout": 0.1, "seed": 3, "softcap": 9.0}
        return ops.attention(q, k, v, bias=bias, sinks=sinks, key_lengths=lengths, **options) * 2

    leaves = leaves_on(
        fast_device, inputs(2, 80, 96, 4, 2, 32, BF16) | {"bias": noise(2, 4, 80, 96), "sinks": noise(4)}
    )
    lengths = integers(96, 50).to(fast_device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    got, expected = (
        (out, *torch.autograd.grad(out.sum(), leaves)) for out in (f(*leaves, lengths) for f in (compiled, model))
    )
    assert all(map(torch.equal, got, expected))


def decoding_step(q, k, v, k_cache, v_cache, table, lengths):
    ops.append_to_cache(k, v, k_cache, v_cache, table, lengths, k_scale=0.5)
    lengths += 1
    return ops.paged_attention(q, k_cache, v_cache, table, lengths, k_scale=0.5)


def decoding_state(device):
    new = inputs(2, 1, 1, 4, 2, 64, BF16).values()
    caches = [noise(64, 32, 2, 64).to(torch.float8_e4m3fn) for _ in range(2)]
    return [x.to(device) for x in (*new, *caches, torch.randperm(64).view(2, 32), integers(1000, 30))]


def test_a_decoding_step_compiles_as_one_graph(fast_device):
    compiled = torch.compile(decoding_step, fullgraph=True, backend="aot_eager")
    ours, eager = decoding_state(fast_device), decoding_state(fast_device)
    assert torch.equal(compiled(*ours), decoding_step(*eager))
    assert all(torch.equal(left.float(), right.float()) for left, right in zip(ours, eager))


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


@pytest.mark.gpu
def test_a_captured_decoding_step_follows_the_lengths():
    ours, eager = decoding_state("cuda"), decoding_state("cuda")
    graph, out = captured(lambda: decoding_step(*ours))
    decoding_step(*eager)
    for _ in range(5):
        graph.replay()
        assert torch.equal(out, decoding_step(*eager))


@pytest.mark.gpu
def test_each_replay_drops_other_weights_and_differentiates_with_them():
    q, k, v = inputs(1, 128, 64, 2, 2, 64, BF16).values()
    q, k, v = q.cuda(), k.cuda(), torch.eye(64, dtype=BF16, device="cuda")[None, :, None].repeat(1, 1, 2, 1)

    def step():
        values = v.detach().requires_grad_()
        weights = ops.attention(q, k, values, dropout=0.5)
        return weights.detach(), torch.autograd.grad(weights.sum(), values)[0]

    graph, (weights, gradient) = captured(step)
    seen = []
    for _ in range(2):
        graph.replay()
        seen.append(weights.clone())
        assert_near(gradient[0, :, :, 0].T, weights[0].double().sum(0).cpu(), 1e-2)
    assert not torch.equal(*seen)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(fast_device, reentrant):
    def block(q, k, v):
        return ops.attention(q, k, v, dropout=0.5).square()

    gradients = []
    for run in (block, lambda *leaves: checkpoint(block, *leaves, use_reentrant=reentrant)):
        leaves = leaves_on(fast_device, inputs(1, 80, 80, 2, 2, 32, BF16))
        run(*leaves).sum().backward()
        gradients.append([leaf.grad for leaf in leaves])
    assert all(map(torch.equal, *gradients))
    assert not torch.equal(block(*leaves), block(*leaves))


def test_autocast_sets_the_dtype_and_nothing_else(fast_device):
    q, k, v = leaves_on(fast_device, inputs(1, 80, 80, 2, 2, 32, BF16))
    expected = ops.attention(q, k, v)
    with torch.autocast(fast_device, BF16):
        got = ops.attention(q.float(), k.float(), v)
        assert torch.equal(got, expected)
        gradient = torch.autograd.grad(got.sum(), q)[0]
    assert torch.equal(gradient, torch.autograd.grad(expected.sum(), q)[0])


def test_the_backward_pass_can_be_called_alone(fast_device):
    leaves = leaves_on(fast_device, inputs(1, 80, 80, 2, 1, 32, BF16) | {"bias": noise(2, 80, 80)})
    options = {"bias": leaves[3], "causal": True}
    out, lse = ops.attention(*leaves[:3], **options, return_lse=True)
    upstream = torch.randn_like(out)
    *gradients, of_sinks = ops.attention_backward(upstream, *leaves[:3], out, lse, **options)
    assert of_sinks is None and all(map(torch.equal, gradients, torch.autograd.grad(out, leaves, upstream)))


class LargestTensor(TorchDispatchMode):
    """Also looks inside Despina's operators."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "despina":
            with self:
                return function.redispatch(torch._C._dispatch_keys(args[0]) & BACKENDS, *args)
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, *(getattr(x, "numel", int)() for x in tree_leaves(result)), 0)
        return result


BACKENDS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU) | torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)


def test_no_tensor_grows_with_the_square_of_the_tokens(fast_device):
    tokens = 4096
    leaves = leaves_on(fast_device, inputs(1, tokens, tokens, 1, 1, 16, BF16) | {"bias": noise(tokens)})
    with LargestTensor() as largest:
        torch.autograd.grad(ops.attention(*leaves[:3], bias=leaves[3], causal=True).sum(), leaves)
    assert tokens * 16 <= largest.elements <= tokens * 512


REFUSALS = [
    ({"q": noise(2, 8, 16)}, r"`q` has shape \[2, 8, 16\], and must be \[batch, tokens, heads, dim\]"),
    ({"k": noise(2, 9, 2, 16, dtype=BF16)}, "`k` has dtype torch.bfloat16 and `q` has torch.float32"),
    ({"k": noise(2, 9, 2, 8)}, "`k` has heads of size 8 and `q` of 16"),
    ({"k": noise(1, 9, 2, 16)}, r"`k` has shape \[1, 9, 2, 16\]"),
    ({"v": noise(2, 7, 2, 16)}, r"`v` has shape \[2, 7, 2, 16\]"),
    ({"v": noise(2, 9, 2, 300)}, "the most is 256"),
    ({"v": torch.empty(2, 9, 2, 16, device="meta")}, "`v` is on meta"),
    ({"q": noise(2, 8, 3, 16)}, "3 heads, which is no multiple of the 2"),
    ({"bias": noise(2, 8, 9)}, r"must broadcast to \[batch, heads, queries, keys\], here \[2, 4, 8, 9\]"),
    ({"bias": noise(8, 9) > 0}, "pass it as `mask`"),
    ({"mask": noise(8, 9)}, "`mask` has dtype torch.float32"),
    ({"window": 4}, r"must be \(left, right\)"),
    ({"causal": "top_left"}, "must be True or False"),
    ({"align": "left"}, "`align` is 'left'"),
    ({"dropout": 1.0}, "`dropout` is 1.0"),
    ({"softcap": 0.0}, "`softcap` is 0.0"),
    ({"scale": math.nan}, "`scale` is nan"),
    ({"sinks": noise(2)}, r"`sinks` has shape \[2\]"),
    ({"alibi_slopes": noise(4).requires_grad_()}, "get no gradient"),
    ({"query_offsets": integers(0, 8)}, "need both"),
    ({"key_lengths": integers(1, 2, 3)}, r"`key_lengths` has shape \[3\]"),
    ({"key_lengths": integers(1, 10)}, "sequence 1 has a key length of 10, and room for 0 to 9"),
]


@pytest.mark.parametrize(("wrong", "message"), REFUSALS)
def test_a_wrong_argument_is_named(wrong, message):
    with pytest.raises(ops.OperandError, match=message):
        ops.attention(**inputs(2, 8, 9, 4, 2, 16, torch.float32) | wrong)


def test_a_wrong_cache_argument_is_named():
    q, cache, table, lengths = noise(2, 1, 2, 8), noise(5, 4, 1, 8), integers(0, 1, 2, 5).view(2, 2), integers(8, 8)
    for message, call in {
        "gives sequence 1 page 5, and the cache has 5": lambda: ops.paged_attention(q, cache, cache, table, lengths),
        "`block_table` has shape": lambda: ops.paged_attention(q, cache, cache, table[:1], lengths),
        "where there is no `block_table`": lambda: ops.paged_attention(q, cache, cache, None, lengths),
        "`v_cache` has dtype": lambda: ops.paged_attention(q, cache, cache.half(), table, lengths),
        "`k_scale` dequantises": lambda: ops.paged_attention(q, cache, cache, table, lengths, k_scale=2.0),
        "`splits` is 0": lambda: ops.paged_attention(q, cache, cache, table, lengths, splits=0),
        "give either `slots`": lambda: ops.append_to_cache(q, q, cache, cache),
        "the heads and dim of `k_cache`": lambda: ops.append_to_cache(q, q, cache, cache, table, lengths),
    }.items():
        with pytest.raises(ops.OperandError, match=message):
            call()
