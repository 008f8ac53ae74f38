"""Sampling in two launches, with no sort.

A row is cut into groups of `COLUMNS` neighbouring tokens. `summarize_kernel` runs on all SMs, and gives each group's
maximum and the sum of its weights, as a split of an online softmax does. `draw_kernel` has one program for each row,
which draws a group by its sum and then a token of that group. Filters look again only at the groups whose maxima they
do not rule out:

- Top-k. At least k logits reach the k-th largest maximum, so about k groups hold the k-th largest logit. Bisection
  finds first that maximum and then that logit.
- Top-p, by rejection. A token is drawn, and accepted if the likelier ones hold less than p of the mass. If they hold
  more, every token of the nucleus is among them, so drawing again from them alone keeps the distribution exact. Each
  round leaves a uniform share of the mass, and 1 + ln(1 / p) rounds are expected.

A `floor` is the least logit that may still be drawn.
"""

import math

import despina
import despina.language as tl
from despina.ops.rowwise.kernels.rows import Strided, tile_columns

# The logits, the row's index, and the size of the vocabulary.
Row = tuple[Strided, tl.tensor, tl.tensor]
# A number, a pointer and a stride, or None where it has no effect.
Setting = tl.tensor | tuple[tl.tensor, tl.tensor] | None

VECTOR = tl.constexpr(4)
_LARGEST = tl.constexpr(3.4028234663852886e38)
_INFINITY = tl.constexpr(math.inf)
_LOG2_E = tl.constexpr(math.log2(math.e))
_is_tuple = despina.constexpr_function(lambda value: isinstance(value, (tuple, tl.tuple)))


@despina.jit
def _setting(given: Setting, index: tl.tensor) -> tl.tensor:
    if _is_tuple(given):
        return tl.load(given[0] + index * given[1])
    return tl.to_tensor(given)


@despina.jit
def _logit_scale(temperature: tl.tensor) -> tl.tensor:
    """Kept finite and above zero, so that its products with 0 and with infinity are numbers."""
    return tl.minimum(tl.maximum(_LOG2_E / temperature, 1e-30), 1e30)


@despina.jit
def _weights(logits: tl.tensor, group_max: tl.tensor, logit_scale: tl.tensor) -> tl.tensor:
    return tl.exp2((logits - tl.maximum(group_max, -_LARGEST)) * logit_scale)


@despina.jit
def _logits(row: Row, token: tl.tensor) -> tl.tensor:
    """NaN and what lies past the end become -inf, and +inf becomes finite."""
    (pointer, row_stride, stride), index, vocabulary = row
    values = tl.load(pointer + index * row_stride + token.to(tl.int64) * stride, token < vocabulary, other=-_INFINITY)
    return tl.minimum(tl.maximum(values.to(tl.float32), -_INFINITY), _LARGEST)


