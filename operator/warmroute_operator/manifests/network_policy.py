"""Lets only a resource's own frontends connect to its workers. Probes and metrics stay open."""

from warmroute.spec.files import Resource
from warmroute.spec.models import HTTP_PORT
from warmroute_operator.manifests.metadata import Manifest, metadata, selector
from warmroute_operator.manifests.pod import ADMIN_PORT_NAME, deployment_name
from warmroute_operator.manifests.worker import WORKER_PORT


def worker_network_policy(resource: Resource) -> Manifest:
    frontends = {"podSelector": {"matchLabels": selector(resource.name, "frontend")}}
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": metadata(resource, deployment_name(resource.name, "worker"), "worker"),
        "spec": {
            "podSelector": {"matchLabels": selector(resource.name, "worker")},
            "policyTypes": ["Ingress"],
            "ingress": [
                {"from": [frontends], "ports": [{"port": WORKER_PORT}]},
                {"ports": [{"port": HTTP_PORT}, {"port": ADMIN_PORT_NAME}]},
            ],
        },
    }
