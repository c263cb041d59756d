"""Reads the status of a resource and of all its frontends or gateway pods, through the API server alone."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial

import aiohttp
import msgspec

from warmroute.cli.status.snapshot import (
    Condition,
    FrontendStatus,
    Resource,
    Scaling,
    Snapshot,
    WorkerStart,
    errors_without_model,
    merge,
    merge_gateway,
)
from warmroute.protocol.errors import SetupError, first_line
from warmroute.protocol.reports import STATUS_PATH, FrontendReport
from warmroute.protocol.starts import START_PATH, StartReport
from warmroute.spec.gateway import GATEWAY, GATEWAY_KIND
from warmroute_operator.cluster import ApiError, Cluster, connect_as_user
from warmroute_operator.llmdeployment.starts import start_of, unready_workers
from warmroute_operator.names import admin_port_of, selector_text
from warmroute_operator.objects import LLM_DEPLOYMENT, LLM_GATEWAY, OWNER_LABEL, POD, Key, Kind, Manifest, timestamp

_FRONTEND_TIMEOUT_S = 5
_WORKER_TIMEOUT_S = 2
_RIGHTS = "get on llmdeployments or llmgateways, list on pods and get on pods/proxy"


@asynccontextmanager
async def open_resource(
    name: str, namespace: str | None, context: str | None
) -> AsyncIterator[Callable[[], Awaitable[Snapshot]]]:
    async with connect_as_user(context) as (cluster, own_namespace):
        yield partial(_read, cluster, namespace or own_namespace, name)


async def _read(cluster: Cluster, namespace: str, name: str) -> Snapshot:
    try:
        body = await get_resource(cluster, namespace, name)
        selector = selector_text(body["metadata"]["name"], GATEWAY if body["kind"] == GATEWAY_KIND else "frontend")
        pods = await cluster.list(POD, namespace, labelSelector=selector)
        # One that is shutting down has closed its port. Its streams still show in the workers' load.
        staying = {pod["metadata"]["name"]: pod for pod in pods if "deletionTimestamp" not in pod["metadata"]}
        answers, starting = await asyncio.gather(
            asyncio.gather(*(_ask(cluster, pod) for pod in staying.values())), _starting(cluster, body)
        )
    except ApiError as error:
        remedies = {401: "log in to it again", 403: f"you need {_RIGHTS} in {namespace}"}
        remedy = remedies.get(error.status, "try again")
        raise SetupError(f"the cluster refuses to show {namespace}/{name} ({first_line(error)}): {remedy}") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        cause = first_line(error)
        raise SetupError(f"cannot reach {cluster.address} ({cause}): check KUBECONFIG and --context") from None
    reports = [answer for answer in answers if isinstance(answer, FrontendReport)]
    return Snapshot(
        time=datetime.now(UTC),
        resource=_resource(body, starting),
        frontends=[
            FrontendStatus(pod, answer if isinstance(answer, str) else None)
            for pod, answer in zip(staying, answers, strict=True)
        ],
        models=merge(reports),
        errors_without_model=errors_without_model(reports),
        gateway=merge_gateway(reports) if body["kind"] == GATEWAY_KIND else None,
    )


async def _ask(cluster: Cluster, pod: Manifest) -> FrontendReport | str:
    """Returns a frontend's report, or why there is none. One frontend's fault must not hide the rest."""
    if (phase := pod["status"]["phase"]) != "Running":
        return f"its pod is {phase}"
    if (port := admin_port_of(pod)) is None:
        return "its pod has no port named admin"
    try:
        async with asyncio.timeout(_FRONTEND_TIMEOUT_S):
            return msgspec.convert(await cluster.get_from_pod(pod, port, STATUS_PATH), FrontendReport)
    except TimeoutError:
        return f"no answer within {_FRONTEND_TIMEOUT_S} s: the API server has to reach its port {port}"
    except ApiError as error:
        if error.status in (401, 403):
            raise
        return first_line(error)
    except (aiohttp.ClientError, ValueError) as error:
        return first_line(error)


async def _starting(cluster: Cluster, body: Manifest) -> list[WorkerStart]:
    """The resource's status has only one worker, and only what changes seldom, so this asks the workers themselves."""
    namespace, name = body["metadata"]["namespace"], body["metadata"]["name"]
    pods = unready_workers(await cluster.list(POD, namespace, labelSelector=f"{OWNER_LABEL}={name}"))
    reports = await asyncio.gather(*(_ask_about_start(cluster, pod) for pod in pods))
    now = timestamp(datetime.now(UTC))
    return [
        WorkerStart(pod["metadata"]["name"], start)
        for pod, report in zip(pods, reports, strict=True)
        if (start := start_of(pod, report, now))
    ]


async def _ask_about_start(cluster: Cluster, pod: Manifest) -> StartReport | None:
    """A worker does not answer in its first seconds."""
    if pod["status"]["phase"] == "Running" and (port := admin_port_of(pod)):
        with suppress(TimeoutError, ApiError, aiohttp.ClientError, ValueError):
            async with asyncio.timeout(_WORKER_TIMEOUT_S):
                return msgspec.convert(await cluster.get_from_pod(pod, port, START_PATH), StartReport)
    return None


async def get_resource(cluster: Cluster, namespace: str, target: str) -> Manifest:
    """`target` is NAME or KIND/NAME. Two resources cannot both work under one name, so the name is enough."""
    prefix, _, name = target.rpartition("/")
    for kind in (LLM_DEPLOYMENT, LLM_GATEWAY):
        if kind.plural.startswith(prefix[:4]) and (body := await cluster.get(Key(kind, namespace, name))):
            return body
    raise await _not_found(cluster, LLM_GATEWAY if prefix.startswith("llmg") else LLM_DEPLOYMENT, namespace, name)


async def _not_found(cluster: Cluster, kind: Kind, namespace: str, name: str) -> SetupError:
    remedy = "give its namespace with -n"
    try:
        if others := [each["metadata"]["name"] for each in await cluster.list(kind, namespace, limit="10")]:
            remedy = f"use {' or '.join(others)}, or {remedy}"
    except ApiError as error:
        if error.status == 404:
            return SetupError(f"{cluster.address} has no {kind.name} CRD: check --context, or install the chart")
    return SetupError(f"there is no {kind.name} {name} in the namespace {namespace}: {remedy}")


def _resource(body: Manifest, starting: list[WorkerStart]) -> Resource:
    status, autoscaling = body.get("status", {}), body["spec"].get("autoscaling")
    last_scale = status.get("lastScale")
    return Resource(
        namespace=body["metadata"]["namespace"],
        name=body["metadata"]["name"],
        ready_workers=status.get("readyReplicas", 0),
        desired_workers=body["spec"]["replicas"] if body["kind"] == GATEWAY_KIND else status.get("desiredReplicas", 0),
        min_workers=autoscaling.get("minReplicas", 1) if autoscaling else None,
        max_workers=autoscaling["maxReplicas"] if autoscaling else None,
        conditions=msgspec.convert(status.get("conditions", []), list[Condition]),
        last_scale=msgspec.convert(last_scale, Scaling) if last_scale else None,
        starting=starting,
        last_start=_last_start(status["lastStart"]) if "lastStart" in status else None,
    )


def _last_start(last: Manifest) -> WorkerStart:
    seconds = {each["name"]: each["seconds"] for each in last.get("phases", [])}
    return WorkerStart(last["pod"], StartReport(None, earlier_s=seconds))
