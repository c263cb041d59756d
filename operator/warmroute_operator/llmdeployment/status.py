"""Computes an LLMDeployment's status from what was observed."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from warmroute.spec.commands import names_in
from warmroute.spec.status import PrefillStatus, Scale, Status, Version
from warmroute_operator.llmdeployment.adapters import AdapterFindings
from warmroute_operator.llmdeployment.names import COMPONENTS, RETRY_ANNOTATION, container_of, service_url
from warmroute_operator.llmdeployment.scaling import Decision
from warmroute_operator.llmdeployment.starts import StartReports, last_start, starting
from warmroute_operator.names import own_container, pods_of, revision_of, selector_text
from warmroute_operator.objects import Manifest, is_active, is_ready
from warmroute_operator.problems import Problem
from warmroute_operator.status import (
    Counts,
    Verdict,
    build_conditions,
    degraded_verdict,
    joined_messages,
    reported_problems,
    was_ready,
)

Phase = Literal["Checking", "CheckFailed", "Paused", "RollingOut", "RolledBack", "LoadingAdapters"]
Upgrade = Literal["Pending", "InProgress", "Failed"]
FAILED_PHASES = ("CheckFailed", "RolledBack")
_PHASE_MESSAGES = {
    "Checking": "a pod is checking the workers' settings",
    "LoadingAdapters": "the change to the adapters has not been made everywhere yet",
    "Paused": "rollout.paused holds the change back",
}


@dataclass(frozen=True)
class Progress:
    """Where the latest change stands."""

    # None once it is serving.
    phase: Phase | None = None
    upgrade: Upgrade | None = None
    # What the spec and the chart now ask for, by component.
    revisions: Mapping[str, str] = field(default_factory=dict)
    # The phase is that of an upgrade, and the spec is serving without it.
    is_spec_serving: bool = False
    # False if the check has shown that no worker could start.
    can_wake: bool = True


@dataclass(frozen=True)
class Findings:
    """All that goes into a status, beside the resource itself."""

    frontends: Counts
    workers: Counts
    problems: Sequence[Problem] = ()
    progress: Progress = Progress()
    pods: Sequence[Manifest] = ()
    warnings: Sequence[str] = ()
    # The autoscaler's latest decision, if the status does not have it yet.
    decision: Decision | None = None
    # Those of the problems that make the latest change fail.
    blockers: Sequence[Problem] = ()
    # An adapter that fails does not count against Ready, since the model and the other adapters still serve.
    adapters: AdapterFindings = field(default_factory=lambda: AdapterFindings([], []))
    # Names the pod for which a worker that spans nodes is waiting.
    holdup: str | None = None
    # The prefill pool does not count toward Ready either, since requests are served without it.
    prefill: Counts | None = None
    starts: StartReports = field(default_factory=dict)

    @property
    def summary(self) -> str:
        workers, frontends = (f"{counts.ready} of {counts.desired}" for counts in (self.workers, self.frontends))
        prefill = f", {self.prefill.ready} of {self.prefill.desired} prefill workers" if self.prefill else ""
        return f"{workers} workers{prefill} and {frontends} frontends are ready" + (
            f"; {self.holdup}" if self.holdup else ""
        )


def plan_status(body: Manifest, found: Findings, now: str) -> Manifest:
    name, generation = body["metadata"]["name"], body["metadata"]["generation"]
    progress, workers, prefill, adapters = found.progress, found.workers, found.prefill, found.adapters
    problems = [*found.problems, *adapters.problems]
    verdicts = {
        "Ready": _ready(body, found),
        "Progressing": _progressing(found),
        "Degraded": degraded_verdict(problems),
        **_about_the_change(found),
    }
    versions = _versions(found)
    states = [
        progress.phase in FAILED_PHASES and progress.phase,
        problems and problems[0].reason,
        progress.upgrade == "InProgress" and "Upgrading",
        verdicts["Ready"][1] != "Starting" and progress.phase,
        progress.upgrade == "Pending" and "UpgradePending",
    ]
    return Status.model_construct(
        observed_generation=generation,
        observed_retry=body["metadata"].get("annotations", {}).get(RETRY_ANNOTATION),
        url=service_url(body["metadata"]["namespace"], name),
        replicas=workers.existing,
        desired_replicas=workers.desired,
        ready_replicas=workers.ready,
        updated_replicas=sum(each.replicas for each in versions if each.component == "worker" and each.is_current),
        prefill=PrefillStatus.model_construct(desired_replicas=prefill.desired, ready_replicas=prefill.ready)
        if prefill
        else None,
        ready_frontends=found.frontends.ready,
        selector=selector_text(name, "worker"),
        last_scale=_last_scale(body, found.decision or _edited_count(body, workers), now),
        starting=starting(found.pods, found.starts, now),
        last_start=last_start(body, found.pods, found.starts),
        state=next(map(str, filter(None, states)), verdicts["Ready"][1]),
        upgrade=progress.upgrade,
        models=_served_names(found.pods),
        adapters=adapters.statuses if adapters.statuses or adapters.is_changing else None,
        versions=versions,
        problems=reported_problems(problems),
        warnings=list(found.warnings),
        conditions=build_conditions(body, verdicts, now),
    ).model_dump(by_alias=True, exclude_none=True)


def _ready(body: Manifest, found: Findings) -> Verdict:
    frontends, workers = found.frontends, found.workers
    problems = [problem for problem in found.problems if not problem.is_passing]
    is_complete = frontends.is_complete and workers.is_complete
    floor = (body["spec"].get("autoscaling") or {}).get("minReplicas", workers.desired)
    # With a floor of 0, waiting for a worker to wake is a part of normal service.
    can_wake = found.progress.can_wake and (not workers.desired or (not floor and not problems))
    # Ready waits for the fleet, so that `kubectl wait` does. It then holds for as long as anything answers.
    has_fleet = is_complete or (frontends.is_complete and floor < workers.desired and workers.ready >= max(1, floor))
    if frontends.ready and (workers.ready or can_wake) and (has_fleet or was_ready(body)):
        return True, "Serving" if workers.ready else "Waking" if workers.desired else "ScaledToZero", found.summary
    if problems:
        return False, problems[0].reason, problems[0].message
    return False, "NoFrontend" if is_complete else "Starting", found.summary


def _progressing(found: Findings) -> Verdict:
    phase = found.progress.phase
    if not all(each.is_complete for each in (found.frontends, found.workers, found.prefill) if each):
        return True, "RollingOut", found.summary
    return phase in ("Checking", "RollingOut"), phase or "UpToDate", found.summary


def _about_the_change(found: Findings) -> dict[str, Verdict]:
    """These are kstatus's conditions. An upgrade that has failed is no failure of the spec, which is still serving."""
    phase, problems = found.progress.phase, found.blockers
    if phase in FAILED_PHASES and found.progress.upgrade:
        phase = "RollingOut"
    if (phase is None or found.progress.is_spec_serving) and (found.adapters.is_changing or found.adapters.problems):
        phase, problems = "LoadingAdapters", found.adapters.problems
    elif phase is None or found.progress.is_spec_serving:
        return dict.fromkeys(("Reconciling", "Stalled"), (False, "RolledOut", found.summary))
    if problems:
        reason = phase if phase in FAILED_PHASES else problems[0].reason
        return {
            "Reconciling": (False, reason, joined_messages(problems)),
            "Stalled": (True, reason, joined_messages(problems)),
        }
    message = _PHASE_MESSAGES.get(phase, found.summary)
    return {"Reconciling": (True, phase, message), "Stalled": (False, phase, message)}


