"""Shuffles, votes and the other exchanges within a warp."""

import numpy as np
import pytest

from despina import sim

from .harness import per_thread

TID = np.arange(64)
LANE, FIRST = TID % 32, TID // 32 * 32


@pytest.mark.parametrize(
    ("shuffle", "source", "inside"),
    [
        ("bfly.b32 r0|p0, tid, 5, 31", TID ^ 5, True),
        ("idx.b32 r0|p0, tid, 35, 31", FIRST + 3, True),
        ("idx.b32 r0|p0, tid, r1, 31", FIRST + LANE * 3 % 32, True),
        ("idx.b32 r0|p0, tid, 2, 0x181f", TID // 8 * 8 + 2, True),
        ("up.b32 r0|p0, tid, 3, 0", TID - 3, LANE >= 3),
        ("up.b32 r0|p0, tid, 3, 0x1800", TID - 3, LANE % 8 >= 3),
        ("down.b32 r0|p0, tid, 3, 31", TID + 3, LANE < 29),
        ("down.b32 r0|p0, tid, 3, 0x101f", TID + 3, LANE % 16 < 13),
    ],
)
def test_shuffles(shuffle, source, inside):
    actual = per_thread(f"mul.lo.u32 r1, tid, 3; shfl.sync.{shuffle}, -1; @!p0 add.u32 r0, r0, 100;", threads=64)
    np.testing.assert_array_equal(actual, np.where(inside, source, TID + 100))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("vote.sync.ballot.b32 r0, p1, -1;", [2**32 - 1, 0xFF]),
        ("vote.sync.ballot.b32 r0, !p1, -1;", [0, 0xFFFF_FF00]),
        ("vote.sync.all.pred p0, p1, -1; selp.u32 r0, 1, 0, p0;", [1, 0]),
        ("vote.sync.any.pred p0, !p1, -1; selp.u32 r0, 1, 0, p0;", [0, 1]),
        ("vote.sync.uni.pred p0, !p1, -1; selp.u32 r0, 1, 0, p0;", [1, 0]),
        ("redux.sync.add.u32 r0, tid, -1;", [496, 1520]),
        ("sub.s32 r1, 5, tid; redux.sync.max.s32 r0, r1, -1;", [5, 2**32 - 27]),
        ("sub.s32 r1, 5, tid; redux.sync.min.u32 r0, r1, -1;", [0, 2**32 - 58]),
        ("redux.sync.and.b32 r0, tid, -1;", [0, 32]),
        ("redux.sync.or.b32 r0, tid, -1;", [31, 63]),
        ("selp.u32 r1, 1, 0, p1; match.all.sync.b32 r0|p0, r1, -1;", [2**32 - 1, 0]),
    ],
)
def test_results_that_a_warp_shares(body, expected):
    np.testing.assert_array_equal(per_thread(f"setp.lt.u32 p1, tid, 40; {body}", threads=64), np.repeat(expected, 32))


def test_match_any():
    actual = per_thread("shr.u32 r1, tid, 2; cvt.u64.u32 d0, r1; match.any.sync.b64 r0, d0, -1;", threads=64)
    np.testing.assert_array_equal(actual, 0xF << LANE // 4 * 4)


def test_parts_of_a_warp_work_apart():
    body = "and.b32 r1, tid, 16; shl.b32 r1, 0xffff, r1; redux.sync.add.u32 r2, tid, r1; elect.sync r3|p0, r1;"
    actual = per_thread(f"{body} selp.u32 r0, r2, r3, p0;")
    assert actual.tolist() == [120] + [0] * 15 + [376] + [16] * 15


def test_exited_and_absent_lanes_do_not_take_part():
    body = "setp.lt.u32 p0, tid, 4; @p0 ret; activemask.b32 r1; redux.sync.add.u32 r2, 1, -1; xor.b32 r0, r1, r2;"
    assert per_thread(body, threads=12).tolist() == [0] * 4 + [0xFF0 ^ 8] * 8


def test_a_shuffle_waits_for_lanes_on_a_detour():
    body = """
        mov.u32 r1, tid; @first bra DETOUR;
        BACK: shfl.sync.idx.b32 r0, r1, 0, 31, -1; bra END;
        DETOUR: mov.u32 r1, 42; bra BACK;
        END:
    """
    assert per_thread(body, threads=64).tolist() == [42] * 32 + [32] * 32


def test_a_lane_outside_the_mask_gives_poison():
    actual = per_thread("setp.lt.u32 p0, tid, 8; @p0 shfl.sync.down.b32 r0, tid, 4, 31, 0xff;")
    assert actual[:4].tolist() == [4, 5, 6, 7] and np.isnan(actual[4:8].view(np.float32)).all()


@pytest.mark.parametrize(
    "body", ["@!first shfl.sync.idx.b32 r0, tid, 1, 31, -1;", "vote.sync.ballot.b32 r0, first, 1;"]
)
def test_the_mask_must_match_the_lanes_that_execute(body):
    with pytest.raises(sim.UndefinedBehavior):
        per_thread(body)


@pytest.mark.parametrize(
    ("form", "expected"), [("max", [10, 42]), ("min", [-20, 12]), ("max.abs", [20, 42]), ("min.NaN", [np.nan, 12])]
)
def test_extremes_of_floats(form, expected):
    body = f"""
        sub.s32 r1, tid, 20; cvt.rn.f32.s32 r1, r1; setp.eq.u32 p0, tid, 5; @p0 mov.b32 r1, 0x7fc00000;
        setp.ne.u32 p1, %laneid, 31; @p1 redux.sync.{form}.f32 r0, r1, 0x7fffffff;
    """
    result = per_thread(body, threads=64).view(np.float32)
    np.testing.assert_array_equal(result[LANE < 31], np.repeat(expected, 31))
