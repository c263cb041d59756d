"""The life of a process that serves: it starts, becomes ready, drains on SIGTERM, and stops.

`ServerProcess` has what every role shares, and each role is a subclass of it.
"""

import asyncio
import importlib
import logging
import signal
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ssl import SSLContext
from typing import TYPE_CHECKING

from fastapi import FastAPI
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from warmroute.discovery.registry import Registry
from warmroute.engines.start_timer import START
from warmroute.frontend.apis.routes import add_api_routes
from warmroute.frontend.frontend import Frontend
from warmroute.observability.incidents import Incident, report
from warmroute.protocol.errors import ErrorCode, RequestError
from warmroute.protocol.registration import ModelRecord
from warmroute.protocol.starts import START_PATH
from warmroute.routing.workers import count_workers
from warmroute.serving.app import AdminRoutes
from warmroute.serving.exiting import exit_soon_at_the_latest
from warmroute.serving.http import HttpServer
from warmroute.serving.starting import start_response
from warmroute.worker.metrics import WorkerMetrics
from warmroute.worker.worker import WorkerServer

if TYPE_CHECKING:
    from warmroute.frontend.apis.tgis.server import GrpcServer

_log = logging.getLogger(__name__)

# A frontend takes new connections for this long after it has turned unready, so that a load balancer can notice.
UNREADY_NOTICE_S = 2
# The time for the error events of the streams that it cannot finish.
_LAST_WORDS_S = 0.5


@dataclass(frozen=True)
class HttpSettings:
    """Where a process serves HTTP, and which web pages and host names it answers."""

    listener: socket.socket
    admin_listener: socket.socket | None
    allowed_origins: Sequence[str]
    allowed_hosts: Sequence[str]
    admin_hosts: Sequence[str]


@dataclass(frozen=True)
class ListeningWorker:
    """A worker, the socket on which frontends reach it, and the record that tells them so."""

    worker: WorkerServer
    listener: socket.socket
    record: ModelRecord

    @property
    def records(self) -> list[ModelRecord]:
        """Each data-parallel rank has its own, with the same address."""
        return [replace(self.record, worker_id=rank.id) for rank in self.worker.workers]


async def run_frontend(
    frontend: Frontend, workers: Registry | ListeningWorker, is_stopping: Callable[[], bool]
) -> None:
    """Runs a frontend until it is cancelled, over the workers of a pool or over one in this same process."""
    if isinstance(workers, Registry):
        await frontend.run(workers.watch())
        return

    async def listings() -> AsyncIterator[list[ModelRecord]]:
        await _warm_up(workers.worker)
        yield workers.records

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_run_worker(workers, is_stopping))
        tasks.create_task(frontend.run(listings()))


async def _warm_up(worker: WorkerServer) -> None:
    START.reach("warm-up")
    await worker.warm_up()
    START.finish()


async def _run_worker(listening: ListeningWorker, is_stopping: Callable[[], bool]) -> None:
    await listening.worker.run(listening.listener, lambda: exit_soon_at_the_latest(is_failure=not is_stopping()))


class ServerProcess(ABC):
    """Serves a role's HTTP port and its admin port, and decides what signals mean."""

    # What one client's connection takes.
    _descriptors_each = 1

    def __init__(
        self,
        http: HttpSettings,
        app: FastAPI,
        admin_app: FastAPI,
        drain_timeout_s: float,
        tls: SSLContext | None = None,
    ) -> None:
        self._stop = asyncio.Event()
        self._drain_timeout_s = drain_timeout_s
        self._draining: asyncio.Timeout | None = None
        self._http = HttpServer(app, http.listener, tls=tls, descriptors_each=self._descriptors_each)
        self._admin = HttpServer(admin_app, http.admin_listener, is_admin=True) if http.admin_listener else None

    def is_ready(self) -> bool:
        return not self._stop.is_set() and self._can_serve()

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serves until SIGTERM, which drains first, or SIGINT, which does not."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGINT, self._stop_at_once)
        await self._start()
        async with asyncio.TaskGroup() as tasks:
            self._http_task = tasks.create_task(self._http.run_until_stopped())
            if self._admin:
                tasks.create_task(self._admin.run_until_stopped())
            serving = [tasks.create_task(self._serve()), tasks.create_task(self._announce(on_ready))]
            try:
                await self._stop.wait()
                await self._drain_in_time()
            finally:
                await self._cut_off_clients()
            for task in serving:
                task.cancel()

    async def _start(self) -> None:  # noqa: B027
        """Does what must succeed before the process serves anything."""

    @abstractmethod
    async def _serve(self) -> None:
        """Does the role's work until it is cancelled."""

    @abstractmethod
    def _can_serve(self) -> bool: ...

    @abstractmethod
    def _open_requests(self) -> int: ...

    @abstractmethod
    async def _drain(self) -> None:
        """Takes no more requests, and returns once the open ones are answered."""

    async def _cut_off_clients(self) -> None:
        await self._http.abort(last_words_s=_LAST_WORDS_S)
        if self._admin:
            await self._admin.abort()

    def _has_started(self) -> bool:
        return self.is_ready()

    async def _announce(self, on_ready: Callable[[], None]) -> None:
        while not self._has_started():
            await asyncio.sleep(0.05)
        on_ready()

    async def _drain_in_time(self) -> None:
        if self._drain_timeout_s:
            _log.info(
                "got SIGTERM: giving %d open requests %g s to finish", self._open_requests(), self._drain_timeout_s
            )
        with suppress(TimeoutError):
            async with asyncio.timeout(self._drain_timeout_s) as self._draining:
                await self._drain()
        self._draining = None

    def _stop_at_once(self) -> None:
        self._drain_timeout_s = 0
        self._stop.set()
        if self._draining and not self._draining.expired():
            self._draining.reschedule(0)


