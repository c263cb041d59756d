"""What a worker measures of its engine, over the streams of all frontends: cache hits and speed."""

from warmroute.protocol.requests import Delta
from warmroute.routing.load import Booking, HitCounter
from warmroute.routing.speed import Speedometer


class Meter:
    def __init__(self) -> None:
        self.hits = HitCounter()
        self.speed = Speedometer()

    def add(self, delta: Delta, booking: Booking) -> None:
        """Books the delta, too."""
        if delta.cached_tokens is not None:
            # An engine file can claim anything.
            cached_tokens = min(delta.cached_tokens, booking.prompt_tokens)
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
