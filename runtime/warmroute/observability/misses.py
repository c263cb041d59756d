"""Explains why a prompt's tokens were not found in the cache: never seen, evicted, or held by another worker.

The router's indexes say what each worker holds now. `PrefixHistory` adds what was there before, which is all that has
to be remembered for this.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

# One block is remembered for so many tokens, which is also about how exactly an evicted prefix's end is known.
_SAMPLE_TOKENS = 256
# The history has two sets of at most this size. That is 15 to 30 million tokens, and up to 25 MB.
_GENERATION_HASHES = 1 << 17
# Samples from evictions fall at uneven places, so a known prefix can have gaps of this many strides.
_GAP_STRIDES = 3
# The window of the hit rate.
_RECENT_REQUESTS = 1000


class Misses(NamedTuple):
    """The uncached tokens of one or more prompts, by cause. The names are labels and fields that users depend on."""

    never_seen: int = 0
    evicted: int = 0
    passed_over: int = 0


class TierTokens(NamedTuple):
    """The cached tokens of one or more prompts, by the tier that they come from. Users depend on these names too."""

    gpu: int = 0
    host: int = 0
    storage: int = 0


class CacheForecast(NamedTuple):
    """What the router knew of a prompt when it chose the worker. Each count is of tokens from the prompt's start."""

    prompt_tokens: int
    # On the chosen worker.
    predicted: TierTokens
    # On the worker that held the most, and that worker's id.
    held_tokens: int
    holder: str
    # On any worker, now or earlier.
    known_tokens: int
    has_volume: bool = False

    @property
    def predicted_tokens(self) -> int:
        return sum(self.predicted)

    def rescaled(self, prompt_tokens: int) -> "CacheForecast":
        """For a prompt that a worker has tokenized, whose length the router could only guess."""
        if prompt_tokens == self.prompt_tokens:
            return self
        counts = (self.held_tokens, self.known_tokens, *self.predicted)
        held, known, *predicted = (count * prompt_tokens // self.prompt_tokens for count in counts)
        return CacheForecast(prompt_tokens, TierTokens(*predicted), held, self.holder, known, self.has_volume)

    def by_tier(self, found_tokens: int) -> TierTokens:
        """Engines give one count for a request, which this splits as predicted.

        What was not foreseen is put down to the shared volume if there is one, since news of that comes late.
        """
        gpu = min(found_tokens, self.predicted.gpu)
        host = min(found_tokens - gpu, self.predicted.host)
        storage = (
            found_tokens - gpu - host if self.has_volume else min(found_tokens - gpu - host, self.predicted.storage)
        )
        return TierTokens(found_tokens - host - storage, host, storage)

    def explain(self, found_tokens: int) -> Misses:
        """What was predicted and then not found counts as evicted, between the decision and the engine's look-up."""
        known_tokens = max(self.known_tokens, found_tokens)
        passed_over = max(0, self.held_tokens - max(self.predicted_tokens, found_tokens))
        return Misses(max(0, self.prompt_tokens - known_tokens), known_tokens - found_tokens - passed_over, passed_over)


class PrefixHistory:
    """A sample of the blocks that a group's workers have held lately.

    A block's hash stands for all of the prompt before it, so one remembered block shows that this much was seen.
    """

    def __init__(self, generation_hashes: int = _GENERATION_HASHES) -> None:
        self._limit = generation_hashes
        self._recent: set[int] = set()
        self._older: set[int] = set()

    def __len__(self) -> int:
        return len(self._recent) + len(self._older)

    def add(self, hashes: Sequence[int], block_size: int) -> None:
        """Takes a run of blocks that a worker has stored or evicted."""
        sample = [*hashes[:: _stride(block_size)], *hashes[-1:]][: self._limit]
        if len(self._recent) + len(sample) > self._limit:
            self._older, self._recent = self._recent, set()
        self._recent.update(sample)

    def known_blocks(self, hashes: Sequence[int], block_size: int, held_blocks: int) -> int:
        """Counts the blocks at a prompt's start that were seen, of which the first `held_blocks` are known to be."""
        known, gap = held_blocks, _GAP_STRIDES * _stride(block_size)
        while True:
            ahead = hashes[known : known + gap]
            if not (seen := self._recent.intersection(ahead) | self._older.intersection(ahead)):
                return known
            known += 1 + max(map(ahead.index, seen))


def _stride(block_size: int) -> int:
    return max(1, _SAMPLE_TOKENS // block_size)


_Counts = TypeVar("_Counts", Misses, TierTokens)


def add_up(counts: Sequence[_Counts]) -> _Counts:
    """There must be at least one."""
    return type(counts[0])(*map(sum, zip(*counts, strict=True)))


class RecentPrompts:
    """The hits and the misses of a model's latest requests, for `warmroute status`."""

    def __init__(self) -> None:
        self.hits = deque([TierTokens()], maxlen=_RECENT_REQUESTS)
        self.misses = deque([Misses()], maxlen=_RECENT_REQUESTS)
