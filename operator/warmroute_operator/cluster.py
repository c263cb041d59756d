"""The few API calls that the operator makes, on plain dicts."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from kubernetes.aio import client, config

from warmroute.protocol.errors import SetupError, first_line
from warmroute.spec.models import API_VERSION, KIND, PLURAL
from warmroute_operator.manifests.metadata import Manifest

_TIMEOUT_S = 20
_FIELD_MANAGER = "warmroute-operator"
_ROUTES = {
    KIND: (f"/apis/{API_VERSION}", PLURAL),
    "Deployment": ("/apis/apps/v1", "deployments"),
    "Pod": ("/api/v1", "pods"),
    "Secret": ("/api/v1", "secrets"),
    "Service": ("/api/v1", "services"),
}


class ApiError(Exception):
    """The API server answered, and refused."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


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

    async def create_if_absent(self, manifest: Manifest) -> None:
        try:
            await self._call("POST", _path(manifest["kind"], manifest["metadata"]["namespace"]), body=manifest)
        except ApiError as error:
            if error.status != 409:
                raise

    async def apply(self, manifest: Manifest, subresource: str = "") -> Manifest:
        """Server-side apply. It takes back any field of ours that someone else has changed."""
        meta = manifest["metadata"]
        path = f"{_path(manifest['kind'], meta['namespace'])}/{meta['name']}/{subresource}".rstrip("/")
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
            raise ApiError(response.status, str(message))
        answer: Manifest = json.loads(text)
        return answer


@asynccontextmanager
async def connect() -> AsyncIterator[Cluster]:
    """With the pod's service account, or else with the kubeconfig."""
    configuration = client.Configuration()
    try:
        config.load_incluster_config(client_configuration=configuration)
    except config.ConfigException:
        try:
            await config.load_kube_config(client_configuration=configuration)
        except Exception as error:
            raise SetupError(f"found no cluster ({first_line(error)}): set KUBECONFIG, or run in a pod") from None
    async with client.ApiClient(configuration) as api:
        yield Cluster(api)


def _path(kind: str, namespace: str | None) -> str:
    root, plural = _ROUTES[kind]
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"
