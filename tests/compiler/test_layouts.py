"""Properties of the layout algebra, over seeded random layouts."""

import math
import random

import pytest

from despina.layout import fragments
from despina.layout.bits import all_bits, apply, span
from despina.layout.exchange import plan_exchange
from despina.layout.registers import Layout, blocked
from despina.layout.relay import relay_layout
from despina.layout.shared import access_cost, panelled, plan_access


def random_layout(generator, size, warps):
    bits = [*all_bits(size), *[0] * generator.choice([0, 0, 2])]
    generator.shuffle(bits)
    threads = (bits + [0] * 8)[: 5 + len(all_bits(warps))]
    return Layout(tuple(bit for bit in bits[len(threads) :] if bit), tuple(threads[:5]), tuple(threads[5:]))


def passes(shared, access):
    """Counts, bank by bank, how often the first phase of an access has to go through shared memory."""
    width = access.lane_bytes(shared.element_bytes)
    starts = [shared.offset(index) for index in span(access.phase(shared.element_bytes))]
    words = {(start + byte) // 4 for start in starts for byte in range(width)}
    return max(sum(word % 32 == bank for word in words) for bank in range(32))


@pytest.mark.parametrize("seed", range(60))
def test_an_exchange_gives_each_element_its_own_bytes_within_its_budget(seed):
    generator = random.Random(seed)
    size, warps, element_bytes = 1 << generator.randrange(3, 13), generator.choice([1, 4, 8]), 1 << seed % 4
    source, result = random_layout(generator, size, warps), random_layout(generator, size, warps)
    exchange = plan_exchange(source, result, element_bytes, seed % 3 == 0, 4096)
    offsets = sorted(exchange.shared.offset(index) for index in span(exchange.source.bits))
    assert offsets == list(range(0, exchange.shared.size, element_bytes))
    assert exchange.shared.size <= 4096 or not set(exchange.source.registers) & set(exchange.result.registers)


@pytest.mark.parametrize("element_bytes", [2, 4])
@pytest.mark.parametrize("kind", ["transpose", "epilogue"])
def test_common_exchanges_are_wide_and_free_of_bank_conflicts(kind, element_bytes):
    shape, vector = (128, 64), 16 // element_bytes
    source = blocked(shape, 4, 0, vector) if kind == "transpose" else fragments.wgmma_accumulator(shape, 4)
    exchange = plan_exchange(source, blocked(shape, 4, 1, vector), element_bytes, True, 1 << 20)
    for layout in (exchange.source, exchange.result):
        access = plan_access(exchange.shared, layout, True)
        assert passes(exchange.shared, access) == 1
        assert element_bytes << len(access.moved) >= 8


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("depth", [16, 32, 64, 128])
def test_ring_tiles_are_read_by_ldmatrix_without_conflicts(axis, depth):
    accumulator = fragments.mma_accumulator((64, 64), 4)
    for shape, fragment in (((64, depth), fragments.a_fragment), ((depth, 64), fragments.b_fragment)):
        shared = panelled(shape, axis, 2)
        access = plan_access(shared, fragment(accumulator, (64, 64), shape, 2), True)
        assert (access.kind != "vector", passes(shared, access)) == (True, 1)
        assert access_cost(shared, access) == 5 << len(access.rest)


@pytest.mark.parametrize("row_bytes", [32, 64, 128])
def test_panels_are_swizzled_as_the_manual_says(row_bytes):
    columns = row_bytes // 2
    shared = panelled((16, columns), 1, 2)
    for row in range(16):
        for column in range(columns):
            plain = row * row_bytes + column * 2
            assert apply(shared.offsets, row * columns + column) == plain ^ (plain // 128 % (row_bytes // 16)) * 16


@pytest.mark.parametrize("element_bytes", [1, 2, 4])
@pytest.mark.parametrize(
    ("shape", "warps"), [((64, 128), 4), ((64, 128), 8), ((32, 64), 4), ((16, 16), 8), ((2, 32, 64), 4)]
)
def test_a_tile_is_transposed_between_buffers_with_few_conflicts(shape, warps, element_bytes):
    axes = len(shape) - 1, len(shape) - 2
    source, result = (panelled(shape, axis, element_bytes) for axis in axes)
    layout = relay_layout(shape, warps, source, axes[0], result, axes[1])
    assert sorted(filter(None, layout.registers + layout.lanes + layout.warps)) == list(all_bits(math.prod(shape)))
    assert all(
        passes(shared, plan_access(shared, layout, False)) <= (2 if shape[-1] == 128 else 4)
        for shared in (source, result)
    )
