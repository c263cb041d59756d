"""A frontend's picture of which prefixes one worker holds, and in which tier."""

import ctypes
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, islice, repeat, takewhile
from sys import getsizeof

from warmroute.kv.hashing import Prefix
from warmroute.protocol.frames import CacheChange, EngineInfo, Window
from warmroute.protocol.kv_events import GPU, HOST, STORAGE

# With the 48 bytes of a hash, this bounds what a block costs. A set that has just grown can take up to 128.
_MAX_TABLE_BYTES_PER_BLOCK = 96
# Engines evict runs of blocks, and a look-up is a trip to main memory.
_CHECKED_STRIDE = 8


def _untracked(blocks: set[int]) -> set[int]:
    """Hides a set from the garbage collector.

    A full garbage collection would otherwise visit every block, and stall all streams for most of a second in a large
    fleet. A set of integers cannot be part of a cycle.
    """
    ctypes.pythonapi["PyObject_GC_UnTrack"](ctypes.py_object(blocks))
    return blocks


def _changed(blocks: set[int], change: CacheChange, *, gains: bool) -> set[int]:
    """Applies a change to a set, which either gains the stored blocks or loses them to another tier."""
    if gains:
        blocks.update(change.stored)
    elif not blocks:
        return blocks
    else:
        blocks.difference_update(change.stored)
    blocks.difference_update(change.removed)
    is_sparse = getsizeof(blocks) > _MAX_TABLE_BYTES_PER_BLOCK * (len(blocks) + 16)
    return _untracked(blocks.copy()) if is_sparse else blocks


