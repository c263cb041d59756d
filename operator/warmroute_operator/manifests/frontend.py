"""The frontend's Deployment."""

from warmroute.spec.commands import API_KEYS_VARIABLE, frontend_arguments
from warmroute.spec.files import Resource
from warmroute_operator.manifests.metadata import Manifest
from warmroute_operator.manifests.overlay import overlay
from warmroute_operator.manifests.pod import PodDefaults, base_pod, deployment, pool_name, secret_variable

# Nodes go on sending new connections to a pod for a moment after it has left the Service.
_PRE_STOP_S = 5
_DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "256Mi"}}


def frontend_deployment(resource: Resource, defaults: PodDefaults) -> Manifest:
    settings = resource.spec.frontend
    arguments = frontend_arguments(resource.spec, pool_name(resource))
    keys = resource.spec.api_key_secret
    container: Manifest = {
        "name": "frontend",
        "env": [secret_variable(API_KEYS_VARIABLE, keys.name, keys.key)] if keys else [],
        "resources": settings.resources or _DEFAULT_RESOURCES,
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_S}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    if settings.grpc_port:
        arguments.append(f"--grpc-port={settings.grpc_port}")
        container["ports"] = [{"name": "grpc", "containerPort": settings.grpc_port}]
    pod = base_pod(resource, "frontend", defaults, settings.image or defaults.frontend_image, arguments)
    pod = overlay(pod, {"containers": [container]})
    return deployment(resource, "frontend", pod, settings, replicas=settings.replicas, surge=True)
