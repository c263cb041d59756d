"""Queueing and recovery, with several workers behind a frontend."""

import asyncio
from collections import Counter

import pytest
from msgspec.structs import replace

from runtime_tests.stack import CARD, Puppet, Stack, events, sim, text_of, until, worker_of
from warmroute.engines.engine import EngineDiedError
from warmroute.frontend import fleet
from warmroute.protocol.frames import Load
from warmroute.routing.load import LoadBook


async def rest_of(stream):
    return [event async for event in stream]


def joined(chunks):
    return "".join(chunk["choices"][0]["text"] for chunk in chunks if chunk != "[DONE]")


async def test_at_zero_workers_a_request_waits_and_is_answered(stack):
    waiting = asyncio.create_task(stack.complete())
    await until(lambda: stack.metric("queue_depth") == 1)

    await stack.add_worker(Puppet(b"at last", None))

    assert text_of(await waiting) == "at last"
    assert stack.metric("queue_depth") == 0


async def test_workers_that_arrive_one_by_one_each_get_their_share_of_a_backlog(stack):
    requests = [asyncio.create_task(stack.complete()) for _ in range(150)]
    await until(lambda: stack.metric("queue_depth") == 150)
    engines = [Puppet(max_running=10) for _ in range(3)]
    for count, engine in enumerate(engines, 1):
        await stack.add_worker(engine)
        await until(lambda: stack.metric("queue_depth") == 150 - 10 * count)  # noqa: B023

    for engine in engines:
        engine.feed(*[None] * 40)
    await until(lambda: stack.metric("queue_depth") == 0)
    for engine in engines:
        engine.feed(*[None] * 10)

    assert list(Counter(map(worker_of, await asyncio.gather(*requests))).values()) == [50, 50, 50]


@pytest.mark.parametrize("limit", [{"queue_depth": 1}, {"queue_bytes": 45}])
async def test_a_full_queue_gets_429_at_once(limit):
    async with Stack(**limit) as stack:
        waiting = asyncio.create_task(stack.complete())
        await until(lambda: stack.metric("queue_depth") == 1)

        refused = await stack.complete()

        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        await stack.add_worker(sim())
        assert (await waiting).status_code == (await stack.complete()).status_code == 200


