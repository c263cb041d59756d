"""An HTTP connection as uvicorn has it, but with an outlet, and which a slow or idle client cannot hold for ever."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from warmroute.frontend.limits import STALLED_READER_S
from warmroute.frontend.outlet import OUTLET_KEY, Outlet

# From a connection's start, or its last answer, to the end of the next request's headers. Longer than the idle timeout
# of common load balancers, so that they close a connection before we do.
IDLE_S = 75
_MAX_HEAD_BYTES = 64 << 10
# While the server stops. A client that is going to use its connection again does so sooner.
_LAST_IDLE_S = 2


class BoundedConnection(HttpToolsProtocol):
    _idle_timer: asyncio.TimerHandle | None = None
    # None unless a request's head has begun and not ended.
    _head_bytes: int | None = None

    _is_retiring = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._outlet = Outlet(transport.write)
        self._unanswered: list[RequestResponseCycle] = []
        self._time_idleness(True)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        # uvicorn tells only the last, which is not the one that runs if the client has sent requests ahead.
        for cycle in self._unanswered:
            cycle.disconnected = True
        self._outlet.close()
        self._time_idleness(False)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._outlet.is_clear = False

    def resume_writing(self) -> None:
        super().resume_writing()
        self._outlet.is_clear = True

    def data_received(self, data: bytes) -> None:
        was_in_head = self._head_bytes is not None
        super().data_received(data)
        if was_in_head and self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The request's headers are over {_MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self.scope[OUTLET_KEY] = self._outlet  # type: ignore[literal-required]

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._time_idleness(False)
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        if self._is_retiring:
            self._announce_close()

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if not self.pipeline:
            # uvicorn stops reading during a large body, and we would not see the client leave.
            self.flow.resume_reading()

    def on_response_complete(self) -> None:
        del self._unanswered[:1]
        self._time_idleness(not self.pipeline and not self.transport.is_closing())
        super().on_response_complete()

    def shutdown(self) -> None:
        """uvicorn would close it without a word, perhaps just as the client sends its next request."""
        self._is_retiring = True
        self._announce_close()
        self._time_idleness(self._idle_timer is not None)

    def _announce_close(self) -> None:
        if self.cycle and not self.cycle.response_started:
            self.cycle.default_headers = [*self.cycle.default_headers, (b"connection", b"close")]

    def _time_idleness(self, is_idle: bool) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        limit_s = _LAST_IDLE_S if self._is_retiring else IDLE_S
        self._idle_timer = self.loop.call_later(limit_s, self.transport.close) if is_idle else None


def drop_stalled_readers(listener: socket.socket) -> None:
    """Accepted connections inherit this."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(STALLED_READER_S * 1000))
