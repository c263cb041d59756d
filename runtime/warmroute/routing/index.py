"""A frontend's picture of which prefixes one worker holds."""

import ctypes
from collections.abc import Sequence
from itertools import islice, takewhile
from sys import getsizeof

from warmroute.protocol.cache import CacheChange, EngineInfo

# With the 48 bytes of a hash, this bounds what a block costs. A set that has just grown can take up to 128.
_MAX_TABLE_BYTES_PER_BLOCK = 96
# Engines evict runs of blocks, and a look-up is a trip to main memory.
_CHECKED_STRIDE = 8


def _untracked(blocks: set[int]) -> set[int]:
    """A full garbage collection would otherwise visit every block, and stall all streams for most of a second in a
    large fleet. A set of integers cannot be part of a cycle."""
    ctypes.pythonapi["PyObject_GC_UnTrack"](ctypes.py_object(blocks))
    return blocks


class PrefixIndex:
    """The blocks that the engine has reported, and those that requests in flight are about to add."""

    def __init__(self, engine: EngineInfo) -> None:
        self.block_size = engine.block_size
        self._blocks: set[int] | dict[int, None] = _untracked(set())
        self._provisional: set[int] = set()

    def __len__(self) -> int:
        return len(self._blocks)

    def __contains__(self, block: int) -> bool:
        """A provisional block is not."""
        return block in self._blocks

    def matched_blocks(self, hashes: Sequence[int]) -> int:
        """How many of a prompt's first blocks are here. A small hole among reported ones can go unnoticed."""
        blocks = self._blocks
        checked = _CHECKED_STRIDE * len(list(takewhile(blocks.__contains__, hashes[::_CHECKED_STRIDE])))
        start = max(0, checked - _CHECKED_STRIDE)
        for count, block in enumerate(hashes[start:], start):
            if block not in blocks and block not in self._provisional:
                return count
        return len(hashes)

    def estimate_blocks(self, hashes: Sequence[int], guess: int) -> int:
        """The same by bisection, which takes two look-ups if the guess is right.

        It can be too high where an engine has evicted the middle of a prefix, which one that evicts from the end does
        not do.
        """
        blocks, provisional = self._blocks, self._provisional
        low, high, probe = 0, len(hashes), guess
        while low < high:
            if not low <= probe < high:
                probe = (low + high) // 2
            if hashes[probe] in blocks or hashes[probe] in provisional:
                low = probe + 1
            else:
                high, probe = probe, guess - 1
        return low

    def apply(self, change: CacheChange) -> None:
        assert isinstance(self._blocks, set)
        self.block_size = change.block_size
        if change.reset:
            self._blocks.clear()
        self._blocks.update(change.stored)
        self._blocks.difference_update(change.removed)
        if getsizeof(self._blocks) > _MAX_TABLE_BYTES_PER_BLOCK * (len(self._blocks) + 16):
            self._blocks = _untracked(self._blocks.copy())

    def hold(self, missing: Sequence[int]) -> None:
        self._provisional.update(missing)

    def release(self, missing: Sequence[int]) -> None:
        self._provisional.difference_update(missing)

    def note_computed(self, hashes: Sequence[int]) -> None:
        """A prompt has been computed. The engine's events say so too, and better."""

    def note_gap(self, *, was_too_hopeful: bool) -> None:
        """The engine's hits have differed from ours for a while. A snapshot will follow."""


class PredictedIndex(PrefixIndex):
    """For an engine without events: an LRU cache of what was sent there, whose size follows the engine's hits."""

    _blocks: dict[int, None]

    def __init__(self, engine: EngineInfo) -> None:
        super().__init__(engine)
        self._blocks = {}
        self._capacity = self._max_capacity = engine.total_blocks

    def apply(self, change: CacheChange) -> None:
        """Its snapshots are empty."""

    def note_computed(self, hashes: Sequence[int]) -> None:
        # Backwards, because engines evict the end of a prefix before its start.
        for block in reversed(hashes):
            self._blocks[block] = self._blocks.pop(block, None)
        self._evict()

    def note_gap(self, *, was_too_hopeful: bool) -> None:
        wanted = len(self._blocks) // 2 if was_too_hopeful else 2 * self._capacity
        self._capacity = min(self._max_capacity, max(1, self._max_capacity // 256, wanted))
        self._evict()

    def _evict(self) -> None:
        for block in list(islice(self._blocks, max(0, len(self._blocks) - self._capacity))):
            del self._blocks[block]
