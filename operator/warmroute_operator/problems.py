"""Finds why pods do not come up, in words that name the cause."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from warmroute_operator.manifests.metadata import Manifest

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_REASONS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str


def find_problem(deployments: Iterable[Manifest], pods: Iterable[Manifest]) -> Problem | None:
    return next(_problems(deployments, pods), None)


def _problems(deployments: Iterable[Manifest], pods: Iterable[Manifest]) -> Iterator[Problem]:
    for deployment in deployments:
        for condition in deployment.get("status", {}).get("conditions", []):
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
                yield Problem("PodsRefused", f"{deployment['metadata']['name']}: {condition.get('message')}")
    for pod in pods:
        if "deletionTimestamp" in pod["metadata"]:
            continue
        name, status = pod["metadata"]["name"], pod.get("status", {})
        for condition in status.get("conditions", []):
            if condition.get("reason") == "Unschedulable":
                yield Problem("Unschedulable", f"no node has room for {name}: {condition.get('message')}")
        for container in status.get("initContainerStatuses", []) + status.get("containerStatuses", []):
            if not container["ready"] and (problem := _container_problem(name, container)):
                yield problem


def _container_problem(pod_name: str, container: Manifest) -> Problem | None:
    waiting = container["state"].get("waiting", {})
    if waiting.get("reason") in _IMAGE_REASONS:
        return Problem("ImagePull", f"{pod_name} cannot pull {container['image']}: push it, or name another image")
    if waiting.get("reason") in _START_REASONS:
        return Problem("CannotStart", f"{pod_name} cannot start: {waiting.get('message')}")
    ended = container["state"].get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or ended["exitCode"] == 0:
        return None
    if ended.get("reason") == "OOMKilled":
        return Problem("OutOfMemory", f"{pod_name} ran out of memory: raise its memory limit under resources")
    lines = ended.get("message", "").strip().splitlines() or ["it left no message"]
    # A library may still log on its way out, after the process has named the cause.
    cause = next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])
    return Problem("Crashed", f"{pod_name} exited with status {ended['exitCode']}: {cause.removeprefix('error: ')}")
