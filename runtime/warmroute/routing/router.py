"""The queue in front of workers that serve the same model, and the placing of its requests."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Generic

from warmroute.routing.admission import has_room
from warmroute.routing.calibration import calibrate
from warmroute.routing.cost import cost_s
from warmroute.routing.placement import Placement
from warmroute.routing.policies import Picker
from warmroute.routing.prefix import Prefix
from warmroute.routing.usual import UsualAnswer
from warmroute.routing.waiting import Entry, Ticket, WaitingLine
from warmroute.routing.workers import WorkerState

_log = logging.getLogger(__name__)
_CALIBRATION_S = 0.5
_EXPLAINED_WORKERS = 16
# A waiting request lets shorter ones pass for this many times as long as its own prefill would take.
_YIELD_FACTOR = 100


class Router(Generic[Ticket]):
    """The worker is chosen only when one has room, so late workers share a backlog."""

    def __init__(self, pick: Picker) -> None:
        self._pick = pick
        self.workers: dict[str, WorkerState] = {}
        self.queue: WaitingLine[Ticket] = WaitingLine()
        self.usual = UsualAnswer()
        self._calibrated_at = -math.inf

    def submit(self, ticket: Ticket, prefix: Prefix, now: float, *, priority: float = 0) -> None:
        """Lower priorities go first."""
        # Most requests are alone in the queue, and so need not be sized until another comes.
        if len(self.queue) == 1:
            alone = self.queue.head(now)
            alone.due_at = alone.arrived_at + self._yields_s(alone.prefix)
        yields_s = self._yields_s(prefix) if self.queue else 0
        self.queue.add(ticket, prefix, now, priority=priority, yields_s=yields_s)

    def accepting(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.is_accepting]

    def place(self, now: float) -> Iterator[tuple[Ticket, Placement]]:
        """Takes requests off the queue for as long as there is room."""
        if now - self._calibrated_at >= _CALIBRATION_S:
            self._calibrated_at = now
            calibrate(self.workers.values(), now)
        while self.queue and (workers := self.accepting()):
            entry = self.queue.head(now)
            worker = self._pick(entry.prefix, workers, now, self.usual)
            if worker is None:
                return
            if _log.isEnabledFor(logging.DEBUG):
                _log.debug("%s", self._explain(entry, worker, workers, now))
            self.queue.serve(entry.ticket)
            placement = Placement(worker, entry.prefix)
            worker.settle(now)
            yield entry.ticket, placement

    def _yields_s(self, prefix: Prefix) -> float:
        workers = list(self.workers.values())
        news = prefix.new_tokens(workers)
        prefills_s = [worker.rates.prefill_token_s * new for worker, new in zip(workers, news, strict=True)]
        return _YIELD_FACTOR * min(prefills_s, default=0)

    def _explain(self, entry: Entry[Ticket], chosen: WorkerState, workers: Sequence[WorkerState], now: float) -> str:
        tokens, candidates = entry.prefix.tokens, []
        for worker, new in zip(workers, entry.prefix.new_tokens(workers), strict=True):
            cost = cost_s(worker, tokens, new, now, self.usual)
            load = f"streams={worker.load.streams} owed={worker.load.queued_prefill_tokens}"
            notes = " full" * (not has_room(worker, new)) + " distrusted" * (not worker.audit.is_trusted)
            text = f"{worker.id} cost={cost:.3f}s overlap={tokens - new} {load}{notes}"
            candidates.append((worker is not chosen, cost, text))
        head = f"{tokens} tokens of priority {entry.priority} go to {chosen.id} after {now - entry.arrived_at:.3f} s"
        return f"{head}: {'; '.join(text for *_, text in sorted(candidates)[:_EXPLAINED_WORKERS])}"
