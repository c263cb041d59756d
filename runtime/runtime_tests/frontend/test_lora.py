"""LoRA adapters, from a frontend's list to the sim engine, which dies as vLLM can if one is not loaded first."""

import asyncio
import os
import threading
from pathlib import Path

import pytest

from runtime_tests.support.adapters import list_adapters, lora_sim, save_adapter, states
from runtime_tests.support.gateways import BODIES
from runtime_tests.support.stack import cached_tokens, events, joined, rest_of, sim, text_of, until, worker_of
from runtime_tests.support.tgis_stack import GrpcStack, refusal
from warmroute.engines.adapter_files import adapter_stamps
from warmroute.frontend.adapters import AdapterFile
from warmroute.protocol.adapters import AdapterSource
from warmroute.protocol.errors import SetupError
from warmroute.worker import adapters as library

pytestmark = pytest.mark.settings(check_s=0.05, quiet_checks=60, frozen_checks=160, adapter_check_s=0.05)
PROMPT = "a long prompt " * 20
SLOW = "--step-ms=5"


async def answer(stack, model, tokens=20):
    return text_of(await stack.complete(PROMPT, model=model, max_tokens=tokens))


@pytest.mark.parametrize("path", BODIES)
async def test_an_adapter_is_listed_with_its_parent_and_served_on_every_api(stack, path):
    await stack.add_worker(lora_sim())
    await list_adapters(stack, poet="org/poet")

    response = await stack.client.post(path, json={"model": "Poet", **BODIES[path]})

    assert (response.status_code, response.json()["model"]) == (200, "poet")
    listed = (await stack.client.get("/v1/models")).json()["data"]
    assert [(each["id"], each["parent"]) for each in listed] == [("m", None), ("poet", "m")]
    assert (await stack.client.get("/v1/models/poet")).json() == listed[1]
    assert stack.metric("adapter_requests_total", adapter="poet", status="200") == 2


async def test_grpc_takes_it_as_adapter_id():
    async with GrpcStack(has_one_model=True) as stack:
        await stack.add_worker(lora_sim())
        await list_adapters(stack, poet="org/poet")
        fields = {"requests": [{"text": PROMPT}], "params": {"stopping": {"max_new_tokens": 20}}}

        named = [{"adapter_id": "poet", "model_id": "any"}, {"model_id": "poet"}, {"model_id": "any"}]
        texts = [(await stack.tgis.call("Generate", fields | each))["responses"][0]["text"] for each in named]

        assert texts == [await answer(stack, model) for model in ("poet", "poet", "m")]
        assert texts[0] != texts[2]
        status, details = await refusal(stack.tgis.call("Generate", fields | {"adapter_id": "m"}))
        assert (status, "there is no adapter 'm'" in details) == ("NOT_FOUND", True)


async def test_no_block_is_shared_between_adapters_even_with_the_same_files(stack, tmp_path):
    worker = await stack.add_worker(lora_sim())
    await list_adapters(stack, a=(folder := save_adapter(tmp_path / "a", "1")), b=folder)

    hits = [cached_tokens(await stack.complete(PROMPT, model=model)) > 0 for model in "mabmab"]

    assert hits == [False] * 3 + [True] * 3
    state = stack.connected()[worker.id]
    assert state.predicted.hits.cached_tokens == state.measured.cached_tokens


@pytest.mark.settings(adapter_check_s=0.3)
async def test_the_very_next_request_after_the_files_change_has_the_new_weights_and_no_old_block(stack, tmp_path):
    for _ in range(2):
        await stack.add_worker(lora_sim())
    await list_adapters(stack, a=save_adapter(tmp_path / "a", "1"))
    old = await answer(stack, "a")

    # The size and the dates stay the same, as when a tar file is unpacked.
    before = (weights := tmp_path / "a/adapter_model.bin").stat()
    weights.write_text("2")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    response = await stack.complete(PROMPT, model="a", max_tokens=20)

    assert (text_of(response) != old, cached_tokens(response)) == (True, 0)
    save_adapter(tmp_path / "a", "1")
    assert (await answer(stack, "a"), stack.incidents()) == (old, {})


@pytest.mark.parametrize(
    "change", [{}, {"poet": "org/other"}, {"poet": "org/poet"}], ids=["removed", "changed", "kept"]
)
async def test_a_stream_keeps_its_weights_through_a_change_of_the_list_and_its_workers_death(stack, change):
    first = await stack.add_worker(lora_sim(SLOW))
    await list_adapters(stack, poet="org/poet")
    expected = await answer(stack, "poet", 200)

    async with stack.stream(PROMPT, model="poet", max_tokens=200) as response:
        chunks = [await anext(stream := events(response))]
        await list_adapters(stack, **change)
        await stack.kill(first)
        second = await stack.add_worker(lora_sim())
        chunks += await rest_of(stream)

    assert (joined(chunks), stack.metric("stream_moves_total")) == (expected, 1)
    later = await stack.complete(PROMPT, model="poet", max_tokens=200)
    assert (text_of(later) == expected) == (change["poet"] == "org/poet") if change else later.status_code == 404
    await until(lambda: len(stack.connected()[second.id].adapters.offers) == len(change))


