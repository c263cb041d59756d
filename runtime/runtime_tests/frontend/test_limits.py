"""Past a limit comes a refusal, and other clients are served meanwhile."""

import asyncio
import threading

import pytest
from msgspec.structs import replace

from runtime_tests.support.chats import HELLO, tool
from runtime_tests.support.sockets import HEAD, talk
from runtime_tests.support.stack import CARD, Puppet, Stack, events, sim, text_of, until
from warmroute.frontend.preprocess.encoder import PromptEncoder
from warmroute.text.tokenizer import Tokenizer


@pytest.mark.parametrize(("route", "renders_chats"), [("complete", False), ("chat", False), ("chat", True)])
async def test_a_10_mb_prompt_is_refused_without_being_tokenized(stack, monkeypatch, route, renders_chats):
    await stack.add_worker(Puppet(card=replace(CARD, context_tokens=8192, renders_chats=renders_chats)))
    monkeypatch.delattr(Tokenizer, "encode")
    monkeypatch.delattr(Tokenizer, "encode_packed")

    error = (await getattr(stack, route)("word " * 2_000_000)).json()["error"]

    assert error["code"] == "invalid_request"
    assert all(number in error["message"] for number in ("prompt is too long", "maximum context length is 8192 tokens"))


@pytest.mark.parametrize("slow", ["a long prompt", "a tokenizer that loads"])
async def test_health_checks_and_streams_flow_while_a_thread_is_busy(stack, monkeypatch, slow):
    await stack.add_worker(engine := Puppet(b"one"))
    is_busy, may_end = threading.Event(), threading.Event()

    def held(function):
        def hold(*args, **options):
            is_busy.set()
            assert may_end.wait(20)
            return function(*args, **options)

        return hold

    async with stack.stream() as response:
        stream = events(response)
        await anext(stream)
        if slow == "a long prompt":
            monkeypatch.setattr(Tokenizer, "encode", held(Tokenizer.encode))
            work = asyncio.create_task(stack.complete("x" * 30_000, user="y" * 40_000))
        else:
            monkeypatch.setattr(PromptEncoder, "__init__", held(PromptEncoder.__init__))
            work = asyncio.create_task(stack.add_worker(sim(), name="other"))
        await until(is_busy.is_set)

        engine.feed(b"two")

        assert (await anext(stream))["choices"][0]["text"] == "two"
        assert (await stack.client.get("/health")).status_code == 200
        may_end.set()
        await work


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"unknown": [0] * 2_100_000}, 413, "JSON values"),
        ({"messages": [HELLO] * 16_385}, 400, "at most 16384"),
        ({"stop": ["a"] * 65}, 400, "at most 64"),
        ({"stop": "a" * 1025}, 400, "at most 1024"),
        ({"unknown": [{"a": 1}] * 140_000}, 413, "JSON objects"),
        ({"unknown": [[1]] * 140_000}, 413, "objects and arrays"),
        (dict.fromkeys(map(str, range(530_000)), 1), 413, "strings and keys"),
        ({"tools": [{"function": {"name": "a"}}] * 4097}, 400, "at most 4096"),
        ({"n": 200, "allowed_token_ids": [280] * 200_000}, 400, "200 choices together"),
        ({"messages": [{"role": "user", "content": "x" * 5000}], "prompt_logprobs": 9, "n": 50}, 400, "ask for fewer"),
        (dict.fromkeys(map(str, range(2000)), 1), 400, "can have 1024"),
        ({"n": 257}, 400, "can have 256"),
        ({"tools": [tool("a", description="x" * 2_200_000)], "tool_choice": "none"}, 400, "can have 2097152"),
        ({"messages": [{"role": "user", "content": "x" * 5000}], "prompt_logprobs": 1000}, 400, "ask for fewer"),
    ],
)
async def test_a_request_past_a_limit_is_told_the_limit(stack, fields, status, words):
    await stack.add_worker(sim())

    response = await stack.chat(**fields)

    assert (response.status_code, words in response.json()["error"]["message"]) == (status, True), response.text


async def test_json_can_nest_100_deep_and_not_300(stack):
    await stack.add_worker(sim())

    def nested(depth):
        return stack.client.post("/v1/completions", content=b'{"prompt":"a","x":%b}' % (b"[" * depth + b"]" * depth))

    assert text_of(await nested(100))
    assert "recursion limit" in (await nested(300)).json()["error"]["message"]


async def test_a_body_that_is_announced_as_too_large_is_refused_before_it_is_sent(stack):
    assert b" 413 " in await talk(stack, HEAD + b"connection: close\r\ncontent-length: 99999999\r\n\r\n")


async def test_a_body_that_does_not_arrive_gets_408():
    async with Stack(body_wait_s=0.05) as stack:
        assert b" 408 " in await talk(stack, HEAD + b"content-length: 10\r\n\r\n{")
