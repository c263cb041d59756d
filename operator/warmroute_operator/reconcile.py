"""One level-triggered pass over a resource: observe, plan, apply, prune, write the status."""

import asyncio
import logging
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import get_args

import aiohttp

from warmroute.spec.files import Resource
from warmroute.spec.models import API_VERSION, KIND
from warmroute.spec.validation import SpecError, parse_spec
from warmroute_operator.applier import Applier
from warmroute_operator.autoscaler import Autoscaler
from warmroute_operator.cluster import ApiError, Cluster
from warmroute_operator.manifests.children import children
from warmroute_operator.manifests.event import open_service_event, scaling_event
from warmroute_operator.manifests.metadata import COMPONENT_LABEL, OWNER_LABEL, Component, Manifest
from warmroute_operator.manifests.pod import PodDefaults, deployment_name
from warmroute_operator.manifests.service import open_service_warning
from warmroute_operator.problems import Problem, find_problem, is_being_created, is_leaving
from warmroute_operator.scaling import Decision, deletion_cost, starting_replicas
from warmroute_operator.status import Rollout, plan_status

_log = logging.getLogger(__name__)
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
# A mount often fails once and then succeeds.
_CREATION_S = 15


@dataclass
class _Memory:
    """What is kept between the passes over one resource. All of it can be lost."""

    uid: str
    applier: Applier
    autoscaler: Autoscaler | None = None
    polling: asyncio.Task[None] | None = None
    # The latest decision, until the status has it.
    decision: Decision | None = None

    def stop_autoscaler(self) -> None:
        if self.polling:
            self.polling.cancel()
        self.autoscaler = self.polling = None

    def deployment(self, name: str, component: Component) -> Manifest | None:
        return self.applier.ours.get(("Deployment", deployment_name(name, component)))

    def rollout(self, name: str, component: Component) -> Rollout:
        return Rollout.of(self.deployment(name, component))


