"""Everything that the operator decides about an LLMDeployment, as one pure function: `plan_deployment`."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from warmroute.spec.adapters import ENABLE_LORA_FLAG, adapters_json
from warmroute.spec.files import Resource
from warmroute.spec.models import Pool, Spec
from warmroute.spec.validation import SpecError, parse_spec
from warmroute.spec.warnings import open_service_warning, spec_warnings
from warmroute_operator.children import PodDefaults, gateway_key_secret
from warmroute_operator.llmdeployment.adapters import AdapterReports, find_adapters, with_lora
from warmroute_operator.llmdeployment.groups import Groups
from warmroute_operator.llmdeployment.history import History
from warmroute_operator.llmdeployment.manifests import children, pool_secret
from warmroute_operator.llmdeployment.names import COMPONENTS, MEMBER, POOLS, Component, secret_name
from warmroute_operator.llmdeployment.rollout import RolloutPlanner, is_more_open_than
from warmroute_operator.llmdeployment.scaling import Decision, starting_replicas
from warmroute_operator.llmdeployment.starts import StartReports
from warmroute_operator.llmdeployment.status import FAILED_PHASES, Findings, Progress, plan_status
from warmroute_operator.names import GATEWAY_KEY_SECRET, deployment_name, pods_of, revision_of
from warmroute_operator.objects import (
    DEPLOYMENT,
    NETWORK_POLICY,
    POD,
    SERVICE,
    Key,
    Manifest,
    is_active,
    short_hash,
    timestamp,
)
from warmroute_operator.obstacles import OBSTACLES, find_obstacles
from warmroute_operator.plan import (
    Action,
    Apply,
    Create,
    DryRun,
    Event,
    Observed,
    Patch,
    Plan,
    Scale,
    Share,
    converge,
    reads,
)
from warmroute_operator.pod_metadata import metadata_patches, refreshes
from warmroute_operator.problems import (
    Evidence,
    Problem,
    find_problems,
    is_being_created,
    is_leaving,
    scheduling_failure,
)
from warmroute_operator.status import Counts, warning_events

_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclass(frozen=True)
class ScalingState:
    """The autoscaler's target, and its decisions that have not been reported yet."""

    replicas: int
    # The decisions that have no Event yet.
    decisions: Sequence[Decision] = ()
    # What it would cost to lose each worker, by its pod's address.
    deletion_costs: Mapping[str, int] = field(default_factory=dict)
    problem: Problem | None = None


@dataclass(frozen=True)
class Facts:
    """What the plan needs to know beside the resource and its children."""

    # With the chart's defaults in it.
    spec: Spec | SpecError
    # The `settings_hash` of the spec as its author wrote it.
    settings: str = ""
    # Whether the resource may take a change that came with the chart.
    has_turn: bool = False
    # The Events of pods that are slow to be scheduled or created.
    pod_events: Sequence[Manifest] = ()
    # Of each pool that is autoscaled.
    scaling: Mapping[Pool, ScalingState] = field(default_factory=dict)
    # Random keys, which are used only if the resource and the namespace have no Secret yet.
    spare_key: str = field(default="", repr=False)
    spare_gateway_key: str = field(default="", repr=False)
    adapters: AdapterReports = field(default_factory=dict)
    starts: StartReports = field(default_factory=dict)


