"""`warmroute verify`: checks an endpoint's APIs, its cache and its speed, and prints a verdict."""

import argparse
import asyncio
import platform
import secrets
import sys
from collections.abc import AsyncIterator
from datetime import UTC, datetime

import aiohttp
import msgspec

from warmroute import __version__
from warmroute.bench.live.server_target import ServerTarget, key_headers, open_session
from warmroute.bench.live.target import NoAnswerError
from warmroute.cli.connect import find_model
from warmroute.cli.status.url import get_json, new_session, without_password
from warmroute.cli.verify.apis import ApiChecks
from warmroute.cli.verify.cache import CacheChecks
from warmroute.cli.verify.load import Load, check_load
from warmroute.cli.verify.report import Check, Screen, has_passed, verdict
from warmroute.protocol.errors import SetupError


class _Version(msgspec.Struct):
    """The answer of /version."""

    version: str


def main(arguments: argparse.Namespace) -> None:
    screen = Screen([arguments.url, *(arguments.admin_url or ())])
    try:
        checks = asyncio.run(_verify(arguments, screen))
    except SetupError as error:
        raise SetupError(screen.safe(str(error))) from None
    print(f"\n{verdict(checks)}")
    if not has_passed(checks):
        sys.exit(1)


async def _verify(arguments: argparse.Namespace, screen: Screen) -> list[Check]:
    """Prints each check as it ends, since a model that starts from zero workers can take minutes."""
    # The records of the requests have it. It also keeps a gateway's alias on one deployment, and so on one cache.
    url, session_id = arguments.url, f"verify-{secrets.token_hex(4)}"
    headers = key_headers() | {"session-id": session_id}
    model = await find_model(url, arguments.model)
    async with new_session(url) as http:
        release = (await get_json(http, url, "/version", _Version)).version
    context = f", with a context of {model.max_model_len:,} tokens" if model.max_model_len else ""
    print(f"Endpoint  {screen.safe(f'{without_password(url)}, warmroute {release[:40]}')}")
    print(f"Model     {screen.safe(model.id[:200])}{context}")
    print(f"Client    warmroute {__version__}, Python {platform.python_version()}, {platform.system()}")
    print(f"Session   {session_id}, at {datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC\n", flush=True)

    checks = []
    # An admin port needs no key, and so is sent none.
    async with open_session(headers) as session, open_session({}) as admin_session:
        server = ServerTarget(session, f"{url}/v1", arguments.timeout)
        server.model = model.id
        async for check in _checks(server, admin_session, arguments):
            checks.append(check)
            print(screen.lines(check), flush=True)
    return checks


async def _checks(
    server: ServerTarget, admin_session: aiohttp.ClientSession, arguments: argparse.Namespace
) -> AsyncIterator[Check]:
    apis = ApiChecks(server, arguments.url)
    async for check in apis.run():
        yield check
    if apis.has_given_up or not apis.tasks:
        yield Check("FAIL", "The other checks", "they need a model that answers: see `warmroute status` and the logs")
        return
    if "generate" in apis.tasks:
        try:
            await server.settle(server.model, None)
        except NoAnswerError as error:
            yield Check("FAIL", "The other checks", f"their first request has failed: {error}")
            return
        admin = ServerTarget(admin_session, "", arguments.timeout)
        frontends = dict.fromkeys(arguments.admin_url or (), admin) or {arguments.url: server}
        # So far there has been one connection, which a Service keeps on one frontend. The load opens more.
        async for check in CacheChecks(server, frontends, are_named=bool(arguments.admin_url)).run():
            yield check
    else:
        # A model that had no worker had no context length either.
        server.context_tokens = (await find_model(arguments.url, server.model)).max_model_len
        yield Check("SKIP", "Prefix cache", "a model that embeds or scores is routed by load alone")
    load = Load(arguments.requests, arguments.concurrency, arguments.input_size, arguments.output_size)
    yield await check_load(server, apis, load)
