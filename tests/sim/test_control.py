"""Branches, scopes, special registers, calls, and what `load` and `launch` refuse."""

import numpy as np
import pytest

from despina import sim
from despina.core.errors import DespinaError

from .harness import aligned, kernel, launch, per_thread, run

TID = np.arange(64)


def test_each_thread_loops_its_own_number_of_times():
    body = """
        mov.u32 r0, 0; add.u32 r1, tid, 1;
        TOP: setp.eq.u32 p0, r1, 1; @p0 bra END;
        add.u32 r0, r0, 1; and.b32 r2, r1, 1; setp.eq.u32 p0, r2, 0; @p0 bra EVEN;
        mad.lo.u32 r1, r1, 3, 1; bra.uni TOP;
        EVEN: shr.u32 r1, r1, 1; bra TOP;
        END:
    """

    def collatz(value):
        return 0 if value == 1 else 1 + collatz(3 * value + 1 if value % 2 else value // 2)

    assert per_thread(body, threads=64).tolist() == [collatz(tid + 1) for tid in range(64)]


def test_the_sides_of_a_branch_meet_again_and_counts_are_per_warp():
    report = run("@first bra SKIP; popc.b32 r0, tid; SKIP: clz.b32 r0, tid; ret; brev.b32 r0, tid;", grid=3, threads=64)
    assert (report.blocks, report.instruction_counts["clz.b32"], report.count("popc"), report.count("brev")) == (
        3,
        6,
        6,
        0,
    )
    assert report.highest_shared_byte == -1


def test_scopes_have_their_own_registers_and_labels():
    scope = "{ .reg .b32 r1; /* shadows; the outer } */ mov.u32 r1, 5; bra L; trap; L: { add.u32 r0, r0, r1; } }"
    assert per_thread(f"mov.u32 r0, 0; mov.u32 r1, 100; {scope} {scope}\nadd.u32 r0,\n r0, r1; // done;")[0] == 110


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("%laneid", TID % 32),
        ("%warpid", TID // 32),
        ("%ntid.x", 64),
        ("%tid.y", 0),
        ("%lanemask_lt", 2 ** (TID % 32) - 1),
    ],
)
def test_special_registers(name, expected):
    np.testing.assert_array_equal(per_thread(f"mov.u32 r0, {name};", threads=64), expected)


def test_every_block_of_a_grid_runs():
    out = aligned(np.zeros((4, 3, 2), np.uint32))
    body = """
        mov.u32 r1, %ctaid.y; mov.u32 r2, %ctaid.z; mov.u32 r3, %nctaid.x; mov.u32 r4, %nctaid.y; mov.u32 r5, %smid;
        mad.lo.u32 r0, r2, r4, r1; mad.lo.u32 r0, r0, r3, block; mad.wide.u32 d0, r0, 4, arg0; st.global.u32 [d0], r5;
    """
    run(body, out, grid=(2, 3, 4))
    np.testing.assert_array_equal(out.ravel(), np.arange(24))
    assert run("trap;", grid=0).blocks == 0


def test_a_loop_that_waits_for_time_ends():
    body = """
        griddepcontrol.wait; mov.u64 d0, %globaltimer; add.u64 d0, d0, 100000;
        L: nanosleep.u32 100; mov.u64 d1, %globaltimer; setp.lt.u64 p0, d1, d0; @p0 bra L;
        mov.u32 r0, %clock;
    """
    assert per_thread(body)[0] >= 100000


def test_an_endless_loop_is_a_deadlock():
    with pytest.raises(sim.Deadlock, match="threads 0-31: looping"):
        run("L: bra L;")


def test_trap():
    with pytest.raises(sim.Trap, match=r"block \(1, 0, 0\)(.|\n)*thread 35 "):
        run("mul.lo.u32 r0, tid, block; setp.eq.u32 p0, r0, 35; @p0 trap;", grid=2, threads=64)


