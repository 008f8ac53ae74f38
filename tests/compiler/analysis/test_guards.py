"""A kernel is guarded by what it relies on and no more, and ordinary launches pass."""

import numpy as np
import pytest

import despina
import despina.language as tl


@pytest.fixture(autouse=True)
def simulated():
    with despina.configure(target="sm_90"):
        yield


@despina.jit
def rotate(x, out, start, size, AS_ADDRESS: tl.constexpr):
    at = tl.arange(0, 1024)
    turned = (start + at) % size
    tl.store(out + at, tl.load(x + turned) if AS_ADDRESS else turned)


def test_a_remainder_is_guarded_only_if_the_code_relies_on_its_counting_up():
    x, out = np.arange(4096, dtype=np.int32), np.zeros(1024, np.int32)
    assert not rotate[(1,)](x, out, 32, 63, False).lowered.guard
    # Neighbours share one division here, which a negative start must not use.
    assert "p2 >= 0" in rotate[(1,)](x, out, -32, 64, False).lowered.guard
    assert (out == np.fmod(np.arange(1024) - 32, 64)).all()
    compiled = rotate[(1,)](x[2048:], out, -32, 64, True)
    assert "p2 >= 0" in compiled.lowered.guard and "ld.global.v4" in compiled.lowered.ptx
    assert (out == 2048 + np.fmod(np.arange(1024) - 32, 64)).all()


@despina.jit
def grouped_matmul(a, b, c, M, N, K, GROUP: tl.constexpr):
    """Its tile order makes range analysis overestimate, as most matmuls' does."""
    band = GROUP * tl.cdiv(N, 128)
    top = tl.program_id(0) // band * GROUP
    height, within = tl.minimum(tl.cdiv(M, 128) - top, GROUP), tl.program_id(0) % band
    rows, columns = (top + within % height) * 128 + tl.arange(0, 128), within // height * 128 + tl.arange(0, 128)
    steps, total = tl.arange(0, 64), tl.zeros((128, 128), tl.float32)
    for k in range(0, K, 64):
        left = tl.load(a + ((rows % M)[:, None] * K + k + steps[None, :]))
        total = tl.dot(left, tl.load(b + ((k + steps)[:, None] * N + (columns % N)[None, :])), total)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(tl.float16), inside)


@pytest.mark.parametrize("shape", [(16, 16, 16), (1152, 128256, 8192), (65536, 4096, 14336), (16, 262144, 2048)])
def test_ordinary_matmuls_pass_their_guard(shape):
    x = np.zeros(16, np.float16)
    lowered = grouped_matmul.warmup(x, x, x, *shape, 8, grid=(1,)).lowered
    names = {f"p{at}": value for at, value in enumerate([256, 512, 768, *shape])}
    names |= {"g0": despina.cdiv(shape[0], 128) * despina.cdiv(shape[1], 128), "g1": 1, "g2": 1}
    assert len(lowered.tensor_maps) == 3 and eval(lowered.guard, names)


def test_a_simple_kernel_has_no_guard_and_need_not_ask_for_sizes():
    @despina.jit
    def double(x, n):
        at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(x + at, 2 * tl.load(x + at, at < n), at < n)

    lowered = double[(1,)](np.ones(64, np.float32), 64).lowered
    assert not lowered.guard and lowered.size_check.limits == ((0, 2**32),)
    assert [eval(lowered.size_check.shortcut, {"g0": programs}) for programs in (2**20, 2**20 + 1)] == [True, False]
