"""The tiles fit the smallest and the largest shared memory, and get the schedule that their speed depends on."""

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

    for step in ("fwd", "bwd_lse", "bwd_dq", "bwd_dkdv", "decode"):
        name = f"flash_{step}_kernel"
        monkeypatch.setattr(launch, name, Compiling(getattr(launch, name)))
    return kernels


def train(dim, dtype=torch.bfloat16, **options):
    leaves = [torch.empty(1, 256, 2, dim, dtype=dtype, requires_grad=True) for _ in range(3)]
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