async def test_a_stream_whose_weights_were_overwritten_fails_rather_than_move_to_the_new_ones(stack, tmp_path):
    first = await stack.add_worker(lora_sim(SLOW))
    await list_adapters(stack, a=save_adapter(tmp_path / "a", "1"))

    async with stack.stream(PROMPT, model="a", max_tokens=2000) as response:
        await anext(stream := events(response))
        save_adapter(tmp_path / "a", "2")
        await stack.add_worker(lora_sim())
        await stack.kill(first)

        assert "the files of the adapter a have changed" in str(await rest_of(stream))


async def test_a_broken_adapter_says_why_harms_no_other_and_mends_with_its_files(stack, tmp_path):
    await stack.add_worker(lora_sim())
    await list_adapters(stack, good="org/good", bad=str(tmp_path / "bad"))

    response = await stack.complete(model="bad")

    assert (response.status_code, "does not exist on the worker" in response.text) == (503, True)
    assert (states(stack), stack.metric("adapter_failed", adapter="bad")) == ({"good": "Ready", "bad": "Failed"}, 1)
    assert await answer(stack, "good") != await answer(stack, "m")
    save_adapter(tmp_path / "bad", "1")
    await until(lambda: states(stack)["bad"] == "Ready")
    assert await answer(stack, "bad")


async def test_a_worker_that_fails_to_load_an_adapter_passes_its_request_on_and_is_not_blamed(stack):
    healthy = await stack.add_worker(lora_sim("--max-num-seqs=1", SLOW))
    await list_adapters(stack, poet="org/poet")

    async def fail(version, folder):
        raise SetupError("no memory")

    async with stack.stream(max_tokens=100) as busy:
        (engine := lora_sim()).adapters.load = fail
        worker = await stack.add_worker(engine)
        await list_adapters(stack, poet="org/poet")
        assert (busy.status_code, worker_of(await stack.complete(model="poet"))) == (200, healthy.id)

    assert (stack.incidents(), stack.connected()[worker.id].engine_failures) == ({"adapter_unusable": 1}, 0)
    assert states(stack) == {"poet": "Ready"}


async def test_workers_without_slots_say_what_they_lack(stack):
    await stack.add_worker(sim())
    await list_adapters(stack, poet="org/poet")

    assert "--enable-lora" in (await stack.complete(model="poet")).text


async def test_an_adapter_has_not_failed_while_the_only_worker_that_runs_it_pauses(stack):
    await stack.add_worker(sim())
    worker = await stack.add_worker(lora_sim())
    await list_adapters(stack, poet="org/poet")

    stack.connected()[worker.id].note_silence()

    assert states(stack) == {"poet": "Loading"}
    assert worker_of(await stack.complete(model="poet")) == worker.id


async def test_a_request_wakes_a_worker_and_waits_for_its_adapter(stack):
    await list_adapters(stack, poet="org/poet")
    asking = asyncio.create_task(answer(stack, "poet"))
    await until(lambda: stack.frontend.demand_report().queued)
    assert states(stack) == {"poet": "NoWorker"}

    await stack.add_worker(lora_sim())

    assert await asking != await answer(stack, "m")


async def test_adapters_settle_on_workers_and_are_then_not_loaded_again(stack):
    workers = [await stack.add_worker(lora_sim("--max-loras=2", "--lora-load-ms=20")) for _ in range(3)]
    await list_adapters(stack, **{name: f"org/{name}" for name in "abcdef"})

    async def loads_after_a_round():
        for name in "abcdef":
            await stack.complete(f"{name} {stack.metric('input_tokens_total')}", model=name)
        return sum(stack.metric("adapter_loads_total", worker=worker.id) for worker in workers)

    *_, settled, last = [await loads_after_a_round() for _ in range(8)]

    assert settled == last


async def test_many_adapters_take_turns_in_few_slots_with_the_right_weights(stack):
    await stack.add_worker(engine := lora_sim("--max-loras=2"))
    await list_adapters(stack, **{name: f"org/{name}" for name in "abcdef"})
    expected = [await answer(stack, name) for name in "abcdefm"]

    assert await asyncio.gather(*(answer(stack, name) for name in "abcdefm" * 5)) == expected * 5
    assert (len(set(expected)), len(engine.adapters.loaded)) == (7, 2)


async def test_a_request_that_has_no_slot_holds_up_nobody_and_gets_one_from_an_adapter_that_is_always_busy(stack):
    await stack.add_worker(lora_sim("--max-loras=1", SLOW))
    await list_adapters(stack, hot="org/hot", cold="org/cold")

    async def keep_busy(tokens):
        while True:
            await answer(stack, "hot", tokens)

    async with stack.stream(model="hot", max_tokens=100):
        load = [asyncio.create_task(keep_busy(tokens)) for tokens in (31, 47, 73)]
        waiting = asyncio.create_task(answer(stack, "cold"))
        await until(stack.model.queue_depth)
        await answer(stack, "m")
        assert not waiting.done()

    assert await waiting
    assert not any(task.done() for task in load)
    for task in load:
        task.cancel()


