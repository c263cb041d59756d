"""The models that a frontend serves: from a name to a model, and from a model to a group of workers.

A model normally has one group, and has two during a rollout. Token ids mean the same on all workers of a group and on
no others, so a request is tokenized only once its group is chosen. Until then it waits here, and afterwards in that
group's queue. The model's limits on waiting cover both.
"""

import asyncio
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import chain

from warmroute.frontend.adapters import ModelAdapters
from warmroute.frontend.preprocess.encoder import PromptEncoder
from warmroute.frontend.relay import Relay
from warmroute.frontend.settings import FrontendSettings
from warmroute.observability.metrics import FrontendMetrics, ModelMetrics
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.channel import Channel
from warmroute.protocol.errors import ErrorCode, RequestError
from warmroute.protocol.frames import Step, WantAdapters
from warmroute.routing.router import make_policy
from warmroute.routing.workers import WorkerState
from warmroute.scheduling.queue import QueueFullError
from warmroute.scheduling.recovery import SupersededError
from warmroute.scheduling.scheduler import NotifyOutput, RequestScheduler, SendFrame
from warmroute.scheduling.sequence import Request
from warmroute.spec.models import Policy

# Requests with many choices or a large body may fill only this share of the queue, so that others still get in.
_SHARE_FOR_LARGE = 0.8
_FEW_CHOICES = 8
_SMALL_BODY_BYTES = 1 << 20
# With no worker there is no pace to go by, and a model takes at least this long to load.
_COLD_RETRY_AFTER_S = 30
_LISTED_NAMES = 20


class WorkerGroup:
    """The workers that share a model card, with their tokenizer and their scheduler.

    It is the scheduler's driver: it passes on each event with the time, and carries out the commands that result.
    """

    def __init__(
        self, encoder: PromptEncoder, policy: Policy, settings: FrontendSettings, metrics: ModelMetrics
    ) -> None:
        self.encoder = encoder
        self.scheduler = RequestScheduler(make_policy(policy, random.Random()), settings, metrics)
        self.router = self.scheduler.router
        self.relay = Relay(metrics.between_tokens_time)
        # False once the engine has refused a seed that the frontend had picked.
        self.takes_seeds = True
        self._channels: dict[str, Channel] = {}
        self._sent_adapters: dict[str, WantAdapters] = {}
        self._is_carrying_out = False

    def submit(self, request: Request) -> None:
        self.scheduler.submit(request, time.monotonic())
        self._carry_out_commands()

    def cancel(self, request: Request, *, has_client_left: bool) -> None:
        self.scheduler.cancel(request, has_client_left=has_client_left)
        self._carry_out_commands()

    def add_worker(self, worker: WorkerState, channel: Channel) -> None:
        self._channels[worker.id] = channel
        self.scheduler.add_worker(worker)

    def remove_worker(self, worker: WorkerState) -> None:
        self.scheduler.remove_worker(worker, time.monotonic())
        self._carry_out_commands()
        del self._channels[worker.id]
        self._sent_adapters.pop(worker.id, None)

    def receive(self, worker: WorkerState, step: Step) -> None:
        """Offers the frame's deltas to the relay, and gives the scheduler the rest of the frame."""
        now = time.monotonic()
        step.deltas[:] = self.relay.forward(step.deltas, self.scheduler.attempts[worker.id], worker.load, now)
        self.scheduler.receive(worker, step, now)
        if self.scheduler.commands:
            self._carry_out_commands()

    def want_adapters(self, frame: WantAdapters) -> None:
        """Sends the frame to each worker that has not had it."""
        for worker in self.router.workers.values():
            if self._sent_adapters.get(worker.id) is not frame:
                self._sent_adapters[worker.id] = frame
                worker.adapters.expect(each.source for each in frame.wanted)
                self._channels[worker.id].send(frame)

    def note_pause(self, worker: WorkerState) -> None:
        self.scheduler.note_pause(worker, time.monotonic())
        self._carry_out_commands()

    def note_seed_refused(self) -> None:
        self.takes_seeds = False

    def reschedule(self, *, is_superseded: bool) -> None:
        self.scheduler.set_superseded(is_superseded)
        self.scheduler.schedule(time.monotonic())
        self._carry_out_commands()

    def tick(self) -> None:
        self.scheduler.tick(time.monotonic())
        self._carry_out_commands()

    def _carry_out_commands(self) -> None:
        # A request that fails cancels its sequences, which comes back here. The outer call takes those commands too.
        if self._is_carrying_out:
            return
        self._is_carrying_out = True
        try:
            for command in self.scheduler.take_commands():
                if isinstance(command, SendFrame):
                    self._channels[command.worker_id].send(command.frame)
                elif isinstance(command, NotifyOutput):
                    command.sequence.request.note_output(command.sequence)
                else:
                    command.request.fail(command.error)
        finally:
            self._is_carrying_out = False


