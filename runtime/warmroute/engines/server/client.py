"""HTTP to the server, with its failures sorted into the request's, the server's and its death."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from typing import Any, Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from warmroute.engines.engine import EngineDiedError
from warmroute.observability.traces import engine_headers
from warmroute.protocol.errors import DECODE_ERRORS, ErrorCode, RequestError, SetupError, first_line
from warmroute.protocol.sse import event_data

KEY_VARIABLE = "WARMROUTE_SERVER_API_KEY"
# vLLM's HTTP process can be busy for seconds with one large request.
SILENCE_S = 30
# Under the 5 s after which vLLM closes an idle connection, so that no request is sent into one as it closes.
_KEEP_ALIVE_S = 2
# A refusal can quote a whole schema.
_MAX_MESSAGE_CHARS = 1000
_FAULTS = {
    400: ErrorCode.BAD_REQUEST,
    413: ErrorCode.TOO_LARGE,
    422: ErrorCode.BAD_REQUEST,
    429: ErrorCode.QUEUE_FULL,
    503: ErrorCode.UNAVAILABLE,
}
_T = TypeVar("_T")


class _Problem(msgspec.Struct):
    """What the server says went wrong."""

    message: str = ""
    param: str | None = None
    code: int | str | None = None


class _ErrorBody(msgspec.Struct):
    """The body of an error response."""

    error: _Problem


class StatusError(RequestError):
    """The server has answered with a status other than 200."""

    def __init__(self, status: int, problem: _Problem) -> None:
        code, message = _FAULTS.get(status, ErrorCode.ENGINE), problem.message[:_MAX_MESSAGE_CHARS]
        if code is not ErrorCode.BAD_REQUEST or not message:
            message = f"the server answered HTTP {status}" + f": {message}" * bool(message)
        super().__init__(message, code=code, param=problem.param)
        self.status = status


class ServerClient:
    """An HTTP client for one server. It must be entered in each event loop that uses it."""

    def __init__(self, url: str) -> None:
        self.url, self.host = _parse_url(url)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError(f"{KEY_VARIABLE} has characters that a header cannot carry: set it to one key")
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
            # A request can wait in the server's queue for any time.
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=SILENCE_S),
            headers=self._headers,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> bytes:
        """Raises a StatusError, or an OSError if there is no answer."""
        async with asyncio.timeout(SILENCE_S), self._request(path) as response:
            return await response.read()

    async def post(self, path: str, body: Mapping[str, Any], kind: type[_T]) -> _T:
        async with self._blaming(), self._request(path, body) as response:
            return msgspec.json.decode(await response.read(), type=kind)

    async def stream(self, path: str, body: Mapping[str, Any], kind: type[_T]) -> AsyncGenerator[_T, None]:
        """Yields a stream's events. Closing it early closes the connection, which is how vLLM learns to stop."""
        body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        async with self._blaming(), self._request(path, body) as response:
            # Not by aiohttp's lines, which are bounded: the first event repeats the prompt's ids.
            is_done = False
            async for events in event_data(response.content.iter_any()):
                for data in events:
                    if data == b"[DONE]":
                        is_done = True
                    elif data.startswith(b'{"error"'):
                        problem = _problem(data)
                        raise StatusError(problem.code if isinstance(problem.code, int) else 500, problem)
                    else:
                        yield msgspec.json.decode(data, type=kind)
            if not is_done:
                raise ConnectionError("the stream ended early")

    @asynccontextmanager
    async def _request(self, path: str, body: Mapping[str, Any] | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        try:
            # A redirect would take prompts to an address that nobody gave us.
            options: dict[str, Any] = {"data": data, "headers": engine_headers(), "allow_redirects": False}
            async with self._session.request(method, self.url + path, **options) as response:
                if response.status != HTTPStatus.OK:
                    raise StatusError(response.status, _problem(await response.read()))
                yield response
        except aiohttp.ClientSSLError as error:
            raise SetupError(
                f"no TLS connection to {self.url} ({first_line(error.os_error)}): "
                "use http://, or name its authority's certificate in SSL_CERT_FILE"
            ) from None
        except aiohttp.ClientConnectorError as error:
            cause = error.os_error
            raise ConnectionError(
                "nothing listens there" if isinstance(cause, ConnectionRefusedError) else cause
            ) from None
        except aiohttp.ClientResponseError:
            # Its text has the request's headers, and so the key.
            raise ConnectionError("the answer is not HTTP") from None
        except aiohttp.ClientError as error:
            raise ConnectionError(first_line(error)) from None

    @asynccontextmanager
    async def _blaming(self) -> AsyncIterator[None]:
        """One broken request must not end the worker, and a dead server must."""
        try:
            yield
        except StatusError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                await self.check_health()
            raise
        except OSError as error:
            await self.check_health()
            message = f"the connection to the server broke ({first_line(error)}): send the request again"
            raise RequestError(message, code=ErrorCode.UNAVAILABLE) from None
        except DECODE_ERRORS as error:
            await self.check_health()
            raise RequestError(f"cannot read the server's answer ({error})", code=ErrorCode.ENGINE) from None

    async def check_health(self) -> None:
        try:
            await self.get("/health")
        except OSError as error:
            raise EngineDiedError(f"the server at {self.url} is gone ({first_line(error)})") from None
        except StatusError as error:
            if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
                raise EngineDiedError(f"the server at {self.url} is not healthy (HTTP {error.status})") from None


def _problem(body: bytes) -> _Problem:
    with suppress(*DECODE_ERRORS):
        return msgspec.json.decode(body, type=_ErrorBody).error
    return _Problem()


def _parse_url(url: str) -> tuple[str, str]:
    """Returns the address without /v1, and its host."""
    if "@" in url:
        raise SetupError(f"the server's address has a user or a password: leave it out, and set {KEY_VARIABLE}")
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0 and not parts.query and not parts.fragment:
            return url.rstrip("/").removesuffix("/v1"), parts.hostname
    raise SetupError("the server's address is not of the form http://HOST:PORT: correct out=")
