"""Narrows a large fleet down to the workers that are worth costing for one prompt.

Those are the few that hold more of the prompt than most do, and a random sample of the others. Workers that hold the
same differ only in their load, and the least loaded of a few dozen is about as good as the least loaded of all.
"""

from collections.abc import Sequence
from operator import attrgetter
from random import Random

from warmroute.kv.hashing import Prefix
from warmroute.kv.index import holding_more
from warmroute.routing.workers import WorkerState

_SAMPLED_WORKERS = 32
# A fleet of up to this size is costed whole, which takes no longer.
LARGE_FLEET = 3 * _SAMPLED_WORKERS
# The sample's best few may hold the prompt by chance, so the usual overlap is taken to be that of the next.
_EXCEPTIONS = 3


def shortlist(prefix: Prefix, workers: Sequence[WorkerState], random: Random) -> list[WorkerState]:
    sample = random.choices(workers, k=_SAMPLED_WORKERS)
    index_of = attrgetter("guessed_index" if prefix.is_guessed else "index")
    overlaps, blocks = [], 0
    for index in map(index_of, sample):
        blocks = index.estimate_blocks(prefix.hashes(index.block_size), blocks)
        overlaps.append(blocks * index.block_size)
    usual_tokens = sorted(overlaps)[-1 - _EXCEPTIONS]
    holders = [workers[place] for place in holding_more(map(index_of, workers), prefix, usual_tokens)]
    return list(dict.fromkeys(holders + sample))