def plan_deployment(observed: Observed, facts: Facts, defaults: PodDefaults) -> Plan:
    evidence, pods = Evidence(timestamp(observed.now), facts.pod_events), observed.of_kind(POD)
    groups, pools = Groups(observed, evidence), (facts.spec if isinstance(facts.spec, Spec) else Spec(model="-")).pools
    timeouts_s = {str(name): pool.worker.placement_timeout_seconds for name, pool in pools.items()}
    # These come first and alone, since the rest of the plan goes by how they turn out.
    placing = groups.plan(timeouts_s, has_network_policies=defaults.network_policies)
    if placing and not observed.refusal:
        return Plan(placing, [], {}, "", needs_retry=True)
    counts = [Counts.of(_deployment(observed, component)) for component in COMPONENTS]
    prefill = counts[2] if "prefill" in pools or _deployment(observed, "prefill") else None
    found = Findings(counts[0], counts[1], pods=pods, holdup=groups.holdup(), prefill=prefill, starts=facts.starts)
    actions: list[Action] = []
    events = [
        Event("Normal", "Scaled", decision.message) for each in facts.scaling.values() for decision in each.decisions
    ]
    if isinstance(facts.spec, SpecError):
        problems = [Problem("InvalidSpec", str(facts.spec)), *_joined(component_problems(observed, evidence))]
        found = replace(found, problems=problems, progress=Progress("RollingOut"), blockers=problems[:1])
        spec = scaling_part(observed.resource)
        actions = _scale_only(observed, facts, _wanted_workers(observed, facts, spec))
    else:
        actions, found = _plan_children(observed, facts, facts.spec, defaults, evidence, found)
        events += warning_events(observed.resource, open_service_warning(facts.spec), spec_warnings(facts.spec))
    if problem := next((each.problem for each in facts.scaling.values() if each.problem), None):
        found = replace(found, problems=[*found.problems, problem])
    if (scaling := facts.scaling.get("worker")) and scaling.decisions:
        found = replace(found, decision=scaling.decisions[-1])
    status = plan_status(observed.resource, found, evidence.now)
    # Each of these can end with the passing of time, or with an Event, and neither brings a reconcile.
    is_waiting = any(
        is_being_created(pod) or is_leaving(pod, evidence.now) or scheduling_failure(pod) is not None for pod in pods
    ) or any(History.of(_deployment(observed, pool)).blocked_since for pool in POOLS)
    return Plan(
        actions,
        events + _problem_events(observed, status),
        status,
        summary=next((each["message"] for each in status["problems"]), f"{status['state']}: {found.summary}"),
        needs_retry=is_waiting
        or not groups.are_placed
        or found.progress.phase in ("Checking", "CheckFailed")
        or any(problem.reason in OBSTACLES or problem.may_mend for problem in found.problems),
    )


def _plan_children(
    observed: Observed, facts: Facts, spec: Spec, defaults: PodDefaults, evidence: Evidence, found: Findings
) -> tuple[list[Action], Findings]:
    _, namespace, name = Key.of(observed.resource)
    resource = Resource(name, namespace, observed.resource["metadata"]["uid"], spec)
    handed_over = _count_to_hand_over(observed, spec)
    workers = _wanted_workers(observed, facts, spec)
    degraded = failing_components(observed, evidence)
    resource, settings = _with_lora_if_needed(
        observed, resource, facts.settings, defaults, is_failing="worker" in degraded
    )
    counts = {"workers": workers, "prefill_workers": _wanted_prefill_workers(facts, spec)}
    rendered = children(resource, defaults, **counts, degraded=degraded, is_public=_may_publish(observed, spec))
    deployments, others = (
        [each for each in rendered if (each["kind"] == "Deployment") is flag] for flag in (True, False)
    )
    rollout = RolloutPlanner(observed, resource, deployments, evidence).plan(settings, has_turn=facts.has_turn)
    wanted, progress = [*rollout.deployments, *others], rollout.progress
    is_rolling = progress.phase not in (None, *FAILED_PHASES) and not progress.is_spec_serving
    adapters = find_adapters(spec, observed.of_kind(POD), facts.adapters, is_rolling=is_rolling)
    obstacles = find_obstacles(observed, wanted)
    actions = reads(observed, wanted)
    if not actions and obstacles:
        actions = _scale_only(observed, facts, workers)
    elif not actions and handed_over:
        actions = [Scale(handed_over)]
    elif not actions:
        writes = converge(observed, wanted, [*rollout.checks, *_leaving_pool(observed, rollout.keeps_prefill_pool)])
        first = [*_deletion_costs(observed, facts), *_secrets(observed, facts, resource, writes)]
        first += [DryRun(each) for each in (deployments[0], *deployments[2:]) if rollout.is_starting]
        others_pods = {MEMBER: spec.worker} | {name: pool.worker for name, pool in spec.pools.items()}
        news = refreshes(observed, adapters.outdated_pods, short_hash(adapters_json(spec.adapters).decode()))
        actions = [*first, *writes, *news, *metadata_patches(observed, resource, **others_pods)]
    lasting = [obstacle for obstacle in obstacles if not obstacle.is_passing]
    if obstacles:
        upgrade = "Failed" if lasting and progress.upgrade == "InProgress" else progress.upgrade
        progress = replace(progress, phase="RollingOut", upgrade=upgrade, is_spec_serving=False)
    of_pods = _joined(component_problems(observed, evidence, awaiting_room=rollout.awaiting_room))
    # For a moment after a rollback the pod that failed is still there.
    of_pods = [each for each in of_pods if not any(each.message in other.message for other in rollout.problems)]
    warnings = [*filter(None, [open_service_warning(spec)]), *spec_warnings(spec)]
    problems, blockers = [*obstacles, *rollout.problems, *of_pods], [*lasting, *rollout.blockers]
    return actions, replace(
        found, problems=problems, progress=progress, warnings=warnings, blockers=blockers, adapters=adapters
    )


