"""Starts the operator. kopf only watches: every event, on a resource or on a child, asks for the same reconcile."""

import asyncio
import logging
import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import aiohttp
import kopf
from prometheus_client import REGISTRY, start_http_server

from warmroute.protocol.errors import SetupError, first_line
from warmroute.spec.gateway import GATEWAY
from warmroute.spec.platform import Platform
from warmroute_operator.children import PodDefaults
from warmroute_operator.cluster import ApiError, Cluster, connect
from warmroute_operator.election import Election
from warmroute_operator.llmdeployment.controller import LLMDeploymentController
from warmroute_operator.llmdeployment.turns import UpgradeTurns
from warmroute_operator.llmgateway.controller import LLMGatewayController
from warmroute_operator.metrics import OperatorMetrics
from warmroute_operator.names import COMPONENT_LABEL
from warmroute_operator.objects import LLM_DEPLOYMENT, LLM_GATEWAY, OWNER_LABEL, Key, Kind
from warmroute_operator.reconciler import Controller, Reconciler
from warmroute_operator.work_queue import WorkQueue

_log = logging.getLogger(__name__)
# A watch is renewed this often, so one on a dead connection does not stay silent for long.
_WATCH_S = 60
# kopf reports no deletion that happened while a watch was broken.
_RESYNC_S = 300
_WATCH_RETRY_S = 5
_WARNING_S = 600


class _ForbiddenWatches(logging.Filter):
    """Turns kopf's error for each attempt at each watch into one warning for the namespace, now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._warned_at: dict[str, float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not (found := re.search(r"/namespaces/([^/]+)/.*APIForbiddenError", record.getMessage())):
            return True
        if time.monotonic() - self._warned_at.get(found[1], -math.inf) > _WARNING_S:
            self._warned_at[found[1]] = time.monotonic()
            _log.warning("cannot watch the namespace %s, which is gone or lacks our Role: serving the rest", found[1])
        return False


class _StoppedError(Exception):
    """Ends the task group when kopf has returned."""


@dataclass(frozen=True)
class OperatorSettings:
    """What the operator's flags say."""

    pods: PodDefaults
    platform: Platform
    max_upgrades: int
    # Empty means all.
    namespaces: Sequence[str]
    lease: str | None
    health_port: int | None
    metrics_port: int | None


async def run_operator(options: OperatorSettings) -> None:
    namespaces, lease = options.namespaces, options.lease
    # kopf names itself after the user, and crashes when the uid has no passwd entry.
    pod_name = os.environ.setdefault("POD_ID", os.uname().nodename)
    # No limit on connections, or a few frontends that hang would starve the polls of all the others.
    async with connect() as cluster, aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        await _check_access(cluster, namespaces or [""])
        # A cluster's pods have addresses of the family that its API server's Service has.
        is_ipv6 = "[" in cluster.address
        defaults = replace(options.pods, host="::") if is_ipv6 else options.pods
        _log.info("watching LLMDeployments in %s at %s", ", ".join(namespaces) or "all namespaces", cluster.address)
        election = Election(cluster, lease, pod_name) if lease else None
        is_leader, metrics = asyncio.Event(), OperatorMetrics(REGISTRY)

        async def reconcile(key: Key) -> bool:
            # A standby watches too, so its queue already holds every resource when its turn comes.
            await is_leader.wait()
            with metrics.reconciling(key):
                return await reconciler.reconcile(key)

        try:
            async with asyncio.TaskGroup() as tasks:
                queue = WorkQueue(tasks, reconcile, expected_errors=(ApiError, aiohttp.ClientError, OSError))
                turns = UpgradeTurns(cluster, namespaces, options.max_upgrades, queue.request)
                controllers: list[Controller[Any]] = [
                    LLMDeploymentController(
                        cluster, defaults, options.platform, turns, metrics, http, tasks, queue.request
                    ),
                    LLMGatewayController(cluster, defaults, options.platform, http, tasks, queue.request),
                ]
                reconciler = Reconciler(cluster, controllers)
                for controller in controllers:
                    metrics.add_kind(controller.kind)
                metrics.is_leader.set_function(is_leader.is_set)
                metrics.queue_depth.set_function(queue.__len__)
                metrics.resources.set_function(lambda: len(reconciler.known_resources()))
                if options.metrics_port:
                    _serve_metrics(defaults.host, options.metrics_port)
                health_url = f"http://{'[::]' if is_ipv6 else '0.0.0.0'}:{options.health_port}/healthz"
                registry, settings = _watches(controllers, queue)
                if election:
                    tasks.create_task(election.run(is_leader))
                else:
                    is_leader.set()
                tasks.create_task(_resync(reconciler, queue))
                await kopf.operator(
                    registry=registry,
                    settings=settings,
                    standalone=True,
                    clusterwide=not namespaces,
                    namespaces=namespaces,
                    liveness_endpoint=health_url if options.health_port else None,
                )
                raise _StoppedError
        except* _StoppedError:
            if election:
                await election.resign()


