"""Running counts of a worker's work and of its cache hits."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from warmroute.protocol.frames import Hits, Load

# The window of the hit rate in vLLM's own log line.
_RECENT_REQUESTS = 1000


@dataclass(slots=True)
class LoadBook:
    streams: int = 0
    prefilling_streams: int = 0
    queued_prefill_tokens: int = 0
    held_tokens: int = 0

    def swap(self, old: Load, new: Load) -> None:
        """Replaces a share that someone else reports."""
        self.streams += new.streams - old.streams
        self.prefilling_streams += new.prefilling_streams - old.prefilling_streams
        self.queued_prefill_tokens += new.queued_prefill_tokens - old.queued_prefill_tokens
        self.held_tokens += new.held_tokens - old.held_tokens


def add_loads(loads: Iterable[Load | LoadBook]) -> Load:
    streams = prefilling_streams = queued_prefill_tokens = held_tokens = 0
    for load in loads:
        streams += load.streams
        prefilling_streams += load.prefilling_streams
        queued_prefill_tokens += load.queued_prefill_tokens
        held_tokens += load.held_tokens
    return Load(streams, prefilling_streams, queued_prefill_tokens, held_tokens)


class Booking:
    """One stream's share of a LoadBook. Whatever it adds, `close` takes back."""

    def __init__(self, book: LoadBook, *, prompt_tokens: int, prefill_tokens: int) -> None:
        self._book = book
        self.prompt_tokens = self.held_tokens = prompt_tokens
        self.prefill_tokens = prefill_tokens
        self.is_decoding = False
        book.streams += 1
        book.prefilling_streams += 1
        book.held_tokens += prompt_tokens
        book.queued_prefill_tokens += prefill_tokens

    def add_output(self, tokens: int) -> None:
        if not self.is_decoding:
            self._end_prefill()
            self.is_decoding = True
        self.held_tokens += tokens
        self._book.held_tokens += tokens

    def close(self) -> None:
        self._book.streams -= 1
        self._book.held_tokens -= self.held_tokens
        if not self.is_decoding:
            self._end_prefill()

    def _end_prefill(self) -> None:
        self._book.prefilling_streams -= 1
        self._book.queued_prefill_tokens -= self.prefill_tokens


class HitCounter:
    def __init__(self) -> None:
        self.hits = Hits()
        # The totals before each recent request.
        self._earlier: deque[Hits] = deque(maxlen=_RECENT_REQUESTS)

    def add(self, *, prompt_tokens: int, cached_tokens: int) -> None:
        self._earlier.append(self.hits)
        start = self._earlier[0]
        prompt_tokens += self.hits.prompt_tokens
        cached_tokens += self.hits.cached_tokens
        rate = (cached_tokens - start.cached_tokens) / (prompt_tokens - start.prompt_tokens)
        self.hits = Hits(prompt_tokens, cached_tokens, rate)
