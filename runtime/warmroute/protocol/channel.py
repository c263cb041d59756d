"""The connection between a frontend and a worker, and its handshake, in which both prove that they have the pool's key.

On the wire, a frame is its length in 4 bytes, the protocol's version in 1, and MessagePack.
"""

import asyncio
import hmac
import secrets
import socket
import struct
import sys
from array import array
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar, cast

import msgspec
from msgspec.structs import replace

from warmroute.observability.incidents import Incident, report
from warmroute.protocol.card import ModelCard
from warmroute.protocol.errors import first_line
from warmroute.protocol.frames import VERSION, Challenge, EngineInfo, Frame, Hello, Ping, Submit, Welcome

# A model card or a cache snapshot is tens of megabytes at most.
_MAX_FRAME_BYTES = 256 << 20
# How much is read ahead while nobody waits for a frame.
_UNASKED_BYTES = 1 << 20
# All that a stranger can make us buffer.
_MAX_GREETING_BYTES = 4096
_HEADER = struct.Struct(">IB")


_F = TypeVar("_F", bound=Frame)
_encode_into = msgspec.msgpack.Encoder().encode_into
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


class ChannelError(ConnectionError):
    """The connection has closed, or its peer has broken the protocol."""


class Channel(asyncio.Protocol):
    """One end of a connection between a frontend and a worker. It sends and receives whole frames."""

    def __init__(self, on_connection: Callable[["Channel"], object] = lambda _: None) -> None:
        self._on_connection = on_connection
        self._buffer = bytearray()
        self._end: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._on_data = self._wake
        self._is_paused = False

    @classmethod
    async def connect(cls, host: str, port: int) -> "Channel":
        return (await asyncio.get_running_loop().create_connection(cls, host, port))[1]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._peer = (transport.get_extra_info("peername") or ["?"])[0]
        self._on_connection(self)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._on_data()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end = self._end or exc or ChannelError("the connection closed")
        self._wake()

    def eof_received(self) -> None:
        self.connection_lost(None)

    @property
    def is_backed_up(self) -> bool:
        return self.transport.get_write_buffer_size() > _MAX_FRAME_BYTES

    def send(self, frame: Frame) -> None:
        """Never waits. Where the frame cannot be sent, the connection is cut, which the reading side then notices."""
        if self.transport.is_closing():
            return
        # A prompt can be megabytes, so it is copied only once: to its place behind the header.
        data = bytearray(_HEADER.size)
        try:
            _encode_into(_packed(frame) if isinstance(frame, Submit) else frame, data, _HEADER.size)
        except (TypeError, ValueError, OverflowError) as error:
            self._drop(f"one for it cannot be written: {type(error).__name__}")
            self.abort()
        else:
            _HEADER.pack_into(data, 0, len(data) - _HEADER.size, VERSION)
            self.transport.write(data)

    async def receive(self, max_bytes: int = _MAX_FRAME_BYTES) -> Frame:
        """Returns the next frame. It raises for a malformed one, whose streams can only go on over a new connection."""
        while (frame := self._take_frame(max_bytes)) is None:
            await self._wait()
        return frame

    async def listen(self, kind: type[_F], on_frame: Callable[[_F], None]) -> NoReturn:
        """Handles each frame inside `data_received`, which spares a turn of the event loop. It ends only by raising."""

        def on_data() -> None:
            try:
                while self._buffer and (frame := self._take_frame(_MAX_FRAME_BYTES)) is not None:
                    if not isinstance(frame, kind):
                        raise self.unexpected(frame)
                    on_frame(frame)
            except Exception as error:
                self._on_data = self._wake
                self.connection_lost(error)

        self._on_data = on_data
        try:
            on_data()
            while True:
                await self._wait()
        finally:
            self._on_data = self._wake

    async def expect(self, kind: type[_F], max_bytes: int = _MAX_FRAME_BYTES) -> _F:
        frame = await self.receive(max_bytes)
        if not isinstance(frame, kind):
            raise self.unexpected(frame)
        return frame

    def unexpected(self, frame: object) -> ChannelError:
        self._drop(problem := f"{type(frame).__name__} came out of turn")
        return ChannelError(problem)

    async def wait_for_byte(self) -> None:
        """Waits for any data on the liveness connection, which carries no frames after its handshake."""
        while not self._buffer:
            await self._wait()
        self._buffer.clear()

    def duplicate_socket(self) -> socket.socket:
        """Returns a copy for another thread. The connection stays open until both are closed."""
        own = self.transport.get_extra_info("socket")
        return socket.fromfd(own.fileno(), own.family, own.type)

    def close(self) -> None:
        self.transport.close()

    def abort(self) -> None:
        """Closes without waiting for unsent frames."""
        self.transport.abort()

    async def _wait(self) -> None:
        if self._end:
            raise self._end
        if self._is_paused:
            self._is_paused = False
            self.transport.resume_reading()
        self._waiter = asyncio.get_running_loop().create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        elif len(self._buffer) > _UNASKED_BYTES and not (self._end or self._is_paused):
            self._is_paused = True
            self.transport.pause_reading()

    def _take_frame(self, max_bytes: int) -> Frame | None:
        """Returns None until a whole frame has arrived."""
        buffer = self._buffer
        if len(buffer) < _HEADER.size:
            return None
        size, version = _HEADER.unpack_from(buffer)
        if size > max_bytes or version != VERSION:
            self._refuse_header(size, version, max_bytes)
        if len(buffer) < (end := _HEADER.size + size):
            return None
        payload = buffer[_HEADER.size : end]
        del buffer[:end]
        try:
            frame = _decoder.decode(payload)
            return _unpacked(frame) if isinstance(frame, Submit) else frame
        except (ValueError, RecursionError) as error:
            # A message of msgspec's names the field, and not its value.
            self._drop(first_line(error))
            raise ChannelError("it sent a malformed frame") from None

    def _refuse_header(self, size: int, version: int, max_bytes: int) -> NoReturn:
        if size > max_bytes:
            problem = f"it announced {size} bytes, over the limit of {max_bytes}"
        else:
            problem = f"it has protocol version {version}, and this release {VERSION}: run one release on both sides"
        self._drop(problem)
        raise ChannelError(problem)

    def _drop(self, problem: str) -> None:
        report(
            Incident.BAD_FRAME,
            "dropped a frame on the connection with {peer} ({problem})",
            peer=self._peer,
            problem=problem[:200],
        )


