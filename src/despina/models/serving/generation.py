"""A request from its submission to its last byte. However it ends, its sequences leave the engine."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from despina.models.detokenizing import Spelling
from despina.models.engine import Output
from despina.models.errors import ModelError
from despina.models.serving import requests, responses
from despina.models.serving.choices import Choice
from despina.models.serving.errors import ApiError
from despina.models.serving.link import Client
from despina.models.serving.metrics import DISCONNECTED, Observer
from despina.models.serving.prompts import Plan

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Without this, nginx holds a stream back until its buffer is full.
    (b"x-accel-buffering", b"no"),
]
_log = logging.getLogger("uvicorn.error")


def json_response(body: responses.Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def _event(body: responses.Json) -> bytes:
    return b"data: " + to_json(body) + b"\n\n"


class _Disconnected(Exception):
    pass


class Generation(Response):
    """`on_end` is called once, when the request no longer takes a place in the queue."""

    def __init__(
        self,
        request: requests.Chat | requests.Completion,
        plan: Plan,
        *,
        model: str,
        spelling: Spelling,
        client: Client,
        observer: Observer,
        on_end: Callable[[], None],
    ) -> None:
        super().__init__()
        self._request, self._plan, self._client, self._observer, self._on_end = request, plan, client, observer, on_end
        kind = responses.ChatWriter if isinstance(request, requests.Chat) else responses.CompletionWriter
        self._writer = kind(model, spelling, bool(request.stream), request.top_count is not None)
        self._spelling = spelling
        self._choices: dict[int, Choice] = {}
        self._unfinished = len(plan.jobs)
        self._outputs: list[Output] = []
        self._has_news = asyncio.Event()
        self._is_streaming = self._is_disconnected = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        status = 500
        try:
            numbers = self._client.submit(self._plan.jobs, self._plan.grammar, self._listen)
            self._choices = {number: self._choice(index) for index, number in enumerate(numbers)}
            if self._request.stream:
                await self._stream(send)
            else:
                await (await self._whole())(scope, receive, send)
            status = 200
        except _Disconnected:
            status = DISCONNECTED
        except ApiError as error:
            status = error.status
            self._client.cancel(list(self._choices))
            if self._is_streaming:
                await send({"type": "http.response.body", "body": _event(error.body()) + b"data: [DONE]\n\n"})
            else:
                await json_response(error.body(), status)(scope, receive, send)
        finally:
            watcher.cancel()
            self._client.cancel(list(self._choices))
            self._observer.ended(status)
            self._on_end()

    def _choice(self, index: int) -> Choice:
        request, prompt, echo = self._request, None, False
        if isinstance(request, requests.Completion):
            given, echo = request.prompts[index // (request.n or 1)], bool(request.echo)
            prompt = given if isinstance(given, str) else None
        return Choice(index, self._plan, self._spelling, request.stops, prompt, echo)

    def _listen(self, output: Output) -> None:
        self._outputs.append(output)
        self._has_news.set()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._is_disconnected = True
        self._has_news.set()

    async def _advance(self) -> list[Choice]:
        """Waits for outputs, and gives the choices that they changed. A slow client gets several tokens at once."""
        await self._has_news.wait()
        self._has_news.clear()
        if self._is_disconnected:
            raise _Disconnected
        outputs, self._outputs, changed = self._outputs, [], {}
        for output in outputs:
            choice = self._choices[output.id]
            if choice.is_finished:
                continue
            if output.finish in ("error", "cancelled"):
                raise _failure(output.error)
            self._observer.answered()
            choice.add(output)
            changed[output.id] = choice
            if choice.is_finished:
                self._unfinished -= 1
                # The engine goes on past a stop string, which it cannot see.
                self._client.cancel([output.id])
        return list(changed.values())

    async def _whole(self) -> Response:
        while self._unfinished:
            await self._advance()
        choices = [self._writer.whole(choice.index, choice.take()) for choice in self._choices.values()]
        return json_response(self._writer.head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, send: Send) -> None:
        head = self._writer.head | {"usage": None} if self._request.streams_usage else self._writer.head
        while self._unfinished:
            changed = await self._advance()
            chunks = (chunk for choice in changed for chunk in self._writer.chunks(choice.index, choice.take()))
            events = [_event(head | {"choices": [chunk]}) for chunk in chunks]
            # The status waits for the first token, so that a request that fails at once gets its own.
            if not self._is_streaming:
                self._is_streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            if not self._unfinished:
                if self._request.streams_usage:
                    events.append(_event(head | {"choices": [], "usage": self._usage()}))
                events.append(b"data: [DONE]\n\n")
            if events:
                await send({"type": "http.response.body", "body": b"".join(events), "more_body": self._unfinished > 0})

    def _usage(self) -> responses.Json:
        return responses.usage(self._plan.prompt_tokens, list(self._choices.values()), self._request.n or 1)


def _failure(error: Exception | None) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelError):
        return ApiError(str(error))
    if error is None:
        return ApiError("the server is shutting down", status=503)
    _log.error("A request failed: %s", error)
    return ApiError(f"the request failed: {error}", status=500)
