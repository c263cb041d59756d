"""The HTTP server of a frontend or a worker, with the routes that both have."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from warmroute.cli.connections import IDLE_S, BoundedConnection, drop_stalled_readers
from warmroute.protocol.incidents import INCIDENTS


def base_app(is_ready: Callable[[], bool], metrics: CollectorRegistry) -> FastAPI:
    # FastAPI would look for OpenTelemetry providers in every request.
    app = FastAPI(title="warmroute", openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    metrics.register(INCIDENTS)
    tasks = Gauge("warmroute_tasks", "Tasks on the event loop, to show a leak", registry=metrics)

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/ready")
    async def ready() -> Response:
        return Response(status_code=200 if is_ready() else 503)

    @app.get("/metrics")
    async def scrape() -> Response:
        tasks.set(len(asyncio.all_tasks()))
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    return app


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app, http=BoundedConnection, ws="none", lifespan="off", log_config=None, access_log=False,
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
