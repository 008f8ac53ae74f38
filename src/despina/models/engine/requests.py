"""What goes into the engine and what comes out. Everything here is token ids; text is the caller's."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from despina.models.errors import ModelError

MAX_LOGPROBS = 20
Finish = Literal["stop", "length", "cancelled", "error"]


class Sampling(NamedTuple):
    """The arguments of `ops.sample`. A temperature of 0 is greedy, and a `top_k` of 0 keeps every token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    def check(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise ModelError(f"{self} needs a temperature and a top_k of 0 or more, and a top_p above 0 and up to 1")


GREEDY = Sampling()


class Constraint(Protocol):
    """Decides which tokens may come next, as a grammar does. It is called by the thread that calls `Engine.step`.

    An exception from it ends its own request, and no other. To end the answer it allows only a token that stops.
    """

    def fill_mask(self, mask: np.ndarray) -> None:
        """Sets bit `token % 32` of `mask[token // 32]` for each allowed token. `mask` is int32, and arrives zeroed."""

    def accept(self, token: int) -> None:
        """Takes the token that was chosen, unless it is the last of the answer."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, and how to continue it.

    The answer ends after `max_tokens`, which may be 0, at the end of the context, or with a token that is in `stop` or,
    without `ignore_eos`, is one of the engine's `eos`. That token is part of the answer.

    The logits go through these, in order:

    - `repetition_penalty` divides the positive logits of the tokens in the prompt or the answer, and multiplies the
      negative ones.
    - `presence_penalty` is taken off each token in the answer, and `frequency_penalty` once for each time it is there.
    - `logit_bias` is added, and `constraint` rules tokens out.
    - `min_p` keeps the tokens with at least that share of the likeliest one's probability, at the temperature.
    - `sampling` draws. A draw depends on `seed` and on the token's place in the answer, and on no other request.

    `logprobs` and `prompt_logprobs` ask for the log-probability of each token of the answer or the prompt, with that
    many of the likeliest tokens. They are the model's own, before any of the steps above.
    """

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = GREEDY
    seed: int | None = None
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict)
    constraint: Constraint | None = None
    stop: Collection[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None

    def check(self, vocabulary: int, context: int) -> None:
        self.sampling.check()
        if not len(self.prompt):
            raise ModelError("the prompt is empty")
        if len(self.prompt) + (self.max_tokens > 0) > context:
            raise ModelError(f"the prompt has {len(self.prompt)} tokens, and the whole context is {context}")
        for name, tokens in ("the prompt", self.prompt), ("`logit_bias`", list(self.logit_bias)):
            ids = np.asarray(tokens)
            if ids.size and not (ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < vocabulary):
                raise ModelError(f"{name} holds an id outside the vocabulary, which is 0 to {vocabulary - 1}")
        rules = {
            "max_tokens": (_is_count(self.max_tokens), "a whole number, 0 or more"),
            "min_p": (0 <= self.min_p <= 1, "from 0 to 1"),
            "presence_penalty": (math.isfinite(self.presence_penalty), "finite"),
            "frequency_penalty": (math.isfinite(self.frequency_penalty), "finite"),
            "repetition_penalty": (0 < self.repetition_penalty < math.inf, "above 0"),
            "logprobs": (_is_count(self.logprobs or 0, MAX_LOGPROBS), f"from 0 to {MAX_LOGPROBS}"),
            "prompt_logprobs": (_is_count(self.prompt_logprobs or 0, MAX_LOGPROBS), f"from 0 to {MAX_LOGPROBS}"),
        }
        for name, (holds, wanted) in rules.items():
            if not holds:
                raise ModelError(f"`{name}` is {getattr(self, name)}, and must be {wanted}")
        if not all(bias < math.inf for bias in self.logit_bias.values()):
            raise ModelError("`logit_bias` holds NaN or infinity; give a large number instead")


def _is_count(value: int, most: float = math.inf) -> bool:
    return isinstance(value, (int, np.integer)) and 0 <= value <= most


class Logprobs(NamedTuple):
    """A token's log-probability, and the likeliest tokens in its place with theirs, best first."""

    logprob: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """What one step gave the request that `Engine.submit` numbered `id`. Exactly one output, its last, has a `finish`.

    `token` is None where a request ends without one: it was cancelled, it failed with `error`, or `max_tokens` is 0.
    `prompt_logprobs` comes with the first output, and has an entry for each token of the prompt but the first.
    `cached_tokens` counts the prompt's tokens that were found in the cache.
    """

    id: int
    token: int | None = None
    finish: Finish | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: list[Logprobs] | None = None
    cached_tokens: int = 0
    error: Exception | None = None


class Statistics(NamedTuple):
    """The first five are of this moment, and the others are totals. A page that only keeps a prefix counts as free."""

    running: int
    waiting: int
    pages: int
    free_pages: int
    page_size: int
    steps: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    preemptions: int