class _Checkpoints:
    """The places in prompts from which a hybrid model's sliding-window and Mamba layers can go on."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        self._blocks = [_untracked(set()) for _ in windows]

    def apply(self, window: int, change: CacheChange, *, gains: bool) -> None:
        self._blocks[window] = _changed(self._blocks[window], change, gains=gains)

    def copy(self) -> "_Checkpoints":
        twin = _Checkpoints(self._windows)
        twin._blocks = [_untracked(blocks.copy()) for blocks in self._blocks]
        return twin

    def last(self, hashes: Sequence[int], count: int) -> int:
        """Returns how many hashes lead up to the last such place among the first `count`."""
        ends = compress(range(count, 0, -1), map(self._blocks[0].__contains__, reversed(hashes[:count])))
        return next((end for end in ends if self._has_windows(hashes, end)), 0)

    def _has_windows(self, hashes: Sequence[int], end: int) -> bool:
        for window, blocks in zip(self._windows, self._blocks, strict=True):
            start = max(window.stride - 1, end - 1 - (window.blocks - 1) * window.stride)
            if end % window.stride or not all(map(blocks.__contains__, hashes[start : end : window.stride])):
                return False
        return True


class PrefixIndex:
    """The blocks that the engine has reported, and those that requests in flight are about to add.

    Each block is kept once, under the quickest tier that holds it. Unless a method says otherwise, it is about the GPU.
    """

    def __init__(self, engine: EngineInfo) -> None:
        self.block_size = engine.block_size
        self._blocks: set[int] | dict[int, None] = _untracked(set())
        self._provisional: set[int] = set()
        self.host = _untracked(set())
        self.storage = _untracked(set())
        # For a hybrid model: as in CacheChange, and the checkpoints that prompts in flight will leave at their ends.
        self._stride = 1
        self._checkpoints: _Checkpoints | None = None
        self._provisional_ends: set[int] = set()
        self._checkpoints_in_any_tier: _Checkpoints | None = None
        # Whether a look at a prompt's next block fails to tell if more of the prompt can be loaded.
        self.has_hidden_loads = False

    def __len__(self) -> int:
        return len(self._blocks)

    @property
    def cached_tokens(self) -> int:
        return len(self._blocks) * self._stride * self.block_size

    def is_provisional(self, hashes: Sequence[int], count: int) -> bool:
        """Whether a hit of so many hashes depends on a request in flight."""
        last = hashes[count - 1]
        if self._checkpoints and self._checkpoints.last(hashes, count) != count:
            return True
        return last in self._provisional and last not in self._blocks

    def matched_blocks(self, hashes: Sequence[int]) -> int:
        """Counts the hashes of a prompt that would be a hit. A small hole among reported blocks can go unnoticed."""
        blocks, whole = self._blocks, self._whole_blocks(hashes)
        checked = _CHECKED_STRIDE * len(list(takewhile(blocks.__contains__, whole[::_CHECKED_STRIDE])))
        start = max(0, checked - _CHECKED_STRIDE)
        for count, block in enumerate(whole[start:], start):
            if block not in blocks and block not in self._provisional:
                return self._usable(hashes, count)
        return self._usable(hashes, len(whole))

    def estimate_blocks(self, hashes: Sequence[int], guess: int) -> int:
        """Counts the same by bisection, which takes two look-ups if the guess is right.

        The count can be too high where an engine has evicted the middle of a prefix. vLLM evicts from the end.
        """
        blocks, provisional, stride = self._blocks, self._provisional, self._stride
        low, high, probe = 0, len(hashes) // stride, (guess := guess // stride)
        while low < high:
            if not low <= probe < high:
                probe = (low + high) // 2
            if (block := hashes[(probe + 1) * stride - 1]) in blocks or block in provisional:
                low = probe + 1
            else:
                high, probe = probe, guess - 1
        return self._usable(hashes, low) if self._checkpoints or stride > 1 else low

    def estimate_loads(self, hashes: Sequence[int], gpu_blocks: int) -> tuple[int, int]:
        """Returns where the hit ends with host memory, and where it ends with storage too. It goes by bisection."""
        blocks, host, storage, stride = self._blocks, self.host, self.storage, self._stride
        whole, start = self._whole_blocks(hashes), gpu_blocks // stride
        in_host = bisect_left(whole, True, start, key=lambda block: block not in host and block not in blocks)
        if in_host < len(whole) and whole[in_host] in storage:
            in_any = bisect_left(whole, True, in_host, key=lambda block: block not in storage and block not in host)
        else:
            in_any = in_host
        return self._loadable(hashes, gpu_blocks, in_host * stride), self._loadable(hashes, gpu_blocks, in_any * stride)

    def count_loads(
        self, hashes: Sequence[int], gpu_blocks: int, shared_blocks: int, deepest_tier: int
    ) -> tuple[int, int]:
        """Counts exactly the hashes that would come from host memory, and from storage, after the hit on the GPU."""
        tiers = [self.host, self._blocks, self.storage] if deepest_tier == STORAGE else [self.host, self._blocks]
        whole, stride, end = self._whole_blocks(hashes), self._stride, gpu_blocks
        if deepest_tier == STORAGE:
            end = max(end, shared_blocks)
        if deepest_tier != GPU and (self.host or self.storage):
            reach = end // stride
            while run := max(len(list(takewhile(each.__contains__, islice(whole, reach, None)))) for each in tiers):
                reach += run
            end = self._loadable(hashes, end, reach * stride)
        loaded = whole[gpu_blocks // stride : end // stride]
        in_host = stride * (sum(map(self.host.__contains__, loaded)) + sum(map(self._blocks.__contains__, loaded)))
        return (in_host := min(in_host, end - gpu_blocks)), end - gpu_blocks - in_host

    def _loadable(self, hashes: Sequence[int], start: int, end: int) -> int:
        """A hybrid model's hit must end at a checkpoint, in whichever tier."""
        checkpoints = self._checkpoints_in_any_tier
        return max(start, checkpoints.last(hashes, end) if checkpoints and end > start else end)

    def apply(self, change: CacheChange) -> None:
        assert isinstance(self._blocks, set)
        self.block_size = change.block_size
        if change.reset:
            for blocks in (self._blocks, self.host, self.storage):
                blocks.clear()
            self._stride, self._checkpoints = change.stride, _Checkpoints(change.windows) if change.windows else None
            self._checkpoints_in_any_tier, self.has_hidden_loads = None, False
        if change.tier != GPU and not self.has_hidden_loads and (self._checkpoints or self._stride > 1):
            self._checkpoints_in_any_tier, self.has_hidden_loads = self._checkpoints and self._checkpoints.copy(), True
        if change.window is None:
            self._blocks = _changed(self._blocks, change, gains=change.tier == GPU)
            self.host = _changed(self.host, change, gains=change.tier == HOST)
            self.storage = _changed(self.storage, change, gains=change.tier == STORAGE)
        elif self._checkpoints:
            self._checkpoints.apply(change.window, change, gains=change.tier == GPU)
            if self._checkpoints_in_any_tier:
                self._checkpoints_in_any_tier.apply(change.window, change, gains=True)

    def hold(self, missing: Sequence[int]) -> None:
        self._provisional.update(missing)
        self._provisional_ends.update(missing[-1:])

    def release(self, missing: Sequence[int]) -> None:
        self._provisional.difference_update(missing)
        self._provisional_ends.difference_update(missing[-1:])

    def _whole_blocks(self, hashes: Sequence[int]) -> Sequence[int]:
        return hashes if self._stride == 1 else hashes[self._stride - 1 :: self._stride]

    def _usable(self, hashes: Sequence[int], whole_blocks: int) -> int:
        """Turns a count of whole blocks of full attention into the hashes that all layers can skip, by vLLM's rule."""
        count = whole_blocks * self._stride
        tail = range(min(count + self._stride - 1, len(hashes)), count, -1)
        count = next((end for end in tail if hashes[end - 1] in self._blocks), count)
        if self._checkpoints is None:
            return count
        reported = self._checkpoints.last(hashes, count)
        expected = map(self._provisional_ends.__contains__, reversed(hashes[reported:count]))
        return next(compress(range(count, reported, -1), expected), reported)

    def note_computed(self, hashes: Sequence[int]) -> None:
        """A prompt has been computed. The engine's events say so too, and better."""

    def note_gap(self, *, was_too_hopeful: bool) -> bool:
        """The engine's hits have differed from ours for a while. Returns whether a snapshot could mend that.

        None would show the hits that an engine finds in a tier of which it sends no events.
        """
        return was_too_hopeful


