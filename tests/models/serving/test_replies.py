"""Tool calls and reasoning, with small templates that write the formats of real models."""

import json

import numpy as np
import pytest

from benchmarks.models.soak import byte_tokenizer
from despina.models.detokenizing import Detokenizer, Spelling
from despina.models.serving import grammars, requests
from despina.models.serving.errors import ApiError
from despina.models.serving.templates import Template

NAME, ARGUMENTS = "{{ call.function.name }}", "{{ call.function.arguments | tojson }}"
VALUE = "{{ value if value is string else value | tojson }}"
OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS
MARKERS = "<think> </think> <tool_call> </tool_call> [TOOL_CALLS] [ARGS] <arg_key> </arg_key> <arg_value> </arg_value>"
MARKERS += " <|start|> <|channel|> <|constrain|> <|message|>"


def each_argument(text):
    return "{% for key, value in call.function.arguments.items() %}" + text + "{% endfor %}"


def template(call, opening="", separator="", closing="", prompt="", tools="{{ tools | tojson }}"):
    calls = "{% for call in message.tool_calls %}" + call + "{{ '' if loop.last else '" + separator + "' }}{% endfor %}"
    return (
        "{% if tools %}" + tools + "{% endif %}"
        "{% for message in messages %}<|turn|>{{ message.content }}"
        "{% if message.tool_calls %}" + opening + calls + closing + "{% endif %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>" + prompt + "{% endif %}"
    )


