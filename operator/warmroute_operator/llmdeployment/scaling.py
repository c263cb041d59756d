"""Decides how many workers a model needs. It reads no clock, and docs/autoscaling.md explains the policy."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from warmroute.protocol.reports import FrontendDemand, WorkerDemand
from warmroute.spec.models import Spec
from warmroute.spec.pools import Autoscaling

# The share of its capacity that a fleet is sized to use. The rest clears a queue and absorbs bursts.
_UTILISATION = 0.85
# The time constants of two moving averages: of the load, and of what a saturated worker gets done.
# A burst much shorter than the first is over before any new worker could have loaded.
_LOAD_S = 30
_SPEED_S = 120
# A surge shows sooner in a shorter average of the arrivals. It may be only a burst, so it gets only a few workers.
_SURGE_S = 5
_SURGE_WORKERS = 2
# At the start of a burst workers are full but complete little, which would make them look slow.
_SETTLE_S = 2
# Fewer completions say too little about a worker's speed.
_MIN_COMPLETIONS = 10
# Well under the spare capacity of a fleet that is clearing a queue.
_STANDING_TOLERANCE = 0.05
# In a worker that has room, requests without a first token are in an ordinary prefill, unless that goes on this long.
_PREFILL_S = 5
# A queue that would take longer to clear is worth the wait for more workers, even when nothing more arrives.
_CLEARING_S = 600
# Prompts wait for a prefill worker one behind the other, so that pool needs more slack than the main one.
_PREFILL_UTILISATION = 0.75
# Less work than this, in busy workers, is not worth a first prefill worker.
_LEAST_PREFILL_LOAD = 0.25


def starting_replicas(spec: Spec, previous_target: int) -> int:
    """Returns the count to go on from. An autoscaled resource keeps its previous target, within its limits."""
    return spec.autoscaling.clamp(previous_target) if spec.autoscaling else spec.replicas


@dataclass(frozen=True)
class Decision:
    """A change in the number of workers, and why it was made."""

    before: int
    after: int
    reason: str
    noun: str = "workers"

    @property
    def message(self) -> str:
        return f"{self.before} to {self.after} {self.noun}: {self.reason}"


class _Speed:
    """How many requests one worker completes, measured only while others are waiting for it."""

    def __init__(self) -> None:
        self._saturated_s = self._worker_s = self._completed = 0.0

    def add(self, elapsed_s: float, *, saturated_workers: int, completed: float) -> None:
        self._saturated_s = self._saturated_s + elapsed_s if saturated_workers else 0
        if self._saturated_s > _SETTLE_S:
            keep = math.exp(-elapsed_s / _SPEED_S)
            self._worker_s = keep * self._worker_s + elapsed_s * saturated_workers
            self._completed = keep * self._completed + completed

    def requests_per_s(self) -> float | None:
        return self._completed / self._worker_s if self._completed >= _MIN_COMPLETIONS else None


class _StandingQueue:
    """Notices clients that send a new request only when they get an answer. Their arrivals understate their demand."""

    def __init__(self) -> None:
        self._drift = self._completed = 0

    def add(self, *, is_behind: bool, requests: int, arrived: int, completed: int) -> bool:
        """Whether as many requests as there are have been answered, and each was replaced by a new one."""
        self._drift += arrived - completed
        self._completed += completed
        if not is_behind or abs(self._drift) > 1 + _STANDING_TOLERANCE * requests:
            self._drift = self._completed = 0
        return is_behind and self._completed >= requests


class PoolScaler(ABC):
    """The autoscaling policy for one pool. It takes the frontends' reports, and keeps the target in `replicas`."""

    noun = "workers"

    def __init__(self, settings: Autoscaling, replicas: int, now: float) -> None:
        self.settings = settings
        self.replicas = replicas
        self.workers: list[WorkerDemand] = []
        # Whether the workers that are not ready are failing, and so not worth waiting for.
        self.is_degraded = False
        # How long the last worker took from its pod's creation until it was warm. It is 0 until one has started.
        self.start_s = 0.0
        self._now = self._active_at = now
        self._totals: dict[str, FrontendDemand] = {}
        # The needs of the scale-down delay that no later one exceeds, so the first is the highest.
        self._needs: deque[tuple[float, int]] = deque([(now, replicas)])

    @abstractmethod
    def decide(self, now: float, reports: Mapping[str, FrontendDemand | None]) -> Decision | None:
        """`reports` has every frontend, with None for one that did not answer. Returns a change, if there is one."""

    def configure(self, settings: Autoscaling, *, is_degraded: bool = False, start_s: float = 0) -> Decision | None:
        """Takes the present settings, and brings the target within their limits."""
        self.settings, self.is_degraded, self.start_s = settings, is_degraded, start_s
        return self._move_to(self.replicas, "the limits have changed")

    def _move_to(self, wanted: int, reason: str) -> Decision | None:
        before, self.replicas = self.replicas, self.settings.clamp(wanted)
        return None if self.replicas == before else Decision(before, self.replicas, reason, self.noun)

    def _with_last_reports(self, heard: Mapping[str, FrontendDemand]) -> list[tuple[FrontendDemand, FrontendDemand]]:
        """A frontend's totals count from when it is first heard, and start again when it restarts."""
        pairs = [(report, self._totals.get(name, report)) for name, report in heard.items()]
        self._totals = dict(heard)
        return pairs

    def _highest_recent(self, now: float, need: int) -> int:
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while self._needs[0][0] < now - self.settings.scale_down_delay_seconds:
            self._needs.popleft()
        return self._needs[0][1]


class PrefillScaler(PoolScaler):
    """Sizes the prefill pool. No request queues for it, so it goes by the work that the routers would give it."""

    noun = "prefill workers"
    # How many workers that work would keep busy.
    _busy_workers = 0.0

    def decide(self, now: float, reports: Mapping[str, FrontendDemand | None]) -> Decision | None:
        elapsed_s, self._now = now - self._now, now
        heard = {name: report for name, report in reports.items() if report}
        self.workers = _distinct(worker for report in heard.values() for worker in report.prefill_workers)
        work_s = sum(max(0, new.prefill_demand_s - old.prefill_demand_s) for new, old in self._with_last_reports(heard))
        self._busy_workers = math.exp(-elapsed_s / _LOAD_S) * self._busy_workers + work_s / _LOAD_S
        need = math.ceil(self._busy_workers / _PREFILL_UTILISATION) * (self._busy_workers >= _LEAST_PREFILL_LOAD)
        if not reports or len(heard) < len(reports):
            need = max(need, self.replicas)
        if need:
            self._active_at = now
        wanted = self._highest_recent(now, need)
        if self.replicas and now - self._active_at <= self.settings.scale_to_zero_delay_seconds:
            wanted = max(wanted, 1)
        return self._move_to(wanted, f"prompts would keep {self._busy_workers:.1f} of them busy")


