"""How a model writes tool calls. Its chat template is given some known calls, and the format is read off the text."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from despina.models.serving.arguments import JsonArguments, TaggedArguments, Tool, loosely, read_json
from despina.models.serving.grammars import Grammar

# Mistral's templates take only an id of nine letters and digits, and some have the model write one.
ID_LENGTH = 9
_ID = "DespinaId"
_MARKER = r"<[^<>]+>|\[[A-Z_]+\]"
_ANY_TOOL = Tool({}, strict=False)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class CallFormat:
    """The calls of one answer are: `opening` name `middle` arguments, then `separator` name ..., and `closing`.

    Llama 3 has the opening `{"name": "`, the middle `", "parameters": `, and the closing `}`. It makes one call at a
    time, so its separator is None.
    """

    opening: str
    middle: str
    arguments: JsonArguments | TaggedArguments
    separator: str | None
    closing: str

    @property
    def trigger(self) -> str | None:
        """The marker with which calls start. Without one, they are bare JSON at the start of the answer."""
        found = re.match(_MARKER, self.opening)
        return found[0] if found else None

    @property
    def framing(self) -> str:
        """All the fixed text that calls may have."""
        tags = dataclasses.astuple(self.arguments) if isinstance(self.arguments, TaggedArguments) else ()
        return " ".join([self.opening, self.middle, *tags, self.separator or "", self.closing])

    def read(self, text: str, tools: Mapping[str, Tool]) -> tuple[list[Call], str]:
        """The calls that `text` starts with, and the text that is left."""
        calls: list[Call] = []
        rest = text
        with contextlib.suppress(ValueError):
            for call, after in self._calls(text, tools):
                calls.append(call)
                rest = after
        if not calls or not (self.trigger or calls[0].name in tools):
            return [], text
        # Models often leave out the end of the closing, and an object that was read whole has taken its start.
        signs = re.findall(rf"{_MARKER}|\S", self.closing.rpartition(_ID)[2])
        return calls, re.sub("".join(rf"\s*(?:{re.escape(sign)})?" for sign in signs), "", rest, count=1).strip()

    def _calls(self, text: str, tools: Mapping[str, Tool]) -> Iterator[tuple[Call, str]]:
        if re.search(r'\{\s*"name":\s*"$', self.opening):
            yield from _objects(text)
            return
        lead: str | None = self.opening
        while lead and (found := re.match(rf"{_pattern(lead)}\s*([\w.-]+){_pattern(self.middle)}", text)):
            arguments, text = self.arguments.read(text[found.end() :], tools.get(found[1], _ANY_TOOL))
            yield Call(found[1], arguments), text
            lead = self.separator

    def grammar(self, grammar: Grammar, tools: Mapping[str, Tool], several: bool) -> str:
        """Calls of these tools, from just after the trigger."""

        def literal(text: str) -> str:
            return f" /[A-Za-z0-9]{{{ID_LENGTH}}}/ ".join(map(grammar.literal, text.split(_ID)))

        each = (f"{literal(name + self.middle)} {self.arguments.grammar(grammar, tools[name])}" for name in tools)
        call = grammar.one_of(each)
        more = f"({literal(self.separator)} {call})*" if several and self.separator else ""
        return f"{literal(self.opening.removeprefix(self.trigger or ''))} {call} {more} {literal(self.closing)}"

    def write(self, calls: Sequence[Call]) -> str:
        """Only for a format with JSON arguments."""
        written = (call.name + self.middle + json.dumps(call.arguments, ensure_ascii=False) for call in calls)
        return self.opening + (self.separator or "").join(written) + self.closing


def _pattern(text: str) -> str:
    return loosely(text).replace(_ID, r"\w*")


def _objects(text: str) -> Iterator[tuple[Call, str]]:
    """Calls that are each one JSON object. Models vary the order of its keys, and the name of the arguments."""
    while framing := re.match(rf"(?:{_MARKER}|[\s\[\],;])*(?=\{{)", text):
        call, text = read_json(text[framing.end() :])
        arguments = call.get("arguments", call.get("parameters", {}))
        arguments = read_json(arguments)[0] if isinstance(arguments, str) else arguments
        if not (isinstance(call.get("name"), str) and isinstance(arguments, dict)):
            return
        yield Call(call["name"], arguments), text


def _as_objects(opening: str, separator: str, closing: str) -> CallFormat:
    start = '{"name": "'
    return CallFormat(opening + start, '", "arguments": ', JsonArguments(), f"}}{separator}{start}", f"}}{closing}")


# Some templates ask for a format in words, and never print a call: SmolLM3's and Granite 3's.
DESCRIBED = {
    "<tool_call></tool_call>": _as_objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"),
    "<|tool_call|>": _as_objects("<|tool_call|>[", ", ", "]"),
}
# A call that is required can be forced into this format, whichever the model's own is.
PLAIN = _as_objects("[", ", ", "]")

_PROPERTIES = {"key_one": "string", "key_two": "integer", "key_three": "array"}
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": ""} for key, kind in _PROPERTIES.items()},
}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A probe.", "parameters": _SCHEMA}}
    for name in ("probe_one", "probe_two")
]
_SIMPLE = {"key_one": "value_one", "key_two": 12345}
_AWKWARD = {"key_one": 'a "b"\\\nc', "key_three": [{"d": True}, "e"]}


def learn(answer_with: Callable[[dict[str, Any]], str], ends: Sequence[str]) -> CallFormat | None:
    """`answer_with` renders a conversation that ends with an assistant's message, and `ends` end an answer.

    It gives None unless the format reads back what the template writes.
    """

    def written(*calls: Call) -> str:
        listed = [{"id": _ID, "type": "function", "function": call._asdict()} for call in calls]
        return _difference(answer_with({"content": "", "tool_calls": listed}), plain, ends)

    # A template is a program, and may raise anything about a message.
    try:
        plain = answer_with({"content": "the_content"})
        found = _format_of(written(Call("probe_one", _SIMPLE)))
        with contextlib.suppress(Exception):
            both = written(Call("probe_one", _SIMPLE), Call("probe_two", _SIMPLE))
            _, rest = found.arguments.read(both.split(f"probe_one{found.middle}", 1)[1], _ANY_TOOL)
            found = dataclasses.replace(found, separator=rest[: rest.index("probe_two")])
        calls = [Call("probe_two", _AWKWARD), Call("probe_one", {})][: 2 if found.separator else 1]
        tools = {call.name: Tool(_SCHEMA, strict=False) for call in calls}
        is_recognisable = found.trigger or found.opening.startswith(("{", "["))
        return found if is_recognisable and found.read(written(*calls), tools) == (calls, "") else None
    except Exception:
        return None


def _difference(text: str, plain: str, ends: Sequence[str]) -> str:
    """What the model writes of `text`: not the turn's start and end, which an answer in words has too."""
    before, _, after = plain.partition("the_content")
    shared = before
    while not text.startswith(shared):
        shared = shared[:-1]
    # Two different markers may start alike.
    shared = re.sub(r"[<\[][^<>\[\]]*$", "", shared)
    text = text[len(shared) :].rpartition("</think>")[2].removesuffix(after)
    for end in ends:
        text = text.partition(end)[0]
    return text.strip()


def _format_of(text: str) -> CallFormat:
    opening, rest = text.split("probe_one")
    if whole := re.search(r'\{\s*"key_one":\s*"value_one",\s*"key_two":\s*12345\s*\}', rest):
        return CallFormat(opening, rest[: whole.start()], JsonArguments(), None, rest[whole.end() :])
    lead, before_string, between, before_json, tail = re.split("key_one|value_one|key_two|12345", rest)
    after_value = between[: between.index(">") + 1]
    before_key = between.removeprefix(after_value)
    arguments = TaggedArguments(before_key, before_string, before_json, after_value)
    return CallFormat(opening, lead.removesuffix(before_key), arguments, None, tail.removeprefix(after_value))
