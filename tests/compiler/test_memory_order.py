"""A program sees its own accesses in order, and pays for that only where they may meet.

The simulator objects to any race, so a missing barrier fails here even though lockstep would hide it.
"""

import numpy as np
import pytest
import torch

import despina
import despina.language as tl

COMPILED = pytest.mark.parametrize("backend", ["sm_90", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


def agrees(backend, launch, *tensors):
    """Runs `launch` on copies of the tensors, there and on the interpreter. Gives the compiled kernel."""
    expected, got = [tensor.clone() for tensor in tensors], [tensor.clone().to(backend.device) for tensor in tensors]
    with despina.configure(target=None):
        launch(*expected)
    compiled = launch(*got)
    for ours, theirs in zip(got, expected):
        assert torch.equal(ours.cpu(), theirs)
    return compiled


def barriers(compiled):
    return compiled.report.count("bar.sync")


def small_integers(*shape):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).half()


@despina.jit
def append(out, steps, advance, width):
    at = tl.arange(0, 128)
    for step in range(steps):
        tl.store(out + step * advance + at, step, mask=at < width)


@COMPILED
@pytest.mark.parametrize(
    ("advance", "width", "meets"), [(40, 128, True), (99, 100, True), (100, 100, False), (-128, 128, False)]
)
def test_a_store_is_ordered_only_if_it_may_meet_its_last_iteration(backend, advance, width, meets):
    compiled = agrees(backend, lambda out: append[(1,)](out[1024:], 8, advance, width), torch.zeros(2048).int())
    if backend.device == "cpu":
        assert bool(barriers(compiled)) == meets


@despina.jit
def append_wrapping(out, advance):
    for step in range(3):
        tl.store(out + (step * advance * 4 + tl.arange(0, 128)), step)


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_a_step_that_wraps_round_is_no_long_step(backend):
    out = torch.zeros(256).int()
    assert barriers(append_wrapping[(1,)](out, 2**30 + 10))
    assert out[[39, 40, 79, 80]].tolist() == [0, 1, 1, 2]


@despina.jit
def ordinary_loop(x, out, table, rows, width, pitch, FORM: tl.constexpr):
    at, down = tl.arange(0, 128), tl.arange(0, 8)[:, None]
    if FORM == "columns":
        for start in range(0, width, 128):
            cells = tl.program_id(0) * pitch + start + at
            tl.store(out + cells, tl.load(x + cells, mask=start + at < width) + 1, mask=start + at < width)
    if FORM == "grid stride":
        for start in range(tl.program_id(0) * 128, width, tl.num_programs(0) * 128):
            tl.store(out + start + at, tl.load(x + start + at, mask=start + at < width) + 1, mask=start + at < width)
    if FORM == "rows":
        for row in range(tl.program_id(0), rows, tl.num_programs(0)):
            tl.store(out + row * pitch + at, tl.load(x + row * pitch + at) + 1, mask=at < width)
    if FORM == "carried pointers":
        source, target = x + tl.program_id(0) * 128 + at, out + tl.program_id(0) * 128
        for _ in range(tl.program_id(0), 2 * rows, tl.num_programs(0)):
            tl.store(target + at, tl.load(source) + 1)
            source += pitch
            target += pitch
    if FORM == "tiles":
        for start in range(0, width, 128):
            cells, inside = (tl.program_id(0) * 8 + down) * pitch + start + at[None, :], start + at[None, :] < width
            tl.store(out + cells, tl.load(x + cells, mask=inside) + 1, mask=inside)
    if FORM == "loaded rows":
        for step in range(rows):
            cells = (tl.load(table + step) * 2 + tl.program_id(0)) * pitch + at
            tl.store(out + cells, tl.load(x + cells) + 1)
    if FORM == "one place":
        for _ in range(rows):
            cells = tl.program_id(0) * 128 + at
            tl.store(out + cells, tl.load(x + cells) + 1)
    if FORM == "unrolled":
        for part in tl.static_range(4):
            cells = tl.program_id(0) * 512 + part * 128 + at
            tl.store(out + cells, tl.load(x + cells) + 1)


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
@pytest.mark.parametrize(
    "form", ["columns", "grid stride", "rows", "carried pointers", "tiles", "loaded rows", "one place", "unrolled"]
)
def test_ordinary_loops_have_no_barrier_even_in_place(backend, form):
    tensors = torch.arange(16 * 300).int(), torch.zeros(16 * 300).int(), torch.tensor([3, 1, 3, 0]).int()
    apart = agrees(backend, lambda x, out, table: ordinary_loop[(2,)](x, out, table, 4, 300, 300, form), *tensors)
    assert "bar.sync" not in apart.asm["ptx"] and not barriers(apart)
    in_place = agrees(backend, lambda x, _, table: ordinary_loop[(2,)](x, x, table, 4, 300, 300, form), *tensors)
    assert not barriers(in_place)


@despina.jit
def copy(source, target, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at) + 1)


