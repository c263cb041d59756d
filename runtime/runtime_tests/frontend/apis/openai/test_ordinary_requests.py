"""Requests as real clients send them. If `vllm serve` or OpenAI answers one, so do we."""

import asyncio
import gzip
import json
import zlib
from threading import current_thread, main_thread

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from runtime_tests.support.chats import HELLO, call, say, tool_turn
from runtime_tests.support.stack import CARD, Puppet, Stack, events, joined, rest_of, sim, text_of, until
from warmroute import __version__
from warmroute.frontend.apis import bodies
from warmroute.frontend.apis.bodies import count_json_values, parse_json

BODY = json.dumps({"prompt": "né 🌞", "echo": True, "max_tokens": 0}, ensure_ascii=False)
GZIP = {"content-encoding": "gzip"}


async def post(stack, content, headers=None):
    return await stack.client.post("/v1/completions", content=content, headers=headers)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (gzip.compress(BODY.encode()), GZIP),
        (gzip.compress(BODY.encode()[:9]) + gzip.compress(BODY.encode()[9:]), {"content-encoding": "GZip"}),
        (zlib.compress(BODY.encode()), {"content-encoding": "deflate"}),
        (gzip.compress(BODY.encode("utf-8-sig") + b" " * 3_000_000), GZIP),
        (BODY.encode("utf-8-sig"), {"content-encoding": "UTF-8"}),
        (BODY.encode("utf-16"), {"content-type": "text/plain"}),
    ],
    ids=["gzip", "gzip in parts", "deflate", "large", "a byte-order mark", "UTF-16"],
)
async def test_a_body_is_read_however_it_was_packed_or_encoded(stack, content, headers):
    await stack.add_worker(sim())

    assert text_of(await post(stack, content, headers)) == "né 🌞"


@pytest.mark.parametrize(
    ("content", "headers", "status", "words"),
    [
        (gzip.compress(bytes(17 << 20)), GZIP, 413, "over 16777216 bytes"),
        (gzip.compress(BODY.encode())[:-9], GZIP, 400, "ends early"),
        (BODY.encode(), GZIP, 400, "cannot be unpacked"),
        (BODY.encode(), {"content-encoding": "br"}, 400, "use gzip"),
        ('{"prompt": "né"}'.encode("latin-1"), {}, 400, "not valid UTF-8 at byte 13"),
        (json.dumps({"a": [{"b": 1}] * 140_000}, indent=1).encode(), {}, 413, "objects and arrays"),
    ],
    ids=["too large unpacked", "cut short", "not packed", "Brotli", "Latin-1", "many objects, pretty-printed"],
)
async def test_a_body_that_cannot_be_read_is_told_why(stack, content, headers, status, words):
    response = await post(stack, content, headers)

    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text


