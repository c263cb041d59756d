"""Reads and times the server-sent events of a streamed completion or chat."""

import time
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import msgspec

from warmroute.bench.live.target import Answer, NoAnswerError
from warmroute.engines.chunks import Count, PromptDetails
from warmroute.protocol.errors import DECODE_ERRORS, first_line
from warmroute.protocol.sse import LineTooLongError, event_data

_MAX_MESSAGE_CHARS = 300


class _Delta(msgspec.Struct):
    """What a chat's chunk adds. These types are lenient, since any server may be measured."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct):
    """One choice of a chat's or a completion's chunk."""

    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    """The server's own counts of tokens."""

    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: PromptDetails | None = None


class _Chunk(msgspec.Struct):
    """One event of the stream."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode


async def read_answer(body: AsyncIterable[bytes], prompt_tokens: int) -> Answer:
    """Where the server sends no usage, the prompt counts as `prompt_tokens` and each chunk as a token."""
    first_at = last_at = 0.0
    chunks, usage, has_ended = 0, _Usage(), False
    async for now, data in _events(body):
        if data == b"[DONE]":
            has_ended = True
            continue
        try:
            chunk = _decode(data)
        except DECODE_ERRORS as error:
            raise NoAnswerError("bad_stream", f"an event is not a completion chunk ({error})") from None
        if chunk.error:
            raise NoAnswerError("error_event", error_message(data))
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            has_ended |= bool(choice.finish_reason)
            if _has_token(choice) or (choice.finish_reason and not chunks):
                first_at, last_at, chunks = first_at or now, now, chunks + 1
    if not (has_ended and chunks):
        raise NoAnswerError("cut_short", f"the stream ended after {chunks} chunks, with no whole answer")
    cached_tokens = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
    output_tokens = usage.completion_tokens or chunks
    return Answer(first_at, last_at, usage.prompt_tokens or prompt_tokens, output_tokens, cached_tokens)


def error_message(body: bytes) -> str:
    """From OpenAI's shape, one of those near it, or plain text."""
    try:
        found = msgspec.json.decode(body)
        for key in ("error", "message", "detail"):
            if isinstance(found, dict):
                found = found.get(key, found)
        message = str(found)
    except DECODE_ERRORS:
        message = body.decode(errors="replace")
    return first_line(message.strip() or "no message")[:_MAX_MESSAGE_CHARS]


def _has_token(choice: _Choice) -> bool:
    # A chat opens with its role, before any prefill. A completion's text is empty for half of a character.
    if delta := choice.delta:
        return bool(delta.content or delta.reasoning or delta.reasoning_content)
    return bool(choice.text) or (choice.text == "" and not choice.finish_reason)


async def _events(body: AsyncIterable[bytes]) -> AsyncIterator[tuple[float, bytes]]:
    try:
        async for events in event_data(body):
            now = time.perf_counter()
            for data in events:
                yield now, data
    except LineTooLongError as error:
        raise NoAnswerError("bad_stream", str(error)) from None