@COMPILED
@pytest.mark.parametrize(("distance", "meets"), [(0, False), (4, True), (508, True), (512, False)])
def test_a_copy_within_one_storage_is_ordered_only_if_its_tiles_meet(backend, distance, meets):
    compiled = agrees(backend, lambda x: copy[(1,)](x, x[distance:], 512), torch.arange(1024).int())
    if backend.device == "cpu":
        assert bool(barriers(compiled)) == meets


@despina.jit
def count(bins, indices):
    cells = bins + tl.load(indices + tl.arange(0, 128))
    tl.store(cells, tl.load(cells) + 1)


@COMPILED
def test_a_gather_ends_before_the_scatter_to_the_same_places(backend):
    agrees(backend, count[(1,)], torch.zeros(8).int(), torch.arange(128).int() % 8)


@despina.jit
def scatter(out, indices, INDEPENDENT: tl.constexpr):
    at = tl.arange(0, 128)
    for step in tl.range(3, independent=INDEPENDENT):
        tl.store(out + tl.load(indices + step * 128 + at), step)
    tl.store(out + 384 + at, tl.load(out + at))


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
@pytest.mark.parametrize(("independent", "per_warp"), [(False, 4), (True, 1)])
def test_independent_iterations_are_ordered_only_before_what_follows_the_loop(backend, independent, per_warp):
    tensors = torch.zeros(512).int(), torch.arange(384).int() * 5 % 384
    assert barriers(agrees(backend, lambda *all: scatter[(1,)](*all, independent), *tensors)) == 4 * per_warp


@despina.jit
def exchange_twice(out):
    at = tl.arange(0, 128)
    tl.atomic_xchg(out + at, 1, sem="relaxed")
    tl.atomic_xchg(out + 127 - at, 2, sem="relaxed")


@despina.jit
def add_twice(out):
    at = tl.arange(0, 128)
    tl.atomic_add(out + at, 1, sem="relaxed")
    tl.atomic_add(out + 127 - at, 2, sem="relaxed")


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_relaxed_atomics_are_ordered_unless_they_commute(backend):
    assert barriers(agrees(backend, exchange_twice[(1,)], torch.zeros(128).int()))
    assert not barriers(agrees(backend, add_twice[(1,)], torch.zeros(128).int()))


@despina.jit
def recur(before, after, weights, steps):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    weight = tl.load(weights + at)
    for step in range(steps):
        tl.store(after + step * 4096 + at, tl.dot(tl.load(before + step * 4096 + at), weight).to(tl.float16))


VIEWS = {
    "tensors": lambda states: (states[0], states[1]),
    "arrays": lambda states: tuple(states.numpy()[:2]),
    "arrays of views": lambda states: (states[0].numpy(), states[1].numpy()),
    "two storages": lambda states: (torch.from_numpy(states.numpy()), torch.from_numpy(states.numpy()[1:])),
}


