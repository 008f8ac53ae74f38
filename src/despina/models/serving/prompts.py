"""From a client's request to the engine's. This work is slow enough to be done off the event loop."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

from despina.models import engine
from despina.models.detokenizing import Spelling
from despina.models.errors import ModelError
from despina.models.serving import harmony, requests
from despina.models.serving.errors import ApiError
from despina.models.serving.grammars import Grammar, markers_of
from despina.models.serving.link import Capacity
from despina.models.serving.replies import Style
from despina.models.serving.templates import Template
from despina.models.text import generation_config_of, stop_tokens, tokenizer_of

# No natural text comes near this many characters for each token.
_MOST_CHARACTERS = 32
# Tokenising takes some hundred bytes for each character, so a long text is first counted in pieces of this size.
_PIECE = 32768
# At most about this many tokens are added where a piece ends.
_SEAM = 64
# Below this, dividing the logits may overflow, and sampling is greedy anyway.
_MIN_TEMPERATURE = 1e-4
# 2⁶⁴ over the golden ratio, so that the choices of neighbouring seeds share no seed.
_SEED_STEP = 0x9E3779B97F4A7C15


@dataclasses.dataclass(frozen=True)
class Plan:
    """`jobs` has an entry for each choice. `shown` are the special tokens that the reader of `style` must see."""

    jobs: list[engine.Request]
    prompt_tokens: int
    grammar: str | None = None
    style: Style | None = None
    shown: frozenset[int] = frozenset()


class Planner:
    def __init__(self, folder: Path) -> None:
        self._tokenizer, self._defaults = tokenizer_of(folder), generation_config_of(folder)
        self.spelling, self._markers = Spelling(self._tokenizer), markers_of(self._tokenizer)
        ends = [self.spelling.of(token) for token in stop_tokens(self._defaults, self._tokenizer)]
        self._template = Template(
            self._tokenizer, [text for end in ends if (text := end.decode(errors="ignore").strip())]
        )
        # The first call settles the tokenizer's truncation and padding, which threads must not change at once.
        self._tokenizer("", verbose=False)

    def plan(self, request: requests.Chat | requests.Completion, capacity: Capacity) -> Plan:
        if isinstance(request, requests.Chat):
            return self._chat(request, capacity)
        return self._completion(request, capacity)

    def _chat(self, request: requests.Chat, capacity: Capacity) -> Plan:
        text, style = self._template.prepare(request)
        prompt = self._tokens(text, capacity.context, "messages", add_special_tokens=False)
        limit = request.max_completion_tokens or request.max_tokens
        job = self._job(request, prompt, limit, capacity, "messages")
        if self._template.is_harmony and harmony.CALL_END in self._markers and not request.ignore_eos:
            job = dataclasses.replace(job, stop=[*job.stop, self._markers[harmony.CALL_END]])
        grammar = None
        if style.wanted.needs_grammar:
            writer = Grammar(self._markers)
            grammar = writer.finish(style.grammar(writer), "tools" if style.wanted.tools else "response_format")
        shown = frozenset(self._markers[marker] for marker in style.markers(self._markers))
        return Plan(_choices_of(job, request, grammar), len(prompt), grammar, style, shown)

    def _completion(self, request: requests.Completion, capacity: Capacity) -> Plan:
        grammar = None
        if request.response_format and (schema := request.response_format.required_schema()) is not None:
            writer = Grammar(self._markers)
            grammar = writer.finish(writer.json(schema), "response_format")
        jobs, total = [], 0
        for given in request.prompts:
            prompt = self._tokens(given, capacity.context, "prompt") if isinstance(given, str) else given
            job = self._job(request, prompt, request.max_tokens, capacity, "prompt")
            job = dataclasses.replace(job, prompt_logprobs=request.top_count if request.echo else None)
            jobs += _choices_of(job, request, grammar)
            total += len(prompt)
        return Plan(jobs, total, grammar)

    def _tokens(self, text: str, context: int, param: str, add_special_tokens: bool = True) -> list[int]:
        def tokens_of(text: str) -> list[int]:
            return self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

        if len(text) > _MOST_CHARACTERS * context:
            raise _too_long(f"{len(text)} characters", context, param)
        if len(text) > _PIECE:
            count = 0
            for start in range(0, len(text), _PIECE):
                count += len(tokens_of(text[start : start + _PIECE])) - _SEAM
                if count > context:
                    raise _too_long(f"over {count} tokens", context, param)
        return tokens_of(text)

    def _job(
        self,
        request: requests.Chat | requests.Completion,
        prompt: list[int],
        limit: int | None,
        capacity: Capacity,
        param: str,
    ) -> engine.Request:
        context = capacity.context
        if len(prompt) + (limit != 0) > context:
            raise _too_long(f"{len(prompt)} tokens", context, param)
        # A special token adds no text, so a stop string that names one would never be seen.
        named = self.spelling.special.intersection(map(self._markers.get, request.stops))
        job = engine.Request(
            prompt,
            context if limit is None else min(limit, context),
            self._sampling(request, capacity.vocabulary),
            min_p=request.min_p or 0.0,
            presence_penalty=request.presence_penalty or 0.0,
            frequency_penalty=request.frequency_penalty or 0.0,
            repetition_penalty=request.repetition_penalty or 1.0,
            logit_bias={int(token): bias for token, bias in (request.logit_bias or {}).items()},
            stop=[token for token in named.union(request.stop_token_ids or ()) if token < capacity.vocabulary],
            ignore_eos=bool(request.ignore_eos),
            logprobs=request.top_count,
        )
        try:
            job.check(capacity.vocabulary, context)
        except ModelError as error:
            raise ApiError(str(error)) from None
        return job

    def _sampling(self, request: requests.Request, vocabulary: int) -> engine.Sampling:
        def setting(name: str, neutral: float) -> Any:
            given = getattr(request, name), getattr(self._defaults, name), neutral
            return next(value for value in given if value is not None)

        temperature, top_k, top_p = setting("temperature", 1), setting("top_k", 0), setting("top_p", 1)
        if temperature < _MIN_TEMPERATURE or top_p == 0:
            return engine.Sampling()
        return engine.Sampling(float(temperature), top_k if 0 < top_k < vocabulary else 0, float(top_p))


def _choices_of(job: engine.Request, request: requests.Request, grammar: str | None) -> list[engine.Request]:
    if grammar and request.ignore_eos:
        raise ApiError("an answer that follows a schema ends with it; leave this out", "ignore_eos")
    if request.seed is None:
        return [job] * (request.n or 1)
    seeds = ((request.seed + choice * _SEED_STEP) % 2**63 for choice in range(request.n or 1))
    return [dataclasses.replace(job, seed=seed) for seed in seeds]


def _too_long(size: str, context: int, param: str) -> ApiError:
    # Clients look for OpenAI's words "maximum context length", to shorten a conversation and try again.
    message = f"this model's maximum context length is {context} tokens with the answer, and the prompt has {size}"
    return ApiError(message, param, code="context_length_exceeded")
