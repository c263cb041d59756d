"""The HTTP server of a frontend, a worker or a gateway: uvicorn, with bounds on what one client can take.

uvicorn has no public way to bound pipelined requests, to decline an upgrade or to hand out the socket, so this builds
on its internals. pyproject.toml allows only the releases of uvicorn that test_connections.py has passed on.
"""

import asyncio
import math
import resource
import socket
import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from ipaddress import ip_address
from ssl import SSLContext
from typing import Any
from urllib.parse import urlsplit

import httptools
import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from warmroute.frontend.apis.http import read_headers
from warmroute.frontend.apis.routes import other_error_response
from warmroute.frontend.relay import CLIENT_SOCKET_KEY, ClientSocket
from warmroute.frontend.settings import MAX_CONNECTIONS, STALLED_READER_S
from warmroute.observability.incidents import Incident, report
from warmroute.protocol.errors import ErrorCode, RequestError

# From a connection's start, or its last answer, to the end of the next request's headers. Longer than the idle timeout
# of common load balancers, so that they close a connection before we do. Google's is the longest, at 600 s.
IDLE_S = 620
_HANDSHAKE_S = 10
_MAX_HEAD_BYTES = 64 << 10
# While the server stops. A client that is going to use its connection again does so sooner.
_LAST_IDLE_S = 2
# The parser cannot stop between two requests, so it is fed in slices. One slice holds at most about 200 requests.
_SLICE_BYTES = 4 << 10
# After so many slices the other connections have their turn. A body in chunks of one byte takes 10 ms for these.
_SLICES_PER_TURN = 16
_INCIDENT_INTERVAL_S = 60
# Public DNS never answers for these. Docker calls the machine that it runs on host.docker.internal.
_LOCAL_DOMAINS = (".localhost", ".internal")


class HttpServer(uvicorn.Server):
    """Runs uvicorn on a socket that is already open, with our bounds on connections and without its signal handlers."""

    def __init__(
        self,
        app: FastAPI,
        listener: socket.socket,
        *,
        is_admin: bool = False,
        max_connections: int = MAX_CONNECTIONS,
        idle_s: float = IDLE_S,
        descriptors_each: int = 1,
        tls: SSLContext | None = None,
    ) -> None:
        """An admin port has a small share of the process's descriptors, which the API's port cannot take."""
        limit = ConnectionLimit(_connection_cap(max_connections, descriptors_each, is_admin=is_admin))
        connection: Any = partial(BoundedConnection, limit, idle_s)
        config = uvicorn.Config(
            app, http=connection, ws="none", lifespan="off", log_config=None, access_log=False,
            timeout_keep_alive=IDLE_S, proxy_headers=False, server_header=False,
        )  # fmt: skip
        super().__init__(config)
        self._listener = listener
        self._tls = tls
        self._stopping = asyncio.Event()
        _drop_stalled_readers(listener)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process decides what a signal means: there is more to stop than HTTP, and in an order."""
        yield

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn would give a handshake a minute, during which its connection is under none of our bounds."""
        await super().startup([] if self._tls else sockets)
        if self._tls:
            state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
            server = await asyncio.get_running_loop().create_server(
                partial(self.config.http_protocol_class, **state),
                sock=self._listener,
                backlog=self.config.backlog,
                ssl=self._tls,
                ssl_handshake_timeout=_HANDSHAKE_S,
            )
            self.servers.append(server)

    async def main_loop(self) -> None:
        """Renews the Date header. uvicorn would wake ten times as often, to see whether it should stop."""
        while not await self.on_tick(0):
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self._stopping.wait()

    def stop(self) -> None:
        """Accepts no more, and lets `run_until_stopped` return once the open requests are answered."""
        self.should_exit = True
        self._stopping.set()

    async def abort(self, *, last_words_s: float = 0) -> None:
        """Stops, and cuts off the open requests. Their handlers then end as they do when a client leaves."""
        self.stop()
        if last_words_s and self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=last_words_s)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=1)