@pytest.mark.parametrize("views", VIEWS)
def test_views_that_lie_apart_overlap_if_their_storages_do(backend, views):
    if backend.device != "cpu" and views != "tensors":
        pytest.skip("NumPy arrays are on the CPU")
    states = torch.zeros(8, 64, 64, dtype=torch.float16, device=backend.device)
    states[0] = 1
    recur[(1,)](*VIEWS[views](states), torch.eye(64, dtype=torch.float16, device=backend.device), 7)
    assert (states == 1).all()


@despina.jit
def products(a, b, out, tiles, advance, depth):
    down, across, along = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 32)
    for tile in range(tiles):
        total = tl.zeros((64, 64), tl.float32)
        for k in range(0, depth, 32):
            left = tl.load(a + (tile * 64 + down) * depth + k + along[None, :])
            total = tl.dot(left, tl.load(b + (k + along[:, None]) * 64 + across), total)
        tl.store(out + tile * advance + down * 64 + across, total.to(tl.float16))


@COMPILED
@pytest.mark.parametrize("advance", [16 * 64, 64 * 64])
def test_tma_stores_that_may_overlap_wait_for_each_other(backend, advance):
    tensors = small_integers(192, 160), small_integers(160, 64), small_integers(192, 64)
    compiled = agrees(backend, lambda *all: products[(1,)](*all, 3, advance, 160), *tensors)
    if backend.device == "cpu":
        assert compiled.report.count("cp.async.bulk.commit_group")
        # Eight warps meet once at the start, and the four consumers may meet once for each tile.
        assert barriers(compiled) == 8 + 4 * 3 * (advance < 64 * 64)


@pytest.mark.parametrize("backend", ["sm_90"], indirect=True)
def test_views_of_one_workspace_keep_their_pipeline(backend):
    def launch(memory):
        return products[(1,)](memory[:30720], memory[30720:40960], memory[40960:], 3, 4096, 160)

    report = agrees(backend, launch, small_integers(53248)).report
    assert report.count("cp.async.bulk.tensor") and not report.count("ld.global")


@despina.jit
def in_turns(a, b, out, turn, depth, MODIFIER: tl.constexpr):
    down, across, along = tl.arange(0, 64)[:, None], tl.arange(0, 64)[None, :], tl.arange(0, 32)
    total = tl.zeros((64, 64), tl.float32)
    for k in range(0, depth, 32):
        left = tl.load(a + down * depth + k + along[None, :])
        total = tl.dot(left, tl.load(b + (k + along[:, None]) * 64 + across), total)
    place = tl.num_programs(0) - 1 - tl.program_id(0)
    while tl.load(turn, cache_modifier=MODIFIER) != place:
        pass
    tl.store(out + place * 4096 + down * 64 + across, total)
    tl.store(turn, place + 1)


@COMPILED
@pytest.mark.parametrize("modifier", ["", ".cv"])
def test_a_program_that_waits_for_another_has_a_block_to_itself(backend, modifier):
    tensors = small_integers(64, 160), small_integers(160, 64), torch.zeros(4, 64, 64), torch.zeros(1).int()
    compiled = agrees(backend, lambda *all: in_turns[(4,)](*all, 160, modifier), *tensors)
    assert not compiled.lowered.resident and "ld.volatile" in compiled.asm["ptx"]


@despina.jit
def search(keys, out, wanted, count):
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if tl.load(keys + middle) < wanted:
            low = middle + 1
        else:
            high = middle
    tl.store(out, low)


def test_a_binary_search_keeps_its_cached_loads():
    out = np.zeros(1, np.int32)
    with despina.configure(target="sm_80"):
        compiled = search[(1,)](np.arange(0, 200, 2, dtype=np.int32), out, 41, 100)
    assert out[0] == 21 and "volatile" not in compiled.asm["ptx"]
