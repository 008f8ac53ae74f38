"""Inline PTX on the interpreter, which hands it to the simulator."""

import numpy as np
import pytest

import despina
import despina.language as tl
from despina.core.errors import KernelError


@despina.jit
def unary(x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)
    result = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tl.load(x + at)], out.dtype.element_ty, True, PACK)
    tl.store(out + at, result)


@pytest.mark.parametrize("size", [4, 64, 2048])
def test_a_pack_holds_neighbouring_elements(size):
    x = np.arange(size).astype(np.uint8)
    out = np.zeros_like(x)
    unary[(1,)](x, out, "prmt.b32 $0, $1, 0, 0x0123;", "=r,r", 4, size)
    np.testing.assert_array_equal(out, x.reshape(-1, 4)[:, ::-1].ravel())


def test_narrow_results_of_wide_operands():
    x, out = np.float32([1, 2, 3, 4]), np.zeros(4, np.float16)
    unary[(1,)](x, out, "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", 2, 4)
    assert out.tolist() == [1, 2, 3, 4]


def test_each_program_sees_its_own_id():
    @despina.jit
    def kernel(out):
        block = tl.inline_asm_elementwise("mov.u32 $0, %ctaid.x;", "=r", [], tl.int32, True, 1)
        tl.store(out + tl.program_id(0), block)

    out = np.zeros(3, np.int32)
    kernel[(3,)](out)
    assert out.tolist() == [0, 1, 2]


def test_text_may_use_memory_under_a_predicate():
    @despina.jit
    def kernel(out):
        at = tl.arange(0, 128)
        tl.inline_asm_elementwise("@$3 st.global.b32 [$1], $2;", "=r,l,r,b", [out + at, at, at < 3], tl.int32, False, 1)

    out = np.zeros(3, np.int32)
    kernel[(1,)](out)
    assert out.tolist() == [0, 1, 2]


def test_a_small_tile_may_be_stored():
    @despina.jit
    def kernel(out):
        at = tl.arange(0, 4)
        tl.inline_asm_elementwise("st.global.b32 [$1], $2;", "=r,l,r", [out + at, at], tl.int32, False, 1)

    out = np.zeros(4, np.int32)
    kernel[(1,)](out)
    assert out.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("text", "constraints", "expected"),
    [("mov.b32 $0, $1;", "=r,r,r", "2 input constraints"), ("frobnicate.b32 $0, $1;", "=r,r", "frobnicate")],
)
def test_faults_point_at_the_kernel(text, constraints, expected):
    x = np.zeros(4, np.int32)
    with pytest.raises(KernelError, match=f"(?s){expected}.*inline_asm_elementwise"):
        unary[(1,)](x, x, text, constraints, 1, 4)
