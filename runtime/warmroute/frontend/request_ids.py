"""The id that names a request in its answer and in the log."""

import os
from urllib.parse import quote

from warmroute.frontend.limits import MAX_REQUEST_ID_CHARS

_VISIBLE_ASCII = bytes(range(32, 127))


def header_safe(text: str) -> str:
    return quote(text[:MAX_REQUEST_ID_CHARS], safe=_VISIBLE_ASCII, errors="replace").strip()


def choose_request_id(given: str | None) -> str:
    return header_safe(given or "") or os.urandom(16).hex()
