"""One level-triggered pass over a resource: observe, plan, apply, write the status."""

import logging
import secrets
from datetime import UTC, datetime

from warmroute.spec.files import Resource
from warmroute.spec.models import API_VERSION, KIND
from warmroute.spec.validation import SpecError, parse_spec
from warmroute_operator.cluster import ApiError, Cluster
from warmroute_operator.manifests.children import children
from warmroute_operator.manifests.metadata import OWNER_LABEL, Manifest
from warmroute_operator.manifests.pod import PodDefaults, deployment_name
from warmroute_operator.manifests.secret import pool_secret
from warmroute_operator.problems import Problem, find_problem
from warmroute_operator.status import Rollout, plan_status

_log = logging.getLogger(__name__)


async def reconcile(cluster: Cluster, defaults: PodDefaults, namespace: str, name: str) -> bool:
    """Returns whether to try again later, because what stands in the way will send no event when it goes."""
    body = await cluster.get(KIND, namespace, name)
    if body is None or "deletionTimestamp" in body["metadata"]:
        return False
    uid = body["metadata"]["uid"]
    try:
        obstacle = await _apply_children(cluster, defaults, Resource(name, namespace, uid, parse_spec(body["spec"])))
    except SpecError as error:
        obstacle = Problem("InvalidSpec", str(error))

    ours = f"{OWNER_LABEL}={name}"
    deployments = {
        deployment["metadata"]["name"]: deployment
        for deployment in await cluster.list("Deployment", namespace, labelSelector=ours)
        if _is_owned(deployment, uid)
    }
    problem = obstacle or find_problem(deployments.values(), await cluster.list("Pod", namespace, labelSelector=ours))
    status = plan_status(
        body,
        Rollout.of(deployments.get(deployment_name(name, "frontend"))),
        Rollout.of(deployments.get(deployment_name(name, "worker"))),
        problem,
        datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
    )
    if status != body.get("status"):
        # The UID keeps this status off a namesake that was created meanwhile.
        identity = {"name": name, "namespace": namespace, "uid": uid}
        await cluster.apply({"apiVersion": API_VERSION, "kind": KIND, "metadata": identity, "status": status}, "status")
        _log.info("%s/%s: %s", namespace, name, problem.message if problem else status["conditions"][0]["message"])
    return obstacle is not None


async def _apply_children(cluster: Cluster, defaults: PodDefaults, resource: Resource) -> Problem | None:
    wanted = children(resource, defaults)
    existing = [await cluster.get(child["kind"], resource.namespace, child["metadata"]["name"]) for child in wanted]
    for child in existing:
        if child and not _is_owned(child, resource.uid):
            taken = f"the {child['kind']} {child['metadata']['name']}"
            return Problem("NameTaken", f"{taken} belongs to something else: delete it, or rename this resource")
    try:
        # The operator may create Secrets and cannot read them, so it goes by whether it has been here before.
        if not all(existing):
            await cluster.create_if_absent(pool_secret(resource, secrets.token_hex(32)))
        for child in wanted:
            await cluster.apply(child)
    except ApiError as error:
        return Problem("ChildRefused", f"the API server refused a child of this resource: {error}")
    return None


def _is_owned(child: Manifest, uid: str) -> bool:
    return any(owner["uid"] == uid for owner in child["metadata"].get("ownerReferences", []))
