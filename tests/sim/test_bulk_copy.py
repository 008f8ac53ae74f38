"""Bulk copies, tensor maps and the tensor memory accelerator."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from despina import sim
from despina.core.tensor_map import without_large_tensor_bit

from .harness import aligned, kernel, launch, noise, run, tensor_map, wait, without

SIGNAL = "[base+8192]"
LOAD = "shared::cluster.global.mbarrier::complete_tx::bytes"
STORE = "global.shared::cta.bulk_group"
FINISH = "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group 0;"


def expect(nbytes):
    return f"mbarrier.init.shared.b64 {SIGNAL}, 1; mbarrier.arrive.expect_tx.shared.b64 _, {SIGNAL}, {nbytes};"


def alone(body, *arguments, arrays=()):
    return run(body, *arguments, threads=1, shared=8200, arrays=arrays)


def box_at(corner):
    return f"[arg0, {{{', '.join(str(index) for index in reversed(corner))}}}]"


def load_box(array, box, corner, swizzle=0, at=0, **options):
    """Shared memory as it is after the load."""
    out = aligned(np.zeros(box, array.dtype))
    body = f"""
        prefetch.tensormap [arg0]; {expect(out.nbytes)}
        cp.async.bulk.tensor.{len(box)}d.{LOAD} [base+{at}], {box_at(corner)}, {SIGNAL};
        {wait("base+8192", 0)}
        cp.async.bulk.{STORE} [arg1], [base+{at}], {out.nbytes}; {FINISH}
    """
    alone(body, tensor_map(array, box, swizzle, **options), out, arrays=[array])
    return out


def store_box(array, tile, corner, swizzle=0, operation="cp.async.bulk.tensor.{}d.{}", **options):
    body = f"""
        {expect(tile.nbytes)} cp.async.bulk.{LOAD} [base], [arg1], {tile.nbytes}, {SIGNAL};
        {wait("base+8192", 0)}
        {operation.format(tile.ndim, STORE)} {box_at(corner)}, [base]; {FINISH}
    """
    alone(body, tensor_map(array, tile.shape, swizzle, **options), tile, arrays=[array.base])


def window(corner, box):
    """The box within a tensor that has been padded by 16 on every side."""
    return tuple(slice(16 + start, 16 + start + size) for start, size in zip(corner, box))


@pytest.mark.parametrize(
    ("shape", "box", "corner"),
    [
        ((20,), (16,), (8,)),
        ((5, 12), (4, 8), (-1, -4)),
        ((5, 12), (4, 8), (6, 0)),
        ((3, 4, 8), (2, 3, 4), (2, 2, 4)),
        ((2, 2, 3, 4), (2, 1, 2, 8), (1, 1, 0, 0)),
    ],
)
def test_loads_fill_and_stores_clip(shape, box, corner):
    array, tile = noise(0, shape, np.float32), noise(1, box, np.float32)
    padded = np.pad(array, 16)
    np.testing.assert_array_equal(load_box(array, box, corner), padded[window(corner, box)])
    if min(corner) >= 0:
        padded[window(corner, box)] = tile
        store_box(array, tile, corner)
        np.testing.assert_array_equal(array, padded[window([0] * len(shape), shape)])


def test_rank_five():
    array = noise(0, (2, 3, 2, 3, 4), np.float64)
    np.testing.assert_array_equal(load_box(array, (1, 2, 2, 2, 2), (1, 1, 0, 1, 2)), array[1:, 1:, :, 1:, 2:])


def test_rows_that_end_inside_sixteen_bytes():
    storage = noise(0, (4, 16), bfloat16)
    before, tile, expected = storage.copy(), noise(1, (4, 16), bfloat16), np.full((4, 16), np.nan, np.float32)
    expected[:, :11] = storage[:, :11]
    out = aligned(np.zeros((4, 16), bfloat16))
    body = f"""
        {expect(128)} cp.async.bulk.tensor.2d.{LOAD} [base], [arg0, {{0, 0}}], {SIGNAL}; {wait("base+8192", 0)}
        cp.async.bulk.{STORE} [arg1], [base], 128; {FINISH}
    """
    alone(body, tensor_map(storage[:, :11], (4, 16), nan_fill=True, kind="bfloat"), out, arrays=[storage])
    np.testing.assert_array_equal(out.astype(np.float32), expected)
    store_box(storage[:, :11], tile, (0, 0))
    np.testing.assert_array_equal(storage, np.hstack([tile[:, :11], before[:, 11:]]))


@pytest.mark.parametrize(("swizzle", "rows_alike"), [(32, 4), (64, 2), (128, 1)])
@pytest.mark.parametrize("at", [0, 384])
def test_swizzles_follow_the_shared_address(swizzle, rows_alike, at):
    chunks = swizzle // 16
    array = noise(0, (16, 4 * chunks), np.float32)
    image = load_box(array, array.shape, (0, 0), swizzle, at)
    for row, chunk in np.ndindex(16, chunks):
        place = chunk ^ (row // rows_alike + at // 128) % chunks
        np.testing.assert_array_equal(image.reshape(16, -1, 4)[row, place], array.reshape(16, -1, 4)[row, chunk])
    if not at:
        restored = aligned(np.zeros_like(array))
        store_box(restored, image, (0, 0), swizzle)
        np.testing.assert_array_equal(restored, array)


@pytest.mark.parametrize(
    ("name", "dtype", "kind", "combine"),
    [
        ("add", np.float32, "float", np.add),
        ("add", bfloat16, "bfloat", np.add),
        ("max", np.float16, "float", np.maximum),
        ("min", np.int32, "int", np.minimum),
        ("xor", np.int32, "uint", np.bitwise_xor),
    ],
)
def test_reductions(name, dtype, kind, combine):
    array, tile = (aligned((noise(seed, (4, 8), np.float32) * 50).astype(dtype)) for seed in range(2))
    expected = np.vstack([array[:1], combine(array[1:], tile[:3])])
    store_box(array, tile, (1, 0), operation=f"cp.reduce.async.bulk.tensor.{{}}d.{{}}.{name}.tile", kind=kind)
    np.testing.assert_array_equal(array, expected)


PUBLISH = f"""
    st.shared.u32 [slot], tid;
    fence.proxy.async;
    bar.sync 0;
    @first cp.reduce.async.bulk.{STORE}.add.u32 [arg0], [base], 128;
    @first cp.reduce.async.bulk.{STORE}.add.u32 [arg0], [base], 128;
    {FINISH}
    bar.sync 0;
    st.shared.u32 [slot], 0; ld.global.u32 r0, [mine0]; add.u32 r0, r0, 1; st.global.u32 [mine0], r0;
