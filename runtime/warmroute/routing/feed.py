"""What a worker has yet to tell one frontend about its cache, in portions that stall no stream."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from warmroute.protocol.cache import CacheChange

# A frontend applies this many in well under a millisecond, except when its table has to grow.
PORTION_BLOCKS = 8192


class CacheFeed:
    def __init__(self) -> None:
        self.sequence = 0
        # Each with the number of its stored blocks that have been taken.
        self._pending: deque[tuple[CacheChange, int]] = deque()

    def __bool__(self) -> bool:
        return bool(self._pending)

    def add(self, changes: Iterable[CacheChange]) -> None:
        for change in changes:
            if change.reset:
                self._pending.clear()
            self._pending.append((change, 0))

    def take(self) -> list[CacheChange]:
        taken: list[CacheChange] = []
        room = PORTION_BLOCKS
        while self._pending and room > 0:
            change, start = self._pending.popleft()
            if start or len(change.stored) > room:
                is_last = start + room >= len(change.stored)
                if not is_last:
                    self._pending.appendleft((change, start + room))
                stored, removed = change.stored[start : start + room], change.removed if is_last else []
                change = replace(change, reset=change.reset and not start, stored=stored, removed=removed)
            taken.append(change)
            room -= len(change.stored) + len(change.removed)
        self.sequence += len(taken)
        return taken
