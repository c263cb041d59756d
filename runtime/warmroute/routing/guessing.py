"""Stand-ins for the token ids of a chat that only a worker can render. Chats that start alike get ids that do."""

from array import array
from collections.abc import Iterable

from xxhash import xxh3_64_digest

# Of English text. One id has as many bytes.
_BYTES_PER_TOKEN = 4
# Models take from 64 to several thousand for an image.
_MEDIA_TOKENS = 512


def guessed_ids(parts: Iterable[tuple[bytes, bool]], max_tokens: int) -> list[int]:
    """Each part comes with whether it is an image or another medium."""
    joined, max_bytes = bytearray(), max_tokens * _BYTES_PER_TOKEN
    for part, is_media in parts:
        joined += xxh3_64_digest(part)[:_BYTES_PER_TOKEN] * _MEDIA_TOKENS if is_media else part
        if len(joined) >= max_bytes:
            del joined[max_bytes:]
            break
    return array("I", joined + bytes(-len(joined) % _BYTES_PER_TOKEN)).tolist()
