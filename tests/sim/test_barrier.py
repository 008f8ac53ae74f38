"""Barriers as counters: reductions, exits, misuse and deadlock."""

import pytest

from despina import sim

from .harness import per_thread, run


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("bar.red.popc.u32 r0, 0, p1;", [40] * 128),
        ("bar.red.and.pred p0, 1, p1; selp.u32 r0, 1, 0, p0;", [0] * 128),
        ("shr.u32 r1, tid, 6; barrier.red.or.aligned.pred p0, r1, 64, p1; selp.u32 r0, 1, 0, p0;", [1] * 64 + [0] * 64),
        ("bar.red.popc.u32 r0, 1, 64, !p1;", [24] * 64 + [64] * 64),
    ],
)
def test_reductions(body, expected):
    assert per_thread(f"setp.lt.u32 p1, tid, 40; {body}", threads=128).tolist() == expected


def test_lanes_may_meet_at_different_unaligned_barriers():
    body = """
        st.shared.u32 [slot], tid; @first bra OTHER;
        barrier.sync 0; bra JOIN;
        OTHER: barrier.sync 0;
        JOIN: ld.shared.u32 r0, [base+12];
    """
    assert per_thread(body, threads=48).tolist() == [3] * 48
    with pytest.raises(sim.Deadlock, match="rest of their warp"):
        run(body.replace("barrier.sync", "bar.sync"))


def test_a_deadlock_says_who_waits_for_what():
    with pytest.raises(sim.Deadlock, match=r"threads 0-31: waiting for barrier 1 \(32 of 64 threads have arrived\)\n"):
        run("setp.lt.u32 p0, tid, 32; @p0 bar.sync 1, 64; @!p0 bar.sync 2, 64;", threads=64)


@pytest.mark.parametrize(
    "body",
    [
        "bar.sync 16;",
        "bar.sync 1, 48;",
        "bar.sync 1, 256;",
        "@first bar.sync 0;",
        "setp.lt.u32 p0, tid, 32; @p0 bar.arrive 1, 64; @p0 bar.arrive 1, 64;",
        "setp.lt.u32 p0, tid, 32; @p0 bar.arrive 1, 64; @!p0 bar.sync 1, 96;",
    ],
)
def test_misuse(body):
    with pytest.raises(sim.UndefinedBehavior):
        run(body, threads=128)
