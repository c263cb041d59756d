"""Finds the sockets on which the server publishes its KV events."""

import argparse
import asyncio
import ipaddress
import logging
import re
from contextlib import suppress

import msgspec

from warmroute.engines.server.client import ServerClient, StatusError
from warmroute.protocol.errors import DECODE_ERRORS, SetupError, first_line

_log = logging.getLogger(__name__)
_TCP = re.compile(r"tcp://(.+):(\d{1,5})")
_CONNECT_S = 5
_PREDICTED = "its cache is predicted from what is sent to it"


class EventSource(msgspec.Struct, frozen=True):
    """The ZeroMQ addresses at which the server publishes its events, and replays missed ones."""

    endpoint: str
    replay_endpoint: str | None = None


def endpoint(text: str) -> str:
    """Reads the value of a flag that gives a ZeroMQ address."""
    if not text.startswith("ipc://") and not ((found := _TCP.fullmatch(text)) and 0 < int(found[2]) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is neither tcp://HOST:PORT nor ipc://PATH")
    return text


async def find_event_source(client: ServerClient, given: EventSource | None) -> EventSource | None:
    """Returns None, and logs why, when the cache has to be predicted."""
    sources = [given] if given else await _announced(client)
    if not sources:
        _log.info("the server announces no KV events: %s", _PREDICTED)
        return None
    if len(sources) > 1:
        _log.warning("the server has %d data-parallel engines and chooses among them: %s", len(sources), _PREDICTED)
        return None
    events, replay = (each and on_host(each, client.host) for each in (sources[0].endpoint, sources[0].replay_endpoint))
    assert events is not None
    # ZeroMQ would retry in silence for ever, and the index would stay empty.
    if problem := await _connection_problem(events):
        if given:
            raise SetupError(f"cannot reach the KV events at {events} ({problem}): correct --kv-events-endpoint")
        _log.warning("cannot reach the server's KV events at %s (%s): %s", events, problem, _PREDICTED)
        return None
    if replay and (problem := await _connection_problem(replay)):
        _log.warning("cannot reach %s (%s): KV events that are missed will not be replayed", replay, problem)
        replay = None
    _log.info("following the server's KV events at %s", events)
    return EventSource(events, replay)


def on_host(address: str, host: str) -> str:
    """A wildcard or loopback address is the server's own view of itself."""
    if not (found := _TCP.fullmatch(address)):
        return address
    is_own = found[1] in ("*", "localhost")
    with suppress(ValueError):
        ip = ipaddress.ip_address(found[1].strip("[]"))
        is_own = ip.is_unspecified or ip.is_loopback
    return f"tcp://{f'[{host}]' if ':' in host else host}:{found[2]}" if is_own else address


async def _announced(client: ServerClient) -> list[EventSource]:
    with suppress(StatusError, *DECODE_ERRORS):
        return list(msgspec.json.decode(await client.get("/kv_event_sources"), type=dict[str, EventSource]).values())
    return []


async def _connection_problem(address: str) -> str | None:
    try:
        async with asyncio.timeout(_CONNECT_S):
            if found := _TCP.fullmatch(address):
                _, writer = await asyncio.open_connection(found[1].strip("[]"), int(found[2]))
            else:
                _, writer = await asyncio.open_unix_connection(address.removeprefix("ipc://"))
    except (OSError, OverflowError) as error:
        return first_line(error)
    writer.close()
    return None
