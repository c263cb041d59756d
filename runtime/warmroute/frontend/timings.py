"""The latency histograms, and the counter of moved streams."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_WAIT_BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_TOKEN_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Timings:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"warmroute_{name}_seconds", meaning, ["model"], buckets=buckets, registry=registry)

        self.queue = histogram("queue_time", "From arrival until a worker is chosen", _WAIT_BUCKETS_S)
        self.first_token = histogram("time_to_first_token", "From arrival until the first token", _WAIT_BUCKETS_S)
        self.between_tokens = histogram("time_between_tokens", "From one token to the next", _TOKEN_BUCKETS_S)
        self.moves = Counter("warmroute_stream_moves", "Streams that lost their worker", ["model"], registry=registry)
