"""A fleet at one moment, merged from its frontends' reports. `--json` prints it, so its fields are public."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import accumulate
from operator import add
from typing import get_args

from msgspec import Struct, field
from msgspec.structs import astuple

from warmroute.protocol.errors import CLIENT_LEFT
from warmroute.protocol.handoffs import Role
from warmroute.protocol.reports import (
    AdapterReport,
    DeploymentReport,
    FrontendReport,
    State,
    TeamUsage,
    TrafficReport,
    WorkerReport,
)
from warmroute.protocol.starts import StartReport

# Where frontends disagree on a worker, the state that comes later in `State` is shown.
_STATES: tuple[State, ...] = get_args(State)


class Worker(Struct, frozen=True):
    """One worker's state, load and hit rate."""

    id: str
    state: State
    running: int
    waiting: int
    max_running: int
    kv_usage: float
    kv_fill: float
    hit_rate: float | None
    predicted_hit_rate: float | None
    role: Role | None = None


class Percentiles(Struct, frozen=True):
    """The seconds within which half, 90% and 99% of some times lie."""

    p50: float
    p90: float
    p99: float


class Traffic(Struct, frozen=True):
    """What the clients of one model have met lately."""

    window_s: int
    # Those that have ended, in whatever way.
    requests: int
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    # None if no answer has begun.
    ttft_s: Percentiles | None
    # By HTTP status. A request whose client left is not among them.
    errors: dict[str, int]
    abandoned: int


class Model(Struct, frozen=True):
    """One model's queue and workers."""

    name: str
    queued: int
    workers: list[Worker]
    # Of recent prompts, by cause and by tier.
    uncached_tokens: dict[str, int] = {}
    cached_tokens: dict[str, int] = {}
    adapters: list[AdapterReport] = []
    # None if no frontend is of a release that counts it.
    traffic: Traffic | None = None


class FrontendStatus(Struct, frozen=True):
    """A frontend that was asked, and why it gave no report if it gave none."""

    name: str
    # Why its queue and its predictions are missing.
    error: str | None = None


class Condition(Struct, frozen=True):
    """One condition of the resource's status."""

    type: str
    status: str
    reason: str
    message: str


class Scaling(Struct, frozen=True):
    """The last change in the number of workers."""

    time: datetime
    before: int = field(name="from")
    after: int = field(name="to")
    reason: str


class WorkerStart(Struct, frozen=True):
    """One worker's start, from the creation of its pod."""

    pod: str
    start: StartReport


class Resource(Struct, frozen=True):
    """What the resource itself says. For a gateway, the workers are its pods."""

    namespace: str
    name: str
    ready_workers: int
    desired_workers: int
    # None without autoscaling.
    min_workers: int | None
    max_workers: int | None
    conditions: list[Condition]
    last_scale: Scaling | None
    # The oldest of the workers that are starting.
    starting: list[WorkerStart] = []
    last_start: WorkerStart | None = None


class Gateway(Struct, frozen=True):
    """What a gateway's pods say together."""

    deployments: list[DeploymentReport]
    # Since each pod started.
    usage: list[TeamUsage]
    problems: list[str]
    warnings: list[str]


class Snapshot(Struct, frozen=True, kw_only=True):
    """All that `warmroute status` shows."""

    # A release may add fields. Any other change raises this.
    version: int = 1
    time: datetime
    resource: Resource | None = None
    frontends: list[FrontendStatus]
    models: list[Model]
    # Recent requests that were refused before their model was known, by HTTP status.
    errors_without_model: dict[str, int] = {}
    # Only for a gateway, whose pods are then the `frontends`.
    gateway: Gateway | None = None


def merge_gateway(reports: Iterable[FrontendReport]) -> Gateway:
    pods = [report.gateway for report in reports if report.gateway]
    sums: dict[tuple[str, str], list[int]] = {}
    for team, model, *counts in (astuple(usage) for pod in pods for usage in pod.usage):
        sums[team, model] = [*map(add, counts, sums.get((team, model), [0] * len(counts)))]
    # Where pods disagree on a deployment, the one that cannot reach it is shown.
    views = sorted((each for pod in pods for each in pod.deployments), key=lambda each: (each.name, bool(each.error)))
    return Gateway(
        list({each.name: each for each in views}.values()),
        [TeamUsage(*pair, *sums[pair]) for pair in sorted(sums)],
        sorted({message for pod in pods for _, message in pod.health.problems}),
        sorted({warning for pod in pods for warning in pod.health.warnings}),
    )


