"""Carries out the router's decisions for the workers of one model card, and moves streams off a lost worker."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from warmroute.frontend.limits import Limits
from warmroute.frontend.stream import Stream
from warmroute.frontend.timings import Timings
from warmroute.protocol.channel import Channel
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import Fault, RequestError
from warmroute.protocol.frames import Cancel, Resync, Step, Submit
from warmroute.routing.policies import Picker
from warmroute.routing.router import Placement, Router
from warmroute.routing.workers import Prefix, WorkerState

_log = logging.getLogger(__name__)
# The head of the queue can change while no worker gains room. Trying it on every frame would cost too much.
_RETRY_S = 0.05


class SupersededError(RequestError):
    """No worker with this card is left, but one with another is. A request that has sent nothing can start again."""

    def __init__(self) -> None:
        message = "the worker was lost, and those left run another revision of the model: send the request again"
        super().__init__(message, fault=Fault.UNAVAILABLE)


@dataclass
class _Link:
    channel: Channel
    streams: dict[int, Stream] = field(default_factory=dict)


class Dispatcher:
    def __init__(
        self, model_name: str, pick: Picker, limits: Limits, timings: Timings, on_finish: Callable[[], None]
    ) -> None:
        self.router: Router[Stream] = Router(pick)
        self.is_superseded = False
        # The bodies of the requests in the queue.
        self.queued_bytes = 0
        self._queued_bytes: dict[Stream, int] = {}
        self._on_finish = on_finish
        self._limits = limits
        self._links: dict[str, _Link] = {}
        self._dispatched_at = 0.0
        self._queue_time = timings.queue.labels(model_name)
        self._first_token_time = timings.first_token.labels(model_name)
        self._between_tokens_time = timings.between_tokens.labels(model_name)
        self._moves = timings.moves.labels(model_name)

    def attach(self, worker: WorkerState, channel: Channel) -> None:
        self.router.workers[worker.id] = worker
        self._links[worker.id] = _Link(channel)

    def detach(self, worker: WorkerState) -> None:
        streams = list(self._links[worker.id].streams.values())
        for stream in streams:
            self._unplace(stream)
        del self.router.workers[worker.id], self._links[worker.id]
        if streams:
            _log.warning("lost worker %s: moving its %d streams", worker.id, len(streams))
        for stream in streams:
            stream.moves += 1
            self._moves.inc()
            if stream.moves > self._limits.moves:
                stream.fail(RequestError(f"{stream.moves} workers were lost on this request", fault=Fault.UNAVAILABLE))
            elif stream.is_pinned and stream.taken_tokens:
                message = "the worker was lost, and a constrained answer cannot go on elsewhere: send the request again"
                stream.fail(RequestError(message, fault=Fault.UNAVAILABLE))
            else:
                if stream.is_pinned:
                    stream.start_over()
                self._queue(stream, stream.prefix(), priority=-math.inf)

    def submit(self, stream: Stream, prefix: Prefix, priority: int, body_bytes: int) -> None:
        self._queued_bytes[stream] = body_bytes
        self.queued_bytes += body_bytes
        self._queue(stream, prefix, priority)
        self.dispatch()

    def cancel(self, stream: Stream) -> None:
        if stream.placement:
            self._links[stream.placement.worker.id].channel.send(Cancel(stream.id))
            self._unplace(stream)
        self._dequeue(stream)

    def receive(self, worker: WorkerState, step: Step) -> None:
        now = time.monotonic()
        worker.apply(step, now)
        link = self._links[worker.id]
        # A stream is missing when its Cancel has crossed this frame.
        for delta in step.deltas:
            if (stream := link.streams.get(delta.stream_id)) and stream.placement:
                self._deliver(stream, stream.placement, delta, now)
        for failure in step.failures:
            if stream := link.streams.get(failure.stream_id):
                self._unplace(stream)
                stream.fail(RequestError(failure.message, fault=failure.fault, param=failure.param))
        if worker.take_resync():
            link.channel.send(Resync())
        if worker.settle(now) or now - self._dispatched_at >= _RETRY_S:
            self.dispatch()

    def dispatch(self) -> None:
        self._dispatched_at = time.monotonic()
        if self.is_superseded:
            for stream in list(self.router.queue):
                self._dequeue(stream)
                stream.fail(SupersededError())
        for stream, placement in self.router.place(self._dispatched_at):
            self._dequeue(stream)
            self._send(stream, placement)

    def _deliver(self, stream: Stream, placement: Placement, delta: Delta, now: float) -> None:
        if delta.cached_tokens is not None:
            placement.check_hit(delta.cached_tokens)
        if tokens := len(delta.token_ids):
            placement.add_output(tokens)
            if stream.last_output_at is None:
                stream.first_token_s = now - stream.arrived_at
                self._first_token_time.observe(stream.first_token_s)
            else:
                self._between_tokens_time.observe((now - stream.last_output_at) / tokens)
            stream.last_output_at = now
        stream.add(delta)
        if delta.finish_reason:
            latency_s = now - stream.arrived_at
            first_token_s = stream.first_token_s or latency_s
            self.router.usual.add(len(stream.output_ids), first_token_s=first_token_s, latency_s=latency_s)
            self._unplace(stream)
            self._on_finish()

    def _send(self, stream: Stream, placement: Placement) -> None:
        if stream.first_worker_id is None:
            stream.first_worker_id = placement.worker.id
            self._queue_time.observe(time.monotonic() - stream.arrived_at)
        stream.placement = placement
        link = self._links[placement.worker.id]
        link.streams[stream.id] = stream
        link.channel.send(Submit(stream.id, stream.request, placement.prefill_tokens, stream.output_ids))

    def _queue(self, stream: Stream, prefix: Prefix, priority: float) -> None:
        self.router.submit(stream, prefix, time.monotonic(), priority=priority)
        self._expire_in(stream, self._limits.queue_wait_s, waited_s=0)

    def _expire_in(self, stream: Stream, delay_s: float, *, waited_s: float) -> None:
        stream.wait_timer = asyncio.get_running_loop().call_later(delay_s, self._expire, stream, waited_s + delay_s)

    def _expire(self, stream: Stream, waited_s: float) -> None:
        if not self.router.accepting() and waited_s < self._limits.cold_start_wait_s:
            self._expire_in(stream, self._limits.cold_start_wait_s - waited_s, waited_s=waited_s)
            return
        self._dequeue(stream)
        stream.fail(RequestError(f"no worker had room within {waited_s:g} s: try again", fault=Fault.UNAVAILABLE))

    def _dequeue(self, stream: Stream) -> None:
        self.router.queue.remove(stream)
        self.queued_bytes -= self._queued_bytes.pop(stream, 0)
        if stream.wait_timer:
            stream.wait_timer.cancel()
            stream.wait_timer = None

    def _unplace(self, stream: Stream) -> None:
        if placement := stream.placement:
            del self._links[placement.worker.id].streams[stream.id]
            placement.close()
            stream.placement = None
