"""The two ways in which models write the arguments of a tool call: as one JSON object, or with a tag for each."""

from __future__ import annotations

import ast
import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from despina.models.serving.errors import ApiError
from despina.models.serving.grammars import Grammar

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}
_JSON_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_DEEPEST_REFERENCE = 4


class Tool(NamedTuple):
    """The arguments of a `strict` tool must meet its schema even where the model chooses to call it."""

    schema: dict[str, Any]
    strict: bool

    @classmethod
    def of(cls, function: Mapping[str, Any]) -> Tool:
        return cls({"type": "object", **(function.get("parameters") or _NO_PARAMETERS)}, bool(function.get("strict")))

    @property
    def properties(self) -> dict[str, dict[str, Any]]:
        given = self.schema.get("properties")
        given = given if isinstance(given, dict) else {}
        return {key: each if isinstance(each, dict) else {} for key, each in given.items()}

    @property
    def definitions(self) -> dict[str, Any]:
        return {key: self.schema[key] for key in ("$defs", "definitions") if key in self.schema}

    def alternatives(self, schema: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
        """Schemas with one type each, or none, of which a value of `schema` meets one."""
        with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError):
            if depth < _DEEPEST_REFERENCE and "$ref" in schema:
                _, section, name = schema["$ref"].split("/")
                return self.alternatives(dict(self.schema[section][name]), depth + 1)
            if depth < _DEEPEST_REFERENCE and (options := schema.get("anyOf") or schema.get("oneOf")):
                return [each for option in options for each in self.alternatives(dict(option), depth + 1)]
            if values := [schema["const"]] if "const" in schema else schema.get("enum"):
                return [{"type": min(_JSON_TYPES[type(value)]), "const": value} for value in values]
            if isinstance(schema.get("type"), list):
                return [schema | {"type": str(each)} for each in schema["type"]]
        return [schema]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def read_json(text: str) -> tuple[Any, str]:
    """The value that `text` starts with, and the rest of it. Raises ValueError."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder(strict=False, parse_constant=_refuse_constant).raw_decode(text)
    except RecursionError:
        raise ValueError("the value is nested too deeply") from None
    return value, text[end:]


def loosely(text: str) -> str:
    """A pattern for `text` with any white space before each of its words and signs."""
    return "".join(rf"\s*{re.escape(word)}" for word in re.findall(r"\w+|\S", text))


class JsonArguments:
    def read(self, text: str, tool: Tool) -> tuple[dict[str, Any], str]:
        """The arguments that `text` starts with, and the rest of it. Raises ValueError."""
        arguments, rest = read_json(text)
        if not isinstance(arguments, dict):
            raise ValueError("the arguments are not an object")
        return arguments, rest

    def grammar(self, grammar: Grammar, tool: Tool) -> str:
        return grammar.json(tool.schema, exact=tool.strict)


@dataclasses.dataclass(frozen=True)
class TaggedArguments:
    """As in `<parameter=city>Paris</parameter>`. A string is written as it is, and any other value as JSON."""

    before_key: str
    before_string: str
    before_json: str
    after_value: str

    def read(self, text: str, tool: Tool) -> tuple[dict[str, Any], str]:
        # White space at the ends of a string is its own, apart from the line breaks that the format puts there.
        starts = [loosely(each) + "\n?" * each.endswith("\n") for each in (self.before_string, self.before_json)]
        end = "\n?" * self.after_value.startswith("\n") + re.escape(self.after_value.strip())
        key = loosely(self.before_key)
        pattern = re.compile(rf"{key}([^<>\n]+?)(?:{'|'.join(starts)})(.*?){end}", re.DOTALL)
        arguments = {}
        while found := pattern.match(text):
            types = {str(each.get("type")) for each in tool.alternatives(tool.properties.get(found[1], {}))}
            arguments[found[1]], text = _typed(found[2], types), text[found.end() :]
        if re.match(key, text):
            raise ValueError("an argument has no end")
        return arguments, text

    def grammar(self, grammar: Grammar, tool: Tool) -> str:
        required, parts = tool.schema.get("required"), []
        for key, schema in tool.properties.items():
            value = grammar.one_of(self._value(grammar, tool, each) for each in tool.alternatives(schema))
            part = grammar.rule(f"{grammar.literal(self.before_key + key)} {value}")
            parts.append(part if isinstance(required, list) and key in required else f"{part}?")
        return " ".join(parts)

    def _value(self, grammar: Grammar, tool: Tool, schema: dict[str, Any]) -> str:
        if schema.get("type") != "string":
            value = grammar.json(schema | tool.definitions, exact=tool.strict)
            return f"{grammar.literal(self.before_json)} {value} {grammar.literal(self.after_value)}"
        if "const" in schema:
            return grammar.literal(self.before_string + schema["const"] + self.after_value)
        if tool.strict and (rules := _STRING_RULES & schema.keys()):
            raise ApiError(f"`{min(rules)}` cannot be enforced in this model's calls; drop it, or `strict`", "tools")
        return f"{grammar.literal(self.before_string)} {grammar.text_through(self.after_value)}"


def _typed(text: str, types: set[str]) -> Any:
    """Only the schema tells the string "7" from the number."""
    for written in text, _python_as_json(text):
        with contextlib.suppress(ValueError):
            value, rest = read_json(written)
            is_wanted = "string" not in types or (not isinstance(value, str) and types & _JSON_TYPES[type(value)])
            if is_wanted and not rest.strip():
                return value
    return text


def _python_as_json(text: str) -> str:
    """Some templates print a value with Python's `str`, and their models do likewise."""
    if not re.match(r"\s*(?:True|False|None|[\[{])", text):
        return ""
    try:
        return json.dumps(ast.literal_eval(text.strip()))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return ""
