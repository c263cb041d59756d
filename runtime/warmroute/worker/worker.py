"""Accepts frontends, and sends each one frame per engine step: its deltas, the cache's changes and the load."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager, suppress
from typing import NoReturn

from msgspec.structs import replace

from warmroute.engines.engine import Engine, EngineDiedError
from warmroute.kv.tracker import KvEventTracker
from warmroute.protocol.adapters import AdapterOffer
from warmroute.protocol.channel import Channel, WrongKeyError, greet_frontend
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import first_line
from warmroute.protocol.frames import CacheChange, Hello, Load, Submit, WantAdapters
from warmroute.protocol.handoffs import LEASE_S
from warmroute.protocol.kv_events import STORAGE, KvEvent, PrefixNamed
from warmroute.protocol.pooling import PoolingOptions, PoolingPart
from warmroute.protocol.requests import Chat, Stopping, TokenRequest
from warmroute.routing.load import add_loads
from warmroute.text.tokenizer import Tokenizer
from warmroute.worker.adapters import AdapterLibrary
from warmroute.worker.generation import stream_deltas
from warmroute.worker.health import ProgressCheck, Watchdog
from warmroute.worker.meter import Meter
from warmroute.worker.session import Session, UrgentState
from warmroute.worker.settings import WorkerSettings
from warmroute.worker.volume import VolumeWatcher

_log = logging.getLogger(__name__)
_GREETING_TIMEOUT_S = 10
# A frontend needs this long to hear of a drain, and may send requests until then.
_DRAIN_NOTICE_S = 0.2
_TINY_REQUEST = TokenRequest(
    [],
    Stopping(2, ignore_eos=True),
    chat=Chat(b'{"messages": [{"role": "user", "content": "Hello there"}], "max_tokens": 2}'),
)


def new_worker_id(name: str) -> str:
    """Returns an id that is safe in a header. Each process has its own, since each starts with an empty cache."""
    plain = "".join(char if char.isascii() and char.isalnum() else "-" for char in name)
    return f"{plain}-{secrets.token_hex(3)}"


class WorkerServer:
    """The workers of one process, behind one port. There is one, or one for each data-parallel rank of the engine."""

    def __init__(self, engine: Engine, worker_id: str, key: bytes, settings: WorkerSettings) -> None:
        self.engine = engine
        self.id = worker_id
        tokenizer = Tokenizer(engine.card.tokenizer_json) if engine.card.tokenizer_json else engine.tokenizer
        ranks = [engine, *engine.other_ranks]
        ids = [f"{worker_id}-rank-{number}" for number in range(len(ranks))] if engine.other_ranks else [worker_id]
        self.workers = [Worker(rank, its_id, settings, tokenizer) for rank, its_id in zip(ranks, ids, strict=True)]
        self._key = key

    async def run(self, listener: socket.socket, on_end: Callable[[], None] = lambda: None) -> None:
        """Serves until cancelled, or raises when the engine dies. `on_end` comes before the wait for the engine."""
        async with asyncio.TaskGroup() as tasks:

            def accept() -> Channel:
                return Channel(lambda channel: tasks.create_task(self._serve(channel)))

            with ExitStack() as cleanup:
                cleanup.callback(on_end)
                for worker in self.workers:
                    cleanup.enter_context(worker.running(tasks))
                server = await asyncio.get_running_loop().create_server(accept, sock=listener)
                cleanup.callback(server.close)
                await asyncio.Future()

    async def warm_up(self) -> None:
        for worker in self.workers:
            await worker.warm_up()

    async def drain(self) -> None:
        await asyncio.gather(*(worker.drain() for worker in self.workers))

    def load(self) -> Load:
        return add_loads(worker.load() for worker in self.workers)

    async def _serve(self, channel: Channel) -> None:
        workers = {worker.id: worker for worker in self.workers}
        together = {"rank_of": self.id, "ranks": len(workers)} if len(workers) > 1 else {}
        engines = {worker.id: replace(worker.engine.info, **together) for worker in self.workers}
        try:
            async with asyncio.timeout(_GREETING_TIMEOUT_S):
                hello = await greet_frontend(channel, self._key, engines, self.engine.card)
            await workers[hello.worker_id].serve(channel, hello)
        except* WrongKeyError as errors:
            _log.warning("refused a frontend: %s", errors.exceptions[0])
        except* OSError as errors:
            _log.debug("a frontend's connection ended: %s", first_line(errors.exceptions[0]))
        finally:
            channel.close()


class Worker:
    """Serves one engine, or one rank of it. It has a `Session` for each frontend, and flushes them all after each step
    of the engine.
    """

    def __init__(self, engine: Engine, worker_id: str, settings: WorkerSettings, tokenizer: Tokenizer | None) -> None:
        self.engine = engine
        self.id = worker_id
        self._progress = ProgressCheck(engine, self.load, settings)
        self._settings = settings
        self.meter = Meter(engine.info, engine.kv_usage, engine.hits, self._progress.note_output)
        self.is_draining = False
        self._tokenizer = tokenizer
        self._tracker = KvEventTracker.for_engine(engine.info)
        self._volume = engine.shared_volume and VolumeWatcher(engine.shared_volume, engine.info, self._feed)
        self._sessions: set[Session] = set()
        # Most workers never get an adapter, so this is made when a frontend first wants one.
        self._adapters: AdapterLibrary | None = None
        self._watchdog = Watchdog(self._progress.allowed_s, settings.heartbeat_s)
        self._is_flush_due = False
        self._next_portion: asyncio.TimerHandle | None = None

    def load(self) -> Load:
        return add_loads([session.load for session in self._sessions])

    @contextmanager
    def running(self, tasks: asyncio.TaskGroup) -> Iterator[None]:
        """Starts its background work in this group. At the end it drops its frontends."""
        self._tasks = tasks
        tasks.create_task(self.engine.run(self._publish))
        if self._volume:
            tasks.create_task(self._volume.run())
        tasks.create_task(self._progress.run(self._probe))
        tasks.create_task(self._beat())
        self._watchdog.start()
        try:
            yield
        finally:
            self._watchdog.stop()
            # At once: a stuck engine may never let go of its streams.
            for session in self._sessions:
                session.channel.close()

    async def serve(self, channel: Channel, hello: Hello) -> None:
        """Serves a frontend that has been greeted, and ends by raising when its connection does."""
        if hello.is_for_liveness:
            await self._keep_liveness_open(channel)
            return
        session = Session(
            channel,
            self._open_stream,
            self._snapshot,
            self.meter,
            self._flush_soon,
            self._want_adapters,
            self._settings,
        )
        self._sessions.add(session)
        try:
            session.send_snapshot()
            await session.serve()
        finally:
            self._sessions.discard(session)
            self._flush_soon()

    async def warm_up(self) -> None:
        """Sends the engine its first request, which compiles kernels and should not be a client's."""
        if not self.engine.needs_warm_up:
            return
        try:
            await self._answer_tiny_request()
        except Exception as error:
            raise EngineDiedError(f"the engine failed its warm-up ({first_line(error)})") from error

    async def drain(self) -> None:
        """Asks frontends to send no more, and waits for the streams to end."""
        self.is_draining = True
        self._flush_soon()
        await asyncio.sleep(_DRAIN_NOTICE_S)
        while self.load().streams:
            await asyncio.sleep(_DRAIN_NOTICE_S)
        # Blocks that are still in use now are those that decode workers have yet to read.
        lease_ends_at = time.monotonic() + LEASE_S
        while self.engine.info.role == "prefill" and self.meter.kv_usage() and time.monotonic() < lease_ends_at:
            await asyncio.sleep(_DRAIN_NOTICE_S)

    async def _answer_tiny_request(self) -> None:
        if (task := self.engine.card.tasks[0]) != "generate":
            part = PoolingPart(task, ["Hello"], "Hello" if task == "score" else None, PoolingOptions(), "input", 0, 2)
            request = TokenRequest([], Stopping(0), pooling=part)
        elif self._tokenizer:
            request = TokenRequest(
                self._tokenizer.encode("Hello there", add_special_tokens=True), _TINY_REQUEST.stopping
            )
        else:
            request = _TINY_REQUEST
        async with aclosing(stream_deltas(self.engine, self._tokenizer, Submit(0, request, 0))) as outputs:
            for _ in range(2):
                await anext(outputs, None)

    async def _probe(self) -> None:
        # An error is an answer too.
        with suppress(Exception):
            await self._answer_tiny_request()

    def _open_stream(self, submit: Submit) -> AsyncGenerator[Delta, None]:
        self._watchdog.note_turn()
        if (tier := self.meter.deepest_tier) != STORAGE:
            submit = replace(submit, request=replace(submit.request, deepest_tier=tier))
        if version := submit.request.adapter:
            return self._deltas_on_adapter(submit, version)
        return stream_deltas(self.engine, self._tokenizer, submit)

    async def _deltas_on_adapter(self, submit: Submit, version: str) -> AsyncGenerator[Delta, None]:
        assert self._adapters, "a frontend names only a version that it was offered"
        async with (
            self._adapters.holding(version),
            aclosing(stream_deltas(self.engine, self._tokenizer, submit)) as deltas,
        ):
            async for delta in deltas:
                yield delta

    def _want_adapters(self, session: Session, frame: WantAdapters) -> None:
        if self._adapters is None:
            self._adapters = AdapterLibrary(
                self.engine, self._settings, self._send_offer, self._note_load, lambda: self.load().streams > 0
            )
            self._tasks.create_task(self._adapters.run())
        before, session.wanted_adapters = session.wanted_adapters, {each.source: each for each in frame.wanted}
        self._adapters.want(wanted for each in self._sessions for wanted in each.wanted_adapters.values())
        for source in session.wanted_adapters.keys() - before:
            session.send_offer(self._adapters.offer_of(source))

    def _send_offer(self, offer: AdapterOffer) -> None:
        for session in self._sessions:
            session.send_offer(offer)

    def _note_load(self) -> None:
        self.meter.speed.discard_sample()
        self._flush_soon()

    async def _keep_liveness_open(self, channel: Channel) -> None:
        with channel.duplicate_socket() as liveness, self._watchdog.signalling_on(liveness), suppress(OSError):
            await channel.wait_for_byte()

    async def _beat(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._settings.heartbeat_s)
            self._watchdog.note_turn()
            for session in self._sessions:
                session.note_heartbeat(time.monotonic())
            self._flush_soon()

    def _publish(self, events: Sequence[KvEvent | PrefixNamed]) -> None:
        self._feed(self._tracker.apply(events))

    def _snapshot(self) -> list[CacheChange]:
        return [*self._tracker.snapshot(), *(self._volume.snapshot() if self._volume else ())]

    def _feed(self, changes: Sequence[CacheChange]) -> None:
        if changes:
            for session in self._sessions:
                session.cache_feed.add(changes)
            self._flush_soon()

    def _flush_soon(self) -> None:
        # An engine step wakes all its streams in one turn of the loop, so the next turn finds all their deltas.
        if not self._is_flush_due:
            self._is_flush_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        self._is_flush_due = False
        # Not the loop's clock, which uvloop rounds to milliseconds.
        now, load = time.monotonic(), self.load()
        self.meter.tick(now, load)
        kv_usage, outside_load = self.meter.kv_usage(), self.engine.outside_load()
        slot_use = self._adapters.slots.use() if self._adapters else None
        state = UrgentState(load.streams, load.prefilling_streams, self.is_draining, self._progress.is_stalled)
        for session in self._sessions:
            others = [each for each in self._sessions if each is not session]
            foreign_load = add_loads([*(each.load for each in others), outside_load]) if others else outside_load
            session.flush(state, foreign_load, _most_urgent(others), kv_usage, slot_use, now)
        if self._next_portion:
            self._next_portion.cancel()
        if any(session.owes_portion for session in self._sessions):
            self._next_portion = asyncio.get_running_loop().call_later(self._settings.portion_pause_s, self._flush_soon)


def _most_urgent(sessions: Sequence[Session]) -> dict[str, int]:
    """Returns each team's most urgent priority among the requests that wait at these frontends."""
    priorities: dict[str, int] = {}
    for session in sessions:
        for team, priority in session.waiting_priorities.items():
            priorities[team] = min(priority, priorities.get(team, priority))
    return priorities
