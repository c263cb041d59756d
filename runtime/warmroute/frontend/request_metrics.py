"""Counts and times a frontend's requests by route and status, whichever API they came through."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_DURATION_BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)
# nginx's status for a request whose client left before its end.
CLIENT_LEFT = 499


class RequestMetrics:
    """The series `warmroute_requests_total` and `warmroute_request_duration_seconds`."""

    def __init__(self, registry: CollectorRegistry) -> None:
        self._requests = Counter(
            "warmroute_requests", "Requests that have ended", ["model", "route", "status"], registry=registry
        )
        self._duration = Histogram(
            "warmroute_request_duration_seconds",
            "From a request's arrival until its last byte",
            ["model", "route"],
            buckets=_DURATION_BUCKETS_S,
            registry=registry,
        )

    def add_model(self, model: str) -> None:
        """A rate misses a series that starts at 1, so those that the alert on errors reads start at 0."""
        for route in ("/v1/chat/completions", "/v1/completions"):
            for status in (200, 500, 503):
                self._requests.labels(model, route, status)

    def observe(self, *, model: str, route: str, status: int, duration_s: float) -> None:
        """No label may be a client's own text. `model` is empty where none was found.

        `status` is HTTP's, for gRPC too. A stream that ends with an error has that error's status, and not 200.
        """
        self._requests.labels(model, route, status).inc()
        self._duration.labels(model, route).observe(duration_s)
