"""Gathers the facts that an LLMDeployment's plan needs, and runs the resource's autoscaler."""

import asyncio
import secrets
import time
from collections.abc import Callable, Sequence
from functools import partial

import aiohttp

from warmroute.protocol.reports import ADAPTERS_PATH, AdapterReport
from warmroute.protocol.starts import START_PATH, StartReport
from warmroute.spec.models import Pool, Spec
from warmroute.spec.platform import Platform
from warmroute.spec.pod_fields import check_shapes
from warmroute.spec.validation import SpecError, parse_spec
from warmroute_operator.children import PodDefaults
from warmroute_operator.cluster import Cluster
from warmroute_operator.llmdeployment.adapters import AdapterReports
from warmroute_operator.llmdeployment.autoscaler import Autoscaler
from warmroute_operator.llmdeployment.names import CHECK, COMPONENTS, MEMBER, POOLS
from warmroute_operator.llmdeployment.planner import (
    Facts,
    ScalingState,
    current_workers,
    failing_components,
    plan_deployment,
    scaling_part,
)
from warmroute_operator.llmdeployment.rollout import settings_hash
from warmroute_operator.llmdeployment.scaling import PrefillScaler, Scaler
from warmroute_operator.llmdeployment.starts import gist, pods_to_ask
from warmroute_operator.llmdeployment.turns import UpgradeTurns
from warmroute_operator.metrics import OperatorMetrics
from warmroute_operator.names import pods_of
from warmroute_operator.objects import (
    CONFIG_MAP,
    DEPLOYMENT,
    DISRUPTION_BUDGET,
    LLM_DEPLOYMENT,
    NETWORK_POLICY,
    POD,
    SERVICE,
    Key,
    Kind,
    Manifest,
    timestamp,
)
from warmroute_operator.plan import Observed, Plan
from warmroute_operator.pod_events import events_of_slow_pods
from warmroute_operator.pod_reports import LatestReports, PodReports
from warmroute_operator.problems import Evidence


class LLMDeploymentController:
    """The `Controller` of LLMDeployments. It owns a running autoscaler for each pool that asks for one."""

    kind = LLM_DEPLOYMENT
    child_kinds: Sequence[Kind] = (DEPLOYMENT, SERVICE, DISRUPTION_BUDGET, NETWORK_POLICY, CONFIG_MAP, POD)
    optional_kinds: Sequence[Kind] = ()

    def __init__(
        self,
        cluster: Cluster,
        defaults: PodDefaults,
        platform: Platform,
        turns: UpgradeTurns,
        metrics: OperatorMetrics,
        http: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        request_reconcile: Callable[[Key], None],
    ) -> None:
        self._cluster = cluster
        self._defaults = defaults
        self._platform = platform
        self._turns = turns
        self._metrics = metrics
        self._http = http
        self._tasks = tasks
        self._request_reconcile = request_reconcile
        self._adapter_reports = PodReports(ADAPTERS_PATH, list[AdapterReport], http, tasks, request_reconcile)
        self._start_reports = LatestReports(START_PATH, StartReport, gist, http, tasks, request_reconcile)
        self._autoscalers: dict[tuple[Key, Pool], tuple[Autoscaler, asyncio.Task[None]]] = {}

    async def observe(self, observed: Observed) -> Facts:
        resource, events = (
            observed.resource,
            await events_of_slow_pods(self._cluster, observed, (*COMPONENTS, CHECK, MEMBER)),
        )
        has_turn = await self._turns.has_turn(resource)
        starts = self._start_reports.follow(Key.of(resource), pods_to_ask(resource, observed.of_kind(POD)))
        self._metrics.show_start(Key.of(resource), _last_start(observed).get("phases", []))
        try:
            own_spec = parse_spec(resource["spec"])
            spec = self._platform.apply(own_spec)
            check_shapes(spec)
        except SpecError as error:
            scaling = self._sync_autoscalers(observed, scaling_part(resource), events)
            return Facts(error, pod_events=events, scaling=scaling, starts=starts)
        settings, scaling = (
            settings_hash(own_spec, resource["metadata"]["uid"]),
            self._sync_autoscalers(observed, spec, events),
        )
        adapters = await self._ask_about_adapters(observed, spec)
        keys = secrets.token_hex(32), secrets.token_hex(32)
        return Facts(spec, settings, has_turn, events, scaling, *keys, adapters, starts)

    def plan(self, observed: Observed, facts: Facts) -> Plan:
        return plan_deployment(observed, facts, self._defaults)

    def note_reported(self, key: Key, facts: Facts) -> None:
        for pool, state in facts.scaling.items():
            self._autoscalers[key, pool][0].note_reported(state)

    def affected_by(self, resource: Manifest, *, is_gone: bool) -> Sequence[Key]:
        return ()

    def forget(self, key: Key) -> None:
        self._turns.release(key)
        self._stop_autoscalers(key, POOLS)
        self._adapter_reports.forget(key)
        self._start_reports.forget(key)
        self._metrics.show_start(key, [])

    async def _ask_about_adapters(self, observed: Observed, spec: Spec) -> AdapterReports:
        """The status keeps its list, even an empty one, until no frontend has an adapter any more."""
        key = Key.of(observed.resource)
        if spec.adapters or "adapters" in observed.resource.get("status", {}):
            return await self._adapter_reports.watch(key, pods_of(observed.of_kind(POD), "frontend"))
        self._adapter_reports.forget(key)
        return {}

    def _stop_autoscalers(self, key: Key, pools: Sequence[Pool]) -> None:
        for pool in pools:
            if (key, pool) in self._autoscalers:
                self._autoscalers.pop((key, pool))[1].cancel()

    def _sync_autoscalers(self, observed: Observed, spec: Spec, events: Sequence[Manifest]) -> dict[Pool, ScalingState]:
        """Starts, updates or stops each pool's autoscaler, and returns their states."""
        key, states = Key.of(observed.resource), {}
        for name, pool in spec.pools.items():
            if not pool.autoscaling:
                continue
            if (key, name) not in self._autoscalers:
                policy = PrefillScaler if name == "prefill" else Scaler
                scaler = policy(pool.autoscaling, current_workers(observed, pool), time.monotonic())
                new = Autoscaler(scaler, partial(self._request_reconcile, key))
                self._autoscalers[key, name] = new, self._tasks.create_task(new.run(self._http))
            autoscaler, _ = self._autoscalers[key, name]
            failing = failing_components(observed, Evidence(timestamp(observed.now), events))
            start_s = _last_start(observed).get("seconds", 0)
            autoscaler.update(pool.autoscaling, observed.of_kind(POD), is_degraded=name in failing, start_s=start_s)
            states[name] = autoscaler.state()
        self._stop_autoscalers(key, [name for name in POOLS if name not in states])
        return states


def _last_start(observed: Observed) -> Manifest:
    """A new one is seen here in the reconcile that the write of the status brings."""
    return dict(observed.resource.get("status", {}).get("lastStart", {}))
