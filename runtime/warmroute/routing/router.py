"""Chooses a worker for one prompt, in four steps: filter the workers, match the prefix, score, and plan.

A policy does the scoring, and `Router` the rest. The default policy, `cheapest`, takes the worker on
which a request adds the fewest seconds, to its own wait and to that of other requests. docs/routing.md explains each
term of that cost. Its weights come from the simulator, where the results change little around these values.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress
from math import inf
from operator import attrgetter
from random import Random

from warmroute.kv.hashing import Prefix
from warmroute.kv.index import PredictedIndex, PrefixIndex
from warmroute.observability.misses import CacheForecast, PrefixHistory, TierTokens
from warmroute.protocol.frames import CacheChange
from warmroute.protocol.kv_events import GPU
from warmroute.routing.load import ResponseAverages, time_to_prefill
from warmroute.routing.shortlist import LARGE_FLEET, Shortlister
from warmroute.routing.workers import Candidates, WorkerState, adapter_work, calibrate, has_room, match_prefix
from warmroute.spec.models import Policy

_CALIBRATION_S = 0.5
_EXPLAINED_WORKERS = 16
# Beyond the streams that it stalls, a miss evicts a prefix that someone else would have hit.
MISS_WEIGHT = 20
# A request's steps are also those of requests that have yet to arrive.
DECODE_WEIGHT = 2
# A new prompt shares steps with the prompts ahead of it, and so delays them by up to half a prefill chunk.
_SHARED_CHUNK_TOKENS = 4096
# A worker is crowded when it has this many times the mean load, and a few streams more.
_CROWDED_FACTOR = 1.25
_CROWDED_SLACK_STREAMS = 3
# Among idle workers, a prompt leaves an opening of up to this share of its new tokens, to go to an emptier cache.
_SHORT_OPENING = 0.5

# A policy takes a prompt, the candidates, the time and the average response. It returns a worker, or None for "wait".
RoutingPolicy = Callable[[Prefix, Candidates, float, ResponseAverages], WorkerState | None]
# A cost takes a worker, the prompt's tokens and those of them that it lacks, the time and the average response.
Cost = Callable[[WorkerState, int, float, float, ResponseAverages], float]


@dataclass(slots=True)
class Plan:
    """Where a prompt is to run, and what the router expects it to find there."""

    worker: WorkerState
    prefix: Prefix
    index: PrefixIndex
    block_hashes: list[int]
    # Those on the GPU.
    matched_blocks: int
    prompt_tokens: int
    predicted: TierTokens
    prefill_tokens: int
    # A miss would not show that the index is wrong: the ids are guessed, or the hit depends on a request in flight.
    is_uncertain: bool
    # The worker that holds the most of the prompt, and how many tokens.
    best_holder: tuple[str, int]
    # `routing/handoffs.py` sets the rest. The worker is only to compute the prompt, and to hand it off.
    is_prefill_only: bool = False
    # The work that the prompt is for the prefill pool, or would be if that had an idle worker. The pool scales on this.
    wanted_prefill_s: float = 0
    # For the second half of a hand-off: the tokens that come from the prefill worker.
    transfer_tokens: int = 0


class Router:
    """Holds the state of the workers that share a model card, and decides between them."""

    def __init__(self, policy: RoutingPolicy) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.averages = ResponseAverages()
        self.history = PrefixHistory()
        # Whether some workers have a role. To any policy but ours, a prefill worker is a worker like the rest.
        self.has_pool = False
        # By their names. One outlasts its workers, as the volume does.
        self._volumes: dict[str, PrefixIndex] = {}
        self._policy = policy
        self._calibrated_at = -inf
        self._random = Random(0)
        # By whether they are for guessed ids. They are made when needed, and dropped when out of date.
        self._shortlisters: dict[bool, Shortlister] = {}

    def add_worker(self, worker: WorkerState) -> None:
        self.workers[worker.id] = worker
        self._shortlisters.clear()
        self.has_pool |= self._policy is cheapest and worker.engine.role is not None
        if name := worker.engine.shared_volume:
            in_use = {each.engine.shared_volume for each in self.workers.values()}
            self._volumes = {each: index for each, index in self._volumes.items() if each in in_use}
            worker.attach_volume(self._volumes.setdefault(name, PrefixIndex(worker.engine)))

    def remove_worker(self, worker: WorkerState) -> None:
        self.workers.pop(worker.id).forget_cache()
        self._shortlisters.clear()
        self.has_pool = self.has_pool and any(each.engine.role for each in self.workers.values())

    def accepting_workers(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.is_accepting]

    def shortlist(self, prefix: Prefix) -> list[WorkerState]:
        """Returns the part of a large fleet that is worth trying first, or no worker if all must be costed.

        The slots of adapters and the balance between two pools are matters of the whole fleet.
        """
        if len(self.workers) <= LARGE_FLEET or self._policy is not cheapest or self.has_pool or prefix.adapter:
            return []
        if (guessed := prefix.is_guessed) not in self._shortlisters:
            self._shortlisters[guessed] = Shortlister(self.workers.values(), self._random, is_for_guessed=guessed)
        workers = self._shortlisters[guessed].shortlist(prefix)
        return workers if any(worker.is_serving for worker in workers) else []

    def candidates(
        self,
        prefix: Prefix,
        now: float,
        among: Sequence[WorkerState] = (),
        *,
        avoided: Collection[str] = (),
        may_be_trial: bool = True,
    ) -> list[WorkerState]:
        """Returns the workers that may get a prompt. One that is avoided or set aside is still better than none."""
        workers = [worker for worker in among or self.workers.values() if worker.is_accepting]
        if prefix.adapter:
            workers = [worker for worker in workers if prefix.adapter in worker.adapters.versions]
        if avoided:
            workers = [worker for worker in workers if worker.process_id not in avoided] or workers
        healthy = [worker for worker in workers if not worker.health.is_set_aside]
        if len(healthy) < len(workers) and healthy and may_be_trial:
            for worker in workers:
                if worker.health.is_due_for_trial(now) and not worker.own_streams and has_room(worker, prefix.tokens):
                    return [worker]
        return healthy or workers

    def plan(self, prefix: Prefix, workers: Sequence[WorkerState], now: float) -> Plan | None:
        """Returns None if the prompt should wait, because none of these workers has room."""
        candidates = match_prefix(prefix, workers)
        if not workers or (worker := self._policy(prefix, candidates, now, self.averages)) is None:
            return None
        return self.plan_on(worker, prefix, candidates)

    def plan_on(self, worker: WorkerState, prefix: Prefix, candidates: Candidates) -> Plan:
        index = worker.guessed_index if prefix.is_guessed else worker.index
        hashes, size = prefix.hashes(index.block_size), index.block_size
        matched, loads = index.matched_blocks(hashes), (0, 0)
        if worker.has_tiers:
            shared = worker.volume.matched_blocks(hashes) if worker.volume is not None else 0
            loads = index.count_loads(hashes, matched, shared, worker.load_costs.deepest_tier)
        predicted = TierTokens(matched * size, loads[0] * size, loads[1] * size)
        prefill_tokens = prefix.tokens - sum(predicted) * worker.audit.is_trusted
        if prefix.adapter and not worker.adapters.has_slot(prefix.adapter):
            # It will wait there for a slot. As backlog, it would keep other requests from that worker meanwhile.
            prefill_tokens = 0
        is_uncertain = prefix.is_guessed or (matched > 0 and index.is_provisional(hashes, matched))
        holder, lacked_tokens = candidates.best_holder()
        best = holder.id, prefix.tokens - lacked_tokens
        return Plan(
            worker, prefix, index, hashes, matched, prefix.tokens, predicted, prefill_tokens, is_uncertain, best
        )

    def forecast(self, plan: Plan) -> CacheForecast:
        """Says what the whole group holds and has held of a prompt that is about to start."""
        size, (holder, held_tokens) = plan.index.block_size, plan.best_holder
        if holder == plan.worker.id or held_tokens < sum(plan.predicted):
            holder, held_tokens = plan.worker.id, sum(plan.predicted)
        known_tokens = max(held_tokens, size * self.history.known_blocks(plan.block_hashes, size, held_tokens // size))
        has_volume = plan.worker.volume is not None
        return CacheForecast(plan.prompt_tokens, plan.predicted, held_tokens, holder, known_tokens, has_volume)

    def note_changes(self, changes: Sequence[CacheChange]) -> None:
        """Samples what a worker stores, since it may be lost, and what it evicts, whichever frontend sent it.

        It also drops the shortlisters that these changes put out of date.
        """
        for change in changes:
            covers_lower_tiers = (each.covers_lower_tiers for each in self._shortlisters.values())
            if change.reset or (change.tier != GPU and not all(covers_lower_tiers)):
                self._shortlisters.clear()
            # A block that moves down a tier is no news.
            for hashes in (change.stored if change.tier == GPU else (), change.removed):
                # An answer's blocks are stored one at a time, and would all be taken.
                if len(hashes) > 1 and change.window is None and not change.is_shared:
                    self.history.add(hashes, change.block_size)

    def remember_prompt(self, plan: Plan) -> None:
        """Samples a prompt that has been computed, unless the worker reports its blocks."""
        if isinstance(plan.index, PredictedIndex):
            self.history.add(plan.block_hashes, plan.index.block_size)

    def update_rates(self, now: float) -> None:
        """Takes in the speeds that the workers have reported, unless that was done a moment ago."""
        if now - self._calibrated_at >= _CALIBRATION_S:
            self._calibrated_at = now
            calibrate(self.workers.values(), now)

    def shortest_prefill_s(self, prefix: Prefix) -> float:
        workers = list(self.workers.values())
        work = zip(workers, match_prefix(prefix, workers).work, strict=True)
        return min((time_to_prefill(worker.rates, tokens, prefix.tokens) for worker, tokens in work), default=0)

    def explain(self, prefix: Prefix, chosen: WorkerState, candidates: Sequence[WorkerState], now: float) -> str:
        """Describes each candidate's cost for the debug log, with the chosen worker first."""
        lines, matches = [], match_prefix(prefix, candidates)
        for place, (worker, new) in enumerate(zip(candidates, matches.uncached, strict=True)):
            cost = cost_s(worker, prefix.tokens, matches.work[place], now, self.averages)
            loads = f" loads={new - matches.unknown[place]}" if place in matches.unknown else ""
            load = f"streams={worker.load.streams} owed={worker.load.queued_prefill_tokens}"
            notes = " full" * (not has_room(worker, new)) + " distrusted" * (not worker.audit.is_trusted)
            text = f"{worker.id} cost={cost:.3f}s overlap={prefix.tokens - new}{loads} {load}{notes}"
            lines.append((worker is not chosen, cost, text))
        return "; ".join(text for *_, text in sorted(lines)[:_EXPLAINED_WORKERS])


