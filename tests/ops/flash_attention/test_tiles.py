"""The tiles fit the smallest and the largest shared memory, and get the schedule that their speed depends on."""

import re

import pytest
import torch

import despina
from despina import ops
from despina.ops.flash_attention import launch


@pytest.fixture
def compiled(monkeypatch):
    """The kernels that attention would launch, which are only compiled."""
    kernels = {}

    class Compiling:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            def compile(*arguments, **keywords):
                kernels[self.kernel.__name__] = self.kernel.warmup(*arguments, grid=grid, **keywords)

            return compile

    steps = "fwd", "bwd_lse", "bwd_preprocess", "bwd_dq", "bwd_dkdv", "bwd_postprocess", "decode"
    for name in (*(f"flash_{step}_kernel" for step in steps), "transpose_values_kernel"):
        monkeypatch.setattr(launch, name, Compiling(getattr(launch, name)))
    return kernels


def train(dim, dtype=torch.bfloat16, tokens=256, **options):
    leaves = [torch.empty(1, tokens, 2, dim, dtype=dtype, requires_grad=True) for _ in range(3)]
    out = ops.attention(*leaves, causal=True, **options)
    torch.autograd.grad(out, leaves, out)


@pytest.mark.parametrize(("dim", "dtype"), [(128, torch.bfloat16), (256, torch.bfloat16), (256, torch.float32)])
@pytest.mark.parametrize("target", ["sm_86", "sm_90", "sm_103", "sm_121"])
def test_the_widest_heads_fit_beside_a_bias_and_a_mask(compiled, target, dim, dtype):
    with despina.configure(target=target, strict=True):
        train(dim, dtype, bias=torch.empty(256, 256), mask=torch.empty(256, 256, dtype=torch.bool))
    assert len(compiled) == 4
    assert all(kernel.metadata.shared <= kernel.variant.target.shared_limit for kernel in compiled.values())


@pytest.mark.parametrize(("dim", "biased"), [(64, False), (72, False), (128, False), (128, True), (256, False)])
def test_hopper_gets_tma_and_overlapping_wgmma(compiled, ptxas, dim, biased):
    with despina.configure(target="sm_90", strict=True):
        train(dim, bias=torch.empty(256, 256, dtype=torch.bfloat16) if biased else None)
        assert all(kernel.asm["cubin"] and "C75" not in kernel.assembly.log for kernel in compiled.values())
        compiled.pop("flash_bwd_lse_kernel", None)
        for kernel in compiled.values():
            assert "cp.async.bulk.tensor" in kernel.asm["ptx"] and "cp.async.c" not in kernel.asm["ptx"]
            assert "wgmma.wait_group.sync.aligned 1" in kernel.asm["ptx"]


def test_hopper_sums_dq_by_tma_unless_results_must_repeat(compiled, ptxas):
    with despina.configure(target="sm_90", strict=True):
        train(128, tokens=1024)
        fused = compiled["flash_bwd_dkdv_kernel"]
        assert "flash_bwd_dq_kernel" not in compiled and "cp.reduce.async.bulk" in fused.asm["ptx"]
        assert fused.asm["cubin"] and "C75" not in fused.assembly.log and fused.n_spills <= 4
        torch.use_deterministic_algorithms(True)
        try:
            train(128, tokens=1024)
        finally:
            torch.use_deterministic_algorithms(False)
        assert "flash_bwd_dq_kernel" in compiled and "cp.reduce" not in compiled["flash_bwd_dkdv_kernel"].asm["ptx"]


def test_hopper_overlaps_two_fp8_products(compiled, ptxas):
    x = ops.quantize(torch.ones(1, 256, 2, 128, dtype=torch.bfloat16), "fp8", layout="plain")
    with despina.configure(target="sm_90", strict=True):
        ops.attention(x, x, x, causal=True)
        kernel = compiled["flash_fwd_kernel"]
        assert kernel.asm["cubin"] and "C75" not in kernel.assembly.log and not kernel.n_spills
        assert set(re.findall(r"wgmma\.mma_async\S*\.f32\.(\w+)", kernel.asm["ptx"])) == {"e4m3"}
        assert "wgmma.wait_group.sync.aligned 1" in kernel.asm["ptx"]
