"""Attention-like loops whose loads lie in branches, or whose tiles overflow the registers."""

import re

import pytest
import torch

import despina
import despina.language as tl
from despina.core import settings
from despina.core.targets import TARGETS
from despina.runtime.gpu import assembler
from despina.runtime.gpu.register_cap import capped

compiled_backends = pytest.mark.parametrize(
    "backend", ["sm_80", "sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
hopper = pytest.mark.parametrize("backend", ["sm_90"], indirect=True)


def small_integers(*shape, dtype=torch.float16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def notes_of(kernel):
    return "\n".join(note.text for note in kernel.notes)


@despina.jit
def two_dots(q, k, v, out, length, M: tl.constexpr, D: tl.constexpr, N: tl.constexpr, BRANCH: tl.constexpr):
    """`v` is contiguous along the ragged axis, as in a paged cache."""
    rows, d = tl.arange(0, M), tl.arange(0, D)
    queries, acc = tl.load(q + rows[:, None] * D + d[None, :]), tl.zeros((M, D), tl.float32)
    for start in range(0, length, N):
        n = start + tl.arange(0, N)
        keys_at, values_at = k + n[None, :] * D + d[:, None], v + n[:, None] + d[None, :] * 256
        values = tl.load(values_at, n[:, None] < length, 0.0)
        keys = tl.zeros((D, N), tl.float16)
        if BRANCH == "ragged":
            if start + N > length:
                values = tl.load(values_at, n[:, None] < length, 0.0)
                keys = tl.load(keys_at, n[None, :] < length, 0.0)
            else:
                values, keys = tl.load(values_at), tl.load(keys_at)
        elif BRANCH == "skips":
            if start != N:
                keys = tl.load(keys_at, n[None, :] < length, 0.0)
        elif BRANCH == "moves":
            keys = tl.load(keys_at, n[None, :] < length, 0.0) if start != N else tl.load(keys_at - N * D)
        else:
            keys = tl.load(keys_at, n[None, :] < length, 0.0)
        acc = tl.dot(tl.dot(queries, keys).to(tl.float16), values, acc)
    tl.store(out + rows[:, None] * D + d[None, :], acc)


def run_two_dots(backend, branch, m=64, d=32, n=32, **options):
    length = 5 * 32 + 3
    q, k, v = small_integers(m, d), small_integers(256, d), small_integers(d, 256)
    # What lies past the end must never reach the result.
    k[length:], v[:, length:] = torch.nan, torch.nan
    out = torch.empty(m, d, device=backend.device)
    kernel = two_dots[(1,)](*(x.to(backend.device) for x in (q, k, v)), out, length, m, d, n, branch, **options)
    keys = k[:length].double()
    if branch in ("skips", "moves"):
        keys[n : 2 * n] = 0 if branch == "skips" else keys[:n]
    assert torch.equal(out.cpu().double(), q.double() @ keys.T @ v[:, :length].double().T)
    return kernel


@compiled_backends
@pytest.mark.parametrize("branch", ["ragged", "skips"])
def test_loads_in_a_branch_are_pipelined(backend, branch):
    kernel = run_two_dots(backend, branch)
    assert sum(entry.stages > 1 for entry in kernel.lowered.ledger) == 2


@hopper
def test_a_merged_load_that_is_not_pipelined_keeps_its_wide_form(backend):
    ptx = run_two_dots(backend, "ragged", num_stages=1, exact_stages=True).asm["ptx"]
    # Two vectors of the queries, and one each of the keys and the values.
    assert ptx.count("ld.global.v4") == 4


@hopper
def test_a_branch_between_two_addresses_is_kept_and_noted(backend):
    assert "whose sides read different addresses" in notes_of(run_two_dots(backend, "moves"))


@pytest.mark.parametrize("backend", ["sm_80"], indirect=True)
def test_a_ring_is_read_after_the_dot_that_does_not_need_it(backend):
    steps = re.findall(r"= (shared_load|dot)\(", run_two_dots(backend, None).asm["ttgir"])
    assert steps == ["shared_load", "dot", "shared_load", "dot"]


@compiled_backends
def test_tiles_that_overflow_the_registers_get_more_warps(backend):
    kernel = run_two_dots(backend, None, m=128, d=128, n=128, num_warps=4, num_stages=2)
    assert "8 warps run each program" in notes_of(kernel)
    assert kernel.metadata.num_warps == 4 and kernel.metadata.threads >= 256


@despina.jit
def running_sum(x, out, count, READS_THREAD: tl.constexpr):
    at = tl.arange(0, 4096)
    total = tl.zeros((4096,), tl.float32)
    for row in range(count):
        total += tl.load(x + row * 4096 + at)
    if READS_THREAD:
        total += tl.inline_asm_elementwise("mov.u32 $0, %ntid.x;", "=r", [], tl.int32, True, 1) - 32
    tl.store(out + at, total)


@hopper
@pytest.mark.parametrize(
    ("reads_thread", "options", "threads"),
    [(False, {}, 64), (False, {"exact_warps": True}, 32), (False, {"maxnreg": 255}, 32), (True, {}, 32)],
)
def test_warps_are_kept_where_the_caller_depends_on_them(backend, reads_thread, options, threads):
    x, out = small_integers(3, 4096, dtype=torch.float32), torch.empty(4096)
    kernel = running_sum[(1,)](x, out, 3, reads_thread, num_warps=1, **options)
    assert torch.equal(out, x.sum(0)) and kernel.metadata.threads == threads
    assert ("depends on which threads there are" in notes_of(kernel)) == reads_thread


@hopper
def test_an_occupancy_hint_that_makes_the_assembler_spill_is_dropped(backend, ptxas):
    ptx = running_sum[(1,)](torch.zeros(3, 4096), torch.empty(4096), 3, False, num_warps=1).asm["ptx"]
    hint = re.search(r"\.minnctapersm \d+", ptx)[0]
    # That many blocks leave each thread 32 registers, which is half of its tile.
    assembly = assembler.assemble(ptx.replace(hint, ".minnctapersm 32"), "sm_90a", settings.current())
    assert assembly.spilled_bytes == (0, 0) and assembly.registers > 64


@despina.jit
def strided_product(a, b, out, depth, a_row, a_step, b_step, b_column):
    """No stride is known to be one, so each element keeps an address, which the compiler's estimate leaves out."""
    at, k = tl.arange(0, 64), tl.arange(0, 32)
    acc = tl.zeros((64, 64), tl.float32)
    for start in range(0, depth, 32):
        left = tl.load(a + at[:, None] % 61 * a_row + k[None, :] % 31 * a_step + start)
        right = tl.load(b + k[:, None] % 31 * b_step + at[None, :] % 61 * b_column + start)
        acc = tl.dot(left, right, acc)
    tl.store(out + at[:, None] * 64 + at[None, :], acc)


@pytest.mark.parametrize("backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_a_kernel_that_spills_all_the_same_is_built_again_with_more_warps(backend, ptxas):
    a, b = small_integers(1024), small_integers(1025)
    rows, steps = torch.arange(64)[:, None] % 61 * 7, torch.arange(32) % 31 * 3
    expected = sum(a[rows + steps + start].double() @ b[rows + steps + start].double().T for start in (0, 32))
    spills = []
    for exact in (True, False):
        out = torch.empty(64, 64, device=backend.device)
        arguments = a.to(backend.device), b.to(backend.device), out, 64, 7, 3, 3, 7
        kernel = strided_product.warmup(*arguments, grid=(1,), num_warps=1, exact_warps=exact)
        spills.append(sum(kernel.assemble().spilled_bytes))
        strided_product[(1,)](*arguments, num_warps=1, exact_warps=exact)
        assert torch.equal(out.cpu().double(), expected)
    assert spills[1] < spills[0] / 2 and "since ptxas spilled" in notes_of(kernel)
    assert f".reqntid {kernel.metadata.threads}" in kernel.asm["ptx"] and kernel.metadata.threads > 32


@despina.jit
def batch_of_one(q, k, v, out, length):
    at = tl.arange(0, 64)
    cells = at[:, None] * 64 + at[None, :]
    queries, acc = tl.load(q + cells), tl.zeros((1, 64, 64), tl.float32)
    for start in range(0, length, 64):
        scores = tl.dot(queries, tl.load(k + start * 64 + cells).T).reshape(1, 64, 64)
        weights = scores.to(tl.float16).reshape(64, 64)
        acc = tl.dot(weights, tl.load(v + start * 64 + cells), (-acc).reshape(64, 64)).reshape(1, 64, 64)
    tl.store(out + cells[None], acc)


@compiled_backends
def test_reshapes_around_a_dot_do_not_keep_it_from_overlapping(backend):
    q, k, v = small_integers(64, 64), small_integers(320, 64), small_integers(321, 64)[:320]
    out = torch.empty(64, 64, device=backend.device)
    kernel = batch_of_one[(1,)](*(x.to(backend.device) for x in (q, k, v)), out, 320)
    signs = torch.tensor([1, -1, 1, -1, 1]).repeat_interleave(64)
    assert torch.equal(out.cpu().double(), (q.double() @ k.double().T * signs) @ v.double())
    # A rotated loop has its first dot peeled off before it, and its last one after.
    assert kernel.asm["ttgir"].count("= async_dot") == (4 if kernel.variant.target.has("wgmma") else 0)


@despina.jit
def shallow_products(a_ptr, b_ptr, out_ptr, DEPTH: tl.constexpr):
    a = tl.make_tensor_descriptor(a_ptr, [128, DEPTH], [DEPTH, 1], [128, 16])
    b = tl.make_tensor_descriptor(b_ptr, [DEPTH, 128], [128, 1], [16, 128])
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, DEPTH, 16):
        total = tl.dot(a.load([0, start]), b.load([start, 0]), total)
    tl.make_tensor_descriptor(out_ptr, [128, 128], [128, 1], [128, 128]).store([0, 0], total.to(tl.float16))


@hopper
def test_a_cap_too_low_for_one_wgmma_is_given_up(backend, ptxas):
    a, b, out = small_integers(128, 256), small_integers(256, 128), torch.empty(128, 128, dtype=torch.float16)
    kernel = shallow_products[(1,)](a, b, out, 256, num_warps=8, num_stages=1)
    assert torch.equal(out.float(), a.float() @ b.float())
    assert capped(kernel.lowered, TARGETS["sm_90"], kernel.assemble().registers) is not None
    assert kernel.n_regs > 80 and not kernel.n_spills
