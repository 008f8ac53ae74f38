"""Run by `test_alias.py` under `despina run`.

Inductor can emit Triton for CPU tensors, through the same compile and launch calls that it uses for a GPU.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._inductor import config
from triton.language.extra.libdevice import tanh

import despina

SCALE: tl.constexpr = tl.constexpr(2.0)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The names of the kernels that are launched."""
    names = []
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda launch: names.append(launch.get()["name"]))
    settings = {"cpu_backend": "triton", "compile_threads": 1, "triton.autotune_pointwise": False}
    with config.patch(settings), despina.configure(target=os.environ["SCENARIO_TARGET"]):
        yield names


def test_a_compiled_model_trains_as_an_eager_one(launches):
    torch.manual_seed(0)
    eager = torch.nn.Sequential(torch.nn.Embedding(20, 32), torch.nn.LayerNorm(32), torch.nn.GELU())
    twin, tokens = copy.deepcopy(eager), torch.randint(20, (12,))

    def loss(model):
        return F.cross_entropy(model(tokens), tokens)

    found, expected = torch.compile(loss, fullgraph=True)(twin), loss(eager)
    (found + expected).backward()
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*([item.grad for item in model.parameters()] for model in (twin, eager)))
    assert any(name.startswith("triton_") for name in launches)


@triton.jit
def scaled_tanh_kernel(x, out, count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, SCALE * tanh(tl.load(x + offsets, mask=offsets < count)), mask=offsets < count)


@torch.library.triton_op("scenarios::scaled_tanh", mutates_args=())
def scaled_tanh(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    torch.library.wrap_triton(scaled_tanh_kernel)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), 64)
    return out


def test_a_triton_op_runs_eagerly_and_compiled(launches):
    x = torch.randn(100)
    for function in (scaled_tanh, torch.compile(scaled_tanh, fullgraph=True, dynamic=True)):
        launches.clear()
        torch.testing.assert_close(function(x), 2 * x.tanh())
        assert "scaled_tanh_kernel" in launches


def test_dynamo_traces_a_plain_launch(launches):
    @torch.compile(fullgraph=True)
    def function(x):
        out = torch.empty_like(x)
        block = triton.next_power_of_2(x.numel())
        scaled_tanh_kernel[(triton.cdiv(x.numel(), block),)](x, out, x.numel(), BLOCK=block, num_warps=2)
        return out + x

    x = torch.randn(100)
    torch.testing.assert_close(function(x), 2 * x.tanh() + x)
    assert "scaled_tanh_kernel" in launches


def test_pytorch_learns_which_arguments_a_kernel_writes():
    from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, kernel_side_table

    kernel, constants = (
        kernel_side_table.add_kernel(scaled_tanh_kernel),
        kernel_side_table.add_constant_args({"BLOCK": 8}),
    )
    assert get_mutated_tensors(kernel, constants, {"x": torch.ones(8), "out": torch.ones(8), "count": 8}, {}) == ["out"]


def test_launching_from_compiled_code_is_refused():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with pytest.raises(despina.DespinaError, match="AOTInductor"):
        CachingAutotuner.save_gpu_kernel(None, 0, None)
