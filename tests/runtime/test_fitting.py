"""A compilation fits its target, with a ledger that is true, or is refused with a suggestion that does fit."""

import pickle
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import despina
import despina.language as tl
from despina.compiler import pipeline
from despina.core.targets import TARGETS
from despina.sim.shared_memory import SharedMemory
from despina.sim.tensor_memory import TensorMemory

pytestmark = pytest.mark.filterwarnings("ignore::despina.DespinaWarning")

SEEDS = range(40)
TYPES = (np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn, np.int8)


@despina.jit
def pointers(a, b, c, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), c.dtype.element_ty)
    for start in range(0, k, BLOCK_K):
        depth = start + tl.arange(0, BLOCK_K)
        left = tl.load(a + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        right = tl.load(b + columns * k + depth[:, None], mask=(columns < n) & (depth[:, None] < k), other=0.0)
        total = tl.dot(left, right, total, out_dtype=total.dtype)
    tl.store(c + rows * n + columns, total, mask=(rows < m) & (columns < n))


@despina.jit
def descriptors(a, b, c, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    row, column = tl.program_id(0) * BLOCK_M, tl.program_id(1) * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), c.dtype)
    for start in range(0, k, BLOCK_K):
        total = tl.dot(a.load([row, start]), b.load([column, start]).T, total, out_dtype=total.dtype)
    c.store([row, column], total)


