"""What a gateway and a frontend add to the HTTP between them.

A gateway signs who is asking, and passes the client's body on unchanged. The frontend answers as it would a client, and
adds a receipt with the engine's counts: in a header, and again at the end of a stream. When the client leaves, the
gateway closes only its sending half of the connection, so that the frontend can still send the receipt.

A gateway and its frontends are upgraded at different times, so a release may only add optional fields here.
"""

import hmac
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

FORWARDED_HEADER = "x-warmroute-forwarded"
RECEIPT_HEADER = "x-warmroute-receipt"
# It comes between a stream's last event and its receipt. No event has this byte, since JSON escapes it.
RECEIPT_MARK = b"\0"

# A gateway adds these to counters, which are floats and cannot go down.
_Tokens = Annotated[int, Meta(ge=0, lt=2**53)]


class Forwarded(Struct, frozen=True, omit_defaults=True):
    """What a gateway says of one request."""

    # The model to use, and the name by which the client has asked for it.
    model: str = ""
    shown_model: str = ""
    # Without a team, the frontend checks the client's key as it would a direct client's.
    team: str = ""
    weight: int = 1
    # Teams that have the same one share cached prefixes.
    cache_scope: str = ""
    client_address: str = ""
    # Another deployment could answer, so the request is refused if it would have to wait for a worker to start.
    has_alternative: bool = False


class Receipt(Struct, frozen=True, omit_defaults=True):
    """What a request has used, and how it stands."""

    prompt_tokens: _Tokens = 0
    cached_tokens: _Tokens = 0
    completion_tokens: _Tokens = 0
    # The code of its error, if it has failed.
    error: str = ""
    # It was refused only because it `has_alternative`.
    would_wait: bool = False


class GatewayKey:
    """The key that a namespace's gateways and frontends share. It comes from a file, which can appear or change."""

    def __init__(self, file: Path | None) -> None:
        self.is_readable = False
        self._file = file
        self._key = b""
        self.reread()

    def __bool__(self) -> bool:
        return bool(self._key)

    def reread(self) -> None:
        """If the file has gone, the last key stays in use."""
        try:
            key = self._file.read_bytes().strip() if self._file else b""
        except OSError:
            key = b""
        self._key, self.is_readable = key or self._key, bool(key)

    def sign(self, purpose: str, content: bytes) -> bytes:
        """A signature for one purpose is of no use for another."""
        return hmac.digest(self._key, b"%b:%b" % (purpose.encode(), content), "sha256").hex().encode()

    def has_signed(self, purpose: str, content: bytes, signature: bytes) -> bool:
        return bool(self._key) and hmac.compare_digest(self.sign(purpose, content), signature)

    def seal(self, forwarded: Forwarded) -> bytes:
        """Returns the value of the header. It is in hex, since a model's name can have any character."""
        content = msgspec.msgpack.encode(forwarded).hex().encode()
        return b"%b.%b" % (content, self.sign("request", content))

    def unseal(self, header: str) -> Forwarded | None:
        """Returns None unless a gateway with this key has made the header."""
        content, _, signature = header.encode("latin-1").partition(b".")
        if not self.has_signed("request", content, signature):
            return None
        return msgspec.msgpack.decode(bytes.fromhex(content.decode()), type=Forwarded)
