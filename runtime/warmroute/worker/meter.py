"""What a worker measures of its engine, over the streams of all frontends: cache hits, KV usage and speed."""

from collections import Counter
from collections.abc import Callable
from operator import mul

from msgspec.structs import astuple

from warmroute.kv.hashing import block_hashes, root_hash
from warmroute.protocol.deltas import Delta
from warmroute.protocol.frames import QUADRATIC_RATES, EngineInfo, Load, LoadCosts, Rates, Submit
from warmroute.protocol.kv_events import STORAGE
from warmroute.protocol.requests import TokenRequest
from warmroute.routing.load import HitCounter, LoadCounter, LoadReservation
from warmroute.worker.link import LinkEstimator
from warmroute.worker.load_costs import LoadCostEstimator

# A sample ends when no prompt is half computed, since only then is it known how much was. Under load that may never
# be, and a longer sample makes the error small.
_MIN_STEPS = 16
_MAX_STEPS = 256
_MAX_PROMPTS = 8
# The weight that a sample keeps when the next comes.
_MEMORY = 0.97
_REFINEMENTS = 20
# No rates are given out before there are this many samples, or this much time in them.
_ENOUGH_SAMPLES = 8
_ENOUGH_S = 1.0
# A sample counts as at most this much slower than expected, so one pause does not pass for a slow GPU.
_MAX_SURPRISE = 4
# No rate falls under this share of its default, scaled to the engine. From zero it could not recover.
_FLOOR = 1e-3
_DEFAULTS = astuple(QUADRATIC_RATES)[:-1]