def _serve_metrics(host: str, port: int) -> None:
    try:
        start_http_server(port, host)
    except OSError as error:
        raise SetupError(
            f"cannot listen on port {port} ({error.strerror}): choose another with --metrics-port"
        ) from None


async def _resync(reconciler: Reconciler, queue: WorkQueue[Key]) -> None:
    while True:
        await asyncio.sleep(_RESYNC_S)
        for key in reconciler.known_resources():
            queue.request(key)
            # Spread out, so that a scale-up never waits behind them all.
            await asyncio.sleep(0.1)


async def _check_access(cluster: Cluster, namespaces: Sequence[str]) -> None:
    """Raises unless at least one of the namespaces can be served."""
    try:
        for namespace in namespaces:
            try:
                for kind in (LLM_DEPLOYMENT, LLM_GATEWAY):
                    await cluster.list(kind, namespace, limit="1")
            except ApiError as error:
                if error.status != 403 or namespace == namespaces[-1]:
                    raise
            else:
                return
    except ApiError as error:
        if error.status == 404:
            raise SetupError(f"the cluster has no {kind.name} CRD: install the chart, or apply crds/") from None
        raise SetupError(f"cannot list {kind.name}s ({error}): check the credentials and their roles") from None
    except Exception as error:
        raise SetupError(f"cannot reach {cluster.address} ({first_line(error)}): check KUBECONFIG") from None


def _watches(
    controllers: Sequence[Controller[Any]], queue: WorkQueue[Key]
) -> tuple[kopf.OperatorRegistry, kopf.OperatorSettings]:
    """Uses only kopf's event handlers. Its others would store their progress on the resource, or add a finalizer."""
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.posting.enabled = False
    # Scanning would need the right to watch every namespace and CRD.
    settings.scanning.disabled = True
    settings.watching.server_timeout = _WATCH_S
    settings.watching.client_timeout = _WATCH_S + 10
    # When its retries run out, kopf stops watching everything. A namespace that is deleted takes our Role with it.
    settings.networking.error_backoffs = repeat(_WATCH_RETRY_S)
    logging.getLogger("kopf._cogs.clients.watching").addFilter(_ForbiddenWatches())

    async def resource_changed(event: kopf.RawEvent, **_: Any) -> None:
        resource, is_gone = dict(event["object"]), event["type"] == "DELETED"
        queue.request(Key.of(resource))
        for controller in controllers:
            for key in controller.affected_by(resource, is_gone=is_gone):
                queue.request(key)

    async def child_changed(body: kopf.Body, **_: Any) -> None:
        labels = body["metadata"].get("labels", {})
        if owner := labels.get(OWNER_LABEL):
            kind = LLM_GATEWAY if labels.get(COMPONENT_LABEL) == GATEWAY else LLM_DEPLOYMENT
            queue.request(Key(kind, body["metadata"]["namespace"], owner))

    for controller in controllers:
        kopf.on.event(*_selector(controller.kind), id=controller.kind.plural, registry=registry)(resource_changed)
    for kind in {kind for controller in controllers for kind in controller.child_kinds}:
        kopf.on.event(*_selector(kind), id=kind.plural, registry=registry)(child_changed)
        settings.watching.label_selectors[_selector(kind)] = OWNER_LABEL

    @kopf.on.login(registry=registry)
    def login(**arguments: Any) -> Any:
        return kopf.login_via_client(**arguments)

    return registry, settings


def _selector(kind: Kind) -> tuple[str, str, str]:
    group, _, version = kind.api_version.rpartition("/")
    return group, version, kind.plural
