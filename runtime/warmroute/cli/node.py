"""The life of a `warmroute run` process, which holds a frontend, a worker or both: start, serve, drain, stop."""

import asyncio
import logging
import signal
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry

from warmroute.cli.http import HttpServer, base_app
from warmroute.discovery.registry import Registry
from warmroute.frontend.api_keys import ApiKeys
from warmroute.frontend.fleet import Fleet
from warmroute.frontend.openai.routes import add_routes
from warmroute.protocol.registration import ModelRecord
from warmroute.spec.commands import DRAIN_TIMEOUT_S
from warmroute.worker.worker import Worker

if TYPE_CHECKING:
    from warmroute.frontend.tgis.server import GrpcServer

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkerRole:
    worker: Worker
    listener: socket.socket
    record: ModelRecord


class Node:
    """With both roles there is no registry: the frontend is told of its one worker directly."""

    def __init__(
        self,
        http_listener: socket.socket,
        metrics: CollectorRegistry,
        fleet: Fleet | None,
        role: WorkerRole | None,
        registry: Registry | None,
        api_keys: ApiKeys,
        allowed_origins: Sequence[str],
        grpc_listener: socket.socket | None = None,
    ) -> None:
        self._fleet = fleet
        self._role = role
        self._registry = registry
        self._is_registered = False
        self._stop = asyncio.Event()
        self._drain_timeout_s: float = DRAIN_TIMEOUT_S["frontend" if fleet else "worker"]
        self._draining: asyncio.Timeout | None = None
        app = base_app(self._is_ready, metrics)
        if fleet:
            add_routes(app, fleet, api_keys, allowed_origins)
        self._http = HttpServer(app, http_listener)
        self._api_keys = api_keys
        self._grpc_listener = grpc_listener
        self._grpc: GrpcServer | None = None

    async def run(self, on_ready: Callable[[], None]) -> None:
        """Serves until SIGTERM, which drains first, or SIGINT, which does not."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._stop.set)
        loop.add_signal_handler(signal.SIGINT, self._stop_at_once)
        await self._start_grpc()
        async with asyncio.TaskGroup() as tasks:
            http = tasks.create_task(self._http.run_until_stopped())
            serving = [tasks.create_task(self._announce(on_ready))]
            if self._fleet:
                serving.append(tasks.create_task(self._fleet.run(self._listings())))
            if self._grpc:
                serving.append(tasks.create_task(self._grpc.report_health()))
            if self._role:
                serving.append(tasks.create_task(self._role.worker.run(self._role.listener)))
            membership = tasks.create_task(self._join())

            try:
                await self._stop.wait()
                membership.cancel()
                await self._drain(http)
            finally:
                await self._http.abort()
                if self._grpc:
                    await self._grpc.abort()
            for task in serving:
                task.cancel()

    async def _start_grpc(self) -> None:
        if self._fleet and self._grpc_listener:
            # gRPC is slow to import, and takes memory.
            from warmroute.frontend.tgis.server import GrpcServer

            self._grpc = GrpcServer(self._fleet, self._api_keys, self._is_ready, self._grpc_listener)
            await self._grpc.start()

    def _is_ready(self) -> bool:
        return not self._stop.is_set() and (self._fleet.has_listing if self._fleet else self._is_registered)

    def _stop_at_once(self) -> None:
        self._drain_timeout_s = 0
        self._stop.set()
        if self._draining and not self._draining.expired():
            self._draining.reschedule(0)

    async def _announce(self, on_ready: Callable[[], None]) -> None:
        while not self._is_ready():
            await asyncio.sleep(0.05)
        on_ready()

    async def _listings(self) -> AsyncIterator[list[ModelRecord]]:
        if self._registry:
            async for records in self._registry.watch():
                yield records
        elif self._role:
            await self._role.worker.warm_up()
            yield [self._role.record]

    async def _join(self) -> None:
        def on_registered() -> None:
            self._is_registered = True

        if self._role and self._registry:
            await self._role.worker.warm_up()
            await self._registry.register(self._role.record, on_registered)

    async def _drain(self, http: asyncio.Task[None]) -> None:
        try:
            async with asyncio.timeout(self._drain_timeout_s) as self._draining:
                if self._fleet:
                    self._http.stop()
                    if self._grpc:
                        await self._grpc.drain()
                    await asyncio.shield(http)
                elif self._role:
                    await self._role.worker.drain()
        except TimeoutError:
            _log.debug("stopping with requests unfinished")
        self._draining = None
