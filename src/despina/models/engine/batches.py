"""The inputs of one step, from the scheduler's lists to arrays on the device.

A CUDA graph has fixed sizes and addresses. So a step is padded to one of a few shapes, and its arrays lie end to end in
one buffer, which a single copy fills.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from despina.core.integers import cdiv
from despina.models.engine.requests import GREEDY, Sampling

# Kernels are specialised on whether an address is a multiple of this.
_ALIGNMENT = 16
# Fewer tokens than this would take about as long, since reading the weights is most of the time.
_MIN_PACKED_TOKENS = 128


class Chunk(NamedTuple):
    """One sequence's part of a step: `tokens` from position `start` on, of which the last `rows` get logits.

    In place of a token, `~row` stands for the one that this row of the last step drew.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    rows: int = 1
    sampling: Sampling = GREEDY
    seed: int = 0


class Shape(NamedTuple):
    """`rows` counts the rows of logits. Where each sequence has one token, the three are equal."""

    tokens: int
    sequences: int
    rows: int

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> Shape:
        return cls(sum([len(chunk.tokens) for chunk in chunks]), len(chunks), sum([chunk.rows for chunk in chunks]))

    @property
    def is_packed(self) -> bool:
        return self.tokens != self.sequences


class Limits(NamedTuple):
    """The largest `Shape`, and the most tokens of one sequence."""

    tokens: int
    sequences: int
    rows: int
    context: int

    def shapes(self) -> list[Shape]:
        """Those that steps are padded to, from the smallest."""
        decoding = [Shape(size, size, size) for size in _sizes(1, self.sequences, finer_from=32)]
        sizes = _sizes(_MIN_PACKED_TOKENS, self.tokens, finer_from=1024)
        # Some sequence of a packed step has two tokens or more.
        return decoding + [Shape(size, min(size - 1, self.sequences), min(size, self.rows)) for size in sizes]


def _sizes(first: int, last: int, finer_from: int) -> list[int]:
    """Powers of two, and from some size on also the sizes halfway between."""
    powers = [first << shift for shift in range(last.bit_length())]
    halfway = [3 * size // 2 for size in powers if size >= finer_from]
    return [*sorted(size for size in powers + halfway if size < last), last]


class Batch(NamedTuple):
    """A step's arrays on the device. Padding has no slot, and a sequence of padding no keys."""

    # For each token. `sources` index `Inputs.tokens`, and a slot is `page * page size + place in the page`.
    sources: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    # For each sequence. `offsets` has one more, and `lengths` count this step's tokens too.
    offsets: torch.Tensor
    lengths: torch.Tensor
    # For each row of logits. `rows` says which token it follows.
    rows: torch.Tensor
    seeds: torch.Tensor
    temperature: torch.Tensor
    top_k: torch.Tensor
    top_p: torch.Tensor
    table: torch.Tensor

    @property
    def shape(self) -> Shape:
        return Shape(self.sources.shape[0], self.lengths.shape[0], self.rows.shape[0])


@functools.lru_cache(maxsize=256)
def _record(shape: Shape, pages: int) -> np.dtype:
    """How a step's arrays lie in the buffer. The table is last and transposed, so its unused part needs no copy."""
    tokens, sequences, rows = shape
    formats = {
        "tokens": ("i8", (tokens,)),
        **dict.fromkeys(("sources", "positions", "slots"), ("i4", (tokens,))),
        "offsets": ("i4", (sequences + 1,)),
        "lengths": ("i4", (sequences,)),
        "seeds": ("i8", (rows,)),
        **dict.fromkeys(("rows", "top_k"), ("i4", (rows,))),
        **dict.fromkeys(("temperature", "top_p"), ("f4", (rows,))),
        "table": ("i4", (pages, sequences)),
    }
    sizes = [cdiv(np.dtype(format).itemsize, _ALIGNMENT) * _ALIGNMENT for format in formats.values()]
    *offsets, size = itertools.accumulate(sizes, initial=0)
    return np.dtype({"names": list(formats), "formats": list(formats.values()), "offsets": offsets, "itemsize": size})


class Inputs:
    """The buffer. It starts with the tokens that the last step drew, so one gather finds those and the host's alike."""

    def __init__(self, limits: Limits, page_size: int, device: torch.device) -> None:
        self._page_size, self._pages = page_size, cdiv(limits.context, page_size)
        self._first_given = cdiv(limits.rows * 8, _ALIGNMENT) * _ALIGNMENT // 8
        size = _record(Shape(*limits[:3]), self._pages).itemsize
        self.tokens = torch.zeros(self._first_given + size // 8, dtype=torch.int64, device=device)
        self.drawn = self.tokens[: limits.rows]
        self._bytes = self.tokens[self._first_given :].view(torch.uint8)
        self._batches: dict[Shape, Batch] = {}

    def batch(self, shape: Shape) -> Batch:
        if shape in self._batches:
            return self._batches[shape]
        arrays = {}
        for name, (format, offset, *_) in (_record(shape, self._pages).fields or {}).items():
            dtype = getattr(torch, format.base.name)
            arrays[name] = self._bytes[offset : offset + format.itemsize].view(dtype).view(format.shape)
        arrays["table"] = arrays["table"].T
        batch = Batch(*(arrays[name] for name in Batch._fields))
        # Packed steps that are not padded have too many shapes to keep.
        if not shape.is_packed:
            self._batches[shape] = batch
        return batch

    def upload(self, chunks: Sequence[Chunk], shape: Shape) -> None:
        """Does not wait for the device. PyTorch keeps the pinned memory from reuse until the copy is done."""
        record = _record(shape, max([len(chunk.pages) for chunk in chunks], default=0))
        staged = torch.empty(record.itemsize, dtype=torch.uint8, device="cpu", pin_memory=self.tokens.is_cuda)
        staged.numpy().fill(0)
        arrays = staged.numpy().view(record)[0]
        arrays["slots"][:] = -1
        arrays["sources"][:] = self._first_given + np.arange(shape.tokens)
        if chunks:
            self._describe(chunks, arrays)
        self._bytes[: record.itemsize].copy_(staged, non_blocking=True)

    def _describe(self, chunks: Sequence[Chunk], arrays: np.void) -> None:
        def fill(name: str, values: np.ndarray) -> None:
            arrays[name][: len(values)] = values

        token_lists, starts, page_lists, rows, samplings, seeds = zip(*chunks)
        table = arrays["table"].T
        for row, pages in zip(table, page_lists):
            row[: len(pages)] = pages
        counts = np.array([len(tokens) for tokens in token_lists])
        ends, lengths = counts.cumsum(), counts + starts
        arrays["offsets"][1:] = ends[-1]
        arrays["offsets"][1 : len(ends) + 1] = ends
        fill("lengths", lengths)

        tokens = np.fromiter(itertools.chain.from_iterable(token_lists), np.int64)
        fill("tokens", tokens)
        fill("sources", np.where(tokens < 0, ~tokens, arrays["sources"][: len(tokens)]))
        sequence = np.arange(len(chunks)).repeat(counts)
        positions = np.arange(len(tokens)) + (lengths - ends)[sequence]
        fill("positions", positions)
        fill("slots", table[sequence, positions // self._page_size] * self._page_size + positions % self._page_size)

        sequence = np.arange(len(chunks)).repeat(rows)
        fill("rows", np.arange(len(sequence)) + (ends - np.cumsum(rows))[sequence])
        fill("seeds", np.array(seeds)[sequence])
        # A setting too large for 32 bits has the effect of one that just fits.
        for name, values in zip(Sampling._fields, np.array(samplings, float).clip(max=2**31 - 1).T):
            fill(name, values[sequence])
