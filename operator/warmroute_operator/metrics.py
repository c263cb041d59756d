"""The operator's own metrics. docs/reference.md describes each series."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from warmroute import __version__
from warmroute.protocol.starts import START_PHASES
from warmroute_operator.objects import Key, Kind, Manifest

_BUCKETS_S = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class OperatorMetrics:
    """Counts reconciles by the kind of resource, and shows workers' starts. All else is in each resource's status."""

    def __init__(self, registry: CollectorRegistry) -> None:
        name = "warmroute_operator_{}".format
        self.is_leader = Gauge(name("leader"), "1 on the pod that acts, and 0 on a standby", registry=registry)
        self.queue_depth = Gauge(name("queue_depth"), "Resources in a reconcile, or due for one", registry=registry)
        self.resources = Gauge(name("resources"), "Resources that it looks after", registry=registry)
        self._reconciles = Counter(
            name("reconciles"), "Reconciles, by how they ended", ["kind", "result"], registry=registry
        )
        self._duration = Histogram(
            name("reconcile_duration_seconds"),
            "How long a reconcile took",
            ["kind"],
            buckets=_BUCKETS_S,
            registry=registry,
        )
        self._start = Gauge(
            name("last_start_seconds"),
            "Time in each phase of the newest worker's start",
            ["resource_namespace", "resource", "phase"],
            registry=registry,
        )
        Gauge("warmroute_build_info", "Always 1", ["version"], registry=registry).labels(__version__).set(1)

    def add_kind(self, kind: Kind) -> None:
        """An alert on an increase misses a series that starts at 1."""
        for result in ("success", "error"):
            self._reconciles.labels(kind.name, result)

    def show_start(self, key: Key, phases: Sequence[Manifest]) -> None:
        """`phases` are those of the resource's `status.lastStart`. With none, the resource has no series."""
        seconds = {each["name"]: each["seconds"] for each in phases}
        for phase in START_PHASES:
            if seconds:
                self._start.labels(key.namespace, key.name, phase).set(seconds.get(phase, 0))
            else:
                with suppress(KeyError):
                    self._start.remove(key.namespace, key.name, phase)

    @contextmanager
    def reconciling(self, key: Key) -> Iterator[None]:
        with (
            self._duration.labels(key.kind.name).time(),
            self._reconciles.labels(key.kind.name, "error").count_exceptions(),
        ):
            yield
        self._reconciles.labels(key.kind.name, "success").inc()