class Meter:
    """Sees every delta, and keeps the figures that the worker reports about its engine."""

    def __init__(
        self,
        engine: EngineInfo,
        engine_kv_usage: Callable[[], float | None],
        engine_hits: HitCounter | None = None,
        on_output: Callable[[], None] = lambda: None,
    ) -> None:
        """What the engine reports of its KV usage and its hits goes before the meter's own count."""
        self.hits = engine_hits or HitCounter()
        self.speed = RateEstimator()
        self.load_costs, self.deepest_tier = LoadCosts(), STORAGE
        # Most engines have no lower tier, so this is made with the first load.
        self._loads: LoadCostEstimator | None = None
        self._link = LinkEstimator() if engine.role == "decode" else None
        self._capacity_tokens = engine.total_blocks * engine.block_size
        self._max_running = engine.max_running
        self._counts_hits = engine_hits is None
        self._engine_kv_usage = engine_kv_usage
        self._on_output = on_output
        self._held = HeldBlocks(engine) if engine.has_kv_events and engine_kv_usage() is None else None

    def kv_usage(self) -> float:
        return self._held.usage() if self._held else self._engine_kv_usage() or 0

    @property
    def transfer_token_s(self) -> float | None:
        return self._link.token_s if self._link else None

    def open(self, submit: Submit, counter: LoadCounter, now: float) -> LoadReservation:
        """Adds a new stream to the counter."""
        reservation = LoadReservation(
            counter,
            prompt_tokens=submit.request.prompt_tokens + len(submit.resumed_ids),
            prefill_tokens=submit.prefill_tokens,
            load_tokens=submit.host_tokens + submit.storage_tokens + submit.transfer_tokens,
        )
        # A wait for room says nothing of the link.
        if self._link and submit.handoff and self._has_room(counter) and counter.streams <= self._max_running:
            self._link.start(reservation, now)
        if submit.host_tokens or submit.storage_tokens:
            self._loads = self._loads or LoadCostEstimator()
        if self._loads:
            self._loads.start(reservation, submit, now, has_room=self._has_room(counter))
        return reservation

    def _has_room(self, counter: LoadCounter) -> bool:
        needed_tokens = counter.queued_prefill_tokens + counter.queued_load_tokens
        return needed_tokens <= (1 - self.kv_usage()) * self._capacity_tokens

    def tick(self, now: float, load: Load | LoadCounter) -> None:
        """Call after the outputs of a step, and after a stream has come or gone."""
        self.speed.tick(now, load)
        if self._link:
            self._link.tick(now, load, self.speed.rates or Rates())
        if self._loads:
            self._loads.tick(now, load, self.speed.rates)
            self.load_costs, self.deepest_tier = self._loads.costs, self._loads.costs.deepest_tier

    def close(self, reservation: LoadReservation) -> None:
        reservation.close()
        if self._link:
            self._link.forget(reservation)
        if self._loads:
            self._loads.forget(reservation)
        if self._held:
            self._held.remove(reservation)

    def add(self, delta: Delta, reservation: LoadReservation, submit: Submit) -> None:
        """Counts a delta, and adds its tokens to the stream's reservation."""
        self._on_output()
        if reservation.is_decoding and delta.token_ids and delta.details is None and delta.cached_tokens is None:
            # Nearly every delta.
            self.speed.add_decode(len(delta.token_ids), reservation.held_tokens)
            reservation.add_output(len(delta.token_ids))
            return
        request = submit.request
        if delta.details and delta.details.prompt_ids:
            reservation.correct_prompt(
                reservation.prompt_tokens + len(delta.details.prompt_ids) - request.prompt_tokens
            )
        if delta.details and delta.details.token_counts and delta.details.token_counts[0]:
            reservation.correct_prompt(delta.details.token_counts[0])
        # After a hand-off, the count is that of the prefill worker.
        if delta.cached_tokens is not None and not submit.handoff:
            # An engine file can claim anything.
            cached_tokens = min(delta.cached_tokens, reservation.prompt_tokens)
            if self._counts_hits:
                self.hits.add(prompt_tokens=reservation.prompt_tokens, cached_tokens=cached_tokens)
            computed_tokens = reservation.prompt_tokens - cached_tokens
        else:
            computed_tokens = reservation.prefill_tokens
        if request.pooling:
            self.speed.add_prefill(reservation.prompt_tokens, 0)
        if (tokens := len(delta.token_ids)) or submit.is_prefill_only:
            if reservation.is_decoding:
                self.speed.add_decode(tokens, reservation.held_tokens)
            else:
                self.speed.add_prefill(
                    computed_tokens, reservation.prompt_tokens - computed_tokens / 2, reservation.load_tokens
                )
                if self._loads:
                    self._loads.note_first_token(reservation)
                if self._link:
                    self._link.note_first_token(reservation)
            reservation.add_output(tokens)
            if self._held:
                self._held.add(reservation, request)


class HeldBlocks:
    """Estimates the KV usage of an engine that does not report it. A stream counts from its first token on."""

    def __init__(self, engine: EngineInfo) -> None:
        self._engine = engine
        self._prompts: dict[LoadReservation, list[int]] = {}
        self._holders: Counter[int] = Counter()

    def add(self, reservation: LoadReservation, request: TokenRequest) -> None:
        if reservation.is_decoding and reservation not in self._prompts:
            hashes = block_hashes(
                request.token_ids, self._engine.block_size, root_hash(request.cache_salt, request.adapter)
            )
            self._prompts[reservation] = hashes
            self._holders.update(hashes)

    def remove(self, reservation: LoadReservation) -> None:
        for block in self._prompts.pop(reservation, ()):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]

    def usage(self) -> float:
        """A block that several prompts share counts once."""
        size = self._engine.block_size
        tails = sum(reservation.held_tokens / size - len(hashes) for reservation, hashes in self._prompts.items())
        return min(1, (len(self._holders) + tails) / self._engine.total_blocks)


