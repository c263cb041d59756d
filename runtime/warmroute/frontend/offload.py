"""Keeps the work on a large request from stalling every stream, and from delaying smaller requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
# Work on less than this holds up the streams for a few milliseconds at worst, and a thread would add to its cost.
_INLINE_BYTES = 8 << 10
# The same with tokenizers 1.0, which is 40 times quicker.
QUICK_TOKENIZER_BYTES = 64 << 10
# And for parsing JSON, most of which holds the GIL wherever it runs.
JSON_BYTES = 128 << 10
# About 250,000 tokens of text.
_LARGE_BYTES = 1 << 20

# Each kind of work waits only behind its own kind. There are few threads, because each one that wants the GIL keeps the
# event loop waiting, and because the work on one large request can take a hundred megabytes.
_ORDINARY = ThreadPoolExecutor(2, "ordinary-requests")
_LARGE = ThreadPoolExecutor(1, "large-requests")
_BULK = ThreadPoolExecutor(1, "bulk-requests")


async def sized_call(
    body_bytes: int, work: Callable[[], _T], inline_bytes: int | None = None, *, is_bulk: bool = False
) -> _T:
    """`is_bulk` marks work for which no GPU waits, such as that of /tokenize."""
    if body_bytes <= (inline_bytes or _INLINE_BYTES):
        return work()
    threads = _BULK if is_bulk else _LARGE if body_bytes > _LARGE_BYTES else _ORDINARY
    return await asyncio.get_running_loop().run_in_executor(threads, work)
