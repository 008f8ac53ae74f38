"""Plans fit every target, keep their constraints, and explain themselves."""

import itertools
from unittest import mock

import pytest
import torch

import despina
from despina import ops
from despina.core.errors import OutOfResources
from despina.core.targets import TARGETS
from despina.ops.gemm import launch
from despina.runtime.gpu import assembler

from .reference import BF16, FP16, assert_right, integers, noise, operand
from .test_features import INTERLEAVED


def described(format, *shape, layout="plain"):
    values = torch.empty(shape, dtype=BF16, device="meta")
    return values if format == "dense" else ops.quantize(values, format, layout=layout)


def indices(count):
    return torch.empty(count, dtype=torch.int32, device="meta")


def problems(target):
    layout = "swizzled" if TARGETS[target].has("tcgen05") else "fragments"
    yield described("dense", 4096, 4096), described("dense", 4096, 4096).mT, {}
    yield described("fp8", 2048, 4096), described("fp8", 4096, 4096).mT, {}
    yield described("dense", 1, 4096), described("nvfp4", 4096, 4096, layout=layout).mT, {}
    yield described("nvfp4", 2048, 4096), described("nvfp4", 4096, 4096, layout="swizzled").mT, {}
    yield described("dense", 1, 4096), described("mxfp4", 14336, 4096, layout=layout).mT, {"activation": "swiglu"}
    experts = {"gather": indices(8192), "ragged_m": indices(33), "activation": INTERLEAVED}
    yield described("dense", 2048, 2880), described("mxfp4", 32, 5760, 2880, layout=layout).mT, experts


def test_default_plans_fit_and_assemble_without_spills(simulated_target, ptxas, monkeypatch):
    lowered, lower = {}, launch.lower_launch

    def record(*arguments, **options):
        kernel = lower(*arguments, **options)
        lowered[kernel.ledger] = kernel
        return kernel

    monkeypatch.setattr(launch, "lower_launch", record)
    monkeypatch.setattr(launch, "_plans", {})
    target = TARGETS[simulated_target]
    for a, b, options in problems(simulated_target):
        plan = ops.plan(a, b, target=simulated_target, **options)
        assert plan.shared_bytes <= target.shared_limit and plan.tensor_columns <= 512
        assembly = assembler.assemble(lowered[plan.ledger].ptx, target.arch, despina.core.settings.current())
        assert not assembly.performance_messages and assembly.spilled_bytes[0] < 200, plan.explain()


@pytest.mark.parametrize("target", ["sm_100", "sm_103"])
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("kind", ["ragged", "scatter and gammas", "ragged k"])
def test_nvfp4_activations_on_datacentre_blackwell(target, dtype, kind):
    torch.manual_seed(0)
    with despina.configure(target=target):
        x = operand("nvfp4", 256, 128, dtype=dtype, layout="swizzled")
        weights, options = noise(2, 128, 256, dtype=dtype), {"ragged_m": integers([0, 100, 256], "cpu")}
        if kind == "ragged k":
            weights, options = weights[0], {"ragged_k": integers([0, 50, 128], "cpu")}
        if kind != "ragged":
            options |= {"scatter": torch.randperm(256), "gammas": noise(256)}
        for constraints in ({"persistent": True}, {"persistent": True, "block_n": 256}):
            plan = ops.plan(x, weights, constraints=constraints, **options)
            assert plan.persistent and 0 < plan.tensor_columns <= 512
            assert plan.block_n == constraints.get("block_n", plan.block_n)
        assert_right(x, weights, constraints=constraints, **options)


