"""The Service in front of the frontend pods."""

from warmroute.spec.files import Resource
from warmroute.spec.models import HTTP_PORT
from warmroute_operator.manifests.metadata import Manifest, metadata, selector


def service(resource: Resource) -> Manifest:
    ports = [{"name": "http", "port": HTTP_PORT, "targetPort": "http"}]
    if grpc_port := resource.spec.frontend.grpc_port:
        # The standard name for HTTP/2 without TLS, which gateways go by.
        ports.append({"name": "grpc", "port": grpc_port, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"})
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata(resource, resource.name, "frontend"),
        "spec": {
            "type": resource.spec.frontend.service_type,
            "selector": selector(resource.name, "frontend"),
            "ports": ports,
        },
    }


def open_service_warning(resource: Resource) -> str | None:
    spec = resource.spec
    if spec.frontend.service_type == "ClusterIP" or spec.needs_api_key:
        return None
    return f"the {spec.frontend.service_type} Service lets anyone who reaches it use the model: set apiKeySecret"


def service_url(namespace: str, name: str) -> str:
    return f"http://{name}.{namespace}.svc:{HTTP_PORT}"
