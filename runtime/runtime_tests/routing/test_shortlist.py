"""A large fleet, of which the router costs only a part."""

import pytest

from runtime_tests.support.routers import cache, fleet, place, prompt, report
from warmroute.protocol.frames import CacheChange, Load
from warmroute.protocol.kv_events import GPU, HOST
from warmroute.routing.workers import WorkerState

OPENING, PROMPT = prompt((1, 1000)), prompt((1, 1000), (2, 7000))
NAMES = [f"w{number}" for number in range(300)]


def large_fleet(policy="kv", **settings):
    driver = fleet(NAMES, policy, **settings)
    for worker in driver.workers.values():
        cache(worker, OPENING, foreign_load=Load(streams=5, held_tokens=20_000))
    return driver


@pytest.mark.parametrize(("tier", "block_size"), [(GPU, 16), (HOST, 16), (GPU, 64)])
def test_the_one_worker_that_holds_the_prompt_is_always_on_a_short_list(tier, block_size):
    driver = large_fleet()
    changes = [
        CacheChange(block_size, reset=True, stored=OPENING.hashes(block_size)),
        CacheChange(block_size, stored=PROMPT.hashes(block_size)[len(OPENING.hashes(block_size)) :], tier=tier),
    ]
    report(holder := driver.workers["w77"], cache_changes=changes, foreign_load=Load(streams=5, held_tokens=20_000))

    lists = [driver.scheduler.router.shortlist(PROMPT) for _ in range(20)]

    assert all(holder in each and len(each) <= 17 for each in lists)
    assert place(driver, PROMPT).worker is holder


def test_requests_in_flight_draw_others_with_their_prefix():
    driver = large_fleet()

    assert len({place(driver, prompt((1, 1000), (2, 7000), (3 + n, 10))).worker for n in range(3)}) == 1


def test_the_last_worker_with_room_is_found():
    driver = large_fleet(max_running=5)
    report(driver.workers["w123"], foreign_load=Load(streams=1))

    assert [place(driver, prompt((10 + n, 100))).worker.id for n in range(4)] == ["w123"] * 4


def test_the_last_worker_that_is_not_set_aside_is_found():
    driver = large_fleet()
    for name in NAMES[1:]:
        driver.workers[name].health.set_aside(0)

    assert {place(driver, prompt((10 + n, 100))).worker.id for n in range(5)} == {"w0"}


def test_round_robin_still_takes_every_worker_in_turn():
    driver = large_fleet("round-robin")

    assert len({place(driver, OPENING).worker for _ in NAMES}) == len(NAMES)


@pytest.mark.parametrize("news", ["a worker", "a tier", "a block size", "a table that shrinks"])
def test_a_holder_is_found_after_the_fleet_has_changed(news):
    driver, name = large_fleet(), "new" if news == "a worker" else "w77"
    driver.scheduler.router.shortlist(PROMPT)
    size, others = 64 if news == "a block size" else 16, list(range(20_000))
    changes = {
        "a worker": [],
        "a tier": [],
        "a block size": [CacheChange(size, reset=True)],
        "a table that shrinks": [CacheChange(size, stored=others), CacheChange(size, removed=others)],
    }[news]
    if news == "a worker":
        driver.scheduler.add_worker(WorkerState(name, driver.workers["w0"].engine))

    stored = CacheChange(size, stored=PROMPT.hashes(size), tier=HOST if news == "a tier" else GPU)
    driver.receive(name, 0, cache_changes=[*changes, stored])

    assert all(driver.workers[name] in driver.scheduler.router.shortlist(PROMPT) for _ in range(20))


def test_a_worker_that_has_gone_is_on_no_list():
    driver = large_fleet()
    cache(holder := driver.workers["w77"], PROMPT)
    assert holder in driver.scheduler.router.shortlist(PROMPT)

    driver.scheduler.remove_worker(holder, 0)

    assert all(holder not in driver.scheduler.router.shortlist(PROMPT) for _ in range(100))
