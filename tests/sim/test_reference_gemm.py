"""A persistent, warp-specialised TMA and wgmma GEMM that is known to be right on an H200."""

from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

from despina import sim

from .harness import aligned, launch, noise, relative_error, tensor_map, without

PTX = (Path(__file__).parent / "data" / "hopper_gemm.ptx").read_text()
SHARED_BYTES = 229440


def multiply(ptx, depth=320, blocks=1):
    a, b = noise(0, (2048, depth), bfloat16), noise(1, (depth, 256), bfloat16)
    c = aligned(np.full((2048, 256), np.nan, bfloat16))
    maps = [tensor_map(a, (128, 64), 128), tensor_map(b, (64, 64), 128), tensor_map(c, (64, 64), 128)]
    report = launch(ptx, [*maps, 2048, 256, depth], grid=blocks, threads=384, shared=SHARED_BYTES, arrays=[a, b, c])
    return relative_error(c, a.astype(np.float64) @ b.astype(np.float64)), report


@pytest.mark.parametrize(("depth", "blocks"), [(320, 3), (64, 17)])
def test_result_and_report(depth, blocks):
    error, report = multiply(PTX, depth, blocks)
    assert error < 2e-3
    assert report.highest_shared_byte == SHARED_BYTES - 1
    assert report.count("wgmma.mma_async") == 16 * 8 * depth // 16


@pytest.mark.parametrize(
    ("pattern", "occurrence", "objection"),
    [
        (r"bar\.sync 0", 0, sim.RaceError),
        (r"bar\.sync t12", 1, sim.RaceError),
        (r"bar\.sync t12", 2, sim.RaceError),
        (r"bar\.sync t12", 3, sim.RaceError),
        (r"fence\.proxy\.async", 0, sim.MissingFence),
        (r"fence\.proxy\.async", 1, sim.MissingFence),
        (r"wgmma\.fence", 0, sim.MissingFence),
        (r"wgmma\.commit_group", 0, sim.MissingWait),
        (r"wgmma\.wait_group.* 1", 0, sim.MissingWait),
        (r"wgmma\.wait_group.* 0", 0, sim.MissingWait),
        (r"bulk\.wait_group\.read", 0, sim.MissingWait),
        (r"bulk\.wait_group\.read", 1, sim.MissingWait),
        (r"bulk\.commit_group", 0, sim.MissingWait),
        (r"mbarrier\.arrive\.shared", 0, sim.Deadlock),
        (r"mbarrier\.arrive\.expect_tx", 0, sim.Deadlock),
        (r"cp\.async\.bulk\.tensor.*\[t5\]", 0, sim.Deadlock),
        (r"mbarrier\.init.*full\+8", 0, sim.UninitializedRead),
    ],
)
def test_objects_to_a_deletion(pattern, occurrence, objection):
    with pytest.raises(objection):
        multiply(without(PTX, pattern, occurrence))


def test_objects_when_consumers_do_not_wait_for_the_slot():
    with pytest.raises((sim.MissingWait, sim.UninitializedRead)):
        multiply(PTX.replace("mbarrier.try_wait.parity.shared.b64 w,[t4],ph;", "mov.pred w,1;"))


def test_objects_when_the_producer_does_not_wait_for_the_slot():
    with pytest.raises((sim.RaceError, sim.UndefinedBehavior)):
        multiply(PTX.replace("mbarrier.try_wait.parity.shared.b64 w,[t4],t5;", "mov.pred w,1;"))


def test_objects_when_the_block_exits_before_its_last_store_is_read():
    with pytest.raises(sim.MissingWait, match="the block exits"):
        multiply(PTX.replace("DONE: cp.async.bulk.wait_group 0;", "DONE:"), 64, 16)
