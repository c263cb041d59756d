"""The Secret whose key signs a resource's registrations and authenticates its frontends to its workers."""

from warmroute.spec.files import Resource
from warmroute_operator.manifests.metadata import Manifest, metadata

KEY_FIELD = "key"


def secret_name(resource: Resource) -> str:
    # With the UID, a resource that is deleted and applied again does not meet its predecessor's Secret.
    return f"{resource.name}-key-{resource.uid[:8]}".rstrip("-")


def pool_secret(resource: Resource, key: str) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": metadata(resource, secret_name(resource), "worker"),
        "immutable": True,
        "stringData": {KEY_FIELD: key},
    }
