"""Narrows a large fleet down to the workers that are worth costing for one prompt.

Those are the few that hold more of the prompt than most do, and a random sample of the others. Workers that hold the
same differ only in their load, and the least loaded of a dozen or so is about as good as the least loaded of all.
"""

from collections import defaultdict
from collections.abc import Collection
from itertools import compress, repeat
from operator import attrgetter, contains
from random import Random

from warmroute.kv.hashing import Prefix
from warmroute.kv.index import PrefixIndex
from warmroute.routing.workers import WorkerState

_SAMPLED_WORKERS = 16
# A fleet of up to this size is costed whole, which takes well under a millisecond.
LARGE_FLEET = 96
# The best of the sample may hold the prompt by chance, so the usual overlap is taken to be that of the next.
_EXCEPTIONS = 1


class Shortlister:
    """Makes shortlists of one fleet.

    To find who holds a prompt it must look at every worker, and most of the time for that would go into fetching
    objects from main memory. So it keeps all their sets of blocks in one list. It is out of date once a worker comes or
    goes, resets its index, or gains a lower tier.
    """

    def __init__(self, workers: Collection[WorkerState], random: Random, *, is_for_guessed: bool) -> None:
        self._workers = list(workers)
        self._random = random
        self._index_of: attrgetter[PrefixIndex] = attrgetter("guessed_index" if is_for_guessed else "index")
        self.covers_lower_tiers = any(worker.has_tiers for worker in workers)
        # For each layout of an index: the sets, and the worker of each.
        self._sets: dict[tuple[int, int], tuple[list[set[int]], list[WorkerState]]] = defaultdict(lambda: ([], []))
        for worker in workers:
            index = self._index_of(worker)
            sets, owners = self._sets[index.layout]
            sets += (own := index.block_sets(with_lower_tiers=self.covers_lower_tiers))
            owners += [worker] * len(own)

    def shortlist(self, prefix: Prefix) -> list[WorkerState]:
        sample = self._random.choices(self._workers, k=_SAMPLED_WORKERS)
        overlaps, blocks = [], 0
        for index in map(self._index_of, sample):
            blocks = index.estimate_blocks(prefix.hashes(index.block_size), blocks)
            overlaps.append(blocks * index.block_size)
        usual_tokens = sorted(overlaps)[-1 - _EXCEPTIONS]
        return list(dict.fromkeys(self._holding_more(prefix, usual_tokens) + sample))

    def _holding_more(self, prefix: Prefix, tokens: int) -> list[WorkerState]:
        """Returns the workers that have the prompt's next whole block after so many tokens, in any tier."""
        holders: list[WorkerState] = []
        for (size, stride), (sets, owners) in self._sets.items():
            hashes, end = prefix.hashes(size), (tokens // (size * stride) + 1) * stride
            if end <= len(hashes):
                holders += compress(owners, map(contains, sets, repeat(hashes[end - 1])))
        return holders
