"""`cp.async`, its groups, and its arrivals on mbarriers."""

import numpy as np
import pytest

from despina import sim

from .harness import aligned, per_thread, run, wait

TID = np.arange(32)
COPY, COMMIT = "cp.async.ca.shared.global [slot], [mine0], 4;", "cp.async.commit_group;"
SECOND_COPY = "cp.async.ca.shared.global [slot+512], [mine0+128], 4;"
MINE, NEIGHBOURS = "ld.shared.u32 r0, [slot];", "xor.b32 r1, slot, 4; ld.shared.u32 r0, [r1];"
SIGNAL = "cp.async.mbarrier.arrive.noinc.shared.b64 [base+2048];"
INITIALISE, WAIT = "@first mbarrier.init.shared.b64 [base+2048], 32; bar.sync 0;", wait("base+2048", 0)


def words():
    return aligned(np.arange(64, dtype=np.uint32))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{COPY} cp.async.wait_all; {MINE}", TID),
        (f"{COPY} {COMMIT} {SECOND_COPY} {COMMIT} cp.async.wait_group 1; {MINE}", TID),
        (f"{COPY} {COMMIT} {COMMIT} cp.async.wait_group 1; bar.sync 0; {NEIGHBOURS}", TID ^ 1),
        (f"{COPY} {COMMIT} @first {COMMIT} cp.async.wait_group 1; mov.u32 r0, 0; @first {MINE}", 0),
        (f"{INITIALISE} {COPY} {SIGNAL} {WAIT} {NEIGHBOURS}", TID ^ 1),
        (f"{INITIALISE} {COPY} {SIGNAL} cp.async.wait_all; {WAIT} {NEIGHBOURS}", TID ^ 1),
        (
            f"{INITIALISE} {COPY} cp.async.mbarrier.arrive.shared.b64 [base+2048];"
            f"mbarrier.arrive.shared.b64 _, [base+2048]; {WAIT} {NEIGHBOURS}",
            TID ^ 1,
        ),
        (f"cp.async.ca.shared.global [slot], [mine0+4], 4, first; cp.async.wait_all; {MINE}", (TID + 1) * (TID > 0)),
    ],
)
def test_enough_waiting(body, expected):
    np.testing.assert_array_equal(per_thread(body, words()), expected)


@pytest.mark.parametrize(
    ("body", "objection"),
    [
        (f"{COPY} {COMMIT} bar.sync 0; {MINE}", sim.MissingWait),
        (f"{COPY} cp.async.wait_group 0; {MINE}", sim.MissingWait),
        (f"{SECOND_COPY} {COMMIT} {COPY} {COMMIT} cp.async.wait_group 1; {MINE}", sim.MissingWait),
        (f"{COPY} {COMMIT} @first {COMMIT} cp.async.wait_group 1; {MINE}", sim.MissingWait),
        (f"{COPY} cp.async.wait_all; {NEIGHBOURS}", sim.RaceError),
        (f"{COPY} {COMMIT} st.shared.u32 [slot], 0;", sim.MissingWait),
        (f"{COPY} {COPY}", sim.MissingWait),
        (f"st.shared.u32 [slot], 0; bar.sync 0; {NEIGHBOURS} {COPY}", sim.RaceError),
        (f"{COPY} st.global.u32 [mine0], 99; cp.async.wait_all;", sim.MissingWait),
        (f"{INITIALISE} {SIGNAL} {COPY} {WAIT} {MINE}", sim.MissingWait),
        (f"{INITIALISE} {COPY} mbarrier.arrive.shared.b64 _, [base+2048]; {WAIT} {MINE}", sim.MissingWait),
        (f"{INITIALISE} st.shared.u32 [slot], 0; {SIGNAL} {WAIT} {NEIGHBOURS}", sim.RaceError),
        (f"{INITIALISE} {COPY} cp.async.mbarrier.arrive.shared.b64 [base+2048]; {WAIT}", sim.Deadlock),
        ("cp.async.ca.shared.global [slot], [mine0], 4, 5;", sim.UndefinedBehavior),
        ("cp.async.ca.shared.global [slot], [mine0+256], 4;", sim.BadAddress),
        ("cp.async.cg.shared.global [slot], [mine0], 4;", sim.InvalidPtx),
    ],
)
def test_objections(body, objection):
    with pytest.raises(objection):
        run(body, words())


def test_a_short_source_is_filled_with_zeros_and_not_read_past():
    source, out = aligned(np.arange(1, 38, dtype=np.uint8)), aligned(np.full(512, 255, np.uint8))
    body = """
        mad.wide.u32 d0, tid, 16, arg0; mad.wide.u32 d1, tid, 16, arg1; mad.lo.u32 r4, tid, 16, base;
        mad.lo.s32 r5, tid, -16, 37; min.relu.s32 r5, r5, 16;
        cp.async.cg.shared.global.L2::128B [r4], [d0], 16, r5; cp.async.wait_all;
        ld.shared.v4.u32 {r0, r1, r2, r3}, [r4]; st.global.v4.u32 [d1], {r0, r1, r2, r3};
    """
    run(body, source, out)
    assert out.tolist() == [*source, *[0] * (512 - 37)]
