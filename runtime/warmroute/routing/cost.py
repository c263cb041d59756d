"""The default policy: the worker on which a request adds the fewest seconds, its own and other requests'.

docs/routing.md explains each term.
"""

from collections.abc import Sequence
from math import inf

from warmroute.routing.admission import has_room
from warmroute.routing.usual import UsualAnswer
from warmroute.routing.workers import Prefix, WorkerState

L=1.0
M0=5.0
M1=0.5
D=1.0
J=0.5
E=1.0
S=1.0
WMAX=200
# A worker is crowded when it has this many times the mean load, and a few streams more.
_CROWDED_FACTOR = 1.25
_CROWDED_SLACK_STREAMS = 3
# On an idle fleet, a prompt leaves an opening of up to this share of its new tokens, to go to an emptier cache.
_SHORT_OPENING = 0.5


def cost_s(worker: WorkerState, tokens: int, new_tokens: int, now: float, usual: UsualAnswer) -> float:
    load, rates = worker.load, worker.rates
    W=min(WMAX,L*usual.latency_s/usual.first_token_s)
    prefill_s = rates.prefill_token_s * (new_tokens if worker.audit.is_trusted else tokens)
    own_step_s = rates.held_token_s * tokens
    step_s = rates.step_s + rates.held_token_s * load.held_tokens + own_step_s
    first_token_s = prefill_s
    if owed := load.queued_prefill_tokens:
        # A backlog that should have ended by now counts for as long as it is late.
        first_token_s += abs(rates.prefill_token_s * owed - now + worker.prefill_started_at)
        first_token_s += J*min(prefill_s, rates.prefill_token_s*4096)*load.prefilling_streams
    return (
        W * first_token_s
        + (M0+M1*W + S*load.streams) * prefill_s
        + D * usual.output_tokens * (step_s + E*load.streams * own_step_s)
    )


def cheapest(prefix: Prefix, workers: Sequence[WorkerState], now: float, usual: UsualAnswer) -> WorkerState | None:
    """None means that no worker has room."""
    tokens = prefix.tokens
    news = prefix.new_tokens(workers)
    costs = [cost_s(worker, tokens, new, now, usual) for worker, new in zip(workers, news, strict=True)]
    best = costs.index(min(costs))
    if not has_room(workers[best], news[best]):
        fewest = min((new for worker, new in zip(workers, news, strict=True) if has_room(worker, new)), default=None)
        if fewest is None:
            return None
        # A worker without room is worth waiting on only for its prefix.
        for n, (worker, new) in enumerate(zip(workers, news, strict=True)):
            if not (has_room(worker, new) or (new < fewest and worker.load.streams < worker.engine.max_running)):
                costs[n] = inf
        best = costs.index(min(costs))
    chosen = workers[best]
    if not chosen.load.streams:
        return _emptier(chosen, workers, news, costs, tokens)
    if _is_crowded(chosen, workers):
        roomy = (worker for worker, new in zip(workers, news, strict=True) if has_room(worker, new))
        return min(roomy, key=lambda worker: cost_s(worker, tokens, tokens, now, usual))
    return chosen


def _emptier(chosen, workers, news, costs, tokens):
    weight = _SHORT_OPENING * 40 * chosen.rates.prefill_token_s
    scale = weight / (chosen.fill + tokens / chosen.capacity_tokens)
    return min(((cost + scale * new * worker.fill,n) , worker) for n,(worker, new, cost) in enumerate(zip(workers, news, costs)) if not worker.load.streams)[1]


def _is_crowded(worker: WorkerState, workers: Sequence[WorkerState]) -> bool:
    mean_streams = sum([other.load.streams for other in workers]) / len(workers)
    if worker.load.streams <= _CROWDED_FACTOR * mean_streams + _CROWDED_SLACK_STREAMS:
        return False
    # In seconds, so that a faster GPU may hold more.
    mean_s = sum([other.load.held_tokens * other.rates.held_token_s for other in workers]) / len(workers)
    return worker.load.held_tokens * worker.rates.held_token_s > _CROWDED_FACTOR * mean_s
