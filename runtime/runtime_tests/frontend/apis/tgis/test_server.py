"""The gRPC server: its other calls, keys, limits, statuses, health and draining."""

import asyncio
import logging
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from runtime_tests.support.manual import ROOT
from runtime_tests.support.stack import CARD, EOS, Puppet, sim, until
from runtime_tests.support.tgis_client import HEALTH, SERVICE
from runtime_tests.support.tgis_stack import GrpcStack, refusal, rest, take
from warmroute.frontend.apis.tgis.call import STATUSES
from warmroute.protocol.errors import ErrorCode, RequestError

HI = {"requests": [{"text": "hi"}]}


@pytest.fixture
async def stack(settings):
    async with GrpcStack(**settings) as running:
        yield running


def test_the_descriptors_match_the_proto(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/generate_descriptors.py", tmp_path / "fresh"], check=True)

    shipped = ROOT / "runtime/warmroute/frontend/apis/tgis/generation.binpb"
    assert shipped.read_bytes() == (tmp_path / "fresh").read_bytes(), "run scripts/generate_descriptors.py"


def test_every_fault_has_a_status():
    assert set(STATUSES) == set(ErrorCode)


def test_grpc_is_not_imported_until_it_is_served():
    code = "import sys, warmroute.cli.run, warmroute.cli.up; print('grpc' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


async def test_the_wire_has_the_field_numbers_of_tgis(stack):
    await stack.add_worker(Puppet(b"xy"))
    # requests=3 {text=2}, and params=10 {stopping=3 {max_new_tokens=1}}.
    request = b"\x1a\x04\x12\x02hi" + b"\x52\x04\x1a\x02\x08\x01"

    answer = await asyncio.to_thread(stack.blocking.channel.unary_unary(f"/{SERVICE}/Generate"), request)

    # responses=1 {generated_token_count=2, text=4, input_token_count=6, stop_reason=7}.
    assert answer == b"\x0a\x09" + b"\x10\x01" + b"\x22\x01x" + b"\x30\x02" + b"\x38\x01"


async def test_tokenize_gives_counts_pieces_and_offsets_of_the_last_tokens(stack):
    await stack.add_worker(sim())

    counted = await stack.tgis.tokenize("né warm", "", "x" * 10_000)
    (cut,) = await stack.tgis.tokenize("né warm", return_tokens=True, return_offsets=True, truncate_input_tokens=3)

    assert counted == [{"token_count": count, "tokens": [], "offsets": []} for count in (4, 0, 10_000)]
    assert (cut["token_count"], cut["tokens"]) == (3, ["Ã", "©", "Ġwarm"])
    assert [(offset["start"], offset["end"]) for offset in cut["offsets"]] == [(1, 2), (1, 2), (2, 7)]
    assert "requests has 5000000 characters" in (await refusal(stack.tgis.tokenize(*["x" * 10**6] * 5)))[1]


async def test_a_frontend_that_can_only_have_one_model_takes_any_model_id():
    async with GrpcStack(has_one_model=True) as stack:
        await stack.add_worker(Puppet())

        assert (await stack.tgis.call("ModelInfo", {"model_id": "placeholder"}))["max_sequence_length"] == 4096


async def test_in_a_pool_no_model_answers_for_another(stack):
    await stack.add_worker(Puppet())
    assert (await refusal(stack.tgis.call("ModelInfo", {"model_id": "n"})))[0] == "NOT_FOUND"
    alone = await stack.tgis.start("ModelInfo", {})

    assert await asyncio.to_thread(alone.result) == {
        "model_kind": "DECODER_ONLY", "max_sequence_length": 4096, "max_new_tokens": 4095,
    }  # fmt: skip
    assert dict(alone.initial_metadata())["x-warmroute-model"] == "m"

    await stack.add_worker(Puppet(card=replace(CARD, max_output_tokens=7)), name="n")

    assert (await stack.tgis.call("ModelInfo", {"model_id": "n"}))["max_new_tokens"] == 7
    assert await refusal(stack.tgis.call("ModelInfo", {})) == ("INVALID_ARGUMENT", "model_id is missing: use m or n")
    assert await refusal(stack.tgis.call("Tokenize", {"model_id": "o"})) == (
        "NOT_FOUND",
        "there is no model_id 'o': use m or n",
    )


async def test_the_correlation_id_comes_back_with_an_answer_and_with_an_error(stack):
    worker = await stack.add_worker(Puppet([EOS]))
    metadata = {"x-correlation-id": "order 66"}

    answered = await stack.tgis.start("Generate", HI, metadata=metadata)
    refused = await stack.tgis.start("Generate", HI | {"adapter_id": "a"}, metadata=metadata)
    unnamed = await stack.tgis.start("ModelInfo", {})

    sent = dict(await asyncio.to_thread(answered.initial_metadata))
    assert (sent["x-correlation-id"], sent["x-warmroute-worker"]) == ("order 66", worker.id)
    assert dict(await asyncio.to_thread(refused.trailing_metadata)) == metadata
    assert len(dict(await asyncio.to_thread(unnamed.initial_metadata))["x-correlation-id"]) == 32


async def test_every_call_needs_a_key_but_health_and_reflection_do_not():
    async with GrpcStack(api_keys="secret") as stack:
        await stack.add_worker(Puppet())

        for name in ("Generate", "Tokenize", "ModelInfo"):
            for metadata in ({}, {"authorization": "Bearer wrong"}):
                assert (await refusal(stack.tgis.call(name, {}, metadata=metadata)))[0] == "UNAUTHENTICATED"
        assert (await refusal(rest(await stack.tgis.stream("hi"))))[0] == "UNAUTHENTICATED"
        answer = await stack.tgis.call("Tokenize", HI, metadata={"authorization": "Bearer secret"})
        assert answer["responses"][0]["token_count"] == 2
        assert await stack.tgis.health() == "SERVING"
        assert await stack.tgis.services() == {SERVICE, HEALTH, "grpc.reflection.v1alpha.ServerReflection"}


@pytest.mark.parametrize(
    ("name", "message", "status", "words"),
    [
        ("Generate", HI | {"adapter_id": "a"}, "NOT_FOUND", "there is no adapter 'a'"),
        ("Generate", HI | {"prefix_id": "a"}, "INVALID_ARGUMENT", "prefix_id is not supported"),
        ("Tokenize", HI | {"prefix_id": "a"}, "INVALID_ARGUMENT", "prefix_id is not supported"),
        ("Generate", {"requests": [{}] * 3}, "INVALID_ARGUMENT", "requests has 3 entries: one call can have 2"),
        ("Generate", {"requests": [{"text": "x" * 1000}]}, "RESOURCE_EXHAUSTED", "larger than max"),
        ("Generate", b"\x1a\x03\x12\x01\xff", "INVALID_ARGUMENT", "not a valid fmaas.BatchedGenerationRequest"),
        ("Generate", b"\x52\x02\x38\x01", "INVALID_ARGUMENT", "Parameters has no field number 7"),
        ("Generate", HI | {"adapter_id": ""}, "UNAVAILABLE", "no worker for m came up"),
    ],
)
async def test_a_failure_has_its_status(name, message, status, words):
    async with GrpcStack(choices=2, body_bytes=1000, queue_depth=1, cold_start_wait_s=0.01) as stack:
        code, text = await refusal(stack.tgis.call(name, message))

    assert code == status
    assert words in text


async def test_a_call_that_sends_no_message_is_ended():
    async with GrpcStack(body_wait_s=0.2) as stack:
        call, over = stack.blocking.channel.stream_unary(f"/{SERVICE}/Generate"), threading.Event()

        silent = await refusal(asyncio.to_thread(call, iter(over.wait, True)))
        over.set()
        empty = await refusal(asyncio.to_thread(call, iter([])))

    assert silent == ("DEADLINE_EXCEEDED", "the request did not arrive within 0.2 s: send it again")
    assert empty == ("INVALID_ARGUMENT", "the call has no request message: send one")


async def test_a_flood_of_unknown_fields_is_refused_without_listing_them(stack):
    assert "has 200000 bytes in fields" in (await refusal(stack.tgis.call("Generate", b"\x38\x01" * 100_000)))[1]


@pytest.mark.settings(stalled_reader_s=0.2)
async def test_a_client_that_reads_nothing_holds_neither_the_engine_nor_a_drain(stack):
    await stack.add_worker(engine := Puppet(b"a"))
    # More than HTTP/2 lets a server send ahead.
    unread = await stack.tgis.stream("x" * 12_000_000, truncate_input_tokens=1, response={"input_text": True})

    await until(lambda: engine.requests and not engine.open_streams)
    await stack.grpc.drain()

    assert (await refusal(rest(unread)))[0] == "UNAVAILABLE"


async def test_a_failed_stream_has_its_text_first_and_a_long_error_still_arrives(stack):
    await stack.add_worker(engine := Puppet(b"ab"))
    stream = await stack.tgis.stream("hi")

    assert [(await take(stream))["text"] for _ in range(2)] == ["", "ab"]
    engine.feed(RequestError("é" * 20_000, code=ErrorCode.UNAVAILABLE))
    assert await refusal(take(stream)) == ("UNAVAILABLE", "é" * 1000)


async def test_a_cancelled_call_leaves_the_queue_and_the_engine(stack, caplog):
    waiting = await stack.tgis.start("Generate", HI)
    await until(stack.model.queue_depth)
    waiting.cancel()
    await until(lambda: not stack.model.queue_depth())

    await stack.add_worker(engine := Puppet(b"a", b"b"))
    calls = [await stack.tgis.start("Generate", HI), await stack.tgis.stream("hi")]
    await until(lambda: engine.open_streams == 2)
    for call in calls:
        call.cancel()

    await until(lambda: not engine.open_streams)
    assert (len(engine.requests), [record for record in caplog.records if record.levelname == "ERROR"]) == (2, [])


async def test_health_follows_readiness(stack):
    watch = await stack.tgis.start("Watch", {"service": SERVICE}, service=HEALTH)
    assert await take(watch) == {"status": "SERVING"}

    stack.is_ready = False
    assert await take(watch) == {"status": "NOT_SERVING"}
    assert await stack.tgis.health() == "NOT_SERVING"

    stack.is_ready = True
    assert await stack.tgis.health(SERVICE) == "SERVING"


async def test_draining_finishes_open_calls_and_does_not_wait_for_a_health_watcher(stack):
    await stack.add_worker(engine := Puppet(b"ab"))
    watch, stream = await stack.tgis.start("Watch", {}, service=HEALTH), await stack.tgis.stream("hi")
    await take(watch), await take(stream)

    draining = asyncio.create_task(stack.grpc.drain())

    assert (await take(watch), draining.done()) == ({"status": "NOT_SERVING"}, False)
    engine.feed([*b"c", EOS])
    await draining
    assert "".join(each["text"] for each in await rest(stream)) == "abc"
    assert (await refusal(stack.tgis.health()))[0] == "UNAVAILABLE"


@pytest.mark.parametrize("limit", [{"queue_depth": 3}, {"memory_bytes": 450_000}], ids=str)
async def test_calls_past_a_limit_are_refused_and_counted(limit):
    async with GrpcStack(**limit) as stack:
        waiting = [await stack.tgis.start("Generate", HI) for _ in range(3)]
        await until(lambda: stack.metric("queue_depth") == 3)

        assert (await refusal(stack.tgis.generate("hi")))[0] == "RESOURCE_EXHAUSTED"

        await stack.add_worker(sim())
        await asyncio.gather(*(asyncio.to_thread(call.result) for call in waiting))
        await until(lambda: not stack.frontend.memory.held_bytes)
        route = "/fmaas.GenerationService/Generate"
        refused = [stack.metric("requests_total", route=route, status="429", model=model) for model in ("m", "")]
        assert 1 in refused
        await until(lambda: stack.metric("requests_total", route=route, status="200") == 3)


async def test_a_client_that_leaves_before_its_status_is_no_error_in_the_log(stack, caplog):
    for message in ("ExecuteBatchError raised in core by servicer method [/a/b]", "Unexpected [KeyError] raised"):
        logging.getLogger("grpc._cython.cygrpc").error(message)

    assert caplog.messages == ["Unexpected [KeyError] raised"]
