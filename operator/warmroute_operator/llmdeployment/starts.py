"""Works out where workers' starts stand: the first phases from their pods, and the rest from their own reports.

Nothing here depends on the present time, so the status changes only with a phase, or with a tenth of a download.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from warmroute.protocol.starts import START_PHASES, StartPhase, StartReport
from warmroute.spec.status import LastStart, PhaseTime, Starting
from warmroute_operator.llmdeployment.names import POOLS
from warmroute_operator.names import pods_of
from warmroute_operator.objects import Manifest, age_s, is_active, is_ready, timestamp

# By the pod's name.
StartReports = Mapping[str, StartReport]

_MAX_ASKED_PODS = 16
_PERCENT_STEP = 10


def unready_workers(pods: Sequence[Manifest]) -> list[Manifest]:
    """Returns the oldest of both pools, in the order of their age."""
    workers = [pod for pool in POOLS for pod in pods_of(pods, pool) if is_active(pod) and not is_ready(pod)]
    return sorted(workers, key=_creation)[:_MAX_ASKED_PODS]


def pods_to_ask(resource: Manifest, pods: Sequence[Manifest]) -> list[Manifest]:
    """Returns the running workers whose reports can change the status. A fleet that has settled has none."""
    wanted = [*unready_workers(pods), *_unrecorded(resource, pods)]
    return [pod for pod in wanted if "running" in _container(pod).get("state", {})]


def gist(report: StartReport) -> object:
    """Returns as much of a report as the status shows."""
    return report.phase, report.earlier_s, _percent(report)


def start_of(pod: Manifest, report: StartReport | None, now: str) -> StartReport | None:
    """Returns the whole start of a pod that is not ready. None means that it has crashed, or has been ready before."""
    container, created = _container(pod), pod["metadata"]["creationTimestamp"]
    if not (scheduled := _scheduled_at(pod)):
        return StartReport("node", max(0, age_s(created, now)))
    if "running" not in container.get("state", {}):
        has_run = "terminated" in container.get("state", {}) or container.get("restartCount")
        return None if has_run else StartReport("image", max(0, age_s(scheduled, now)), _before_the_process(pod))
    if report is None and not container.get("started"):
        report = StartReport("init", max(0, age_s(_process_began(pod), now)))
    if report is None or report.phase is None:
        return None
    return StartReport(report.phase, report.phase_s, _whole(pod, report), report.download)


def starting(pods: Sequence[Manifest], reports: StartReports, now: str) -> Starting | None:
    for pod in unready_workers(pods):
        name = pod["metadata"]["name"]
        if (start := start_of(pod, reports.get(name), now)) and start.phase:
            began = _process_began(pod) if _container(pod).get("restartCount") else _creation(pod)[0]
            return Starting.model_construct(
                pod=name,
                phase=start.phase,
                since=timestamp(datetime.fromisoformat(began) + timedelta(seconds=sum(start.earlier_s.values()))),
                downloaded_percent=_percent(start),
                phases=[each for each in _phase_times(start.earlier_s) if each.name != start.phase],
            )
    return None


def last_start(resource: Manifest, pods: Sequence[Manifest], reports: StartReports) -> LastStart | None:
    """The status itself keeps this, so it outlasts both the pod and the operator."""
    for pod in _unrecorded(resource, pods):
        created, name = _creation(pod)
        if (report := reports.get(name)) and report.phase is None:
            phases = _phase_times(_whole(pod, report))
            seconds = sum(each.seconds for each in phases)
            return LastStart.model_construct(pod=name, time=created, seconds=seconds, phases=phases)
    last = resource.get("status", {}).get("lastStart")
    return LastStart.model_validate(last) if last else None


def _unrecorded(resource: Manifest, pods: Sequence[Manifest]) -> list[Manifest]:
    """Returns the newest ready worker, unless the status has its start. One that was restarted tells only of a part."""
    recorded = resource.get("status", {}).get("lastStart", {}).get("time", "")
    ready = [pod for pod in pods_of(pods, "worker") if is_active(pod) and is_ready(pod)]
    newer = [pod for pod in ready if _creation(pod)[0] > recorded and not _container(pod).get("restartCount")]
    return sorted(newer, key=_creation)[-1:]


def _whole(pod: Manifest, report: StartReport) -> dict[StartPhase, float]:
    """A worker that spans nodes waits for its other nodes too, so both the pod and the report can have that phase."""
    before = _before_the_process(pod)
    return {phase: before.get(phase, 0) + report.earlier_s.get(phase, 0) for phase in before | report.earlier_s}


def _before_the_process(pod: Manifest) -> dict[StartPhase, float]:
    """The times come from the clocks of several machines, so a short phase can seem to end before it begins."""
    scheduled, container = _scheduled_at(pod), _container(pod)
    if not scheduled or container.get("restartCount"):
        return {}
    seconds: dict[StartPhase, float] = {"node": max(0, age_s(_creation(pod)[0], scheduled))}
    if "running" in container.get("state", {}):
        seconds["image"] = max(0, age_s(scheduled, _process_began(pod)))
    return seconds


def _phase_times(seconds: Mapping[StartPhase, float]) -> list[PhaseTime]:
    return [
        PhaseTime.model_construct(name=name, seconds=round(seconds[name])) for name in START_PHASES if name in seconds
    ]


def _percent(report: StartReport) -> int | None:
    percent = report.download.percent if report.download else None
    return None if percent is None else percent - percent % _PERCENT_STEP


def _creation(pod: Manifest) -> tuple[str, str]:
    return pod["metadata"]["creationTimestamp"], pod["metadata"]["name"]


def _scheduled_at(pod: Manifest) -> str | None:
    """A pod that is given its node by name has no condition for that."""
    conditions = pod.get("status", {}).get("conditions", [])
    times = (each.get("lastTransitionTime") for each in conditions if each["type"] == "PodScheduled")
    return (next(times, None) or _creation(pod)[0]) if pod["spec"].get("nodeName") else None


def _process_began(pod: Manifest) -> str:
    return str(_container(pod)["state"]["running"].get("startedAt") or _creation(pod)[0])


def _container(pod: Manifest) -> Manifest:
    containers = pod.get("status", {}).get("containerStatuses", [])
    return next((each for each in containers if each.get("name") == "worker"), {})