def make_policy(policy: Policy, random: Random) -> RoutingPolicy:
    if policy == "kv":
        return cheapest
    last_id = ""

    def pick(prefix: Prefix, candidates: Candidates, now: float, averages: ResponseAverages) -> WorkerState | None:
        nonlocal last_id
        roomy = list(compress(candidates.workers, map(has_room, candidates.workers, candidates.uncached)))
        if not roomy:
            return None
        if policy == "random":
            return random.choice(roomy)
        if policy == "least-loaded":
            return min(roomy, key=lambda worker: (worker.load.streams, random.random()))
        chosen = min(roomy, key=lambda worker: (worker.id <= last_id, worker.id))
        last_id = chosen.id
        return chosen

    return pick


def cost_s(worker: WorkerState, tokens: int, new_tokens: float, now: float, averages: ResponseAverages) -> float:
    load, rates = worker.load, worker.rates
    token_s, streams = rates.prefill_token_s, load.streams
    # This is `time_to_prefill`, spelled out to save a call for each worker.
    first_token_s = prefill_s = new_tokens * (token_s + rates.pair_s * (tokens - new_tokens / 2 - rates.position))
    if backlog_tokens := load.queued_prefill_tokens:
        # A backlog that should have ended by now counts for as long as it is late.
        first_token_s += abs(token_s * backlog_tokens - now + worker.prefill_started_at)
        shared_tokens = new_tokens if new_tokens < _SHARED_CHUNK_TOKENS else _SHARED_CHUNK_TOKENS
        first_token_s += token_s * shared_tokens * load.prefilling_streams
    step_s = rates.step_s + rates.held_token_s * (load.held_tokens + (streams + 1) * tokens)
    return (
        averages.first_token_weight * first_token_s
        + (MISS_WEIGHT + streams) * prefill_s
        + DECODE_WEIGHT * averages.output_tokens * step_s
    )


