"""The rotary embedding, which turns each pair (a, b) into (a * cos - b * sin, b * cos + a * sin).

Each tensor is `Strided`, a pointer and then its strides. Tiles are [tokens, heads, elements].
"""

import despina
import despina.language as tl

Strided = tuple[tl.tensor, ...]
_NAN = tl.constexpr(float("nan"))


@despina.jit
def _elements(first: tl.constexpr, COUNT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Indices from `first` on, and which of them are among the first `COUNT`."""
    index = tl.arange(0, despina.next_power_of_2(COUNT))[None, None, :]
    return (first + index).to(tl.int64), index < COUNT


@despina.jit
def _load(
    start: tl.tensor, stride: tl.tensor, inside: tl.tensor, first: tl.constexpr, COUNT: tl.constexpr
) -> tl.tensor:
    index, present = _elements(first, COUNT)
    return tl.load(start + index * stride, mask=inside & present, other=0.0)


@despina.jit
def _store(
    start: tl.tensor, stride: tl.tensor, values: tl.tensor, inside: tl.tensor, first: tl.constexpr, COUNT: tl.constexpr
) -> None:
    index, present = _elements(first, COUNT)
    tl.store(start + index * stride, values, mask=inside & present)


@despina.jit
def _load_pairs(
    start: tl.tensor, stride: tl.tensor, inside: tl.tensor, WIDTH: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    if INTERLEAVED:
        both = _load(start, stride, inside, 0, WIDTH)
        a, b = both.reshape(both.shape[0], both.shape[1], both.shape[2] // 2, 2).split()
    else:
        a, b = _load(start, stride, inside, 0, WIDTH // 2), _load(start, stride, inside, WIDTH // 2, WIDTH // 2)
    return a.to(tl.float32), b.to(tl.float32)


@despina.jit
def _entries(
    table: Strided,
    batch: tl.tensor,
    row: tl.tensor,
    known: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRED: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the first and for the second element of each pair."""
    start = table[0] + batch * table[1] + row * table[2]
    if PAIRED:
        shared = _load(start, table[3], known, 0, WIDTH // 2).to(tl.float32)
        return shared, shared
    return _load_pairs(start, table[3], known, WIDTH, INTERLEAVED)


@despina.jit(do_not_specialize=["batches", "tokens", "table_rows"])
def rope_kernel(
    jobs: tuple[tuple[Strided, Strided, tl.tensor], ...],
    cos: Strided,
    sin: Strided,
    positions: Strided | None,
    batches: tl.tensor,
    tokens: tl.tensor,
    table_rows: tl.tensor,
    head_tiles: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRED_TABLES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
    ROWS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    """A job is a tensor, its result and its number of heads. Neighbouring programs share tokens, and so table rows."""
    head_tile = tl.program_id(0) % head_tiles
    row = tl.program_id(0) // head_tiles * ROWS + tl.arange(0, ROWS)[:, None, None]
    batch, token = (row // tokens).to(tl.int64), (row % tokens).to(tl.int64)
    live = batch < batches
    position, known = token, live
    if positions is not None:
        position = tl.load(positions[0] + batch * positions[1] + token * positions[2], mask=live, other=-1).to(tl.int64)
        known = (position >= 0) & (position < table_rows)
    for job in tl.static_range(len(jobs)):
        x, out, heads = jobs[job]
        if head_tile >= 0 and head_tile * HEADS < heads:
            head = (head_tile * HEADS + tl.arange(0, HEADS)[None, :, None]).to(tl.int64)
            inside = live & (head < heads)
            source = x[0] + batch * x[1] + token * x[2] + head * x[3]
            target = out[0] + batch * out[1] + token * out[2] + head * out[3]
            if WIDTH < HEAD_SIZE:
                unchanged = _load(source, x[4], inside, WIDTH, HEAD_SIZE - WIDTH)
            if WIDTH > 0:
                a, b = _load_pairs(source, x[4], inside, WIDTH, INTERLEAVED)
                cos_a, cos_b = _entries(cos, batch, position, known, WIDTH, PAIRED_TABLES, INTERLEAVED)
                sin_a, sin_b = _entries(sin, batch, position, known, WIDTH, PAIRED_TABLES, INTERLEAVED)
                if positions is not None:
                    cos_a, cos_b = tl.where(known, cos_a, _NAN), tl.where(known, cos_b, _NAN)
                if BACKWARD:
                    sin_a, sin_b = -sin_b, -sin_a
                a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
                if INTERLEAVED:
                    _store(target, out[4], tl.interleave(a, b), inside, 0, WIDTH)
                else:
                    _store(target, out[4], a, inside, 0, WIDTH // 2)
                    _store(target, out[4], b, inside, WIDTH // 2, WIDTH // 2)
            if WIDTH < HEAD_SIZE:
                _store(target, out[4], unchanged, inside, WIDTH, HEAD_SIZE - WIDTH)
        head_tile -= tl.cdiv(heads, HEADS)
