"""Loops at the ends of their types, NaN in reductions with indices, and booleans in memory."""

import math

import pytest
import torch

import despina
import despina.language as tl

MAX, MIN = 2**31 - 1, -(2**31)


@despina.jit
def count_turns(out, starts, stops, steps, LEAVES: tl.constexpr):
    case, turns = tl.program_id(0), 0
    for index in range(tl.load(starts + case), tl.load(stops + case), tl.load(steps + case)):  # noqa: B007
        turns += 1
        if LEAVES and turns > 99:
            break
    tl.store(out + 2 * case, turns)
    tl.store(out + 2 * case + 1, index, turns > 0)


@pytest.mark.parametrize("leaves", [False, True])
@pytest.mark.parametrize(
    ("dtypes", "ranges"),
    [
        ("int32 int32 int32", [(9, -1, -4), (5, 10, -3), (MIN, MAX, MAX), (MAX, MIN, MIN), (0, MAX, 2**30), (3, 3, 0)]),
        ("int64 int64 int32", [(2**63 - 9, 2**63 - 1, 5), (7 - 2**63, -(2**63), -3)]),
        ("uint32 uint32 int32", [(2**32 - 1, 0, MIN), (9, 0, -2), (2**32 - 5, 2**32 - 1, 3)]),
        ("int32 uint64 int64", [(-1, 2**63 + 5, 2**62 + 1), (-3, 2, -1), (9, 1, -4)]),
        ("int8 int8 int8", [(-128, 127, 100), (127, -128, -128)]),
    ],
)
def test_a_loop_makes_pythons_turns(backend, dtypes, ranges, leaves):
    columns = zip(zip(*ranges), dtypes.split())
    bounds = [torch.tensor(values, dtype=getattr(torch, name)).to(backend.device) for values, name in columns]
    out = torch.zeros(len(ranges), 2, dtype=torch.int64, device=backend.device)
    count_turns[(len(ranges),)](out, *bounds, leaves)
    lasts = [range(*bounds)[-1:] if bounds[2] else () for bounds in ranges]
    assert out[:, 0].tolist() == [len(range(*bounds)) if bounds[2] else 0 for bounds in ranges]
    assert [last % 2**64 for last in out[:, 1].tolist()] == [sum(last) % 2**64 for last in lasts]


@pytest.mark.parametrize("step", [2**30, -(2**30), 2**29 + 7, -(2**28) - 1])
def test_a_constant_step_stops_at_the_end_of_its_type(backend, step):
    @despina.jit
    def kernel(out, ends, STEP: tl.constexpr):
        case, turns, total = tl.program_id(0), 0, tl.zeros((), tl.int64)
        for index in range(tl.load(ends + 2 * case), tl.load(ends + 2 * case + 1), STEP):
            turns += 1
            total += index
        tl.store(out + 2 * case, turns)
        tl.store(out + 2 * case + 1, total)

    ends = [(MIN, MAX), (MAX, MIN), (MAX - 1, MAX), (MIN + 1, MIN), (0, MAX), (0, MIN), (5, 5)]
    out = torch.zeros(len(ends), 2, dtype=torch.int64, device=backend.device)
    kernel[(len(ends),)](out, torch.tensor(ends, dtype=torch.int32, device=backend.device), step)
    assert out.tolist() == [[len(range(*pair, step)), sum(range(*pair, step))] for pair in ends]


@pytest.mark.parametrize("backend", ["interpreter", "sm_80"], indirect=True)
@pytest.mark.parametrize("leaves", [False, True])
def test_a_step_of_zero_is_an_error(backend, leaves):
    start, stop, step = torch.tensor([[0], [5], [0]], dtype=torch.int32)
    with pytest.raises(Exception, match="the step of a range must not be zero"):
        count_turns[(1,)](torch.zeros(2, dtype=torch.int64), start, stop, step, leaves)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e5m2], ids=str)
def test_indices_skip_nan_as_values_do(backend, dtype):
    @despina.jit
    def kernel(x, values, indices):
        rows = tl.arange(0, 4)
        tile = tl.load(x + rows[:, None] * 4 + tl.arange(0, 4))
        largest, _ = tl.max(tile, 1, return_indices=True)
        tl.store(values + rows, largest)
        tl.store(values + 4 + rows, tl.max(tile, 1))
        tl.store(indices + rows, tl.argmax(tile, 1))
        tl.store(indices + 4 + rows, tl.argmin(tile, 1))

    nan, inf = math.nan, math.inf
    x = torch.tensor([[nan, 1, 3, 3], [2, nan, -1, nan], [nan, -inf, nan, -inf], [nan] * 4]).to(dtype)
    values, indices = torch.zeros(2, 4, device=backend.device), torch.zeros(2, 4, device=backend.device)
    kernel[(1,)](x.to(backend.device), values, indices)
    torch.testing.assert_close(values.cpu(), torch.tensor([[3, 2, -inf, nan]] * 2), equal_nan=True)
    assert indices.tolist() == [[2, 0, 1, 0], [1, 2, 1, 0]]


def test_a_bool_tensor_stores_truth(backend):
    @despina.jit
    def kernel(out, x):
        at = tl.arange(0, 16)
        values = tl.load(x + at)
        tl.store(out + at, values)
        tl.store(out + 16 + at, values.to(tl.int32) * 256)
        tl.atomic_store(out + 32 + at, values)
        tl.store(tl.make_block_ptr(out, (128,), (1,), (48,), (16,), (0,)), values)
        tl.make_tensor_descriptor(out, (128,), (1,), (16,)).store([64], values)
        rows = tl.make_tensor_descriptor(out, (8, 16), (16, 1), (1, 16))
        rows.scatter(values[None, :], tl.arange(5, 6), 0)
        tl.store(out + 96 + at, tl.load(out + at, at < 0, values))

    x = torch.tensor([0, 2, 256, -512] * 4, dtype=torch.float32, device=backend.device)
    out = torch.zeros(8, 16, dtype=torch.bool, device=backend.device)
    kernel[(1,)](out, x)
    assert out.view(torch.uint8)[:7].tolist() == [[0, 1, 1, 1] * 4] * 7
