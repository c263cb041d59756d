"""Everything that the operator applies for one resource, but for its Secret, which is created once."""

from collections.abc import Collection

from warmroute.spec.files import Resource
from warmroute_operator.manifests.budget import disruption_budget
from warmroute_operator.manifests.frontend import frontend_deployment
from warmroute_operator.manifests.metadata import Component, Manifest
from warmroute_operator.manifests.network_policy import worker_network_policy
from warmroute_operator.manifests.pod import PodDefaults, deployment_name
from warmroute_operator.manifests.service import service
from warmroute_operator.manifests.worker import worker_deployment


def children(
    resource: Resource, defaults: PodDefaults, *, workers: int, degraded: Collection[Component] = ()
) -> list[Manifest]:
    # The workers come first, since a request may be waiting for one.
    wanted = [
        worker_deployment(resource, defaults, workers),
        frontend_deployment(resource, defaults),
        service(resource),
    ]
    if defaults.network_policies:
        wanted.append(worker_network_policy(resource))
    # While a replacement cannot start, a budget would block a node's drain for good.
    if workers > 1 and "worker" not in degraded:
        wanted.append(disruption_budget(resource, "worker"))
    if resource.spec.frontend.replicas > 1 and "frontend" not in degraded:
        wanted.append(disruption_budget(resource, "frontend"))
    return wanted


def possible_children(name: str) -> list[tuple[str, str]]:
    """The kind and name of whatever `children` can return. Those that it leaves out are pruned."""
    frontend, worker = deployment_name(name, "frontend"), deployment_name(name, "worker")
    return [
        *((kind, each) for kind in ("Deployment", "PodDisruptionBudget") for each in (frontend, worker)),
        ("Service", name),
        ("NetworkPolicy", worker),
    ]
