"""Finds why pods do not come up, in words that name the cause."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from warmroute_operator.manifests.metadata import Manifest

_IMAGE_REASONS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_START_REASONS = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")
_GPU_MEMORY = re.compile(
    r"(CUDA out of memory|No available memory for the cache|To serve at least one request|Free memory on device).*"
)


@dataclass(frozen=True)
class Problem:
    reason: str
    message: str


def is_ready(pod: Manifest) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any(condition["type"] == "Ready" and condition["status"] == "True" for condition in conditions)


def find_problem(deployments: Iterable[Manifest], pods: Sequence[Manifest]) -> Problem | None:
    return next(_problems(deployments, pods), None)


def _problems(deployments: Iterable[Manifest], pods: Sequence[Manifest]) -> Iterator[Problem]:
    for deployment in deployments:
        for condition in deployment.get("status", {}).get("conditions", []):
            if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
                yield Problem("PodsRefused", f"{deployment['metadata']['name']}: {condition.get('message')}")
    # In a rollout the new pod waits for the old one's GPU, which is no problem.
    is_room_coming = any("deletionTimestamp" in pod["metadata"] for pod in pods)
    for pod in pods:
        if "deletionTimestamp" in pod["metadata"]:
            continue
        name, status = pod["metadata"]["name"], pod.get("status", {})
        for condition in status.get("conditions", []):
            if condition.get("reason") == "Unschedulable" and not is_room_coming:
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
    cause = cause.removeprefix("error: ")
    # vLLM's engine is another process, so the worker's own last line only says that it died.
    if shortage := next((found[0] for line in lines if (found := _GPU_MEMORY.search(line))), None):
        return Problem("OutOfMemory", f"{pod_name} needs more or larger GPUs, or a lower --max-model-len: {shortage}")
    if cause.startswith("the model "):
        return Problem("ModelUnavailable", f"{pod_name} cannot start: {cause}")
    return Problem("Crashed", f"{pod_name} exited with status {ended['exitCode']}: {cause}")
