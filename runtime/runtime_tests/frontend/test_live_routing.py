"""Routing with real frontends and workers: what the router is told, and what it makes of it."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from random import Random

import pytest

from runtime_tests.support.stack import Puppet, Stack, cached_tokens, completion_head, sim, text_of, until, worker_of
from warmroute.protocol.frames import Load
from warmroute.protocol.kv_events import BlockStored
from warmroute.routing.load import LoadCounter


async def test_each_conversation_returns_to_its_worker_and_the_hit_rates_agree(stack):
    workers = [await stack.add_worker(sim()) for _ in range(3)]
    first = {letter: await stack.complete(letter * 100) for letter in "abc"}

    for letter in "cab":
        second = await stack.complete(letter * 100 + text_of(first[letter]) + "?")
        assert (worker_of(second), cached_tokens(second)) == (worker_of(first[letter]), 112)

    assert {worker_of(response) for response in first.values()} == {worker.id for worker in workers}
    for worker in workers:
        assert stack.metric("kv_hit_rate", worker=worker.id) == 112 / 217
        assert stack.metric("kv_predicted_hit_rate", worker=worker.id) == 112 / 217
    assert stack.metric("time_to_first_token_seconds_count") == stack.metric("queue_time_seconds_count") == 6
    assert stack.metric("time_between_tokens_seconds_count") == 6 * 15


async def test_a_salt_keeps_prefixes_apart_in_the_engine_and_in_the_router(stack):
    worker = await stack.add_worker(sim())

    hits = [cached_tokens(await stack.complete("x" * 40, cache_salt=salt)) for salt in ("a", "b", None, "a")]

    assert hits == [0, 0, 0, 32]
    assert stack.metric("predicted_cached_tokens_total", worker=worker.id) == 32


async def test_a_frontend_that_joins_late_knows_the_caches_and_the_other_frontends_load(stack):
    await stack.add_worker(sim())
    await stack.add_worker(sim())
    homes = {letter: worker_of(await stack.complete(letter * 100)) for letter in "ab"}
    busy = await stack.add_worker(Puppet(b"."), name="busy")

    async with Stack() as late, stack.stream("12345", model="busy"):
        late.list(stack.records)
        await until(lambda: len(late.connected()) == 3)

        assert {letter: worker_of(await late.complete(letter * 100)) for letter in "ba"} == homes
        assert (
            late.connected()[busy.id].load == stack.connected()[busy.id].load == LoadCounter(streams=1, held_tokens=6)
        )


async def test_a_worker_that_restarts_at_the_same_address_has_none_of_its_old_blocks(stack):
    old = await stack.add_worker(sim())
    port = stack.records[old.id].port
    await stack.complete("x" * 100)

    await stack.kill(old)
    new = await stack.add_worker(sim(), port=port)

    assert cached_tokens(await stack.complete("x" * 100)) == 0
    assert stack.metric("predicted_cached_tokens_total", worker=new.id) == 0


async def test_a_frontend_that_misses_a_change_gets_a_snapshot(stack):
    worker = await stack.add_worker(sim())
    (session,) = worker._sessions
    worker._publish([BlockStored(["a", "b"], [1] * 32, 16)])

    session.cache_feed.take()

    await until(lambda: len(stack.connected()[worker.id].index) == 2)
    assert stack.metric("kv_resyncs_total", worker=worker.id) == 1


@pytest.mark.settings(portion_blocks=100, portion_pause_s=60, heartbeat_s=60)
async def test_a_stream_flows_while_a_large_snapshot_is_on_its_way(stack):
    worker = stack.start_worker(Puppet(b"not held up", None, has_kv_events=True))
    worker._publish([BlockStored(list(range(1000)), [1] * 16_000, 16)])

    assert text_of(await stack.complete()) == "not held up"

    index = stack.connected()[worker.id].index
    assert 0 < len(index) < 1000
    # Each further frame brings a portion.
    for _ in range(10):
        worker.engine.feed(None)
        await stack.complete()
    await until(lambda: len(index) == 1000)


@pytest.mark.parametrize("frontends", [1, 4])
async def test_one_system_prompt_loads_no_worker_over_one_and_a_half_times_the_mean(stack, frontends):
    engines = [sim("--step-ms=60000") for _ in range(4)]
    workers = [await stack.add_worker(engine) for engine in engines]
    async with AsyncExitStack() as others:
        stacks = [stack, *[await others.enter_async_context(Stack()) for _ in range(frontends - 1)]]
        for other in stacks[1:]:
            other.list(stack.records)
        await until(lambda: all(len(each.connected()) == 4 for each in stacks))

        # The burst can be over before one frontend hears of another's load. Each then allows its own few streams of
        # slack, so the bound holds from about 60 streams a worker.
        requests = [asyncio.create_task(stacks[n % frontends].complete("s" * 2000 + str(n))) for n in range(240)]
        await until(lambda: sum(worker.load().streams for worker in workers) == 240)

        assert max(worker.load().streams for worker in workers) <= 1.5 * 240 / 4
        for request in requests:
            request.cancel()


async def test_conversations_with_a_short_common_opening_use_every_cache_and_stay_in_it(stack):
    for _ in range(4):
        await stack.add_worker(sim())
    openings = ["o" * 64 + letter * 240 for letter in "abcdefghijklmnpqrstu"]

    homes = [worker_of(await stack.complete(opening)) for opening in openings]

    assert sorted(Counter(homes).values())[-4] >= 3
    assert [worker_of(await stack.complete(opening + "and then?")) for opening in openings] == homes


async def test_five_hundred_aborts_at_every_stage_leave_nothing_behind(stack):
    engines = [sim("--step-ms=1", "--max-num-seqs=4", "--max-num-batched-tokens=256") for _ in range(2)]
    workers = [await stack.add_worker(engine) for engine in engines]
    random = Random(0)

    async def leave_early(number):
        body = b'{"prompt": "%s", "max_tokens": 2000, "stream": %s}' % (
            b"%d" % (number % 7) * 1000,
            random.choice([b"true", b"false"]),
        )
        _, writer = await stack.connect()
        writer.write(completion_head(body) + body[: random.choice([20, None, None, None])])
        await asyncio.sleep(random.choice([0, 0.002, 0.01, 0.04]))
        writer.close()

    for _ in range(20):
        await asyncio.gather(*map(leave_early, range(25)))

    await until(lambda: all(engine._scheduler.is_idle for engine in engines) and not stack.metric("queue_depth"))
    await until(lambda: [state.load for state in stack.connected().values()] == [LoadCounter()] * 2)
    assert [worker.load() for worker in workers] == [Load()] * 2
    assert [engine.kv_usage() for engine in engines] == [0, 0]
    assert not any(state.index._provisional for state in stack.connected().values())
    assert (stack.model.metrics.completed, stack.model.queue_bytes()) == (0, 0)
    assert 0 < stack.metric("time_to_first_token_seconds_count") < stack.metric("queue_time_seconds_count") < 500


async def test_a_worker_that_lacks_what_it_reported_is_distrusted_until_it_has_it(stack, caplog):
    engine, is_honest = sim(), False
    honest_generate = engine.generate

    async def generate(request):
        async with aclosing(honest_generate(request)) as outputs:
            async for output in outputs:
                yield output if is_honest else replace(output, cached_tokens=0)

    engine.generate = generate
    worker = await stack.add_worker(engine)

    async def after(requests):
        for _ in range(requests):
            await stack.complete("x" * 100, max_tokens=1)
        return [stack.metric(name, worker=worker.id) for name in ("kv_index_trusted", "kv_resyncs_total")]

    assert await after(5) == [1, 0]
    assert await after(5) == [0, 1]
    assert "on load alone" in caplog.text
    is_honest = True
    assert await after(32) == [1, 1]


async def test_a_slow_worker_is_learned_and_spared(stack):
    slow, quick = [await stack.add_worker(sim(f"--step-ms={ms}")) for ms in (50, 1)]
    await asyncio.gather(*(stack.complete(letter * 50, max_tokens=24) for letter in "ab"))
    for letter in "cdefghij":
        await stack.complete(letter * 50, max_tokens=2)
    await until(lambda: stack.metric("step_seconds", worker=slow.id) > stack.metric("step_seconds", worker=quick.id))

    assert {worker_of(await stack.complete(letter * 50, max_tokens=4)) for letter in "klmnop"} == {quick.id}


async def test_waiting_requests_go_in_order_of_priority(stack):
    engine = Puppet(max_running=1)
    await stack.add_worker(engine)
    requests = []
    for prompt, priority in (("running", 0), ("last", 5), ("second", None), ("third", 0), ("first", -1)):
        requests.append(asyncio.create_task(stack.complete(prompt.ljust(8), priority=priority)))
        await until(lambda: stack.metric("queue_depth") + len(engine.requests) == len(requests))

    engine.feed(*[None] * 5)
    await asyncio.gather(*requests)

    assert b"".join(bytes(r.token_ids) for r in engine.requests).split() == b"running first second third last".split()


async def test_an_engine_that_does_not_say_how_full_it_is_has_its_running_requests_blocks_counted(stack):
    engine = Puppet(has_kv_events=True)
    worker = await stack.add_worker(engine)
    state = stack.connected()[worker.id]
    answers = asyncio.gather(*(stack.complete("a" * 1600 + tail * 15) for tail in "bc"))
    await until(lambda: engine.open_streams == 2)

    # Of 1,000 blocks: 100 that they share, and one each of their own.
    for usage in (0.101, 0.102):
        engine.feed(b"!")
        await until(lambda usage=usage: state.kv_usage == pytest.approx(usage))

    engine.feed(None, None)
    await answers
    await until(lambda: state.kv_usage == 0)