def _served_names(pods: Sequence[Manifest]) -> list[str]:
    containers = [
        own_container(pod, container_of(part)) for part in COMPONENTS for pod in filter(is_active, pods_of(pods, part))
    ]
    return sorted({name.replace("$$", "$") for each in containers for name in names_in(each.get("args", []))})


def _versions(found: Findings) -> list[Version]:
    replicas, ready = Counter[tuple[str, str, str]](), Counter[tuple[str, str, str]]()
    for component in COMPONENTS:
        for pod in filter(is_active, pods_of(found.pods, component)):
            version = component, own_container(pod, container_of(component)).get("image", ""), revision_of(pod)
            replicas[version] += 1
            ready[version] += is_ready(pod)
    return [
        Version.model_construct(
            component=component,
            image=image,
            is_current=revision == found.progress.revisions.get(component),
            replicas=count,
            ready_replicas=ready[component, image, revision],
        )
        for (component, image, revision), count in sorted(replicas.items())
    ]


def _edited_count(body: Manifest, workers: Counts) -> Decision | None:
    """A change that came with the spec, so that an older decision is never shown as the cause of today's count."""
    status = body.get("status", {})
    before = status.get("desiredReplicas", workers.desired)
    if before == workers.desired or status.get("observedGeneration") == body["metadata"]["generation"]:
        return None
    reason = "the limits have changed" if body["spec"].get("autoscaling") else "set by spec.replicas"
    return Decision(before, workers.desired, reason)


def _last_scale(body: Manifest, decision: Decision | None, now: str) -> Scale | None:
    last = body.get("status", {}).get("lastScale")
    if decision:
        last = {"time": now, "from": decision.before, "to": decision.after, "reason": decision.reason}
    return Scale.model_validate(last) if last else None
