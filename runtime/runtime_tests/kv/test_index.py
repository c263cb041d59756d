"""A frontend's index stays equal to the engine's cache, and is checked against the engine's hits."""

import gc
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime_tests.support.routers import cache, fleet, place, prompt, report
from warmroute.engines.sim.scheduler import Hardware, Job, Scheduler
from warmroute.kv.hashing import block_hashes
from warmroute.kv.tracker import CacheFeed, KvEventTracker
from warmroute.protocol.frames import CacheChange, Step
from warmroute.protocol.kv_events import ALL_TIERS_CLEARED
from warmroute.routing.load import HitCounter
from warmroute.routing.workers import HitAudit, WorkerState

HARDWARE = Hardware(cache_tokens=24, block_size=2, max_batch_tokens=5, bytes_per_token=1)
REQUESTS = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.sampled_from([None, "salt"]))
HOST_TOKENS = st.sampled_from([0, 10, 60])
MISHAPS = st.sampled_from(["send", "lose", "lose", "restart the engine", "restart the frontend"])


class Pipeline:
    """From an engine, through its worker's ledger and feed, to a frontend."""

    def __init__(self, portion_blocks=1000, host_tokens=0):
        self.portion_blocks = portion_blocks
        self.hardware = replace(HARDWARE, host_bytes=host_tokens)
        self.engine = Scheduler(self.hardware)
        self.tracker = KvEventTracker(2, max_blocks=100)
        self.connect()

    def connect(self):
        self.state, self.feed = WorkerState("w", HARDWARE.engine_info()), CacheFeed(self.portion_blocks)
        self.feed.add(self.tracker.snapshot())

    def publish(self, events):
        self.feed.add(self.tracker.apply(events))

    def answer(self, token_ids, salt):
        self.engine.add(Job(token_ids, salt, 3, lambda _, count: [1] * count))
        while not self.engine.is_idle:
            self.engine.complete(self.engine.plan())
            self.publish(self.engine.take_events())

    def send(self):
        self.state.apply(Step(cache_changes=self.feed.take(), cache_sequence=self.feed.sequence), 0)
        if self.state.take_resync():
            self.feed.add(self.tracker.snapshot())


@given(st.lists(REQUESTS | MISHAPS, min_size=5, max_size=40), st.sampled_from([1, 3, 1000]), HOST_TOKENS)
def test_the_index_equals_the_engines_tiers_after_lost_frames_and_restarts(history, portion, host_tokens):
    line = Pipeline(portion, host_tokens)
    for event in history:
        if event == "send":
            line.send()
        elif event == "lose":
            line.feed.take()
        elif event == "restart the engine":
            line.engine = Scheduler(line.hardware)
            line.publish(ALL_TIERS_CLEARED)
        elif event == "restart the frontend":
            line.connect()
        else:
            line.answer(*event)

    line.send()
    while line.feed:
        line.send()

    on_gpu, in_host = set(line.engine.cache._references), set(line.engine.host.blocks if host_tokens else ())
    assert (line.state.index._blocks, line.state.index.host) == (on_gpu, in_host - on_gpu)


@given(st.integers(0, 40), st.integers(0, 45))
def test_bisection_finds_the_match_whatever_the_guess(blocks, guess):
    worker = fleet("a").workers["a"]
    cache(worker, prompt((1, 16 * blocks + 1)))

    assert worker.index.estimate_blocks(prompt((1, 16 * 40 + 1)).hashes(16), guess) == blocks


def uncached(prefix, worker):
    """By the index alone, whether or not it is trusted."""
    return prefix.tokens - 16 * worker.index.estimate_blocks(prefix.hashes(16), 0)


def test_a_reset_forgets_a_workers_blocks():
    worker = fleet("a").workers["a"]
    cache(worker, prompt((1, 65)))

    report(worker, cache_changes=[CacheChange(16, reset=True)])

    assert uncached(prompt((1, 65)), worker) == 65


