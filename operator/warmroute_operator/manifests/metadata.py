"""Names, labels and ownership, the same on every child."""

from typing import Any, Literal

from warmroute.spec.files import Resource
from warmroute.spec.models import API_VERSION, KIND

Manifest = dict[str, Any]
Component = Literal["frontend", "worker"]

OWNER_LABEL = "warmroute.dev/deployment"
COMPONENT_LABEL = "app.kubernetes.io/component"


def selector(name: str, component: Component) -> dict[str, str]:
    """A Deployment's selector cannot be changed, so this must stay the same in every release."""
    return {OWNER_LABEL: name, COMPONENT_LABEL: component}


def selector_text(name: str, component: Component) -> str:
    return ",".join(f"{key}={value}" for key, value in selector(name, component).items())


def labels(name: str, component: Component) -> dict[str, str]:
    return selector(name, component) | {
        "app.kubernetes.io/name": "warmroute",
        "app.kubernetes.io/instance": name,
        "app.kubernetes.io/managed-by": "warmroute-operator",
    }


def metadata(resource: Resource, name: str, component: Component) -> Manifest:
    """The owner reference is what removes a child: there is no finalizer, so deletion needs no operator."""
    result: Manifest = {"name": name, "namespace": resource.namespace, "labels": labels(resource.name, component)}
    if resource.uid:
        owner = {"apiVersion": API_VERSION, "kind": KIND, "name": resource.name, "uid": resource.uid}
        result["ownerReferences"] = [owner | {"controller": True}]
    return result
