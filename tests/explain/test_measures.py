"""Occupancy, the reading of PTX, and the note about spills."""

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.core.occupancy import occupancy
from despina.core.targets import TARGETS
from despina.explain.instructions import instructions_of


@pytest.mark.parametrize(
    ("target", "threads", "shared_bytes", "columns", "registers", "expected"),
    [
        ("sm_80", 128, 0, 0, 16, (16, ["warp slots"])),
        ("sm_86", 32, 0, 0, 16, (16, ["block slots"])),
        # A warp's 33 registers are rounded up to 40.
        ("sm_90", 256, 0, 0, 33, (6, ["registers"])),
        ("sm_120", 128, 49 * 1024, 0, None, (2, ["shared memory"])),
        ("sm_120", 128, 49 * 1024 + 1, 0, None, (1, ["shared memory"])),
        ("sm_100", 128, 1024, 256, 64, (2, ["tensor memory"])),
    ],
)
def test_occupancy(target, threads, shared_bytes, columns, registers, expected):
    found = occupancy(TARGETS[target], threads, shared_bytes, columns, registers)
    assert (found.blocks, found.limited_by) == expected


@pytest.mark.parametrize(
    ("statement", "group", "name"),
    [
        ("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e5m2.f32 {a}, {b}", "matrix", "mma.sync m16n8k32 e4m3/e5m2"),
        (
            "mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 {a}",
            "matrix",
            "mma.sync m16n8k64 e2m1 block-scaled",
        ),
        ("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {a}", "matrix", "wgmma m64n256k16 bf16"),
        ("@%p1 tcgen05.mma.cta_group::1.kind::f16 [a], b", "matrix", "tcgen05.mma f16"),
        ("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [a]", "loads", "TMA"),
        ("@!p2 cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [a]", "stores", "TMA"),
        ("cp.async.cg.shared.global [a+16], [b], 16, r3", "loads", "cp.async 16 B"),
        ("ld.global.nc.L2::128B.v2.b32 {a, b}, [c]", "loads", "ld.global 8 B"),
        ("red.relaxed.gpu.global.add.noftz.v4.bf16x2 [a], {b}", "atomics", "red.global 16 B"),
        ("st.shared.u8 [a], b", "shared", "st.shared 1 B"),
    ],
)
def test_instructions_are_named_and_counted(statement, group, name):
    ptx = f"{statement};\ncp.async.bulk.commit_group;\nld.param.u64 a, [b];\n\t{statement};\n"
    assert [(each.group, each.name, each.count) for each in instructions_of(ptx)] == [(group, name, 2)]


@despina.jit
def normalise(data, BLOCK: tl.constexpr):
    row = tl.load(data + tl.arange(0, BLOCK))
    tl.store(data + tl.arange(0, BLOCK), tl.cumsum(row) / tl.sum(row))


@pytest.mark.parametrize(("block", "spills"), [(128, 0), (8192, 1)])
def test_spills_are_a_note_of_the_compiled_kernel(block, spills, ptxas):
    with despina.configure(target="sm_80"):
        compiled = normalise.warmup(np.zeros(1, np.float32), block, maxnreg=32, grid=(1,))
    assert compiled.explain().count("spilled: 32 registers are too few") == spills