def _leaving_pool(observed: Observed, is_kept: bool) -> list[Manifest]:
    """Returns the children of a prefill pool that must not be deleted yet. Its policy outlasts its last pod."""
    key = _deployment_key(observed, "prefill")
    keys = [key] * is_kept + [key._replace(kind=NETWORK_POLICY)] * bool(
        is_kept or pods_of(observed.of_kind(POD), "prefill")
    )
    return list(filter(None, map(observed.child, keys)))


def _with_lora_if_needed(
    observed: Observed, resource: Resource, settings: str, defaults: PodDefaults, *, is_failing: bool
) -> tuple[Resource, str]:
    """Returns the resource to render, and its settings.

    Workers keep their slots after the last adapter has gone, until some other edit replaces them anyway. They do not
    if the slots may be why they fail, or if the rollout that brought the slots can still be undone.
    """
    spec, live = resource.spec, _deployment(observed, "worker")
    if spec.has_lora_flag:
        return resource, settings
    enabled, its_settings = replace(resource, spec=with_lora(spec)), short_hash(settings, ENABLE_LORA_FLAG)
    history = History.of(live)
    is_undoable = history.fallback is not None and ENABLE_LORA_FLAG not in str(history.fallback.template)
    if spec.adapters:
        return enabled, its_settings
    if live and ENABLE_LORA_FLAG in str(live["spec"]["template"]) and not (is_failing or is_undoable):
        workers, *_ = children(enabled, defaults, workers=0)
        is_same = revision_of(workers["spec"]["template"]) == revision_of(live["spec"]["template"])
        if is_same or history.settings == its_settings:
            return enabled, its_settings
    return resource, settings


def scaling_part(resource: Manifest) -> Spec:
    """Returns a spec with only the fields that set the number of workers, which the API server has checked."""
    return parse_spec({"model": "-"} | {name: resource["spec"].get(name) for name in ("replicas", "autoscaling")})


def _wanted_workers(observed: Observed, facts: Facts, spec: Spec) -> int:
    if scaling := facts.scaling.get("worker"):
        return scaling.replicas
    return _count_to_hand_over(observed, spec) or current_workers(observed, spec)


def _wanted_prefill_workers(facts: Facts, spec: Spec) -> int:
    if scaling := facts.scaling.get("prefill"):
        return scaling.replicas
    return spec.prefill.replicas if spec.prefill else 0


def current_workers(observed: Observed, spec: Spec) -> int:
    """Returns the count of a pool's workers to go on from, as the pool's spec bounds it."""
    if spec.role == "prefill":
        return starting_replicas(spec, Counts.of(_deployment(observed, "prefill")).desired)
    live = Counts.of(_deployment(observed, "worker")).desired
    return starting_replicas(spec, observed.resource.get("status", {}).get("desiredReplicas", live))


def component_problems(
    observed: Observed, evidence: Evidence, *, awaiting_room: Collection[Component] = ()
) -> dict[Component, list[Problem]]:
    """Returns why the frontends and the workers do not come up."""
    groups = Groups(observed, evidence)
    return {
        component: find_problems(
            _deployment(observed, component),
            groups.pods(component) if component in POOLS else pods_of(observed.of_kind(POD), component),
            evidence,
            is_room_coming=component in awaiting_room or (component in POOLS and groups.is_any_leaving()),
        )
        for component in COMPONENTS
    }


def failing_components(observed: Observed, evidence: Evidence) -> list[Component]:
    problems = component_problems(observed, evidence)
    return [component for component in COMPONENTS if any(not each.is_passing for each in problems[component])]


def _joined(problems: Mapping[Component, Sequence[Problem]]) -> list[Problem]:
    return sorted((problem for each in problems.values() for problem in each), key=lambda problem: problem.is_passing)


