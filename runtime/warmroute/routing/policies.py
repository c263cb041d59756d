"""Each policy picks one of the workers that have room."""

from collections.abc import Callable, Sequence
from random import Random

from warmroute.routing.workers import Candidate
from warmroute.spec.models import Policy

Picker = Callable[[Sequence[Candidate]], Candidate]

# Estimates for an 8B model on an H100, not measurements. Only their ratio affects a decision.
_PREFILL_S_PER_TOKEN = 33e-6
_DECODE_S_PER_HELD_TOKEN = 10 * 43e-9
# A miss costs more than its own prefill: it stalls the batch and evicts another prefix.
_MISS_WEIGHT = 8
# A hot prefix may load one worker this far over the mean before a second one computes it too.
_MAX_LOAD_FACTOR = 1.25
_LOAD_SLACK_STREAMS = 4


def cost_s(candidate: Candidate) -> float:
    prefill_tokens = candidate.load.queued_prefill_tokens + _MISS_WEIGHT * candidate.new_tokens
    return prefill_tokens * _PREFILL_S_PER_TOKEN + candidate.load.held_tokens * _DECODE_S_PER_HELD_TOKEN


def make_picker(policy: Policy, random: Random) -> Picker:
    last_id = ""

    def kv(candidates: Sequence[Candidate]) -> Candidate:
        mean_streams = sum(c.load.streams for c in candidates) / len(candidates)
        limit = _MAX_LOAD_FACTOR * mean_streams + _LOAD_SLACK_STREAMS
        # A tie goes to the emptiest cache, so that new conversations spread over an idle fleet.
        return min(
            (c for c in candidates if c.load.streams < limit),
            key=lambda c: (cost_s(c), len(c.worker.index), random.random()),
        )

    def least_loaded(candidates: Sequence[Candidate]) -> Candidate:
        return min(candidates, key=lambda c: (c.load.streams, random.random()))

    def round_robin(candidates: Sequence[Candidate]) -> Candidate:
        nonlocal last_id
        chosen = min(candidates, key=lambda c: (c.worker.id <= last_id, c.worker.id))
        last_id = chosen.worker.id
        return chosen

    pickers: dict[Policy, Picker] = {
        "kv": kv,
        "least-loaded": least_loaded,
        "round-robin": round_robin,
        "random": random.choice,
    }
    return pickers[policy]
