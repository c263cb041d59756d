"""What the router knows of a prompt and of a worker."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmroute.protocol.frames import EngineInfo, Hits, Load, Step
from warmroute.routing.hashing import block_hashes, root_hash
from warmroute.routing.index import PrefixIndex
from warmroute.routing.load import HitCounter, LoadBook, add_loads


class Prefix:
    """A prompt's block hashes, computed once for each block size in the fleet."""

    def __init__(self, token_ids: Sequence[int], salt: str | None) -> None:
        self.tokens = len(token_ids)
        self._token_ids = token_ids
        self._root = root_hash(salt)
        self._hashes: dict[int, list[int]] = {}

    def hashes(self, block_size: int) -> list[int]:
        if block_size not in self._hashes:
            self._hashes[block_size] = block_hashes(self._token_ids, block_size, self._root)
        return self._hashes[block_size]


class WorkerState:
    def __init__(self, worker_id: str, engine: EngineInfo) -> None:
        self.id = worker_id
        self.engine = engine
        self.index = PrefixIndex(engine)
        self.own_load = LoadBook()
        self.predicted = HitCounter()
        self.measured = Hits()
        self.kv_usage = 0.0
        self.draining = False
        self.is_silent = False
        self._foreign_load = Load()

    @property
    def is_accepting(self) -> bool:
        return not self.draining and not self.is_silent

    def apply(self, step: Step) -> None:
        self._foreign_load = step.foreign_load
        self.kv_usage = step.kv_usage
        self.measured = step.hits
        self.draining = step.draining
        self.is_silent = False
        for change in step.cache_changes:
            self.index.apply(change)

    def load(self) -> Load:
        return add_loads((self.own_load, self._foreign_load))

    def offer(self, prefix: Prefix) -> "Candidate":
        size = self.index.block_size
        # An engine always computes the last token, since it needs that token's logits.
        blocks = min(self.index.matched_blocks(prefix.hashes(size)), (prefix.tokens - 1) // size)
        return Candidate(self, self.load(), prefix.tokens - blocks * size)


@dataclass(frozen=True, slots=True)
class Candidate:
    worker: WorkerState
    load: Load
    # The part of the prompt that this worker would have to compute.
    new_tokens: int
