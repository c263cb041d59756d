"""The workers' Deployment."""

from functools import partial
from pathlib import PurePosixPath

from warmroute.spec.commands import POOL_KEY_VARIABLE, engine_arguments, worker_arguments
from warmroute.spec.files import Resource
from warmroute.spec.models import WorkerSpec
from warmroute.spec.variables import for_kubelet
from warmroute_operator.manifests.metadata import Manifest
from warmroute_operator.manifests.overlay import overlay
from warmroute_operator.manifests.pod import PodDefaults, base_pod, deployment, pool_name, secret_variable

WORKER_PORT = 8081
_HOME = "/home/warmroute"
_ENGINE_FOLDER = "/engine"
_HUB_TOKEN_VARIABLE = "HF_TOKEN"
_FILES_GROUP = 2000
# A SIGTERM that came before the process had its handler would be lost, and the GPU held for the whole grace period.
_PRE_STOP_S = 1


def worker_deployment(resource: Resource, defaults: PodDefaults, replicas: int) -> Manifest:
    spec, settings = resource.spec, resource.spec.worker
    engine = "vllm" if spec.engine == "auto" else spec.engine
    # The frontend's image has all that these engines need, and is far smaller than vLLM's.
    is_light = engine in ("sim", "echo_full", "echo_core")
    image = settings.image or (defaults.frontend_image if is_light else defaults.worker_image)
    kind, has_file, file = engine.partition(":")
    if has_file and spec.engine_config_map:
        engine = f"{kind}:{PurePosixPath(_ENGINE_FOLDER, file)}"
    gpus, arguments = spec.worker_gpus, worker_arguments(spec, pool_name(resource), engine=engine)
    engine_args = [
        for_kubelet(each, partial(_is_users_variable, settings)) for each in engine_arguments(spec, gpus=gpus)
    ]
    container: Manifest = {
        "name": "worker",
        "env": [
            {"name": "WARMROUTE_WORKER_PORT", "value": str(WORKER_PORT)},
            {"name": "WARMROUTE_ADVERTISE_HOST", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            # Models and compiled kernels go under HOME. torch needs a user name even for a uid that has none.
            {"name": "HOME", "value": _HOME},
            {"name": "USER", "value": "warmroute"},
        ],
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_S}}},
        "ports": [{"name": "worker", "containerPort": WORKER_PORT}],
        "resources": overlay({"limits": {settings.gpu_resource: gpus}} if gpus else {}, settings.resources or {}),
        "volumeMounts": [{"name": "home", "mountPath": _HOME}, {"name": "shm", "mountPath": "/dev/shm"}],
    }
    additions: Manifest = {
        "containers": [container],
        # vLLM's processes talk through shared memory, of which a container has only 64 MiB.
        "volumes": [{"name": "home", "emptyDir": {}}, {"name": "shm", "emptyDir": {"medium": "Memory"}}],
    }
    if token := spec.hub_token_secret:
        container["env"].append(secret_variable(_HUB_TOKEN_VARIABLE, token.name, token.key))
    if spec.cache_volume:
        additions["volumes"][0] = {"name": "home", "persistentVolumeClaim": {"claimName": spec.cache_volume.claim_name}}
        # A new volume belongs to root. Going through a cache of models on every start would take minutes.
        additions["securityContext"] = {"fsGroup": _FILES_GROUP, "fsGroupChangePolicy": "OnRootMismatch"}
    if spec.model_volume:
        claim = {"claimName": spec.model_volume.claim_name, "readOnly": True}
        additions["volumes"].append({"name": "models", "persistentVolumeClaim": claim})
        container["volumeMounts"].append({"name": "models", "mountPath": "/models", "readOnly": True})
    if spec.engine_config_map:
        additions["volumes"].append({"name": "engine", "configMap": {"name": spec.engine_config_map.name}})
        container["volumeMounts"].append({"name": "engine", "mountPath": _ENGINE_FOLDER, "readOnly": True})
    if gpus:
        additions["tolerations"] = [{"key": settings.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}]
    else:
        # vLLM's image asks NVIDIA's runtime for all of a node's GPUs, which belong to other pods.
        container["env"].append({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"})
    pod = overlay(base_pod(resource, "worker", defaults, image, arguments, engine_args), additions)
    # A new worker cannot start before an old one has freed its GPU, unless one happens to be spare.
    return deployment(resource, "worker", pod, settings, replicas=replicas, surge=not gpus)


def _is_users_variable(settings: WorkerSpec, name: str) -> bool:
    """Arguments show in lists of processes and in logs, so our secrets are never put into one."""
    may_be_set = name in settings.variable_names("worker") or "envFrom" in settings.container("worker")
    return may_be_set and name not in (POOL_KEY_VARIABLE, _HUB_TOKEN_VARIABLE)
