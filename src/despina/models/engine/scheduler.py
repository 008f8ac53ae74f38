"""Decides which tokens of which requests make the next step.

Requests are served in order of arrival. A step takes one token from each that is decoding, and fills what is left of
its budget with prompts, the last of which it may cut (chunked prefill). When the pages run out, the newest request
gives its own up and is computed again later (pre-emption).

A step is planned while the one before it still runs, so a sequence may end in a token that only the device knows.
"""

from __future__ import annotations

import collections
import random
from collections.abc import Collection, Iterator
from typing import NamedTuple

from despina.core.integers import cdiv
from despina.models.engine.batches import Chunk, Limits
from despina.models.engine.logits import Rules
from despina.models.engine.pages import PagePool, digest_of
from despina.models.engine.requests import Finish, Logprobs, Request


class Sequence:
    """A request's progress. `tokens` are the prompt and as much of the answer as has reached the host."""

    def __init__(self, id: int, request: Request, context: int, eos: Collection[int], rules: Rules | None) -> None:
        self.id, self.request, self.rules = id, request, rules
        self.tokens = [int(token) for token in request.prompt]
        self.prompt_length = len(self.tokens)
        # A request for no token has one drawn all the same, and never sees it.
        self.limit = max(min(self.prompt_length + request.max_tokens, context), self.prompt_length + 1)
        self.stop = frozenset(request.stop).union(() if request.ignore_eos else eos)
        # Each draw adds its place in the answer, so the seeds 1 and 2 must end up far apart.
        self.seed = random.Random(None if request.seed is None else request.seed % 2**64).getrandbits(62)
        self.is_finished = False
        # Tokens that have been drawn and have not reached the host, and the row of its step that drew the last.
        self.unknown, self.row = 0, 0
        # The tokens that have been in a step since the last pre-emption, and the most that ever were.
        self.computed, self.furthest = 0, 0
        self.cached_tokens = 0
        self.pages: list[int] = []
        self.published = 0
        self.prompt_logprobs: dict[int, Logprobs] = {}
        self._digests: list[bytes] = []

    @property
    def length(self) -> int:
        return len(self.tokens) + self.unknown

    @property
    def finish(self) -> Finish | None:
        """Why the answer ends with its last known token, if it does."""
        if self.tokens[-1] in self.stop:
            return "stop"
        return "length" if len(self.tokens) == self.limit else None

    @property
    def is_scoring(self) -> bool:
        """Whether the logits are still wanted that follow each token of the prompt."""
        return self.request.prompt_logprobs is not None and self.furthest < self.prompt_length

    def digests(self, pages: range, page_size: int) -> Iterator[bytes]:
        for index in pages:
            while (known := len(self._digests)) <= index:
                tokens = self.tokens[known * page_size : (known + 1) * page_size]
                self._digests.append(digest_of(self._digests[-1] if known else b"", tokens))
            yield self._digests[index]


class Part(NamedTuple):
    """A sequence's share of a step. If it `draws`, the token of `last_row` is its next.

    `scored` pairs each row that gives a log-probability of the prompt with the position of the token that it predicts.
    """

    sequence: Sequence
    chunk: Chunk
    last_row: int
    draws: bool
    scored: list[tuple[int, int]]


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits, prefix_caching: bool) -> None:
        self.pool, self.limits, self.prefix_caching = pool, limits, prefix_caching
        self.running: list[Sequence] = []
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """A step that still runs may write the pages, but does so before any step that gets them next."""
        if sequence in self.waiting:
            del self.waiting[sequence]
        else:
            self.running.remove(sequence)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.computed, sequence.published = [], 0, 0

    def schedule(self) -> list[Part]:
        """The next step. The sequences advance as if it had run."""
        parts, tokens, rows = [], 0, 0
        for sequence in self._candidates():
            parts.append(part := self._part(sequence, rows, self.limits.tokens - tokens))
            self._advance(part)
            tokens, rows = tokens + len(part.chunk.tokens), part.last_row + 1
            if tokens == self.limits.tokens or rows == self.limits.rows:
                break
        return parts

    def _candidates(self) -> Iterator[Sequence]:
        """The sequences that have tokens to compute, and the pages for them."""
        preemptions = self.preemptions
        # Pre-emption shortens the list only at places that the loop has yet to pass.
        for sequence in self.running:
            if sequence.length < sequence.limit and self._grow(sequence):
                yield sequence
        while self.waiting and len(self.running) < self.limits.sequences and self.preemptions == preemptions:
            if not self._admit(sequence := next(iter(self.waiting))):
                return
            yield sequence

    def _grow(self, sequence: Sequence) -> bool:
        while len(sequence.pages) * self.pool.page_size < sequence.length:
            if pages := self.pool.take(1):
                sequence.pages += pages
                continue
            self.remove(newest := self.running[-1])
            self.add(newest)
            self.waiting.move_to_end(newest, last=False)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self, sequence: Sequence) -> bool:
        """It gets the pages for its whole prompt at once, so that no prompt is dropped half done."""
        size = self.pool.page_size
        # The cache holds no logits, so a token whose logits are wanted must be computed.
        reusable = sequence.furthest if sequence.is_scoring else sequence.length - 1
        found = self.pool.find(sequence.digests(range(reusable // size), size))
        if (pages := self.pool.take(cdiv(sequence.length, size) - len(found), found)) is None:
            return False
        del self.waiting[sequence]
        self.running.append(sequence)
        sequence.pages, sequence.published, sequence.computed = pages, len(found), len(found) * size
        if not sequence.furthest:
            sequence.cached_tokens = sequence.computed
        return True

    def _part(self, sequence: Sequence, first_row: int, max_tokens: int) -> Part:
        start, rows, scored = sequence.computed, 1, []
        if start == len(sequence.tokens):
            tokens = [~sequence.row]
        elif sequence.is_scoring:
            tokens = sequence.tokens[start : start + min(max_tokens, self.limits.rows - first_row)]
            rows = len(tokens)
            scored = list(zip(range(first_row, first_row + rows), range(start + 1, sequence.prompt_length)))
        else:
            tokens = sequence.tokens[start : start + max_tokens]
        end = start + len(tokens)
        seed = sequence.seed + end - sequence.prompt_length
        chunk = Chunk(tokens, start, sequence.pages, rows, sequence.request.sampling, seed)
        return Part(sequence, chunk, first_row + rows - 1, end == sequence.length, scored)

    def _advance(self, part: Part) -> None:
        sequence = part.sequence
        sequence.computed += len(part.chunk.tokens)
        sequence.furthest = max(sequence.furthest, sequence.computed)
        if part.draws:
            sequence.unknown, sequence.row = sequence.unknown + 1, part.last_row
        # Even a later chunk of this step may use these pages, since each layer writes all keys before it reads any.
        full = min(sequence.computed, len(sequence.tokens)) // self.pool.page_size
        if self.prefix_caching and full > sequence.published:
            indices = range(sequence.published, full)
            for index, digest in zip(indices, sequence.digests(indices, self.pool.page_size)):
                self.pool.publish(sequence.pages[index], digest)
            sequence.published = full