class Reconciler:
    def __init__(
        self,
        cluster: Cluster,
        defaults: PodDefaults,
        http: aiohttp.ClientSession,
        spawn: Callable[[Coroutine[None, None, None]], asyncio.Task[None]],
        request: Callable[[str, str], None],
    ) -> None:
        self._cluster = cluster
        self._defaults = defaults
        self._http = http
        self._spawn = spawn
        self._request = request
        self.memories: dict[tuple[str, str], _Memory] = {}

    async def reconcile(self, namespace: str, name: str) -> bool:
        """Returns whether to try again later, because what stands in the way will send no event when it goes."""
        body = await self._cluster.get(KIND, namespace, name)
        uid = body["metadata"]["uid"] if body and "deletionTimestamp" not in body["metadata"] else None
        if (old := self.memories.get((namespace, name))) and old.uid != uid:
            self.memories.pop((namespace, name)).stop_autoscaler()
        if body is None or uid is None:
            return False
        memory = self.memories.setdefault((namespace, name), _Memory(uid, Applier(self._cluster, namespace, name, uid)))

        await memory.applier.observe()
        # From the API server's cache. If that lags, the pod's own event brings another pass.
        pods = await self._cluster.list("Pod", namespace, labelSelector=f"{OWNER_LABEL}={name}", resourceVersion="0")
        troubles = await self._find_troubles(namespace, name, memory, pods)
        try:
            resource = Resource(name, namespace, uid, parse_spec(body["spec"]))
            obstacle = await self._apply(resource, body, memory, pods, degraded=troubles)
        except SpecError as error:
            obstacle = Problem("InvalidSpec", str(error))
        blindness = memory.autoscaler.problem if memory.autoscaler else None
        await self._write_status(body, memory, obstacle or next(iter(troubles.values()), blindness))
        return obstacle is not None or any(is_being_created(pod) or is_leaving(pod, _now()) for pod in pods)

    async def _find_troubles(
        self, namespace: str, name: str, memory: _Memory, pods: Sequence[Manifest]
    ) -> dict[Component, Problem]:
        troubles: dict[Component, Problem] = {}
        for component in get_args(Component):
            own = [pod for pod in pods if pod["metadata"]["labels"].get(COMPONENT_LABEL) == component]
            events = []
            # Pods of one template fail alike, so the oldest is enough.
            if slow := [pod for pod in own if is_being_created(pod) and _created_at(pod) < _now(-_CREATION_S)]:
                uid = min(slow, key=_created_at)["metadata"]["uid"]
                events = await self._cluster.list("Event", namespace, fieldSelector=f"involvedObject.uid={uid}")
            if problem := find_problem(memory.deployment(name, component), own, events, _now()):
                troubles[component] = problem
        return troubles

    async def _apply(
        self,
        resource: Resource,
        body: Manifest,
        memory: _Memory,
        pods: Sequence[Manifest],
        *,
        degraded: Collection[Component],
    ) -> Problem | None:
        live = memory.rollout(resource.name, "worker").desired
        workers = starting_replicas(resource.spec, body.get("status", {}).get("desiredReplicas", live))
        decisions = []
        if settings := resource.spec.autoscaling:
            if memory.autoscaler is None:
                memory.autoscaler = Autoscaler(
                    settings, workers, partial(self._request, resource.namespace, resource.name)
                )
                memory.polling = self._spawn(memory.autoscaler.run(self._http))
            memory.autoscaler.update(settings, pods, is_degraded="worker" in degraded)
            workers, decisions = memory.autoscaler.scaler.replicas, list(memory.autoscaler.decisions)
            if 0 < workers < live:
                await self._price_pods(memory.autoscaler, pods)
        else:
            memory.stop_autoscaler()

        wanted = children(resource, self._defaults, workers=workers, degraded=degraded)
        obstacle = await memory.applier.apply(resource, wanted)
        if obstacle:
            await memory.applier.scale(deployment_name(resource.name, "worker"), workers)
        if memory.autoscaler:
            del memory.autoscaler.decisions[: len(decisions)]
        if decisions:
            memory.decision = decisions[-1]
        for decision in decisions:
            _log.info("%s/%s: %s", resource.namespace, resource.name, decision.message)
            await self._cluster.create(scaling_event(resource, decision.message, _now()))
        is_new_spec = body.get("status", {}).get("observedGeneration") != body["metadata"]["generation"]
        if is_new_spec and (warning := open_service_warning(resource)):
            await self._cluster.create(open_service_event(resource, warning, _now()))
        return obstacle

    async def _price_pods(self, autoscaler: Autoscaler, pods: Sequence[Manifest]) -> None:
        """Only before a scale-down, since each annotation is a write."""
        costs = {worker.host: deletion_cost(worker) for worker in autoscaler.scaler.workers}
        for pod in pods:
            if (cost := costs.get(pod.get("status", {}).get("podIP"))) is not None:
                # A pod may have gone meanwhile, and a preference is no reason to hold up the scaling.
                with suppress(ApiError):
                    await self._cluster.patch("Pod", pod, {"metadata": {"annotations": {_DELETION_COST: str(cost)}}})

    async def _write_status(self, body: Manifest, memory: _Memory, problem: Problem | None) -> None:
        identity = {key: body["metadata"][key] for key in ("namespace", "name", "uid")}
        name = identity["name"]
        frontend, workers = memory.rollout(name, "frontend"), memory.rollout(name, "worker")
        status = plan_status(body, frontend, workers, problem, _now(), memory.decision)
        if status != body.get("status"):
            # The UID keeps this status off a namesake that was created meanwhile.
            manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": identity, "status": status}
            await self._cluster.apply(manifest, "status")
            news = problem.message if problem else status["conditions"][0]["message"]
            _log.info("%s/%s: %s", identity["namespace"], name, news)
        memory.decision = None


def _created_at(pod: Manifest) -> str:
    return str(pod["metadata"]["creationTimestamp"])


def _now(offset_s: float = 0) -> str:
    """As the API server writes a time, so that the two compare."""
    return (datetime.now(UTC) + timedelta(seconds=offset_s)).strftime("%Y-%m-%dT%H:%M:%SZ")
