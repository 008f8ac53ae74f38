"""What only some requests want done with their logits. It follows a step's graph, so the others pay nothing for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from despina.core.integers import cdiv
from despina.models.engine.requests import MAX_LOGPROBS, Logprobs, Request
from despina.models.errors import ModelError


def to_device(values: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Does not wait for the step that is running."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A copy, which holds its values once the device has got this far."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Rules:
    """One request's penalties, biases, constraint and `min_p`, as they stand for its next token."""

    def __init__(self, request: Request, vocabulary: int) -> None:
        self.request, self._vocabulary = request, vocabulary
        self.repeated = set(map(int, request.prompt)) if request.repetition_penalty != 1 else set()
        self.added = dict(request.logit_bias)
        self._answered: set[int] = set()
        self.mask: np.ndarray | None = None

    @classmethod
    def of(cls, request: Request, vocabulary: int) -> Rules | None:
        penalises = request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1
        is_needed = penalises or request.logit_bias or request.constraint is not None or request.min_p
        return cls(request, vocabulary) if is_needed else None

    @classmethod
    def of_every_kind(cls, vocabulary: int) -> Rules:
        rules = cls(Request([0], 1, min_p=0.5, repetition_penalty=2, logit_bias={0: 1}), vocabulary)
        rules.mask = np.full(cdiv(vocabulary, 32), -1, np.int32)
        return rules

    @property
    def reach(self) -> float:
        """How far below the largest logit `min_p` lets one lie."""
        return -self.request.sampling.temperature * math.log(self.request.min_p) if self.request.min_p else math.inf

    def accept(self, token: int) -> None:
        request = self.request
        if request.repetition_penalty != 1:
            self.repeated.add(token)
        if penalty := request.frequency_penalty + request.presence_penalty * (token not in self._answered):
            self.added[token] = self.added.get(token, 0.0) - penalty
        self._answered.add(token)
        if request.constraint is not None:
            request.constraint.accept(token)

    def ask_constraint(self) -> None:
        if self.request.constraint is None:
            return
        self.mask = np.zeros(cdiv(self._vocabulary, 32), np.int32)
        self.request.constraint.fill_mask(self.mask)
        if not self.mask[:-1].any() and not int(self.mask[-1]) % (1 << (self._vocabulary % 32 or 32)):
            raise ModelError("the request's constraint allows no token")


def adjusted(logits: torch.Tensor, rules: dict[int, Rules]) -> torch.Tensor:
    """A copy of the logits, in which the rules of these rows have been applied."""
    logits, device, width = logits.clone(memory_format=torch.contiguous_format), logits.device, logits.shape[1]
    flat = logits.view(-1)

    def joined(parts: Sequence[np.ndarray], dtype: torch.dtype) -> torch.Tensor:
        return to_device(np.concatenate(parts), dtype, device)

    if chosen := {row: each for row, each in rules.items() if each.repeated}:
        at = joined([row * width + np.fromiter(each.repeated, int) for row, each in chosen.items()], torch.int64)
        factors = [np.full(len(each.repeated), each.request.repetition_penalty) for each in chosen.values()]
        values, penalty = flat[at], joined(factors, torch.float32)
        flat[at] = torch.where(values > 0, values / penalty, values * penalty)
    if chosen := {row: each for row, each in rules.items() if each.added}:
        at = joined([row * width + np.fromiter(each.added, int) for row, each in chosen.items()], torch.int64)
        flat[at] += joined([np.fromiter(each.added.values(), float) for each in chosen.values()], torch.float32)
    # Whatever has overflowed, every token that a constraint allows must stay above those that it rules out.
    logits.nan_to_num_(nan=torch.finfo(logits.dtype).min)
    if masks := {row: each.mask for row, each in rules.items() if each.mask is not None}:
        at, words = to_device(list(masks), torch.int64, device), joined(list(masks.values()), torch.int32)
        bits = words.view(len(masks), -1, 1) >> torch.arange(32, dtype=torch.int32, device=device) & 1
        logits[at] = logits[at].masked_fill_(bits.flatten(1)[:, :width] == 0, -math.inf)
    if reaches := {row: each.reach for row, each in rules.items() if each.reach < math.inf}:
        at, reach = to_device(list(reaches), torch.int64, device), list(reaches.values())
        values = logits[at]
        floor = values.amax(1) - to_device(reach, torch.float32, device)
        logits[at] = values.masked_fill_(values < floor[:, None], -math.inf)
    return logits


class Scores(NamedTuple):
    """Log-probabilities on their way to the host. `places` has the index here of each row of the step that is here."""

    places: dict[int, int]
    chosen: torch.Tensor
    top_logprobs: torch.Tensor
    top_tokens: torch.Tensor

    @classmethod
    def of(cls, logits: torch.Tensor, drawn: torch.Tensor, targets: dict[int, int | None]) -> Scores:
        """`targets` has the token to score in each row, or None for the one that was drawn."""
        rows = to_device(list(targets), torch.int64, logits.device)
        given = to_device([-1 if token is None else token for token in targets.values()], torch.int64, logits.device)
        logprobs = logits[rows].log_softmax(1)
        chosen = logprobs.gather(1, torch.where(given < 0, drawn[rows], given)[:, None])
        top = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]))
        return cls({row: place for place, row in enumerate(targets)}, *map(to_host, (chosen, *top)))

    def logprobs(self, row: int, count: int) -> Logprobs:
        place = self.places[row]
        top = zip(self.top_tokens[place, :count].tolist(), self.top_logprobs[place, :count].tolist())
        return Logprobs(self.chosen[place].item(), list(top))
