"""What the router knows of a worker."""

import logging

from warmroute.protocol.cache import EngineInfo
from warmroute.protocol.frames import Hits, Load, Rates, Step
from warmroute.routing.audit import Audit
from warmroute.routing.health import Health
from warmroute.routing.index import PredictedIndex, PrefixIndex
from warmroute.routing.load import HitCounter, LoadBook

_log = logging.getLogger(__name__)


class WorkerState:
    def __init__(self, worker_id: str, engine: EngineInfo) -> None:
        self.id = worker_id
        self.engine = engine
        self.capacity_tokens = engine.total_blocks * engine.block_size
        self.index = PrefixIndex(engine) if engine.has_kv_events else PredictedIndex(engine)
        # No engine reports guessed ids.
        self.guessed_index = PredictedIndex(engine)
        self.audit = Audit()
        self.predicted = HitCounter()
        self.measured = Hits()
        # Of all frontends: ours is booked at dispatch, and the others' is as the worker last reported it.
        self.load = LoadBook()
        self.kv_usage = 0.0
        # The share of the cache that holds blocks, in use or not.
        self.fill = 0.0
        self.draining = False
        self.is_silent = False
        self.health = Health()
        # Its next free place is for another frontend's request of this priority, unless ours is as urgent.
        self.foreign_priority: int | None = None
        # What the router reckons with, and what the worker last reported.
        self.rates = Rates()
        self.reported_rates: Rates | None = None
        self.reported_at = 0.0
        # When the engine began on the prefill that it owes.
        self.prefill_started_at = 0.0
        self.resyncs = 0
        self.engine_failures = 0
        self._wants_snapshot = False
        self._foreign_load = Load()
        self._cache_sequence = 0
        self._settled = (0, 0, 0.0)

    @property
    def is_accepting(self) -> bool:
        return not self.draining and not self.is_silent

    @property
    def is_serving(self) -> bool:
        """Whether it counts as part of the fleet's capacity."""
        return self.is_accepting and not self.health.is_set_aside

    @property
    def own_streams(self) -> int:
        return self.load.streams - self._foreign_load.streams

    @property
    def step_s(self) -> float:
        return self.rates.step_s + self.rates.held_token_s * self.load.held_tokens

    def apply(self, step: Step, now: float) -> None:
        """Call `settle` once the step's deltas are booked too."""
        if step.foreign_load != self._foreign_load:
            self.load.swap(self._foreign_load, step.foreign_load)
            self._foreign_load = step.foreign_load
        self.kv_usage = step.kv_usage
        self.measured = step.hits
        self.draining = step.draining
        self.foreign_priority = step.foreign_priority
        self.is_silent = False
        if step.rates:
            self.reported_rates, self.reported_at = step.rates, now
        if self._cache_sequence + len(step.cache_changes) != step.cache_sequence:
            self._wants_snapshot = True
        self._cache_sequence = step.cache_sequence
        for change in step.cache_changes:
            self.index.apply(change)

    def settle(self, now: float) -> bool:
        """Call after the load has changed. Returns whether the worker has gained room."""
        streams, owed_tokens, kv_usage = self._settled
        has_prefilled = self.load.queued_prefill_tokens < owed_tokens
        if has_prefilled or not owed_tokens:
            self.prefill_started_at = now
        self.fill = (self.index.cached_tokens or self.guessed_index.cached_tokens) / self.capacity_tokens
        self._settled = (self.load.streams, self.load.queued_prefill_tokens, self.kv_usage)
        return has_prefilled or self.load.streams < streams or self.kv_usage < kv_usage

    def check_hit(self, *, predicted_tokens: int, measured_tokens: int) -> None:
        was_trusted = self.audit.is_trusted
        if self.audit.add(predicted_tokens=predicted_tokens, measured_tokens=measured_tokens):
            self._wants_snapshot |= self.index.note_gap(was_too_hopeful=not self.audit.is_trusted)
        if was_trusted and not self.audit.is_trusted:
            _log.warning("worker %s finds less in its cache than was predicted: routing to it on load alone", self.id)
        elif self.audit.is_trusted and not was_trusted:
            _log.info("worker %s finds what is predicted again", self.id)

    def forget_cache(self) -> None:
        """For a worker that has gone. Cycles can keep this object until a full garbage collection, which is rare."""
        self.index, self.guessed_index = PrefixIndex(self.engine), PredictedIndex(self.engine)

    def take_resync(self) -> bool:
        """Whether to ask the worker for a snapshot now."""
        wanted, self._wants_snapshot = self._wants_snapshot, False
        self.resyncs += wanted
        return wanted
