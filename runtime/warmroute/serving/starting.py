"""Lets a process explain its start, in its log and on its admin port, while the load blocks its main thread."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

import msgspec
from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.responses import Response

from warmroute.engines.start_timer import START
from warmroute.protocol.starts import START_PATH
from warmroute.serving.http import HttpServer, RequestFilter
from warmroute.worker.metrics import StartMetrics

_log = logging.getLogger(__name__)
# A start that is over sooner needs no explaining.
_QUIET_S = 5
_LOOK_EVERY_S = 0.5
_PROGRESS_EVERY_S = 5


async def start_response() -> Response:
    return Response(msgspec.json.encode(START.report()), media_type="application/json")


@contextmanager
def logging_the_start() -> Iterator[None]:
    """Meanwhile a thread logs each new phase, the progress of a download, and in the end the time of each phase."""
    is_leaving = threading.Event()

    def follow() -> None:
        logged, logged_at = None, 0.0
        while not is_leaving.wait(_LOOK_EVERY_S if logged else _QUIET_S):
            if (report := START.report()).phase is None:
                if logged:
                    _log.info("started in %s", report)
                return
            if report.phase != logged or (report.download and time.monotonic() - logged_at >= _PROGRESS_EVERY_S):
                _log.info("starting: %s", report)
                logged, logged_at = report.phase, time.monotonic()

    thread = threading.Thread(target=follow, name="start-log", daemon=True)
    thread.start()
    try:
        yield
    finally:
        # The cause of a failure has to be the last line.
        is_leaving.set()
        thread.join(_LOOK_EVERY_S)


@contextmanager
def answering_while_loading(listener: socket.socket, allowed_hosts: Collection[str], model_name: str) -> Iterator[None]:
    """Serves a worker's admin port from a thread. The socket stays open, for the server that follows."""
    is_loaded: Future[None] = Future()

    async def serve(own_listener: socket.socket) -> None:
        server = HttpServer(_loading_app(allowed_hosts, model_name), own_listener, is_admin=True)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.run_until_stopped())
            await asyncio.wrap_future(is_loaded)
            await server.abort()

    with listener.dup() as own_listener:
        thread = threading.Thread(target=asyncio.run, args=(serve(own_listener),), name="start-server", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_loaded.set_result(None)
            thread.join()


def _loading_app(allowed_hosts: Collection[str], model_name: str) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None, redirect_slashes=False), CollectorRegistry()
    metrics.register(StartMetrics(model_name))
    app.add_middleware(RequestFilter, (), allowed_hosts)
    app.get(START_PATH)(start_response)

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type=CONTENT_TYPE_LATEST)

    # `/health` too. Once that has answered the liveness probe takes over, and a load can stall this thread for long.
    @app.api_route("/{_:path}", methods=["GET", "POST"])
    async def not_yet() -> Response:
        return Response(f"starting: {START.report()}\n", 503, media_type="text/plain")

    return app