class ConnectionLimit:
    """Keeps one server's connections below a cap, by closing the one that has waited longest for its client.

    Connections whose requests are being answered are never closed. They may fill only seven eighths of the cap, so a
    probe or a refusal always has a connection.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._answering: set[asyncio.Transport] = set()
        # Those that are idle, or have only part of a request. The one that has waited longest comes first.
        self._waiting: OrderedDict[asyncio.Transport, None] = OrderedDict()
        self._reported_at = -math.inf

    def add(self, transport: asyncio.Transport) -> None:
        if len(self._answering) + len(self._waiting) >= self._cap and self._waiting:
            self._waiting.popitem(last=False)[0].abort()
            self._report()
        self._waiting[transport] = None

    def mark(self, transport: asyncio.Transport, *, is_waiting: bool) -> None:
        self.remove(transport)
        if is_waiting:
            self._waiting[transport] = None
        else:
            self._answering.add(transport)

    def remove(self, transport: asyncio.Transport) -> None:
        self._answering.discard(transport)
        self._waiting.pop(transport, None)

    def admits_request(self) -> bool:
        if len(self._answering) < self._cap * 7 // 8:
            return True
        self._report()
        return False

    def _report(self) -> None:
        if time.monotonic() > self._reported_at + _INCIDENT_INTERVAL_S:
            self._reported_at = time.monotonic()
            message = (
                "reached the cap of {cap} connections, so idle ones are closed and further requests refused: "
                "add frontends, or raise the limit on open files"
            )
            report(Incident.TOO_MANY_CONNECTIONS, message, cap=self._cap)


def _connection_cap(most: int, descriptors_each: int, *, is_admin: bool) -> int:
    """Leaves a part of the process's descriptors for workers, etcd, gRPC and files."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    cap = most if descriptors == resource.RLIM_INFINITY else min(descriptors * 3 // 4 // descriptors_each, most)
    return cap // 16 if is_admin else cap


class _Flow(FlowControl):
    """uvicorn's flow control, with a way to stop reading. It would read on after every answer, however far ahead the
    client is.
    """

    _is_held = False

    def hold(self, is_held: bool) -> None:
        if is_held != self._is_held:
            self._is_held = is_held
            if is_held:
                self._transport.pause_reading()
            elif not self.read_paused:
                self._transport.resume_reading()

    def resume_reading(self) -> None:
        if self._is_held:
            self.read_paused = False
        else:
            super().resume_reading()


