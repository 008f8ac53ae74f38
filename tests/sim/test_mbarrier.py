"""mbarrier counts, bytes, parity and ordering."""

import numpy as np
import pytest

from despina import sim

from .harness import per_thread, run, wait, without


def initialise(count):
    return f"@first mbarrier.init.shared.b64 [base+2048], {count}; bar.sync 0;"


def completed(parity=0):
    return f"mbarrier.test_wait.parity.shared.b64 p0, [base+2048], {parity}; selp.u32 r0, 1, 0, p0;"


RING = f"""
    @first mbarrier.init.shared.b64 [base+2048], 32;
    @first mbarrier.init.shared.b64 [base+2056], 1;
    bar.sync 0; mov.u32 r0, 0; mov.u32 r1, 0; setp.lt.u32 p1, tid, 32; @p1 bra PRODUCE;
    CONSUME: and.b32 r2, r1, 1;
    {wait("base+2048", "r2")} // full
    xor.b32 r3, slot, 132; ld.shared.u32 r3, [r3]; add.u32 r0, r0, r3;
    bar.warp.sync -1;
    setp.eq.u32 p2, tid, 32; @p2 mbarrier.arrive.shared.b64 _, [base+2056];
    add.u32 r1, r1, 1; setp.lt.u32 p0, r1, 5; @p0 bra CONSUME;
    bra END;
    PRODUCE: not.b32 r2, r1; and.b32 r2, r2, 1;
    {wait("base+2056", "r2")} // empty
    mul.lo.u32 r3, tid, r1; st.shared.u32 [slot], r3;
    mbarrier.arrive.release.cta.shared::cta.b64 _, [base+2048];
    add.u32 r1, r1, 1; setp.lt.u32 p0, r1, 5; @p0 bra PRODUCE;
    END:
"""


def test_a_producer_and_a_consumer():
    np.testing.assert_array_equal(per_thread(RING, threads=64)[32:], 10 * (np.arange(32) ^ 1))


@pytest.mark.parametrize(
    ("ptx", "objection"),
    [
        (without(RING, r"bar\.warp\.sync"), sim.RaceError),
        (without(RING, "try_wait", 0), sim.UninitializedRead),
        (without(RING, "try_wait", 1), sim.SimulatorError),
        (RING.replace("arrive.release", "arrive.relaxed"), sim.RaceError),
        (RING.replace("bar.sync 0;", ""), sim.RaceError),
        (RING.replace("2048], 32", "2048], 33"), sim.Deadlock),
    ],
)
def test_a_broken_ring(ptx, objection):
    with pytest.raises(objection):
        run(ptx, threads=64)


@pytest.mark.parametrize(
    ("count", "body", "parity", "expected"),
    [
        (1, "", 0, 0),
        (1, "", 1, 1),
        (33, "mbarrier.arrive.shared.b64 _, [base+2048];", 0, 0),
        (64, "mbarrier.arrive.shared.b64 _, [base+2048], 2;", 0, 1),
        (64, "mbarrier.arrive.shared.b64 _, [base+2048], 2;", 1, 0),
        (1, "@first mbarrier.arrive.expect_tx.shared.b64 _, [base+2048], 64;", 0, 0),
        (
            1,
            "@first mbarrier.arrive.expect_tx.shared.b64 _, [base+2048], 64;"
            "mbarrier.complete_tx.relaxed.cta.shared.b64 [base+2048], 2;",
            0,
            1,
        ),
        (
            2,
            "@first mbarrier.arrive_drop.shared.b64 _, [base+2048];"
            + "@first mbarrier.arrive.shared.b64 _, [base+2048];" * 2,
            1,
            1,
        ),
    ],
)
def test_phases(count, body, parity, expected):
    assert per_thread(f"{initialise(count)} {body} {completed(parity)}").tolist() == [expected] * 32


def test_waiting_by_state_through_a_generic_address():
    body = f"""
        {initialise(32)} st.shared.u32 [slot], tid; cvt.u64.u32 d1, base; cvta.shared.u64 d1, d1;
        mbarrier.arrive.b64 d0, [d1+2048];
        W: mbarrier.test_wait.b64 p0, [d1+2048], d0; @!p0 bra W;
        ld.shared.u32 r0, [base+20];
    """
    assert per_thread(body).tolist() == [5] * 32


def test_a_deadlock_gives_the_counts():
    body = f"{initialise(2)} @first mbarrier.arrive.expect_tx.shared.b64 _, [base+2048], 64; {wait('base+2048', 0)}"
    with pytest.raises(sim.Deadlock, match=r"byte 2048 \(phase 0, 1 of 2 arrivals missing, 64 bytes expected, 0 in"):
        run(body)


@pytest.mark.parametrize(
    ("body", "objection"),
    [
        (initialise(0), sim.UndefinedBehavior),
        (completed(), sim.UninitializedRead),
        (f"{initialise(8)} mbarrier.arrive.shared.b64 _, [base+2048];", sim.UndefinedBehavior),
        (f"{initialise(1)} @first mbarrier.arrive.noComplete.shared.b64 d0, [base+2048], 1;", sim.UndefinedBehavior),
        (f"{initialise(1)} @first st.shared.u32 [base+2052], 0; bar.sync 0; {completed()}", sim.UndefinedBehavior),
        (f"{initialise(1)} @first mbarrier.inval.shared.b64 [base+2048]; {completed()}", sim.UndefinedBehavior),
        (f"{initialise(1)} {completed(1)} @first mbarrier.inval.shared.b64 [base+2048];", sim.RaceError),
        ("@first mbarrier.init.shared.b64 [base+4], 1;", sim.BadAddress),
    ],
)
def test_misuse(body, objection):
    with pytest.raises(objection):
        run(body)
