"""A deployment as a gateway sees it: a pool of connections to its frontends, and what they last said of the model."""

import asyncio
import logging
import os
import socket
import time
from contextlib import suppress
from typing import NoReturn

import aiohttp
import msgspec

from warmroute.gateway.upstream import FrontendConnection
from warmroute.observability.incidents import Incident, report
from warmroute.protocol.endpoints import Endpoint
from warmroute.protocol.errors import DECODE_ERRORS
from warmroute.protocol.gateway import FORWARDED_HEADER, Forwarded, GatewayKey
from warmroute.protocol.reports import STATUS_PATH, FrontendReport, ModelReport

_log = logging.getLogger(__name__)

NOT_TRUSTED = "what answers there does not accept this gateway's key"

_POLL_S = 2
_TIMEOUT_S = 2
# A Service chooses a pod for each connection, so a new frontend gets requests only as connections are replaced.
_MAX_CONNECTION_AGE_S = 30
# One poll can meet a frontend that is stopping.
_FAILED_POLLS = 2


class Deployment:
    """One deployment's Service."""

    def __init__(self, name: str, address: tuple[str, int]) -> None:
        self.name = name
        self.address = address
        # Why its frontends do not answer.
        self.error: str | None = None
        self.model: ModelReport | None = None
        self.has_been_polled = False
        # Its address is looked up beside the requests and kept, so that they neither wait for DNS nor need it.
        self._endpoint: Endpoint | None = None
        self._idle: list[FrontendConnection] = []
        self._is_closed = False

    async def connect(self, *, must_be_new: bool) -> FrontendConnection:
        """Raises an OSError. Give the connection back with `release`."""
        while self._idle and not must_be_new:
            if (connection := self._idle.pop()).is_reusable:
                return connection
        host, port = (self._endpoint.host, self._endpoint.port) if self._endpoint else self.address
        async with asyncio.timeout(_TIMEOUT_S):
            return (await asyncio.get_running_loop().create_connection(FrontendConnection, host, port))[1]

    def release(self, connection: FrontendConnection) -> None:
        is_young = time.monotonic() - connection.opened_at < _MAX_CONNECTION_AGE_S
        if connection.is_reusable and is_young and not self._is_closed:
            self._idle.append(connection)
        else:
            connection.close()

    async def follow(self, http: aiohttp.ClientSession, key: GatewayKey) -> NoReturn:
        """Polls a frontend until it is cancelled. Requests that are open then go on."""
        failures = 0
        try:
            while True:
                error = await self._poll(http, key)
                failures, self.has_been_polled = failures + 1 if error else 0, True
                if failures == _FAILED_POLLS and self.model:
                    message = "cannot use the deployment {deployment} ({cause}): retrying while it is listed"
                    report(Incident.DEPLOYMENT_UNREACHABLE, message, deployment=self.name, cause=error)
                self.error = error if failures >= _FAILED_POLLS or not self.model else None
                self._close_old_connections()
                await asyncio.sleep(_POLL_S / 4 if error else _POLL_S)
        finally:
            self._is_closed = True
            self._close_old_connections()

    def _close_old_connections(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            self.release(connection)

    async def _poll(self, http: aiohttp.ClientSession, key: GatewayKey) -> str | None:
        """Returns what is wrong, if anything is."""
        with suppress(OSError):
            async with asyncio.timeout(_TIMEOUT_S):
                found = await asyncio.get_running_loop().getaddrinfo(*self.address, type=socket.SOCK_STREAM)
            self._endpoint = Endpoint(str(found[0][4][0]), self.address[1])
        if self._endpoint is None:
            return f"{self.address[0]} is not in DNS"
        url, headers = f"{self._endpoint}{STATUS_PATH}", {FORWARDED_HEADER: key.seal(Forwarded()).decode()}
        try:
            async with asyncio.timeout(_TIMEOUT_S), http.get(url, headers=headers, allow_redirects=False) as response:
                if response.status != 200:
                    return NOT_TRUSTED if response.status in (401, 403) else f"HTTP {response.status}"
                models = msgspec.json.decode(await response.read(), type=FrontendReport).models
                self.model = max(models, key=lambda model: len(model.workers), default=None)
        except (aiohttp.ClientError, OSError, *DECODE_ERRORS) as error:
            return describe(error)
        return None


def describe(error: Exception) -> str:
    """Says why a frontend did not answer, and gives no address, since a client can be told this."""
    if isinstance(error, TimeoutError):
        return f"no answer within {_TIMEOUT_S} s"
    number = getattr(error, "errno", None)
    return os.strerror(number).lower() if number and number > 0 else "no frontend answers"
