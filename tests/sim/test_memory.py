"""Loads and stores in each state space, and bad addresses."""

import numpy as np
import pytest

from despina import sim

from .harness import aligned, kernel, launch, pack, per_thread, run

TID = np.arange(32)


def words(count):
    return aligned(np.arange(count, dtype=np.uint32))


@pytest.mark.parametrize(
    ("form", "registers", "size"),
    [
        ("u8", "h0", 1),
        ("b16", "h0", 2),
        ("f32", "r0", 4),
        ("b64", "d8", 8),
        ("v4.u8", "{h0, h1, h2, h3}", 4),
        ("v2.b16", "{h0, h1}", 4),
        ("v4.b32", "{r0, r1, r2, r3}", 16),
        ("v2.f64", "{d8, d9}", 16),
    ],
)
@pytest.mark.parametrize("generic", [False, True])
def test_a_copy_through_every_space(form, registers, size, generic):
    source = aligned(np.random.default_rng(0).integers(0, 256, (32, size), np.uint8))
    target = aligned(np.zeros_like(source))
    body = f"""
        .local .align 16 .b8 stack[32];
        mad.wide.u32 d0, tid, {size}, arg0; mad.wide.u32 d1, tid, {size}, arg1;
        mov.u64 d2, smem; xor.b32 r9, tid, 1; mad.wide.u32 d3, r9, {size}, d2; mad.wide.u32 d2, tid, {size}, d2;
        mov.u64 d4, stack;
        {"cvta.shared.u64 d2, d2; cvta.shared.u64 d3, d3; cvta.local.u64 d4, d4;" * generic}
        ld.global.{form} {registers}, [d0]; st.local.{form} [d4+16], {registers};
        mov.b16 h0, 0; mov.b32 r0, 0; mov.b64 d8, 0;
        ld.local.{form} {registers}, [d4+16]; st.shared.{form} [d2], {registers};
        bar.sync 0;
        ld.shared.{form} {registers}, [d3]; @!first st.global.{form} [d1], {registers};
    """
    for space in ("global", "shared", "local") * generic:
        body = body.replace(f"ld.{space}", "ld").replace(f"st.{space}", "st")
    run(body, source, target)
    np.testing.assert_array_equal(target, source[TID ^ 1] * (TID != 0)[:, None])


@pytest.mark.parametrize(
    "load",
    [
        "ld.global.nc.L1::evict_last.L2::128B.u32 r0, [mine0];",
        "ld.volatile.global.u32 r0, [mine0];",
        "ld.global.gpu.acquire.u32 r0, [mine0];",
        "createpolicy.fractional.L2::evict_first.b64 d0, 1.0; ld.global.cg.L2::cache_hint.u32 r0, [mine0], d0;",
        "prefetch.global.L2 [mine0]; add.u64 d0, mine0, 8; ld.relaxed.sys.u32 r0, [d0+-8];",
    ],
)
def test_qualifiers_change_no_result(load):
    np.testing.assert_array_equal(per_thread(load, words(32)), TID)


def test_narrow_loads_extend_by_their_type():
    data = aligned(np.full(32, 0x80F0, np.uint32))
    assert per_thread("ld.global.s8 r0, [mine0];", data)[0] == 2**32 - 16
    assert per_thread("ld.global.u8 r0, [mine0];", data)[0] == 0xF0
    assert per_thread("ld.global.s16 d0, [mine0]; mov.b64 {_, r0}, d0;", data)[0] == 2**32 - 1


def test_one_generic_load_may_reach_several_spaces():
    body = """
        st.shared.u32 [slot], 77; cvt.u64.u32 d0, slot; cvta.shared.u64 d0, d0;
        selp.b64 d0, d0, mine0, first; ld.u32 r0, [d0]; isspacep.shared p0, d0; @p0 add.u32 r0, r0, 1;
    """
    np.testing.assert_array_equal(per_thread(body, words(32)), [78, *TID[1:]])


