"""The streams of one model card that wait for a worker, and the limits on their wait."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import takewhile

from warmroute.frontend.limits import Limits
from warmroute.frontend.stream import Stream
from warmroute.protocol.errors import Fault, RequestError
from warmroute.routing.placement import Placement
from warmroute.routing.prefix import Prefix
from warmroute.routing.router import Router
from warmroute.routing.shedding import Shedder


@dataclass(slots=True)
class _Wait:
    since: float
    body_bytes: int
    timer: asyncio.TimerHandle


class Backlog:
    def __init__(self, router: Router[Stream], limits: Limits, on_shed: Callable[[], RequestError]) -> None:
        self.body_bytes = 0
        self._router = router
        self._limits = limits
        self._on_shed = on_shed
        self._shedder = Shedder()
        # In the order in which they came.
        self._waits: dict[Stream, _Wait] = {}
        # Streams that may be what kills workers. The first is in the router's queue or on a worker; the rest wait.
        self._suspects: list[Stream] = []

    def __len__(self) -> int:
        return len(self._waits)

    def __contains__(self, stream: Stream) -> bool:
        return stream in self._waits

    def __iter__(self) -> Iterator[Stream]:
        return iter(list(self._waits))

    def add(self, stream: Stream, prefix: Prefix, priority: float, body_bytes: int) -> None:
        self._start_wait(stream, body_bytes)
        self._router.submit(stream, prefix, time.monotonic(), priority=priority)

    def put_back(self, stream: Stream, *, is_suspect: bool) -> None:
        """At the front, since it has had its turn."""
        self._start_wait(stream, 0)
        if is_suspect:
            self._suspects.append(stream)
        if not is_suspect or self._suspects[0] is stream:
            self._router.submit(stream, stream.prefix(), time.monotonic(), priority=-math.inf)

    @property
    def on_trial(self) -> Stream | None:
        return self._suspects[0] if self._suspects else None

    def acquit(self, stream: Stream) -> None:
        """It has made a token, or has left its worker."""
        if stream in self._suspects:
            was_on_trial = self._suspects[0] is stream
            self._suspects.remove(stream)
            if was_on_trial and self._suspects:
                self._router.submit(self._suspects[0], self._suspects[0].prefix(), time.monotonic(), priority=-math.inf)

    def remove(self, stream: Stream) -> None:
        self._end_wait(stream)
        self._router.queue.remove(stream)
        self.acquit(stream)

    def place(self, now: float) -> Iterator[tuple[Stream, Placement]]:
        for stream, placement in self._router.place(now):
            stream.waited_s = now - self._end_wait(stream)
            self._shedder.note_placed(now)
            yield stream, placement
        if self._waits and self._router.accepting():
            self._shedder.note_queue(now)
            self._shed(now - self._shedder.patience_s)

    def note_end(self, stream: Stream, *, was_given_up: bool) -> None:
        wait = self._waits.get(stream)
        # A client has one say, however many choices it has.
        if not stream.moves and not stream.client.has_had_its_say:
            stream.client.has_had_its_say = True
            self._shedder.note_end(
                time.monotonic() - wait.since if wait else stream.waited_s, was_given_up=was_given_up
            )

    def is_hopeless(self, priority: int) -> bool:
        """For a request that comes now."""
        if not self._waits:
            return False
        running = max(1, sum(worker.load.streams for worker in self._router.workers.values()))
        return self._shedder.is_hopeless(
            self._router.queue.count_up_to(priority), running, self._limits.queue_wait_s, time.monotonic()
        )

    def _shed(self, since: float) -> None:
        for stream in list(takewhile(lambda stream: self._waits[stream].since < since, self._waits)):
            if not stream.client.has_begun:
                self.remove(stream)
                stream.fail(self._on_shed())

    def _start_wait(self, stream: Stream, body_bytes: int) -> None:
        timer = asyncio.get_running_loop().call_later(self._limits.queue_wait_s, self._expire, stream)
        self._waits[stream] = _Wait(time.monotonic(), body_bytes, timer)
        self.body_bytes += body_bytes

    def _end_wait(self, stream: Stream) -> float:
        """Returns when it began."""
        if (wait := self._waits.pop(stream, None)) is None:
            return math.nan
        wait.timer.cancel()
        self.body_bytes -= wait.body_bytes
        return wait.since

    def _expire(self, stream: Stream, waited_s: float | None = None) -> None:
        limits = self._limits
        if waited_s is None and not self._router.accepting() and limits.cold_start_wait_s > limits.queue_wait_s:
            rest_s = limits.cold_start_wait_s - limits.queue_wait_s
            loop = asyncio.get_running_loop()
            self._waits[stream].timer = loop.call_later(rest_s, self._expire, stream, limits.cold_start_wait_s)
            return
        self.remove(stream)
        message = f"no worker had room within {waited_s or limits.queue_wait_s:g} s: try again"
        stream.fail(RequestError(message, fault=Fault.UNAVAILABLE))
