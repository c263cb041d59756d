"""Brings one resource's children to what is wanted, and writes nothing when they already are."""

import hashlib
import json
import secrets
from collections.abc import Sequence

from warmroute.spec.files import Resource
from warmroute_operator.cluster import ApiError, Cluster
from warmroute_operator.manifests.children import possible_children
from warmroute_operator.manifests.metadata import Manifest
from warmroute_operator.manifests.secret import pool_secret
from warmroute_operator.problems import Problem

Key = tuple[str, str]


class Applier:
    def __init__(self, cluster: Cluster, namespace: str, name: str, uid: str) -> None:
        self._cluster = cluster
        self._namespace, self._name, self._uid = namespace, name, uid
        # What `observe` found, by kind and name, kept up to date by `apply`.
        self.ours: dict[Key, Manifest] = {}
        self._foreign: set[Key] = set()
        # For each child, a digest of what was last applied together with what the API server made of it.
        self._applied: dict[Key, bytes] = {}

    async def observe(self) -> None:
        self.ours, self._foreign = {}, set()
        for kind, name in possible_children(self._name):
            if child := await self._cluster.get(kind, self._namespace, name):
                if any(owner["uid"] == self._uid for owner in child["metadata"].get("ownerReferences", [])):
                    self.ours[kind, name] = child
                else:
                    self._foreign.add((kind, name))

    async def apply(self, resource: Resource, children: Sequence[Manifest]) -> Problem | None:
        wanted = {(child["kind"], child["metadata"]["name"]): child for child in children}
        for kind, name in sorted(self._foreign & wanted.keys()):
            # A budget or a policy of that name is the user's own choice, and stands in for ours.
            if kind in ("Deployment", "Service"):
                message = f"the {kind} {name} belongs to something else: delete it, or rename this resource"
                return Problem("NameTaken", message)
            del wanted[kind, name]
        try:
            # The operator may create Secrets and cannot read them, so it goes by whether it has been here before.
            if any(key[0] == "Deployment" and key not in self.ours for key in wanted):
                await self._cluster.create_if_absent(pool_secret(resource, secrets.token_hex(32)))
            for key, child in wanted.items():
                if key not in self.ours or self._applied.get(key) != _digest(child, self.ours[key]):
                    self.ours[key] = await self._cluster.apply(child)
                    self._applied[key] = _digest(child, self.ours[key])
            for kind, name in self.ours.keys() - wanted.keys():
                await self._cluster.delete(kind, self._namespace, name)
        except ApiError as error:
            if error.is_temporary:
                raise
            return Problem("ChildRefused", f"the API server refused a child of this resource: {error}")
        return None

    async def scale(self, name: str, replicas: int) -> None:
        """Sets a Deployment's count alone, so that the pods it has go on scaling while an edit is refused."""
        key = ("Deployment", name)
        if key in self.ours and self.ours[key]["spec"]["replicas"] != replicas:
            self.ours[key] = await self._cluster.patch("Deployment", self.ours[key], {"spec": {"replicas": replicas}})


def _digest(wanted: Manifest, live: Manifest) -> bytes:
    parts = [wanted, live["spec"], live["metadata"].get("labels")]
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