class RateEstimator:
    """Learns an engine's rates from nothing but the times of its outputs, so that it works for any engine.

    It fits the busy time to four counts: steps, tokens prefilled, tokens attended to, and pairs of tokens in prefills.
    """

    def __init__(self) -> None:
        self.rates: Rates | None = None
        self._decoding_streams = 1
        # The normal equations of a least-squares fit. The unknowns are multiples of the defaults.
        self._moments = [[0.0] * len(_DEFAULTS) for _ in _DEFAULTS]
        self._targets = [0.0] * len(_DEFAULTS)
        self._multiples = [1.0] * len(_DEFAULTS)
        self._recent_tokens = self._recent_pairs = 0.0
        self._evidence = 0.0
        self._start(None)

    def add_prefill(self, tokens: int, position: float, loaded_tokens: int = 0) -> None:
        """A stream has its first token. `position` is the mean place in its prompt of the tokens that were computed."""
        self._pairs += tokens * position
        self._loaded_tokens += loaded_tokens
        self._prefill_tokens += tokens
        self._prompts += 1
        self._has_news = True

    def discard_sample(self) -> None:
        """The engine has spent time on something else, such as loading an adapter."""
        self._start(None)

    def add_decode(self, tokens: int, held_tokens: int) -> None:
        """A stream has further tokens."""
        self._steps += tokens / self._decoding_streams
        self._attended_tokens += tokens * held_tokens
        self._has_news = True

    def tick(self, now: float, load: Load | LoadCounter) -> None:
        """Call after the outputs of a step, and after a stream has come or gone."""
        streams, prefilling_streams = load.streams, load.prefilling_streams
        self._decoding_streams = max(1, streams - prefilling_streams)
        if self._has_news and self._started_at is not None:
            is_whole = not prefilling_streams and (self._prompts or self._steps >= _MIN_STEPS or not streams)
            if is_whole or self._steps >= _MAX_STEPS or self._prompts >= _MAX_PROMPTS:
                self._learn(now - self._started_at)
                self._start(now)
        self._has_news = False
        if not streams:
            self._start(None)
        elif self._started_at is None:
            self._start(now)

    def _start(self, now: float | None) -> None:
        self._started_at = now
        self._steps = self._pairs = 0.0
        self._prefill_tokens = self._loaded_tokens = self._attended_tokens = self._prompts = 0
        self._has_news = False

    def _learn(self, elapsed_s: float) -> None:
        counts = (max(1, self._steps), self._prefill_tokens, self._attended_tokens, self._pairs)
        terms = list(map(mul, counts, _DEFAULTS))
        if self.rates:
            elapsed_s = min(elapsed_s, _MAX_SURPRISE * sum(map(mul, terms, self._multiples)))
        # With no stream decoding, the engine may have spent the time waiting for a load.
        if elapsed_s <= 0 or (self._loaded_tokens > self._prefill_tokens and self._steps <= self._prompts):
            return
        # Noise grows with a sample's length, so a long one must not count for its square.
        weight = 1 / sum(terms)
        for i, term in enumerate(terms):
            self._targets[i] = _MEMORY * self._targets[i] + weight * term * elapsed_s
            self._moments[i] = [
                _MEMORY * old + weight * term * x for old, x in zip(self._moments[i], terms, strict=True)
            ]
        # Multiplicative updates keep every rate positive, and keep the ratios that the samples say nothing about.
        multiples = self._multiples
        for _ in range(_REFINEMENTS):
            fitted = [sum(map(mul, row, multiples)) for row in self._moments]
            overall = sum(self._targets) / sum(fitted)
            steps = zip(multiples, self._targets, fitted, strict=True)
            multiples = [multiple * (target / fit if fit > 1e-12 else overall) for multiple, target, fit in steps]
        self._multiples = [max(multiple, _FLOOR * max(multiples)) for multiple in multiples]
        self._evidence += max(1 / _ENOUGH_SAMPLES, elapsed_s / _ENOUGH_S)
        self._recent_tokens = _MEMORY * self._recent_tokens + self._prefill_tokens
        self._recent_pairs = _MEMORY * self._recent_pairs + self._pairs
        if self._evidence >= 1:
            step_s, first_token_s, held_token_s, pair_s = map(mul, self._multiples, _DEFAULTS)
            position = self._recent_pairs / self._recent_tokens if self._recent_pairs else 0
            self.rates = Rates(step_s, first_token_s + pair_s * position, held_token_s, pair_s, position)
