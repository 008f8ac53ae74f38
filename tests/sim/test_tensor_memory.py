"""Allocation of tensor memory, moves in and out of it, and the order that operations on it need."""

import numpy as np
import pytest

from despina import sim

from .harness import aligned, run, wait, without
from .layouts import move_registers
from .tensor_core import (
    ALLOCATE,
    COMMIT,
    FINISH,
    FREE,
    SIGNAL,
    blank_image,
    fill_shared,
    in_tensor_memory,
    load_all,
    padded,
    place,
    store_all,
)

CELLS = aligned(np.random.default_rng(0).integers(0, 2**32, (128, 32), np.uint32))
LOAD, STORE = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r0},", "tcgen05.st.sync.aligned.32x32b.x1.b32"
WAIT_LOAD, WAIT_STORE = "tcgen05.wait::ld.sync.aligned;", "tcgen05.wait::st.sync.aligned;"
BASES = {
    "32x32b": ([(1, 0), (2, 0), (4, 0), (8, 0), (16, 0)], [(0, 1), (0, 2), (0, 4)]),
    "16x32bx2": ([(1, 0), (2, 0), (4, 0), (8, 0), (0, 0)], [(0, 1), (0, 2), (0, 4)]),
    "16x64b": ([(8, 0), (0, 1), (1, 0), (2, 0), (4, 0)], [(0, 2), (0, 4), (0, 8)]),
    "16x128b": ([(0, 1), (0, 2), (1, 0), (2, 0), (4, 0)], [(8, 0), (0, 4), (0, 8)]),
    "16x256b": ([(0, 2), (0, 4), (1, 0), (2, 0), (4, 0)], [(0, 1), (8, 0), (0, 8)]),
}
"""The lane and column that each bit of a thread's lane, and of a register's number, adds."""


@pytest.mark.parametrize("shape", BASES)
@pytest.mark.parametrize("packs", [False, True])
def test_loads_and_stores(shape, packs):
    loaded, stored = aligned(np.zeros((128, 8), np.uint32)), aligned(np.zeros_like(CELLS))
    declare, vector, save = move_registers("v", 1, loaded)
    form = f"sync.aligned.{shape}.x{8 // {'16x128b': 2, '16x256b': 4}.get(shape, 1)}"
    first_lane, split = 16 * (shape != "32x32b"), 16 * (shape == "16x32bx2")
    address = f"[own+{first_lane << 16}]{f', {split}' * bool(split)}"
    body = f"""
        {store_all(0, CELLS)} {declare}
        tcgen05.ld.{form}{".pack::16b" * packs}.b32 {vector}, {address}; {WAIT_LOAD} {save}
        {"".join(f"not.b32 v{index}, v{index};" for index in range(8))}
        tcgen05.st.{form}{".unpack::16b" * packs}.b32 {address}, {vector}; {WAIT_STORE} {load_all(2, stored)}
    """
    in_tensor_memory(body, CELLS, loaded, stored)
    expected, bases = CELLS.copy(), np.array([*BASES[shape][0], *BASES[shape][1]])
    for thread, register in np.ndindex(128, 8):
        lane, column = ((thread % 32 + 32 * register) >> np.arange(8) & 1) @ bases
        lane, column = lane + thread // 32 * 32 + first_lane, (column << packs) + thread // 16 % 2 * split
        cells = CELLS[lane, column : column + 1 + packs]
        assert loaded[thread, register] == (cells.astype(np.uint16).view(np.uint32) if packs else cells)[0]
        expected[lane, column : column + 1 + packs] = ~cells
    compared = np.uint16 if packs else np.uint32
    np.testing.assert_array_equal(stored.astype(compared), expected.astype(compared))


