"""Frames over TCP: each is its length in 4 bytes, its version in 1, and MessagePack."""

import asyncio
import socket
import struct
from typing import TypeVar

import msgspec

from warmroute.protocol.errors import first_line
from warmroute.protocol.frames import FRAME_TYPES, VERSION, Frame, Submit, Unreadable
from warmroute.protocol.incidents import Incident, report

# A model card or a cache snapshot is tens of megabytes at most.
_MAX_FRAME_BYTES = 256 << 20
_HEADER = struct.Struct(">IB")


class _Outline(msgspec.Struct):
    """What can be made out of a frame that cannot be read."""

    type: str = ""
    stream_id: int | None = None


_F = TypeVar("_F", bound=Frame)
_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


class ChannelError(ConnectionError):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        # The older of the two ends' versions, once the peer has spoken. Send nothing that it lacks.
        self.version = VERSION
        self._peer = (writer.get_extra_info("peername") or ["?"])[0]

    @property
    def is_backed_up(self) -> bool:
        return self._writer.transport.get_write_buffer_size() > _MAX_FRAME_BYTES

    def send(self, frame: Frame) -> None:
        """Never waits. Where the frame cannot be sent, the connection is cut, which the reading side then notices."""
        if self._writer.is_closing():
            return
        try:
            payload = _encode(frame)
        except (TypeError, ValueError, OverflowError) as error:
            self._drop(f"one for it cannot be written: {type(error).__name__}")
            self.abort()
        else:
            self._writer.write(_HEADER.pack(len(payload), self.version) + payload)

    async def receive(self, max_bytes: int = _MAX_FRAME_BYTES) -> Frame | Unreadable:
        """Raises for a lost frame that may have held tokens: its streams can only go on over a new connection."""
        while True:
            payload = await self._read_payload(max_bytes)
            try:
                return _decoder.decode(payload)
            except (ValueError, RecursionError) as error:
                # A message of msgspec's names the field, and not its value.
                problem, outline = first_line(error), _outline(payload)
            self._drop(problem)
            if outline.type == Submit.__name__ and outline.stream_id is not None:
                return Unreadable(outline.stream_id, problem)
            if not outline.type or outline.type in FRAME_TYPES:
                raise ChannelError("it sent a malformed frame")

    async def expect(self, kind: type[_F], max_bytes: int = _MAX_FRAME_BYTES) -> _F:
        frame = await self.receive(max_bytes)
        if not isinstance(frame, kind):
            raise self.unexpected(frame)
        return frame

    def unexpected(self, frame: object) -> ChannelError:
        self._drop(problem := f"{type(frame).__name__} came out of turn")
        return ChannelError(problem)

    async def wait_for_byte(self) -> None:
        """On a connection that carries no more frames."""
        if not await self._reader.read(4096):
            raise ChannelError("the connection closed")

    def duplicate_socket(self) -> socket.socket:
        """For another thread. The connection stays open until both are closed."""
        own = self._writer.get_extra_info("socket")
        return socket.fromfd(own.fileno(), own.family, own.type)

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Closes without waiting for unsent frames."""
        self._writer.transport.abort()

    async def _read_payload(self, max_bytes: int) -> bytes:
        try:
            size, version = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
            if size > max_bytes:
                self._drop(problem := f"it announced {size} bytes, over the limit of {max_bytes}")
                raise ChannelError(problem)
            if abs(version - VERSION) > 1:
                self._drop(problem := f"it has protocol version {version}, and this release {VERSION}")
                raise ChannelError(f"{problem}: upgrade one release at a time")
            self.version = min(self.version, version)
            return await self._reader.readexactly(size)
        except asyncio.IncompleteReadError:
            raise ChannelError("the connection closed") from None

    def _drop(self, problem: str) -> None:
        report(
            Incident.BAD_FRAME,
            "dropped a frame on the connection with {peer} ({problem})",
            peer=self._peer,
            problem=problem[:200],
        )


def _outline(payload: bytes) -> _Outline:
    try:
        return msgspec.msgpack.decode(payload, type=_Outline)
    except (ValueError, RecursionError):
        return _Outline()
