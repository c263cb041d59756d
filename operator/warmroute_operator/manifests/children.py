"""Everything that the operator applies for one resource, but for its Secret, which is created once."""

from warmroute.spec.files import Resource
from warmroute_operator.manifests.frontend import frontend_deployment
from warmroute_operator.manifests.metadata import Manifest
from warmroute_operator.manifests.pod import PodDefaults
from warmroute_operator.manifests.service import service
from warmroute_operator.manifests.worker import worker_deployment


def children(resource: Resource, defaults: PodDefaults) -> list[Manifest]:
    return [service(resource), frontend_deployment(resource, defaults), worker_deployment(resource, defaults)]
