"""One frontend's connection to this worker, and the streams on it."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from warmroute.engines.engine import EngineDiedError
from warmroute.protocol.cache import CacheChange
from warmroute.protocol.channel import Channel
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import Fault, RequestError, first_line
from warmroute.protocol.frames import Cancel, Failure, Load, Rates, Resync, Step, Submit, Unreadable
from warmroute.routing.feed import CacheFeed
from warmroute.routing.load import Booking, LoadBook
from warmroute.worker.meter import Meter

_log = logging.getLogger(__name__)
# For the next frame to leave.
_RECEIPT_S = 0.005


class Session:
    def __init__(
        self,
        channel: Channel,
        open_stream: Callable[[Submit], AsyncGenerator[Delta, None]],
        snapshot: Callable[[], CacheChange],
        meter: Meter,
        on_change: Callable[[], None],
    ) -> None:
        self.channel = channel
        self.load = LoadBook()
        # What the next Step will carry.
        self.cache_feed = CacheFeed()
        self._deltas: list[Delta] = []
        self._failures: list[Failure] = []
        self._receipts: list[int] = []
        self._sent_rates: Rates | None = None
        self._sent_state: tuple[Load, float, bool] | None = None
        self._open_stream = open_stream
        self._snapshot = snapshot
        self._meter = meter
        self._on_change = on_change
        # Those that are still wanted. A task's own count of cancellations is wrong after a TaskGroup in it has failed.
        self._streams: dict[int, asyncio.Task[None]] = {}

    def send_snapshot(self) -> None:
        self.cache_feed.add([self._snapshot()])
        self._on_change()

    def owe_heartbeat(self) -> None:
        self._sent_state = None

    def flush(self, foreign_load: Load, kv_usage: float, *, is_draining: bool) -> None:
        """Sends a Step, unless it would tell the frontend nothing that it must know now."""
        changes, state = self.cache_feed.take(), (foreign_load, kv_usage, is_draining)
        if not (self._deltas or self._failures or self._receipts or changes) and state == self._sent_state:
            return
        rates = self._meter.speed.rates
        step = Step(
            foreign_load=foreign_load,
            kv_usage=kv_usage,
            hits=self._meter.hits.hits,
            rates=None if rates is self._sent_rates else rates,
            draining=is_draining,
            deltas=self._deltas,
            failures=self._failures,
            receipts=self._receipts,
            cache_changes=changes,
            cache_sequence=self.cache_feed.sequence,
        )
        self._deltas, self._failures, self._receipts, self._sent_rates, self._sent_state = [], [], [], rates, state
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
            match await self.channel.receive():
                case Submit() as submit:
                    self._track(submit.stream_id, tasks.create_task(self._run(submit.unpacked())))
                case Cancel(stream_id):
                    if stream := self._streams.pop(stream_id, None):
                        stream.cancel()
                    # The frontend fills the place when it next hears from us.
                    self.owe_heartbeat()
                    self._on_change()
                case Resync():
                    self.send_snapshot()
                case Unreadable(stream_id, problem):
                    message = f"the worker cannot read this request ({problem}): it may be of an older release"
                    self._failures.append(Failure(stream_id, Fault.UNAVAILABLE, message))
                    self._on_change()
                case frame:
                    raise self.channel.unexpected(frame)

    def _track(self, stream_id: int, task: asyncio.Task[None]) -> None:
        self._streams[stream_id] = task
        task.add_done_callback(lambda _: self._streams.pop(stream_id, None))

    async def _run(self, submit: Submit) -> None:
        prompt_tokens = submit.request.prompt_tokens + len(submit.resumed_ids)
        booking = Booking(self.load, prompt_tokens=prompt_tokens, prefill_tokens=submit.prefill_tokens)
        self._on_change()
        try:
            if submit.wants_receipt:
                self._receipts.append(submit.stream_id)
                await asyncio.sleep(_RECEIPT_S)
            async with aclosing(self._open_stream(submit)) as deltas:
                async for delta in deltas:
                    if submit.stream_id not in self._streams:
                        # The engine swallowed the cancellation. Its early end must not pass for a whole answer.
                        return
                    self._meter.add(delta, booking, submit.request)
                    self._deltas.append(delta)
                    self._on_change()
        except EngineDiedError:
            # This ends the worker, and frontends then move its streams.
            self._streams.clear()
            raise
        except asyncio.CancelledError as error:
            if submit.stream_id not in self._streams:
                raise
            _log_failure(error)
            self._failures.append(Failure(submit.stream_id, Fault.ENGINE, "the engine failed: CancelledError"))
        except RequestError as error:
            if error.fault is Fault.ENGINE:
                _log_failure(error.__cause__ or error)
            self._failures.append(Failure(submit.stream_id, error.fault, str(error), error.param))
        except Exception as error:
            _log_failure(error)
            self._failures.append(Failure(submit.stream_id, Fault.ENGINE, f"the engine failed: {first_line(error)}"))
        finally:
            self._meter.close(booking)
            self._on_change()


def _log_failure(error: BaseException) -> None:
    """Without the exception's text, which can quote the prompt. The client gets that."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    _log.error("a request failed in the engine, with %s", type(error).__name__, extra={"frames": frames})
