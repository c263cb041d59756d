"""Frames over TCP, each a 4-byte length and MessagePack, and the handshake in which both ends prove the pool's key."""

import asyncio
import hmac
import secrets
from typing import TypeVar

import msgspec

from warmroute.protocol.card import ModelCard
from warmroute.protocol.frames import VERSION, Challenge, EngineInfo, Frame, Hello, Welcome

# A model card or a cache snapshot is tens of megabytes at most.
_MAX_FRAME_BYTES = 256 << 20
# All that a stranger can make us buffer.
_MAX_GREETING_BYTES = 4096

_F = TypeVar("_F", bound=Frame)
_encode = msgspec.msgpack.Encoder().encode
_decoder: msgspec.msgpack.Decoder[Frame] = msgspec.msgpack.Decoder(Frame)


class ChannelError(ConnectionError):
    pass


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, frame: Frame) -> None:
        """Never waits. A peer that has stopped reading is cut off, which the reading side then notices."""
        if self._writer.is_closing():
            return
        if self._writer.transport.get_write_buffer_size() > _MAX_FRAME_BYTES:
            self.abort()
            return
        payload = _encode(frame)
        self._writer.write(len(payload).to_bytes(4, "big") + payload)

    async def receive(self, max_bytes: int = _MAX_FRAME_BYTES) -> Frame:
        try:
            size = int.from_bytes(await self._reader.readexactly(4), "big")
            if size > max_bytes:
                raise ChannelError(f"the peer announced a frame of {size} bytes, over the limit of {max_bytes}")
            return _decoder.decode(await self._reader.readexactly(size))
        except asyncio.IncompleteReadError:
            raise ChannelError("the connection closed") from None
        except msgspec.DecodeError as error:
            raise ChannelError(f"malformed frame: {error}") from None

    async def expect(self, kind: type[_F], max_bytes: int = _MAX_FRAME_BYTES) -> _F:
        frame = await self.receive(max_bytes)
        if not isinstance(frame, kind):
            raise ChannelError(f"expected {kind.__name__}, got {type(frame).__name__}")
        return frame

    def close(self) -> None:
        self._writer.close()

    def abort(self) -> None:
        """Closes without waiting for unsent frames."""
        self._writer.transport.abort()


async def greet_frontend(channel: Channel, key: bytes, worker_id: str, engine: EngineInfo, card: ModelCard) -> None:
    nonce = secrets.token_bytes(16)
    channel.send(Challenge(VERSION, nonce))
    hello = await channel.expect(Hello, _MAX_GREETING_BYTES)
    if not hmac.compare_digest(hello.proof, _proof(key, "frontend", worker_id, nonce)):
        raise ChannelError("the frontend has another WARMROUTE_POOL_KEY, or meant another worker")
    channel.send(Welcome(_proof(key, "worker", worker_id, hello.nonce), engine, card if hello.wants_card else None))


async def greet_worker(channel: Channel, key: bytes, worker_id: str, *, wants_card: bool) -> Welcome:
    challenge = await channel.expect(Challenge, _MAX_GREETING_BYTES)
    if challenge.version != VERSION:
        raise ChannelError(f"the worker speaks protocol version {challenge.version}, this frontend {VERSION}")
    nonce = secrets.token_bytes(16)
    channel.send(Hello(nonce, _proof(key, "frontend", worker_id, challenge.nonce), wants_card))
    welcome = await channel.expect(Welcome)
    if not hmac.compare_digest(welcome.proof, _proof(key, "worker", worker_id, nonce)):
        raise ChannelError("the worker has another WARMROUTE_POOL_KEY")
    return welcome


def _proof(key: bytes, role: str, worker_id: str, nonce: bytes) -> bytes:
    # The worker's id is part of it because pod addresses are reused.
    return hmac.digest(key, _encode((role, worker_id, nonce)), "sha256")
