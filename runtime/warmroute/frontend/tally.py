"""What a frontend counts and times, for each model."""

import math
import time

from prometheus_client import CollectorRegistry, Counter, Histogram

from warmroute.protocol.errors import Fault, RequestError
from warmroute.protocol.incidents import Incident, report

_WAIT_BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_TOKEN_BUCKETS_S = (0.0025, 0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)
# Refusals this far apart belong to two overloads.
_OVERLOADS_APART_S = 30


class Tallies:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"warmroute_{name}_seconds", meaning, ["model"], buckets=buckets, registry=registry)

        self.queue = histogram("queue_time", "From arrival until a worker is chosen", _WAIT_BUCKETS_S)
        self.first_token = histogram("time_to_first_token", "From arrival until the first token", _WAIT_BUCKETS_S)
        self.between_tokens = histogram("time_between_tokens", "From one token to the next", _TOKEN_BUCKETS_S)
        self.moves = Counter("warmroute_stream_moves", "Streams that lost their worker", ["model"], registry=registry)
        self.refusals = Counter(
            "warmroute_refusals", "Requests, or choices, that got 429", ["model"], registry=registry
        )


class Tally:
    def __init__(self, tallies: Tallies, model_name: str) -> None:
        self.queue_time = tallies.queue.labels(model_name)
        self.first_token_time = tallies.first_token.labels(model_name)
        self.between_tokens_time = tallies.between_tokens.labels(model_name)
        self.moves = tallies.moves.labels(model_name)
        # Choices since the start, for the autoscaler.
        self.arrived = 0
        self.completed = 0
        self._model_name = model_name
        self._refusals = tallies.refusals.labels(model_name)
        self._refused_at = -math.inf

    def refuse(self) -> RequestError:
        self._refusals.inc()
        if time.monotonic() - self._refused_at > _OVERLOADS_APART_S:
            message = "{model} has more requests than its workers can serve: refusing the excess"
            report(Incident.OVERLOAD, message, model=self._model_name)
        self._refused_at = time.monotonic()
        return RequestError("the queue is full: try again shortly", fault=Fault.QUEUE_FULL)
