"""One HTTP connection from a gateway to a frontend, and the hot path from a token on it to the client's socket.

A client library would wake a task for every token, which costs more than all the rest of the gateway's work. Here a
read that holds whole chunks of events is written straight on, as it is. Anything else goes through the parser and the
request's task: the head, a chunk that comes in parts, events for a client that is slow to read, and the receipt.
"""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import httptools
import msgspec

from warmroute.frontend.relay import ClientSocket
from warmroute.protocol.errors import DECODE_ERRORS
from warmroute.protocol.gateway import RECEIPT_HEADER, RECEIPT_MARK, Receipt

_MARK = RECEIPT_MARK[0]
# An event ends with an empty line, and a chunk of HTTP with CRLF. No event has a CR, so this is found nowhere else.
_END_OF_CHUNK = b"\n\n\r\n"
_RECEIPT_HEADER = RECEIPT_HEADER.encode()
# With so much unsent, the frontend has to wait, and its own limits on a slow reader apply.
_MAX_HELD_BYTES = 64 << 10
# A whole answer can be silent for minutes, so only the kernel can tell that a frontend's node has gone. It then takes
# 20 s, with or without a request that is yet to be acknowledged.
_TCP_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 2, "TCP_USER_TIMEOUT": 20_000}

_decode_receipt = msgspec.json.Decoder(Receipt).decode


class Answer:
    """A frontend's response, as far as it has come."""

    def __init__(self, pause: Callable[[bool], None]) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.is_complete = self.is_lost = False
        # The receipt in the head. Whatever answers without one is no frontend that trusts this gateway.
        self.first_receipt: Receipt | None = None
        self.chunks = 0
        # While this is set, the stream's bytes go straight to it.
        self.client: ClientSocket | None = None
        self._pause = pause
        self._held = bytearray()
        self._after_mark: bytearray | None = None
        self._changed = asyncio.Event()

    @property
    def is_stream(self) -> bool:
        return b"content-length" not in self.headers

    @property
    def last_receipt(self) -> Receipt | None:
        """The final counts, or None if they have not come."""
        if not self.is_stream:
            return self.first_receipt
        return _read_receipt(self._after_mark) if self._after_mark and self.is_complete else None

    async def wait_for_head(self) -> None:
        while not (self.status or self.is_lost):
            await self._next_change()

    async def wait_for_end(self) -> None:
        """For an answer that is known to be short. It can still be read afterwards."""
        while not (self.is_complete or self.is_lost or len(self._held) > _MAX_HELD_BYTES):
            await self._next_change()

    async def read(self, client: ClientSocket | None = None) -> bytes:
        """Returns more of the body, or nothing at its end. Meanwhile, what it can goes straight to `client`."""
        try:
            while not (self._held or self.is_complete or self.is_lost):
                self.client = client if self._after_mark is None else None
                await self._next_change()
        finally:
            self.client = None
        data, self._held = bytes(self._held), bytearray()
        if len(data) > _MAX_HELD_BYTES and not self.is_complete:
            self._pause(False)
        return data

    @property
    def is_read(self) -> bool:
        return self.is_complete and not self._held

    def begin(self, status: int) -> None:
        self.status, self.first_receipt = status, _read_receipt(self.headers.get(_RECEIPT_HEADER, b""))
        self._changed.set()

    def hold(self, data: bytes) -> None:
        self.client = None
        if self._after_mark is not None:
            self._after_mark += data
        else:
            data, mark, rest = data.partition(RECEIPT_MARK)
            self._held += data
            self._after_mark = bytearray(rest) if mark else None
        if len(self._held) > _MAX_HELD_BYTES:
            self._pause(True)
        self._changed.set()

    def end(self, *, is_complete: bool) -> None:
        self.is_complete, self.is_lost = is_complete, not is_complete
        self._changed.set()

    async def _next_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


def _read_receipt(content: bytes | bytearray) -> Receipt | None:
    with suppress(*DECODE_ERRORS):
        return _decode_receipt(content)
    return None


class FrontendConnection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self) -> None:
        self.opened_at = time.monotonic()
        self.requests = 0
        self._parser = httptools.HttpResponseParser(self)
        self._answer = Answer(self._pause)
        self._is_busy = self._must_close = self._is_between_chunks = False

    @property
    def is_reusable(self) -> bool:
        return not (self._is_busy or self._must_close or self._transport.is_closing())

    def send(self, head: bytes, body: bytes) -> Answer:
        self._answer, self._is_busy = Answer(self._pause), True
        self.requests += 1
        if self._transport.is_closing():
            self._answer.end(is_complete=False)
        else:
            self._transport.writelines((head, body))
        return self._answer

    def say_client_has_left(self) -> None:
        """The frontend then stops the request, and sends its receipt."""
        self._must_close = True
        if not self._transport.is_closing():
            self._transport.write_eof()

    def close(self) -> None:
        self._transport.abort()

    def _pause(self, is_paused: bool) -> None:
        if not self._transport.is_closing():
            (self._transport.pause_reading if is_paused else self._transport.resume_reading)()

    # The event loop calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        raw = transport.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _TCP_OPTIONS.items():
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        answer, is_whole = self._answer, data.endswith(_END_OF_CHUNK)
        client = answer.client
        if client and is_whole and self._is_between_chunks and client.is_writable and _MARK not in data:
            # The parser would be where it is now after these chunks, so it need not see them.
            try:
                client.write(data)
            except RuntimeError:
                # uvloop raises this once the client's connection has closed, which the request's task is about to hear.
                answer.client = None
            answer.chunks += data.count(_END_OF_CHUNK)
            return
        self._is_between_chunks = is_whole
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()

    def connection_lost(self, error: Exception | None) -> None:
        if self._is_busy:
            self._answer.end(is_complete=False)

    # The parser calls these.

    def on_message_begin(self) -> None:
        if not self._is_busy:
            raise ConnectionError("an answer has come with no request")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._answer.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._answer.begin(self._parser.get_status_code())

    def on_body(self, data: bytes) -> None:
        self._answer.chunks += 1
        self._answer.hold(data)

    def on_message_complete(self) -> None:
        self._is_busy = False
        self._must_close |= not self._parser.should_keep_alive()
        self._pause(False)
        self._answer.end(is_complete=True)
