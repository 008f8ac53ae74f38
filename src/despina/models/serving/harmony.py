"""gpt-oss's replies, in OpenAI's Harmony format: messages whose header names a channel, and perhaps a recipient.

<|channel|>analysis<|message|>The user wants the weather.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

from despina.models.detokenizing import Scanner
from despina.models.serving.arguments import JsonArguments, Tool
from despina.models.serving.calls import Call
from despina.models.serving.grammars import Grammar
from despina.models.serving.replies import Parts, Reader, Wanted

MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
CALL_END = "<|call|>"
_HEADER_STARTS = ("<|", "to=")


def adapt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
    """Its template has another name for reasoning, takes that or words beside a call, and needs each description."""
    for message in messages:
        if "reasoning_content" in message and not (message["content"] and "tool_calls" in message):
            message.setdefault("thinking", message["reasoning_content"])
    for tool in tools:
        tool["function"]["description"] = tool["function"].get("description") or ""


class Harmony:
    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted

    def markers(self, known: Collection[str]) -> list[str]:
        return [marker for marker in MARKERS if marker in known]

    def reader(self) -> Reader:
        return _Reader(self.wanted)

    def grammar(self, grammar: Grammar) -> str:
        wanted, endings = self.wanted, []
        if not wanted.must_call:
            words = "TEXT" if wanted.schema is None else grammar.json(wanted.schema)
            endings.append(f"{grammar.literal('<|channel|>final<|message|>')} {words}")
        for name, tool in wanted.tools.items():
            header = grammar.literal(f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>")
            endings.append(f"{header} {JsonArguments().grammar(grammar, tool)}")
        start, rest = grammar.literal("<|channel|>analysis<|message|>"), "<|end|><|start|>assistant"
        return f"({start} {grammar.text_through(rest)})? {grammar.one_of(endings)}"


class _Reader:
    def __init__(self, wanted: Wanted) -> None:
        self._tools = wanted.tools
        self._header, self._arguments = "", ""
        self._body: Scanner | None = None

    def read(self, text: str, last: bool) -> Parts:
        parts = Parts()
        rest: str | None = text
        while rest is not None:
            rest = self._read_body(self._body, rest, parts, last) if self._body else self._read_header(rest)
        return parts

    def _read_header(self, text: str) -> str | None:
        self._header, found, rest = (self._header + text).partition("<|message|>")
        start = self._header.lstrip()
        if not found and any(start.startswith(each) or each.startswith(start) for each in _HEADER_STARTS):
            return None
        if not found:
            # A model that writes no header at all is answering.
            self._header, rest = "", self._header
        self._body = Scanner(["<|end|>"])
        return rest

    def _read_body(self, body: Scanner, text: str, parts: Parts, last: bool) -> str | None:
        text, rest = body.add(text)
        text += body.held if last else ""
        if self._tools and (recipient := re.search(r"to=functions\.([\w.-]+)", self._header)):
            self._arguments += text
            if rest is not None or last:
                self._end_call(recipient[1], parts)
        elif "<|channel|>analysis" in self._header:
            parts.reasoning += text
        else:
            parts.content += text
        if rest is not None:
            self._header, self._arguments, self._body = "", "", None
        return rest

    def _end_call(self, name: str, parts: Parts) -> None:
        try:
            parts.calls.append(Call(name, JsonArguments().read(self._arguments, Tool({}, strict=False))[0]))
        except ValueError:
            parts.content += self._arguments