@despina.jit
def scaled(a, b, c, scales, m, n, k, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        depth, groups = start + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_K // 32)[None, :]
        left = tl.load(a + rows * k + depth[None, :], mask=(rows < m) & (depth[None, :] < k), other=0.0)
        inside = (columns[None, :] < n) & (depth[:, None] < k)
        right = tl.load(b + columns[None, :] * k + depth[:, None], mask=inside, other=0.0)
        left_scales = tl.load(scales + rows * 16 + groups)
        right_scales = tl.load(scales + columns[:, None] * 16 + groups)
        total = tl.dot_scaled(left, left_scales, "e4m3", right, right_scales, "e4m3", total)
    tl.store(c + rows * n + columns[None, :], total, mask=(rows < m) & (columns[None, :] < n))


class Trial(NamedTuple):
    """`settings` has the constexprs and the launch options, and after a suggestion perhaps block shapes too."""

    kernel: despina.JITFunction
    target: str
    dtype: type
    settings: dict
    strict: bool = False

    def following(self, suggestion):
        return self._replace(settings=self.settings | suggestion)

    def run(self):
        """Small whole numbers, so that every type and order of summation gives the exact product."""
        keywords = {name: value for name, value in self.settings.items() if "." not in name}
        rows, columns, depth = (keywords[f"BLOCK_{axis}"] for axis in "MNK")
        m, n, k = rows - 3, max(16, columns - 16), depth + 16
        generator = np.random.default_rng(0)
        a, b = (generator.integers(-2, 3, (size, k)).astype(np.float32).astype(self.dtype) for size in (m, n))
        c = np.full((m, n), -99, np.int32 if self.dtype is np.int8 else np.float32)
        arguments, factor = [a, b, c], 1
        if self.kernel is descriptors:
            shapes = {"a": (rows, depth), "b": (columns, depth), "c": (rows, columns)}
            blocks = [self.settings.get(f"{name}.block_shape", shape) for name, shape in shapes.items()]
            arguments = list(map(despina.TensorDescriptor.from_tensor, arguments, blocks))
        elif self.kernel is scaled:
            # As an exponent, 128 stands for two.
            arguments, factor = [*arguments, np.full((max(rows, columns), 16), 128, np.uint8)], 4
        with despina.configure(target=self.target, strict=self.strict):
            compiled = self.kernel[1, 1](*arguments, m, n, k, **keywords)
        np.testing.assert_array_equal(c, factor * a.astype(np.float32) @ b.astype(np.float32).T)
        return compiled


def tiles(rows, columns, depth, **options):
    return {"BLOCK_M": rows, "BLOCK_N": columns, "BLOCK_K": depth, **options}


def draw(seed):
    choose = random.Random(seed).choice
    kernel, target = choose([pointers, pointers, descriptors, scaled]), list(TARGETS)[seed % len(TARGETS)]
    dtype = ml_dtypes.float8_e4m3fn if kernel is scaled else choose(TYPES)
    rows, columns, depth = choose([32, 64, 128, 128, 256]), choose([32, 64, 128, 256]), choose([32, 64, 128, 256])
    # These operands cannot lie whole in shared memory.
    if TARGETS[target].capabilities & {"wgmma", "tcgen05"} and kernel is not scaled and choose([False, False, True]):
        rows, columns, depth = 128, 128, 1024 // np.dtype(dtype).itemsize
    warps = max(choose([2, 4, 8]), rows * columns // 4096)
    settings = tiles(rows, columns, depth, num_warps=warps, num_stages=choose([1, 2, 3, 4, 6]))
    return Trial(kernel, target, dtype, settings, strict=choose([False, True]))


@pytest.fixture
def touched(monkeypatch):
    """Every byte of shared memory, and every column of tensor memory, that the simulator reads or writes."""
    marks = {"shared": np.zeros(256 * 1024, bool), "tensor": np.zeros(512, bool)}
    locate, cells = SharedMemory._locate, TensorMemory.cells

    def mark_bytes(memory, addresses, threads, size):
        rows, granules = locate(memory, addresses, threads, size)
        marks["shared"].reshape(-1, size)[rows] = True
        return rows, granules

    def mark_columns(memory, lanes, column, count, thread):
        marks["tensor"][column : column + count] = True
        return cells(memory, lanes, column, count, thread)

    monkeypatch.setattr(SharedMemory, "_locate", mark_bytes)
    monkeypatch.setattr(TensorMemory, "cells", mark_columns)
    return marks


def check_ledger(compiled, touched):
    lowered, report = compiled.lowered, compiled.report
    assert report.highest_shared_byte < lowered.shared_bytes <= compiled.variant.target.shared_limit
    assert report.highest_tensor_column < lowered.tensor_columns == report.tensor_columns_allocated <= 512
    assert touched["shared"].any() == (report.highest_shared_byte >= 0)
    for entry in lowered.ledger:
        assert (
            entry.offset + entry.size
            <= {"shared": lowered.shared_bytes, "tensor": lowered.tensor_columns}[entry.memory]
        )
        touched[entry.memory][entry.offset : entry.offset + entry.size] = False
    assert not touched["shared"].any() and not touched["tensor"].any()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_kernel_fits_or_is_told_what_would(seed, touched):
    trial = draw(seed)
    try:
        compiled = trial.run()
    except despina.OutOfResources as error:
        assert error.required > error.limit and error.suggestion, trial
        compiled = trial.following(error.suggestion).run()
    check_ledger(compiled, touched)


def refusal(trial):
    with pytest.raises(despina.OutOfResources) as caught:
        trial.run()
    return caught.value


TOO_DEEP = Trial(pointers, "sm_90", np.float32, tiles(64, 64, 512, num_warps=8))


@pytest.fixture
def exact_dots(monkeypatch):
    """Multiply-adds read both operands from shared memory, and have nothing to fall back on."""
    monkeypatch.setenv("TRITON_F32_DEFAULT", "ieee")
    with despina.configure():
        yield
    monkeypatch.undo()
    despina.configure()


@pytest.mark.parametrize(("target", "rows"), [("sm_90", 64), ("sm_100", 128)])
def test_operands_too_large_for_shared_memory_go_through_registers(target, rows, touched):
    compiled = TOO_DEEP._replace(target=target).following({"BLOCK_M": rows}).run()
    assert "mma.sync" in compiled.asm["ptx"] and "dots use mma.sync from registers" in compiled.explain()
    check_ledger(compiled, touched)


@pytest.mark.usefixtures("exact_dots")
@pytest.mark.parametrize(
    ("trial", "suggestion"),
    [
        (TOO_DEEP, {"BLOCK_K": 256}),
        (TOO_DEEP.following({"BLOCK_K": 1024}), {"BLOCK_K": 256}),
        (TOO_DEEP._replace(strict=True).following({"num_stages": 3}), {"BLOCK_K": 256, "num_stages": 1}),
        (TOO_DEEP._replace(strict=True).following({"BLOCK_K": 128, "num_stages": 5}), {"num_stages": 3}),
        (
            TOO_DEEP._replace(kernel=descriptors),
            {"BLOCK_K": 256, "a.block_shape": (64, 256), "b.block_shape": (64, 256)},
        ),
    ],
)
def test_a_suggestion_changes_no_more_than_it_must(trial, suggestion, touched):
    error = refusal(trial)
    assert error.suggestion == suggestion
    assert all(f"{name}={value}" in str(error) for name, value in suggestion.items()) and "would fit" in str(error)
    check_ledger(trial.following(suggestion).run(), touched)


def test_running_out_of_tensor_memory_lists_columns():
    @despina.jit
    def gated(x, weights, scales, out, BLOCK_N: tl.constexpr):
        rows, columns, groups = tl.arange(0, 128), tl.arange(0, BLOCK_N), tl.arange(0, 4)[None, :]
        left = tl.load(x + rows[:, None] * 128 + rows[None, :])
        right = weights + columns[None, :] * 128 + rows[:, None]
        row_scales = tl.load(scales + rows[:, None] * 4 + groups)
        column_scales = tl.load(scales + columns[:, None] * 4 + groups)
        gate = tl.dot_scaled(left, row_scales, "e4m3", tl.load(right), column_scales, "e4m3")
        value = tl.dot_scaled(left, row_scales, "e4m3", tl.load(right + 32768), column_scales, "e4m3")
        tl.store(out + rows[:, None] * BLOCK_N + columns[None, :], gate * value)

    arguments = [np.zeros(1, dtype) for dtype in (*[ml_dtypes.float8_e4m3fn] * 2, np.uint8, np.float32)]
    with despina.configure(target="sm_100"):
        with pytest.raises(despina.OutOfResources) as caught:
            gated.warmup(*arguments, BLOCK_N=256, num_warps=8, grid=(1,))
        error = caught.value
        assert (error.name, error.limit, error.suggestion) == ("tensor memory", 512, {"BLOCK_N": 128})
        assert error.detail.count("256 columns") == 2 and "scales" in error.detail
        assert gated.warmup(*arguments, **error.suggestion, num_warps=8, grid=(1,)).lowered.tensor_columns == 512


@pytest.mark.usefixtures("exact_dots")
def test_the_search_runs_once_and_only_when_it_is_asked_for(monkeypatch):
    lowerings, lower = [], pipeline.lower
    monkeypatch.setattr(pipeline, "lower", lambda *arguments: lowerings.append(arguments) or lower(*arguments))
    with despina.configure(always_compile=True):
        error = refusal(TOO_DEEP)
    assert len(lowerings) == 1
    text = str(error)
    assert len(lowerings) == 3
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.suggestion) == (text, {"BLOCK_K": 256}) and len(lowerings) == 3


@pytest.mark.usefixtures("exact_dots")
def test_a_size_that_is_not_named_like_a_tile_is_changed_last():
    @despina.jit
    def kernel(data, HEAD_DIM: tl.constexpr, BLOCK: tl.constexpr):
        tile = tl.load(data + tl.arange(0, BLOCK)[:, None] * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :])
        other = tl.load(data + tl.arange(0, BLOCK)[None, :] * HEAD_DIM + tl.arange(0, HEAD_DIM)[:, None] + 16)
        tl.store(data + tl.arange(0, BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :], tl.dot(tile, other))

    with despina.configure(target="sm_90"), pytest.raises(despina.OutOfResources) as caught:
        kernel.warmup(np.zeros(1, np.float32), 256, 128, num_warps=8, grid=(1,))
    assert caught.value.suggestion == {"BLOCK": 64}
