"""Products and experts under autograd, `torch.compile` and CUDA graphs."""

import pytest
import torch

from despina import ops

from .reference import FP32, assert_near, exact_matmul, exact_moe, integers, noise, operand
from .test_features import INTERLEAVED, shift_by_place


def assert_gradients(function, formula, *tensors):
    results = []
    for compute in (function, formula):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        out = compute(*leaves)
        out.backward(torch.linspace(-1, 1, out.numel()).sin().view(out.shape).to(out))
        results.append([out, *(leaf.grad for leaf in leaves)])
    for got, wanted in zip(*results):
        assert_near(got, wanted.cpu().double(), 1e-5)


def floats(device, *shapes):
    return [noise(*shape, dtype=FP32, device=device) for shape in shapes]


@pytest.mark.parametrize(
    ("a", "b", "bias"),
    [
        ((2, 5, 16), (16, 8), (8,)),
        ((16,), (16, 8), (8,)),
        ((2, 1, 5, 16), (3, 16, 8), (2, 3, 8)),
        ((16,), (3, 16, 8), (8,)),
    ],
)
def test_gradients(fast_device, a, b, bias):
    assert_gradients(ops.matmul, exact_matmul, *floats(fast_device, a, b, bias))


@pytest.mark.parametrize("activation", [None, "gelu", INTERLEAVED])
def test_gradients_through_every_option(fast_device, activation):
    gather, scatter = integers([3, 0, -1, 3, 4, 1, 2], fast_device), integers([5, 0, 2, -1, 7, 1, 3], fast_device)
    options = {"ragged_m": integers([1, 4, 4, 6], fast_device), "gather": gather, "scatter": scatter, "out_rows": 8}

    def through(matmul):
        return lambda x, weights, bias, gammas, residual: matmul(
            x, weights.mT, bias, gammas=gammas, residual=residual, activation=activation, **options
        )

    shapes = (5, 16), (3, 8, 16), (3, 8), (7,), (8, 4 if activation is INTERLEAVED else 8)
    assert_gradients(through(ops.matmul), through(exact_matmul), *floats(fast_device, *shapes))


def test_gradients_of_a_ragged_depth(fast_device):
    def through(matmul):
        return lambda *tensors: matmul(*tensors, ragged_k=integers([1, 9, 9, 18], fast_device))

    assert_gradients(through(ops.matmul), through(exact_matmul), *floats(fast_device, (5, 20), (20, 8), (3, 8)))


def test_gradient_through_a_quantised_weight(fast_device):
    weight = operand("nvfp4", 32, 64, device=fast_device)
    assert_gradients(
        lambda x: ops.linear(x, weight), lambda x: exact_matmul(x, weight.mT), *floats(fast_device, (5, 64))
    )


def test_gradients_of_experts(device):
    def through(moe):
        return lambda x, logits, up, down, first, second: moe(
            x, logits, up, down, 2, gate_up_bias=first, down_bias=second
        )

    shapes = (6, 16), (6, 4), (4, 32, 16), (4, 16, 16), (4, 32), (4, 16)
    assert_gradients(through(ops.moe), through(exact_moe), *floats(device, *shapes))


def test_gradient_of_a_softmax_over_all_experts(device):
    def formula(logits):
        return logits.double().softmax(-1).topk(3).values

    assert_gradients(lambda logits: ops.route(logits, 3, renormalize=False)[1], formula, *floats(device, (5, 12)))


def test_an_epilogue_has_no_gradient():
    x = torch.ones(9, 8, requires_grad=True)
    out = ops.matmul(x, torch.ones(8, 24), epilogue=shift_by_place, epilogue_args=[torch.ones(9, 24)])
    with pytest.raises(ops.OperandError, match="has no gradient"):
        out.sum().backward()


def block(device):
    gate_up, down = operand("mxfp4", 4, 64, 64, device=device), operand("int4", 4, 64, 32, device=device)
    router, head, table = (
        noise(4, 64, device=device),
        operand("nvfp4", 24, 64, device=device),
        torch.randn(16, 24).to(device),
    )

    def run(x):
        mixed = ops.moe(x, ops.linear(x, router), gate_up, down, 2, residual=x)
        packed = ops.linear(mixed, gate_up[0], activation="gelu", out_format="mxfp8", constraints={"split_k": 2})
        return ops.linear(packed, head, epilogue=shift_by_place, epilogue_args=[table])

    return run


def test_compiles_to_one_graph(device):
    run = block(device)
    compiled = torch.compile(run, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (3, 5):
        x = noise(tokens, 64, device=device)
        torch.testing.assert_close(compiled(x), run(x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiles_under_the_alias(python, device, tmp_path):
    (tmp_path / "script.py").write_text(f"""
import torch, triton
from despina import ops
assert "despina" in triton.__file__
x, weight = torch.randn(5, 64, device="{device}"), ops.quantize(torch.randn(32, 64, device="{device}"), "mxfp4")
run = lambda x: ops.linear(x.sin(), weight).cos()
compiled = torch.compile(run, fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager")
print((compiled(x) - (x.sin().double() @ weight.dequantize(torch.float64).T).cos()).abs().max().item())
""")
    assert float(python("-m", "despina", "run", tmp_path / "script.py").stdout) < 1e-4


def test_compiles_with_gradients(fast_device):
    compiled = torch.compile(ops.moe, fullgraph=True, backend="aot_eager")
    tensors = floats(fast_device, (6, 16), (6, 4), (4, 32, 16), (4, 16, 16))
    assert_gradients(lambda *given: compiled(*given, 2), lambda *given: exact_moe(*given, 2), *tensors)


@pytest.mark.gpu
def test_cuda_graph():
    run, x, graph = block("cuda"), noise(5, 64, device="cuda"), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        out = run(x)
    for _ in range(3):
        x.copy_(noise(5, 64))
        graph.replay()
        assert torch.equal(out, run(x))
