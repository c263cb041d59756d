"""Asks a resource's pods for what only they know, and keeps asking, so that a new answer brings a reconcile."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NoReturn, TypeVar

import aiohttp
import msgspec

from warmroute.protocol.endpoints import Endpoint
from warmroute_operator.names import admin_port_of
from warmroute_operator.objects import Key, Manifest, is_active

_log = logging.getLogger(__name__)
_Report = TypeVar("_Report")
_POLL_S = 1
_TIMEOUT = aiohttp.ClientTimeout(total=1)


class PodReports(Generic[_Report]):
    """Polls one path on the admin ports of pods."""

    def __init__(
        self,
        path: str,
        shape: type[_Report],
        http: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        request_reconcile: Callable[[Key], None],
    ) -> None:
        # The resources whose pods are being polled.
        self.watchers: dict[Key, asyncio.Task[NoReturn]] = {}
        self._path, self._shape = path, shape
        self._http, self._tasks, self._request_reconcile = http, tasks, request_reconcile

    async def watch(self, key: Key, pods: Sequence[Manifest]) -> dict[str, _Report | None]:
        """Returns each running pod's report by the pod's name. None means that it has not answered."""
        endpoints = _endpoints(pods)
        reports = await self._poll_all(endpoints)
        self.forget(key)
        self.watchers[key] = self._tasks.create_task(self._keep_polling(key, endpoints, reports))
        return reports

    def forget(self, key: Key) -> None:
        if watcher := self.watchers.pop(key, None):
            watcher.cancel()

    async def _keep_polling(self, key: Key, endpoints: Mapping[str, Endpoint], known: object) -> NoReturn:
        while True:
            await asyncio.sleep(_POLL_S)
            if (reports := await self._poll_all(endpoints)) != known:
                known = reports
                self._request_reconcile(key)

    async def _poll_all(self, endpoints: Mapping[str, Endpoint]) -> dict[str, _Report | None]:
        return dict(zip(endpoints, await asyncio.gather(*map(self._poll, endpoints.values())), strict=True))

    async def _poll(self, pod: Endpoint) -> _Report | None:
        try:
            async with self._http.get(f"{pod}{self._path}", timeout=_TIMEOUT, allow_redirects=False) as response:
                response.raise_for_status()
                return msgspec.json.decode(await response.read(), type=self._shape)
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
            _log.debug("no report from %s: %r", pod, error)
            return None


class LatestReports(PodReports[_Report]):
    """Polls pods that may be slow to answer, so no reconcile waits for them, and a pod's last answer stands."""

    def __init__(
        self,
        path: str,
        shape: type[_Report],
        gist: Callable[[_Report], object],
        http: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        request_reconcile: Callable[[Key], None],
    ) -> None:
        """Only a report whose `gist` is new brings a reconcile."""
        super().__init__(path, shape, http, tasks, request_reconcile)
        self._gist = gist
        self._latest: dict[Key, tuple[dict[str, Endpoint], dict[str, _Report]]] = {}

    def follow(self, key: Key, pods: Sequence[Manifest]) -> dict[str, _Report]:
        """Returns what these pods have last said, by their names, and asks only them from now on."""
        endpoints, (asked, latest) = _endpoints(pods), self._latest.get(key, ({}, {}))
        if endpoints != asked:
            self.forget(key)
            latest = {name: report for name, report in latest.items() if name in endpoints}
            if endpoints:
                self._latest[key] = endpoints, latest
                self.watchers[key] = self._tasks.create_task(self._keep_latest(key, endpoints, latest))
        return dict(latest)

    def forget(self, key: Key) -> None:
        super().forget(key)
        self._latest.pop(key, None)

    async def _keep_latest(self, key: Key, endpoints: Mapping[str, Endpoint], latest: dict[str, _Report]) -> NoReturn:
        while True:
            for name, report in (await self._poll_all(endpoints)).items():
                if report is not None and (name not in latest or self._gist(report) != self._gist(latest[name])):
                    latest[name] = report
                    self._request_reconcile(key)
            await asyncio.sleep(_POLL_S)


def _endpoints(pods: Sequence[Manifest]) -> dict[str, Endpoint]:
    return {
        pod["metadata"]["name"]: Endpoint(pod["status"]["podIP"], port)
        for pod in pods
        if is_active(pod) and "podIP" in pod.get("status", {}) and (port := admin_port_of(pod))
    }
