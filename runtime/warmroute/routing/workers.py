"""What the router knows of a prompt and of a worker."""

import logging
from collections.abc import Sequence

from warmroute.protocol.frames import EngineInfo, Hits, Load, Rates, Step
from warmroute.routing.audit import Audit
from warmroute.routing.hashing import block_hashes, root_hash
from warmroute.routing.index import PredictedIndex, PrefixIndex
from warmroute.routing.load import HitCounter, LoadBook

_log = logging.getLogger(__name__)


class Prefix:
    """A prompt's block hashes, computed once for each block size in the fleet."""

    def __init__(
        self, token_ids: Sequence[int], salt: str | None, *, is_guessed: bool = False, can_hit: bool = True
    ) -> None:
        """Guessed ids stand in for those of a chat that the worker will render."""
        self.tokens = len(token_ids)
        self.is_guessed = is_guessed
        self._token_ids = token_ids if can_hit else ()
        self._root = root_hash(salt)
        self._hashes: dict[int, list[int]] = {}

    def hashes(self, block_size: int) -> list[int]:
        """Of the blocks that can be hits. An engine always computes the last token, since it needs its logits."""
        if block_size not in self._hashes:
            hashes = self._hashes[block_size] = block_hashes(self._token_ids, block_size, self._root)
            del hashes[(self.tokens - 1) // block_size :]
        return self._hashes[block_size]

    def new_tokens(self, workers: "Sequence[WorkerState]") -> list[int]:
        """The part of the prompt that each worker would have to compute. For a distrusted one, that is all of it."""
        news, size, blocks = [], 0, 0
        for worker in workers:
            index = worker.guessed_index if self.is_guessed else worker.index
            if index.block_size != size:
                size = index.block_size
                hashes = self.hashes(size)
            # Most workers hold the same opening and no more, so the last answer is a good guess.
            blocks = index.estimate_blocks(hashes, blocks)
            news.append(self.tokens - blocks * size if worker.audit.is_trusted else self.tokens)
        return news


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
        # What the router reckons with, and what the worker last reported.
        self.rates = Rates()
        self.reported_rates: Rates | None = None
        self.reported_at = 0.0
        # When the engine began on the prefill that it owes.
        self.prefill_started_at = 0.0
        self.resyncs = 0
        self._wants_snapshot = False
        self._foreign_load = Load()
        self._cache_sequence = 0
        self._settled = (0, 0, 0.0)

    @property
    def is_accepting(self) -> bool:
        return not self.draining and not self.is_silent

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
        blocks = len(self.index) or len(self.guessed_index)
        self.fill = blocks * self.index.block_size / self.capacity_tokens
        self._settled = (self.load.streams, self.load.queued_prefill_tokens, self.kv_usage)
        return has_prefilled or self.load.streams < streams or self.kv_usage < kv_usage

    def check_hit(self, *, predicted_tokens: int, measured_tokens: int) -> None:
        was_trusted = self.audit.is_trusted
        if self.audit.add(predicted_tokens=predicted_tokens, measured_tokens=measured_tokens):
            self.index.note_gap(was_too_hopeful=not self.audit.is_trusted)
            self._wants_snapshot = True
        if was_trusted and not self.audit.is_trusted:
            _log.warning("worker %s finds less in its cache than was predicted: routing to it on load alone", self.id)
        elif self.audit.is_trusted and not was_trusted:
            _log.info("worker %s finds what is predicted again", self.id)

    def take_resync(self) -> bool:
        """Whether to ask the worker for a snapshot now."""
        wanted, self._wants_snapshot = self._wants_snapshot, False
        self.resyncs += wanted
        return wanted

    def new_tokens(self, prefix: Prefix) -> int:
        """By the index alone, trusted or not."""
        size = self.index.block_size
        return prefix.tokens - size * self.index.estimate_blocks(prefix.hashes(size), 0)
