"""The scheduler of one group of workers. It queues sequences, starts them on workers, and moves them after a failure.

It does no I/O and reads no clock. A driver calls a method for each event, with the time, and then carries out what
`take_commands` yields. The frontend's `WorkerGroup` drives it over sockets, and `bench.simulator` in virtual time.
"""

import logging
import math
from collections import deque
from collections.abc import Iterator
from itertools import count, takewhile
from typing import NamedTuple

from warmroute.kv.hashing import Prefix
from warmroute.observability.incidents import Incident, report
from warmroute.observability.metrics import ModelMetrics
from warmroute.protocol.deltas import Delta
from warmroute.protocol.errors import ErrorCode, RequestError
from warmroute.protocol.frames import Cancel, Failure, Ping, Resync, Step, Submit
from warmroute.protocol.handoffs import Handoff
from warmroute.routing.handoffs import PoolChoice, plan_decode
from warmroute.routing.router import Plan, Router, RoutingPolicy
from warmroute.routing.workers import WorkerState, has_room_to_spare, spare_slots
from warmroute.scheduling.queue import (
    FRONT,
    OVERDUE_S,
    FairShares,
    LoadShedder,
    QueueEntry,
    QueueFullError,
    RequestQueue,
)
from warmroute.scheduling.recovery import (
    BannedRequests,
    RecoveryAction,
    SupersededError,
    WorkerLoss,
    WorkersFailedError,
    note_answer,
    report_set_aside,
)
from warmroute.scheduling.sequence import Attempt, Request, SequenceState
from warmroute.scheduling.settings import SchedulerSettings
from warmroute.scheduling.slots import SlotCheck, with_slot

_log = logging.getLogger(__name__)

# The head of the queue can change while no worker gains room. Trying it again on every frame would cost too much.
_RETRY_S = 0.05
# A waiting sequence lets shorter ones pass for this many times as long as its own prefill would take.
_YIELD_FACTOR = 100
# A frame has no room for the priority FRONT, so it carries the lowest that a client can have.
_MOST_URGENT = -(2**63)
# Another worker may well serve a request that has failed in one of these ways.
_RETRIED_ERRORS = (ErrorCode.ENGINE, ErrorCode.UNAVAILABLE, ErrorCode.QUEUE_FULL)


class SendFrame(NamedTuple):
    """The command to send a frame to a worker."""

    worker_id: str
    frame: Submit | Cancel | Resync | Ping


class NotifyOutput(NamedTuple):
    """The command to tell a request that the unread output of one of its sequences has changed."""

    sequence: SequenceState


class FailRequest(NamedTuple):
    """The command to end a request with an error."""

    request: Request
    error: Exception


Command = SendFrame | NotifyOutput | FailRequest


