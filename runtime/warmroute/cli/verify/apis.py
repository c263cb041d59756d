"""Asks each API for one short answer, and checks that it is whole.

No route says what kind of model is served. So every route is tried, and a frontend's refusal tells which do not apply.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp
import msgspec

from warmroute.bench.live.events import error_message
from warmroute.bench.live.server_target import ServerTarget
from warmroute.bench.live.target import NoAnswerError
from warmroute.cli.verify.report import Check
from warmroute.protocol.errors import first_line
from warmroute.protocol.sse import event_data

Json = dict[str, Any]

# A base model goes on with it too, and a person can tell at a glance whether the answer makes sense.
_PROMPT = "Count from one to ten: one, two, three,"
_CHAT = [{"role": "user", "content": _PROMPT}]
_OUTPUT_TOKENS = 32
_SHOWN_CHARS = 40
_TEXTS = ["The cat sleeps.", "Paris is in France."]
# The URL may lead to anything, such as an endless stream. The metrics of 640 workers take under 2 MB.
_MAX_BODY_BYTES = 16 << 20

# The frontend's words for a route of another kind of model, and for one that only this model lacks.
_OTHER_KIND = ("this model cannot generate", "this model cannot make embeddings", "this model cannot score")
_LACKING = ("this model has no chat template", "this model has no tokenizer")
# Each further request would fail in the same way, and perhaps as slowly.
_FINAL_KINDS = ("connect", "timeout", "http_401", "http_403")
# Where the APIs put the model's text and its reasoning, in answers and in events.
_TEXT_KEYS = ("content", "text", "delta", "reasoning", "reasoning_content", "thinking")


@dataclass(frozen=True)
class _TextApi:
    """A route that generates, what to send it, and how its streams end."""

    path: str
    fields: Mapping[str, object]
    # The part of a whole answer that has the text.
    output_key: str
    last_types: tuple[str, ...] = ("[DONE]",)


_TEXT_APIS = (
    _TextApi("/v1/chat/completions", {"messages": _CHAT, "max_tokens": _OUTPUT_TOKENS}, "choices"),
    _TextApi("/v1/completions", {"prompt": _PROMPT, "max_tokens": _OUTPUT_TOKENS}, "choices"),
    _TextApi(
        "/v1/responses",
        {"input": _PROMPT, "max_output_tokens": _OUTPUT_TOKENS},
        "output",
        ("response.completed", "response.incomplete"),
    ),
    # So short an answer can be all reasoning, which this API shows only if asked to.
    _TextApi(
        "/v1/messages",
        {"messages": _CHAT, "max_tokens": _OUTPUT_TOKENS, "thinking": {"type": "adaptive"}},
        "content",
        ("message_stop",),
    ),
)


class ApiChecks:
    """Tries the routes of one model in turn."""

    def __init__(self, server: ServerTarget, url: str) -> None:
        # What the routes that have answered do: generate, embed or score.
        self.tasks: set[str] = set()
        self.has_given_up = False
        self._server, self._url = server, url

    async def run(self) -> AsyncIterator[Check]:
        for name, task, ask in self._trials():
            try:
                detail = await ask()
            except NoAnswerError as error:
                refusal = str(error).removeprefix("HTTP 400, ")
                if refusal.startswith(_LACKING):
                    yield Check("SKIP", name, refusal)
                elif not refusal.startswith(_OTHER_KIND):
                    yield Check("FAIL", name, str(error))
                if error.kind in _FINAL_KINDS:
                    self.has_given_up = True
                    return
            else:
                self.tasks.add(task)
                yield Check("PASS", name, detail)

    async def post(self, path: str, fields: Mapping[str, object]) -> Any:
        async with self._server.ask(self._url + path, {"model": self._server.model, **fields}) as response:
            body = await read_body(response)
        with reading():
            return msgspec.json.decode(body)

    def _trials(self) -> Iterator[tuple[str, str, Callable[[], Awaitable[str]]]]:
        """Yields each check's name, the task of its route, and the call that says what the answer was."""
        for api in _TEXT_APIS:
            yield api.path, "generate", partial(self._whole, api)
            yield f"{api.path}, streamed", "generate", partial(self._streamed, api)
        yield "/v1/embeddings", "embed", self._embed
        yield "/v1/rerank", "score", self._rerank

    async def _whole(self, api: _TextApi) -> str:
        reply = await self.post(api.path, {"temperature": 0, **api.fields})
        with reading():
            return _excerpt("".join(_texts(reply[api.output_key])))

    async def _streamed(self, api: _TextApi) -> str:
        body = {"model": self._server.model, "temperature": 0, "stream": True, **api.fields}
        text, kind = "", ""
        async with self._server.ask(self._url + api.path, body) as response:
            async for data in (data async for events in event_data(_pieces(response)) for data in events):
                with reading():
                    event = {"type": "[DONE]"} if data == b"[DONE]" else msgspec.json.decode(data)
                    kind = event.get("type", "")
                    if error := event if kind == "error" else event.get("response", event).get("error"):
                        cause = error_message(msgspec.json.encode(error))
                        raise NoAnswerError("error_event", f"the stream ends in an error: {cause}")
                    # Other events repeat what the deltas have said.
                    if not kind or kind.endswith("delta"):
                        text += "".join(_texts(event))
        if kind not in api.last_types:
            raise NoAnswerError("cut_short", f"the stream ends without {api.last_types[0]}")
        return _excerpt(text)

    async def _embed(self) -> str:
        reply = await self.post("/v1/embeddings", {"input": _TEXTS})
        with reading():
            first, second = (msgspec.convert(each["embedding"], list[float]) for each in reply["data"])
        if len(first) != len(second) or first == second:
            raise NoAnswerError("wrong", "two different texts have the same vector, or vectors of different sizes")
        return f"{len(first)} dimensions"

    async def _rerank(self) -> str:
        reply = await self.post("/v1/rerank", {"query": "Where is Paris?", "documents": _TEXTS})
        with reading():
            scores = {each["index"]: float(each["relevance_score"]) for each in reply["results"]}
            return f"a relevant text scores {scores[1]:.3g}, and another {scores[0]:.3g}"


@contextmanager
def reading() -> Iterator[None]:
    """Turns whatever goes wrong in picking an answer apart into a failure of the check."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"{type(error).__name__}: {first_line(error)[:100]}"
        raise NoAnswerError("bad_answer", f"the answer is not in the route's format ({cause})") from None


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([piece async for piece in _pieces(response)])


async def _pieces(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async for piece in response.content.iter_any():
        if response.content.total_bytes > _MAX_BODY_BYTES:
            raise NoAnswerError("bad_answer", f"the answer is over {_MAX_BODY_BYTES >> 20} MiB")
        yield piece


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for each in value:
            yield from _texts(each)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from [each] if key in _TEXT_KEYS and isinstance(each, str) else _texts(each)


def _excerpt(text: str) -> str:
    if not text:
        raise NoAnswerError("wrong", "the answer has no text")
    return f'"{text[:_SHOWN_CHARS]}"' + "..." * (len(text) > _SHOWN_CHARS)
