"""Replays on a card. `tests/runtime/simulated_gpu/replay_scenarios.py` tests the mechanism without one."""

import pytest
import torch

import despina
from despina import ops
from despina.ops.replay import refusals

pytestmark = pytest.mark.gpu


def experts(x, logits, gate_up, down):
    return ops.moe(x, logits, gate_up / 8, down / 8, 2)


CALLS = {
    "linear": (ops.linear, [(3, 40, 256), (192, 256), (192,)]),
    "split along K": (ops.linear, [(4, 8192), (128, 8192)]),
    "4-bit linear": (lambda x, weight: ops.linear(x, ops.quantize(weight, "nvfp4")), [(4, 256), (128, 256)]),
    "layer_norm": (ops.layer_norm, [(50, 256), (256,), (256,)]),
    "attention": (lambda *qkv: ops.attention(*qkv, causal=True), [(2, 200, 4, 64)] * 3),
    "experts": (experts, [(24, 128), (24, 4), (4, 256, 128), (4, 128, 128)]),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_replay_gives_what_the_long_way_gives(name):
    function, shapes = CALLS[name]

    def results(inputs):
        with torch.inference_mode():
            inferred = function(*inputs)
        out = function(*inputs)
        return inferred, out, *torch.autograd.grad(out, inputs, torch.ones_like(out), materialize_grads=True)

    torch.manual_seed(0)
    refusals.clear()
    batches = [[torch.randn(shape).cuda().bfloat16().requires_grad_() for shape in shapes] for _ in range(4)]
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        replayed = [results(inputs) for inputs in batches]
        torch.cuda.synchronize()
    for inputs, found in zip(batches, replayed):
        # This retires every script.
        with despina.configure(strict=False):
            torch.testing.assert_close(found, results(inputs))
    assert name == "experts" or not refusals


def test_a_graph_captures_a_call_that_has_a_script():
    x, weight = torch.randn(2, 64, 64, device="cuda", dtype=torch.bfloat16)
    for _ in range(3):
        ops.linear(x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = ops.linear(x, weight)
    x.normal_()
    graph.replay()
    assert torch.equal(out, ops.linear(x, weight))
