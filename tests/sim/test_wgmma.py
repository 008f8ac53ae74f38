"""`wgmma`: every layout of its operands, and what it owns until its wait."""

import numpy as np
import pytest

from despina import sim

from .harness import aligned, run, without
from .layouts import ELEMENTS, fragment_a, fragment_c, matrix, move_registers

COLUMNS, IMAGE_BYTES, SHARED_BASE = 128, 32768, 1024


def place(image, start, operand, swizzle, transposed):
    """Write an [M or N, K] operand by the canonical layouts of the PTX manual, and return its descriptor."""
    size, line = operand.itemsize, swizzle or 16
    leading, stride = 2048 if swizzle else 128, 1024
    for outer, k in np.ndindex(operand.shape):
        if not transposed:
            along_k = k * size if swizzle else k * size % 16 + k * size // 16 * leading
            offset = outer % 8 * line + outer // 8 * stride + along_k
        elif swizzle:
            offset = outer * size % line + outer * size // line * leading + k % 8 * line + k // 8 * stride
        else:
            offset = outer % 8 * size + outer // 8 * stride + k % 8 * 16 + k // 8 * leading
        offset ^= (offset >> 7) % (line // 16) << 4
        image[start + offset :][:size] = operand[outer, k : k + 1].view(np.uint8)
    mode = {0: 0, 128: 1, 64: 2, 32: 3}[swizzle]
    return (SHARED_BASE + start) >> 4 | leading >> 4 << 16 | stride >> 4 << 32 | mode << 62


def product(types, swizzle=128, transposes=(0, 0), from_registers=False, keep=1, signs=(1, 1)):
    """The statements of one product, its arguments, and the fragment that the second of those should end as."""
    result, left, right = types.split(".")
    depth = 32 // np.dtype(ELEMENTS[left]).itemsize
    (a, a_bits), (b, b_bits) = matrix(0, (64, depth), left), matrix(1, (COLUMNS, depth), right)
    c, c_bits = matrix(2, (64, COLUMNS), result)
    image, accumulator, a_fragment = aligned(np.zeros(IMAGE_BYTES, np.uint8)), fragment_c(c_bits), fragment_a(a_bits)
    a_operand = place(image, 0, a_bits, swizzle, transposes[0])
    b_operand = place(image, IMAGE_BYTES // 2, b_bits, swizzle, transposes[1])
    load_c, c_vector, store_c = move_registers("c", 1, accumulator)
    load_a, a_vector, _ = move_registers("a", 2, a_fragment)
    options = [keep, *signs * (result != "s32"), *transposes[from_registers:] * (depth == 16)]
    operands = ", ".join(map(str, [c_vector, a_vector if from_registers else a_operand, b_operand, *options]))
    fill = "".join(
        f"ld.global.v4.b32 {{r0, r1, r2, r3}}, [d0+{at}]; st.shared.v4.b32 [r4+{at}], {{r0, r1, r2, r3}};"
        for at in range(0, IMAGE_BYTES, 2048)
    )
    body = f"""
        mad.wide.u32 d0, tid, 16, arg0; mad.lo.u32 r4, tid, 16, base; {fill} {load_c} {load_a}
        fence.proxy.async.shared::cta;
        bar.sync 0;
        wgmma.fence.sync.aligned; BEFORE:
        wgmma.mma_async.sync.aligned.m64n{COLUMNS}k{depth}.{types} {operands}; DURING:
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
        {store_c} AFTER:
    """
    expected = signs[0] * signs[1] * a @ b.T + keep * c
    return body, (image, accumulator, a_fragment), fragment_c(expected.astype(ELEMENTS[result]))


def check(body, arguments, expected):
    run(body, *arguments, threads=128, shared=IMAGE_BYTES)
    np.testing.assert_array_equal(arguments[1], expected)


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("transposes", [(0, 0), (0, 1), (1, 0)])
def test_layouts(swizzle, transposes):
    check(*product("f32.bf16.bf16", swizzle, transposes))


@pytest.mark.parametrize("types", ["f32.f16.f16", "f16.f16.f16", "f32.tf32.tf32", "f32.e4m3.e5m2", "s32.s8.u8"])
@pytest.mark.parametrize("from_registers", [False, True])
def test_types(types, from_registers):
    check(*product(types, 64, from_registers=from_registers))


def test_scales():
    check(*product("f32.f16.f16", keep=0, signs=(-1, 1), transposes=(0, 1), from_registers=True))


@pytest.mark.parametrize(
    ("label", "statement", "objection"),
    [
        ("BEFORE", "mov.b32 c3, 0;", sim.MissingFence),
        ("BEFORE", "mov.b32 r0, c3;", sim.MissingFence),
        ("BEFORE", "mov.b32 a1, 0;", sim.MissingFence),
        ("BEFORE", "@first ret;", sim.UndefinedBehavior),
        ("DURING", "add.f32 r0, c3, c3;", sim.MissingWait),
        ("DURING", "mov.b32 c3, 0;", sim.MissingWait),
        ("DURING", "mov.b32 a1, 0;", sim.MissingWait),
        ("DURING", "bar.sync 0; st.shared.b32 [base+16384], 0;", sim.MissingWait),
        ("AFTER", "@first st.shared.b32 [base+16384], 0;", sim.RaceError),
        ("AFTER", "bar.warp.sync -1; @first st.shared.b32 [base+16384], 0;", sim.RaceError),
    ],
)
def test_objects_to_an_insertion(label, statement, objection):
    body, arguments, expected = product("f32.f16.f16", from_registers=True)
    with pytest.raises(objection):
        check(body.replace(f"{label}:", statement), arguments, expected)


@pytest.mark.parametrize(
    ("pattern", "objection"),
    [
        (r"fence\.proxy", sim.MissingFence),
        (r"bar\.sync", sim.RaceError),
        (r"wgmma\.fence", sim.MissingFence),
        ("commit_group", sim.MissingWait),
        ("wait_group", sim.MissingWait),
    ],
)
def test_objects_to_a_deletion(pattern, objection):
    body, arguments, expected = product("f32.f16.f16")
    with pytest.raises(objection):
        check(without(body, pattern), arguments, expected)


def test_operands_must_have_been_written():
    body, arguments, expected = product("f32.f16.f16")
    with pytest.raises(sim.UninitializedRead):
        check(body.replace("st.shared", "@first st.shared"), arguments, expected)


def test_operands_may_be_overwritten_after_a_wait_and_a_barrier():
    body, arguments, expected = product("f32.f16.f16")
    check(body.replace("AFTER:", "bar.sync 1, 128; st.shared.b32 [slot], 0;"), arguments, expected)


def test_a_descriptor_must_be_the_same_in_every_thread():
    body = """
        cvt.u64.u32 d0, tid; wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k8.f32.tf32.tf32 {r0, r1, r2, r3}, d0, d0, 0, 1, 1;
    """
    with pytest.raises(sim.UndefinedBehavior, match="descriptor of a wgmma differs"):
        run(body, threads=128)
