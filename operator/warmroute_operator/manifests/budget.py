"""Disruption budgets, so that a node drain takes a resource's pods one at a time."""

from warmroute.spec.files import Resource
from warmroute_operator.manifests.metadata import Component, Manifest, metadata, selector
from warmroute_operator.manifests.pod import deployment_name


def disruption_budget(resource: Resource, component: Component) -> Manifest:
    return {
        "apiVersion": "policy/v1",
        "kind": "PodDisruptionBudget",
        "metadata": metadata(resource, deployment_name(resource.name, component), component),
        "spec": {
            "selector": {"matchLabels": selector(resource.name, component)},
            "maxUnavailable": 1,
            "unhealthyPodEvictionPolicy": "AlwaysAllow",
        },
    }
