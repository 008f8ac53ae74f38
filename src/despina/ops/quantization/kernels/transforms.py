"""What makes 4-bit training unbiased: the noise of stochastic rounding, and the Hadamard transform."""

import despina
import despina.language as tl
from despina.ops.quantization import formats

_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, formats.MIXERS)
_WIDTH = tl.constexpr(formats.HADAMARD_WIDTH)
_NEGATED = tl.constexpr(sum(1 << place for place, sign in enumerate(formats.HADAMARD_SIGNS) if sign == "-"))


@despina.jit
def _multiplied(word: tl.tensor) -> tl.tensor:
    word *= _FIRST_MIXER
    return (word ^ word >> 16) * _SECOND_MIXER


@despina.jit
def _mixed(word: tl.tensor) -> tl.tensor:
    word = _multiplied(word ^ word >> 16)
    return word ^ word >> 16


@despina.jit
def rounding_noise(seed: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Multiples of 2**-16 in [0, 1), [R, C], for an integer seed and the indices of R rows and C columns.

    A hash of the position costs a fraction of Philox, and does not depend on which elements a thread holds.
    """
    seed = tl.cast(seed, tl.int64)
    first = _mixed(seed.to(tl.uint32) ^ _mixed((seed >> 32).to(tl.uint32) ^ _FIRST_MIXER))
    of_rows = _mixed(rows.to(tl.uint32) + first)
    of_columns = _mixed(columns.to(tl.uint32) + _mixed(first ^ _SECOND_MIXER))
    # The last place of 128.0 is 2**-16.
    return (_multiplied(of_rows[:, None] ^ of_columns[None, :]) >> 16 | 0x43000000).to(tl.float32, bitcast=True) - 128.0


@despina.jit
def hadamard(x: tl.tensor, first_column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Multiplies each 16 columns of an FP32 tile by diag(signs) H / 4. The last of a row stay, if they are fewer."""
    R: tl.constexpr = x.shape[0]
    GROUPS: tl.constexpr = x.shape[1] // _WIDTH
    given = x.reshape(R, GROUPS, _WIDTH)
    groups = given * tl.where(_NEGATED >> tl.arange(0, _WIDTH) & 1, -0.25, 0.25)
    # Each step combines along the lowest bit of the index, and makes that the highest.
    for _ in tl.static_range(4):
        even, odd = groups.reshape(R, GROUPS, _WIDTH // 2, 2).split()
        groups = tl.join(even + odd, even - odd).permute(0, 1, 3, 2)
    whole = first_column // _WIDTH + tl.arange(0, GROUPS) < columns // _WIDTH
    return tl.where(whole[None, :, None], groups.reshape(given.shape), given).reshape(x.shape)
