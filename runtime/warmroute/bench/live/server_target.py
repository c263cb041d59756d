"""Times any OpenAI-compatible server, after finding out which kind of prompt it takes."""

import asyncio
import errno
import os
import string
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from random import Random
from typing import Any

import aiohttp
import msgspec

from warmroute.bench.live.events import error_message, read_answer
from warmroute.bench.live.target import API_KEY_VARIABLE, Answer, NoAnswerError, fresh_prompt, remedy
from warmroute.protocol.errors import DECODE_ERRORS, SetupError, first_line

# Each is one token, with the space before it, in the usual tokenizers.
_WORDS = (  # noqa: SIM905
    "the of and to in is that for it as with was on be by at this have from or one had not but what all were when we "
    "there can an your which their said if do will each about how up out them then she many some so these would other "
    "into has more her two like him see time"
).split()
# Random letters break into many different tokens, none of them special.
_VOCABULARY_TEXT = "".join(Random(0).choices(string.ascii_letters + " " * 8, k=1000))
_REFUSALS = ("http_400", "http_404", "http_405", "http_415", "http_422", "http_500", "http_501", "error_event")
# This machine has run out of files, ports or buffers.
_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.EADDRNOTAVAIL, errno.ENOBUFS)
# Under the 5 s after which uvicorn closes an idle connection, so that none is reused just as it closes.
_KEEP_ALIVE_S = 2
_MAX_ERROR_BYTES = 1 << 16


class _Model(msgspec.Struct):
    """One entry of /v1/models."""

    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    """The answer of /v1/models."""

    data: list[_Model]


class _Tokenized(msgspec.Struct):
    """The answer of /tokenize."""

    tokens: list[int]


class ServerTarget:
    """The `Target` that calls a server over HTTP."""

    def __init__(self, session: aiohttp.ClientSession, url: str, timeout_s: float) -> None:
        self.model = ""
        # ids, text or chat.
        self.form = "text"
        self.context_tokens: int | None = None
        self._session, self._url, self._timeout_s = session, url, timeout_s
        self._token_ids: list[int] = []
        self._optional: dict[str, object] = {}

    async def answer(self, prompt: Sequence[int], output_tokens: int) -> Answer:
        body = {"model": self.model, "max_tokens": output_tokens, "stream": True, **self._optional}
        if self.form == "ids":
            token_ids, choices = self._token_ids, len(self._token_ids)
            body["prompt"] = [token_ids[n % choices] for n in prompt]
        else:
            text = as_text(prompt)
            body |= {"messages": [{"role": "user", "content": text}]} if self.form == "chat" else {"prompt": text}
        route = "chat/completions" if self.form == "chat" else "completions"
        async with self.ask(f"{self._url}/{route}", body) as response:
            return await read_answer(response.content.iter_any(), len(prompt))

    async def settle(self, model: str | None, form: str | None) -> None:
        """Finds the model, and the first form of prompt that gets an answer. That warms the server up too."""
        await self._find_model(model)
        forms = [form] if form else ["ids", "text", "chat"]
        if "ids" in forms:
            await self._find_token_ids()
        if form == "ids" and not self._token_ids:
            raise SetupError("the server has no /tokenize to give valid token ids: use --prompts text")
        refusals = []
        for self.form in forms:
            if self.form != "ids" or self._token_ids:
                try:
                    return await self._try_form()
                except NoAnswerError as error:
                    if error.kind not in _REFUSALS:
                        raise
                    refusals.append(error)
        raise next((error for error in refusals if error.kind != "http_404"), refusals[0])

    async def _try_form(self) -> None:
        self._optional = {"ignore_eos": True, "stream_options": {"include_usage": True}}
        while True:
            try:
                await self.answer(fresh_prompt(8), 2)
                return
            except NoAnswerError as error:
                # A strict server names the field that it does not know.
                if not (unknown := [name for name in self._optional if name in str(error)]):
                    raise
                del self._optional[unknown[0]]

    async def _find_model(self, name: str | None) -> None:
        models: list[_Model] = []
        try:
            async with self.ask(f"{self._url}/models") as response:
                with suppress(*DECODE_ERRORS):
                    models = msgspec.json.decode(await response.read(), type=_Models).data
        except NoAnswerError as error:
            if error.kind not in _REFUSALS:
                raise
        if name is None and len(models) != 1:
            listed = ", ".join(model.id for model in models[:10]) or "no model"
            raise SetupError(f"{self._url}/models lists {listed}: name the one to use with --model, or correct --url")
        self.model = name or models[0].id
        self.context_tokens = next((model.max_model_len for model in models if model.id == self.model), None)

    async def _find_token_ids(self) -> None:
        body = {"model": self.model, "prompt": _VOCABULARY_TEXT, "add_special_tokens": False}
        with suppress(NoAnswerError, *DECODE_ERRORS):
            async with self.ask(f"{self._url.removesuffix('/v1')}/tokenize", body) as response:
                self._token_ids = sorted(set(msgspec.json.decode(await response.read(), type=_Tokenized).tokens))

    @asynccontextmanager
    async def ask(self, url: str, body: dict[str, Any] | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields a response whose status is 200, or raises NoAnswerError. The time-out covers its reading too."""
        method, data = ("POST", msgspec.json.encode(body)) if body else ("GET", None)
        try:
            async with (
                asyncio.timeout(self._timeout_s),
                self._session.request(method, url, data=data, allow_redirects=False) as response,
            ):
                if response.status != 200:
                    message = error_message(await response.content.read(_MAX_ERROR_BYTES))
                    raise NoAnswerError(f"http_{response.status}", f"HTTP {response.status}, {message}")
                yield response
        except TimeoutError:
            raise NoAnswerError("timeout", f"no whole answer in {self._timeout_s:g} s") from None
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            is_plain = cause.errno in errno.errorcode and not isinstance(error, aiohttp.ClientSSLError)
            message = os.strerror(cause.errno or 0) if is_plain else first_line(cause)
            raise NoAnswerError("client" if cause.errno in _OWN_ERRORS else "connect", message) from None
        except (aiohttp.ClientError, OSError) as error:
            raise NoAnswerError("cut_short", first_line(error)) from None


def as_text(prompt: Sequence[int]) -> str:
    return " ".join([_WORDS[n % len(_WORDS)] for n in prompt])


def key_headers() -> dict[str, str]:
    """Returns the headers of a request with a JSON body and the user's key."""
    headers = {"content-type": "application/json"}
    if key := os.environ.get(API_KEY_VARIABLE, "").strip():
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"{API_KEY_VARIABLE} has characters that a header cannot: set it to one key")
        headers["authorization"] = f"Bearer {key}"
    return headers


def open_session(headers: Mapping[str, str]) -> aiohttp.ClientSession:
    # With a limit on connections, the load would no longer be open-loop.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S)
    return aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout())


@asynccontextmanager
async def connect(url: str, *, model: str | None, form: str | None, timeout_s: float) -> AsyncIterator[ServerTarget]:
    """`url` is what OpenAI's clients call the base URL."""
    async with open_session(key_headers()) as session:
        target = ServerTarget(session, url, timeout_s)
        try:
            await target.settle(model, form)
        except NoAnswerError as error:
            raise SetupError(f"{url} gives no answer ({error}): {remedy(error.kind)}") from None
        yield target
