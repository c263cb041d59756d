"""Other routers' policies, as their authors describe them. Each sends a request on at once, as those routers do.

They see the same exact index and the same load as ours, so only the policy differs.
"""

from collections.abc import Callable, Sequence
from itertools import count
from random import Random

from warmroute.routing.policies import Picker, make_picker
from warmroute.routing.prefix import Prefix
from warmroute.routing.usual import UsualAnswer
from warmroute.routing.workers import WorkerState

# llm-d keeps to workers that hold this share of a prompt, unless they are this far behind the others.
_AFFINITY = 0.8
_MAX_BEHIND_S = 18

_Score = Callable[[WorkerState, int], float]


def _owed(worker: WorkerState, new_tokens: int) -> float:
    return worker.load.queued_prefill_tokens + new_tokens


def _additive(worker: WorkerState, new_tokens: int) -> float:
    return _owed(worker, new_tokens) + worker.kv_usage * worker.capacity_tokens


def _multiplicative(worker: WorkerState, new_tokens: int) -> float:
    return _owed(worker, new_tokens) * (worker.load.streams + 1)


def _lowest(score: _Score, random: Random) -> Picker:
    def pick(prefix: Prefix, workers: Sequence[WorkerState], now: float, usual: UsualAnswer) -> WorkerState:
        return min(workers, key=lambda worker: (score(worker, prefix.new_tokens_on(worker)), random.random()))

    return pick


def _affinity_gate(random: Random) -> Picker:
    least_owed = _lowest(_owed, random)

    def backlog_s(workers: Sequence[WorkerState]) -> float:
        return min(worker.load.queued_prefill_tokens * worker.rates.prefill_token_s for worker in workers)

    def pick(prefix: Prefix, workers: Sequence[WorkerState], now: float, usual: UsualAnswer) -> WorkerState | None:
        warm = [worker for worker in workers if prefix.new_tokens_on(worker) <= (1 - _AFFINITY) * prefix.tokens]
        is_sticky = warm and backlog_s(warm) - backlog_s(workers) <= _MAX_BEHIND_S
        return least_owed(prefix, warm if is_sticky else workers, now, usual)

    return pick


def _round_robin(random: Random) -> Picker:
    turns = count()
    return lambda prefix, workers, now, usual: workers[next(turns) % len(workers)]


POLICIES: dict[str, Callable[[Random], Picker]] = {
    "warmroute": lambda random: make_picker("kv", random),
    "additive": lambda random: _lowest(_additive, random),
    "multiplicative": lambda random: _lowest(_multiplicative, random),
    "affinity-gate": _affinity_gate,
    "least-loaded": lambda random: _lowest(lambda worker, _: worker.load.streams, random),
    "round-robin": _round_robin,
}
