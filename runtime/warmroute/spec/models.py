"""The fields of an LLMDeployment. Their docstrings become the CRD's descriptions, which `kubectl explain` shows."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema
from pydantic.alias_generators import to_camel

GROUP = "warmroute.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "LLMDeployment"
PLURAL = "llmdeployments"

# The name is also a Service's, and with "-frontend" it has to fit the 63 characters of a label.
NAME_PATTERN = "^[a-z]([-a-z0-9]{0,52}[a-z0-9])?$"
NAME_RULE = "must be at most 54 lower-case letters, digits and '-', start with a letter and not end with '-'"
_ENGINE_PATTERN = "^(auto|vllm|transformers|sim|pytok:.+)$"
# A spec must name a model. With the sim engine, this one is a built-in tokenizer that needs no download.
BUILT_IN_MODEL = "sim"

Policy = Literal["kv", "round-robin", "least-loaded", "random"]


def _as_text(value: object) -> object:
    """YAML reads an unquoted 2048, 0.9 or {"image": 1} as something else than the string that its author meant."""
    return json.dumps(value, default=str) if isinstance(value, int | float | dict | list) else value


_UNCHECKED = {"x-kubernetes-preserve-unknown-fields": True}
_Text = Annotated[str, BeforeValidator(_as_text), WithJsonSchema(_UNCHECKED)]
_Name = Annotated[str, Field(min_length=1, max_length=1024)]
_Count = Annotated[int, Field(ge=0, le=2**31 - 1)]
# Kubernetes' own types, which the API server checks when the operator applies the children.
_Passthrough = Annotated[dict[str, Any], WithJsonSchema({"type": "object", **_UNCHECKED})]


class _Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="forbid", frozen=True, strict=True, use_attribute_docstrings=True
    )


class EnvVar(_Model):
    name: Annotated[str, Field(pattern="^[^=]+$")]
    """The variable's name."""
    value: _Text | None = None
    """Its value."""
    value_from: _Passthrough | None = None
    """Where its value comes from, as in a container's env: a Secret, a ConfigMap or a field."""


class PodSettings(_Model):
    image: _Name | None = None
    """The container image. By default the one that the chart names."""
    resources: _Passthrough | None = None
    """The container's requests and limits."""
    env: list[EnvVar] = []
    """Environment variables of the container."""
    pod_template: _Passthrough | None = None
    """Merged over the generated pod template. Lists of named things merge by name; other lists are replaced."""


class WorkerSpec(PodSettings):
    gpus: _Count = 1
    """GPUs for each worker. 0 runs on the CPU; more than 1 sets tensor parallelism."""


class FrontendSpec(PodSettings):
    replicas: _Count = 1
    """How many frontend pods to run."""
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    """The type of the Service."""


class RouterSpec(_Model):
    policy: Policy = "kv"
    """How a worker is chosen. kv weighs the cached prefix against load."""


class Spec(_Model):
    model: _Name
    """A Hugging Face model id, or a folder. With the sim engine, sim is a built-in model."""
    served_model_name: _Name | None = None
    """The name that clients use. By default the model."""
    engine: Annotated[str, Field(pattern=_ENGINE_PATTERN)] = "auto"
    """auto, vllm, transformers, sim or pytok:FILE. In a cluster auto is vllm."""
    engine_args: list[_Text] = []
    """Flags for the engine, as for vllm serve."""
    replicas: _Count = 1
    """How many workers to run. kubectl scale sets this."""
    worker: WorkerSpec = WorkerSpec()
    """The worker pods."""
    frontend: FrontendSpec = FrontendSpec()
    """The frontend pods and their Service."""
    router: RouterSpec = RouterSpec()
    """How the frontend routes."""

    @property
    def client_model_name(self) -> str:
        return self.served_model_name or self.model


class Condition(_Model):
    type: str
    """Ready, Progressing or Degraded."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""
    observed_generation: int
    """The generation of the spec that the condition is about."""
    last_transition_time: str
    """When the status last changed."""


class Status(_Model):
    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    url: str = ""
    """Where clients in the cluster reach the model. The API is under /v1."""
    replicas: int = 0
    """Worker pods that exist."""
    desired_replicas: int = 0
    """Workers wanted."""
    ready_replicas: int = 0
    """Workers that are warm and registered."""
    ready_frontends: int = 0
    """Frontend pods that are ready."""
    selector: str = ""
    """The label selector of the worker pods."""
    conditions: list[Condition] = []
    """Ready, Progressing and Degraded."""