def _count_to_hand_over(observed: Observed, spec: Spec) -> int | None:
    """When `autoscaling` has just been removed and the file gives no count, `replicas` is to take the live one."""
    live = _deployment(observed, "worker")
    if spec.autoscaling or spec.replicas != 1 or not History.of(live).is_autoscaled or Counts.of(live).desired <= 1:
        return None
    # The API server fills in 1 where a file has none, so only its records of the file tell the two apart.
    metadata = observed.resource["metadata"]
    applied = [each.get("fieldsV1", {}) for each in metadata.get("managedFields", []) if each["operation"] == "Apply"]
    is_stated = any("f:replicas" in fields.get("f:spec", {}) for fields in applied)
    with suppress(KeyError, ValueError, TypeError):
        is_stated |= "replicas" in json.loads(metadata["annotations"][_LAST_APPLIED])["spec"]
    return None if is_stated else Counts.of(live).desired


def _may_publish(observed: Observed, spec: Spec) -> bool:
    """One edit can add both keys and a LoadBalancer. The Service then waits for the last frontend that has no keys."""
    service = observed.child(Key.of(observed.resource)._replace(kind=SERVICE))
    if service and service["spec"]["type"] != "ClusterIP":
        return True
    templates = [live["spec"]["template"]] if (live := _deployment(observed, "frontend")) else []
    pods = filter(is_active, pods_of(observed.of_kind(POD), "frontend"))
    return not any(is_more_open_than(spec, frontend) for frontend in (*templates, *pods))


def _scale_only(observed: Observed, facts: Facts, workers: int) -> list[Action]:
    """The workers still scale while the spec is invalid, a name is taken or a child is refused."""
    counts: dict[Pool, int] = {"worker": workers}
    if isinstance(facts.spec, Spec) and facts.spec.prefill:
        counts["prefill"] = _wanted_prefill_workers(facts, facts.spec)
    patches = [
        Patch(Key.of(live), {"spec": {"replicas": count}})
        for pool, count in counts.items()
        if (live := _deployment(observed, pool)) and live["spec"]["replicas"] != count
    ]
    return [*_deletion_costs(observed, facts), *patches] if patches else []


def _deletion_costs(observed: Observed, facts: Facts) -> list[Action]:
    """These are set only before a scale-down, since each is a write. A pod that has gone must not hold that up."""
    return [
        Patch(Key.of(pod), {"metadata": {"annotations": {_DELETION_COST: str(cost)}}}, is_optional=True)
        for pool, scaling in facts.scaling.items()
        if 0 < scaling.replicas < Counts.of(_deployment(observed, pool)).desired
        for pod in pods_of(observed.of_kind(POD), pool)
        if (cost := scaling.deletion_costs.get(pod.get("status", {}).get("podIP"))) is not None
    ]


def _secrets(observed: Observed, facts: Facts, resource: Resource, writes: Sequence[Action]) -> list[Action]:
    """The operator may create Secrets and cannot read them, so it goes by whether the Deployments use them."""
    if not any(isinstance(write, Apply | Create) for write in writes):
        return []
    always_there: tuple[Component, ...] = ("frontend", "worker")
    is_new = not all(secret_name(resource) in str(_deployment(observed, component)) for component in always_there)
    creates: list[Create | Share] = [Create(pool_secret(resource, facts.spare_key))] if is_new else []
    if is_new or GATEWAY_KEY_SECRET not in str(_deployment(observed, "frontend")):
        creates.append(Share(gateway_key_secret(resource.namespace, facts.spare_gateway_key)))
    return [create for create in creates if Key.of(create.manifest) not in observed.objects]


def _problem_events(observed: Observed, status: Manifest) -> list[Event]:
    before = observed.resource.get("status", {})
    known = {each["reason"] for each in before.get("problems", [])}
    new = [each for each in status["problems"] if each["reason"] not in known]
    events = [Event("Warning", each["reason"], each["message"]) for each in new]
    if status["state"] in FAILED_PHASES and before.get("state") != status["state"]:
        events.append(Event("Warning", status["state"], status["problems"][0]["message"]))
    return events


def _deployment_key(observed: Observed, component: Component) -> Key:
    _, namespace, name = Key.of(observed.resource)
    return Key(DEPLOYMENT, namespace, deployment_name(name, component))


def _deployment(observed: Observed, component: Component) -> Manifest | None:
    return observed.child(_deployment_key(observed, component))
