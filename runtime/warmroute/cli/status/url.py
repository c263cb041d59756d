"""Asks a frontend at its URL: for its status, or for `warmroute connect`."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from warmroute.cli.status.snapshot import FrontendStatus, Snapshot, errors_without_model, merge, merge_gateway
from warmroute.protocol.errors import DECODE_ERRORS, SetupError, first_line
from warmroute.protocol.reports import STATUS_PATH, FrontendReport
from warmroute.spec.models import CLIENT_KEY_VARIABLE

_T = TypeVar("_T")
_TIMEOUT_S = 5
# A worker takes 250 bytes. The URL may lead to anything, such as an endless stream.
_MAX_REPORT_BYTES = 16 << 20


@asynccontextmanager
async def open_url(url: str) -> AsyncIterator[Callable[[], Awaitable[Snapshot]]]:
    async def read() -> Snapshot:
        report = await get_json(http, url, STATUS_PATH, FrontendReport)
        frontends, gateway = (
            [FrontendStatus(without_password(url))],
            merge_gateway([report]) if report.gateway else None,
        )
        return Snapshot(
            time=datetime.now(UTC),
            frontends=frontends,
            models=merge([report]),
            errors_without_model=errors_without_model([report]),
            gateway=gateway,
        )

    async with new_session(url) as http:
        yield read


def new_session(url: str) -> aiohttp.ClientSession:
    key = os.environ.get(CLIENT_KEY_VARIABLE, "").strip()
    if key and urlsplit(url).username is not None:
        raise SetupError(
            f"the URL has a password and {CLIENT_KEY_VARIABLE} is set, but a request has room for one: keep one"
        )
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(total=_TIMEOUT_S))


def without_password(url: str) -> str:
    """A proxy in front of the frontend may need one."""
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


async def get_json(http: aiohttp.ClientSession, url: str, path: str, shape: type[_T]) -> _T:
    shown = without_password(url)
    try:
        return msgspec.json.decode(await _fetch(http, url, path), type=shape)
    except DECODE_ERRORS:
        raise _not_a_frontend(shown, f"{path} is something else") from None
    except TimeoutError:
        raise SetupError(f"{shown} did not answer within {_TIMEOUT_S} s: check the address and the network") from None
    except aiohttp.ClientSSLError as error:
        cause = first_line(error.os_error)
        raise SetupError(f"TLS to {shown} failed ({cause}): use http://, or name its CA in SSL_CERT_FILE") from None
    except aiohttp.ClientConnectorError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else first_line(error.strerror or error)
        remedy = "start a frontend there, or give another URL" + " or an LLMDeployment's name" * (path == STATUS_PATH)
        raise SetupError(f"nothing answers at {shown} ({cause}): {remedy}") from None
    except (aiohttp.ClientError, ValueError):
        raise _not_a_frontend(shown, "no answer in HTTP") from None


async def _fetch(http: aiohttp.ClientSession, url: str, path: str) -> bytearray:
    async with http.get(url + path, allow_redirects=False) as response:
        if response.status in (401, 403):
            others = ", or give its admin port or its LLMDeployment's name" * (path == STATUS_PATH)
            remedy = f"put one of its keys in {CLIENT_KEY_VARIABLE}{others}"
            raise SetupError(f"{without_password(url)} refuses {path} (HTTP {response.status}): {remedy}")
        if response.status == 404 and path == STATUS_PATH and "x-request-id" in response.headers:
            remedy = "for a gateway, give its admin port or its LLMGateway's name"
            raise SetupError(f"{without_password(url)} does not serve {path}: {remedy}")
        if response.status != 200:
            raise _not_a_frontend(without_password(url), f"HTTP {response.status} for {path}")
        body = bytearray()
        while len(body) <= _MAX_REPORT_BYTES and (chunk := await response.content.readany()):
            body += chunk
        return body


def _not_a_frontend(url: str, cause: str) -> SetupError:
    return SetupError(f"{url} is not a warmroute frontend ({cause}): give the URL at which one serves /v1")
