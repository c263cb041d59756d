"""The gRPC server: the service, health and reflection, and how it stops."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from warmroute.frontend.apis.tgis.messages import POOL, SERVICE
from warmroute.frontend.apis.tgis.service import GenerationService
from warmroute.frontend.frontend import Frontend
from warmroute.frontend.settings import MAX_CONNECTIONS
from warmroute.protocol.endpoints import Endpoint
from warmroute.protocol.errors import SetupError

_OPTIONS = {
    # By default a second server on this port would start too, and silently take a share of the calls.
    "grpc.so_reuseport": 0,
    # As over HTTP. A client connects again by itself.
    "grpc.server_handshake_timeout_ms": 75_000,
    "grpc.max_connection_idle_ms": 75_000,
    # Finds a client that has vanished, whose calls would otherwise go on.
    "grpc.keepalive_time_ms": 75_000,
    # By default a client that pings while it waits out a cold start is thrown out.
    "grpc.http2.min_ping_interval_without_data_ms": 5_000,
    "grpc.keepalive_permit_without_calls": 1,
    # Past 1,000 calls that have yet to reach us, gRPC would cancel them with no word of why, and we could count none.
    "grpc.server.max_pending_requests": MAX_CONNECTIONS,
    "grpc.server.max_pending_requests_hard_limit": MAX_CONNECTIONS,
    # By default gRPC widens each call's window until it takes in a whole message that nobody has asked to read.
    "grpc.http2.bdp_probe": 0,
}
_HEALTH_POLL_S = 0.2
# Whoever drains sets the real limit, and then aborts.
_NO_LIMIT_S = 1e6
_LAST_BYTES_S = 1

for _module in (health_pb2, reflection_pb2):
    POOL.AddSerializedFile(_module.DESCRIPTOR.serialized_pb)

# gRPC logs this as an error, with a traceback, when a client leaves just as the status of its call is being sent.
logging.getLogger("grpc._cython.cygrpc").addFilter(
    lambda record: not record.getMessage().startswith("ExecuteBatchError raised in core")
)


class _Health(health.aio.HealthServicer):  # type: ignore[misc]
    """gRPC's health service, which reports whether the frontend is ready."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self._is_ready = is_ready

    async def refresh(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE.full_name):
            await self.set(name, statuses.SERVING if self._is_ready() else statuses.NOT_SERVING)

    async def Check(self, request: Any, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)

    async def Watch(self, request: Any, context: Any) -> None:
        await self.refresh()
        await super().Watch(request, context)


class GrpcServer:
    """Serves TGIS's API beside gRPC's health and reflection services. It must be constructed in the event loop."""

    def __init__(self, frontend: Frontend, is_ready: Callable[[], bool], listener: socket.socket) -> None:
        """gRPC cannot adopt a socket, so `listener` has only kept the port until now, and is closed."""
        self._service = GenerationService(frontend)
        self._health = _Health(is_ready)
        self._draining: asyncio.Task[None] | None = None
        options = _OPTIONS | {"grpc.max_receive_message_length": frontend.settings.body_bytes}
        self._server = grpc.aio.server(handlers=[self._service.handler()], options=list(options.items()))
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, POOL)
        address = Endpoint(*listener.getsockname()[:2])
        listener.close()
        try:
            self._server.add_insecure_port(f"{address.url_host}:{address.port}")
        except RuntimeError:
            message = f"port {address.port} is in use: stop what holds it, or choose another with --grpc-port"
            raise SetupError(message) from None

    async def start(self) -> None:
        await self._health.refresh()
        await self._server.start()

    async def report_health(self) -> None:
        """Keeps the clients that watch the server's health up to date, until it is cancelled."""
        while True:
            await asyncio.sleep(_HEALTH_POLL_S)
            await self._health.refresh()

    async def drain(self) -> None:
        """Accepts no more, and returns once the open calls are answered."""
        # gRPC's own stop must not be cancelled halfway.
        self._draining = asyncio.create_task(self._drain())
        await asyncio.shield(self._draining)

    async def abort(self) -> None:
        """Stops, and cuts off the open calls. Their handlers then end as they do when a client cancels."""
        await self._server.stop(None)
        await self._calls_ended()
        if self._draining:
            await self._draining

    async def _drain(self) -> None:
        await self._health.enter_graceful_shutdown()
        async with asyncio.TaskGroup() as tasks:
            # This alone would wait for a stream of health or reflection, which a client can keep open for ever.
            tasks.create_task(self._server.stop(_NO_LIMIT_S))
            await self._calls_ended()
            await self._server.stop(_LAST_BYTES_S)

    async def _calls_ended(self) -> None:
        while self._service.open_calls:
            await asyncio.wait(self._service.open_calls)