async def test_a_wait_that_runs_out_gets_503():
    async with Stack(queue_wait_s=0.01, cold_start_wait_s=0.02) as stack:
        no_worker = await stack.complete()
        await stack.add_worker(Puppet(b".", max_running=1))
        async with stack.stream():
            no_room = await stack.complete()

        assert (no_worker.status_code, no_room.status_code, stack.metric("queue_depth")) == (503, 503, 0)
        assert "no worker had room" in no_room.json()["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
async def test_clients_that_leave_at_any_stage_free_the_engine_and_the_counters(stack, stream):
    engine = Puppet(b"started", max_running=2)
    worker = await stack.add_worker(engine)
    # One is decoding, one is in prefill, and two are queued.
    requests = [asyncio.create_task(stack.complete(stream=stream)) for _ in range(4)]
    await until(lambda: engine.open_streams == 2 and stack.metric("queue_depth") == 2)

    for request in requests:
        request.cancel()
    await until(lambda: stack.metric("queue_depth") == stack.metric("requests_in_flight") == engine.open_streams == 0)

    await until(lambda: worker.load() == Load())
    assert (stack.connected()[worker.id].load, stack.model.waiting_bytes()) == (LoadBook(), 0)


async def test_a_stream_moves_with_nothing_lost_or_repeated(stack):
    euro = "€".encode()
    # When the worker dies, it holds back the start of a stop string and a third of a character.
    doomed = await stack.add_worker(Puppet(b"price: ST" + euro[:1]))
    heir = Puppet(euro[1:] + b"5 STOP")

    async with stack.stream(
        "p", stop="STOP", max_tokens=50, min_tokens=12, stream_options={"include_usage": True}
    ) as response:
        await stack.kill(doomed)
        await stack.add_worker(heir)
        *chunks, usage, _ = await rest_of(events(response))

    assert joined(chunks) == "price: ST€5 "
    assert (usage["usage"]["prompt_tokens"], usage["usage"]["completion_tokens"]) == (1, 18)
    (continued,) = heir.requests
    assert bytes(continued.token_ids) == b"pprice: ST" + euro[:1]
    assert (continued.stopping.max_tokens, continued.stopping.min_tokens) == (40, 2)
    assert (response.headers["x-warmroute-worker"], stack.metric("stream_moves_total")) == (doomed.id, 1)


async def test_a_constrained_answer_that_loses_its_worker_starts_over_if_nothing_was_sent(stack):
    doomed = await stack.add_worker(Puppet(b'{"a": 1'))
    request = asyncio.create_task(stack.complete("p", response_format={"type": "json_object"}))
    await until(lambda: stack.metric("time_to_first_token_seconds_count"))

    await stack.kill(doomed)
    await stack.add_worker(heir := Puppet(b'{"b": 2}', None))

    assert (text_of(await request), (await request).json()["usage"]["completion_tokens"]) == ('{"b": 2}', 8)
    assert heir.requests[0].token_ids == list(b"p")


async def test_a_constrained_stream_that_loses_its_worker_ends_with_an_error_and_is_never_garbled(stack):
    doomed = await stack.add_worker(Puppet(b'{"a": 1'))

    async with stack.stream(response_format={"type": "json_object"}) as response:
        await stack.add_worker(heir := Puppet(b'{"b": 2}', None))
        await stack.kill(doomed)
        *chunks, last = await rest_of(events(response))

    assert (joined(chunks), last["error"]["code"], heir.requests) == ('{"a": 1', "unavailable", [])


async def test_a_request_that_kills_engines_is_not_passed_round_the_fleet(stack):
    engines = [Puppet(EngineDiedError()) for _ in range(5)]
    for engine in engines:
        await stack.add_worker(engine)

    response = await stack.complete()

    assert response.status_code == 503
    assert sum(len(engine.requests) for engine in engines) == 3


async def test_a_new_revision_renders_waiting_requests_again_and_never_continues_a_stream(stack):
    old = await stack.add_worker(Puppet(b"old", max_running=1))
    new = Puppet(b"new", None, card=replace(CARD, chat_template="[{{ messages[0].content }}]"))

    async with stack.stream() as response:
        waiting = asyncio.create_task(stack.chat("hi"))
        await until(lambda: stack.metric("queue_depth") == 1)
        await stack.kill(old)
        await stack.add_worker(new)
        *chunks, last = await rest_of(events(response))

    assert (joined(chunks), last["error"]["code"]) == ("old", "unavailable")
    assert (await waiting).json()["choices"][0]["message"]["content"] == "new"
    assert [bytes(request.token_ids) for request in new.requests] == [b"[hi]"]
    assert len(stack.model.revisions) == 1


async def test_a_whole_answer_starts_over_on_a_new_revision(stack):
    old = await stack.add_worker(Puppet(b"old"))
    request = asyncio.create_task(stack.complete())
    await until(lambda: stack.metric("time_to_first_token_seconds_count"))

    await stack.kill(old)
    await stack.add_worker(Puppet(b"new", None, card=replace(CARD, source="other weights")))

    assert text_of(await request) == "new"


async def test_a_silent_worker_gets_no_requests_until_it_speaks(stack, monkeypatch):
    monkeypatch.setattr(fleet, "HEARTBEAT_S", 0.01)
    monkeypatch.setattr(fleet, "_SILENCE_S", 0.05)
    monkeypatch.setattr("warmroute.worker.worker.HEARTBEAT_S", 60)
    worker = await stack.add_worker(sim())
    await until(lambda: stack.metric("workers") == 0)
    request = asyncio.create_task(stack.complete())
    await until(lambda: stack.metric("queue_depth") == 1)

    worker._flush()

    assert worker_of(await request) == worker.id


async def test_a_draining_worker_finishes_its_streams_and_gets_no_more(stack):
    engine = Puppet(b"half")
    leaving = await stack.add_worker(engine)

    async with stack.stream("x" * 100) as response:
        staying = await stack.add_worker(Puppet(None))
        drain = asyncio.create_task(leaving.drain())
        await until(lambda: stack.metric("workers") == 1)
        assert worker_of(await stack.complete("x" * 100)) == staying.id
        engine.feed(b" and half", None)
        assert joined(await rest_of(events(response))) == "half and half"
    await drain


async def test_a_worker_is_dropped_only_when_it_is_both_unlisted_and_silent(stack, monkeypatch):
    worker = await stack.add_worker(sim())
    stack.list({})

    assert worker_of(await stack.complete()) == worker.id

    monkeypatch.setattr(fleet, "_SILENCE_S", 0)
    await until(lambda: not stack.connected())


async def test_a_worker_with_another_key_or_a_garbled_greeting_is_not_used(stack, caplog):
    stack.start_worker(Puppet(), key=b"another")
    await until(lambda: "another WARMROUTE_POOL_KEY" in caplog.text and "cannot use worker" in caplog.text)
    good = await stack.add_worker(sim())
    reader, writer = await asyncio.open_connection("127.0.0.1", stack.records[good.id].port)
    writer.write(b"GET / HTTP/1.1\r\n\r\n")

    assert b"tokenizer" not in await reader.read()
    assert list(stack.connected()) == [worker_of(await stack.complete())] == [good.id]
    writer.close()


async def test_the_demand_report_has_the_queue_the_totals_and_each_workers_load():
    async with Stack(queue_depth=1) as stack:
        engine = Puppet(b"a", None, b"decoding", max_running=2)
        worker = await stack.add_worker(engine)
        await stack.complete("x" * 40)
        requests = []
        for depth in (1, 2, 3):
            requests.append(asyncio.create_task(stack.complete()))
            await until(lambda: stack.metric("queue_depth") + stack.metric("requests_in_flight") == depth)  # noqa: B023
        await until(lambda: worker.load().prefilling_streams == 1)
        assert (await stack.complete()).status_code == 429

        demand = (await stack.client.get("/internal/v1/demand")).json()

        load = {"running": 1, "waiting": 1, "fullness": 1, "cached_tokens": 32}
        workers = [{"worker_id": worker.id, "host": "127.0.0.1", **load}]
        assert demand == {"queued": 1, "arrived": 5, "completed": 1, "workers": workers}
        engine.feed(None, None, None)
        await asyncio.gather(*requests)
