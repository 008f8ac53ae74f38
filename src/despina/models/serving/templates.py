"""A model's chat template: the prompt for a conversation, and the form in which the model will reply."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from despina.models.serving import calls, harmony
from despina.models.serving.arguments import Tool
from despina.models.serving.errors import ApiError
from despina.models.serving.replies import Style, Tagged, Wanted
from despina.models.serving.requests import Chat

_QUESTION = {"role": "user", "content": "A question."}


class Template:
    """`ends` are the texts of the tokens that end an answer."""

    def __init__(self, tokenizer: Any, ends: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        source = str(tokenizer.chat_template)
        self.is_harmony = "<|channel|>" in source and "<|message|>" in source
        self._thinks = "</think>" in source or "<think>" in source
        try:
            with_tools = self._render([_QUESTION], calls.PROBE_TOOLS, {})
        except ApiError:
            with_tools = ""
        self._shows_tools = "probe_one" in with_tools
        self._prints_calls = self._shows_tools and self._keeps_calls()
        self._format = calls.learn(self._answer_with, ends) if self._prints_calls else None
        if not self._prints_calls:
            self._format = next((each for words, each in calls.DESCRIBED.items() if words in with_tools), None)

    def prepare(self, request: Chat) -> tuple[str, Style]:
        if not self._tokenizer.chat_template:
            raise ApiError("this model has no chat template; use /v1/completions")
        wanted = _wanted(request)
        # A model that is not told of the tools cannot call one.
        tools = (request.tools or []) if wanted.tools else []
        messages = [self._shown(message.for_template()) for message in request.messages]
        if tools and not self._shows_tools:
            raise ApiError("this model's chat template has no place for them; leave them out", "tools")
        if self.is_harmony:
            harmony.adapt(messages, tools)
        elif tools and not self._format and not wanted.must_call:
            message = 'this server cannot tell this model\'s calls from its words; use "required", or name a function'
            raise ApiError(message, "tool_choice")
        prompt = self._render(messages, tools or None, self._options(request))
        if self.is_harmony:
            return prompt, harmony.Harmony(wanted)
        return prompt, Tagged(wanted, self._format or calls.PLAIN, self._thinks, prompt)

    def _shown(self, message: dict[str, Any]) -> dict[str, Any]:
        """An earlier call must not vanish from the conversation."""
        if "tool_calls" in message and not self._prints_calls:
            if not self._format:
                raise ApiError("this model's chat template has no place for tool calls; leave them out", "messages")
            functions = [call["function"] for call in message.pop("tool_calls")]
            message["content"] += self._format.write(
                [calls.Call(each["name"], each["arguments"]) for each in functions]
            )
        return message

    def _options(self, request: Chat) -> dict[str, Any]:
        given = {key: value for key, value in (request.chat_template_kwargs or {}).items() if value is not None}
        # These would reach transformers and not the template. One of them replaces the template itself.
        if reserved := given.keys() & {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}:
            raise ApiError(f"`{min(reserved)}` is not an option of the template", "chat_template_kwargs")
        if request.reasoning_effort == "none" and not self.is_harmony:
            return {"enable_thinking": False} | given
        return {"reasoning_effort": request.reasoning_effort} | given if request.reasoning_effort else given

    def _render(self, messages: list[Any], tools: Any, options: Mapping[str, Any], prompt: bool = True) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **options
            )
        except Exception as error:
            # A template is a program, and may raise anything about the messages that it is given.
            raise ApiError(f"the model's chat template refuses them: {error}", "messages") from None

    def _answer_with(self, fields: dict[str, Any]) -> str:
        return self._render([_QUESTION, {"role": "assistant", **fields}], calls.PROBE_TOOLS, {}, prompt=False)

    def _keeps_calls(self) -> bool:
        function = {"name": "probe_one", "arguments": {"key_one": "the_argument"}}
        call = {"id": "0" * calls.ID_LENGTH, "type": "function", "function": function}
        try:
            return "the_argument" in self._answer_with({"content": "", "tool_calls": [call]})
        except ApiError:
            return False


def _wanted(request: Chat) -> Wanted:
    names, must_call = request.allowed_tools()
    functions = {tool["function"]["name"]: tool["function"] for tool in request.tools or ()}
    return Wanted(
        tools={name: Tool.of(functions[name]) for name in names},
        must_call=must_call,
        several_calls=request.allows_several_calls,
        schema=request.response_format.required_schema() if request.response_format else None,
        forbids_some=0 < len(set(names)) < len(functions),
    )
