"""A frontend's picture of which prefixes one worker holds."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from warmroute.protocol.frames import CacheChange, EngineInfo


class PrefixIndex:
    """Exact when the engine publishes events. Otherwise predicted: an LRU cache of what was sent there."""

    def __init__(self, engine: EngineInfo) -> None:
        self.block_size = engine.block_size
        self._engine = engine
        self._reported: set[int] = set()
        self._predicted: OrderedDict[int, None] = OrderedDict()
        # Blocks of requests in flight, which the engine holds or is about to, whatever its events have said so far.
        self._provisional: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self._reported) + len(self._predicted)

    def matched_blocks(self, hashes: Sequence[int]) -> int:
        for count, block in enumerate(hashes):
            if block not in self._reported and block not in self._provisional and block not in self._predicted:
                return count
        return len(hashes)

    def apply(self, change: CacheChange) -> None:
        self.block_size = change.block_size
        if change.reset:
            self._reported.clear()
        self._reported.update(change.stored)
        self._reported.difference_update(change.removed)

    def hold(self, hashes: Sequence[int]) -> None:
        self._provisional.update(hashes)

    def release(self, hashes: Sequence[int], *, was_computed: bool) -> None:
        for block in hashes:
            self._provisional[block] -= 1
            if not self._provisional[block]:
                del self._provisional[block]
        if was_computed and not self._engine.has_kv_events:
            # Backwards, because engines evict the end of a prefix before its start.
            for block in reversed(hashes):
                self._predicted[block] = None
                self._predicted.move_to_end(block)
            while len(self._predicted) > self._engine.total_blocks:
                self._predicted.popitem(last=False)
