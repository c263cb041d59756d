"""The fields of each kind's status. Their docstrings become the CRD's descriptions."""

from typing import Literal

from pydantic import Field

from warmroute.spec.values import Model


class Condition(Model):
    """One aspect of the resource's state, in the form that Kubernetes uses."""

    type: str
    """Ready, Progressing, Degraded, Reconciling or Stalled."""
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


class Scale(Model):
    """A change in the number of workers."""

    time: str
    """When it was decided."""
    from_: int = Field(alias="from")
    """The workers wanted before."""
    to: int
    """The workers wanted since."""
    reason: str
    """Why, in a sentence."""


class ReportedProblem(Model):
    """One thing that is wrong."""

    reason: str
    """The cause, in one word."""
    message: str
    """The cause, in a sentence."""


class Version(Model):
    """The pods that were made from one pod template."""

    component: str
    """frontend, worker or prefill."""
    image: str
    """Their image."""
    is_current: bool
    """Whether they are what the spec and the chart now ask for."""
    replicas: int
    """How many there are."""
    ready_replicas: int
    """How many of them are ready."""


class AdapterStatus(Model):
    """How far one LoRA adapter has come."""

    name: str
    """Its name in the spec."""
    state: Literal["Ready", "Loading", "Failed", "NoWorker"]
    """Ready once a worker has loaded it. With NoWorker, it is tried when the next worker starts."""
    message: str | None = None
    """Why it is not ready."""


class PrefillStatus(Model):
    """The prefill pool's workers."""

    desired_replicas: int
    """Prefill workers wanted."""
    ready_replicas: int
    """Prefill workers that are warm and registered."""


class PhaseTime(Model):
    """One phase of a worker's start."""

    name: str
    """node, image, init, download, load, compile or warm-up."""
    seconds: int
    """How long it took."""


class Starting(Model):
    """A worker's start that is under way."""

    pod: str
    """The worker's pod."""
    phase: str
    """node, image, init, download, load, compile or warm-up."""
    since: str
    """When that phase began."""
    downloaded_percent: int | None = None
    """During a download, how much has arrived, in steps of 10."""
    phases: list[PhaseTime] = []
    """The phases before it."""


class LastStart(Model):
    """A worker's start that has ended."""

    pod: str
    """The worker's pod, which may have gone since."""
    time: str
    """When the pod was created."""
    seconds: int
    """How long it took from then until the worker was warm."""
    phases: list[PhaseTime] = []
    """Where that time went."""


class Status(Model):
    """What the operator has last seen of the resource."""

    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    observed_retry: str | None = None
    """The value of the annotation warmroute.dev/retry that this status is about."""
    url: str = ""
    """Where clients in the cluster reach the model. The API is under /v1."""
    replicas: int = 0
    """Worker pods that exist."""
    desired_replicas: int = 0
    """Workers wanted."""
    ready_replicas: int = 0
    """Workers that are warm and registered."""
    updated_replicas: int = 0
    """Workers that run what the spec and the chart now ask for."""
    prefill: PrefillStatus | None = None
    """The prefill pool, which the counts above leave out. Absent when there is none."""
    ready_frontends: int = 0
    """Frontend pods that are ready."""
    selector: str = ""
    """The label selector of the worker pods."""
    last_scale: Scale | None = None
    """The last change in the number of workers wanted."""
    starting: Starting | None = None
    """Of the workers that are starting, the one that began first. Absent when there is none."""
    last_start: LastStart | None = None
    """The start of the newest worker that has become warm, outside the prefill pool."""
    state: str = ""
    """In one word, the first problem, or else what the resource is doing."""
    upgrade: Literal["Pending", "InProgress", "Failed"] | None = None
    """How far a change that came with the chart has come. Absent when there is none."""
    models: list[str] = []
    """The names that its pods serve. During a change of model, that is both the old and the new."""
    adapters: list[AdapterStatus] | None = None
    """Each adapter of the spec. Absent when there is none."""
    versions: list[Version] = []
    """What runs now."""
    problems: list[ReportedProblem] = []
    """Everything that is wrong."""
    warnings: list[str] = []
    """Settings that have no effect, or cannot work."""
    conditions: list[Condition] = []
    """Ready, Progressing and Degraded, and Reconciling and Stalled, which are about the latest change."""


class GatewayStatus(Model):
    """What the operator has last seen of a gateway."""

    observed_generation: int = 0
    """The generation of the spec that this status is about."""
    url: str = ""
    """Where clients in the cluster reach every model. The API is under /v1."""
    replicas: int = 0
    """Gateway pods that exist."""
    ready_replicas: int = 0
    """Gateway pods that are ready."""
    selector: str = ""
    """The label selector of the gateway pods."""
    models: list[str] = []
    """The names that it serves."""
    state: str = ""
    """In one word, the first problem, or else what the gateway is doing."""
    problems: list[ReportedProblem] = []
    """Everything that is wrong, such as a team whose Secret is missing."""
    warnings: list[str] = []
    """Settings that have no effect, or leave something open."""
    conditions: list[Condition] = []
    """Ready, Progressing and Degraded, and Reconciling and Stalled, which are about the latest change."""