class Scaler(PoolScaler):
    """Sizes the main pool, by the requests that wait for it."""

    def __init__(self, settings: Autoscaling, replicas: int, now: float) -> None:
        super().__init__(settings, replicas, now)
        self._short_queue_at = now
        self._arrivals_per_s = self._surge_per_s = 0.0
        self._busy_workers = 0.0
        self._speed = _Speed()
        self._standing = _StandingQueue()
        # How many requests a worker was running when others last waited.
        self._concurrency: float | None = None

    def decide(self, now: float, reports: Mapping[str, FrontendDemand | None]) -> Decision | None:
        elapsed_s, self._now = now - self._now, now
        heard = {name: report for name, report in reports.items() if report}
        arrived, completed = self._count_since_last(heard)
        self.workers = _distinct(worker for report in heard.values() for worker in report.workers)
        queued = sum(report.queued for report in heard.values()) + sum(worker.waiting for worker in self.workers)
        running = sum(worker.running for worker in self.workers)
        # Answers that prefill workers have taken over are this pool's work, or it would shrink at their cost.
        taken_over = sum(each.running for each in _distinct(w for r in heard.values() for w in r.prefill_workers))
        own_share = running / (running + taken_over) if running else 1

        keep = math.exp(-elapsed_s / _LOAD_S)
        self._arrivals_per_s = keep * self._arrivals_per_s + arrived / _LOAD_S
        self._surge_per_s = math.exp(-elapsed_s / _SURGE_S) * self._surge_per_s + arrived / _SURGE_S
        busy_workers = sum(self._busyness(worker) for worker in self.workers) / own_share
        self._busy_workers = keep * self._busy_workers + (1 - keep) * busy_workers
        is_loading = not self.workers and self.replicas > 0 and not self.is_degraded
        is_blind = not reports or len(heard) < len(reports) or is_loading
        if arrived or queued or running or taken_over or is_blind:
            self._active_at = now
        is_behind = self._is_behind(now, queued)
        self._speed.add(
            elapsed_s, saturated_workers=len(self.workers) if is_behind else 0, completed=own_share * completed
        )
        is_standing = self._standing.add(
            is_behind=is_behind, requests=queued + running, arrived=arrived, completed=completed
        )
        if is_behind:
            if self.workers:
                self._concurrency = running / len(self.workers)
            need = self._need_to_catch_up(queued, running + taken_over, is_standing=is_standing)
        else:
            # The average ignores a short burst, and the present value lets an idle fleet go without waiting for it.
            need = min(self.replicas, math.ceil(min(self._busy_workers, busy_workers) / _UTILISATION))
        wanted = self._highest_recent(now, max(need, self.replicas) if is_blind else need)
        if is_behind:
            wanted = max(wanted, self.replicas)
        # A request that has arrived and gone may have been sent to a gateway's fallback, and the next one need not be.
        if arrived or (self.replicas and now - self._active_at <= self.settings.scale_to_zero_delay_seconds):
            wanted = max(wanted, 1)

        numbers = f"{queued} queued, {running} running on {len(self.workers)} ready"
        numbers += f", {self._arrivals_per_s:.1f} arriving a second"
        if rate := self._speed.requests_per_s():
            numbers += f", of which a worker completes {rate:.1f}"
        if is_behind and self.start_s:
            numbers += f"; a start takes {self.start_s:.0f} s"
        return self._move_to(wanted, numbers)

    def _count_since_last(self, heard: Mapping[str, FrontendDemand]) -> tuple[int, int]:
        pairs = self._with_last_reports(heard)
        return (
            sum(max(0, new.arrived - old.arrived) for new, old in pairs),
            sum(max(0, new.completed - old.completed) for new, old in pairs),
        )

    def _busyness(self, worker: WorkerDemand) -> float:
        """An engine may have a limit that it does not declare. Its queue then shows how full it is."""
        return min(1, max(worker.fullness, worker.waiting / (self.settings.target_queue_depth + 1)))

    def _is_behind(self, now: float, queued: int) -> bool:
        limit = self.settings.target_queue_depth * len(self.workers)
        if queued <= limit:
            self._short_queue_at = now
        in_prefill = sum(worker.waiting for worker in self.workers if worker.fullness < _UTILISATION)
        return queued - in_prefill > limit or now - self._short_queue_at > _PREFILL_S

    def _need_to_catch_up(self, queued: int, running: int, *, is_standing: bool) -> int:
        """Returns how many workers are needed in all, counting those that are still loading."""
        if self._concurrency is None:
            return max(1, self.replicas)
        to_hold_them_all = math.ceil((queued + running) / (self._concurrency + self.settings.target_queue_depth))
        ready = len(self.workers)
        to_keep_up = 2 * ready
        # A queue grows for as long as new workers load, so alone it would ask for far too many.
        if rate := self._speed.requests_per_s():
            # What the ready workers cannot take piles up during a start, and has to be cleared afterwards. The limit is
            # for a start that has waited for hours for a node.
            backlog = max(0, self._arrivals_per_s - ready * rate) * min(self.start_s, _CLEARING_S)
            with_backlog = self._arrivals_per_s + backlog / _CLEARING_S
            steady = max(self._arrivals_per_s / _UTILISATION, queued / _CLEARING_S, with_backlog) / rate
            to_keep_up = math.ceil(max(steady, min(self._surge_per_s / rate, steady + _SURGE_WORKERS)))
        return max(1, ready, to_hold_them_all if is_standing else min(to_hold_them_all, to_keep_up))


def _distinct(workers: Iterable[WorkerDemand]) -> list[WorkerDemand]:
    """Every frontend reports each worker's whole load."""
    return list({worker.worker_id: worker for worker in workers}.values())


def deletion_cost(worker: WorkerDemand) -> int:
    """Prices a worker's loss in Kubernetes' 32 bits. Streams to drain count first, and then the cache."""
    return min(worker.running + worker.waiting, 2000) * 1_000_000 + min(worker.cached_tokens // 16, 999_999)