def _packed(submit: Submit) -> Submit:
    token_ids = submit.request.token_ids
    if not isinstance(token_ids, array) or sys.byteorder == "big":
        token_ids = _little_endian(array("I", token_ids))
    # A view is encoded as bytes are.
    packed_ids = cast(bytes, memoryview(token_ids))
    return replace(submit, request=replace(submit.request, token_ids=[]), packed_ids=packed_ids)


def _unpacked(submit: Submit) -> Submit:
    token_ids = _little_endian(array("I", submit.packed_ids)).tolist()
    return replace(submit, request=replace(submit.request, token_ids=token_ids), packed_ids=b"")


def _little_endian(token_ids: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        token_ids.byteswap()
    return token_ids


class WrongKeyError(ChannelError):
    """A frontend has failed to prove that it has the pool's key."""


async def greet_frontend(channel: Channel, key: bytes, engines: Mapping[str, EngineInfo], card: ModelCard) -> Hello:
    """`engines` are those behind this port, by their workers' ids."""
    nonce = secrets.token_bytes(16)
    channel.send(Challenge(nonce, list(engines)))
    await channel.expect(Ping, _MAX_GREETING_BYTES)
    hello = await channel.expect(Hello, _MAX_GREETING_BYTES)
    worker_id = hello.worker_id
    if worker_id not in engines or not hmac.compare_digest(hello.proof, _proof(key, "frontend", worker_id, nonce)):
        raise WrongKeyError("it has another WARMROUTE_POOL_KEY")
    proof = _proof(key, "worker", worker_id, hello.nonce)
    channel.send(Welcome(proof, engines[worker_id], card if hello.wants_card else None))
    return hello


async def greet_worker(
    channel: Channel, key: bytes, worker_id: str, *, wants_card: bool = False, is_for_liveness: bool = False
) -> Welcome:
    # A service mesh waits for the client's first bytes, to tell the protocol, before it passes on the server's.
    channel.send(Ping())
    challenge = await channel.expect(Challenge, _MAX_GREETING_BYTES)
    if worker_id not in challenge.worker_ids:
        raise ChannelError("another worker has its address now")
    nonce = secrets.token_bytes(16)
    proof = _proof(key, "frontend", worker_id, challenge.nonce)
    channel.send(Hello(worker_id, nonce, proof, wants_card, is_for_liveness))
    welcome = await channel.expect(Welcome)
    if not hmac.compare_digest(welcome.proof, _proof(key, "worker", worker_id, nonce)):
        raise ChannelError("the worker has another WARMROUTE_POOL_KEY")
    return welcome


def _proof(key: bytes, role: str, worker_id: str, nonce: bytes) -> bytes:
    # With the worker's id, so that a proof for one worker is none for another.
    return hmac.digest(key, msgspec.msgpack.encode((role, worker_id, nonce)), "sha256")