ONE_AT_A_TIME = "{{ raise_exception('one call') if message.tool_calls | length > 1 }}"
# Each has a template, and what its model writes to call `weather`.
FORMATS = {
    "qwen": (
        template("<tool_call>\n" + OBJECT + "}\n</tool_call>", separator="\\n"),
        '<tool_call>\n{"name": "weather", "arguments": {"city": "12", "days": 3}}\n</tool_call>',
    ),
    "llama": (
        template(OBJECT.replace('"arguments"', '"parameters"') + "}", opening=ONE_AT_A_TIME),
        '{"name": "weather", "parameters": {"city": "12", "days": 3}}',
    ),
    "mistral-list": (
        template(OBJECT + ', "id": "{{ call.id }}"}', "[TOOL_CALLS][", ", ", "]"),
        '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "12", "days": 3}, "id": "a1b2c3d4e"}]',
    ),
    "mistral": (template(f"[TOOL_CALLS]{NAME}[ARGS]{ARGUMENTS}"), '[TOOL_CALLS]weather[ARGS]{"city": "12", "days": 3}'),
    "qwen-coder": (
        template(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument("<parameter={{ key }}>\n" + VALUE + "\n</parameter>\n")
            + "</function>\n</tool_call>",
            separator="\\n",
        ),
        "<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
    ),
    "glm": (
        template(
            f"<tool_call>{NAME}"
            + each_argument("<arg_key>{{ key }}</arg_key><arg_value>" + VALUE + "</arg_value>")
            + "</tool_call>"
        ),
        "<tool_call>weather<arg_key>city</arg_key><arg_value>12</arg_value><arg_key>days</arg_key>"
        "<arg_value>3</arg_value></tool_call>",
    ),
    "smollm3": (
        template("", tools="{{ tools | tojson }} Put each call in <tool_call></tool_call>."),
        '<tool_call>\n{"name": "weather", "arguments": {"city": "12", "days": 3}}\n</tool_call>',
    ),
    "gpt-oss": (
        template(f" to=functions.{NAME}<|channel|>commentary json<|message|>{ARGUMENTS}"),
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "12", "days": 3}',
    ),
}
QWEN, QWEN_CALL = FORMATS["qwen"]
PROPERTIES = {"city": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {"$ref": "#/$defs/Days"}}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["days"], "$defs": {"Days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
CALL = ("weather", {"city": "12", "days": 3})


class Conversation:
    def __init__(self, source, **fields):
        self.tokenizer = byte_tokenizer(source)
        self.tokenizer.add_tokens(["</s>", *MARKERS.split()], special_tokens=True)
        self.markers = grammars.markers_of(self.tokenizer)
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": TOOLS} | fields
        request = requests.parse(requests.Chat, json.dumps(body).encode())
        self.prompt, self.style = Template(self.tokenizer, ["</s>"]).prepare(request)

    def read(self, reply):
        """Its reasoning, words and calls, when it comes a byte at a time."""
        text = Detokenizer(Spelling(self.tokenizer), {self.markers[x] for x in self.style.markers(self.markers)})
        reader = self.style.reader()
        parts = [reader.read(text.add(token), last=False) for token in self.tokenizer(reply).input_ids]
        parts.append(reader.read("", last=True))
        calls = [call for part in parts for call in part.calls]
        return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls

    def allows(self, reply):
        assert self.style.wanted.needs_grammar
        writer = grammars.Grammar(self.markers)
        compiler = grammars.Compiler(self.tokenizer, len(self.tokenizer), [self.markers["</s>"]])
        constraint = compiler.constraint(writer.finish(self.style.grammar(writer), "tools"))
        for token in self.tokenizer(reply + "</s>").input_ids:
            constraint.fill_mask(mask := np.zeros(-(-len(self.tokenizer) // 32), np.int32))
            if not mask[token // 32] >> token % 32 & 1:
                return False
            constraint.accept(token)
        return True


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_read_and_can_be_forced_in_each_format(name):
    source, call = FORMATS[name]
    words = "<|channel|>final<|message|>It is <b>wet</b>." if name == "gpt-oss" else "It is <b>wet</b>."
    free = Conversation(source)
    assert free.read(call) == ("", "", [CALL]) and free.read(words) == ("", "It is <b>wet</b>.", [])
    _, left, calls = free.read(call[: call.index("3")])
    assert not calls and "city" in left
    wrong = call.replace("3", "true", 1), call.replace("weather", "whether")
    required, strict = Conversation(source, tool_choice="required"), Conversation(source, tools=STRICT)
    assert [required.allows(each) for each in (call, words, *wrong)] == [True, False, False, False]
    assert [strict.allows(each) for each in (call, words, *wrong)] == [True, True, False, False]


@pytest.mark.parametrize("name", ["qwen", "mistral", "qwen-coder", "glm"])
def test_several_calls_may_follow_words(name):
    source, call = FORMATS[name]
    both = ("\n" if "qwen" in name else "").join([call, call])
    assert Conversation(source).read(f"Looking.{both}") == ("", "Looking.", [CALL, CALL])
    allowed = [Conversation(source, tool_choice="required", parallel_tool_calls=x).allows(both) for x in (True, False)]
    assert allowed == [True, False]


def test_calls_are_read_as_models_vary_them():
    reply = '<tool_call>{"arguments":"{\\"days\\":3}","name":"weather"}</tool_call> Done.'
    assert Conversation(QWEN).read(reply) == ("", "Done.", [("weather", {"days": 3})])
    for words in '{"name": "Ada", "age": 36}', "{braces}":
        assert Conversation(FORMATS["llama"][0]).read(words) == ("", words, [])
    source, call = FORMATS["qwen-coder"]
    for written, value in ("None", None), ("  indented\n", "  indented\n"), ('"quoted"', '"quoted"'):
        assert Conversation(source).read(call.replace("12", written))[2] == [("weather", {"city": value, "days": 3})]


def test_reasoning_is_set_apart_and_may_come_before_a_schema():
    schema = {"tools": None, "response_format": {"type": "json_object"}}
    optional, opened, closed = (template("", prompt=x) + "{# </think> #}" for x in ("", "<think>\n", "<think></think>"))
    assert Conversation(optional, **schema).read("<think>Hm <</think>\n\n{}") == ("Hm <", "{}", [])
    assert Conversation(optional, **schema).read("<th") == ("", "<th", [])
    assert Conversation(opened, **schema).read("Hm.</think>{}") == ("Hm.", "{}", [])
    replies = "{}", "<think>Hm.</think>\n\n{}", "Hm.</think>{}"
    allowed = [[Conversation(each, **schema).allows(reply) for reply in replies] for each in (optional, opened, closed)]
    assert allowed == [[True, True, False], [False, False, True], [True, False, False]]
    source, call = FORMATS["gpt-oss"]
    reply = f"<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{call}"
    forced = Conversation(source, tool_choice="required")
    assert forced.read(reply) == ("Hm.", "", [CALL]) and forced.allows(reply)


def test_what_a_template_cannot_show_is_refused():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "12", "days": 3}'}}
    history = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    assert QWEN_CALL in Conversation(FORMATS["smollm3"][0], **history).prompt
    with pytest.raises(ApiError, match=r"tools: .* no place for them"):
        Conversation(template("", tools=""))
    with pytest.raises(ApiError, match="no place for tool calls"):
        Conversation(template("", tools=""), tools=None, **history)
    as_python = template(f"<tool_call>{NAME}(" + each_argument("{{ key }}={{ value | tojson }},") + ")</tool_call>")
    with pytest.raises(ApiError, match="cannot tell"):
        Conversation(as_python)
    forced, reply = Conversation(as_python, tool_choice="required"), '[{"name": "weather", "arguments": {"days": 3}}]'
    assert forced.allows(reply) and forced.read(reply) == ("", "", [("weather", {"days": 3})])