"""


def test_two_reductions_in_flight_together():
    out = aligned(np.zeros(32, np.uint32))
    run(PUBLISH, out)
    np.testing.assert_array_equal(out, 2 * np.arange(32) + 1)


@pytest.mark.parametrize(
    ("body", "objection"),
    [
        (without(PUBLISH, "fence"), sim.MissingFence),
        (PUBLISH.replace("fence.proxy.async", "fence.proxy.async.global"), sim.MissingFence),
        (PUBLISH.replace("fence.proxy.async", "@first fence.proxy.async"), sim.MissingFence),
        ("fence.proxy.async;" + without(PUBLISH, "fence"), sim.MissingFence),
        (without(PUBLISH, r"bar\.sync", 0), sim.RaceError),
        (without(PUBLISH, r"bar\.sync", 1), sim.RaceError),
        (without(PUBLISH, "wait_group"), sim.MissingWait),
        (PUBLISH.replace("wait_group", "wait_group.read"), sim.MissingWait),
        (PUBLISH.replace("[base], 128", "[base], 120"), sim.UndefinedBehavior),
        (PUBLISH.replace("[arg0]", "[arg0+16]"), sim.BadAddress),
    ],
)
def test_objections_to_stores(body, objection):
    with pytest.raises(objection):
        run(body, aligned(np.zeros(32, np.uint32)))


def test_the_reader_may_fence_after_the_barrier():
    out = aligned(np.zeros(32, np.uint32))
    run(without(PUBLISH, "fence").replace("bar.sync 0;", "bar.sync 0; @first fence.proxy.async;"), out)
    assert out[5] == 11


FETCH = f"cp.async.bulk.tensor.1d.{LOAD} [base], [arg0, {{0}}], {SIGNAL};"


@pytest.mark.parametrize(
    ("body", "objection", "message"),
    [
        (f"{expect(64)} {FETCH} ld.shared.u32 r0, [base];", sim.MissingWait, "in flight"),
        (f"{expect(64)} {FETCH}", sim.MissingWait, "block exits"),
        (f"{expect(64)} {FETCH} st.global.u32 [arg1], 1; {wait('base+8192', 0)}", sim.MissingWait, "was written"),
        (f"{expect(80)} {FETCH} {wait('base+8192', 0)}", sim.Deadlock, "80 bytes expected, 64 in flight"),
        (
            f"{expect(64)} {FETCH} {FETCH.replace('[base]', '[base+128]')} {wait('base+8192', 0)}"
            "ld.shared.u32 r0, [base+128];",
            sim.MissingWait,
            "in flight",
        ),
        (expect(64) + FETCH.replace("[base]", "[base+64]"), sim.BadAddress, "multiple of 128"),
        (expect(64) + FETCH.replace("{0}", "{1}"), sim.BadAddress, "start on 16 bytes"),
        (expect(64) + FETCH.replace("1d", "2d").replace("{0}", "{0, 0}"), sim.UndefinedBehavior, "rank 1"),
        (expect(64) + FETCH.replace("arg0", "arg1"), sim.UndefinedBehavior, "no tensor map"),
        (f"cp.async.bulk.tensor.1d.{STORE} [arg0, {{-4}}], [base];", sim.BadAddress, "negative"),
    ],
)
def test_objections_to_tensor_copies(body, objection, message):
    array = noise(0, 32, np.float32)
    with pytest.raises(objection, match=message):
        alone(body, tensor_map(array, (16,)), array)


@pytest.mark.parametrize(
    "change",
    [
        {"address": 8},
        {"element_bytes": 3},
        {"dims": [64, 0]},
        {"dims": [64] * 6},
        {"strides_bytes": [136]},
        {"strides_bytes": []},
        {"box": [64, 257]},
        {"box": [4, 8]},
        {"swizzle_bytes": 64},
        {"swizzle_bytes": 256},
        {"nan_fill": True},
        {"kind": "complex"},
    ],
)
def test_the_drivers_rules(change):
    valid = {
        "address": 256,
        "element_bytes": 2,
        "dims": [64, 8],
        "strides_bytes": [128],
        "box": [64, 8],
        "swizzle_bytes": 128,
    }
    assert len(sim.encode_tensor_map(**valid)) == 128
    with pytest.raises(sim.InvalidLaunch):
        sim.encode_tensor_map(**valid | change)


def load_by_map(encoded, corner, array, mode=""):
    """The 64 words that a load brings."""
    out, rank = aligned(np.zeros(64, np.uint32)), 2 if mode else len(corner)
    body = f"""
        {expect(256)} cp.async.bulk.tensor.{rank}d{mode}.{LOAD} [base], {box_at(corner)}, {SIGNAL};
        {wait("base+8192", 0)}
        cp.async.bulk.{STORE} [arg1], [base], 256; {FINISH}
    """
    alone(body, encoded, out, arrays=[array])
    return out


def test_only_a_box_that_leaves_its_tensor_needs_the_base_to_exist():
    array = aligned(np.arange(64, dtype=np.uint32))
    encoded = sim.encode_tensor_map(array.ctypes.data - 2**32, 4, [2**30 + 64], [], [64], 0)
    np.testing.assert_array_equal(load_by_map(encoded, [2**30], array), array)
    for start in (2**30 + 32, 2**30 + 64):
        with pytest.raises(sim.BadAddress, match="base address"):
            load_by_map(encoded, [start], array)


def test_addresses_wrap_to_below_the_base():
    array = aligned(np.arange(128, dtype=np.uint32))
    encoded = sim.encode_tensor_map(array.ctypes.data + 256, 4, [64, *[2**31] * 2], [16, 2**33], [64, 1, 1], 0)
    # (2**31 - 1) * 2**33 is 2**64 - 2**33, and the other coordinate gives back all but 128 bytes of that.
    np.testing.assert_array_equal(load_by_map(encoded, [2**31 - 1, 2**29 - 8, 0], array), array[32:96])


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a"])
@pytest.mark.parametrize("words", [64, 2**15 - 4, 2**15])
def test_blackwell_needs_128_kib_behind_a_map_that_declares_as_much(target, words):
    array = aligned(np.zeros(words, np.uint32))
    encoded = sim.encode_tensor_map(array.ctypes.data, 4, [64, 2**29], [16], [64, 1], 0)
    assert int.from_bytes(encoded, "little") >> 85 & 1
    load = f"{expect(256)} cp.async.bulk.tensor.2d.{LOAD} [base], {box_at([0, 0])}, {SIGNAL}; {wait('base+8192', 0)}"
    ptx = kernel(load, [encoded], target=target)
    options = {"threads": 1, "shared": 8200, "arrays": [array]}
    assert launch(ptx, [without_large_tensor_bit(encoded)], **options).count("cp.async.bulk") == 1
    if target == "sm_90a" or words == 2**15:
        launch(ptx, [encoded], **options)
    else:
        with pytest.raises(sim.BadAddress, match="bit 85"):
            launch(ptx, [encoded], **options)


@pytest.mark.parametrize("swizzle", [0, 64])
def test_gather_of_four_rows(swizzle):
    array, rows = aligned(np.arange(240, dtype=np.uint32).reshape(10, 24)), [7, 10, -1, 2]
    out = load_by_map(tensor_map(array, (1, 16), swizzle), [*rows[::-1], 12], array, ".tile::gather4")
    expected = np.pad(array, 16)[np.add(rows, 16), 28:44].reshape(4, 4, 4)
    if swizzle:
        expected[2:] = expected[2:, [1, 0, 3, 2]]
    np.testing.assert_array_equal(out, expected.ravel())
    with pytest.raises(sim.UndefinedBehavior, match="one row"):
        load_by_map(tensor_map(array, (4, 16)), [*rows, 0], array, ".tile::gather4")


def test_scatter_of_four_rows():
    array, tile = aligned(np.zeros((10, 24), np.float32)), noise(0, (4, 16), np.float32)
    body = f"""
        {expect(256)} cp.async.bulk.{LOAD} [base], [arg1], 256, {SIGNAL};
        {wait("base+8192", 0)}
        cp.async.bulk.tensor.2d.tile::scatter4.{STORE} [arg0, {{12, 7, 10, 0, 2}}], [base]; {FINISH}
    """
    alone(body, tensor_map(array, (1, 16)), tile, arrays=[array])
    expected = np.zeros_like(array)
    expected[[7, 0, 2], 12:] = tile[[0, 2, 3], :12]
    np.testing.assert_array_equal(array, expected)


MIXED_FILL = f"""
    @first mbarrier.init.shared.b64 {SIGNAL}, 1; bar.sync 0; setp.lt.u32 p0, tid, 32; @!p0 bra CONSUME;
    @first mbarrier.expect_tx.relaxed.cta.shared.b64 {SIGNAL}, 128;
    @first cp.async.bulk.{LOAD} [base+128], [arg0+128], 128, {SIGNAL};
    cp.async.ca.shared.global [slot], [mine0], 4;
    cp.async.mbarrier.arrive.shared.b64 {SIGNAL};
    st.shared.b32 [slot+256], tid;
    bar.warp.sync -1;
    @first mbarrier.arrive.shared.b64 _, {SIGNAL};
    CONSUME: {wait("base+8192", 0)}
    ld.shared.b32 r0, [slot]; ld.shared.b32 r1, [base+260]; add.u32 r0, r0, r1; st.global.b32 [mine1], r0;
"""


def test_one_arrival_covers_a_bulk_copy_and_a_warps_copies_and_stores():
    source, out = aligned(np.arange(64, dtype=np.uint32)), aligned(np.zeros(64, np.uint32))
    run(MIXED_FILL, source, out, threads=64, shared=8200)
    np.testing.assert_array_equal(out, source + 1)
    for needed in (r"bar\.warp", r"cp\.async\.mbarrier", "expect_tx"):
        with pytest.raises(sim.RaceError):
            run(without(MIXED_FILL, needed), source, out, threads=64, shared=8200)
