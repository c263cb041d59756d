"""Keeps the work on a large request from stalling every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
# Work on less than this holds up the streams for a few milliseconds at worst, and a thread would add to its cost.
_INLINE_BYTES = 8 << 10
# The same with tokenizers 1.0, which is 40 times quicker.
QUICK_TOKENIZER_BYTES = 64 << 10
# And for parsing JSON, most of which holds the GIL wherever it runs.
JSON_BYTES = 512 << 10


async def sized_call(body_bytes: int, work: Callable[[], _T], inline_bytes: int | None = None) -> _T:
    return work() if body_bytes <= (inline_bytes or _INLINE_BYTES) else await asyncio.to_thread(work)