def holding_more(indexes: Iterable[PrefixIndex], prefix: Prefix, tokens: int) -> list[int]:
    """Returns the places of the indexes that may hold more than so many tokens of a prompt, in any tier.

    It runs for every worker of a large fleet, so it makes no call, and looks for one block: the next whole one.
    """
    places, size, stride, block = [], 0, 0, None
    for place, index in enumerate(indexes):
        if index.block_size != size or index._stride != stride:
            size, stride = index.block_size, index._stride
            hashes, end = prefix.hashes(size), (tokens // (size * stride) + 1) * stride
            block = hashes[end - 1] if end <= len(hashes) else None
        if block in index._blocks or block in index._provisional or block in index.host or block in index.storage:
            places.append(place)
    return places


class PredictedIndex(PrefixIndex):
    """The index of an engine without events: an LRU cache of what was sent there, sized by the engine's hits."""

    _blocks: dict[int, None]

    def __init__(self, engine: EngineInfo) -> None:
        super().__init__(engine)
        self._blocks = {}
        self._capacity = self._max_capacity = engine.total_blocks

    def apply(self, change: CacheChange) -> None:
        """Its snapshots are empty."""

    def note_computed(self, hashes: Sequence[int]) -> None:
        # What it has of a prompt is always the start.
        self._forget(list(takewhile(self._blocks.__contains__, hashes)))
        # Backwards, because engines evict the end of a prefix before its start.
        self._blocks.update(zip(reversed(hashes), repeat(None)))
        self._evict()

    def note_gap(self, *, was_too_hopeful: bool) -> bool:
        wanted = len(self._blocks) // 2 if was_too_hopeful else 2 * self._capacity
        self._capacity = min(self._max_capacity, max(1, self._max_capacity // 256, wanted))
        self._evict()
        return False

    def _evict(self) -> None:
        self._forget(list(islice(self._blocks, max(0, len(self._blocks) - self._capacity))))

    def _forget(self, hashes: Sequence[int]) -> None:
        # A deque with no room runs the loop outside the interpreter.
        deque(map(self._blocks.pop, hashes, repeat(None)), maxlen=0)
