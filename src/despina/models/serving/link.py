"""The pipe between the front end and the engine's process, and its two ends. Messages are pickled.

The engine's end sends `Capacity` once it is warm, then a `Step` for each step, and None when it ends. The front end
sends `Listening` once, then `Submit` and `Cancel`. It numbers the sequences, and `Output.id` is that number.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from despina.models.engine import Engine, Output, Request, Statistics
from despina.models.errors import ModelError
from despina.models.serving.errors import ApiError
from despina.models.serving.grammars import Compiler


class Capacity(NamedTuple):
    context: int
    vocabulary: int
    statistics: Statistics


class Listening(NamedTuple):
    pass


class Submit(NamedTuple):
    jobs: dict[int, Request]
    grammar: str | None


class Cancel(NamedTuple):
    numbers: list[int]


class Step(NamedTuple):
    outputs: list[Output]
    statistics: Statistics


def _messages(connection: Connection) -> Iterator[Any]:
    with contextlib.suppress(EOFError, OSError):
        while (message := connection.recv()) is not None:
            yield message


class Host:
    """The engine's end. It does as little as it can, since it shares an interpreter with the steps."""

    def __init__(self, connection: Connection, engine: Engine, compiler: Compiler) -> None:
        self._connection, self._engine, self._compiler = connection, engine, compiler
        self._lock, self._send_lock = threading.Lock(), threading.Lock()
        # The engine's id for each number, which is None while its grammar is compiled, and the reverse.
        self._ids: dict[int, int | None] = {}
        self._numbers: dict[int, int] = {}
        self._compiling = ThreadPoolExecutor(1)

    def run(self, on_listening: Callable[[], None]) -> None:
        """Steps the engine until the front end has gone."""
        engine = self._engine
        self._send(Capacity(engine.context, engine.vocabulary, engine.statistics()))
        threading.Thread(target=self._receive, args=(on_listening,), daemon=True).start()
        try:
            while engine.wait():
                outputs = engine.step()
                with self._lock:
                    outputs = [self._renumbered(output) for output in outputs]
                self._send(Step(outputs, engine.statistics()))
        finally:
            self._send(None)
            self._compiling.shutdown(cancel_futures=True)

    def _renumbered(self, output: Output) -> Output:
        number = self._numbers[output.id]
        if output.finish:
            del self._numbers[output.id]
            self._ids.pop(number, None)
        if output.error:
            # Not every exception can be pickled.
            output = output._replace(error=RuntimeError(str(output.error) or repr(output.error)))
        return Output(number, *output[1:])

    def _receive(self, on_listening: Callable[[], None]) -> None:
        try:
            for message in _messages(self._connection):
                if isinstance(message, Listening):
                    on_listening()
                elif isinstance(message, Cancel):
                    self._cancel(message.numbers)
                else:
                    with self._lock:
                        self._ids |= dict.fromkeys(message.jobs)
                    if message.grammar:
                        self._compiling.submit(self._submit, message)
                    else:
                        self._submit(message)
        finally:
            self._engine.close()

    def _submit(self, message: Submit) -> None:
        for number, job in message.jobs.items():
            try:
                if message.grammar and number in self._ids:
                    job = dataclasses.replace(job, constraint=self._compiler.constraint(message.grammar))
                with self._lock:
                    if number in self._ids:
                        self._ids[number] = id = self._engine.submit(job)
                        self._numbers[id] = number
            except Exception as error:
                with self._lock:
                    self._ids.pop(number, None)
                kind = ModelError if isinstance(error, ModelError) else RuntimeError
                self._send(Step([Output(number, finish="error", error=kind(str(error)))], self._engine.statistics()))

    def _cancel(self, numbers: list[int]) -> None:
        with self._lock:
            for number in numbers:
                if (id := self._ids.pop(number, None)) is not None:
                    self._engine.cancel(id)

    def _send(self, message: Any) -> None:
        # If the front end has gone, `_receive` closes the engine.
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send(message)


class Client:
    """The front end's end. Only the event loop's thread may use it."""

    def __init__(self, connection: Connection, capacity: Capacity) -> None:
        self._connection, self.capacity, self.statistics = connection, capacity, capacity.statistics
        self._counter = itertools.count()
        self._listeners: dict[int, Callable[[Output], None]] = {}
        self.refusal: str | None = None

    def start(self, on_lost: Callable[[], None]) -> None:
        """Tells the engine's process that clients can connect. `on_lost` is called if that process ends."""
        loop = asyncio.get_running_loop()

        def receive() -> None:
            # The loop is closed if the front end has ended first.
            with contextlib.suppress(RuntimeError):
                for step in _messages(self._connection):
                    loop.call_soon_threadsafe(self._deliver, step)
                loop.call_soon_threadsafe(self.close, "the engine has stopped")
                loop.call_soon_threadsafe(on_lost)

        threading.Thread(target=receive, daemon=True).start()
        self._send(Listening())

    def submit(self, jobs: Sequence[Request], grammar: str | None, listener: Callable[[Output], None]) -> list[int]:
        if self.refusal:
            raise ApiError(self.refusal, status=503)
        numbered = {next(self._counter): job for job in jobs}
        self._listeners |= dict.fromkeys(numbered, listener)
        self._send(Submit(numbered, grammar))
        return list(numbered)

    def cancel(self, numbers: Sequence[int]) -> None:
        if running := [number for number in numbers if self._listeners.pop(number, None)]:
            self._send(Cancel(running))

    def close(self, reason: str) -> None:
        """Fails the requests that are running, and those that follow."""
        self.refusal = reason
        for number, listener in self._listeners.items():
            listener(Output(number, finish="error", error=ApiError(reason, status=503)))
        self.cancel(list(self._listeners))

    def _deliver(self, step: Step) -> None:
        self.statistics = step.statistics
        for output in step.outputs:
            find = self._listeners.pop if output.finish else self._listeners.get
            if listener := find(output.id, None):
                listener(output)

    def _send(self, message: Any) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(message)
