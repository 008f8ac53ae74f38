"""What orders shared accesses, and what does not. Each pattern is run with its synchronisation and without."""

import random

import numpy as np
import pytest

from despina import sim

from .harness import per_thread, run

TID = np.arange(128)
WRITE, SHARED_WORD = "st.shared.u32 [slot], tid;", "@first st.shared.u32 [base], 0; bar.sync 0;"
HALVES = "shr.u32 r5, tid, 6; add.u32 r5, r5, 1; setp.lt.u32 p1, tid, 64;"


def read(distance):
    return f"xor.b32 r1, slot, {4 * distance}; ld.shared.u32 r0, [r1];"


@pytest.mark.parametrize(
    ("before", "synchronisation", "after", "expected"),
    [
        (WRITE, "bar.sync 0;", read(64), TID ^ 64),
        (WRITE, "barrier.sync 3, 128;", read(64), TID ^ 64),
        (WRITE, "bar.warp.sync -1;", read(1), TID ^ 1),
        (HALVES + WRITE, "bar.sync r5, 64;", read(32), TID ^ 32),
        (HALVES + WRITE, "@p1 bar.sync 1, 64; @!p1 bar.sync 2, 64;", read(32), TID ^ 32),
        (WRITE, "bar.red.popc.u32 r2, 0, first;", read(64), TID ^ 64),
        (f"{WRITE} bar.sync 0; {read(64)}", "bar.sync 0;", "st.shared.u32 [slot], 0;", TID ^ 64),
        (f"{WRITE} bar.sync 0; {read(1)}", "bar.warp.sync -1;", "st.shared.u32 [slot], 0;", TID ^ 1),
        (WRITE, "bar.sync 0;", "xor.b32 r1, slot, 4; st.shared.u32 [r1], tid; ld.shared.u32 r0, [r1];", TID),
        (SHARED_WORD + "red.shared.add.u32 [base], 1;", "bar.sync 0;", "ld.shared.u32 r0, [base];", 128),
        (SHARED_WORD + "ld.shared.u32 r0, [base];", "bar.sync 0;", "red.shared.add.u32 [base], 1;", 0),
        (SHARED_WORD + "ld.shared.u32 r0, [base];", "bar.sync 0;", "@first st.shared.u32 [base], 1;", 0),
        ("st.shared.u32 [base], 7; ld.shared.u32 r0, [base];", "bar.sync 0;", "@first st.shared.u32 [base], 1;", 7),
        (
            "st.shared.u32 [base], 7; mov.u32 r0, 0;",
            "bar.sync 0;",
            "setp.eq.u32 p0, tid, 127; @p0 st.shared.u32 [base], 1;",
            0,
        ),
        # Order is transitive: thread 0 reaches the last warp by way of the middle two.
        (
            "@first st.shared.u32 [base], 9; mov.u32 r0, 9; setp.lt.u32 p1, tid, 64; @p1 bar.sync 1, 64;",
            "setp.ge.u32 p2, tid, 32; @p2 bar.sync 2, 96;",
            "@!p1 ld.shared.u32 r0, [base];",
            9,
        ),
    ],
)
def test_a_synchronisation_is_enough_and_is_needed(before, synchronisation, after, expected):
    np.testing.assert_array_equal(per_thread(f"{before}\n{synchronisation}\n{after}", threads=128), expected)
    with pytest.raises(sim.RaceError):
        per_thread(f"{before}\n{after}", threads=128)


@pytest.mark.parametrize(
    "body",
    [
        f"{WRITE} bar.warp.sync -1; {read(32)}",
        f"{HALVES} {WRITE} bar.sync r5, 64; {read(64)}",
        f"{WRITE} shfl.sync.idx.b32 r2, tid, 0, 31, -1; {read(1)}",
        f"{WRITE} membar.cta; {read(1)}",
        f"{WRITE} and.b32 r2, tid, 16; shl.b32 r2, 0xffff, r2; bar.warp.sync r2; {read(16)}",
        "st.shared.u32 [base], tid;",
    ],
)
def test_too_weak_a_synchronisation(body):
    with pytest.raises(sim.RaceError):
        run(body, threads=128)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{WRITE} ld.shared.u32 r0, [slot]; st.shared.u32 [slot], 0;", TID),
        ("@first st.shared.u32 [base], 7; @!first st.shared.u32 [base], 7; ld.shared.u32 r0, [base];", 7),
        ("add.u32 r1, base, tid; st.shared.u8 [r1], tid; ld.shared.u8 r0, [r1];", TID),
        (f"{SHARED_WORD} red.shared.add.u32 [base], 1; red.shared.add.u32 [base], 1; mov.u32 r0, 0;", 0),
        (f"{WRITE} setp.ge.u32 p0, tid, 64; @p0 bra END; bar.sync 0; {read(32)} END: mov.u32 r0, 0;", 0),
    ],
)
def test_no_race(body, expected):
    np.testing.assert_array_equal(per_thread(body, threads=128), expected)


