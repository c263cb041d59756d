"""What the frontend's and the workers' Deployments have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmroute.spec.commands import DRAIN_TIMEOUT_S, POOL_KEY_VARIABLE
from warmroute.spec.files import Resource
from warmroute.spec.models import HTTP_PORT, PodSettings, Spec
from warmroute_operator.manifests.metadata import Component, Manifest, labels, metadata, selector
from warmroute_operator.manifests.overlay import overlay
from warmroute_operator.manifests.secret import KEY_FIELD, secret_name

# A large model can take hours to download. A load that fails ends the process, so waiting costs nothing.
_STARTUP_LIMIT_S = 6 * 3600
_PROBE_PERIOD_S = 2
# Covers the frontend's preStop pause and the engine's shutdown.
_EXIT_MARGIN_S = 20
# The probes, the operator and Prometheus use this port, which the Service does not publish.
ADMIN_PORT_NAME = "admin"
_ADMIN_PORTS = (8082, 8083)
_ETCD_CREDENTIALS = "/etc/warmroute/etcd"


@dataclass(frozen=True)
class PodDefaults:
    etcd: str
    frontend_image: str
    worker_image: str
    # A Secret of this name, in the resource's namespace, has etcd's certificates and password.
    etcd_secret: str | None = None
    network_policies: bool = True


def pool_name(resource: Resource) -> str:
    """Under the UID, so that two resources never share workers, whatever their names."""
    return f"{resource.uid or resource.name}.worker.generate"


def deployment_name(name: str, component: Component) -> str:
    return f"{name}-{component}"


def admin_port(spec: Spec) -> int:
    return next(port for port in _ADMIN_PORTS if port != spec.frontend.grpc_port)


def admin_port_of(pod: Manifest) -> int | None:
    """Of a pod that exists, which may be from an earlier spec."""
    ports = [port for container in pod["spec"]["containers"] for port in container.get("ports", [])]
    return next((port["containerPort"] for port in ports if port.get("name") == ADMIN_PORT_NAME), None)


def secret_variable(variable: str, secret: str, key: str) -> Manifest:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def base_pod(
    resource: Resource,
    component: Component,
    defaults: PodDefaults,
    image: str,
    arguments: Sequence[str],
    escaped_arguments: Sequence[str] = (),
) -> Manifest:
    """`escaped_arguments` come last, and may refer to variables."""
    container = {
        "name": component,
        "image": image,
        "command": ["warmroute"],
        # The kubelet would replace $(NAME) in an argument with that variable's value, the pool's key included.
        "args": [*(argument.replace("$", "$$") for argument in arguments), *escaped_arguments],
        "env": [
            {"name": "WARMROUTE_HOST", "value": "0.0.0.0"},
            {"name": "WARMROUTE_HTTP_PORT", "value": str(HTTP_PORT)},
            {"name": "WARMROUTE_ADMIN_PORT", "value": str(admin_port(resource.spec))},
            {"name": "WARMROUTE_ETCD", "value": defaults.etcd},
            secret_variable(POOL_KEY_VARIABLE, secret_name(resource), KEY_FIELD),
        ],
        "ports": [
            {"name": "http", "containerPort": HTTP_PORT},
            {"name": ADMIN_PORT_NAME, "containerPort": admin_port(resource.spec)},
        ],
        "startupProbe": _probe("/health", _PROBE_PERIOD_S, failures=_STARTUP_LIMIT_S // _PROBE_PERIOD_S),
        "readinessProbe": _probe("/ready", _PROBE_PERIOD_S, failures=3),
        "livenessProbe": _probe("/health", 10, failures=6),
        # The process's last line names the cause of its failure, and so reaches the resource's status.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "automountServiceAccountToken": False,
        # A Service named vllm would set VLLM_PORT, which vLLM reads.
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "terminationGracePeriodSeconds": DRAIN_TIMEOUT_S[component] + _EXIT_MARGIN_S,
    }
    if not defaults.etcd_secret:
        return pod
    mount = {
        "name": component,
        "env": [{"name": "WARMROUTE_ETCD_CREDENTIALS", "value": _ETCD_CREDENTIALS}],
        "volumeMounts": [{"name": "etcd", "mountPath": _ETCD_CREDENTIALS, "readOnly": True}],
    }
    volume = {"name": "etcd", "secret": {"secretName": defaults.etcd_secret}}
    return overlay(pod, {"containers": [mount], "volumes": [volume]})


def deployment(
    resource: Resource, component: Component, pod: Manifest, settings: PodSettings, *, replicas: int, surge: bool
) -> Manifest:
    """Pods are replaced one at a time: new before old with `surge`, else old before new."""
    env = [variable.model_dump(by_alias=True, exclude_none=True) for variable in settings.env]
    pod = overlay(pod, {"containers": [{"name": component, "env": env}]})
    template = overlay(
        {"metadata": {"labels": labels(resource.name, component)}, "spec": pod}, settings.pod_template or {}
    )
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata(resource, deployment_name(resource.name, component), component),
        "spec": {
            "replicas": replicas,
            "selector": {"matchLabels": selector(resource.name, component)},
            "strategy": {"rollingUpdate": {"maxSurge": int(surge), "maxUnavailable": int(not surge)}},
            "progressDeadlineSeconds": _STARTUP_LIMIT_S,
            "template": template,
        },
    }


def _probe(path: str, period_s: int, *, failures: int) -> Manifest:
    return {
        "httpGet": {"path": path, "port": ADMIN_PORT_NAME},
        "periodSeconds": period_s,
        "timeoutSeconds": period_s,
        "failureThreshold": failures,
    }
