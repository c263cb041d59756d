"""The few API calls that the operator and `warmroute status` make, on plain dicts."""

import json
from collections.abc import Mapping
from typing import Any

from warmroute.spec.models import API_VERSION, KIND, PLURAL
from warmroute_operator.manifests.metadata import Manifest

_TIMEOUT_S = 20
_FIELD_MANAGER = "warmroute-operator"
_ROUTES = {
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Event": ("/api/v1", "events"),
    "Lease": ("/apis/coordination.k8s.io/v1", "leases"),
    "NetworkPolicy": ("/apis/networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": ("/apis/policy/v1", "poddisruptionbudgets"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
}


class ApiError(Exception):
    """The API server answered, and refused."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
        # A malformed apply is a 500, so that one counts as the request's own fault.
        self.is_temporary = status in (401, 429) or status > 500


class Cluster:
    def __init__(self, api: Any) -> None:
        self._api = api
        self.address: str = api.configuration.host

    async def get(self, kind: str, namespace: str, name: str) -> Manifest | None:
        try:
            return await self._call("GET", f"{_path(kind, namespace)}/{name}")
        except ApiError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: str, namespace: str | None, **query: str) -> list[Manifest]:
        items: list[Manifest] = (await self._call("GET", _path(kind, namespace), query))["items"]
        return items

    async def get_from_pod(self, pod: Manifest, port: int, path: str) -> Manifest:
        """Through the API server, for a caller that has no route to pods."""
        return await self._call("GET", f"{_path_of('Pod', pod)}:{port}/proxy{path}")

    async def create(self, manifest: Manifest) -> None:
        await self._call("POST", _path(manifest["kind"], manifest["metadata"]["namespace"]), body=manifest)

    async def replace(self, manifest: Manifest) -> None:
        await self._call("PUT", _path_of(manifest["kind"], manifest), body=manifest)

    async def delete(self, kind: str, namespace: str, name: str) -> None:
        await self._call("DELETE", f"{_path(kind, namespace)}/{name}")

    async def patch(self, kind: str, live: Manifest, changes: Manifest) -> Manifest:
        query = {"fieldManager": _FIELD_MANAGER}
        return await self._call("PATCH", _path_of(kind, live), query, changes, "application/merge-patch+json")

    async def create_if_absent(self, manifest: Manifest) -> None:
        try:
            await self.create(manifest)
        except ApiError as error:
            if error.status != 409:
                raise

    async def apply(self, manifest: Manifest, subresource: str = "") -> Manifest:
        """Server-side apply. It takes back any field of ours that someone else has changed."""
        path = f"{_path_of(manifest['kind'], manifest)}/{subresource}".rstrip("/")
        query = {"fieldManager": _FIELD_MANAGER, "force": "true"}
        return await self._call("PATCH", path, query, manifest, "application/apply-patch+yaml")

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = "application/json",
    ) -> Manifest:
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list((query or {}).items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(*request, _request_timeout=_TIMEOUT_S)
        text = await response.read()
        if response.status >= 300:
            message = json.loads(text).get("message") if text.startswith(b"{") else text.decode(errors="replace")
            raise ApiError(response.status, str(message or f"HTTP {response.status}"))
        answer: Manifest = json.loads(text)
        return answer


def _path(kind: str, namespace: str | None) -> str:
    root, plural = _ROUTES[kind]
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


def _path_of(kind: str, manifest: Manifest) -> str:
    return f"{_path(kind, manifest['metadata']['namespace'])}/{manifest['metadata']['name']}"