async def test_requests_that_wait_for_a_slot_leave_the_worker_to_the_base_model(stack, monkeypatch):
    monkeypatch.setattr("warmroute.scheduling.slots.SLOT_WAIT_S", 0)
    worker = await stack.add_worker(lora_sim("--max-loras=1", SLOW))
    await list_adapters(stack, a="org/a", b="org/b")

    async with stack.stream(model="a", max_tokens=50_000):
        waiting = [asyncio.create_task(stack.complete("x" * 20_000, model="b")) for _ in range(3)]
        await until(lambda: (worker.load().streams, stack.model.queue_depth()) == (2, 2))
        assert await answer(stack, "m")

    assert [each.status_code for each in await asyncio.gather(*waiting)] == [200] * 3


@pytest.mark.settings(queue_depth=3)
async def test_slow_downloads_keep_out_neither_the_base_model_nor_an_adapter_that_is_asked_for(stack):
    await stack.add_worker(engine := lora_sim())
    done, slow = threading.Event(), [AdapterSource(name, "org/slow") for name in "abcdef"]

    def locate(source):
        if source in slow:
            done.wait(20)

    engine.adapters.locate = locate
    stack.model.set_adapters(slow)
    await until(lambda: all(each.adapters.offers for each in stack.connected().values()))
    stack.model.set_adapters([*slow, AdapterSource("quick", "org/quick")])
    assert await answer(stack, "quick")

    waiting = [asyncio.create_task(stack.complete(model="a")) for _ in range(3)]
    await until(lambda: stack.model.queue_depth() == 3)
    assert await answer(stack, "m")
    done.set()

    assert sorted(each.status_code for each in await asyncio.gather(*waiting)) == [200, 200, 429]


@pytest.mark.settings(adapter_look_s=0.3)
async def test_a_folder_that_stops_answering_fails_alone(stack, tmp_path, monkeypatch):
    await stack.add_worker(lora_sim())
    await list_adapters(stack, **{name: save_adapter(tmp_path / name, name) for name in ("hung", "fine")})
    done = threading.Event()
    monkeypatch.setattr(
        library, "adapter_stamps", lambda at: done.wait(20) if at.name == "hung" else adapter_stamps(at)
    )

    responses = await asyncio.gather(*(stack.complete(model=name) for name in ["hung"] * 40 + ["fine"]))
    done.set()

    assert [each.status_code for each in responses] == [503] * 40 + [200]
    assert "has not answered" in responses[0].text
    monkeypatch.undo()
    await until(lambda: states(stack)["hung"] == "Ready")


async def test_workers_converge_on_the_hubs_latest_and_one_that_is_out_of_date_does_not_win(stack, tmp_path):
    old, new = (Path(save_adapter(tmp_path / name, name)) for name in ("old", "new"))
    hub = {"main": old}

    async def add_worker(locate):
        (engine := lora_sim()).adapters.locate = locate
        await stack.add_worker(engine)
        await list_adapters(stack, a="org/a")

    await add_worker(lambda _: hub["main"])
    before, hub["main"] = await answer(stack, "a"), new
    await add_worker(lambda _: hub["main"])
    await until(lambda: len({tuple(each.adapters.versions) for each in stack.connected().values()}) == 1)
    after = await answer(stack, "a")
    await add_worker(lambda _: old)

    assert before != after == await answer(stack, "a")


async def test_an_adapter_is_tried_once_for_each_kind_of_engine(stack):
    names = {name: f"org/{name}" for name in "abcd"}
    first, like, unlike = (lora_sim() for _ in range(3))
    unlike.adapters.limits = "a lower rank"
    worker = await stack.add_worker(first)
    await list_adapters(stack, **names)
    await asyncio.sleep(0.2)
    await stack.kill(worker)

    for engine in (like, unlike):
        await stack.add_worker(engine)
        await list_adapters(stack, **names)

    assert [len(engine.adapters.loaded) for engine in (first, like, unlike)] == [4, 0, 4]


async def test_the_file_is_followed_and_a_mistake_in_it_changes_nothing(stack, tmp_path):
    file, lists = AdapterFile(path := tmp_path / "adapters.yaml", ["m"], reread_s=0.01), []
    following = asyncio.create_task(file.follow(lists.append))

    path.write_text("\ufeff- name: poet\r\n  model: hf://org/poet\r\n")
    await until(lambda: lists == [[AdapterSource("poet", "org/poet")]])
    path.write_text("[{name: m, model: org/poet}]")
    await until(lambda: stack.incidents() == {"adapter_unusable": 1})
    with pytest.raises(SetupError, match="has the name of its base model"):
        AdapterFile(path, ["m"])
    path.unlink()
    await until(lambda: lists[1:] == [[]])
    following.cancel()