def test_parameters_lie_at_their_natural_alignment():
    out = aligned(np.zeros(4, np.int32))
    ptx = """.entry k(.param .u8 a, .param .u64 .ptr .global .align 1 out, .param .s16 b, .param .align 8 .b8 c[8]) {
        .reg .b32 r<4>; .reg .b64 d<2>;
        ld.param.u8 r0, [a]; ld.param.s16 r1, [b]; ld.param.u32 r2, [c+4]; mov.u64 d1, c; ld.param.u32 r3, [d1];
        ld.param.u64 d0, [out]; st.global.v4.b32 [d0], {r0, r1, r2, r3};
    }"""
    launch(ptx, [np.uint8(200), out, np.int16(-3), np.uint64(9 << 32 | 8)], threads=1)
    assert out.tolist() == [200, -3, 9, 8]


def test_module_variables_are_initialised_and_outlive_a_launch():
    prelude = ".const .align 4 .b8 table[8] = {1, 2, 0, 0, 3};\n.visible .global .align 4 .u32 launches;"
    body = """
        mov.u64 d0, table; ld.const.u32 r0, [d0]; ld.const.u32 r1, [table+4]; add.u32 r0, r0, r1;
        atom.global.add.u32 r1, [launches], 1; add.u32 r0, r0, r1; st.global.u32 [arg0], r0;
    """
    out = words(1)
    program = sim.load(kernel(body, [out], prelude))
    for earlier in range(2):
        launch(program, [out], threads=1)
        assert out[0] == 0x201 + 3 + earlier


def test_static_shared_variables_come_before_the_dynamic_array():
    body = ".shared .align 4 .b8 flag[4]; st.shared.u32 [flag], 5; st.shared.u32 [slot], 6; ld.shared.u32 r0, [flag];"
    assert per_thread(body, shared=128).tolist() == [5] * 32


def test_pointers_in_memory_reach_overlapping_regions():
    data, other, out = words(64), words(16), words(32)
    table = aligned(
        np.array([data.ctypes.data + 8 * i if i % 2 else other.ctypes.data + 2 * i for i in range(32)], np.uint64)
    )
    body = "mad.wide.u32 d0, tid, 8, arg0; ld.global.u64 d0, [d0]; ld.global.u32 r0, [d0]; st.global.u32 [mine1], r0;"
    run(body, table, out, arrays=[data[:40], data[20:], other, other])
    np.testing.assert_array_equal(out, np.where(TID % 2, 2 * TID, TID // 2))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 r0, [mine0+4];", r"byte 128 of `array0`, which has 128(.|\n)*thread 31 \(warp 0, lane 31\)"),
        ("st.global.u32 [mine0+-4], tid;", "byte -4 of `array0`"),
        ("ld.global.u32 r0, [d0];", "never written"),
        ("mov.u64 d0, 0; st.u32 [d0], tid;", "global address 0x0"),
        ("ld.global.v2.u32 {r0, r1}, [mine0];", "not a multiple of 8(.|\n)*thread 1 "),
        ("st.shared.u32 [slot+2], tid;", "not a multiple of 4"),
        ("st.shared.u32 [slot+4000], tid;", "shared byte 4096, and the block has 4096"),
        ("st.shared.u32 [0], tid;", "shared byte -1024"),
        (".local .b8 stack[8]; st.local.u32 [stack+8], tid;", "local byte 8"),
        ("st.param.u32 [param0], tid;", "read-only"),
    ],
)
def test_bad_addresses(body, message):
    with pytest.raises(sim.BadAddress, match=message):
        run(body, words(32))


def test_a_vector_may_not_straddle_the_end_of_a_region():
    data = words(4)
    program = sim.load(kernel("ld.global.v4.u32 {r0, r1, r2, r3}, [arg0];", [data]))
    with pytest.raises(sim.BadAddress, match="which has 12"):
        sim.launch(program, (1, 1, 1), 32, 0, pack([data]), [sim.Region("x", data.ctypes.data, 12)])


def test_a_guard_keeps_a_bad_address_from_counting():
    np.testing.assert_array_equal(
        per_thread("mov.u32 r0, 9; @first ld.global.u32 r0, [mine0];", words(1)), 9 * (TID > 0)
    )


def test_an_unwritten_register_is_nan_in_every_format():
    bits = per_thread("")
    assert np.isnan(bits.view(np.float32)).all() and np.isnan(bits.view(np.float16)).all()
