"""What a worker measures of its engine, over the streams of all frontends: cache hits, KV usage and speed."""

from collections.abc import Callable

from warmroute.engines.engine import Engine
from warmroute.protocol.deltas import Delta
from warmroute.protocol.requests import TokenRequest
from warmroute.routing.load import Booking, HitCounter
from warmroute.routing.speed import Speedometer
from warmroute.worker.held_blocks import HeldBlocks


class Meter:
    def __init__(self, engine: Engine, on_output: Callable[[], None]) -> None:
        self._on_output = on_output
        self.hits = engine.hits or HitCounter()
        self.speed = Speedometer()
        self._engine = engine
        self._held = HeldBlocks(engine.info) if engine.info.has_kv_events and engine.kv_usage() is None else None

    def kv_usage(self) -> float:
        return self._held.usage() if self._held else self._engine.kv_usage() or 0

    def close(self, booking: Booking) -> None:
        booking.close()
        if self._held:
            self._held.remove(booking)

    def add(self, delta: Delta, booking: Booking, request: TokenRequest) -> None:
        """Books the delta, too."""
        self._on_output()
        if delta.details and delta.details.prompt_ids:
            booking.prompt_tokens += len(delta.details.prompt_ids) - request.prompt_tokens
        if delta.details and delta.details.token_counts and delta.details.token_counts[0]:
            booking.prompt_tokens = delta.details.token_counts[0]
        if delta.cached_tokens is not None:
            # An engine file can claim anything.
            cached_tokens = min(delta.cached_tokens, booking.prompt_tokens)
            if not self._engine.hits:
                self.hits.add(prompt_tokens=booking.prompt_tokens, cached_tokens=cached_tokens)
            computed_tokens = booking.prompt_tokens - cached_tokens
        else:
            computed_tokens = booking.prefill_tokens
        if tokens := len(delta.token_ids):
            if booking.is_decoding:
                self.speed.add_decode(tokens, booking.held_tokens)
            else:
                self.speed.add_prefill(computed_tokens)
            booking.add_output(tokens)
            if self._held:
                self._held.add(booking, request)
