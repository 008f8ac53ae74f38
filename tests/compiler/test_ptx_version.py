"""A kernel declares the lowest PTX version that ptxas takes it under."""

import re
import subprocess

import pytest
import torch

import despina
import despina.language as tl
from despina.compiler.ptx.version import required_version
from despina.core.targets import TARGETS

VERSIONS = ["8.0", "8.1", "8.2", "8.3", "8.4", "8.5", "8.6", "8.7", "8.8", "9.0"]
FOUR, TWO = "{r0, r1, r2, r3}", "{r4, r5}"
STATEMENTS = [
    ("sm_80", "ld.mmio.relaxed.sys.global.u32 r0, [d0]"),
    ("sm_80", "lop3.or.b32 r0|p0, r1, r2, r3, 0x3f, p1"),
    ("sm_80", "cvt.rn.satfinite.f16x2.f32 r0, r1, r2"),
    ("sm_80", "{ .reg .b128 q; ld.global.b128 q, [d0]; }"),
    ("sm_80", "{ .reg .b128 q; ld.relaxed.sys.global.b128 q, [d0]; }"),
    ("sm_80", "ld.global.L1::evict_last.L2::cache_hint.b32 r0, [d0], d1"),
    ("sm_80", "createpolicy.fractional.L2::evict_last.b64 d0, 1.0"),
    ("sm_80", "max.f32 r0, r1, r2 /* max.f32 r0, r1, r2, r3; st.global.v8.b32 */"),
    ("sm_89", "cvt.rn.satfinite.e4m3x2.f32 h0, r0, r1"),
    ("sm_89", "cvt.rn.f16x2.e5m2x2 r0, h0"),
    ("sm_89", f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {FOUR}, {FOUR}, {TWO}, {FOUR}"),
    ("sm_89", f"mma.sync.aligned.m16n8k32.row.col.f16.e4m3.e4m3.f16 {TWO}, {FOUR}, {TWO}, {TWO}"),
    ("sm_90", "cvt.rn.satfinite.e4m3x2.f32 h0, r0, r1"),
    ("sm_90", f"red.relaxed.gpu.global.add.v4.f32 [d0], {FOUR}"),
    ("sm_90", f"wgmma.mma_async.sync.aligned.m64n8k32.s32.u8.s8 {FOUR}, d0, d1, 1"),
    ("sm_90", f"wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e5m2 {FOUR}, d0, d1, 1, 1, 1"),
    ("sm_90", "multimem.ld_reduce.relaxed.sys.global.add.acc::f32.bf16x2 r0, [d0]"),
    ("sm_90", "fence.proxy.tensormap::generic.release.gpu"),
    ("sm_90", "fence.mbarrier_init.release.cluster"),
    ("sm_90", "mbarrier.arrive.relaxed.cta.shared.b64 _, [r0]"),
    ("sm_90", "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [r0], [d0], 16, [r1]"),
    ("sm_90", "mov.u32 r0, %aggr_smem_size"),
    ("sm_100", "fma.rn.f32x2 d0, d1, d1, d1"),
    ("sm_100", "max.f32 r0, r1, r2, r3"),
    ("sm_100", "cvt.rs.f16x2.f32 r0, r1, r2, r3"),
    ("sm_100", "st.global.v4.b64 [d0], {d1, d1, d1, d1}"),
    ("sm_120", "ld.global.v8.f32 {r0, r1, r2, r3, r4, r5, r6, r7}, [d0]"),
]


@pytest.fixture
def check(ptxas, tmp_path):
    def assemble(ptx, target):
        (source := tmp_path / "kernel.ptx").write_text(ptx)
        command = [ptxas, "-O0", f"--gpu-name={target.arch}", source, "-o", tmp_path / "kernel.cubin"]
        return subprocess.run(command, capture_output=True, text=True)

    def check(ptx, target):
        done, version = assemble(ptx, target), re.search(r"\.version (\S+)", ptx)[1]
        assert done.returncode == 0, done.stderr
        if version != VERSIONS[0]:
            lower = VERSIONS[VERSIONS.index(version) - 1]
            assert assemble(ptx.replace(f".version {version}", f".version {lower}"), target).returncode
        return version

    return check


@pytest.mark.parametrize(("name", "statement"), STATEMENTS)
def test_inline_ptx_gets_just_the_version_that_it_needs(check, name, statement):
    target, body = TARGETS[name], statement if statement.startswith("{") else f"{statement};"
    version = required_version(body, target, 0, has_inline_ptx=True)
    registers = ".reg .b32 r<8>; .reg .b64 d<2>; .reg .b16 h<2>; .reg .pred p<2>;"
    header = f".version {version}\n.target {target.arch}\n.address_size 64"
    check(f"{header}\n.visible .entry probe() {{\n{registers}\n{body}\nret;\n}}\n", target)


@despina.jit
def square(data, out, depth):
    tile = tl.arange(0, 128)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for step in range(depth):
        block = tl.load(data + step * 8192 + tile)
        total = tl.dot(block, block.T, total)
    tl.store(out + tl.arange(0, 128), tl.sum(total, 1))


@pytest.mark.parametrize(
    ("name", "dtype", "version"),
    [
        ("sm_80", torch.float8_e4m3fn, "8.0"),
        ("sm_89", torch.float16, "8.0"),
        ("sm_89", torch.float8_e4m3fn, "8.4"),
        ("sm_90", torch.float8_e4m3fn, "8.0"),
        ("sm_100", torch.float16, "8.6"),
    ],
)
def test_a_matmul_loads_on_the_oldest_driver_that_has_its_instructions(check, name, dtype, version):
    with despina.configure(target=name):
        compiled = square.warmup(torch.empty(1, dtype=dtype), torch.empty(1), 8, grid=(1,))
    assert check(compiled.asm["ptx"], TARGETS[name]) == version


@despina.jit
def wide_store(out):
    text: tl.constexpr = "st.global.v8.b32 [$1], {$2, $2, $2, $2, $2, $2, $2, $2}; mov.b32 $0, 0;"
    at = tl.arange(0, 128)
    tl.inline_asm_elementwise(text, "=r,l,r", [(out + 8 * at).to(tl.int64), at], tl.int32, is_pure=False, pack=1)


def test_a_kernel_is_raised_to_the_version_of_its_inline_ptx(check):
    with despina.configure(target="sm_120"):
        assert (
            check(wide_store.warmup(torch.empty(1, dtype=torch.int32), grid=(1,)).asm["ptx"], TARGETS["sm_120"])
            == "8.8"
        )
