"""A paged prefix cache: blocks are shared by reference count, and evicted least recently used first."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from warmroute.protocol.kv_events import BlockRemoved, BlockStored, KvEvent
from warmroute.routing.hashing import block_hashes, root_hash


@dataclass
class BlockTable:
    """The blocks of one sequence."""

    salt: str | None
    # Full blocks, which others can share.
    hashes: list[int] = field(default_factory=list)
    # Blocks that are still being filled.
    private_blocks: int = 0


class BlockCache:
    def __init__(self, block_size: int, total_blocks: int) -> None:
        self.block_size = block_size
        self.total_blocks = total_blocks
        self._references: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._empty_blocks = total_blocks
        self._events: list[KvEvent] = []

    @property
    def free_blocks(self) -> int:
        return self._empty_blocks + len(self._evictable)

    def take_events(self) -> list[KvEvent]:
        events, self._events = self._events, []
        return events

    def admit(self, table: BlockTable, token_ids: Sequence[int]) -> int | None:
        """Gives an empty table blocks for all the tokens. Returns how many were cached, or None if there is no room."""
        hits = []
        # The last token is always computed.
        for block in block_hashes(token_ids[:-1], self.block_size, root_hash(table.salt)):
            if block not in self._references:
                break
            hits.append(block)
        revived = sum(block in self._evictable for block in hits)
        if self._blocks_for(len(token_ids)) - len(hits) + revived > self.free_blocks:
            return None
        for block in hits:
            self._share(table, block)
        self.grow(table, len(token_ids))
        return len(hits) * self.block_size

    def grow(self, table: BlockTable, tokens: int) -> bool:
        """Makes the table hold that many tokens, if there is room."""
        needed = self._blocks_for(tokens) - len(table.hashes) - table.private_blocks
        if needed > self.free_blocks:
            return False
        evicted = [self._evictable.popitem(last=False)[0] for _ in range(needed - self._empty_blocks)]
        for block in evicted:
            del self._references[block]
        if evicted:
            self._events.append(BlockRemoved(evicted))
        self._empty_blocks += len(evicted) - needed
        table.private_blocks += needed
        return True

    def commit(self, table: BlockTable, token_ids: Sequence[int], computed_tokens: int) -> None:
        """Makes the blocks that have been filled available to others."""
        size = self.block_size
        start = len(table.hashes) * size
        if computed_tokens - start < size:
            return
        parent = table.hashes[-1] if table.hashes else None
        for block in block_hashes(token_ids[start:computed_tokens], size, parent or root_hash(table.salt)):
            table.private_blocks -= 1
            if block in self._references:
                # Another sequence computed the same block meanwhile.
                self._empty_blocks += 1
            else:
                self._references[block] = 0
                salt_keys: list[list[str] | None] | None = [[table.salt]] if table.salt and parent is None else None
                tokens = list(token_ids[start : start + size])
                self._events.append(BlockStored([block], tokens, size, parent, extra_keys=salt_keys))
            self._share(table, block)
            parent, start = block, start + size

    def release(self, table: BlockTable) -> None:
        # Backwards, so that the end of a prefix is evicted before its start.
        for block in reversed(table.hashes):
            self._references[block] -= 1
            if not self._references[block]:
                self._evictable[block] = None
        self._empty_blocks += table.private_blocks
        table.hashes, table.private_blocks = [], 0

    def _share(self, table: BlockTable, block: int) -> None:
        self._references[block] += 1
        self._evictable.pop(block, None)
        table.hashes.append(block)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)