def test_arriving_orders_one_way():
    handoff = f"{HALVES} {WRITE} @p1 bar.arrive 1, 128; @!p1 bar.sync 1, 128; xor.b32 r1, slot, 256; mov.u32 r0, 0;"
    np.testing.assert_array_equal(per_thread(f"{handoff} @!p1 ld.shared.u32 r0, [r1];", threads=128)[64:], TID[:64])
    with pytest.raises(sim.RaceError):
        run(f"{handoff} @p1 ld.shared.u32 r0, [r1];", threads=128)


def test_an_old_read_is_remembered_through_a_long_loop():
    body = f"""
        {SHARED_WORD} mad.lo.u32 r3, tid, 16, base; st.shared.v4.u32 [r3+16], {{0, 0, 0, 0}};
        setp.eq.u32 p1, tid, 5; @p1 ld.shared.u32 r0, [base]; mov.u32 r2, 0;
        L: ld.shared.v4.u32 {{r4, r5, r6, r7}}, [r3+16]; add.u32 r2, r2, 1; setp.lt.u32 p0, r2, 300; @p0 bra L;
        @first st.shared.u32 [base], 1;
    """
    with pytest.raises(sim.RaceError, match="read by thread 5 "):
        run(body, threads=1024, shared=32768)


@pytest.mark.parametrize(
    "body",
    [
        "ld.shared.u32 r0, [slot];",
        "st.shared.u16 [slot], 1; ld.shared.u32 r0, [slot];",
        "@!first st.shared.u32 [slot], 1; bar.sync 0; ld.shared.u32 r0, [slot];",
        "red.shared.add.u32 [slot], 1;",
        "setp.eq.u32 p0, block, 0; @p0 st.shared.u32 [slot], 1; ld.shared.u32 r0, [slot];",
    ],
)
def test_uninitialised_reads(body):
    with pytest.raises(sim.UninitializedRead):
        run(body, grid=2)


def random_program(generator):
    """Statements for 128 threads, and whether they race, found by carrying a set of earlier accesses per thread."""
    lines = ["st.shared.u32 [slot], 0; bar.sync 0;"]
    accesses, known, races = [], [set() for _ in TID], False
    for number in range(1, 13):
        action = generator.choice(["ld", "st", "warp", "named", "named", "block"][: 5 + (number % 4 == 0)])
        if action in ("ld", "st"):
            thread, size = generator.choice([0, 1, 32, 33, 64, 96]), generator.choice([1, 2, 4])
            start = generator.randrange(0, 4, size)
            touched = set(range(start, start + size))
            races |= any(
                touched & other and "st" in (action, kind) and index not in known[thread]
                for index, (kind, other) in enumerate(accesses)
            )
            known[thread].add(len(accesses))
            accesses.append((action, touched))
            operands = f"r0, [base+{start}]" if action == "ld" else f"[base+{start}], {number * 0x01010101}"
            lines.append(f"setp.eq.u32 p0, tid, {thread}; @p0 {action}.shared.b{8 * size} {operands};")
            continue
        warps = generator.sample(range(4), {"warp": 1, "named": 2, "block": 4}[action])
        merged = set().union(*(known[thread] for thread in TID if thread // 32 in warps))
        known = [set(merged) if thread // 32 in warps else known[thread] for thread in TID]
        barrier = "bar.warp.sync -1" if action == "warp" else f"bar.sync {number}, {32 * len(warps)}"
        members = sum(1 << warp for warp in warps)
        lines.append(f"shr.u32 r1, tid, 5; bfe.u32 r1, {members}, r1, 1; setp.ne.u32 p0, r1, 0; @p0 {barrier};")
    return "\n".join(lines), races


def test_random_programs_against_the_definition_of_a_race():
    generator, verdicts = random.Random(0), []
    for _ in range(300):
        body, races = random_program(generator)
        try:
            run(body, threads=128)
        except sim.RaceError:
            assert races, body
        else:
            assert not races, body
        verdicts.append(races)
    assert 50 < sum(verdicts) < 250


def test_a_race_report_names_both_parties_their_source_lines_and_a_remedy(tmp_path):
    source = tmp_path / "kernel.py"
    source.write_text("scratch[me] = me\nreturn scratch[other]\n")
    body = f".loc 1 1 0\n{WRITE}\n.loc 1 2 7\n{read(33)}"
    with pytest.raises(sim.RaceError) as caught:
        run(body, threads=64, prelude=f'.file 1 "{source.as_posix()}"')
    for part in (
        "shared byte 132",
        "block (0, 0, 0) of `test`",
        "thread 0 (warp 0, lane 0)\n    PTX line 13: ld.shared.u32 r0, [r1];",
        "line 2: return scratch[other]",
        "written by thread 33 (warp 1, lane 1)\n    PTX line 11: st.shared.u32 [slot], tid;",
        "line 1: scratch[me] = me",
        "Fix: put a barrier",
    ):
        assert part in str(caught.value)
