"""A worker's Prometheus series. vLLM adds its own, `vllm:*`, to the default registry."""

from collections.abc import Callable, Iterator, Sequence

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from warmroute.engines.start_timer import START
from warmroute.worker.worker import Worker

_Gauge, _Counter = GaugeMetricFamily, CounterMetricFamily
_SERIES: list[tuple[type[GaugeMetricFamily] | type[CounterMetricFamily], str, str, Callable[[Worker], float]]] = [
    (
        _Gauge,
        "kv_hit_rate",
        "Cached share of recent prompts' tokens, by the engine's count",
        lambda w: w.meter.hits.hits.rate,
    ),
    (
        _Counter,
        "prompt_tokens",
        "Prompt tokens of requests whose hit the engine counted",
        lambda w: w.meter.hits.hits.prompt_tokens,
    ),
    (
        _Counter,
        "cached_tokens",
        "Prompt tokens that the engine found in its cache",
        lambda w: w.meter.hits.hits.cached_tokens,
    ),
    (_Gauge, "queue_depth", "Requests here that have no first token yet", lambda w: w.load().prefilling_streams),
    (_Gauge, "requests_in_flight", "Requests on this worker, from all frontends", lambda w: w.load().streams),
    (_Gauge, "queued_prefill_tokens", "Prompt tokens still to compute", lambda w: w.load().queued_prefill_tokens),
    (_Gauge, "kv_usage", "Share of the KV cache that running requests hold", lambda w: w.meter.kv_usage()),
]


class WorkerMetrics(Collector):
    """Reads the load and the hits of each of a process's ranks at scrape time."""

    def __init__(self, workers: Sequence[Worker], model_name: str) -> None:
        self._workers = workers
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        for family, name, meaning, read in _SERIES:
            metric = family(f"warmroute_{name}", meaning, labels=["model", "worker"])
            for worker in self._workers:
                metric.add_metric([self._model_name, worker.id], read(worker))
            yield metric
        yield from StartMetrics(self._model_name).collect()


class StartMetrics(Collector):
    """Reads how long each phase of this process's start has taken so far."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name

    def collect(self) -> Iterator[Metric]:
        metric = _Gauge("warmroute_start_seconds", "Time in each phase of the start", labels=["model", "phase"])
        for phase, seconds in START.report().seconds.items():
            metric.add_metric([self._model_name, phase], seconds)
        yield metric
