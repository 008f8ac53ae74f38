"""The process that speaks HTTP. It lives as long as the engine's, whose child it is."""

from __future__ import annotations

import asyncio
import gc
import signal
import socket
from multiprocessing.connection import Connection
from pathlib import Path

import uvicorn

from despina.models.serving import app
from despina.models.serving.link import Client
from despina.models.serving.prompts import Planner

# How long the requests that are running may go on after a signal to end.
GRACE_SECONDS = 5
# A client that reuses a connection just as it is closed sees an error, so this is longer than clients keep one.
_KEEP_ALIVE_SECONDS = 120


def main(connection: Connection, listener: socket.socket, folder: Path, policy: app.Policy) -> None:
    planner = Planner(folder)
    try:
        client = Client(connection, connection.recv())
    except EOFError:
        return
    config = uvicorn.Config(
        app.build(policy, planner, client),
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=GRACE_SECONDS + 2,
    )
    # A full collection of what PyTorch and transformers have imported would stall every stream.
    gc.freeze()
    # uvicorn handles the signal, and raises it again once it has finished.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _Server(config, client).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, client: Client) -> None:
        super().__init__(config)
        self._client = client

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._client.start(on_lost=lambda: setattr(self, "should_exit", True))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._client.close, "the server is shutting down")
        await super().shutdown(sockets)
