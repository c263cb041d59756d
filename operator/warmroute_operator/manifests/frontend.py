"""The frontend's Deployment."""

from warmroute.spec.commands import frontend_arguments
from warmroute.spec.files import Resource
from warmroute.spec.models import API_KEYS_FILE_VARIABLE
from warmroute_operator.manifests.metadata import Manifest
from warmroute_operator.manifests.overlay import overlay
from warmroute_operator.manifests.pod import PodDefaults, base_pod, deployment, pool_name

# Nodes go on sending new connections to a pod for a moment after it has left the Service.
_PRE_STOP_S = 5
_SECRETS_FOLDER = "/etc/warmroute/secrets"
_DEFAULT_RESOURCES = {"requests": {"cpu": "100m", "memory": "512Mi"}}


def frontend_deployment(resource: Resource, defaults: PodDefaults) -> Manifest:
    settings = resource.spec.frontend
    arguments = frontend_arguments(resource.spec, pool_name(resource))
    container: Manifest = {
        "name": "frontend",
        "resources": settings.resources or _DEFAULT_RESOURCES,
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_S}}},
        "securityContext": {"readOnlyRootFilesystem": True},
    }
    if settings.grpc_port:
        arguments.append(f"--grpc-port={settings.grpc_port}")
        container["ports"] = [{"name": "grpc", "containerPort": settings.grpc_port}]
    additions: Manifest = {"containers": [container]}
    if keys := resource.spec.api_key_secret:
        # A file follows the Secret, where a variable would not. With the Secret's name, so that an error names it.
        folder = f"{_SECRETS_FOLDER}/{keys.name}"
        # Not an argument, since a podTemplate that has `args` replaces ours.
        container["env"] = [{"name": API_KEYS_FILE_VARIABLE, "value": f"{folder}/{keys.key}".replace("$", "$$")}]
        container["volumeMounts"] = [{"name": "api-keys", "mountPath": folder, "readOnly": True}]
        # If the Secret is deleted, the kubelet empties an optional volume, and would leave any other as it was.
        source = {"secretName": keys.name, "items": [{"key": keys.key, "path": keys.key}], "optional": True}
        additions["volumes"] = [{"name": "api-keys", "secret": source}]
    pod = base_pod(resource, "frontend", defaults, settings.image or defaults.frontend_image, arguments)
    pod = overlay(pod, additions)
    return deployment(resource, "frontend", pod, settings, replicas=settings.replicas, surge=True)
