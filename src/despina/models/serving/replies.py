"""The parts of a chat model's reply: its reasoning, its words and its tool calls."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from despina.models.detokenizing import Scanner
from despina.models.serving.arguments import Tool
from despina.models.serving.calls import Call, CallFormat
from despina.models.serving.grammars import Grammar

_THINK, _THINK_END = "<think>", "</think>"


@dataclasses.dataclass
class Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[Call] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Wanted:
    """What a request asks of a reply. `tools` are those that may be called, and `schema` is that of the words."""

    tools: Mapping[str, Tool] = dataclasses.field(default_factory=dict)
    must_call: bool = False
    several_calls: bool = True
    schema: dict[str, Any] | None = None
    forbids_some: bool = False

    @property
    def needs_grammar(self) -> bool:
        is_strict = any(tool.strict for tool in self.tools.values())
        return self.must_call or is_strict or self.forbids_some or self.schema is not None


class Reader(Protocol):
    def read(self, text: str, last: bool) -> Parts:
        """Takes the next piece of a reply, and gives what is now known to belong to each part."""


class Style(Protocol):
    """The form of one request's replies. `wanted` is what the request asks for."""

    wanted: Wanted

    def markers(self, known: Collection[str]) -> list[str]:
        """Those of the special tokens that a reader must see."""

    def reader(self) -> Reader: ...

    def grammar(self, grammar: Grammar) -> str: ...


class Tagged:
    """Most models: perhaps `<think>...</think>`, then words, then perhaps calls. A model that `thinks` has the tags."""

    def __init__(self, wanted: Wanted, calls: CallFormat | None, thinks: bool, prompt: str) -> None:
        self.wanted, self.calls = wanted, calls if wanted.tools else None
        # A template turns reasoning on by opening the tag itself, and off by closing it.
        self.is_thinking = thinks and prompt.rstrip().endswith(_THINK)
        self.may_think = thinks and not prompt.rstrip().endswith(_THINK_END)

    def markers(self, known: Collection[str]) -> list[str]:
        written = (_THINK + _THINK_END) * self.may_think + (self.calls.framing if self.calls else "")
        return [marker for marker in known if marker in written]

    def reader(self) -> Reader:
        return _TaggedReader(self)

    def grammar(self, grammar: Grammar) -> str:
        reasoning = ""
        if self.may_think:
            reasoning = rf'{grammar.text_through(_THINK_END)} ("\n" | "\n\n")?'
            reasoning = reasoning if self.is_thinking else f"({grammar.literal(_THINK)} {reasoning})?"
        return f"{reasoning} {grammar.one_of(self._alternatives(grammar))}"

    def _alternatives(self, grammar: Grammar) -> list[str]:
        wanted = self.wanted
        words = [] if wanted.must_call or wanted.schema is None else [grammar.json(wanted.schema)]
        if not self.calls:
            return words
        trigger, calls = self.calls.trigger, self.calls.grammar(grammar, wanted.tools, wanted.several_calls)
        if wanted.must_call or words:
            return [*words, f"{grammar.literal(trigger or '')} {calls}"]
        if trigger:
            return ["TEXT", f"{grammar.text_through(trigger)} {calls}"]
        return [rf"/[^\s{re.escape(self.calls.opening[0])}](.|\n)*/", calls]


class _TaggedReader:
    """Each state is a method, which takes text and gives what it leaves for the next state, if there is a next."""

    def __init__(self, style: Tagged) -> None:
        self._style, self._calls, self._held = style, style.calls, ""
        self._think_end = Scanner([_THINK_END])
        self._trigger = Scanner([self._calls.trigger] if self._calls and self._calls.trigger else [])
        self._state = self._first_words
        if style.may_think:
            self._state = self._reasoning if style.is_thinking else self._start

    def read(self, text: str, last: bool) -> Parts:
        parts = Parts()
        rest: str | None = text
        while rest is not None:
            rest = self._state(rest, parts, last)
        return parts

    def _start(self, text: str, parts: Parts, last: bool) -> str | None:
        self._held += text
        start = self._held.lstrip()
        if start.startswith(_THINK):
            self._state, self._held = self._reasoning, ""
            return start.removeprefix(_THINK)
        if _THINK.startswith(start) and not last:
            return None
        self._state, text, self._held = self._first_words, self._held, ""
        return text

    def _reasoning(self, text: str, parts: Parts, last: bool) -> str | None:
        parts.reasoning, rest = self._think_end.add(text)
        if rest is not None:
            self._state = self._gap
        elif last:
            parts.reasoning += self._think_end.held
        return rest

    def _gap(self, text: str, parts: Parts, last: bool) -> str | None:
        if text := text.lstrip():
            self._state = self._first_words
        return text or None

    def _first_words(self, text: str, parts: Parts, last: bool) -> str | None:
        self._held += text
        start = self._held.lstrip()
        if self._calls and not start and not last:
            return None
        is_bare_call = self._calls and not self._calls.trigger and start.startswith(self._calls.opening[0])
        self._state = self._calling if is_bare_call else self._words
        text, self._held = self._held, ""
        return text

    def _words(self, text: str, parts: Parts, last: bool) -> str | None:
        parts.content, rest = self._trigger.add(text)
        if rest is None:
            parts.content += self._trigger.held if last else ""
            return None
        assert self._calls and self._calls.trigger
        self._state = self._calling
        return self._calls.trigger + rest

    def _calling(self, text: str, parts: Parts, last: bool) -> str | None:
        """Calls are given whole at the end, since what turns out to be no call must be given as words."""
        self._held += text
        if last and self._calls:
            parts.calls, left = self._calls.read(self._held, self._style.wanted.tools)
            parts.content += left
        return None
