"""Carries out the router's decisions for the workers of one model card, and moves streams off a lost worker."""

import time
from dataclasses import dataclass, field

from warmroute.frontend.backlog import Backlog
from warmroute.frontend.limits import Limits
from warmroute.frontend.losses import Fate, judge
from warmroute.frontend.relay import relay
from warmroute.frontend.stream import Stream
from warmroute.frontend.tally import Tally
from warmroute.protocol.channel import Channel
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import Fault, RequestError
from warmroute.protocol.frames import Cancel, Resync, Step, Submit
from warmroute.protocol.incidents import Incident, report
from warmroute.routing.placement import Placement
from warmroute.routing.policies import Picker
from warmroute.routing.prefix import Prefix
from warmroute.routing.router import Router
from warmroute.routing.workers import WorkerState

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
    def __init__(self, pick: Picker, limits: Limits, tally: Tally) -> None:
        self.router: Router[Stream] = Router(pick)
        self.backlog = Backlog(self.router, limits, tally.refuse)
        self.is_superseded = False
        self._limits = limits
        self._tally = tally
        self._links: dict[str, _Link] = {}
        self._dispatched_at = 0.0

    def attach(self, worker: WorkerState, channel: Channel) -> None:
        self.router.workers[worker.id] = worker
        self._links[worker.id] = _Link(channel)

    def detach(self, worker: WorkerState) -> None:
        """Its streams wait for the next `dispatch`."""
        streams = list(self._links[worker.id].streams.values())
        culprit = self.backlog.on_trial if self.backlog.on_trial in streams else None
        for stream in streams:
            self._unplace(stream)
        del self.router.workers[worker.id], self._links[worker.id]
        for stream in streams:
            fate = judge(
                stream,
                max_moves=self._limits.moves,
                was_leaving=worker.draining,
                is_anothers_fault=culprit not in (None, stream),
            )
            self._carry_out(fate, stream)

    def submit(self, stream: Stream, prefix: Prefix, priority: int, body_bytes: int) -> None:
        self.backlog.add(stream, prefix, priority, body_bytes)
        self.dispatch()

    def cancel(self, stream: Stream, *, has_client_left: bool) -> None:
        if has_client_left and (stream.placement or stream in self.backlog):
            self.backlog.note_end(stream, was_given_up=True)
        self._withdraw(stream)

    def fail_all(self, error: RequestError) -> None:
        for stream in [*self.backlog, *(each for link in self._links.values() for each in link.streams.values())]:
            self._withdraw(stream)
            stream.fail(error)

    def receive(self, worker: WorkerState, step: Step) -> None:
        now = time.monotonic()
        worker.apply(step, now)
        link = self._links[worker.id]
        # A stream is missing when its Cancel has crossed this frame.
        for stream_id in step.receipts:
            if stream := link.streams.get(stream_id):
                stream.awaits_receipt = False
        for delta in relay(step.deltas, link.streams, worker.load, self._tally.between_tokens_time, now):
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
            for stream in self.backlog:
                self.backlog.remove(stream)
                stream.fail(SupersededError())
        for stream, placement in self.backlog.place(self._dispatched_at):
            self._send(stream, placement)

    def _carry_out(self, fate: Fate, stream: Stream) -> None:
        stream.moves += 1
        self._tally.moves.inc()
        if fate is Fate.IS_A_KILLER:
            self._give_up(stream, f"{stream.losses} workers were lost on this request, which may be what ends them")
        elif fate is Fate.IS_CUT_SHORT:
            self._give_up(stream, "the worker was lost, and an answer of this kind cannot go on elsewhere: ask again")
        else:
            if fate is Fate.STARTS_OVER:
                stream.start_over()
                message = "request {request} starts over, since an answer of its kind cannot go on elsewhere"
                report(Incident.STREAM_RESTARTED, message, request=stream.client.request_id)
            elif fate is Fate.GOES_ON_ALONE:
                message = "request {request} was on two workers as they were lost: it goes on apart from the others"
                report(Incident.STREAM_ISOLATED, message, request=stream.client.request_id)
            self.backlog.put_back(stream, is_suspect=fate is Fate.GOES_ON_ALONE)

    def _give_up(self, stream: Stream, reason: str) -> None:
        report(
            Incident.STREAM_FAILED,
            "request {request} failed: {reason}",
            request=stream.client.request_id,
            reason=reason,
        )
        stream.fail(RequestError(reason, fault=Fault.UNAVAILABLE))

    def _deliver(self, stream: Stream, placement: Placement, delta: Delta, now: float) -> None:
        if delta.cached_tokens is not None:
            placement.check_hit(delta.cached_tokens)
        if tokens := len(delta.token_ids):
            if not placement.is_decoding:
                self.backlog.acquit(stream)
            placement.add_output(tokens)
            if stream.first_token_s is None:
                stream.first_token_s = now - stream.client.arrived_at
                self._tally.first_token_time.observe(stream.first_token_s)
            else:
                self._tally.between_tokens_time.observe((now - stream.last_output_at) / tokens)
            stream.last_output_at = now
        stream.add(delta)
        if delta.finish_reason:
            latency_s = now - stream.client.arrived_at
            first_token_s = stream.first_token_s or latency_s
            self.router.usual.add(len(stream.output_ids), first_token_s=first_token_s, latency_s=latency_s)
            self._unplace(stream)
            self.backlog.note_end(stream, was_given_up=False)
            self._tally.completed += 1
        elif stream.error:
            self._withdraw(stream)

    def _send(self, stream: Stream, placement: Placement) -> None:
        if stream.first_worker_id is None:
            stream.first_worker_id, stream.client.has_begun = placement.worker.id, True
            self._tally.queue_time.observe(time.monotonic() - stream.client.arrived_at)
        stream.placement, stream.placed_at = placement, self._dispatched_at
        link = self._links[placement.worker.id]
        link.streams[stream.id] = stream
        stream.awaits_receipt = stream.moves > 0
        submit = Submit(stream.id, stream.request, placement.prefill_tokens, stream.output_ids, stream.awaits_receipt)
        link.channel.send(submit.packed())

    def _withdraw(self, stream: Stream) -> None:
        if stream.placement:
            self._links[stream.placement.worker.id].channel.send(Cancel(stream.id))
            self._unplace(stream)
        self.backlog.remove(stream)

    def _unplace(self, stream: Stream) -> None:
        if placement := stream.placement:
            del self._links[placement.worker.id].streams[stream.id]
            placement.close()
            stream.placement = None
            self.backlog.acquit(stream)