def test_blocks_are_provisional_until_the_request_ends():
    router = fleet("a")
    placement = place(router, prompt((1, 65)))
    assert uncached(prompt((1, 65)), placement.worker) == 1

    placement.close()

    assert uncached(prompt((1, 65)), placement.worker) == 65


def compute(router, token, length=48):
    placement = place(router, prompt((token, length)))
    placement.add_output(1)
    placement.close()


def test_without_events_the_index_is_an_lru_cache_of_what_was_computed():
    router = fleet("a", blocks=5, events=False)
    compute(router, 1, 49)
    compute(router, 2, 49)
    place(router, prompt((3, 49))).close()

    assert [uncached(prompt((token, 49)), router.workers["a"]) for token in (1, 2, 3)] == [17, 1, 49]


@given(st.lists(st.lists(st.integers(0, 2), max_size=8), max_size=30), st.integers(1, 20))
def test_a_predicted_index_holds_what_an_lru_cache_of_single_blocks_would(prompts, capacity):
    index, expected = fleet("a", blocks=capacity, events=False).workers["a"].index, []

    for token_ids in prompts:
        index.note_computed(hashes := block_hashes(token_ids, 1, 0))
        expected = [*hashes, *(block for block in expected if block not in hashes)][:capacity]

        assert index._blocks == set(expected)


def test_the_table_of_an_index_shrinks_with_its_blocks():
    index = fleet("a").workers["a"].index
    index.apply(CacheChange(16, stored=list(range(50_000))))

    index.apply(CacheChange(16, removed=list(range(100, 50_000))))

    assert (len(index), sys.getsizeof(index._blocks) < 10_000) == (100, True)


def test_a_predicted_index_shrinks_when_the_engine_holds_less_than_it():
    router = fleet("a", blocks=100, events=False)
    worker = router.workers["a"]
    for token in range(10):
        compute(router, token, 161)

    for _ in range(8):
        worker.check_hit(predicted_tokens=160, measured_tokens=0)

    assert [uncached(prompt((token, 161)), worker) for token in range(10)] == [161] * 5 + [1] * 5


def test_an_odd_miss_is_no_lasting_gap():
    audit = HitAudit()

    resyncs = [audit.add(predicted_tokens=100, measured_tokens=100 if n % 10 else 0) for n in range(200)]

    assert (any(resyncs), audit.is_trusted) == (False, True)


def test_unforeseen_hits_bring_a_resync_now_and_then_but_no_distrust():
    audit = HitAudit()

    resyncs = [n for n in range(1, 80) if audit.add(predicted_tokens=0, measured_tokens=100)]

    assert (resyncs, audit.is_trusted) == ([8, 40, 72], True)


def test_the_hit_rate_follows_the_last_thousand_requests_and_the_totals_all():
    counter = HitCounter()
    for cached in [0] * 1000 + [5] * 1000:
        counter.add(prompt_tokens=10, cached_tokens=cached)

    assert (counter.hits.rate, counter.hits.cached_tokens, counter.hits.prompt_tokens) == (0.5, 5000, 20_000)


def test_the_garbage_collector_never_walks_the_index():
    index = fleet("a").workers["a"].index
    for change in (CacheChange(16, stored=list(range(5000))), CacheChange(16, removed=list(range(10, 5000)))):
        index.apply(change)

        assert not gc.is_tracked(index._blocks)


@pytest.mark.parametrize(("evicted", "matched"), [([0], 0), (range(21, 29), 21), (range(33, 40), 33), ([], 40)])
def test_a_match_ends_where_a_run_of_evicted_blocks_begins(evicted, matched):
    index = fleet("a").workers["a"].index
    index.apply(CacheChange(16, stored=list(range(40)), removed=list(evicted)))

    assert index.matched_blocks(range(40)) == matched


def test_hits_from_beyond_the_engines_own_memory_cause_no_resync():
    worker = fleet("a").workers["a"]

    for _ in range(200):
        worker.check_hit(predicted_tokens=0, measured_tokens=4096)

    assert (worker.take_resync(), worker.audit.is_trusted) == (False, True)