def decode_cost_s(worker: WorkerState, tokens: int, averages: ResponseAverages) -> float:
    """The last term of `cost_s`, which spells it out to save a call for each worker."""
    step_s = worker.step_s + worker.rates.held_token_s * (worker.load.streams + 1) * tokens
    return DECODE_WEIGHT * averages.output_tokens * step_s


def cheapest(
    prefix: Prefix, candidates: Candidates, now: float, averages: ResponseAverages, price: Cost = cost_s
) -> WorkerState | None:
    """Returns the worker of least cost, unless that one is full, idle or crowded. None means that all are full."""
    tokens, workers, uncached, work = prefix.tokens, candidates.workers, candidates.uncached, candidates.work
    costs = [price(worker, tokens, new, now, averages) for worker, new in zip(workers, work, strict=True)]
    best = costs.index(min(costs))
    if not has_room(workers[best], uncached[best]):
        rooms = list(map(has_room, workers, uncached))
        if not any(rooms):
            return None
        fewest = min(new for new, room in zip(work, rooms, strict=True) if room)
        # The prompt goes to a worker without room, and waits in its engine, only for the sake of its prefix.
        for n, worker in enumerate(workers):
            if not (rooms[n] or (work[n] < fewest and worker.load.streams < worker.engine.max_running)):
                costs[n] = inf
        best = costs.index(min(costs))
    chosen = workers[best]
    if not chosen.load.streams:
        # What a cache as full as the chosen one would be with this prompt costs, for each new token.
        crowding_s = _SHORT_OPENING * (averages.first_token_weight + MISS_WEIGHT) * chosen.rates.prefill_token_s
        crowding_s /= chosen.fill + tokens / chosen.capacity_tokens
        costs = [
            inf if worker.load.streams else cost + crowding_s * new * worker.fill
            for worker, new, cost in zip(workers, work, costs, strict=True)
        ]
        # Of caches that are all full, the one that has been idle for longest has the stalest prefixes to evict.
        return min(compress(workers, map(min(costs).__eq__, costs)), key=attrgetter("busy_at"))
    if _is_crowded(chosen, workers):
        roomy = (worker for worker, new in zip(workers, uncached, strict=True) if has_room(worker, new))
        return min(roomy, key=lambda each: price(each, tokens, tokens + adapter_work(each, prefix), now, averages))
    return chosen


def _is_crowded(worker: WorkerState, workers: Sequence[WorkerState]) -> bool:
    mean_streams = sum([other.load.streams for other in workers]) / len(workers)
    if worker.load.streams <= _CROWDED_FACTOR * mean_streams + _CROWDED_SLACK_STREAMS:
        return False
    # In seconds, so that a faster GPU may hold more.
    mean_s = sum([other.load.held_tokens * other.rates.held_token_s for other in workers]) / len(workers)
    return worker.load.held_tokens * worker.rates.held_token_s > _CROWDED_FACTOR * mean_s
