"""Races between the global accesses of one block."""

import itertools

import numpy as np
import pytest

from despina import sim

from .harness import aligned, run

# `d0` is the word of the same lane in the other warp.
OTHER = "xor.b32 r1, tid, 32; mad.wide.u32 d0, r1, 4, arg0; add.u32 r2, tid, 100;"
WRITE, READ = "st.global.b32 [mine0], r2;", "ld.global.b32 r0, [mine0];"
OVERWRITE, READ_OTHER = "st.global.b32 [d0], tid;", "ld.global.b32 r0, [d0];"
CONFLICTS = {
    "read after write": (WRITE, READ_OTHER),
    "write after read": (READ, "st.global.b32 [d0], r2;"),
    "write after write": (WRITE, OVERWRITE),
    "a byte of a word": (WRITE, "ld.global.u8 h0, [d0+3];"),
    "a vector": ("mad.wide.u32 d1, tid, 16, arg0; ld.global.v4.b32 {r4, r5, r6, r7}, [d1];", WRITE),
    "atomic after write": (WRITE, "red.global.add.u32 [d0], 1;"),
    "read after atomic": ("red.global.add.u32 [mine0], 1;", READ_OTHER),
    "copy after write": (WRITE, "cp.async.ca.shared.global [slot], [d0], 4; cp.async.wait_all;"),
}


def two_warps(body, **options):
    memory = aligned(np.zeros(256, np.uint32))
    run(f"{OTHER}\n{body}", memory, threads=64, **options)
    return memory


@pytest.mark.parametrize(("first", "second"), CONFLICTS.values(), ids=CONFLICTS)
def test_a_conflict_needs_a_barrier_between_its_accesses(first, second):
    for barrier in ("bar.sync 0;", "bar.sync 1, 64;"):
        two_warps(f"{first} {barrier} {second}")
    for body in (f"{first} {second}", f"{first} {second} bar.sync 0;", f"{first} bar.warp.sync -1; {second}"):
        with pytest.raises(sim.RaceError, match="of `array0` in global memory"):
            two_warps(body)


def test_the_error_names_both_statements():
    with pytest.raises(sim.RaceError, match=r"(?s)read by thread 32 .*ld\.global.*written by thread 0 .*st\.global"):
        two_warps(f"{WRITE}\n{READ_OTHER}")


def test_one_value_may_be_stored_twice_but_two_values_may_not():
    memory = two_warps("st.global.b32 [arg0], 7; st.global.b32 [arg0], 7; ld.global.b32 r0, [arg0];")
    assert memory[0] == 7
    with pytest.raises(sim.RaceError):
        two_warps("st.global.b32 [arg0], tid;")


def test_strong_accesses_do_not_race_with_each_other():
    memory = two_warps(
        "red.global.add.u32 [arg0], 1; ld.volatile.global.b32 r0, [arg0]; st.volatile.global.b32 [d0+4], r0;"
    )
    assert memory[0] == 64


@pytest.mark.parametrize(("release", "acquire"), [("release.cta", "acquire.cta"), ("volatile", "volatile")])
def test_a_flag_orders_with_release_and_acquire_only(release, acquire):
    body = f"""
        setp.eq.u32 p0, tid, 32;
        @first st.global.b32 [arg0], 5;
        @first st.{release}.global.b32 [arg0+4], 1;
        @!p0 ret;
        W: ld.{acquire}.global.b32 r0, [arg0+4]; setp.eq.u32 p1, r0, 0; @p1 bra W;
        ld.global.b32 r0, [arg0]; st.global.b32 [arg0+8], r0;
    """
    if release == "volatile":
        with pytest.raises(sim.RaceError):
            two_warps(body)
    else:
        assert two_warps(body)[2] == 5


def test_blocks_are_not_compared_with_each_other():
    assert two_warps("xor.b32 r3, tid, block; mad.wide.u32 d1, r3, 4, arg0; st.global.b32 [d1], r2;", grid=2)[0] == 101


@pytest.mark.parametrize("wait", ["wait_group", "wait_group.read"])
def test_bulk_stores_of_two_warps_to_one_place_need_a_full_wait_between(wait):
    def store(thread):
        copy = f"@p0 cp.async.bulk.global.shared::cta.bulk_group [arg0], [base+{4 * thread}], 128;"
        return f"setp.eq.u32 p0, tid, {thread}; {copy} cp.async.bulk.commit_group; cp.async.bulk.{wait} 0; bar.sync 0;"

    body = f"st.shared.b32 [slot], tid; fence.proxy.async; bar.sync 0; {store(0)} {store(32)}"
    if wait == "wait_group":
        assert two_warps(body)[0] == 32
    else:
        with pytest.raises(sim.RaceError):
            two_warps(body)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_against_the_definition(seed):
    """Three warps' leaders access two words, between barriers of pairs of them. Every store has its own value."""
    random, lines, accesses = np.random.default_rng(seed), [], []
    seen = [set(), set(), set()]
    lines.append("shr.u32 r1, tid, 5;")
    for step in range(8):
        warp, other = random.permutation(3)[:2].tolist()
        if random.random() < 0.55:
            lines.append(f"setp.ne.u32 p0, r1, {3 - warp - other}; @p0 bar.sync {1 + step}, 64;")
            seen[warp], seen[other] = seen[warp] | seen[other], seen[warp] | seen[other]
            continue
        word, writes = int(random.integers(2)), random.random() < 0.6
        text = f"st.global.b32 [arg0+{4 * word}], {step + 1}" if writes else f"ld.global.b32 r0, [arg0+{4 * word}]"
        lines.append(f"setp.eq.u32 p0, tid, {32 * warp}; @p0 {text};")
        seen[warp].add(step)
        accesses.append((step, word, writes, set(seen[warp])))
    pairs = itertools.combinations(accesses, 2)
    racy = any(a[1] == b[1] and (a[2] or b[2]) and a[0] not in b[3] for a, b in pairs)
    try:
        run("\n".join(lines), aligned(np.zeros(2, np.uint32)), threads=96)
        objected = False
    except sim.RaceError:
        objected = True
    assert objected == racy
