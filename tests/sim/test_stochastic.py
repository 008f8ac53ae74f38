"""`cvt.rs`, against integer addition and against a search of each format's values."""

import ml_dtypes
import numpy as np
import pytest

from despina import sim

from .harness import aligned, kernel, launch

NARROW = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
THREADS = 256


def convert(opcode, inputs, random, target="sm_100a"):
    """The codes that each thread gets, with a row for each input."""
    count, bits = len(inputs), 16 if "e2m1" in opcode else 32
    arrays = [*(aligned(np.resize(np.float32(row), THREADS)) for row in inputs), aligned(np.uint32(random))]
    arrays.append(aligned(np.zeros(THREADS, np.uint32)))
    lines = [f"ld.global.b32 r{index}, [mine{index}];" for index in range(count + 1)]
    result, sources = "h0" if bits == 16 else "r9", "r0, r1" if count == 2 else "{r0, r1, r2, r3}"
    lines += [f"{opcode} {result}, {sources}, r{count};", f"st.global.b{bits} [mine{count + 1}], {result};"]
    launch(kernel("\n".join(lines), arrays, target=target), arrays, threads=THREADS)
    width = bits // count
    return np.array([(arrays[-1] >> width * place) % 2**width for place in reversed(range(count))])


@pytest.mark.parametrize(("kind", "dtype", "discarded"), [("f16", np.float16, 13), ("bf16", ml_dtypes.bfloat16, 16)])
def test_a_pair_adds_its_random_bits_and_truncates(kind, dtype, discarded):
    generator = np.random.default_rng(0)
    values = np.float32(generator.uniform(0.01, 1000, (2, THREADS)) * generator.choice([-1, 1], (2, THREADS)))
    noise = generator.integers(0, 2**discarded, (2, THREADS), np.uint32)
    expected = ((values.view(np.uint32) + noise) >> discarded << discarded).view(np.float32).astype(dtype)
    actual = convert(f"cvt.rs.{kind}x2.f32", values, noise[0] << 16 | noise[1])
    assert np.array_equal(actual, expected.view(np.uint16))


@pytest.mark.parametrize("kind", NARROW)
def test_over_all_random_bits_four_values_round_to_their_neighbours_without_bias(kind):
    dtype = NARROW[kind]
    limits = ml_dtypes.finfo(dtype)
    grid = np.arange(2**limits.bits, dtype=np.uint8).view(dtype).astype(np.float64)
    values = [1.3125, -2.6875, 0.375 * float(limits.smallest_subnormal), 3.0]
    codes = convert(f"cvt.rs.satfinite.{kind}x4.f32", values, np.arange(THREADS) * 0x01010101)
    for value, results in zip(values, grid[codes]):
        assert set(results) == {grid[grid <= value].max(), grid[grid >= value].min()} and results.mean() == value


@pytest.mark.parametrize(("kind", "first_pair"), [("e4m3", 0xFFFF0000), ("e2m1", 0xFF00FF00)])
def test_each_pair_of_four_has_its_own_random_bits(kind, first_pair):
    codes = convert(f"cvt.rs.satfinite.{kind}x4.f32", [1.0625] * 4, np.full(THREADS, first_pair))
    assert (np.uint8(codes[:, 0]).view(NARROW[kind]).astype(float) > 1).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("opcode", "values", "expected"),
    [
        ("f16x2", [65520, np.nan], [0x7C00, 0x7FFF]),
        ("satfinite.f16x2", [65520, -np.inf], [0x7BFF, 0xFBFF]),
        ("relu.bf16x2", [-1.5, 1.5], [0, 0x3FC0]),
        ("relu.satfinite.e2m1x4", [7, np.nan, -1, np.inf], [7, 7, 0, 7]),
    ],
)
def test_the_ends_of_the_range(opcode, values, expected):
    assert convert(f"cvt.rs.{opcode}.f32", values, np.full(THREADS, 0x1FFF1FFF))[:, 0].tolist() == expected


def test_workstation_blackwell_lacks_it():
    with pytest.raises(sim.InvalidPtx, match="sm_100a, sm_103a"):
        convert("cvt.rs.f16x2.f32", [1, 1], np.zeros(THREADS), target="sm_120a")
