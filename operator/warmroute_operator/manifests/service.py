"""The Service in front of the frontend pods."""

from warmroute.spec.commands import HTTP_PORT
from warmroute.spec.files import Resource
from warmroute_operator.manifests.metadata import Manifest, metadata, selector


def service(resource: Resource) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(resource, resource.name, "frontend"),
        "spec": {
            "type": resource.spec.frontend.service_type,
            "selector": selector(resource.name, "frontend"),
            "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http"}],
        },
    }


def service_url(namespace: str, name: str) -> str:
    return f"http://{name}.{namespace}.svc:{HTTP_PORT}"