def test_vprintf(capsys):
    def string(name, text):
        return f".global .align 1 .b8 {name}[] = {{{', '.join(map(str, text.encode()))}, 0}};\n"

    prelude = string("template", "%s %3d %.2f %llx %hhd 100%%\n") + string("word", "hi")
    prelude += ".extern .func (.param .b32 status) vprintf(.param .b64 format, .param .b64 list);"
    body = """
        .local .align 8 .b8 list[40]; mov.u64 d0, word; sub.s32 r1, tid, 1;
        st.local.u64 [list], d0; st.local.s32 [list+8], r1; st.local.f64 [list+16], 2.5;
        st.local.u64 [list+24], -1; st.local.u32 [list+32], 255;
        mov.u64 d0, template; cvta.global.u64 d0, d0; cvta.local.u64 d1, list;
        { .param .b64 a; .param .b64 b; .param .b32 status; st.param.b64 [a], d0; st.param.b64 [b+0], d1;
          call.uni (status), vprintf, (a, b); ld.param.b32 r0, [status]; }
    """
    assert per_thread(body, threads=2, prelude=prelude).tolist() == [5, 5]
    assert capsys.readouterr().out == "".join(f"hi {value:3} 2.50 {'f' * 16} -1 100%\n" for value in (-1, 0))


@pytest.mark.parametrize(
    "statement",
    [
        "frobnicate.u32 r0, r1;",
        "add.b32 r0, r1, r2;",
        "add.fast.u32 r0, r1, r2;",
        "mul.u32 r0, r1, r2;",
        "fma.f32 r0, r1, r2, r3;",
        "cvt.f16.f32 h0, r1;",
        "cvt.rn.e4m3x2.f32 h0, r1, r2;",
        "mma.sync.aligned.m16n8k16.row.col.f16.bf16.bf16.f16 {r0}, {r0}, {r0}, {r0};",
        "tcgen05.shift.cta_group::1.down [r0];",
        "call.uni helper, ();",
    ],
)
def test_unknown_instructions_are_refused_even_if_never_reached(statement):
    with pytest.raises(sim.UnknownInstruction, match="PTX line 11"):
        sim.load(kernel(f"ret;\n{statement}"))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("add.u32 r0, r1;", "takes 3 operands"),
        ("add.u32 r0, r1, r200;", "r200 is not a declared"),
        ("add.u32 r0, r1, d0;", "d0 has 64 bits"),
        ("add.f32 r0, r1, 1;", "write it as a float"),
        ("@r0 ret;", "used as .pred"),
        ("ld.global.v2.u32 {r0}, [d0];", "vector of 2"),
        ("ld.global.u32 r0, [r1];", "too narrow"),
        ("mov.u32 r0,;", "operand is empty"),
        ("{ L: ret; } bra L;", "L is not defined"),
        ("L: L: ret;", "defined twice"),
        ("setmaxnreg.inc.sync.aligned.u32 100;", "multiple of 8"),
        (".reg .b24 x;", "no registers of type"),
        ("#define X", "expected a statement"),
    ],
)
def test_invalid_ptx(statement, message):
    with pytest.raises(sim.InvalidPtx, match=message) as caught:
        sim.load(kernel(statement))
    assert "PTX line 10" in str(caught.value) and isinstance(caught.value, DespinaError)


def test_a_module_needs_one_entry():
    with pytest.raises(sim.InvalidPtx, match="this has 2"):
        sim.load(".entry a() { ret; } .entry b() { ret; }")


@pytest.mark.parametrize(
    ("directive", "options", "message"),
    [
        (".reqntid 128, 1, 1", {}, "reqntid"),
        (".maxntid 64", {"threads": 96}, "1 to 64 threads"),
        ("", {"shared": 300_000}, "shared memory"),
        ("", {"grid": (1, 70_000)}, "grid"),
        ("", {"arguments": []}, "take 4 bytes"),
        (".reqnctapercluster 2, 1, 1", {}, "clusters"),
    ],
)
def test_invalid_launches(directive, options, message):
    with pytest.raises(sim.InvalidLaunch, match=message):
        launch(f".entry k(.param .u32 n) {directive} {{ ret; }}", **{"arguments": [1]} | options)


def test_indexed_branches():
    body = """
        rem.u32 r1, tid, {}; mov.b32 r0, 0;
        TABLE: .branchtargets TWO, ONE, NONE;
        brx.idx r1, TABLE;
        TWO: add.u32 r0, r0, 1;
        ONE: add.u32 r0, r0, 1;
        NONE:
    """
    np.testing.assert_array_equal(per_thread(body.format(3), threads=64), 2 - TID % 3)
    with pytest.raises(sim.UndefinedBehavior, match="beyond a list of 3"):
        run(body.format(4))
