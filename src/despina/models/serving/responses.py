"""The bodies of answers, whole and in chunks, by OpenAI's specification."""

from __future__ import annotations

import json
import secrets
import string
import time
import uuid
from collections.abc import Sequence
from typing import Any

from despina.models.detokenizing import Spelling
from despina.models.serving.calls import ID_LENGTH, Call
from despina.models.serving.choices import Choice, Delta, Scored

Json = dict[str, Any]
# JSON has no infinity, and this is what OpenAI writes for a token that cannot occur.
_LEAST_LOGPROB = -9999.0


def usage(prompt_tokens: int, choices: Sequence[Choice], each: int) -> Json:
    """A prompt has `each` choices, and counts once."""
    made, cached = sum(choice.tokens for choice in choices), sum(choice.cached_tokens for choice in choices[::each])
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": made, "total_tokens": prompt_tokens + made}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _finite(logprob: float) -> float:
    return max(logprob, _LEAST_LOGPROB)


class Writer:
    """`head` has the fields that a body starts with. `scores` is whether log-probabilities were asked for."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, spelling: Spelling, streams: bool, scores: bool) -> None:
        kind = self.chunk_object if streams else self.whole_object
        id = f"{self.prefix}-{uuid.uuid4().hex}"
        self.head = {"id": id, "object": kind, "created": int(time.time()), "model": model}
        self._spelling, self._scores = spelling, scores

    def whole(self, index: int, delta: Delta) -> Json:
        raise NotImplementedError

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        raise NotImplementedError

    def _name(self, token: int) -> str:
        """A token that is part of a character is written as OpenAI writes it, so that two such never look alike."""
        spelled = self._spelling.of(token)
        try:
            return spelled.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class CompletionWriter(Writer):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def whole(self, index: int, delta: Delta) -> Json:
        logprobs = self._logprobs(delta.scored) if self._scores else None
        return {"index": index, "text": delta.content, "logprobs": logprobs, "finish_reason": delta.finish}

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        return [self.whole(index, delta)] if delta.content or delta.scored or delta.finish else []

    def _logprobs(self, scored: list[Scored]) -> Json:
        return {
            "tokens": [self._name(each.token) for each in scored],
            "token_logprobs": [_finite(each.logprobs.logprob) if each.logprobs else None for each in scored],
            "top_logprobs": [self._top(each) for each in scored],
            "text_offset": [each.offset for each in scored],
        }

    def _top(self, scored: Scored) -> dict[str, float] | None:
        """The chosen token is always among them. Of two tokens with one name, the likelier stays."""
        if not scored.logprobs:
            return None
        top: dict[str, float] = {}
        for token, logprob in [*scored.logprobs.top, (scored.token, scored.logprobs.logprob)]:
            top.setdefault(self._name(token), _finite(logprob))
        return top


class ChatWriter(Writer):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, spelling: Spelling, streams: bool, scores: bool) -> None:
        super().__init__(model, spelling, streams, scores)
        self._calls_made: dict[int, int] = {}

    def whole(self, index: int, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.content, "refusal": None}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.calls:
            message |= {"content": delta.content.rstrip() or None, "tool_calls": list(map(_call, delta.calls))}
        logprobs = self._logprobs(delta.scored) if self._scores else None
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": delta.finish}

    def chunks(self, index: int, delta: Delta) -> list[Json]:
        def chunk(fields: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
            return {"index": index, "delta": fields, "logprobs": logprobs, "finish_reason": finish}

        chunks = [] if index in self._calls_made else [chunk({"role": "assistant", "content": ""})]
        made = self._calls_made.setdefault(index, 0)
        fields: Json = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        if delta.content:
            fields["content"] = delta.content
        if delta.calls:
            fields["tool_calls"] = [{"index": place, **_call(call)} for place, call in enumerate(delta.calls, made)]
            self._calls_made[index] += len(delta.calls)
        if fields or delta.scored:
            chunks.append(chunk(fields, self._logprobs(delta.scored) if delta.scored else None))
        if delta.finish:
            chunks.append(chunk({}, finish=delta.finish))
        return chunks

    def _logprobs(self, scored: list[Scored]) -> Json:
        content = [
            self._entry(token, logprobs.logprob) | {"top_logprobs": [self._entry(*each) for each in logprobs.top]}
            for token, _, logprobs in scored
            if logprobs
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": _finite(logprob), "bytes": list(self._spelling.of(token))}


def _call(call: Call) -> Json:
    id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
    # A model can write half of a surrogate pair as an escape, and UTF-8 cannot hold one.
    arguments = json.dumps(call.arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
    name = call.name.encode(errors="replace").decode()
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
