"""The HTTP server of a frontend or a worker."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from warmroute.cli.connections import IDLE_S, BoundedConnection, ConnectionLimit, connection_cap, drop_stalled_readers


class HttpServer(uvicorn.Server):
    """uvicorn on a socket that is already open, with our bounds on connections and without its signal handlers."""

    def __init__(self, app: FastAPI, listener: socket.socket, *, is_admin: bool = False) -> None:
        """An admin port has a small share of the process's descriptors, which the API's port cannot take."""
        connection: Any = partial(BoundedConnection, ConnectionLimit(connection_cap(is_admin=is_admin)))
        config = uvicorn.Config(
            app, http=connection, ws="none", lifespan="off", log_config=None, access_log=False,
            timeout_keep_alive=IDLE_S, proxy_headers=False, server_header=False,
        )  # fmt: skip
        super().__init__(config)
        self._listener = listener
        drop_stalled_readers(listener)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process decides what a signal means: there is more to stop than HTTP, and in an order."""
        yield

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    def stop(self) -> None:
        """Accepts no more, and lets `run_until_stopped` return once the open requests are answered."""
        self.should_exit = True

    async def abort(self, *, last_words_s: float = 0) -> None:
        """Stops, and cuts off the open requests. Their handlers then end as they do when a client leaves."""
        self.stop()
        if last_words_s and self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=last_words_s)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)