class RequestScheduler:
    """Owns a group's queue, and the attempts on each of its workers.

    A worker is chosen only once one has room, so a worker that joins late gets its share of the queue.
    """

    def __init__(self, policy: RoutingPolicy, settings: SchedulerSettings, metrics: ModelMetrics) -> None:
        self.router = Router(policy)
        self._shares = FairShares(metrics)
        self.queue = RequestQueue(self._shares)
        # By the worker's id, and then by the attempt's.
        self.attempts: dict[str, dict[int, Attempt]] = {}
        self.is_superseded = False
        self._settings = settings
        self._metrics = metrics
        self.commands: deque[Command] = deque()
        self._shedder = LoadShedder(settings.short_wait_s)
        self._banned = BannedRequests()
        # The sequences that may be what crashes workers. The first may run, and the queue holds back the others.
        self._suspects: list[SequenceState] = []
        # The attempts that wait for their blocks, each with the prefill worker that has those.
        self._transfers: dict[Attempt, WorkerState] = {}
        self._attempt_ids = count(1)
        self._scheduled_at = self._pinged_at = self._pushed_in_at = -math.inf
        self._announced_priorities: dict[str, int] = {}

    def take_commands(self) -> Iterator[Command]:
        """Yields the commands in order. A driver may pass in further events while it carries one out."""
        while self.commands:
            yield self.commands.popleft()

    # Events from requests.

    def submit(self, request: Request, now: float) -> None:
        """Queues the request's sequences, and starts those for which a worker has room. It raises if it is banned."""
        if self._banned.banned_until:
            for sequence in request.sequences:
                self._banned.check(sequence.token_request, now)
        previous = None
        for sequence in request.sequences:
            # The choices of one prompt share its token ids, so it is hashed once.
            if previous is None or not sequence.has_prompt_of(previous):
                prefix = sequence.prefix()
            previous = sequence
            self.queue.add(sequence, prefix, now, self._queue_delay_s)
            self.schedule(now)
        # Unless the queue has become more urgent, the next regular ping is soon enough.
        top = self.queue.top_priority(request.team)
        if top is not None and max(top, _MOST_URGENT) < self._announced_priorities.get(request.team, math.inf):
            self._ping_workers(now)

    def cancel(self, request: Request, *, has_client_left: bool) -> None:
        """Ends whatever is left of the request, in the queue and on workers."""
        if has_client_left and (running := next((each for each in request.sequences if each.attempt), None)):
            self._note_patience(running, was_given_up=True)
        for sequence in request.sequences:
            self._withdraw(sequence)

    def is_hopeless(self, request: Request, now: float) -> bool:
        """Whether a request that came now would wait for longer than its limit, or than its client's patience."""
        if not self.queue:
            return False
        running = max(1, sum(worker.load.streams for worker in self.router.workers.values()))
        depth = self.queue.count_ahead_of(request)
        return self._shedder.is_hopeless(request.caller_id, depth, running, self._settings.queue_wait_s, now)

    def expected_wait_s(self, request: Request, now: float) -> float:
        return self._shedder.expected_wait_s(self.queue.count_ahead_of(request), now)

    # Events from workers, and from the clock.

    def add_worker(self, worker: WorkerState) -> None:
        """Adds a worker. It gets sequences at the next `schedule`."""
        self.router.add_worker(worker)
        self.attempts[worker.id] = {}

    def remove_worker(self, worker: WorkerState, now: float) -> None:
        """Puts the sequences of a lost worker back in the queue. They start again at the next `schedule`."""
        attempts = list(self.attempts[worker.id].values())
        suspect = next((each.sequence for each in attempts if [each.sequence] == self._suspects[:1]), None)
        for attempt in attempts:
            self._end_attempt(attempt)
        del self.attempts[worker.id]
        self.router.remove_worker(worker)
        self._abandon_transfers([each for each, source in self._transfers.items() if source is worker], now)
        for attempt in attempts:
            self._recover(attempt, now, has_likelier_culprit=suspect not in (None, attempt.sequence))

    def receive(self, worker: WorkerState, step: Step, now: float) -> None:
        """Takes in one frame from a worker. An attempt that it names is unknown if a Cancel has crossed the frame."""
        worker.apply(step, now)
        if step.cache_changes:
            self.router.note_changes(step.cache_changes)
        for team in step.foreign_priorities:
            self._shares.note_seen(team, now)
        attempts = self.attempts[worker.id]
        for attempt_id in step.receipts:
            if attempt := attempts.get(attempt_id):
                attempt.note_receipt()
        for delta in step.deltas:
            if attempt := attempts.get(delta.stream_id):
                try:
                    self._add_output(attempt, delta, now)
                except Exception as error:
                    # A fault of ours ends one request, and not all that are on this worker.
                    self._fail(attempt.sequence, error)
        for failure in step.failures:
            if attempt := attempts.get(failure.stream_id):
                self._retry_or_fail(attempt, failure, now)
        if step.is_stalled:
            was_set_aside = worker.health.is_set_aside
            worker.health.set_aside(now)
            self._evacuate(worker, None if was_set_aside else "its engine has stalled", now)
        if worker.take_resync():
            self.commands.append(SendFrame(worker.id, Resync()))
        has_news = worker.settle(now) or step.failures or step.adapter_offers or step.slot_use
        if self.queue and (has_news or now - self._scheduled_at >= _RETRY_S):
            self.schedule(now)

    def note_pause(self, worker: WorkerState, now: float) -> None:
        """Notes that a worker's whole process has fallen silent for a while."""
        was_set_aside = worker.health.is_set_aside
        worker.health.note_pause(now)
        if worker.health.is_set_aside:
            self._evacuate(worker, None if was_set_aside else "it keeps falling silent", now)

    def set_superseded(self, is_superseded: bool) -> None:
        """Says whether this group has no worker to take requests while another group of its model has."""
        self.is_superseded = is_superseded

    def tick(self, now: float) -> None:
        """Ends the waits that have run out, and pings the workers. Call it a few times a second."""
        has_workers = bool(self.router.accepting_workers())
        for sequence, limit_s in self.queue.expired(now, self._settings, has_workers=has_workers):
            message = f"no worker had room within {limit_s:g} s: try again"
            self._fail(sequence, RequestError(message, code=ErrorCode.UNAVAILABLE))
        limit_s = self._settings.transfer_wait_s
        self._abandon_transfers([each for each in self._transfers if now - each.started_at > limit_s], now)
        self.router.update_rates(now)
        self._shares.charge_running(now)
        self._ping_workers(now)

    # From the queue to a worker.

    def schedule(self, now: float) -> None:
        """Starts waiting sequences for as long as workers have room."""
        self._scheduled_at = now
        self.router.update_rates(now)
        workers = self.router.workers.values()
        if self.is_superseded:
            for sequence in self.queue:
                self._fail(sequence, SupersededError())
        # A sequence that avoids some workers must not keep the sequences behind it from them.
        passed: set[SequenceState] = set()
        # Nor must a team that waits for its own, more urgent requests at another frontend hold up the other teams.
        passed_teams: set[str] = set()
        while (entry := self._head(now, passed, passed_teams)) and not self._must_leave_room(entry, now):
            team = entry.sequence.request.team
            if plan := self._plan(entry, now):
                self._start(entry, plan, now)
            elif entry.sequence.history.avoided_workers:
                passed.add(entry.sequence)
            elif len(self.queue.teams) > 1 and any(self._is_reserved(each, team) for each in workers):
                passed_teams.add(team)
            else:
                break
        if self.queue and self.router.accepting_workers():
            self._shed(now)

    def _head(self, now: float, passed: set[SequenceState], passed_teams: set[str]) -> QueueEntry | None:
        slots: SlotCheck | None = None

        def is_passed(entry: QueueEntry) -> bool:
            nonlocal slots
            if entry.prefix.adapter and (slots := slots or SlotCheck(self.router, now)).is_blocked(entry):
                return True
            return entry.sequence in passed

        return self.queue.head(now, is_passed, passed_teams) if self.queue else None

    def _must_leave_room(self, entry: QueueEntry, now: float) -> bool:
        """A team with a long queue leaves the last room to a team that has none, which then need not wait at all."""
        depth = self.queue.depth_of(entry.sequence.request.team)
        if depth == 1 or entry.priority == FRONT or not self._shares.expects_another_team(self.queue.teams, now):
            return False
        workers = [worker for worker in self.router.workers.values() if worker.is_serving]
        return bool(workers) and depth > spare_slots(workers) and not has_room_to_spare(workers)

    def _plan(self, entry: QueueEntry, now: float) -> Plan | None:
        few = [] if entry.sequence.history.avoided_workers else self.router.shortlist(entry.prefix)
        return (self._plan_among(few, entry, now) if few else None) or self._plan_among([], entry, now)

    def _plan_among(self, few: list[WorkerState], entry: QueueEntry, now: float) -> Plan | None:
        """With no `few`, it plans among all workers."""
        avoided, team = entry.sequence.history.avoided_workers, entry.sequence.request.team
        workers = self.router.candidates(entry.prefix, now, few, avoided=avoided, may_be_trial=entry.priority != FRONT)
        if entry.prefix.adapter:
            workers = with_slot(entry, workers, now)
        # Other frontends' urgent requests go first, but must not starve ours.
        if now - max(entry.queued_at, self._pushed_in_at) < OVERDUE_S:
            workers = [worker for worker in workers if not self._is_reserved(worker, team)]
        if self.router.has_pool:
            plan = PoolChoice(self.router, entry.prefix, workers, now).plan(may_hand_off=entry.sequence.may_hand_off)
        else:
            plan = self.router.plan(entry.prefix, workers, now)
        if plan and self._is_reserved(plan.worker, team):
            self._pushed_in_at = now
        if plan and _log.isEnabledFor(logging.DEBUG):
            costs = self.router.explain(entry.prefix, plan.worker, workers, now)
            facts = (plan.prompt_tokens, entry.priority, plan.worker.id, now - entry.queued_at, costs)
            _log.debug("%d tokens of priority %s go to %s after %.3f s: %s", *facts)
        return plan

    def _start(self, entry: QueueEntry, plan: Plan, now: float) -> None:
        sequence, request = entry.sequence, entry.sequence.request
        self.queue.serve(sequence)
        self._shedder.note_placed(now)
        if not sequence.has_begun:
            self._metrics.queue_time.observe(now - request.admitted_at)
            if entry.prefix.can_hit:
                sequence.note_forecast(self.router.forecast(plan))
        if plan.wanted_prefill_s:
            self._metrics.note_prefill_demand(plan.wanted_prefill_s)
        self._begin_attempt(sequence, plan, now, now - entry.queued_at)

    def _begin_attempt(
        self, sequence: SequenceState, plan: Plan, now: float, waited_s: float, handoff: Handoff | None = None
    ) -> Attempt:
        attempt = Attempt(next(self._attempt_ids), sequence, plan, now, waited_s)
        sequence.begin_attempt(attempt)
        self.attempts[plan.worker.id][attempt.id] = attempt
        self._shares.start(attempt, self.router.averages.output_tokens)
        plan.worker.settle(now)
        self.commands.append(SendFrame(plan.worker.id, attempt.submit_frame(handoff)))
        return attempt

    def _queue_delay_s(self, sequence: SequenceState, prefix: Prefix) -> float:
        """Short prefills go a little ahead of long ones, and a request's choices queue as if asked for in turn."""
        earlier_choices = 0 if sequence.has_begun else sequence.index
        return _YIELD_FACTOR * self.router.shortest_prefill_s(prefix) + earlier_choices * self.router.averages.latency_s

    def _is_reserved(self, worker: WorkerState, team: str) -> bool:
        """Whether the team's next slot there is for another frontend, where it has a more urgent request."""
        if team not in worker.foreign_priorities:
            return False
        top = self.queue.top_priority(team, worker.process_id)
        return top is not None and worker.foreign_priorities[team] < top

    def _shed(self, now: float) -> None:
        """Refuses the requests whose clients would give up before their answers came."""
        shedder = self._shedder
        shedder.note_queue(now)
        oldest = takewhile(lambda each: now - each[1] > shedder.least_patience_s, self.queue.unstarted.items())
        for request, queued_at in list(oldest):
            if now - queued_at > shedder.patience_s(request.caller_id):
                self.commands.append(FailRequest(request, QueueFullError(self.expected_wait_s(request, now))))
                self.cancel(request, has_client_left=False)

    def _ping_workers(self, now: float) -> None:
        """Tells the workers that this frontend is alive, and how urgent its queue is."""
        priorities = self._top_priorities()
        has_changed = priorities != self._announced_priorities
        if has_changed or now - self._pinged_at >= self._settings.ping_s:
            self._announced_priorities, self._pinged_at = priorities, now
            for worker_id, attempts in self.attempts.items():
                if has_changed or attempts or priorities:
                    its_priorities = self._top_priorities(self.router.workers[worker_id].process_id)
                    self.commands.append(SendFrame(worker_id, Ping(its_priorities)))

    def _top_priorities(self, worker_id: str | None = None) -> dict[str, int]:
        tops = {team: self.queue.top_priority(team, worker_id) for team in self.queue.teams}
        return {team: int(max(top, _MOST_URGENT)) for team, top in tops.items() if top is not None}

    # From a worker back to the request.

    def _add_output(self, attempt: Attempt, delta: Delta, now: float) -> None:
        sequence, history = attempt.sequence, attempt.sequence.history
        if delta.cached_tokens is not None:
            attempt.check_hit(delta.cached_tokens)
        if attempt.plan.is_prefill_only:
            self._hand_off(attempt, delta.details.handoff if delta.details else None, now)
            return
        if tokens := len(delta.token_ids):
            if not attempt.is_decoding:
                self._clear_suspicion(sequence)
                if self._transfers.pop(attempt, None):
                    self._metrics.handoffs.inc()
            attempt.add_output(tokens)
            if sequence.first_token_at is None:
                self._metrics.note_first_token(now, now - sequence.request.admitted_at)
            else:
                self._metrics.between_tokens_time.observe((now - sequence.last_token_at) / tokens)
        sequence.append(delta, now)
        if sequence.has_output or delta.details:
            self.commands.append(NotifyOutput(sequence))
        if history.failed_workers and (delta.finish_reason or len(sequence.output_ids) > history.failed_at_tokens):
            history.note_success(now)
        if delta.finish_reason:
            self._finish(attempt, now)

    def _finish(self, attempt: Attempt, now: float) -> None:
        sequence = attempt.sequence
        note_answer(attempt.worker, now)
        admitted_at = sequence.request.admitted_at
        first_token_s = (now if sequence.first_token_at is None else sequence.first_token_at) - admitted_at
        self.router.averages.add(len(sequence.output_ids), first_token_s=first_token_s, latency_s=now - admitted_at)
        self._metrics.note_completion()
        self._note_patience(sequence, was_given_up=False)
        self._end_attempt(attempt)

    def _note_patience(self, sequence: SequenceState, *, was_given_up: bool) -> None:
        """Only a request's first sequence to end counts, so that a client weighs the same however many it has."""
        request = sequence.request
        is_first = not any(each.finish_reason for each in request.sequences if each is not sequence)
        if is_first and sequence.attempt and not sequence.history.migrations:
            self._shedder.note_end(request.caller_id, sequence.attempt.waited_s, was_given_up=was_given_up)

    # From a prefill worker to a decode worker.

    def _hand_off(self, attempt: Attempt, handoff: Handoff | None, now: float) -> None:
        """The sequence has had its turn in the queue, so it goes straight on."""
        sequence, source = attempt.sequence, attempt.worker
        note_answer(source, now)
        attempt.add_output(0)
        self._end_attempt(attempt)
        if handoff and (plan := plan_decode(self.router, attempt.plan.prefix, source, now)):
            self._transfers[self._begin_attempt(sequence, plan, now, attempt.waited_s, handoff)] = source
        else:
            self._metrics.abandoned_handoffs.inc()
            self._requeue(sequence, now)

    def _abandon_transfers(self, attempts: list[Attempt], now: float) -> None:
        """These sequences start again at the next `schedule`, and are then served in one place."""
        for attempt in attempts:
            self._metrics.abandoned_handoffs.inc()
            self._withdraw(attempt.sequence)
            attempt.sequence.discard_output(forget_worker=True)
            self._requeue(attempt.sequence, now)

    # After a failure.

    def _recover(self, attempt: Attempt, now: float, *, has_likelier_culprit: bool) -> None:
        sequence, request_id = attempt.sequence, attempt.sequence.request.id
        loss = WorkerLoss(
            is_exempt=attempt.worker.draining or attempt.awaits_receipt,
            has_likelier_culprit=has_likelier_culprit,
            ran_s=sequence.last_token_at - attempt.started_at,
            made_progress=len(sequence.output_ids) > attempt.resumed_tokens,
            cannot_migrate=sequence.cannot_migrate,
            has_sent_output=sequence.read_tokens > 0,
        )
        self._metrics.migrations.inc()
        match sequence.history.decide_recovery(loss, self._settings):
            case RecoveryAction.RESUME:
                self._requeue(sequence, now)
            case RecoveryAction.RESUME_AS_SUSPECT:
                message = "request {request} was on two workers as they were lost: it goes on apart from the others"
                report(Incident.STREAM_ISOLATED, message, request=request_id)
                self._requeue(sequence, now, is_held=bool(self._suspects))
                self._suspects.append(sequence)
            case RecoveryAction.RESTART:
                message = "request {request} starts over, since an answer of its kind cannot go on elsewhere"
                report(Incident.STREAM_RESTARTED, message, request=request_id)
                sequence.discard_output()
                self.commands.append(NotifyOutput(sequence))
                self._requeue(sequence, now)
            case RecoveryAction.BAN:
                self._banned.add(sequence.token_request, now)
                reason = f"{sequence.history.migrations} workers were lost on this request, which may be what ends them"
                self._give_up(sequence, reason, is_final=True)
            case RecoveryAction.FAIL:
                reason = "the worker was lost, and an answer of this kind cannot go on elsewhere: ask again"
                self._give_up(sequence, reason, is_final=False)

    def _give_up(self, sequence: SequenceState, reason: str, *, is_final: bool) -> None:
        report(Incident.STREAM_FAILED, "request {request} failed: {reason}", request=sequence.request.id, reason=reason)
        self._fail(sequence, RequestError(reason, code=ErrorCode.UNAVAILABLE, is_final=is_final))

    def _retry_or_fail(self, attempt: Attempt, failure: Failure, now: float) -> None:
        sequence, worker = attempt.sequence, attempt.worker
        self._end_attempt(attempt)
        if (adapter := sequence.token_request.adapter) and adapter not in worker.adapters.versions:
            # The worker has withdrawn its offer in the same frame, so this is no fault of its engine.
            if not sequence.output_ids:
                sequence.discard_output(forget_worker=True)
            self._requeue(sequence, now)
            return
        if failure.code not in _RETRIED_ERRORS:
            self._fail(sequence, RequestError(failure.message, code=failure.code, param=failure.param))
            return
        worker.note_engine_failure()
        sequence.history.note_failure(worker, len(sequence.output_ids))
        if self._can_leave(sequence, worker):
            self._metrics.retries.inc()
            self._leave(sequence, worker, now)
        else:
            self._fail(sequence, WorkersFailedError(failure, sequence.history.failed_workers))

    def _evacuate(self, worker: WorkerState, reason: str | None, now: float) -> None:
        """Moves what can be moved off a worker that is set aside. It has a `reason` unless it already was."""
        if reason:
            report_set_aside(worker, reason)
        for attempt in list(self.attempts[worker.id].values()):
            if self._can_leave(attempt.sequence, worker):
                self._withdraw(attempt.sequence)
                self._metrics.migrations.inc()
                self._leave(attempt.sequence, worker, now)
        self.schedule(now)

    def _can_leave(self, sequence: SequenceState, worker: WorkerState) -> bool:
        """Whether the sequence could go on elsewhere, and a healthy worker is left that it has not tried."""
        tried = (*sequence.history.avoided_workers, worker.process_id)
        if len(tried) > self._settings.max_migrations or (sequence.cannot_migrate and sequence.read_tokens):
            return False
        return any(
            not (other.health.is_set_aside or other.process_id in tried) for other in self.router.accepting_workers()
        )

    def _leave(self, sequence: SequenceState, worker: WorkerState, now: float) -> None:
        sequence.history.avoid(worker)
        if sequence.cannot_migrate or not sequence.output_ids:
            sequence.discard_output(forget_worker=True)
            self.commands.append(NotifyOutput(sequence))
        self._requeue(sequence, now)

    def _requeue(self, sequence: SequenceState, now: float, *, is_held: bool = False) -> None:
        self.queue.add(sequence, sequence.prefix(), now, self._queue_delay_s, at_front=True, is_held=is_held)

    def _clear_suspicion(self, sequence: SequenceState) -> None:
        """Lets the next suspect run, once this one has made a token or has left its worker."""
        if sequence in self._suspects:
            was_running = self._suspects[0] is sequence
            self._suspects.remove(sequence)
            if was_running and self._suspects:
                self.queue.release(self._suspects[0])

    def _fail(self, sequence: SequenceState, error: Exception) -> None:
        self._withdraw(sequence)
        self.commands.append(FailRequest(sequence.request, error))

    def _withdraw(self, sequence: SequenceState) -> None:
        """Takes a sequence off its worker, or out of the queue."""
        if attempt := sequence.attempt:
            self.commands.append(SendFrame(attempt.worker.id, Cancel(attempt.id)))
            self._end_attempt(attempt)
        else:
            self.queue.remove(sequence)
            self._clear_suspicion(sequence)

    def _end_attempt(self, attempt: Attempt) -> None:
        del self.attempts[attempt.worker.id][attempt.id]
        self._transfers.pop(attempt, None)
        self._shares.end(attempt)
        if attempt.is_decoding:
            self.router.remember_prompt(attempt.plan)
        attempt.sequence.end_attempt()
        self._clear_suspicion(attempt.sequence)
