"""Counter-based random numbers: Philox 4x32 and 4x64 (Salmon and others, 2011), in the same streams as Triton's."""

from __future__ import annotations

from typing import Any

from despina.core import dtypes
from despina.language.arithmetic import maximum
from despina.language.constants import constexpr
from despina.language.context import primitive, require
from despina.language.conversions import as_bits, as_tensor, constant, convert, reinterpret
from despina.language.math import cos, log, sin, sqrt, umulhi
from despina.language.values import static_int, tensor

N_ROUNDS_DEFAULT = constexpr(10)
Words = tuple[tensor, ...]
# For each width: the two multipliers, and the two increments of the key.
_PHILOX = {
    32: (0xD2511F53, 0xCD9E8D57, 0x9E3779B9, 0xBB67AE85),
    64: (0xD2E7470EE14C6C93, 0xCA5A826395121157, 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B),
}
# The largest fp32 factors that keep the largest signed integer below 1.
_UNIT = {32: 2.0**-31 - 2.0**-55, 64: 2.0**-63 - 2.0**-87}


def _word(value: Any, user: str) -> tensor:
    value = as_tensor(value)
    require(value.dtype.bits in _PHILOX, f"`tl.{user}` takes words of 32 or 64 bits, and was given {value}", "cast it")
    return as_bits(value)


@primitive
def philox_impl(c0: Any, c1: Any, c2: Any, c3: Any, k0: Any, k1: Any, n_rounds: int = 10) -> Words:
    """The rounds of Philox on a counter and a key of unsigned words."""
    dtype = _word(c0, "philox").dtype
    first, second, *increments = (constant(number, dtype) for number in _PHILOX[dtype.bits])
    for _ in range(static_int(n_rounds, "`n_rounds`")):
        c0, c1, c2, c3 = umulhi(c2, second) ^ c1 ^ k0, c2 * second, umulhi(c0, first) ^ c3 ^ k1, c0 * first
        k0, k1 = k0 + increments[0], k1 + increments[1]
    return c0, c1, c2, c3


@primitive
def philox(seed: Any, c0: Any, c1: Any, c2: Any, c3: Any, n_rounds: int = 10) -> Words:
    """Four random words for a counter of four words. The key is the 64 bits of `seed`, low word first."""
    require(as_tensor(seed).dtype.is_int(), f"a seed must be an integer, and is {seed!r}")
    key = convert(seed, dtypes.uint64)
    c0, c1, c2, c3 = (_word(word, "philox") for word in (c0, c1, c2, c3))
    if c0.dtype.bits == 64:
        return philox_impl(c0, c1, c2, c3, key, constant(0, dtypes.uint64), n_rounds)
    return philox_impl(c0, c1, c2, c3, convert(key, dtypes.uint32), convert(key >> 32, dtypes.uint32), n_rounds)


@primitive
def randint4x(seed: Any, offset: Any, n_rounds: int = 10) -> Words:
    """Four independent uint32 values for each offset."""
    offset = as_tensor(offset)
    zero = constant(0, dtypes.uint32, offset.shape)
    high = convert(offset >> 32, dtypes.uint32) if offset.dtype.bits > 32 else zero
    return philox(seed, convert(offset, dtypes.uint32), high, zero, zero, n_rounds)


@primitive
def randint(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    return randint4x(seed, offset, n_rounds)[0]


@primitive
def uint_to_uniform_float(x: Any) -> tensor:
    """Random bits as an fp32 value in [0, 1)."""
    width = _word(x, "uint_to_uniform_float").dtype.bits
    signed = reinterpret(as_tensor(x), dtypes.integer_type(width, signed=True))
    return convert(signed ^ (signed >> (width - 1)), dtypes.float32) * _UNIT[width]


@primitive
def rand(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    """An fp32 value that is uniform in [0, 1) for each offset."""
    return uint_to_uniform_float(randint(seed, offset, n_rounds))


@primitive
def rand4x(seed: Any, offsets: Any, n_rounds: int = 10) -> Words:
    return tuple(map(uint_to_uniform_float, randint4x(seed, offsets, n_rounds)))


def _polar(u1: tensor, u2: tensor) -> tuple[tensor, tensor]:
    return sqrt(-2.0 * log(maximum(u1, 1e-7))), u2 * 6.283185307179586


@primitive
def pair_uniform_to_normal(u1: tensor, u2: tensor) -> Words:
    """The Box-Muller transform."""
    radius, angle = _polar(u1, u2)
    return radius * cos(angle), radius * sin(angle)


@primitive
def randn(seed: Any, offset: Any, n_rounds: int = 10) -> tensor:
    """A standard normal fp32 value for each offset."""
    radius, angle = _polar(*rand4x(seed, offset, n_rounds)[:2])
    return radius * cos(angle)


@primitive
def randn4x(seed: Any, offset: Any, n_rounds: int = 10) -> Words:
    u1, u2, u3, u4 = rand4x(seed, offset, n_rounds)
    return (*pair_uniform_to_normal(u1, u2), *pair_uniform_to_normal(u3, u4))
