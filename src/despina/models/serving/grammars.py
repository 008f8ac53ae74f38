"""Holds an answer to a grammar, with llguidance. The front end writes a grammar, and the engine's process runs it."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from despina.models.errors import ModelError
from despina.models.serving.errors import ApiError

# Where any white space is allowed, a model that is unsure can write it without end.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Writes llguidance's dialect of Lark. Each method gives an expression, to be used in others.

    `markers` are the tokens that stand for themselves, such as `<tool_call>`. No text or pattern matches one.
    """

    def __init__(self, markers: Mapping[str, int]) -> None:
        self._markers = markers
        self._rules = [r"TEXT: /(.|\n)*/"]

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(alternatives))

    def literal(self, text: str) -> str:
        parts = self._split(text)
        return " ".join(f"<[{self._markers[part]}]>" if part in self._markers else _quoted(part) for part in parts)

    def text_through(self, end: str) -> str:
        """Any text, up to and with the first `end`."""
        first, *others = self._split(end.lstrip())
        if first in self._markers:
            return f"TEXT {self.literal(end.lstrip())}"
        return f"{self.rule(f'TEXT {_quoted(first)}', '[lazy]')} {self.literal(''.join(others))}"

    def json(self, schema: Mapping[str, Any], exact: bool = True) -> str:
        """Unless it is `exact`, a keyword that cannot be enforced is passed over."""
        options = _SPACING | {"lenient": not exact, "coerce_one_of": not exact}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def finish(self, start: str, param: str) -> str:
        """The whole grammar, checked. `param` is the field of the request that it comes from."""
        from llguidance import LLMatcher

        grammar = "\n".join([f"start: {start}", *self._rules])
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        if failed:
            reason = re.sub(r"^(?:at \d+\(\d+\): |failed to compile JSON schema: )+", "", messages[0]).splitlines()[0]
            raise ApiError(f"this schema cannot be enforced: {reason[:300]}", param)
        return grammar

    def _split(self, text: str) -> list[str]:
        present = sorted((marker for marker in self._markers if marker in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        return [part for part in parts if part]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def markers_of(tokenizer: Any) -> dict[str, int]:
    """The tokens that llguidance takes as special: those that are, and other added ones in angle brackets."""
    added = tokenizer.added_tokens_decoder.items()
    return {each.content: token for token, each in added if each.special or re.fullmatch("<.*>", each.content)}


class Compiler:
    """Turns a grammar into a constraint for the engine. `eos` are the tokens that may follow a whole answer."""

    def __init__(self, tokenizer: Any, vocabulary: int, eos: Sequence[int]) -> None:
        self._tokenizer, self._vocabulary, self._eos = tokenizer, vocabulary, list(eos)

    def constraint(self, grammar: str) -> _Constraint:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(verbose_errors=False)
        return _Constraint(LLMatcher(self._tokens, grammar, log_level=0, limits=limits))

    @functools.cached_property
    def _tokens(self) -> Any:
        import llguidance.hf

        if not self._eos:
            raise ModelError("this model has no token that ends an answer, so it cannot follow a schema")
        size = max(self._vocabulary, len(self._tokenizer))
        try:
            return llguidance.hf.from_tokenizer(self._tokenizer, size, self._eos)
        except ValueError as error:
            raise ModelError(f"this model's tokenizer cannot follow a schema: {error}") from None


class _Constraint:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    def fill_mask(self, mask: np.ndarray) -> None:
        mask[:] = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: len(mask)]
        self._check()

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ModelError(f"the schema cannot be enforced: {self._matcher.get_error().splitlines()[0][:300]}")
