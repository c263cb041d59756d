"""Keeps the work on a large request from stalling every stream."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")
# A smaller body takes less time to parse and tokenize than to hand to a thread.
_INLINE_BYTES = 8192


async def sized_call(body_bytes: int, work: Callable[[], _T]) -> _T:
    return work() if body_bytes <= _INLINE_BYTES else await asyncio.to_thread(work)
