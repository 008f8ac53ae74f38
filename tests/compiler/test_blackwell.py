"""tcgen05 and block-scaled dots. With no such card at hand, they are simulated and assembled."""

import shutil

import ml_dtypes
import numpy as np
import pytest

import despina
import despina.language as tl

FORMATS = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}


def check_machine_code(kernel):
    if kernel.lowered and shutil.which("ptxas"):
        assert kernel.assemble().cubin
    if kernel.lowered:
        used = [entry.offset + entry.size for entry in kernel.lowered.ledger if entry.memory == "tensor"]
        assert kernel.report.highest_tensor_column < max(used, default=0) <= kernel.lowered.tensor_columns <= 512


@despina.jit
def scaled(A, SA, B, SB, C, K, FA: tl.constexpr, FB: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr):
    """A is [M, K] and B is [N, K], in their own formats; the tile covers M and N."""
    rows, columns = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1])[:, None]
    PA: tl.constexpr = 2 if FA == "e2m1" else 1
    PB: tl.constexpr = 2 if FB == "e2m1" else 1
    total = tl.full((TILE[0], TILE[1]), 1.0, tl.float32)
    for first in range(0, K, TILE[2]):
        a = tl.load(A + tl.multiple_of((rows * K + first) // PA, (16, 16)) + tl.arange(0, TILE[2] // PA))
        b = tl.load(B + tl.multiple_of((columns * K + first) // PB, (16, 16)) + tl.arange(0, TILE[2] // PB))
        groups = first // GROUP + tl.arange(0, TILE[2] // GROUP)
        a_scale, b_scale = tl.load(SA + rows * (K // GROUP) + groups), tl.load(SB + columns * (K // GROUP) + groups)
        total = tl.dot_scaled(a, a_scale, FA, b.T, b_scale, FB, total)
    tl.store(C + rows * TILE[1] + columns.T, total)


def operand(generator, rows, depth, format, group):
    values = generator.choice([-4, -1.5, -1, 0, 0.5, 2, 3], (rows, depth))
    stored = values.astype(FORMATS[format]).view(np.uint8)
    if format == "e2m1":
        stored = stored[:, 0::2] | stored[:, 1::2] << 4
    factors = generator.choice([0.5, 1, 2, 4] if group == 32 else [0.75, 1, 1.5, 2], (rows, depth // group))
    scales = (np.log2(factors) + 127).astype(np.uint8) if group == 32 else factors.astype(FORMATS["e4m3"])
    return np.ascontiguousarray(stored), scales, values * np.repeat(factors, group, axis=1)


def run_scaled(target, formats, group, tile, **options):
    generator, depth = np.random.default_rng(0), 3 * tile[2]
    (a, a_scale, left), (b, b_scale, right) = (operand(generator, n, depth, f, group) for n, f in zip(tile, formats))
    out = np.full(tile[:2], np.nan, np.float32)
    with despina.configure(target=target):
        kernel = scaled[(1,)](a, a_scale, b, b_scale, out, depth, *formats, group, tile, **options)
    np.testing.assert_array_equal(out, 1 + left @ right.T)
    check_machine_code(kernel)
    return kernel


@pytest.mark.parametrize("target", [None, "sm_80", "sm_90", "sm_100", "sm_121"])
@pytest.mark.parametrize(
    ("formats", "group", "instruction"),
    [
        (("e4m3", "e5m2"), 32, "kind::mxf8f6f4.block_scale.scale_vec::1X"),
        (("e2m1", "e2m1"), 32, "block_scale.scale_vec::2X"),
        (("e2m1", "e2m1"), 16, "kind::mxf4nvf4.block_scale.scale_vec::4X"),
        (("e4m3", "e2m1"), 32, None),
    ],
)
def test_scaled_dots_are_native_where_they_can_be_and_the_same_everywhere(target, formats, group, instruction):
    kernel = run_scaled(target, formats, group, (128, 64, 128))
    if instruction and target in ("sm_100", "sm_121"):
        assert instruction in kernel.lowered.ptx
    elif target:
        assert any(note.kind == "emulated" and "block-scaled" in note.text for note in kernel.notes)


@pytest.mark.parametrize("target", ["sm_103", "sm_120"])
@pytest.mark.parametrize(("formats", "group"), [(("e5m2", "e4m3"), 32), (("e2m1", "e2m1"), 16)])
@pytest.mark.parametrize(
    ("tile", "warps", "stages"), [((128, 256, 64), 8, 2), ((256, 32, 256), 4, 1), ((128, 128, 128), 16, 2)]
)
def test_scales_reach_their_rows_in_any_tile(target, formats, group, tile, warps, stages):
    kernel = run_scaled(target, formats, group, tile, num_warps=warps, num_stages=stages)
    assert "block_scale" in kernel.lowered.ptx


@despina.jit
def one_scaled_dot(A, SA, C):
    rows = tl.arange(0, 128)[:, None]
    a, scale = tl.load(A + rows * 32 + tl.arange(0, 32)), tl.load(SA + rows * 4 + tl.arange(0, 4))
    tl.store(C + rows * 128 + tl.arange(0, 128), tl.dot_scaled(a, scale, "e2m1", a.T, tl.abs(scale), "e2m1"))


@pytest.mark.parametrize("target", [None, "sm_90", "sm_100", "sm_120"])
def test_an_e4m3_scale_has_no_sign_on_any_target(target):
    a, scale, values = operand(np.random.default_rng(2), 128, 64, "e2m1", 16)
    out = np.zeros((128, 128), np.float32)
    with despina.configure(target=target):
        one_scaled_dot[(1,)](a, -scale, out)
    np.testing.assert_array_equal(out, values @ values.T)


@despina.jit
def persistent_mixed(A, SA, B, C, K, TILES):
    """NVFP4 activations against BF16 weights, with the tile that overflows tensor memory if A is expanded there."""
    rows, columns = tl.arange(0, 128)[:, None], tl.arange(0, 256)[None, :]
    for tile in range(tl.program_id(0), TILES, tl.num_programs(0)):
        total = tl.zeros((128, 256), tl.float32)
        for first in range(0, K, 64):
            a = tl.load(A + (tile * 128 + rows) * (K // 2) + first // 2 + tl.arange(0, 32))
            a_scale = tl.load(SA + (tile * 128 + rows) * (K // 16) + first // 16 + tl.arange(0, 4))
            b = tl.load(B + (first + tl.arange(0, 64)[:, None]) * 256 + columns)
            total = tl.dot_scaled(a, a_scale, "e2m1", b, None, "bf16", total)
        tl.store(C + (tile * 128 + rows) * 256 + columns, total)


def test_an_expanded_operand_is_in_the_ledger():
    generator = np.random.default_rng(1)
    a, a_scale, left = operand(generator, 256, 128, "e2m1", 16)
    b, out = generator.integers(-2, 3, (128, 256)).astype(ml_dtypes.bfloat16), np.zeros((256, 256), np.float32)
    with despina.configure(target="sm_100"):
        kernel = persistent_mixed[(1,)](a, a_scale, b, out, 128, 2, num_warps=8)
    np.testing.assert_array_equal(out, left @ b.astype(np.float64))
    check_machine_code(kernel)
    owners = {(entry.owner.partition(" (")[0], entry.memory): entry.size for entry in kernel.lowered.ledger}
    assert (owners["expanded operand", "shared"], owners["accumulator", "tensor"]) == (128 * 64 * 2, 256)


@despina.jit
def several(A, B, C, K, COUNT: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    rows, columns, depth = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, 32)
    totals = [tl.full((M, N), number, tl.float32) for number in (0, 1, 2)[:COUNT]]
    for first in range(0, K, 32):
        a, b = tl.load(A + rows * K + first + depth), tl.load(B + (first + depth[:, None]) * N + columns)
        totals = [tl.dot(a, b, total) for total in totals]
    for number in tl.static_range(COUNT):
        tl.store(C + number * M * N + rows * N + columns, totals[number])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, ml_dtypes.float8_e4m3fn])
@pytest.mark.parametrize(
    ("count", "rows", "columns", "warps", "tensor_columns"),
    [(1, 128, 16, 16, 32), (2, 256, 128, 8, 512), (1, 128, 512, 8, 512), (3, 128, 256, 8, 0), (1, 64, 64, 4, 0)],
)
def test_accumulators_live_in_tensor_memory_where_they_fit(dtype, count, rows, columns, warps, tensor_columns):
    generator = np.random.default_rng(2)
    a, b = (generator.integers(-3, 4, shape).astype(dtype) for shape in ((rows, 96), (96, columns)))
    out = np.full((count, rows, columns), np.nan, np.float32)
    with despina.configure(target="sm_100"):
        kernel = several[(1,)](a, b, out, 96, count, rows, columns, num_warps=warps)
    product = a.astype(np.float64) @ b.astype(np.float64)
    np.testing.assert_array_equal(out, product + np.arange(count)[:, None, None])
    assert kernel.lowered.tensor_columns == tensor_columns
    if tensor_columns:
        check_machine_code(kernel)
