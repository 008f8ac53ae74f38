"""`ops.paged_attention` against float64 on gathered keys, and `ops.append_to_cache` against indexing."""

import itertools
import math

import pytest
import torch

from despina import ops
from despina.ops.flash_attention import tuning

from .reference import TOLERANCES, assert_near, exact_attention, inputs, integers, moved, noise

BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2


def scattered(tensors, lengths, page_size, first=None):
    """Caches that hold each sequence's keys from `first` on in shuffled pages, and NaN elsewhere, with their table."""
    batch, capacity = tensors[0].shape[:2]
    each = -(-capacity // page_size)
    table = torch.randperm(batch * each + 1)[:-1].view(batch, each).int()
    caches = [torch.full((batch * each + 1, page_size, *x.shape[2:]), math.nan).to(x.dtype) for x in tensors]
    for row, length in enumerate(lengths.tolist()):
        start = 0 if first is None else max(0, int(first[row]))
        positions = torch.arange(start, length)
        for cache, tensor in zip(caches, tensors):
            cache[table[row, positions // page_size].long(), positions % page_size] = tensor[row, start:length]
        table[row, : start // page_size] = table[row, -(-length // page_size) :] = -1
    return *caches, table


def check_paged(device, given, lengths, page_size, cache_dtype=None, splits=None, **options):
    q, k, v = given.values()
    scales = {}
    if cache_dtype:
        scales = {"k_scale": 0.125, "v_scale": torch.rand(k.shape[2]) + 0.5}
        k, v = (k * 8).to(cache_dtype), v.to(cache_dtype)
        given = given | {"k": k.double() * 0.125, "v": v.double() * scales["v_scale"][:, None]}
    expected = exact_attention(**given, key_lengths=lengths, **{"causal": True} | options)
    first = lengths - q.shape[1] - options["window"][0] if "window" in options else None
    paged = (k, v, None) if page_size is None else scattered((k, v), lengths, page_size, first)
    arrays = dict(zip(("q", "k_cache", "v_cache", "block_table", "lengths"), (q, *paged, lengths)))
    got = ops.paged_attention(**moved(arrays | scales | options, device), splits=splits, return_lse=True)
    assert got[0].dtype == q.dtype
    assert_near(got[0], expected[0], TOLERANCES[q.dtype], "the output")
    assert_near(got[1], expected[1], 1e-4, "the log-sum-exp")


CASES = {
    "pages of 16": lambda: ((inputs(3, 1, 300, 4, 1, 128, BF16), integers(300, 0, 77), 16), {"splits": 2}),
    "FP8, window and sinks": lambda: (
        (inputs(2, 3, 400, 6, 2, 64, BF16), integers(390, 2), 256, E4M3),
        {"window": (200, 0), "sinks": noise(6), "splits": 3},
    ),
    "pages of 1": lambda: (
        (inputs(2, 2, 90, 7, 1, 80, FP16), integers(90, 33), 1),
        {"alibi_slopes": torch.rand(7) / 8, "softcap": 2.0, "splits": 1, "sinks": noise(7)},
    ),
    "pages of 5": lambda: ((inputs(1, 1, 70, 2, 2, 256, FP16), integers(68), 5, E5M2), {}),
    "contiguous": lambda: (
        (inputs(2, 2, 100, 2, 1, 24, FP32), integers(100, 50), None),
        {"mask": torch.rand(2, 1, 2, 100) > 0.5, "causal": False},
    ),
    "a large group": lambda: ((inputs(1, 2, 64, 71, 1, 32, BF16), integers(60), 32), {}),
    "a long prompt": lambda: ((inputs(1, 70, 200, 2, 1, 64, BF16), integers(190), 64), {}),
    "a long prompt, FP8": lambda: ((inputs(1, 40, 200, 2, 1, 64, BF16), integers(190), 16, E4M3), {"splits": 1}),
}


@pytest.mark.parametrize("name", list(CASES)[2:])
def test_matches_float64(device, name):
    positional, options = CASES[name]()
    check_paged(device, *positional, **options)


@pytest.mark.parametrize("name", list(CASES)[:2])
def test_matches_float64_on_each_target(any_device, name):
    positional, options = CASES[name]()
    check_paged(any_device, *positional, **options)


@pytest.mark.parametrize("page_size", [None, 16, 256])
@pytest.mark.parametrize("splits", [None, 1, 200])
def test_long_caches(fast_device, page_size, splits):
    check_paged(fast_device, inputs(3, 1, 5120, 8, 2, 128, BF16), integers(5120, 1, 3001), page_size, splits=splits)


def test_only_a_long_sequence_uses_its_splits(device, two_sms, monkeypatch):
    monkeypatch.setattr(tuning, "LONG_RUN", 128)
    check_paged(device, inputs(3, 1, 300, 2, 1, 32, BF16), integers(300, 0, 200), 16, sinks=noise(2))


def test_packed_queries_read_slots_from_one_vector(device):
    """As a continuous batch has them: a prompt, a decoding step and an idle sequence."""
    query_offsets, key_offsets = integers(0, 21, 22, 22), integers(0, 30, 120, 120)
    given = inputs(1, 24, 120, 4, 2, 32, BF16)
    expected, _ = exact_attention(**given, causal=True, query_offsets=query_offsets, key_offsets=key_offsets)
    slots = torch.randperm(150)[:120]
    caches = [torch.full((150, 2, 32), math.nan, dtype=BF16).index_copy(0, slots, given[name][0]) for name in "kv"]
    out = ops.paged_attention(
        given["q"][0].to(device),
        *(cache.to(device)[:, None] for cache in caches),
        slots.to(device),
        None,
        **moved({"query_offsets": query_offsets, "table_offsets": key_offsets}, device),
    )
    assert_near(out, expected[0], 1e-2)


def test_a_cache_may_have_its_heads_before_its_tokens(fast_device):
    given = inputs(2, 1, 96, 4, 2, 64, BF16)
    expected, _ = exact_attention(**given, key_lengths=integers(70, 70))
    q, k, v = (x.transpose(1, 2).contiguous().to(fast_device).transpose(1, 2) for x in given.values())
    assert_near(ops.paged_attention(q, k, v, None, torch.tensor(70, device=fast_device)), expected, 1e-2)


def check_append(device, cache_dtype, by_slots):
    _, k, v = inputs(3, 1, 5, 1, 3, 24, BF16, value_dim=40).values()
    k[0, 0, 0, :3] = torch.tensor([1e6, -math.inf, 1e-9])
    table, lengths = integers(4, 1, 0, 3, -1, -1).view(3, 2), integers(2, 3, 0)
    slots = torch.full((3, 5), -1)
    for row, token in itertools.product(range(3), range(5)):
        entry, within = divmod(int(lengths[row]) + token, 4)
        if entry < 2 and table[row, entry] >= 0:
            slots[row, token] = table[row, entry] * 4 + within
    caches = [noise(5, 3, 4, x.shape[3]).to(cache_dtype).transpose(1, 2) for x in (k, v)]
    scales = {"k_scale": torch.tensor([0.3, 1.7, 0.01]), "v_scale": 0.7} if cache_dtype.itemsize == 1 else {}
    expected = [cache.double().flatten(0, 1) for cache in caches]
    for right, new, scale in zip(expected, (k, v), scales.values() or (None, None)):
        if scale is not None:
            largest = torch.finfo(cache_dtype).max
            new = (new.float() / torch.as_tensor(scale).reshape(-1, 1)).clamp(-largest, largest)
        right[slots[slots >= 0]] = new[slots >= 0].to(cache_dtype).double()
    caches = [cache.to(device) for cache in caches]
    if by_slots:
        new = (x.flatten(0, 1).to(device) for x in (k, v))
        ops.append_to_cache(*new, *caches, slots=slots.flatten().to(device), **moved(scales, device))
    else:
        ops.append_to_cache(
            k.to(device), v.to(device), *caches, table.to(device), lengths.to(device), **moved(scales, device)
        )
    for cache, right in zip(caches, expected):
        assert torch.equal(cache.cpu().double().flatten(0, 1), right)


@pytest.mark.parametrize(("cache_dtype", "by_slots"), [(BF16, False), (FP16, True), (E4M3, True), (E5M2, False)])
def test_appending_writes_its_slots_and_no_others(device, cache_dtype, by_slots):
    check_append(device, cache_dtype, by_slots)


def test_appending_on_each_target(any_device):
    check_append(any_device, E4M3, by_slots=False)


def test_decoding_step_by_step_equals_causal_attention(fast_device):
    given = inputs(2, 9, 9, 4, 2, 32, BF16)
    expected, _ = exact_attention(**given, causal=True)
    q, k, v = (x.to(fast_device) for x in given.values())
    caches = [torch.full((2, 16, 2, 32), math.nan, dtype=BF16, device=fast_device) for _ in range(2)]
    lengths = torch.zeros(2, dtype=torch.int32, device=fast_device)
    for new in (slice(0, 6), slice(6, 7), slice(7, 9)):
        ops.append_to_cache(k[:, new], v[:, new], *caches, None, lengths)
        lengths += new.stop - new.start
        assert_near(ops.paged_attention(q[:, new], *caches, None, lengths), expected[:, new], 1e-2)
