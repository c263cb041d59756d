"""Runs reconciles: one at a time for each resource, however many events ask for it, and again after a failure."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from warmroute.protocol.errors import first_line

_log = logging.getLogger(__name__)
_CONCURRENCY = 8
_MAX_RETRY_DELAY_S = 15


class WorkQueue:
    def __init__(self, tasks: asyncio.TaskGroup, work: Callable[[str, str], Awaitable[bool]]) -> None:
        """`work` takes a namespace and a name, and returns whether it wants to run again later."""
        self._tasks = tasks
        self._work = work
        self._slots = asyncio.Semaphore(_CONCURRENCY)
        self._requested: dict[tuple[str, str], asyncio.Event] = {}

    def request(self, namespace: str, name: str) -> None:
        if (namespace, name) not in self._requested:
            self._requested[namespace, name] = asyncio.Event()
            self._tasks.create_task(self._run(namespace, name))
        self._requested[namespace, name].set()

    async def _run(self, namespace: str, name: str) -> None:
        requested = self._requested[namespace, name]
        delay_s = 0.5
        while True:
            async with self._slots:
                requested.clear()
                try:
                    again = await self._work(namespace, name)
                except Exception as error:
                    _log.warning("%s/%s: cannot reconcile (%s); retrying", namespace, name, first_line(error))
                    again = True
            if again:
                delay_s = min(2 * delay_s, _MAX_RETRY_DELAY_S)
                with suppress(TimeoutError):
                    await asyncio.wait_for(requested.wait(), delay_s * random.uniform(0.5, 1))
            elif not requested.is_set():
                del self._requested[namespace, name]
                return
