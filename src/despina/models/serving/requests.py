"""The requests that are served. All share one scheduler, which dies of a bad one, so each is checked in full first."""

from __future__ import annotations

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

_Count = Annotated[int, Field(ge=1)]
_Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Message(BaseModel):
    """Any other field, such as `name` or `reasoning_content`, is for the model's chat template."""

    model_config = ConfigDict(extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        message = {key: value for key, value in self.model_dump(exclude_none=True).items() if value != []}
        parts = [self.content] if isinstance(self.content, str) else [part.text for part in self.content or ()]
        message["content"] = " ".join(parts)
        for call in message.get("tool_calls", ()):
            function = call.get("function") or call
            # Clients send the arguments as JSON text, and templates take an object.
            if isinstance(function["arguments"], str):
                function["arguments"] = json.loads(function["arguments"])
        return message


class _TemplateOptions(_Strict):
    enable_thinking: bool | None = None


class Request(_Strict):
    model: str | None = None
    stream: bool | None = None
    stream_options: dict[Literal["include_usage", "include_obfuscation"], bool] | None = None
    max_tokens: _Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=16)] | None = None
    # A batch draws from one generator, so a seed is taken only with greedy decoding, which repeats anyway.
    seed: int | None = None
    user: str | None = None
    # Clients send these with the values that ask for nothing.
    n: Literal[1] | None = None
    logprobs: Literal[False] | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] | None = None
    presence_penalty: Annotated[float, Field(ge=0, le=0)] | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    @property
    def limit(self) -> int | None:
        return self.max_tokens

    def content(self) -> dict[str, Any]:
        """The fields that make the prompt, as transformers' handler takes them."""
        raise NotImplementedError

    def tokens(self, tokenizer: Any) -> list[int]:
        raise NotImplementedError


class Completion(Request):
    prompt: str
    max_tokens: _Count | None = 16
    echo: Literal[False] | None = None
    best_of: Literal[1] | None = None

    def content(self) -> dict[str, Any]:
        return {"prompt": self.prompt}

    def tokens(self, tokenizer: Any) -> list[int]:
        return tokenizer(self.prompt, verbose=False)["input_ids"]


class Chat(Request):
    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    tools: list[dict[str, Any]] | None = None
    reasoning_effort: Literal["low", "medium", "high"] | None = None
    chat_template_kwargs: _TemplateOptions | None = None
    tool_choice: Literal["auto"] | None = None
    response_format: dict[Literal["type"], Literal["text"]] | None = None
    parallel_tool_calls: bool | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    def content(self) -> dict[str, Any]:
        options = self.chat_template_kwargs.model_dump(exclude_none=True) if self.chat_template_kwargs else {}
        if self.reasoning_effort:
            options["reasoning_effort"] = self.reasoning_effort
        messages = [message.for_template() for message in self.messages]
        return {"messages": messages, "tools": self.tools or None, "chat_template_kwargs": options}

    def tokens(self, tokenizer: Any) -> list[int]:
        if not tokenizer.chat_template:
            raise ValueError("this model has no chat template; use /v1/completions")
        if self.tools and self.parallel_tool_calls is False:
            raise ValueError("parallel_tool_calls: this server cannot hold a model to one call; leave it out")
        content = self.content()

        def rendered(tools: list[dict[str, Any]] | None) -> list[int]:
            options = {"tools": tools, "add_generation_prompt": True, **content["chat_template_kwargs"]}
            return tokenizer.apply_chat_template(content["messages"], **options)["input_ids"]

        tokens = rendered(content["tools"])
        if self.tools and tokens == rendered(None):
            raise ValueError("tools: this model's chat template has no place for them; leave them out")
        return tokens