class ServedModel:
    """A model that clients can ask for. It admits or refuses each request, and chooses its group."""

    def __init__(self, name: str, policy: Policy, settings: FrontendSettings, metrics: ModelMetrics) -> None:
        self.name = name
        self.created = int(time.time())
        self.metrics = metrics
        # By the digest of their model card.
        self.groups: dict[str, WorkerGroup] = {}
        self.open_requests: set[Request] = set()
        self.adapters = ModelAdapters(self.workers)
        self._has_had_adapters = False
        self._policy: Policy = policy
        self._settings = settings
        # The requests that wait for a first worker or are being tokenized, in the order in which they came.
        self._untokenized: dict[Request, None] = {}
        self._untokenized_choices = self._untokenized_bytes = 0
        self._has_workers = asyncio.Event()
        self._final_error: RequestError | None = None

    def workers(self) -> list[WorkerState]:
        return [worker for group in self.groups.values() for worker in group.router.workers.values()]

    @property
    def has_workers(self) -> bool:
        return self._has_workers.is_set()

    def context_tokens(self) -> int | None:
        return min((group.encoder.card.context_tokens for group in self.groups.values()), default=None)

    def queue_depth(self) -> int:
        return self._untokenized_choices + sum(len(group.scheduler.queue) for group in self.groups.values())

    def queue_depth_by_team(self) -> Counter[str]:
        depths = Counter[str]()
        for request in self._untokenized:
            depths[request.team] += request.choices
        for queue in (group.scheduler.queue for group in self.groups.values()):
            depths.update({team: queue.depth_of(team) for team in queue.teams})
        return depths

    def queue_bytes(self) -> int:
        return self._untokenized_bytes + sum(group.scheduler.queue.body_bytes for group in self.groups.values())

    def admit(self, request: Request) -> None:
        """Raises unless the request may wait. Other requests can be refused to make room for it."""
        if request.choices > self._settings.choices:
            message = f"prompts times n is {request.choices}: one request can have {self._settings.choices}"
            raise RequestError(message, param="n")
        if self._final_error:
            raise self._final_error
        self.metrics.note_arrival(request.choices)
        now, schedulers = time.monotonic(), self._live_schedulers()
        is_hopeless = schedulers and all(each.is_hopeless(request, now) for each in schedulers)
        # Once one choice has begun, the others can no longer give way to another team.
        has_too_many = request.team and request.choices > 1 and self._holds_half_of_the_queue(request)
        if is_hopeless or has_too_many or not self._make_room(request):
            raise self._queue_full(request)
        self.open_requests.add(request)

    def release(self, request: Request) -> None:
        """Forgets a request that has no more use for a worker."""
        self.open_requests.discard(request)
        self._stop_counting_as_untokenized(request)

    @contextmanager
    def counting_as_untokenized(self, request: Request) -> Iterator[None]:
        """Counts the request as queued before it is in a group's queue."""
        self._untokenized[request] = None
        self._untokenized_choices += request.choices
        self._untokenized_bytes += request.body_bytes
        try:
            yield
        finally:
            self._stop_counting_as_untokenized(request)

    async def choose_group(
        self, avoided: WorkerGroup | None = None, adapter: AdapterSource | None = None
    ) -> tuple[WorkerGroup, str]:
        """Waits for a worker that can serve the request, and returns its group with the adapter's version.

        During a rollout, each group gets a share of the requests by its workers.
        """
        version = await self.adapters.wait_for_version(adapter, self._settings.cold_start_wait_s) if adapter else ""
        if not self.has_workers:
            await self._wait_for_worker()
        groups = list(self.groups.values())
        if len(groups) == 1:
            return groups[0], version
        now = time.monotonic()
        accepting = [
            (group, worker.health)
            for group in groups
            for worker in group.router.accepting_workers()
            if not version or version in worker.adapters.versions
        ]
        usable = [
            group
            for group, health in accepting
            if group is not avoided and (not health.is_set_aside or health.is_due_for_trial(now))
        ]
        return random.choice(usable) if usable else random.choice(accepting)[0], version

    def set_adapters(self, sources: Sequence[AdapterSource]) -> None:
        self.adapters.replace(sources)
        self._has_had_adapters |= bool(sources)

    def tick(self) -> None:
        for group in list(self.groups.values()):
            if self._has_had_adapters:
                group.want_adapters(self.adapters.wanted(self._adapters_in_use))
                self._end_requests_for_lost_versions(group)
            group.tick()

    def has_other_group(self, group: WorkerGroup | None) -> bool:
        """Whether another group has a worker that serves."""
        others = [each for each in self.groups.values() if each is not group]
        return any(worker.is_serving for other in others for worker in other.router.workers.values())

    def ensure_group(self, digest: str, encoder: PromptEncoder) -> WorkerGroup:
        if digest not in self.groups:
            self.groups[digest] = WorkerGroup(encoder, self._policy, self._settings, self.metrics)
        return self.groups[digest]

    def workers_changed(self) -> None:
        """Call this after a worker has come or gone, or has begun or ceased to take requests."""
        live = {digest for digest, group in self.groups.items() if group.router.accepting_workers()}
        if live:
            self._has_workers.set()
        else:
            self._has_workers.clear()
        self.adapters.note_offers()
        for digest, group in list(self.groups.items()):
            is_superseded = bool(live) and digest not in live
            group.reschedule(is_superseded=is_superseded)
            if is_superseded and not group.router.workers:
                del self.groups[digest]

    def fail_all(self, error: RequestError) -> int:
        """Fails the requests that are not fully answered, and all that are still to come. Counts the former."""
        self._final_error = error
        cut_off = [
            request
            for request in self.open_requests
            if not (request.sequences and all(sequence.finish_reason for sequence in request.sequences))
        ]
        for request in cut_off:
            request.fail(error)
        return len(cut_off)

    async def _wait_for_worker(self) -> None:
        limit_s = self._settings.cold_start_wait_s
        try:
            async with asyncio.timeout(limit_s):
                while not self._has_workers.is_set():
                    await self._has_workers.wait()
        except TimeoutError:
            message = f"no worker for {self.name} came up within {limit_s:g} s: check their logs"
            raise RequestError(message, code=ErrorCode.UNAVAILABLE) from None

    def _adapters_in_use(self) -> list[AdapterSource]:
        return [request.adapter for request in self.open_requests if request.adapter]

    def _end_requests_for_lost_versions(self, group: WorkerGroup) -> None:
        """An adapter's files can change while a sequence waits. It must not go on with other weights."""
        is_gone = cache(partial(self.adapters.is_gone, workers=group.router.accepting_workers()))
        for sequence in group.scheduler.queue:
            if (source := sequence.request.adapter) and is_gone(source, sequence.token_request.adapter):
                sequence.request.fail(SupersededError(f"the files of the adapter {source.name} have changed"))

    def _holds_half_of_the_queue(self, request: Request) -> bool:
        own = self.queue_depth_by_team()[request.team]
        return own > 0 and own + request.choices > self._settings.queue_depth / 2

    def _make_room(self, request: Request) -> bool:
        """Refuses as few other requests as it takes. If even all of them would not do, it refuses none."""
        depth, queue_bytes, refused = self.queue_depth(), self.queue_bytes(), []
        others = self._could_give_way(request)
        while not self._fits(request, depth, queue_bytes):
            if (other := next(others, None)) is None:
                return False
            depth, queue_bytes = depth - other.choices, queue_bytes - other.body_bytes
            refused.append(other)
        for other in refused:
            self._stop_counting_as_untokenized(other)
            other.fail(self._queue_full(other))
        return True

    def _fits(self, request: Request, depth: int, queue_bytes: int) -> bool:
        depth_share = _SHARE_FOR_LARGE if request.choices > _FEW_CHOICES else 1
        bytes_share = _SHARE_FOR_LARGE if request.body_bytes > _SMALL_BODY_BYTES else 1
        # However the queue's size is set, a request within the limits fits an empty one.
        return not depth or (
            depth + request.choices <= self._settings.queue_depth * depth_share
            and queue_bytes + request.body_bytes <= self._settings.queue_bytes * bytes_share
        )

    def _could_give_way(self, request: Request) -> Iterator[Request]:
        """Yields first the requests that wait for an adapter to be fetched, unless this one would too.

        Then come those of teams that hold more of the queue, and then its own team's less urgent ones.
        """
        is_stuck = cache(lambda adapter: bool(adapter) and self.has_workers and not self.adapters.version_of(adapter))
        stuck = (
            {} if is_stuck(request.adapter) else {each: None for each in self._untokenized if is_stuck(each.adapter)}
        )
        yield from reversed(stuck)
        by_team: dict[str, list[Request]] = defaultdict(list)
        for other in chain(self._untokenized, *(group.scheduler.queue.unstarted for group in self.groups.values())):
            if other not in stuck:
                by_team[other.team].append(other)
        own = by_team.pop(request.team, [])
        own_part = self._part_of_queue([*own, request])
        parts = {team: self._part_of_queue(requests) for team, requests in by_team.items()}
        in_turn = {team: _least_urgent_first(requests) for team, requests in by_team.items()}
        while parts and parts[team := max(parts, key=parts.__getitem__)] > own_part:
            if (last := next(in_turn[team], None)) is None:
                break
            parts[team] -= self._part_of_queue([last])
            yield last
        yield from _least_urgent_first([other for other in own if other.priority > request.priority])

    def _part_of_queue(self, requests: Sequence[Request]) -> float:
        """How much of the queue's places and bytes these requests of one team take, for the team's weight."""
        places = sum([request.choices for request in requests]) / self._settings.queue_depth
        size = sum([request.body_bytes for request in requests]) / self._settings.queue_bytes
        return (places + size) / requests[-1].weight

    def _stop_counting_as_untokenized(self, request: Request) -> None:
        if request in self._untokenized:
            del self._untokenized[request]
            self._untokenized_choices -= request.choices
            self._untokenized_bytes -= request.body_bytes

    def _live_schedulers(self) -> list[RequestScheduler]:
        return [group.scheduler for group in self.groups.values() if group.router.accepting_workers()]

    def _queue_full(self, request: Request) -> QueueFullError:
        waits_s = [each.expected_wait_s(request, time.monotonic()) for each in self._live_schedulers()]
        return QueueFullError(min(waits_s, default=_COLD_RETRY_AFTER_S))


