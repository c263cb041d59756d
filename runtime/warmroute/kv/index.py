"""A frontend's picture of which prefixes one worker holds, and in which tier."""

import ctypes
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence
from itertools import compress, islice, takewhile
from math import isqrt
from sys import getsizeof

from warmroute.protocol.frames import CacheChange, EngineInfo, Window
from warmroute.protocol.kv_events import GPU, HOST, STORAGE

# With the 48 bytes of a hash, this bounds what a block costs. A set that has just grown can take up to 128.
_MAX_TABLE_BYTES_PER_BLOCK = 96
# Engines evict runs of blocks, and a look-up is a trip to main memory. So a match skips blocks, more in a long prompt.
_LEAST_CHECKED_STRIDE = 8


def _untracked(blocks: set[int]) -> set[int]:
    """Hides a set from the garbage collector.

    A full garbage collection would otherwise visit every block, and stall all streams for most of a second in a large
    fleet. A set of integers cannot be part of a cycle.
    """
    ctypes.pythonapi["PyObject_GC_UnTrack"](ctypes.py_object(blocks))
    return blocks


def _apply(blocks: set[int], change: CacheChange, *, gains: bool) -> None:
    """Applies a change to a set, which either gains the stored blocks or loses them to another tier."""
    if gains:
        blocks.update(change.stored)
    elif not blocks:
        return
    else:
        blocks.difference_update(change.stored)
    blocks.difference_update(change.removed)
    _shrink_if_sparse(blocks)


def _shrink_if_sparse(blocks: set[int]) -> None:
    if getsizeof(blocks) > _MAX_TABLE_BYTES_PER_BLOCK * (len(blocks) + 16):
        # This gives the same set a new table of the right size.
        blocks &= blocks


class _Checkpoints:
    """The places in prompts from which a hybrid model's sliding-window and Mamba layers can go on."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self._windows = windows
        self._blocks = [_untracked(set()) for _ in windows]

    def apply(self, window: int, change: CacheChange, *, gains: bool) -> None:
        _apply(self._blocks[window], change, gains=gains)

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
        self._blocks = _untracked(set())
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
        stride = max(_LEAST_CHECKED_STRIDE, isqrt(len(whole)))
        checked = stride * len(list(takewhile(blocks.__contains__, whole[::stride])))
        start = max(0, checked - stride)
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
        self.block_size = change.block_size
        if change.reset:
            for blocks in (self._blocks, self.host, self.storage):
                blocks.clear()
            self._stride, self._checkpoints = change.stride, _Checkpoints(change.windows) if change.windows else None
            self._checkpoints_in_any_tier, self.has_hidden_loads = None, False
        if change.tier != GPU and not self.has_hidden_loads and (self._checkpoints or self._stride > 1):
            self._checkpoints_in_any_tier, self.has_hidden_loads = self._checkpoints and self._checkpoints.copy(), True
        if change.window is None:
            _apply(self._blocks, change, gains=change.tier == GPU)
            _apply(self.host, change, gains=change.tier == HOST)
            _apply(self.storage, change, gains=change.tier == STORAGE)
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

    @property
    def layout(self) -> tuple[int, int]:
        """The tokens to a hash, and the hashes to a whole block. Only a reset changes them."""
        return self.block_size, self._stride

    def block_sets(self, *, with_lower_tiers: bool) -> list[set[int]]:
        """Returns the sets that hold its blocks, for a quick search of many indexes. They stay the same objects."""
        return [self._blocks, self._provisional, *((self.host, self.storage) if with_lower_tiers else ())]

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


class PredictedIndex(PrefixIndex):
    """The index of an engine without events: an LRU cache of what was sent there, sized by the engine's hits.

    It keeps the order of runs of blocks, which costs less than that of each block. A run is the part of a prompt that
    no later prompt has shared.
    """

    def __init__(self, engine: EngineInfo) -> None:
        super().__init__(engine)
        self._capacity = self._max_capacity = engine.total_blocks
        # By the number of the prompt, with the earliest first.
        self._runs: OrderedDict[int, tuple[int, ...]] = OrderedDict()
        self._number_by_first_block: dict[int, int] = {}
        self._prompts = 0

    def apply(self, change: CacheChange) -> None:
        """Its snapshots are empty."""

    def note_computed(self, hashes: Sequence[int]) -> None:
        known = 0
        while known < len(hashes) and hashes[known] in self._number_by_first_block:
            known += self._take_shared_start(hashes, known)
        self._blocks.update(hashes[known:])
        self._prompts += 1
        self._set_run(self._prompts, tuple(hashes))
        self._evict()

    def note_gap(self, *, was_too_hopeful: bool) -> bool:
        wanted = len(self._blocks) // 2 if was_too_hopeful else 2 * self._capacity
        self._capacity = min(self._max_capacity, max(1, self._max_capacity // 256, wanted))
        self._evict()
        return False

    def _take_shared_start(self, hashes: Sequence[int], start: int) -> int:
        """Cuts from the run that begins with `hashes[start]` the blocks that the prompt has too, and counts them."""
        run = self._runs[number := self._number_by_first_block.pop(hashes[start])]
        places = range(min(len(run), len(hashes) - start))
        shared = bisect_left(places, True, key=lambda place: run[place] != hashes[start + place])
        self._set_run(number, run[shared:])
        return shared

    def _evict(self) -> None:
        while (excess := len(self._blocks) - self._capacity) > 0:
            number, run = next(iter(self._runs.items()))
            del self._number_by_first_block[run[0]]
            # Engines evict the end of a prefix before its start.
            self._blocks.difference_update(run[-excess:])
            self._set_run(number, run[:-excess])
        _shrink_if_sparse(self._blocks)

    def _set_run(self, number: int, run: tuple[int, ...]) -> None:
        if run:
            self._runs[number], self._number_by_first_block[run[0]] = run, number
        else:
            self._runs.pop(number, None)
