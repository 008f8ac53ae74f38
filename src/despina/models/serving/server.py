"""Assembles transformers' server around our model, with a check before each handler."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import json
import os
import socket
import uuid
from collections.abc import AsyncGenerator, Callable
from typing import Any

import pydantic
import uvicorn
from fastapi.responses import JSONResponse, Response, StreamingResponse
from transformers.cli.serving import model_manager
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.server import build_server

from despina.models.checkpoints.files import folder_of
from despina.models.checkpoints.matching import Match
from despina.models.errors import ModelError
from despina.models.loading import usable_device
from despina.models.serving import requests, stopping
from despina.models.serving.options import Options
from despina.models.text import generation_config_of, stop_tokens, tokenizer_of
from despina.models.weights import check_format

# transformers has more, which would let a client load any other model, or unload this one.
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/models", "/health")
# Below this, dividing the logits may overflow, and sampling is greedy anyway.
_MIN_TEMPERATURE = 1e-4
_UNBOUNDED_CONTEXT = 32768
_LAST_EVENT = "data: [DONE]\n\n"


def serve(
    name_or_path: str,
    weights: str | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    device: str | None = None,
    context: int | None = None,
    max_requests: int = 64,
    cache_share: float | None = None,
    on_ready: Callable[[str, int], None] = lambda url, context: None,
) -> None:
    """Serves until it is interrupted. `on_ready` gets the base URL, and the most tokens that a request may have."""
    check_format(weights)
    place = str(usable_device(device))
    with _bound(host, port) as listener:
        folder = folder_of(name_or_path)
        tokenizer, config = tokenizer_of(folder), Match(folder).model.config.get_text_config()
        longest = getattr(config, "max_position_embeddings", None) or context or _UNBOUNDED_CONTEXT
        if context and context > longest:
            raise ModelError(f"a context of {context} tokens is more than the {longest} of {name_or_path}")
        share = cache_share or (0.1 if place == "cpu" else 0.8)
        options = Options(os.fspath(name_or_path), folder, weights, place, context or longest, max_requests, share)
        with contextlib.closing(_engine(options)) as engine:
            if engine.capacity < (context or 2):
                raise ModelError(f"the KV cache holds {engine.capacity} tokens; raise its share, or lower the context")
            gate = _Gate(options, tokenizer, config.vocab_size, min(options.context, engine.capacity))
            server = uvicorn.Server(
                uvicorn.Config(_app(engine, gate), log_level="warning", timeout_graceful_shutdown=5)
            )
            listener.listen()
            on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1", gate.context)
            server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use costs no wait."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    try:
        if os.name == "posix":
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ModelError(f"cannot listen on {host}, port {port} ({error}); choose another") from None
    return listener


def _engine(options: Options) -> Any:
    if hasattr(model_manager, "ModelLoader"):
        from despina.models.serving import in_process

        return in_process.Engine(options)
    from despina.models.serving import in_thread

    return in_thread.Engine(options)


def _app(engine: Any, gate: _Gate) -> Any:
    parts = {
        "model_manager": engine.models,
        "generation_state": engine.state,
        "chat_handler": _Checked(_ChatHandler(engine.models, engine.state), requests.Chat, gate),
        "completion_handler": _Checked(CompletionHandler(engine.models, engine.state), requests.Completion, gate),
    }
    # The releases differ in their other handlers, whose routes go.
    app = build_server(**{name: parts.get(name) for name in inspect.signature(build_server).parameters})
    app.router.routes[:] = [route for route in app.router.routes if route.path in _ROUTES]
    return app


class _ChatHandler(ChatCompletionHandler):
    @staticmethod
    def get_processor_inputs_from_messages(messages: list[dict[str, Any]], *_: Any) -> list[dict[str, Any]]:
        """The gate has prepared them. transformers would drop a `name`, and the text that goes with a tool call."""
        return messages


class _Gate:
    """Turns a client's request into one that the scheduler is sure to handle."""

    def __init__(self, options: Options, tokenizer: Any, vocabulary: int, context: int) -> None:
        self.name, self.tokenizer, self.vocabulary, self.context = options.name, tokenizer, vocabulary, context
        self.defaults = generation_config_of(options.folder)

    def body_of(self, request: requests.Request) -> dict[str, Any]:
        tokens = request.tokens(self.tokenizer)
        if not 0 < len(tokens) < self.context:
            raise ValueError(f"the prompt has {len(tokens)} tokens, and must have from 1 to {self.context - 1}")
        if max(tokens) >= self.vocabulary:
            raise ValueError(f"the prompt has the token {max(tokens)}, which the model's vocabulary lacks")
        settings = {
            "max_new_tokens": min(request.limit or self.context, self.context - len(tokens)),
            "eos_token_id": stop_tokens(self.defaults, self.tokenizer) or -1,
            "do_sample": True,
            **self._sampling(request),
        }
        streaming = {"stream": True, "stream_options": request.stream_options} if request.stream else {}
        body = {"model": self.name, "generation_config": json.dumps(settings), **streaming, **request.content()}
        return {key: value for key, value in body.items() if value is not None}

    def _sampling(self, request: requests.Request) -> dict[str, float]:
        def setting(name: str, neutral: float) -> float:
            given = getattr(request, name), getattr(self.defaults, name), neutral
            return next(value for value in given if value is not None)

        if (temperature := setting("temperature", 1)) < _MIN_TEMPERATURE:
            # `top_k` keeps all the tokens that tie, and `top_p` then keeps one.
            return {"temperature": 1.0, "top_k": 1, "top_p": 0.0}
        top_k = setting("top_k", 0)
        if request.seed is not None:
            raise ValueError("seed: requests share one generator, so draws cannot repeat; use temperature 0 or no seed")
        top_k = top_k if 0 < top_k < self.vocabulary else self.vocabulary
        return {"temperature": float(temperature), "top_k": top_k, "top_p": float(setting("top_p", 1))}


class _Checked:
    def __init__(self, handler: Any, kind: type[requests.Request], gate: _Gate) -> None:
        self.handler, self.kind, self.gate = handler, kind, gate

    async def handle_request(self, body: dict[str, Any], _client_id: str) -> Response:
        try:
            request = self.kind.model_validate(body)
            if request.model not in (None, self.gate.name):
                return _refusal(404, f"this server has only the model {self.gate.name!r}")
            checked = await asyncio.to_thread(self.gate.body_of, request)
        except pydantic.ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:4]]
            return _refusal(400, "; ".join(faults))
        except Exception as error:
            # A chat template is a program, and may raise anything about the messages that it is given.
            return _refusal(400, str(error) if isinstance(error, ValueError) else f"malformed messages: {error!r}")
        # The client may choose its request's id, and two that are equal would get each other's tokens.
        response = await self.handler.handle_request(checked, uuid.uuid4().hex)
        if isinstance(response, StreamingResponse):
            events: Any = response.body_iterator
            response.body_iterator = _ended(stopping.cut_stream(events, request.stops) if request.stops else events)
            return response
        return JSONResponse(stopping.cut(json.loads(response.body), request.stops)) if request.stops else response


async def _ended(events: AsyncGenerator[str, None]) -> AsyncGenerator[str, None]:
    """Some clients wait for the mark that ends OpenAI's streams."""
    last = ""
    async with contextlib.aclosing(events):
        async for last in events:
            yield last
    if not last.endswith(_LAST_EVENT):
        yield _LAST_EVENT


def _refusal(status: int, message: str) -> Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": None}
    return Response(json.dumps({"error": error}), status, media_type="application/json")