def _least_urgent_first(requests: Sequence[Request]) -> Iterator[Request]:
    """Of equals, the one that came last comes first."""
    yield from sorted(requests, key=lambda request: (request.priority, request.admitted_at), reverse=True)


class ModelRegistry:
    """Maps the names that clients use to models. Iterating over it gives each model once."""

    def __init__(self, policy: Policy, settings: FrontendSettings, metrics: FrontendMetrics) -> None:
        # Each model's own name, and its aliases.
        self.names: dict[str, ServedModel] = {}
        self._models: dict[str, ServedModel] = {}
        self._policy: Policy = policy
        self._settings = settings
        self._metrics = metrics

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models.values())

    def add(self, name: str, aliases: Sequence[str] = ()) -> ServedModel:
        """Adds a model unless it is known. It outlasts its workers, so that its requests wait for the next ones."""
        if name not in self._models:
            model = ServedModel(name, self._policy, self._settings, ModelMetrics(self._metrics, name))
            self._models[name] = self.names[name] = model
        for alias in aliases:
            self.names.setdefault(alias, self._models[name])
        return self._models[name]

    def remove(self, model: ServedModel) -> None:
        """Fails its requests too, as if they had come a moment later."""
        del self._models[model.name]
        self.names = {name: each for name, each in self.names.items() if each is not model}
        message = f"the model {model.name} is no longer served: use {' or '.join(sorted(self.names))}"
        model.fail_all(RequestError(message, code=ErrorCode.UNKNOWN_MODEL, param="model"))

    def listed(self) -> dict[str, tuple[ServedModel, AdapterSource | None]]:
        """Every name that a client can use, those of adapters among them."""
        adapters = {name: (model, source) for model in self for name, source in model.adapters.sources.items()}
        return {name: (model, None) for name, model in self.names.items()} | {
            name: found for name, found in adapters.items() if name not in self.names
        }

    def find(self, name: str | None) -> tuple[ServedModel, AdapterSource | None]:
        """A client can leave the name out where only one model is served."""
        if not name and len(self._models) == 1:
            (name,) = self._models
        if name and name in self.names:
            return self.names[name], None
        for model in self:
            if source := model.adapters.sources.get(name or ""):
                return model, source
        listed = self.listed()
        # openai-agents puts the name from its environment into lower case.
        if name and len(alike := {found for each, found in listed.items() if each.lower() == name.lower()}) == 1:
            return alike.pop()
        names = sorted([*listed][:_LISTED_NAMES]) + ["another of /v1/models"] * (len(listed) > _LISTED_NAMES)
        served = f"use {' or '.join(names)}" if names else "no worker has registered yet"
        if not name:
            raise RequestError(f"model is missing: {served}", param="model")
        raise RequestError(f"there is no model {name[:200]!r}: {served}", code=ErrorCode.UNKNOWN_MODEL, param="model")
