"""Turns the rates that workers report into those that the router reckons with."""

from collections.abc import Collection
from statistics import median

from msgspec.structs import astuple

from warmroute.protocol.frames import Rates
from warmroute.routing.workers import WorkerState

# Like GPUs differ by less than this. Taking such noise for real would pull requests away from their prefixes.
_NOISE_FACTOR = 1.3
# A busy host alone can add this much, which is a large factor on a very quick engine.
_JITTER = astuple(Rates(2e-3, 4e-6, 4e-9))
# A worker that seemed slow gets no requests, and so reports nothing new. After this long it is tried again.
_STALE_S = 30
# Hits still count on an engine whose prefill is too quick to measure.
_MAX_PREFILL_TOKENS_PER_STEP_TIME = 1000


def calibrate(workers: Collection[WorkerState], now: float) -> None:
    reports = [astuple(worker.reported_rates) for worker in workers if worker.reported_rates]
    if not reports:
        return
    usual = [median(column) for column in zip(*reports, strict=True)]
    for worker in workers:
        is_current = worker.load.streams or now - worker.reported_at < _STALE_S
        own = astuple(worker.reported_rates) if worker.reported_rates and is_current else usual
        step_s, prefill_token_s, held_token_s = map(_denoised, own, usual, _JITTER)
        worker.rates = Rates(step_s, max(prefill_token_s, step_s / _MAX_PREFILL_TOKENS_PER_STEP_TIME), held_token_s)


def _denoised(rate: float, usual: float, jitter: float) -> float:
    low, high = sorted((rate, usual))
    return rate if high > max(_NOISE_FACTOR * low, low + jitter) else usual
