"""One frontend's connection to this worker, and the streams on it."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext

from msgspec import Struct

from warmroute.engines.engine import EngineDiedError
from warmroute.kv.tracker import CacheFeed
from warmroute.observability.incidents import Incident, report, report_exception
from warmroute.observability.traces import worker_span
from warmroute.protocol.adapters import AdapterOffer, AdapterSource, SlotUse, WantedAdapter
from warmroute.protocol.channel import Channel
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import ErrorCode, RequestError, first_line
from warmroute.protocol.frames import (
    CacheChange,
    Cancel,
    Failure,
    Load,
    Ping,
    Rates,
    Resync,
    Step,
    Submit,
    WantAdapters,
)
from warmroute.routing.load import LoadCounter
from warmroute.worker.meter import Meter
from warmroute.worker.settings import WorkerSettings

# A stream waits this long after its receipt, so that the receipt has been sent before the engine can crash.
_RECEIPT_S = 0.005
# A frontend pings every second. Its silence is counted in heartbeats, so that a pause of ours is not held against it.
_FROZEN_BEATS = 10
# A frontend with no tokens to get hears of the others' steps only this often, unless a request has come or gone.
_IDLE_FRONTEND_S = 0.1


class UrgentState(Struct, frozen=True):
    """What every frontend must hear of at once, whenever it changes."""

    streams: int
    prefilling_streams: int
    is_draining: bool
    is_stalled: bool


class Session:
    """Reads one frontend's frames, runs a task for each of its streams, and collects their deltas for the next Step."""

    def __init__(
        self,
        channel: Channel,
        open_stream: Callable[[Submit], AsyncGenerator[Delta, None]],
        snapshot: Callable[[], list[CacheChange]],
        meter: Meter,
        request_flush: Callable[[], None],
        want_adapters: Callable[["Session", WantAdapters], None],
        settings: WorkerSettings,
    ) -> None:
        self.channel = channel
        self.load = LoadCounter()
        # What the next Step will carry.
        self.cache_feed = CacheFeed(settings.portion_blocks)
        self._deltas: list[Delta] = []
        self._failures: list[Failure] = []
        self._receipts: list[int] = []
        self._offers: dict[AdapterSource, AdapterOffer] = {}
        self._sent_rates: Rates | None = None
        self._sent_slot_use: SlotUse | None = None
        self._sent_state: tuple[UrgentState, dict[str, int]] | None = None
        self._sent_usage: tuple[Load, float] | None = None
        self._sent_at = -math.inf
        self._unheard_beats = 0
        self.waiting_priorities: dict[str, int] = {}
        self.owes_portion = False
        self.wanted_adapters: dict[AdapterSource, WantedAdapter] = {}
        self._want_adapters = want_adapters
        self._open_stream = open_stream
        self._snapshot = snapshot
        self._meter = meter
        self._frozen_s = _FROZEN_BEATS * settings.heartbeat_s
        self._fresh_s = settings.heartbeat_s / 5
        self._request_flush = request_flush
        # The tasks of the streams that are not cancelled. A task's own count of cancellations is wrong after a
        # TaskGroup in it has failed.
        self._streams: dict[int, asyncio.Task[None]] = {}

    def send_snapshot(self) -> None:
        self.cache_feed.add(self._snapshot())
        self.force_next_frame()
        self._request_flush()

    def send_offer(self, offer: AdapterOffer) -> None:
        if offer.source in self.wanted_adapters:
            self._offers[offer.source] = offer
            self._request_flush()

    def force_next_frame(self) -> None:
        self._sent_state = None

    def note_heartbeat(self, now: float) -> None:
        """Forces a frame, unless one has only just gone out.

        It also drops a frontend that has been silent too long, so that its streams free their slots.
        """
        if now - self._sent_at > self._fresh_s:
            self.force_next_frame()
        self._unheard_beats += 1
        if self._unheard_beats > _FROZEN_BEATS:
            self.waiting_priorities = {}
            if self._streams:
                message = "a frontend has been silent for {seconds:g} s: dropping its {streams} streams"
                report(Incident.FRONTEND_FROZEN, message, seconds=self._frozen_s, streams=self.load.streams)
                self.channel.abort()

    def flush(
        self,
        state: UrgentState,
        foreign_load: Load,
        foreign_priorities: dict[str, int],
        kv_usage: float,
        slot_use: SlotUse | None,
        now: float,
    ) -> None:
        """Sends a Step, unless it would tell the frontend nothing that it must know now."""
        new_slot_use = None if slot_use == self._sent_slot_use else slot_use
        is_urgent = (
            self._deltas or self._failures or self._receipts or self.owes_portion or self._offers or new_slot_use
        )
        if not is_urgent and (state, foreign_priorities) == self._sent_state:
            has_changed = self.cache_feed or (foreign_load, kv_usage) != self._sent_usage
            # While there are streams, a further step will follow.
            if not has_changed or (state.streams and now - self._sent_at < _IDLE_FRONTEND_S):
                return
        rates = self._meter.speed.rates
        step = Step(
            foreign_load=foreign_load,
            kv_usage=kv_usage,
            hits=self._meter.hits.hits,
            rates=None if rates is self._sent_rates else rates,
            load_costs=self._meter.load_costs,
            transfer_token_s=self._meter.transfer_token_s,
            draining=state.is_draining,
            is_stalled=state.is_stalled,
            foreign_priorities=foreign_priorities,
            deltas=self._deltas,
            failures=self._failures,
            receipts=self._receipts,
            cache_changes=self.cache_feed.take(),
            cache_sequence=self.cache_feed.sequence,
            adapter_offers=list(self._offers.values()),
            slot_use=new_slot_use,
        )
        self._offers, self._sent_slot_use = {}, slot_use
        self._deltas, self._failures, self._receipts, self._sent_rates = [], [], [], rates
        self._sent_state, self._sent_usage, self._sent_at = (state, foreign_priorities), (foreign_load, kv_usage), now
        self.owes_portion = bool(self.cache_feed)
        if self.channel.is_backed_up:
            # That frontend has stopped reading.
            self.channel.abort()
        self.channel.send(step)

    async def serve(self) -> None:
        """Ends by raising when the connection does, which cancels every stream on it."""
        async with asyncio.TaskGroup() as tasks:
            try:
                await self._read_frames(tasks)
            finally:
                self._streams.clear()

    async def _read_frames(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            frame = await self.channel.receive()
            self._unheard_beats = 0
            match frame:
                case Submit() as submit:
                    self._track(submit.stream_id, tasks.create_task(self._run(submit)))
                case Cancel(stream_id):
                    if stream := self._streams.pop(stream_id, None):
                        stream.cancel()
                    # The frontend fills the slot when it next hears from us.
                    self.force_next_frame()
                    self._request_flush()
                case Ping(waiting_priorities):
                    if waiting_priorities != self.waiting_priorities:
                        self.waiting_priorities = waiting_priorities
                        self._request_flush()
                case WantAdapters() as wanted:
                    self._want_adapters(self, wanted)
                case Resync():
                    self.send_snapshot()
                case _:
                    raise self.channel.unexpected(frame)

    def _track(self, stream_id: int, task: asyncio.Task[None]) -> None:
        self._streams[stream_id] = task
        task.add_done_callback(lambda _: self._streams.pop(stream_id, None))

    async def _run(self, submit: Submit) -> None:
        reservation = self._meter.open(submit, self.load, time.monotonic())
        self._request_flush()
        try:
            if submit.wants_receipt:
                self._receipts.append(submit.stream_id)
                await asyncio.sleep(_RECEIPT_S)
            with _span_of(submit):
                async with aclosing(self._open_stream(submit)) as deltas:
                    async for delta in deltas:
                        if submit.stream_id not in self._streams:
                            # The engine swallowed the cancellation. Its early end must not pass for a whole answer.
                            return
                        self._meter.add(delta, reservation, submit)
                        self._deltas.append(delta)
                        self._request_flush()
        except EngineDiedError:
            # This ends the worker, and frontends then move its streams.
            self._streams.clear()
            raise
        except asyncio.CancelledError as error:
            if submit.stream_id not in self._streams:
                raise
            self._note_failure(submit, error, "the engine failed: CancelledError")
        except RequestError as error:
            if error.code is ErrorCode.ENGINE:
                self._note_failure(submit, error.__cause__ or error, str(error))
            else:
                self._failures.append(Failure(submit.stream_id, error.code, str(error), error.param))
        except Exception as error:
            self._note_failure(submit, error, f"the engine failed: {first_line(error)}")
        finally:
            self._meter.close(reservation)
            self._request_flush()

    def _note_failure(self, submit: Submit, error: BaseException, message: str) -> None:
        """The message can quote a prompt or a password, so a frontend shows it only to a local input."""
        report_exception(
            Incident.ENGINE_FAILED, "request {request} failed in the engine", error, request=submit.request_id
        )
        self._failures.append(Failure(submit.stream_id, ErrorCode.ENGINE, message))


def _span_of(submit: Submit) -> AbstractContextManager[None]:
    if not submit.trace_headers:
        return nullcontext()
    attributes = {"warmroute.id": submit.request_id, "warmroute.resumed_tokens": len(submit.resumed_ids)}
    return worker_span(submit.trace_headers, attributes)
