"""The tables of capabilities and limits, against what ptxas accepts, and cards that are in no table."""

import subprocess

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.compiler.ptx.version import required_version
from despina.core.targets import CAPABILITIES, TARGETS, target_of_card
from despina.runtime.gpu import assembler, cuda

ACCUMULATOR, LEFT, RIGHT = "{f0, f1, f2, f3}", "{r0, r1, r2, r3}", "{r4, r5}"
FRAGMENTS = f"{ACCUMULATOR}, {LEFT}, {RIGHT}, {ACCUMULATOR}"
PROBES = {
    "fp8": [
        f"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {FRAGMENTS}",
        "cvt.rn.satfinite.e4m3x2.f32 h0, f0, f1",
    ],
    "bf16": ["mul.rn.bf16x2 r0, r1, r2", "atom.global.add.noftz.bf16 h0, [d0], h1"],
    "stmatrix": [f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [r4], {LEFT}"],
    "vector_atomics": [f"red.global.add.v4.f32 [d0], {ACCUMULATOR}"],
    "tma": ["cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [r0], [d0, {r1, r2}], [r3]"],
    "setmaxnreg": ["setmaxnreg.dec.sync.aligned.u32 40"],
    "pdl": ["griddepcontrol.wait"],
    "wgmma": [f"wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {ACCUMULATOR}, d0, d1, 1, 1, 1, 0, 0"],
    "tcgen05": ["tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [r0], 32"],
    "block_scale": [
        f"mma.sync.aligned.{form} {FRAGMENTS}, r6, {{0, 0}}, r7, {{0, 0}}"
        for form in (
            "m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0",
            "m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3",
        )
    ],
}


@pytest.fixture
def assemble(ptxas, tmp_path):
    """Gives the finished ptxas, for a kernel of one statement under the header that the compiler writes."""

    def run(target, statement="ret", directives=".maxntid 128"):
        version = required_version(statement, target, 0, has_inline_ptx=True)
        (source := tmp_path / "probe.ptx").write_text(
            f".version {version}\n.target {target.arch}\n.address_size 64\n"
            f".visible .entry probe() {directives} {{\n"
            f".reg .b32 r<8>; .reg .f32 f<4>; .reg .b64 d<2>; .reg .b16 h<2>; .reg .b8 b0;\n{statement};\nret;\n}}\n"
        )
        command = [ptxas, f"--gpu-name={target.arch}", source, "-o", tmp_path / "probe.cubin"]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def test_every_capability_that_is_an_instruction_has_a_probe():
    assert CAPABILITIES.keys() - PROBES.keys() == {"large_shared", "fp8_mma"}


def test_a_target_has_just_the_capabilities_that_ptxas_accepts(assemble, every_target):
    target = TARGETS[every_target]
    accepted = {name: {assemble(target, probe).returncode == 0 for probe in probes} for name, probes in PROBES.items()}
    assert accepted == {name: {target.has(name)} for name in PROBES}


def test_an_sm_holds_the_warps_and_blocks_that_ptxas_allows(assemble, every_target):
    def holds(threads, blocks):
        done = assemble(TARGETS[every_target], directives=f".maxntid {threads} .minnctapersm {blocks}")
        return done.returncode == 0 and "warning" not in done.stderr

    warps, blocks = TARGETS[every_target].multiprocessor[:2]
    assert holds(32, blocks) and not holds(32, blocks + 1)
    assert holds(128, warps // 4) and not holds(128, warps // 4 + 1)


def card(monkeypatch, major, minor):
    attributes = {
        "COMPUTE_CAPABILITY_MAJOR": major,
        "COMPUTE_CAPABILITY_MINOR": minor,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 120 * 1024,
    }
    monkeypatch.setattr(cuda.Device, "attribute", lambda card, name: attributes[name])
    made = object.__new__(cuda.Device)
    made.name = "Some Card"
    return made


def test_an_unknown_card_is_announced_once_and_a_known_one_never(monkeypatch, recwarn):
    assert card(monkeypatch, 12, 0).target_for(None).arch == "sm_120a" and not recwarn
    unknown = card(monkeypatch, 14, 0)
    target = unknown.target_for(None)
    assert unknown.target_for(None) == target and (target.name, target.shared_limit) == ("sm_140", 120 * 1024)
    (notice,) = recwarn
    assert notice.category is despina.DespinaWarning
    assert "Some Card is an sm_140 GPU" in str(notice.message) and "portable sm_90 PTX" in str(notice.message)


@despina.jit
def square(data, out, depth):
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(depth):
        block = tl.load(data + step * 4096 + tile)
        total = tl.dot(block, block, total)
    tl.store(out + tile, total)


def test_an_unknown_card_gets_right_ptx_that_every_later_generation_assembles(ptxas):
    data = np.random.default_rng(0).integers(-3, 4, (4, 64, 64)).astype(np.float16)
    out = np.zeros((64, 64), np.float32)
    with despina.configure(target=target_of_card("Some Card", 14, 0, 99 * 1024)) as current:
        ptx = square[(1,)](data, out, 4).asm["ptx"]
    np.testing.assert_array_equal(out, (data.astype(np.float32) @ data).sum(0))
    assert ".target sm_90\n" in ptx
    assert all(assembler.assemble(ptx, machine, current).cubin for machine in ("sm_100", "sm_110", "sm_121"))