class FrontendProcess(ServerProcess):
    """Serves the APIs. Its streams cannot move to another frontend, so it drains until they have ended."""

    def __init__(
        self,
        http: HttpSettings,
        metrics: CollectorRegistry,
        drain_timeout_s: float,
        frontend: Frontend,
        workers: Registry | ListeningWorker,
        grpc_listener: socket.socket | None,
        awaited_workers: int,
    ) -> None:
        """It announces its start only once it has `awaited_workers`."""
        # Requests use it, and the first should not wait for its import.
        importlib.import_module("numpy")
        routes = AdminRoutes(self.is_ready, metrics, frontend)
        app = routes.new_app(http.allowed_origins, http.allowed_hosts, frontend.api_keys)
        add_api_routes(app, frontend, http.allowed_origins)
        super().__init__(http, app, routes.new_app((), http.admin_hosts), drain_timeout_s)
        self._frontend = frontend
        self._workers = workers
        self._grpc_listener = grpc_listener
        self._grpc: GrpcServer | None = None
        self._awaited_workers = awaited_workers

    async def _start(self) -> None:
        if self._grpc_listener:
            # gRPC is slow to import, and takes memory.
            from warmroute.frontend.apis.tgis.server import GrpcServer

            self._grpc = GrpcServer(self._frontend, self.is_ready, self._grpc_listener)
            await self._grpc.start()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_frontend(self._frontend, self._workers, self._stop.is_set))
            if self._grpc:
                tasks.create_task(self._grpc.report_health())

    def _can_serve(self) -> bool:
        return self._frontend.has_listing

    def _has_started(self) -> bool:
        return (
            self.is_ready()
            and sum(count_workers(model.workers(), only_whole=True) for model in self._frontend.models)
            >= self._awaited_workers
        )

    def _open_requests(self) -> int:
        return self._frontend.open_requests

    async def _drain(self) -> None:
        await asyncio.sleep(UNREADY_NOTICE_S)
        self._http.stop()
        if self._grpc:
            await self._grpc.drain()
        await asyncio.shield(self._http_task)

    async def _cut_off_clients(self) -> None:
        error = RequestError("the server is stopping: ask again", code=ErrorCode.UNAVAILABLE)
        if requests := self._frontend.fail_all(error):
            message = "stopping, which cuts off {requests} requests: SIGTERM gives them --drain-timeout to finish"
            report(Incident.DRAIN_CUT_SHORT, message, requests=requests)
        await super()._cut_off_clients()
        if self._grpc:
            await self._grpc.abort()


class WorkerProcess(ServerProcess):
    """Runs a worker, and keeps it registered in its pool. Streams that outlast its drain move to other workers."""

    def __init__(
        self,
        http: HttpSettings,
        metrics: CollectorRegistry,
        drain_timeout_s: float,
        listening: ListeningWorker,
        registry: Registry,
    ) -> None:
        routes = AdminRoutes(self.is_ready, metrics)
        app = routes.new_app(http.allowed_origins, http.allowed_hosts)
        admin_app = routes.new_app((), http.admin_hosts)
        admin_app.get(START_PATH)(start_response)
        super().__init__(http, app, admin_app, drain_timeout_s)
        metrics.register(WorkerMetrics(listening.worker.workers, listening.record.model_name))
        self._listening = listening
        self._registry = registry
        self._registered = asyncio.Event()

    async def _serve(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_run_worker(self._listening, self._stop.is_set))
            membership = tasks.create_task(self._join_pool())
            await self._stop.wait()
            membership.cancel()

    async def _join_pool(self) -> None:
        await _warm_up(self._listening.worker)
        await self._registry.register(self._listening.records, self._registered.set)

    def _can_serve(self) -> bool:
        return self._registered.is_set()

    def _open_requests(self) -> int:
        return self._listening.worker.load().streams

    async def _drain(self) -> None:
        await self._listening.worker.drain()

    async def _drain_in_time(self) -> None:
        await super()._drain_in_time()
        if self._drain_timeout_s and (streams := self._open_requests()):
            _log.info("the drain has timed out: handing %d streams to other workers", streams)