@pytest.mark.parametrize("target", ["sm_89", "sm_100"])
def test_a_constraint_is_kept_or_refused_with_the_ledger(target):
    outcomes = set()
    for block_n, stages in itertools.product((64, 256), (2, 3, 9, 100)):
        constraints = {"block_m": 16, "block_n": block_n, "block_k": 64, "parts": 1, "warps": 8, "stages": stages}
        try:
            plan = ops.plan(
                described("dense", 512, 4096), described("dense", 4096, 4096), target=target, constraints=constraints
            )
        except OutOfResources as error:
            assert error.required > error.limit and "ring of" in str(error) and str(constraints) in str(error)
            outcomes.add("refused")
        else:
            assert (plan.block_n, plan.block_k, plan.stages) == (block_n, 64, stages)
            outcomes.add("kept")
    assert outcomes == {"kept", "refused"}


def test_a_tile_that_the_kernel_cannot_have_is_refused_with_the_rule():
    weight = described("mxfp4", 256, 256, layout="fragments")
    with pytest.raises(ops.OperandError, match="block_k is a power of two from 64"):
        ops.plan(described("dense", 8, 256), weight.mT, target="sm_90", constraints={"block_k": 32})


def test_a_plan_explains_itself():
    weight = described("int4", 2048, 16384, layout="fragments")
    plan = ops.plan(described("dense", 1, 16384), weight.mT, target="sm_90")
    assert plan.split_k > 1 and plan.swapped
    assert all(words in plan.explain() for words in ("dense x int4", "132 SMs", "fixed order", "ring of"))
    assert ops.plan(described("dense", 1, 16384), weight.mT, target="sm_90", sms=4).split_k == 1


def test_a_quantised_result_has_tiles_of_whole_blocks():
    a, b = described("dense", 16, 256), described("dense", 256, 512)
    assert ops.plan(a, b, target="sm_90").block_n < 128
    assert ops.plan(a, b, target="sm_90", out_format="fp8_block", activation=INTERLEAVED).block_n == 256


def test_planning_needs_a_target():
    with pytest.raises(ops.OperandError, match='target="sm_90"'):
        ops.plan(torch.ones(4, 4), torch.ones(4, 4))


def test_a_four_bit_weight_goes_from_tma_to_the_tensor_cores_within_each_thread():
    x, weight = noise(16, 512), operand("nvfp4", 128, 512, layout="fragments")
    with despina.configure(target="sm_90"), mock.patch.object(launch, "lower_launch", wraps=launch.lower_launch) as spy:
        plan = ops.plan(x, weight.mT, constraints={"split_k": 1, "block_n": 64, "block_k": 128, "stages": 3})
    ptx = launch.lower_launch(*spy.call_args.args, **spy.call_args.kwargs).ptx
    assert not plan.notes and all("ring" in entry.owner or "mbarriers" in entry.owner for entry in plan.ledger)
    assert "prmt" not in ptx[: ptx.index("wgmma.mma_async")] and "lop3" in ptx and "ld.shared.v4.b32" in ptx


def test_two_accumulators_leave_by_tma_as_one_tile():
    a, b = described("fp8", 4096, 4096), described("fp8", 4096, 4096).mT
    plan = ops.plan(a, b, target="sm_90", constraints={"block_m": 128, "block_n": 256, "parts": 2})
    assert all("ping-pong" in note.text for note in plan.notes)
    assert any("staging for the store" in entry.owner for entry in plan.ledger)


def test_scales_of_both_rows_and_columns_come_with_the_tiles(device):
    a, b = (operand("fp8_block", rows, 640, device=device, block=(1, 128)) for rows in (528, 80))
    constraints = {"block_m": 128, "block_n": 128, "parts": 1, "split_k": 1}
    assert_right(a, b.mT, noise=1e-3, constraints=constraints)
    plan = ops.plan(a, b.mT, target="sm_90", constraints=constraints)
    assert sum("ring" in entry.owner for entry in plan.ledger) == 4


def test_a_last_wave_that_would_be_mostly_idle_is_split():
    plan = ops.plan(described("dense", 512, 16384), described("dense", 8960, 16384).mT, target="sm_90")
    assert plan.split_k > 1 and 0 < plan.whole_tiles * plan.block_n < 8960 and "all but the first" in plan.explain()
