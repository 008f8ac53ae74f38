"""Atomics against a loop over the threads, and the spin locks built from them."""

import operator

import numpy as np
import pytest
from ml_dtypes import bfloat16

from despina import sim

from .harness import aligned, noise, per_thread, run

CASES = [
    ("add.u32", np.uint32, np.add),
    ("add.u64", np.uint64, np.add),
    ("min.s32", np.int32, min),
    ("max.u32", np.uint32, max),
    ("max.s64", np.int64, max),
    ("and.b32", np.uint32, operator.and_),
    ("or.b64", np.uint64, operator.or_),
    ("xor.b32", np.uint32, operator.xor),
    ("exch.b32", np.uint32, lambda old, new: new),
    ("inc.u32", np.uint32, lambda old, limit: 0 if old >= limit else old + 1),
    ("dec.u32", np.uint32, lambda old, limit: limit if old == 0 or old > limit else old - 1),
    ("add.f32", np.float32, np.add),
    ("add.f64", np.float64, np.add),
    ("add.noftz.f16", np.float16, np.add),
    ("add.noftz.bf16", bfloat16, np.add),
]


@pytest.mark.parametrize(("operation", "dtype", "combine"), CASES)
@pytest.mark.parametrize("space", ["global", "shared"])
def test_colliding_threads_take_turns(operation, dtype, combine, space):
    generator, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    memory, values = (aligned((generator.standard_normal(64) * 4).astype(np.int64).astype(dtype)) for _ in range(2))
    places, found = aligned(generator.integers(0, 9, 64).astype(np.uint32)), aligned(np.zeros(64, dtype))
    expected, expected_found = memory.copy(), []
    for place, value in zip(places, values):
        expected_found.append(expected[place])
        expected[place] = combine(expected[place], value)
    bits = f"b{8 * size}"
    body = f"""
        .reg .{bits} v; ld.global.u32 r1, [mine1];
        mad.wide.u32 d0, tid, {size}, arg0; mad.wide.u32 d2, tid, {size}, arg2; mad.wide.u32 d3, tid, {size}, arg3;
        mad.wide.u32 d1, r1, {size}, arg0; mad.lo.u32 r2, tid, {size}, base; mad.lo.u32 r1, r1, {size}, base;
        ld.global.{bits} v, [d0]; st.shared.{bits} [r2], v; bar.sync 0;
        ld.global.{bits} v, [d2];
        atom.{space}.acq_rel.gpu.{operation} v, [{"d1" if space == "global" else "r1"}], v;
        st.global.{bits} [d3], v; bar.sync 0;
        {f"ld.shared.{bits} v, [r2]; st.global.{bits} [d0], v;" if space == "shared" else ""}
    """
    run(body, memory, places, values, found, threads=64)
    np.testing.assert_array_equal(memory, expected)
    np.testing.assert_array_equal(found, np.array(expected_found, dtype))


@pytest.mark.parametrize(
    ("form", "dtype", "combine"),
    [
        ("add.v4.f32", np.float32, np.add),
        ("add.noftz.v4.f16x2", np.float16, np.add),
        ("max.noftz.v4.bf16x2", bfloat16, np.maximum),
    ],
)
def test_vector_reductions(form, dtype, combine):
    memory, values = (
        noise(0, 16 // np.dtype(dtype).itemsize, dtype),
        noise(1, (32, 16 // np.dtype(dtype).itemsize), dtype),
    )
    expected = memory.copy()
    for row in values:
        expected = combine(expected, row)
    body = f"mad.wide.u32 d0, tid, 16, arg1; ld.v4.b32 {{r0, r1, r2, r3}}, [d0]; red.{form} [arg0], {{r0, r1, r2, r3}};"
    run(body, memory, values)
    np.testing.assert_array_equal(memory, expected)


def test_compare_and_swap_of_half_a_word():
    memory = aligned(np.array([7, 3], np.uint16))
    body = "cvt.u16.u32 h0, tid; add.u16 h1, h0, 2; atom.global.cas.b16 h2, [arg0+2], h0, h1; cvt.u32.u16 r0, h2;"
    assert per_thread(body, memory).tolist() == [max(3, tid | 1) for tid in range(32)]
    assert memory.tolist() == [7, 33]


def test_only_the_global_adder_flushes_subnormals():
    memory = aligned(np.zeros(32, np.uint32))
    body = """
        red.global.add.f32 [mine0], 0f00000005;
        st.shared.u32 [slot], 0; red.shared.add.f32 [slot], 0f00000005; ld.shared.u32 r0, [slot];
    """
    assert per_thread(body, memory).tolist() == [5] * 32
    assert not memory.any()


LOCKED_INCREMENT = """
    TRY: atom.acquire.gpu.global.cas.b32 r0, [arg0], 0, 1; setp.ne.u32 p0, r0, 0; @p0 bra TRY;
    ld.global.u32 r1, [arg0+4]; add.u32 r1, r1, 1; st.global.u32 [arg0+4], r1;
    atom.release.gpu.global.exch.b32 _, [arg0], 0;
"""


def test_a_lock_contended_by_lanes_and_blocks():
    state = aligned(np.zeros(2, np.uint32))
    run(LOCKED_INCREMENT, state, grid=3, threads=40)
    assert state.tolist() == [0, 120]


def test_blocks_may_wait_for_later_blocks():
    state, order = aligned(np.array([19], np.uint32)), aligned(np.zeros(21, np.uint32))
    body = """
        SPIN: nanosleep.u32 20; ld.acquire.gpu.u32 r0, [arg0]; setp.ne.u32 p0, r0, block; @p0 bra SPIN;
        bar.sync 0; @!first ret;
        atom.add.u32 r1, [arg1+80], 1; mad.wide.u32 d0, r1, 4, arg1; st.u32 [d0], block;
        fence.acq_rel.gpu; red.add.s32 [arg0], -1;
    """
    run(body, state, order, grid=20, threads=64)
    assert order[:20].tolist() == list(reversed(range(20)))


def test_a_spin_that_keeps_writing_still_gives_way():
    state = aligned(np.zeros(2, np.uint32))
    body = """
        st.volatile.u32 [arg0], block;
        SPIN: red.add.u32 [arg0+4], 1; ld.volatile.u32 r0, [arg0]; setp.eq.u32 p0, r0, 0; @p0 bra SPIN;
    """
    run(body, state, grid=2, threads=1)
    assert state[0] == 1


def test_a_long_loop_of_volatile_loads_is_not_a_deadlock():
    body = "mov.u32 r0, 0; L: ld.volatile.u32 r1, [arg0]; add.u32 r0, r0, r1; setp.lt.u32 p0, r0, 500; @p0 bra L;"
    assert per_thread(body, aligned(np.ones(1, np.uint32)), grid=2)[0] == 500


def test_a_lock_that_is_never_released_is_a_deadlock():
    with pytest.raises(sim.Deadlock, match=r"loops without changing memory(.|\n)*atom\.acquire"):
        run(LOCKED_INCREMENT.replace("[arg0], 0;", "[arg0], 1;"), aligned(np.zeros(2, np.uint32)), grid=2, threads=1)
