"""The Event that a scaling decision leaves."""

from warmroute.spec.files import Resource
from warmroute.spec.models import API_VERSION, KIND
from warmroute_operator.manifests.metadata import Manifest


def scaling_event(resource: Resource, message: str, now: str) -> Manifest:
    subject = {"name": resource.name, "namespace": resource.namespace, "uid": resource.uid}
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{resource.name}-", "namespace": resource.namespace},
        "involvedObject": {"apiVersion": API_VERSION, "kind": KIND, **subject},
        "type": "Normal",
        "reason": "Scaled",
        "message": message,
        "source": {"component": "warmroute-operator"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }
