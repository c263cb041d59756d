"""Runs the scaling policy for one pool: polls its frontends, and asks for a reconcile when the target moves."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

import aiohttp
import msgspec

from warmroute.protocol.endpoints import Endpoint
from warmroute.protocol.reports import DEMAND_PATH, FrontendDemand
from warmroute.spec.pools import Autoscaling
from warmroute_operator.llmdeployment.planner import ScalingState
from warmroute_operator.llmdeployment.scaling import Decision, PoolScaler, deletion_cost
from warmroute_operator.names import admin_port_of, pods_of
from warmroute_operator.objects import Manifest, is_active
from warmroute_operator.problems import Problem

_log = logging.getLogger(__name__)
_POLL_S = 0.5
# A frontend that hangs delays the others' news by this much.
_TIMEOUT = aiohttp.ClientTimeout(total=1)
_BLIND_AFTER_S = 30
_PAUSE_AFTER_ERROR_S = 5


class Autoscaler:
    """The I/O around one pool's `PoolScaler`. It never writes to the cluster, so the replica count has one writer."""

    def __init__(self, scaler: PoolScaler, on_change: Callable[[], None]) -> None:
        self._scaler = scaler
        # Those that have no Event yet.
        self._decisions: list[Decision] = []
        self._problem: Problem | None = None
        self._on_change = on_change
        self._frontends: dict[str, Endpoint | None] = {}
        self._leaving: set[str] = set()
        self._heard_at = time.monotonic()

    def update(self, settings: Autoscaling, pods: Sequence[Manifest], *, is_degraded: bool, start_s: float = 0) -> None:
        if decision := self._scaler.configure(settings, is_degraded=is_degraded, start_s=start_s):
            self._decisions.append(decision)
        # One that is unready may be overloaded, and then has the longest queue. One that is shutting down can still
        # have requests that wait for a worker.
        running = [
            pod
            for pod in pods_of(pods, "frontend")
            if pod.get("status", {}).get("phase") == "Running" and "podIP" in pod["status"]
        ]
        self._frontends = {
            pod["metadata"]["name"]: Endpoint(pod["status"]["podIP"], port) if (port := admin_port_of(pod)) else None
            for pod in running
        }
        self._leaving = {pod["metadata"]["name"] for pod in running if not is_active(pod)}

    def state(self) -> ScalingState:
        costs = {worker.host: deletion_cost(worker) for worker in self._scaler.workers}
        return ScalingState(self._scaler.replicas, tuple(self._decisions), costs, self._problem)

    def note_reported(self, state: ScalingState) -> None:
        """Forgets the decisions of that state. More may have been made since."""
        del self._decisions[: len(state.decisions)]

    async def run(self, http: aiohttp.ClientSession) -> None:
        while True:
            await asyncio.sleep(_POLL_S)
            try:
                await self._poll_and_decide(http)
            except Exception:
                _log.exception("cannot scale by the frontends' reports: starting afresh from the present count")
                self._scaler = type(self._scaler)(self._scaler.settings, self._scaler.replicas, time.monotonic())
                await asyncio.sleep(_PAUSE_AFTER_ERROR_S)

    async def _poll_and_decide(self, http: aiohttp.ClientSession) -> None:
        frontends, leaving = dict(self._frontends), self._leaving
        answers = zip(frontends, await asyncio.gather(*(_poll(http, each) for each in frontends.values())), strict=True)
        reports, now = {name: report for name, report in answers if report or name not in leaving}, time.monotonic()
        decision = self._scaler.decide(now, reports)
        problem = self._find_problem(now, [name for name, report in reports.items() if report is None])
        if decision:
            self._decisions.append(decision)
        if decision or problem != self._problem:
            self._problem = problem
            self._on_change()

    def _find_problem(self, now: float, silent: Sequence[str]) -> Problem | None:
        if not silent:
            self._heard_at = now
        if now - self._heard_at < _BLIND_AFTER_S:
            return None
        message = f"the operator cannot read the queue of {min(silent)}: let it reach that pod's admin port"
        return Problem("NoQueueDepth", message, is_passing=True)


async def _poll(http: aiohttp.ClientSession, frontend: Endpoint | None) -> FrontendDemand | None:
    if frontend is None:
        return None
    try:
        async with http.get(f"{frontend}{DEMAND_PATH}", timeout=_TIMEOUT, allow_redirects=False) as response:
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=FrontendDemand)
    except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError) as error:
        _log.debug("no demand from %s: %r", frontend, error)
        return None