class BoundedConnection(HttpToolsProtocol):
    """One client's connection. It reads no further while a request that was sent ahead waits for its turn."""

    flow: _Flow

    def __init__(self, limit: ConnectionLimit, idle_s: float, **options: Any) -> None:
        super().__init__(**options)
        self._limit = limit
        self._idle_s = idle_s
        self._unparsed = memoryview(b"")
        self._unanswered: list[RequestResponseCycle] = []
        self._idle_timer: asyncio.TimerHandle | None = None
        # Since the last part of a request that was not a header. Trailers count too.
        self._head_bytes = 0
        # What is still to come of a body whose length is known. No other request can hide in that.
        self._body_bytes_left = 0
        self._is_retiring = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _Flow(transport)
        self._socket = ClientSocket(transport.write)
        self._limit.add(transport)
        self._time_idleness(True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # uvicorn tells only the last, which is not the one that runs if the client has sent requests ahead.
        for cycle in self._unanswered:
            cycle.disconnected = True
        self._unanswered.clear()
        self.pipeline.clear()
        self._unparsed = memoryview(b"")
        self._socket.close()
        self._limit.remove(self.transport)
        self._time_idleness(False)
        self._unset_keepalive_if_required()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Returns whether to keep the connection open for writing."""
        if not self._socket.reads_after_leaving:
            return False
        self.cycle.keep_alive = False
        self._socket.note_leaving()
        return True

    def pause_writing(self) -> None:
        super().pause_writing()
        self._socket.is_writable = False

    def resume_writing(self) -> None:
        super().resume_writing()
        self._socket.is_writable = True

    def data_received(self, data: bytes) -> None:
        self._unparsed = memoryview(bytes(self._unparsed) + data if self._unparsed else data)
        self._parse()

    def _parse(self) -> None:
        self._unset_keepalive_if_required()
        for _ in range(_SLICES_PER_TURN):
            if self.transport.is_closing():
                return
            if self.pipeline or not self._unparsed:
                break
            self._parse_slice()
        else:
            self.loop.call_soon(self._parse)
        if not self._unparsed:
            # An empty view would keep the whole of the last read alive.
            self._unparsed = memoryview(b"")
        if not self.transport.is_closing():
            self.flow.hold(bool(self._unparsed))

    def _parse_slice(self) -> None:
        data = self._unparsed[: max(_SLICE_BYTES, self._body_bytes_left)]
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._asks_for_upgrade():
                self._decline_upgrade(self._unparsed[upgrade.args[0] :])
            else:
                self.send_400_response("CONNECT is not served.")
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        else:
            self._unparsed = self._unparsed[len(data) :]
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.send_400_response(f"The request's headers are over {_MAX_HEAD_BYTES} bytes.")

    def _asks_for_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _decline_upgrade(self, rest: memoryview) -> None:
        """Java's HttpClient offers HTTP/2 by default, and the parser then takes the body for the other protocol.

        A server is free to ignore the offer, so the request is parsed again without it.
        """
        start = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self._unparsed = memoryview(b"\r\n".join([start, *headers, b"", rest]))
        self._head_bytes = 0
        self.parser = httptools.HttpRequestParser(self)
        # As uvicorn sets up its own.
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_headers_complete(self) -> None:
        if self._asks_for_upgrade():
            return
        self._head_bytes = 0
        # The parser has checked it, and refuses it beside chunks.
        self._body_bytes_left = next((int(value) for name, value in self.headers if name == b"content-length"), 0)
        self._time_idleness(False)
        self.scope[CLIENT_SOCKET_KEY] = self._socket  # type: ignore[literal-required]
        if not self._unanswered:
            self._socket.is_over_cap = not self._limit.admits_request()
            self._limit.mark(self.transport, is_waiting=True)
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        if self._is_retiring:
            self._announce_close()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._body_bytes_left -= len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._asks_for_upgrade():
            return
        super().on_message_complete()
        if self._unanswered:
            self._limit.mark(self.transport, is_waiting=False)
        if not self.pipeline:
            # uvicorn stops reading during a large body, and we would not see the client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        del self._unanswered[:1]
        self._time_idleness(not self.pipeline and not self.transport.is_closing())
        if not self._unanswered or self._unanswered[0].more_body:
            self._limit.mark(self.transport, is_waiting=True)
        super().on_response_complete()
        if self._unparsed and not self.pipeline:
            self.loop.call_soon(self._parse)

    def shutdown(self) -> None:
        """Lets the client close the connection. uvicorn would close it without a word, perhaps just as the client sends
        its next request, and its `timeout_lame_duck` still does so after a stream that outlasts that time.
        """
        self._is_retiring = True
        self._announce_close()
        self._time_idleness(self._idle_timer is not None)

    def _announce_close(self) -> None:
        if self.cycle and not self.cycle.response_started:
            self.cycle.default_headers = [*self.cycle.default_headers, (b"connection", b"close")]

    def _time_idleness(self, is_idle: bool) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        limit_s = _LAST_IDLE_S if self._is_retiring else self._idle_s
        self._idle_timer = self.loop.call_later(limit_s, self.transport.close) if is_idle else None


def _drop_stalled_readers(listener: socket.socket) -> None:
    """Has the kernel close a connection whose client takes none of its answer. Accepted connections inherit this."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALLED_READER_S * 1000))


class RequestFilter:
    """ASGI middleware that answers 403 to a request from a foreign origin, or for a foreign host.

    A web page can post to any address that its browser reaches, so long as it calls its JSON `text/plain`. CORS only
    hides the answer from it. And a page whose own name is made to resolve to 127.0.0.1 (DNS rebinding) can read the
    answer too.
    """

    def __init__(self, app: ASGIApp, allowed_origins: Collection[str], allowed_hosts: Collection[str]) -> None:
        """Either collection can hold "*". Local names and IP addresses are always allowed as hosts."""
        self._app = app
        self._origins = {origin.lower() for origin in allowed_origins}
        self._hosts = {host.lower() for host in allowed_hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A redirect to the path without its slash would lead to plain HTTP, since TLS ends at a proxy in front of us.
        scope["path"] = scope["path"].rstrip("/") or "/"
        if problem := self._problem(read_headers(scope)):
            await other_error_response(scope, RequestError(problem, code=ErrorCode.FORBIDDEN))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _problem(self, headers: Mapping[str, str]) -> str | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin", "").lower()
        if host and "*" not in self._hosts and not self._is_allowed_host(host):
            return f"this server is not known as {host[:200]!r}: call it by its address, or add that to --allowed-hosts"
        if not origin or origin in self._origins or "*" in self._origins:
            return None
        # The page at /docs is the server's own. Behind a proxy that changes Host, only the browser knows that.
        if origin.partition("://")[2] == host or headers.get("sec-fetch-site", "") == "same-origin":
            return None
        return f"web pages from {origin[:200]!r} may not call this server: add that origin to --allowed-origins"

    def _is_allowed_host(self, host: str) -> bool:
        with suppress(ValueError):
            name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
            return name in self._hosts or f".{name}".endswith(_LOCAL_DOMAINS) or bool(ip_address(name))
        return False
