"""The worker's account of its engine's cache: the engine's events in, changes by our own hashes out."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Self

from warmroute.protocol.cache import CacheChange, EngineInfo
from warmroute.protocol.kv_events import BlockRemoved, BlockStored, EngineHash, KvEvent
from warmroute.routing.hashing import block_hashes, root_hash

# A hybrid model has other groups as well, whose blocks do not stand for a whole prefix.
_INDEXED_KINDS = (None, "full_attention", "mla_attention", "sink_full_attention")
# vLLM calls the memory that it computes from "GPU" on any device.
_INDEXED_MEDIA = (None, "GPU")
# An engine file need not say how large its cache is.
_MIN_LEDGER_BLOCKS = 1 << 20


class CacheLedger:
    def __init__(self, block_size: int, *, max_blocks: int) -> None:
        self._block_size = block_size
        self._max_blocks = max_blocks
        self._group: int | None = None
        self._ours: dict[EngineHash, int] = {}
        # vLLM can hold two copies of a block, and reports each one's arrival and removal.
        self._copies: Counter[int] = Counter()

    @classmethod
    def for_engine(cls, engine: EngineInfo) -> Self:
        return cls(engine.block_size, max_blocks=max(2 * engine.total_blocks, _MIN_LEDGER_BLOCKS))

    def snapshot(self) -> CacheChange:
        return CacheChange(self._block_size, reset=True, stored=list(self._copies))

    def apply(self, events: Iterable[KvEvent]) -> list[CacheChange]:
        changes = []
        for event in events:
            if isinstance(event, BlockStored):
                changes += self._store(event)
            elif isinstance(event, BlockRemoved):
                changes += self._remove(event)
            else:
                changes.append(self._clear())
        if len(self._ours) > self._max_blocks:
            changes.append(self._forget_oldest())
        return changes

    def _forget_oldest(self) -> CacheChange:
        """The engine cannot hold this much, so it does not report all that it evicts."""
        oldest = [
            self._ours.pop(theirs) for theirs in list(islice(self._ours, len(self._ours) - self._max_blocks // 2))
        ]
        return CacheChange(self._block_size, removed=[ours for ours in oldest if self._copies.pop(ours, 0)])

    def _clear(self) -> CacheChange:
        self._ours.clear()
        self._copies.clear()
        return self.snapshot()

    def _store(self, event: BlockStored) -> list[CacheChange]:
        if event.kv_cache_spec_kind not in _INDEXED_KINDS or event.medium not in _INDEXED_MEDIA:
            return []
        if self._group is None:
            self._group = event.group_idx
        is_whole = event.block_size > 0 and len(event.token_ids) == event.block_size * len(event.block_hashes)
        if event.group_idx != self._group or not is_whole:
            return []
        changes = []
        if event.block_size != self._block_size:
            self._block_size = event.block_size
            changes.append(self._clear())
        parent = _root(event) if event.parent_block_hash is None else self._ours.get(event.parent_block_hash)
        if parent is None:
            return changes
        hashes = block_hashes(event.token_ids, event.block_size, parent)
        stored = [ours for ours in hashes if ours not in self._copies]
        self._ours.update(zip(event.block_hashes, hashes, strict=True))
        self._copies.update(hashes)
        return [*changes, CacheChange(self._block_size, stored=stored)] if stored else changes

    def _remove(self, event: BlockRemoved) -> list[CacheChange]:
        if event.group_idx != self._group or event.medium not in _INDEXED_MEDIA:
            return []
        removed = []
        for theirs in event.block_hashes:
            ours = self._ours.get(theirs)
            if ours is None or ours not in self._copies:
                continue
            self._copies[ours] -= 1
            if not self._copies[ours]:
                del self._copies[ours], self._ours[theirs]
                removed.append(ours)
        return [CacheChange(self._block_size, removed=removed)] if removed else []


def _root(event: BlockStored) -> int:
    keys = (event.extra_keys[0] if event.extra_keys else None) or []
    salts = [key for key in keys[1 if event.lora_name else 0 :] if isinstance(key, str)]
    return root_hash(salts[0] if salts else None, event.lora_name)