@pytest.mark.parametrize(
    ("form", "quarters", "swizzle", "bits"),
    [
        ("128x256b", [0, 1, 2, 3], 64, 8),
        ("128x256b.b8x16.b4x16_p64", [0, 1, 2, 3], 0, 4),
        ("128x128b.b8x16.b6x16_p32", [0, 1, 2, 3], 0, 6),
        ("64x128b.warpx2::02_13", [0, 1, 0, 1], 0, 8),
        ("64x128b.warpx2::01_23", [0, 0, 1, 1], 0, 8),
        ("32x128b.warpx4", [0, 0, 0, 0], 0, 8),
    ],
)
def test_copies(form, quarters, swizzle, bits):
    width, image = 32 if "256b" in form else 16, blank_image()
    codes = np.random.default_rng(0).integers(0, 2**bits, (32 * len(set(quarters)), width), np.uint8)
    descriptor, out = place(image, 0, padded(codes, bits), swizzle), aligned(np.zeros((128, width // 4), np.uint32))
    body = f"{fill_shared(0)} @first tcgen05.cp.cta_group::1.{form} [tensor], {descriptor}; {FINISH} {load_all(1, out)}"
    in_tensor_memory(body, image, out)
    expected = codes.reshape(-1, 32, width)[quarters].reshape(128, width) << 2 * (bits == 4)
    np.testing.assert_array_equal(out.view(np.uint8), expected)


def test_fresh_memory_is_poison_and_the_report_counts_columns():
    out = aligned(np.zeros((128, 8), np.float32))
    report = in_tensor_memory(load_all(0, out), out, columns=64)
    assert np.isnan(out).all()
    assert (report.highest_tensor_column, report.tensor_columns_allocated) == (7, 64)


def test_allocations_are_apart_and_can_be_reused():
    out = aligned(np.zeros(4, np.uint32))
    body = f"""
        {ALLOCATE} [base], 256; {ALLOCATE} [base+4], 128; {ALLOCATE} [base+8], 128; ld.shared.b32 r0, [base+4];
        {FREE} r0, 128; {ALLOCATE} [base+12], 32; ld.shared.v4.b32 {{r0, r1, r2, r3}}, [base];
        {FREE} r0, 256; {FREE} r2, 128; {FREE} r3, 32; st.global.v4.b32 [arg0], {{r0, r1, r2, r3}};
    """
    assert run(body, out).tensor_columns_allocated == 512
    assert out.tolist() == [0, 256, 384, 256]


@pytest.mark.parametrize(
    ("body", "objection", "message"),
    [
        (f"{ALLOCATE} [base], 32;", sim.UndefinedBehavior, "still allocated"),
        (f"{ALLOCATE} [base], 96;", sim.UndefinedBehavior, "96 columns"),
        (f"@first {ALLOCATE} [base], 32;", sim.UndefinedBehavior, "collective"),
        (f"{ALLOCATE} [base], 32; {ALLOCATE} [base+4], 64;", sim.UndefinedBehavior, "may not grow"),
        (f"{ALLOCATE} [base], 512; {ALLOCATE} [base+4], 64;", sim.Deadlock, "holds 512 of 512"),
        (
            f"tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned; {ALLOCATE} [base], 32;",
            sim.UndefinedBehavior,
            "relinquished",
        ),
        (f"{ALLOCATE} [base], 64; {FREE} 0, 32;", sim.UndefinedBehavior, "no allocation"),
        (f"{ALLOCATE} [base], 32; {LOAD} [32];", sim.BadAddress, "column 32 is not allocated"),
        (f"{ALLOCATE} [base], 32; {FREE} 0, 32; {LOAD} [0];", sim.BadAddress, "column 0 is not allocated"),
        (f"{ALLOCATE} [base], 32; {LOAD} [0x200000];", sim.BadAddress, "all that warp 0 can reach"),
        (f"{ALLOCATE} [base], 32; {LOAD} [0x100000];", sim.BadAddress, "all that warp 0 can reach"),
        (f"{ALLOCATE} [base], 32; {LOAD} [tid];", sim.UndefinedBehavior, "differs within the warp"),
        (f"{ALLOCATE.replace('::1', '::2')} [base], 32;", sim.UnknownInstruction, "cta_group::1"),
    ],
)
def test_misuse(body, objection, message):
    with pytest.raises(objection, match=message):
        run(body)


DESCRIPTOR = place(blank_image(), 0, np.zeros((128, 32), np.uint8))
SHAPE = 1 << 4 | 1 << 17 | 8 << 24


def product(accumulator="[tensor]", a=DESCRIPTOR, guard="@first"):
    return f"{guard} tcgen05.mma.cta_group::1.kind::f16 {accumulator}, {a}, {DESCRIPTOR}, {SHAPE}, 0;"


@pytest.mark.parametrize(
    ("before", "needed", "after", "objection"),
    [
        (f"{STORE} [own], {{tid}};", WAIT_STORE, f"{LOAD} [own]; {WAIT_LOAD}", sim.MissingWait),
        (f"{LOAD} [own];", WAIT_LOAD, f"{STORE} [own], {{tid}}; {WAIT_STORE}", sim.MissingWait),
        (f"{LOAD} [own]; {WAIT_STORE}", WAIT_LOAD, "", sim.MissingWait),
        (f"{STORE} [own], {{tid}}; {WAIT_STORE}", "bar.sync 0;", product() + FINISH, sim.RaceError),
        (f"{LOAD} [own]; {WAIT_LOAD}", "bar.sync 0;", product() + FINISH, sim.RaceError),
        (product(), FINISH, "", sim.MissingWait),
        (product() + COMMIT, wait(SIGNAL, 0), f"{LOAD} [own]; {WAIT_LOAD}", sim.MissingWait),
        (product() + COMMIT, wait(SIGNAL, 0), "st.shared.b32 [slot], 0;", sim.MissingWait),
        (COMMIT + product() + wait(SIGNAL, 0), "bar.sync 0;" + COMMIT + wait(SIGNAL, 1), "", sim.MissingWait),
        (
            f"{product()} {COMMIT} @!leader bra LATER; {wait(SIGNAL, 0)} LATER:",
            "bar.sync 0;",
            f"{LOAD} [own]; {WAIT_LOAD}",
            sim.RaceError,
        ),
        (
            product(),
            f"{FINISH} bar.sync 0; @first mbarrier.init.shared.b64 [{SIGNAL}], 1; bar.sync 0;",
            product("[tensor+8]", "[tensor]") + FINISH,
            sim.MissingWait,
        ),
        (
            f"setp.eq.u32 p0, tid, 32; {product()}",
            "bar.sync 0;",
            product(guard="@p0") + FINISH.replace("@first", "@p0"),
            sim.RaceError,
        ),
        ("st.shared.b32 [slot], 0;", "fence.proxy.async;", f"bar.sync 0; {product()} {FINISH}", sim.MissingFence),
    ],
)
def test_what_must_come_between(before, needed, after, objection):
    in_tensor_memory(f"{fill_shared(0)} {before} {needed} {after}", blank_image())
    with pytest.raises(objection) as raised:
        in_tensor_memory(f"{fill_shared(0)} {before} {after}", blank_image())
    assert raised.type is objection


def test_a_second_commit_vouches_for_what_the_first_completed():
    body = f"""
        @first mbarrier.init.shared.b64 [base+16400], 1; {fill_shared(0)} {product()} @!leader bra OTHERS;
        {FINISH} {COMMIT.replace(SIGNAL, "base+16400")}
        OTHERS: {wait("base+16400", 0)} {LOAD} [own]; {WAIT_LOAD} st.global.b32 [mine1], r0;
    """
    out = aligned(np.ones(128, np.float32))
    in_tensor_memory(body, blank_image(), out)
    assert not out.any()


@pytest.mark.parametrize("fence", ["before", "after"])
def test_relaxed_mbarriers_need_the_fences(fence):
    body = f"""
        {fill_shared(0)} {STORE} [own], {{tid}}; {WAIT_STORE}
        tcgen05.fence::before_thread_sync;
        mbarrier.arrive.relaxed.cta.shared.b64 _, [base+16400];
        {wait("base+16400", 0).replace(".shared", ".relaxed.cta.shared")}
        tcgen05.fence::after_thread_sync;
        {product()} {FINISH}
    """
    in_tensor_memory(body, blank_image())
    with pytest.raises(sim.RaceError):
        in_tensor_memory(without(body, f"fence::{fence}"), blank_image())
