"""The Events that the operator leaves on a resource."""

from warmroute.spec.files import Resource
from warmroute.spec.models import API_VERSION, KIND
from warmroute_operator.manifests.metadata import Manifest


def scaling_event(resource: Resource, message: str, now: str) -> Manifest:
    return _event(resource, "Normal", "Scaled", message, now)


def open_service_event(resource: Resource, message: str, now: str) -> Manifest:
    return _event(resource, "Warning", "NoApiKey", message, now)


def _event(resource: Resource, kind: str, reason: str, message: str, now: str) -> Manifest:
    subject = {"name": resource.name, "namespace": resource.namespace, "uid": resource.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{resource.name}-", "namespace": resource.namespace},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **subject},
        "type": kind,
        "reason": reason,
        "message": message,
        "source": {"component": "warmroute-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