def merge(reports: Iterable[FrontendReport]) -> list[Model]:
    queued: dict[str, int] = defaultdict(int)
    misses: dict[str, Counter[str]] = defaultdict(Counter)
    hits: dict[str, Counter[str]] = defaultdict(Counter)
    views: dict[str, dict[str, list[WorkerReport]]] = defaultdict(lambda: defaultdict(list))
    adapters: dict[str, dict[str, AdapterReport]] = defaultdict(dict)
    traffic: dict[str, list[TrafficReport]] = defaultdict(list)
    for report in reports:
        for model in report.models:
            for adapter in model.adapters:
                # Where frontends disagree on an adapter, one that cannot serve it is shown.
                if adapter.source.name not in adapters[model.name] or adapter.state != "Ready":
                    adapters[model.name][adapter.source.name] = adapter
            queued[model.name] += model.queued
            traffic[model.name] += [model.traffic] if model.traffic else []
            misses[model.name].update(model.misses)
            hits[model.name].update(model.hits)
            for worker in model.workers:
                views[model.name][worker.id].append(worker)
    return [
        Model(
            name,
            queued[name],
            [_merge_worker(each) for _, each in sorted(views[name].items())],
            dict(misses[name]),
            dict(hits[name]),
            list(adapters[name].values()),
            _merge_traffic(traffic[name]),
        )
        for name in sorted(queued)
    ]


def errors_without_model(reports: Iterable[FrontendReport]) -> dict[str, int]:
    traffic = _merge_traffic([report.modelless_traffic for report in reports if report.modelless_traffic])
    return traffic.errors if traffic else {}


def _merge_traffic(reports: Sequence[TrafficReport]) -> Traffic | None:
    if not reports:
        return None
    statuses: Counter[int] = Counter()
    times_s: Counter[float] = Counter()
    for report in reports:
        statuses.update(dict(report.statuses))
        times_s.update(dict(report.ttft_s))
    window_s = max(1, *(report.window_s for report in reports))
    return Traffic(
        window_s=window_s,
        requests=statuses.total(),
        requests_per_s=statuses.total() / window_s,
        prompt_tokens_per_s=sum(report.prompt_tokens for report in reports) / window_s,
        output_tokens_per_s=sum(report.output_tokens for report in reports) / window_s,
        ttft_s=_percentiles(times_s) if times_s else None,
        errors={str(status): statuses[status] for status in sorted(statuses) if status not in (200, CLIENT_LEFT)},
        abandoned=statuses[CLIENT_LEFT],
    )


def _percentiles(counts: Counter[float]) -> Percentiles:
    times_s = sorted(counts)
    reached = list(accumulate(counts[time_s] for time_s in times_s))
    return Percentiles(*(times_s[bisect_left(reached, reached[-1] * percent / 100)] for percent in (50, 90, 99)))


def _merge_worker(views: Sequence[WorkerReport]) -> Worker:
    # Every frontend repeats the worker's own figures, so they come from the one that has heard most.
    latest = max(views, key=lambda view: (view.state != "silent", view.prompt_tokens))
    routed_tokens = sum(view.routed_tokens for view in views)
    predicted_tokens = sum(view.routed_tokens * view.predicted_hit_rate for view in views)
    return Worker(
        id=latest.id,
        state=max((view.state for view in views), key=_STATES.index),
        running=latest.running,
        waiting=latest.waiting,
        max_running=latest.max_running,
        kv_usage=latest.kv_usage,
        kv_fill=latest.kv_fill,
        hit_rate=latest.hit_rate if latest.prompt_tokens else None,
        predicted_hit_rate=predicted_tokens / routed_tokens if routed_tokens else None,
        role=latest.role,
    )
