"""A fleet in virtual time: the real router, queue and sim scheduler, under any scaling policy."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from random import Random

from warmroute.engines.sim.blocks import BlockCache
from warmroute.engines.sim.scheduler import Batch, Job, Scheduler, StepTime
from warmroute.protocol.demand import FrontendDemand
from warmroute.protocol.frames import EngineInfo
from warmroute.routing.admission import worker_demand
from warmroute.routing.policies import make_picker
from warmroute.routing.router import Placement, Router
from warmroute.routing.workers import Prefix, WorkerState
from warmroute.spec.models import Autoscaling
from warmroute_operator.scaling import Scaler, deletion_cost

# From the time and a frontend's report to the number of workers.
Policy = Callable[[float, FrontendDemand], int]

_POLL_S = 0.5
# The prompts share nothing, so large blocks lose no accuracy and save time.
_BLOCK_SIZE = 256
_CACHE_TOKENS = 450_000


@dataclass(frozen=True, eq=False)
class Request:
    at_s: float
    prompt_tokens: int
    output_tokens: int


@dataclass
class Outcome:
    gpu_s: float = 0
    queue_times_s: list[float] = field(default_factory=list)
    # The number of workers wanted, at each poll.
    targets: list[tuple[float, int]] = field(default_factory=list)


class _Worker:
    def __init__(self, name: str, max_running: int, step_time: StepTime) -> None:
        info = EngineInfo(_BLOCK_SIZE, _CACHE_TOKENS // _BLOCK_SIZE, max_running, has_kv_events=True)
        self.state = WorkerState(name, info)
        self.cache = BlockCache(info.block_size, info.total_blocks)
        self.scheduler = Scheduler(self.cache, max_running=max_running, max_batch_tokens=8192, step_time=step_time)
        self.placements: dict[Job, Placement] = {}
        self.is_stepping = False


class VirtualFleet:
    """A GPU is paid for from the moment that its worker is asked for until that has drained. The queue has no bound."""

    def __init__(
        self, policy: Policy, *, workers: int, start_s: float, max_running: int = 256, step_time: StepTime | None = None
    ) -> None:
        self._policy = policy
        self._start_s = start_s
        names = count()
        self._new_worker: Callable[[], _Worker] = lambda: _Worker(
            str(next(names)), max_running, step_time or StepTime()
        )
        self._router: Router[tuple[Request, int]] = Router(make_picker("kv", Random(0)))
        self._workers: dict[str, _Worker] = {}
        self._loading: list[_Worker] = []
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._now = 0.0
        self._arrived = self._completed = 0
        self._outcome = Outcome()
        for _ in range(workers):
            self._join(self._new_worker())

    def run(self, requests: Sequence[Request], *, until_s: float = 0) -> Outcome:
        """Until every request is answered, and at least until `until_s`."""
        for request in requests:
            self._at(request.at_s, partial(self._arrive, request))
        self._at(_POLL_S, self._poll)
        while self._completed < len(requests) or self._now < until_s:
            self._now, _, action = heapq.heappop(self._events)
            action()
            self._dispatch()
        return self._outcome

    def _at(self, time_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action))

    def _arrive(self, request: Request) -> None:
        self._arrived += 1
        self._router.submit((request, self._arrived), Prefix(_prompt(request, self._arrived), None))

    def _dispatch(self) -> None:
        for (request, number), placement in self._router.place():
            self._outcome.queue_times_s.append(self._now - request.at_s)
            worker = self._workers[placement.worker.id]
            job = Job(_prompt(request, number), None, partial(_next_token, request))
            worker.placements[job] = placement
            worker.scheduler.add(job)
            if not worker.is_stepping:
                self._step(worker)

    def _step(self, worker: _Worker) -> None:
        worker.is_stepping = not worker.scheduler.is_idle
        if worker.is_stepping:
            batch = worker.scheduler.plan()
            self._at(self._now + batch.duration_s, partial(self._complete, worker, batch))
        worker.state.kv_usage = 1 - worker.cache.free_blocks / worker.cache.total_blocks

    def _complete(self, worker: _Worker, batch: Batch) -> None:
        for job in worker.scheduler.complete(batch):
            worker.placements[job].add_output(1)
            if job.is_done:
                worker.placements.pop(job).close()
                self._completed += 1
        worker.cache.take_events()
        self._step(worker)

    def _poll(self) -> None:
        for name, worker in list(self._workers.items()):
            if worker.state.draining and not worker.placements:
                del self._workers[name], self._router.workers[name]
        self._outcome.gpu_s += _POLL_S * (len(self._workers) + len(self._loading))
        ready = [worker_demand(state, "") for state in self._router.accepting()]
        target = self._policy(self._now, FrontendDemand(len(self._router.queue), self._arrived, self._completed, ready))
        self._outcome.targets.append((self._now, target))
        while len(ready) + len(self._loading) < target:
            self._loading.append(worker := self._new_worker())
            self._at(self._now + self._start_s, partial(self._finish_loading, worker))
        # As Kubernetes does: first those that are not ready, then the cheapest.
        del self._loading[max(0, target - len(ready)) :]
        for surplus in sorted(ready, key=deletion_cost, reverse=True)[target:]:
            self._workers[surplus.worker_id].state.draining = True
        self._at(self._now + _POLL_S, self._poll)

    def _finish_loading(self, worker: _Worker) -> None:
        if worker in self._loading:
            self._loading.remove(worker)
            self._join(worker)

    def _join(self, worker: _Worker) -> None:
        self._workers[worker.state.id] = worker
        self._router.workers[worker.state.id] = worker.state


def _prompt(request: Request, number: int) -> list[int]:
    return [number] * request.prompt_tokens


def _next_token(request: Request, context: Sequence[int]) -> tuple[int, bool]:
    return 0, len(context) + 1 >= request.prompt_tokens + request.output_tokens


def built_in(settings: Autoscaling, workers: int) -> Policy:
    scaler = Scaler(settings, workers, 0)

    def policy(now: float, report: FrontendDemand) -> int:
        scaler.decide(now, {"frontend": report})
        return scaler.replicas

    return policy