@despina.jit
def summarize_kernel(
    logits: Strided,
    maxes: tl.tensor,
    sums: tl.tensor | None,
    temperature: Setting,
    vocabulary: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A group's sum is that of `exp((logit - group_max) / temperature)`."""
    tiles = tl.cdiv(vocabulary, ROWS * COLUMNS)
    index = (tl.program_id(0) // tiles).to(tl.int64)
    group = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    values = _logits((logits, index, vocabulary), tile_columns(group[:, None] * COLUMNS, COLUMNS))
    group_max = tl.max(values, 1)
    if sums is not None:
        logit_scale = _logit_scale(_setting(temperature, index).to(tl.float32))
        tl.store(sums + index * GROUPS + group, tl.sum(_weights(values, group_max[:, None], logit_scale), 1))
    tl.store(maxes + index * GROUPS + group, group_max)


@despina.jit
def _summaries(
    start: tl.tensor, row: Row, other: tl.constexpr, GROUPS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """They are written and read in whole vectors, which leaves a thread neighbours to scan."""
    group = tl.arange(0, GROUPS)
    return tl.load(start + group, mask=group < tl.cdiv(row[2], VECTOR * COLUMNS) * VECTOR, other=other)


@despina.jit
def _rank(value: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with neighbouring floats 1 apart and both zeros at 0."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)


@despina.jit
def _of_rank(rank: tl.tensor) -> tl.tensor:
    magnitude = tl.abs(rank).to(tl.int32).to(tl.float32, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@despina.jit
def _list_groups(listed: tl.tensor, maxes: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Writes the numbers of the groups that reach `floor`, and returns how many there are."""
    reaches = (maxes >= floor).to(tl.int32)
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, maxes.shape[0]), mask=reaches > 0)
    return tl.sum(reaches, 0)


@despina.jit
def _listed(
    listed: tl.tensor, first: tl.tensor, count: tl.tensor, row: Row, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Past the list's end comes a group that is past the row's."""
    place = first + tl.arange(0, ROWS)
    return tl.load(listed + place, mask=place < count, other=tl.cdiv(row[2], COLUMNS))


@despina.jit
def _merged(
    count: tl.tensor,
    min_above: tl.tensor,
    max_below: tl.tensor,
    other_count: tl.tensor,
    other_min: tl.tensor,
    other_max: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return count + other_count, tl.minimum(min_above, other_min), tl.maximum(max_below, other_max)


@despina.jit
def _partition(values: tl.tensor, cut: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """To be reduced by `_merged`: how many values reach `cut`, the least of those, and the largest of the others."""
    reaches = values >= cut
    return reaches.to(tl.int32), tl.where(reaches, values, _INFINITY), tl.where(reaches, -_INFINITY, values)


@despina.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Above `low` and at most `high`. Halving the floats between them ends any search in 32 steps."""
    return _of_rank((_rank(low) + _rank(high) + 1) >> 1)


@despina.jit
def _narrowed(
    low: tl.tensor, high: tl.tensor, partition: tuple[tl.tensor, ...], k: tl.tensor, slack: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The bounds move to values that occur, so ties cost no steps. They meet once a cut leaves k to k + slack."""
    count, min_above, max_below = partition
    return tl.where(count >= k, min_above, low), tl.where(
        count < k, max_below, tl.where(count <= k + slack, min_above, high)
    )


@despina.jit
def _kth_largest(
    row: Row,
    listed: tl.tensor,
    maxes: tl.tensor,
    row_max: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Or the lowest float, if fewer than k logits are finite."""
    low, high = -_LARGEST, row_max
    while low < high:
        low, high = _narrowed(low, high, tl.reduce(_partition(maxes, _middle(low, high)), 0, _merged), k, k // 2 + 16)
    count = _list_groups(listed, maxes, low)
    high = row_max
    while low < high:
        cut = _middle(low, high)
        reached = tl.zeros([ROWS], tl.int32)
        min_above, max_below = tl.full([ROWS], _INFINITY, tl.float32), tl.full([ROWS], -_INFINITY, tl.float32)
        for first in range(0, count, ROWS):
            group = _listed(listed, first, count, row, ROWS, COLUMNS)
            values = _logits(row, tile_columns(group[:, None] * COLUMNS, COLUMNS))
            reached, min_above, max_below = _merged(
                reached, min_above, max_below, *tl.reduce(_partition(values, cut), 1, _merged)
            )
        low, high = _narrowed(low, high, tl.reduce((reached, min_above, max_below), 0, _merged), k, 0)
    return low


@despina.jit
def _sums_from(
    floor: tl.tensor,
    row: Row,
    listed: tl.tensor,
    scratch: tl.tensor,
    maxes: tl.tensor,
    row_max: tl.tensor,
    logit_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Each group's summed weights, of the logits that reach `floor`."""
    count = _list_groups(listed, maxes, floor)
    group = _listed(listed, 0, count, row, ROWS, COLUMNS)
    for first in tl.range(0, count, ROWS, independent=True):
        values = _logits(row, tile_columns(group[:, None] * COLUMNS, COLUMNS))
        following = _listed(listed, first + ROWS, count, row, ROWS, COLUMNS)
        group_sum = tl.sum(tl.where(values >= floor, _weights(values, row_max, logit_scale), 0.0), 1)
        tl.store(scratch + group, group_sum, mask=first + tl.arange(0, ROWS) < count)
        group = following
    return tl.where(maxes >= floor, _summaries(scratch, row, 0.0, maxes.shape[0], COLUMNS), 0.0)


@despina.jit
def _pick(weights: tl.tensor, bits: tl.tensor) -> tl.tensor:
    """Inverts the cumulative sum. However that rounds, it gives an index with some weight, or 0 if there is none."""
    running = tl.cumsum(weights, 0)
    index = tl.arange(0, weights.shape[0])
    target = bits.to(tl.float32) * 2.0**-32 * tl.sum(weights, 0)
    return tl.max(tl.where((running - weights <= target) & (weights > 0.0), index, 0), 0)


@despina.jit
def _draw(
    row: Row,
    sums: tl.tensor,
    floor: tl.tensor,
    logit_scale: tl.tensor,
    stream: tuple[tl.tensor, tl.tensor],
    attempt: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    seed, number = stream
    for_group, for_token, _, _ = tl.philox(seed, number, attempt, 0, 0)
    first = _pick(sums, for_group) * COLUMNS
    values = _logits(row, first + tl.arange(0, COLUMNS))
    return first + _pick(tl.where(values >= floor, _weights(values, tl.max(values, 0), logit_scale), 0.0), for_token)


@despina.jit
def _argmax(row: Row, maxes: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    first = tl.argmax(maxes, 0) * COLUMNS
    return first + tl.argmax(_logits(row, first + tl.arange(0, COLUMNS)), 0)


@despina.jit
def _assert_no_nan(row: Row, COLUMNS: tl.constexpr) -> None:
    (pointer, row_stride, stride), index, vocabulary = row
    for first in range(0, vocabulary, COLUMNS):
        token = first + tl.arange(0, COLUMNS)
        values = tl.load(pointer + index * row_stride + token.to(tl.int64) * stride, token < vocabulary, other=0.0)
        tl.device_assert(values == values, "a row of `logits` holds NaN and no token to draw")


@despina.jit(debug=True)
def draw_kernel(
    logits: Strided,
    group_maxes: tl.tensor,
    group_sums: tl.tensor | None,
    temperature: Setting,
    vocabulary: tl.tensor,
    top_k: Setting,
    top_p: Setting,
    seeds: tl.tensor | None,
    all_listed: tl.tensor | None,
    tokens: tl.tensor,
    SEED_PER_ROW: tl.constexpr,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits, index, vocabulary
    maxes = _summaries(group_maxes + index * GROUPS, row, -_INFINITY, GROUPS, COLUMNS)
    if seeds is None:
        token = _argmax(row, maxes, COLUMNS)
    else:
        scratch = group_sums + index * GROUPS
        sums = _summaries(scratch, row, 0.0, GROUPS, COLUMNS)
        stream = (tl.load(seeds + index), 0) if SEED_PER_ROW else (tl.load(seeds), tl.program_id(0))
        row_temperature = _setting(temperature, index).to(tl.float32)
        if row_temperature > 0.0:
            row_max, logit_scale, floor = tl.max(maxes, 0), _logit_scale(row_temperature), -_LARGEST
            sums *= _weights(maxes, row_max, logit_scale)
            if all_listed is not None:
                listed = all_listed + index * GROUPS
            if top_k is not None:
                k = _setting(top_k, index)
                if k > 0 and k < vocabulary:
                    floor = _kth_largest(row, listed, maxes, row_max, k.to(tl.int32), ROWS, COLUMNS)
                    sums = _sums_from(floor, row, listed, scratch, maxes, row_max, logit_scale, ROWS, COLUMNS)
            token = _draw(row, sums, floor, logit_scale, stream, 0, COLUMNS)
            if top_p is not None:
                share = _setting(top_p, index).to(tl.float32)
                nucleus, attempt, rejected = share * tl.sum(sums, 0), 0, share < 1.0
                while rejected:
                    floor = _of_rank(_rank(_logits(row, token)) + 1)
                    sums = _sums_from(floor, row, listed, scratch, maxes, row_max, logit_scale, ROWS, COLUMNS)
                    likelier = tl.sum(sums, 0)
                    rejected = likelier >= nucleus and likelier > 0.0
                    if rejected:
                        attempt += 1
                        token = _draw(row, sums, floor, logit_scale, stream, attempt, COLUMNS)
        else:
            token = _argmax(row, maxes, COLUMNS)
    tl.store(tokens + index, token)
    # A row with nothing to draw gives token 0, so other draws skip the check.
    if token == 0 and _logits(row, token) == -_INFINITY:
        _assert_no_nan(row, COLUMNS)
