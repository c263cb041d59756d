"""The router's decisions, which need no network and no clock."""

from collections import Counter
from random import Random

import pytest

from warmroute.protocol.frames import CacheChange, EngineInfo, Load, Step
from warmroute.routing.admission import MAX_QUEUED_PREFILL_TOKENS
from warmroute.routing.load import HitCounter
from warmroute.routing.policies import make_picker
from warmroute.routing.router import Router
from warmroute.routing.workers import Prefix, WorkerState


def fleet(names, policy="kv", *, blocks=100_000, max_running=256, events=True):
    router = Router(make_picker(policy, Random(0)))
    router.workers = {name: WorkerState(name, EngineInfo(16, blocks, max_running, events)) for name in names}
    return router


def prompt(*runs):
    return Prefix([token for token, length in runs for _ in range(length)], None)


def place(router, prefix):
    router.submit(object(), prefix)
    return next((placement for _, placement in router.place()), None)


def cache(worker, prefix, block_size=16, **step):
    worker.apply(Step(cache_changes=[CacheChange(block_size, stored=prefix.hashes(block_size))], **step))


def test_the_longest_cached_prefix_wins_whatever_each_workers_block_size():
    router = fleet("abc")
    cache(router.workers["a"], prompt((1, 48)))
    cache(router.workers["b"], prompt((1, 64)), block_size=32)
    # The same tokens, but not as a prefix.
    cache(router.workers["c"], prompt((2, 16), (1, 84)))

    placement = place(router, prompt((1, 100)))

    assert (placement.worker.id, placement.prefill_tokens) == ("b", 36)


def test_the_last_token_is_never_predicted_to_be_cached():
    router = fleet("a")
    cache(router.workers["a"], prompt((1, 64)))

    assert place(router, prompt((1, 64))).prefill_tokens == 16


@pytest.mark.parametrize(("backlog", "chosen"), [(4000, "a"), (12_000, "b")])
def test_a_cached_prefix_is_worth_a_short_backlog_but_not_a_long_one(backlog, chosen):
    router = fleet("ab")
    cache(router.workers["a"], prompt((1, 1024)), foreign_load=Load(streams=1, queued_prefill_tokens=backlog))

    assert place(router, prompt((1, 1100))).worker.id == chosen


def test_simultaneous_requests_with_a_cold_prefix_compute_it_once():
    router = fleet("abcd")

    placements = [place(router, prompt((1, 4096), (n, 10))) for n in range(2, 6)]

    assert [placement.prefill_tokens for placement in placements] == [4106, 10, 10, 10]


def test_one_hot_prefix_loads_no_worker_over_one_and_a_half_times_the_mean():
    router = fleet("abcd")

    counts = Counter(place(router, prompt((1, 2048), (n, 20))).worker.id for n in range(2, 202))

    assert max(counts.values()) <= 1.5 * 200 / 4


def test_without_events_the_index_is_an_lru_cache_of_what_was_computed():
    router = fleet("a", blocks=5, events=False)
    for token, computed in ((1, True), (2, True), (3, False)):
        placement = place(router, prompt((token, 48)))
        if computed:
            placement.add_output(1)
        placement.close()

    assert [router.workers["a"].offer(prompt((token, 49))).new_tokens for token in (1, 2, 3)] == [17, 1, 49]


def test_a_reset_forgets_a_workers_blocks():
    worker = fleet("a").workers["a"]
    cache(worker, prompt((1, 64)))

    worker.apply(Step(cache_changes=[CacheChange(16, reset=True)]))

    assert worker.offer(prompt((1, 65))).new_tokens == 65


@pytest.mark.parametrize(
    "step",
    [
        Step(foreign_load=Load(streams=256)),
        Step(foreign_load=Load(streams=1, queued_prefill_tokens=MAX_QUEUED_PREFILL_TOKENS)),
        Step(foreign_load=Load(streams=1), kv_usage=0.99999),
        Step(draining=True),
    ],
)
def test_requests_wait_in_order_until_the_worker_has_room(step):
    router = fleet("a")
    router.workers["a"].apply(step)
    for ticket in ("second", "withdrawn", "third"):
        router.submit(ticket, prompt((1, 100)))
    router.submit("first", prompt((1, 100)), first=True)
    router.withdraw("withdrawn")
    assert list(router.place()) == []

    router.workers["a"].apply(Step())

    assert [ticket for ticket, _ in router.place()] == ["first", "second", "third"]


def test_round_robin_takes_turns():
    router = fleet("cab", "round-robin")

    assert "".join(place(router, prompt((1, 99))).worker.id for _ in range(7)) == "abcabca"


@pytest.mark.parametrize(("policy", "used"), [("kv", "a"), ("least-loaded", "b"), ("random", "ab")])
def test_only_the_kv_policy_follows_the_cache(policy, used):
    router = fleet("ab", policy)
    cache(router.workers["a"], prompt((1, 96)), foreign_load=Load(streams=1))
    chosen = set()
    for _ in range(20):
        placement = place(router, prompt((1, 99)))
        chosen.add(placement.worker.id)
        placement.close()

    assert chosen == set(used)


def test_the_hit_rate_follows_the_last_thousand_requests_and_the_totals_all():
    counter = HitCounter()
    for cached in [0] * 1000 + [5] * 1000:
        counter.add(prompt_tokens=10, cached_tokens=cached)

    assert (counter.hits.rate, counter.hits.cached_tokens, counter.hits.prompt_tokens) == (0.5, 5000, 20_000)