def test_brackets_commas_and_quotes_in_a_text_do_not_count_as_json():
    assert count_json_values(json.dumps({"prompt": '{"a": [1, 2]}\\' * 600_000, "n": 1})) == 2


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "\\", "ud83d", "é", '"', "a"])).map("".join))
def test_half_of_an_emoji_becomes_the_replacement_character_and_nothing_else_changes(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    assert parse_json(json.dumps(text)) == expected


async def test_a_long_body_is_mended_away_from_the_event_loop(stack, monkeypatch):
    await stack.add_worker(sim())
    threads = []
    monkeypatch.setattr(bodies, "parse_json", lambda text: threads.append(current_thread()) or parse_json(text))

    body = json.dumps({"messages": [HELLO], "max_tokens": 1, "user": "\ud83d" * 50_000})
    response = await stack.client.post("/v1/chat/completions", content=body)

    assert (response.status_code, [thread is main_thread() for thread in threads]) == (200, [False])


@pytest.mark.parametrize(
    "fields",
    [
        {"model": ""},
        {"verbosity": "low"},
        {"function_call": {}, "tool_choice": ""},
        {"max_tokens": 0, "max_completion_tokens": 5},
        {"top_p": 0},
        {"allowed_token_ids": []},
        {"tools": [{"name": "now"}, {"type": "function", "name": "then"}], "tool_choice": "none"},
        {"messages": [HELLO, say("assistant", "Hi", function_call={}), say("tool", None, name="now")]},
        {"messages": [say("user", {"type": "text", "text": "Hello"})]},
        {"messages": [say("user", "cut in the middle of \ud83d")]},
    ],
    ids=lambda fields: ascii(fields)[:60],
)
async def test_a_chat_is_answered(stack, fields):
    await stack.add_worker(sim())

    response = await stack.client.post("/v1/chat/completions", content=json.dumps({"messages": [HELLO], **fields}))

    assert response.status_code == 200, response.text


@pytest.mark.parametrize(
    ("messages", "content"),
    [
        ([say("user", ["a", "b"])], [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]),
        ([say("user", part := [{"type": "text", "text": "Bonjour", "source_lang_code": "fr"}])], part),
        (tool_turn(call("{}"), result=(found := [{"type": "tool_reference", "name": "time"}])), found),
    ],
    ids=["bare strings", "a further field", "a reference to a tool"],
)
async def test_a_part_reaches_the_template_whole(stack, messages, content):
    card = replace(CARD, chat_template="{{ messages[-1].content | tojson }}", content_format="openai")
    await stack.add_worker(engine := Puppet(None, card=card))

    await stack.chat(messages=messages)

    assert json.loads(bytes(engine.requests[0].token_ids)) == content


@pytest.mark.parametrize("prompt", ["x" * 5000, "🌞" * 1_000_000], ids=["counted", "counted only in part"])
async def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_clients_look_for(stack, prompt):
    await stack.add_worker(sim(f"--max-model-len={(context := 4096 if len(prompt) == 5000 else 200_000)}"))

    message = (await stack.chat(prompt)).json()["error"]["message"]

    assert message.startswith("prompt is too long: ")
    assert f"maximum context length is {context} tokens" in message


async def test_a_text_of_too_many_tokens_is_not_tokenized(stack):
    await stack.add_worker(sim())

    response = await stack.client.post("/tokenize", json={"prompt": "🌞" * 1_000_000})

    assert "over 1048576 tokens" in response.json()["error"]["message"]


async def test_the_routes_that_tools_probe_are_answered():
    async with Stack(api_keys="key") as stack:
        await stack.add_worker(sim(), name="Org/Name")
        paths = ["/version", "/ping", "/v1/models/Org/Name", "/v1/models/Org%2FName", "/tokenizer_info?model=Org/Name"]
        statuses = [(await stack.client.get(path)).status_code for path in paths]
        stack.client.headers["authorization"] = "Bearer key"
        version, _, model, escaped, tokenizer = [await stack.client.get(path) for path in paths]
        unknown = await stack.client.get("/v1/models/other")

    assert statuses == [200, 200, 401, 401, 401]
    assert (version.json(), model.json()["id"], escaped.json()["id"]) == ({"version": __version__}, *["Org/Name"] * 2)
    assert tokenizer.json()["eos_token"] == CARD.special_tokens["eos_token"]
    assert (tokenizer.json()["chat_template"], unknown.status_code) == (CARD.chat_template, 404)


async def test_a_trailing_slash_is_served_with_no_redirect(stack):
    await stack.add_worker(sim())

    assert text_of(await stack.client.post("/v1/completions/", json={"prompt": "a"}))
    assert [(await stack.client.get(path)).status_code for path in ("/v1/models/", "/metrics/")] == [200, 200]


@pytest.mark.settings(status_held_s=0.05, keep_alive_s=0.05)
async def test_a_stream_that_waits_for_a_worker_gets_comments_and_then_its_answer(stack):
    async with stack.stream(max_tokens=3) as response:
        lines = response.aiter_lines()
        assert [await anext(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        assert response.headers["x-warmroute-worker"] == "pending"
        await stack.add_worker(Puppet(b"late", None))

        assert [line for line in await rest_of(lines) if line.startswith("data")][-1] == "data: [DONE]"


async def test_a_stream_whose_wait_runs_out_after_its_first_comment_ends_with_an_error_event():
    async with Stack(status_held_s=0.01, cold_start_wait_s=0.1) as stack, stack.stream() as response:
        (last,) = await rest_of(events(response))

    assert (response.status_code, last["error"]["code"]) == (200, "unavailable")


async def test_requests_are_counted_by_route_status_tokens_and_finish_reason(stack):
    await stack.add_worker(engine := Puppet(b"abc", b"ab", None, b"a"))

    assert text_of(await stack.complete("four", max_tokens=3)) == "abc"
    async with stack.stream("four") as response:
        assert joined(await rest_of(events(response))) == "ab"
    async with stack.stream("four"):
        pass
    await until(lambda: not engine.open_streams)
    await asyncio.gather(stack.chat(n=0), stack.complete(model="nobody's"), stack.client.get("/nowhere"))

    samples = [sample for family in stack.metrics.collect() for sample in family.samples if sample.value]
    assert {tuple(each.labels.values()): each.value for each in samples if each.name == "warmroute_requests_total"} == {
        ("m", "/v1/completions", "200"): 2,
        ("m", "/v1/completions", "499"): 1,
        ("", "/v1/chat/completions", "400"): 1,
        ("", "/v1/completions", "404"): 1,
        ("", "other", "404"): 1,
    }
    assert stack.metric("request_duration_seconds_count", route="/v1/completions") == 3
    assert (stack.metric("input_tokens_total"), stack.metric("output_tokens_total")) == (12, 6)
    assert [stack.metric("finished_choices_total", reason=each) for each in ("length", "stop", "abort")] == [1, 1, 1]


async def test_models_with_one_tokenizer_share_it(stack):
    for name in ("m", "n"):
        await stack.add_worker(Puppet(card=replace(CARD, source=name)), name=name)

    first, second = [group.encoder.tokenizer for model in stack.frontend.models for group in model.groups.values()]

    assert first is second
