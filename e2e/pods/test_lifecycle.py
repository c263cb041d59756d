"""Rollouts, drains, slow loads and failures, with simulated workers on advertised GPUs."""

import json
import time
from functools import partial

import httpx
import pytest

from e2e.harness.api import samples, stream_chat, total, user
from e2e.harness.docs import documented
from e2e.harness.host import ROOT, wait_until
from e2e.harness.kubectl import llm_deployment
from e2e.pods import SIM, steady_load
from warmroute.engines.sim.model import built_in_card

pytestmark = pytest.mark.heavy

WORKERS = "app.kubernetes.io/component=worker"
BAD_MOUNT = {
    "volumes": [{"name": "extra", "configMap": {"name": "absent"}}],
    "containers": [{"name": "worker", "volumeMounts": [{"name": "extra", "mountPath": "/extra"}]}],
}
SLOW_ENGINE = """
import time
time.sleep(80)  # Longer than the liveness probe's patience.
async def generate(request):
    yield {"token_ids": list(b"warm")}
"""


def workers_of(url):
    return set(samples(url, "warmroute_kv_hit_rate"))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_new_image_rolls_out_with_no_spare_gpu_and_fails_no_request(own_cluster, namespace, serve, workers):
    cluster = own_cluster
    cluster.control("gpu", str(workers))
    url = serve("sim", **SIM | {"replicas": workers, "worker": {"gpus": 1}})
    old = workers_of(url)
    image = cluster.get("-n", namespace, "deployment/sim-worker")["spec"]["template"]["spec"]["containers"][0]["image"]

    with steady_load(url, clients=3):
        cluster.patch(namespace, "sim", worker={"image": image.replace("frontend", "worker")})
        wait_until(lambda: len(workers_of(url) - old) == workers, "the new workers", 120)
        cluster.kubectl("wait", "-n", namespace, "--for=condition=Progressing=False", "llmd/sim", "--timeout=2m")


def test_losing_a_worker_pod_and_rolling_both_deployments_fails_no_request(cluster, namespace, serve):
    url = serve("sim", **SIM, replicas=2)

    with steady_load(url, clients=4):
        for haste in ([], ["--force", "--grace-period=0"]):
            old, (pod, *_) = workers_of(url), cluster.names("-n", namespace, "pods", "-l", WORKERS)
            cluster.kubectl("delete", "-n", namespace, pod, *haste)
            wait_until(lambda: workers_of(url) - old, "its replacement", 120)  # noqa: B023
        cluster.kubectl("rollout", "restart", "-n", namespace, "deployment/sim-frontend", "deployment/sim-worker")
        for name in ("frontend", "worker"):
            cluster.kubectl("rollout", "status", "-n", namespace, f"deployment/sim-{name}")
        wait_until(lambda: len(cluster.names("-n", namespace, "pods")) == 3, "the old pods to go", 120)


def test_a_request_that_waits_for_a_worker_outlives_a_rollout_of_its_frontend(cluster, namespace, serve):
    url = serve("sim", **SIM, replicas=0)

    with steady_load(url):
        wait_until(lambda: total(url, "warmroute_queue_depth") == 1, "the request to wait")
        cluster.kubectl("rollout", "restart", "-n", namespace, "deployment/sim-frontend")
        cluster.kubectl("rollout", "status", "-n", namespace, "deployment/sim-frontend")
        # Past the pause before SIGTERM.
        time.sleep(6)
        cluster.kubectl("scale", "-n", namespace, "llmd/sim", "--replicas=1")


def test_a_request_that_waits_in_a_frontend_that_is_stopping_wakes_the_model(cluster, namespace, serve):
    url = serve("sim", **SIM, autoscaling={"minReplicas": 0, "maxReplicas": 1})
    (frontend,) = cluster.names("-n", namespace, "pods", "-l", "app.kubernetes.io/component=frontend")

    with httpx.Client(base_url=url, timeout=60) as client:
        # The connection stays with that pod.
        client.get("/v1/models")
        cluster.kubectl("delete", "-n", namespace, frontend, "--wait=false")
        time.sleep(1)

        assert client.post("/v1/completions", json={"prompt": "?", "max_tokens": 2}).status_code == 200


def test_three_workers_go_to_one_and_every_long_stream_completes(cluster, namespace, serve):
    url = serve("sim", **SIM, replicas=3, engineArgs=["--max-num-seqs=2", "--step-ms=50"])

    with steady_load(url, clients=6, tokens=160):
        wait_until(lambda: total(url, "warmroute_requests_in_flight") == 6, "two streams on each worker")
        cluster.kubectl("scale", "-n", namespace, "llmd/sim", "--replicas=1")
        wait_until(lambda: total(url, "warmroute_workers") == 1, "the drain to begin")

    assert total(url, "warmroute_stream_moves_total") == 0


def test_the_budget_spaces_evictions_out_but_does_not_block_a_drain_for_good(own_cluster, namespace, serve):
    cluster = own_cluster
    serve("sim", **SIM, replicas=2)
    cluster.kubectl("wait", "-n", namespace, "pdb/sim-worker", "--for=jsonpath={.status.disruptionsAllowed}=1")
    (node,) = cluster.names("nodes")
    pods = f"--pod-selector=warmroute.dev/deployment=sim,{WORKERS}"

    try:
        # There is no other node, so the first replacement stays pending.
        drained = cluster.kubectl("drain", node, pods, "--delete-emptydir-data", "--timeout=90s", check=False)
    finally:
        cluster.kubectl("uncordon", node)

    assert drained.returncode == 0, drained.stderr
    assert "would violate the pod's disruption budget" in drained.stderr


def test_a_slow_load_is_not_killed_and_meanwhile_an_idle_operator_writes_nothing(
    own_cluster, namespace, serve, connect
):
    def slow_status():
        return cluster.get("-n", namespace, "llmd/slow")["status"]

    cluster = own_cluster
    serve("idle", **SIM, autoscaling={"minReplicas": 0, "maxReplicas": 2})
    files = {"engine.py": SLOW_ENGINE, "tokenizer.json": built_in_card(100).tokenizer_json}
    cluster.apply(namespace, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "engine"}, "data": files})
    pod = {
        "volumes": [{"name": "engine", "configMap": {"name": "engine"}}],
        "containers": [{"name": "worker", "volumeMounts": [{"name": "engine", "mountPath": "/engine"}]}],
    }
    worker = {"gpus": 2, "podTemplate": {"spec": pod}}
    cluster.apply(namespace, llm_deployment("slow", model="/engine", engine="pytok:/engine/engine.py", worker=worker))
    cluster.kubectl("wait", "-n", namespace, "--for=jsonpath={.status.readyFrontends}=1", "llmd/slow", "--timeout=60s")
    # Each phase of a start is one write, and this one lasts.
    wait_until(lambda: slow_status().get("starting", {}).get("phase") == "load", lambda: str(slow_status()), 120)
    time.sleep(3)

    writes = cluster.operator_writes()
    time.sleep(60)

    assert writes
    assert cluster.operator_writes()[len(writes) :] == []
    assert [cluster.condition(namespace, "slow", kind)["status"] for kind in ("Ready", "Degraded")] == ["False"] * 2
    answer = httpx.post(f"{connect('slow', 1)}/v1/completions", json={"prompt": "?"}).json()
    assert answer["choices"][0]["text"] == "warm"
    (loaded,) = cluster.get("-n", namespace, "pods", "-l", WORKERS)["items"]
    assert loaded["status"]["containerStatuses"][0]["restartCount"] == 0
    shm = cluster.kubectl("exec", "-n", namespace, loaded["metadata"]["name"], "--", "df", "-m", "/dev/shm").split()
    assert (shm[-6], int(shm[-5]) > 64) == ("tmpfs", True)
    assert total(connect("idle", 0), "warmroute_workers") == 0


def test_the_engine_file_of_the_docs_runs_from_a_config_map(cluster, namespace, connect):
    for command in documented("engines.md", "kubectl"):
        cluster.kubectl(*command.replace("examples/", f"{ROOT}/examples/").split()[1:], "-n", namespace)

    assert stream_chat(connect("shouting", 1), "shouting", [user("good day")])[0] == "GOOD! DAY! "


def test_api_keys_follow_their_secret_and_show_nowhere(cluster, namespace, serve):
    def set_keys(keys):
        secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "stringData": {"token": keys}}
        cluster.apply(namespace, secret)

    def status(key):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.post(f"{url}/v1/completions", json={"prompt": "?"}, headers=headers).status_code

    set_keys("hunter1\nhunter2")
    spec = SIM | {"apiKeySecret": {"name": "keys"}, "hubTokenSecret": {"name": "keys"}}
    url = serve("sim", **spec, replicas=1)

    assert [status(key) for key in ("hunter1", "hunter2", "hunter3")] == [200, 200, 401]
    assert httpx.get(f"{url}/metrics").status_code == 401
    assert [port["name"] for port in cluster.get("-n", namespace, "service/sim")["spec"]["ports"]] == ["http"]

    set_keys("hunter2\nhunter3")
    # The kubelet would look at the Secret again within a minute or so. A change to the pod makes it look now.
    cluster.kubectl("annotate", "-n", namespace, "pods", "--all", "keys=changed")

    wait_until(lambda: status("hunter1") == 401, "the removed key to be refused", 120)
    assert [status(key) for key in ("hunter2", "hunter3")] == [200, 200]
    logs = cluster.kubectl("logs", "-n", namespace, "-l", "warmroute.dev/deployment")
    assert "hunter" not in logs + json.dumps(cluster.get("-n", namespace, "llmd,deployments,pods,events"))


def test_the_status_names_why_workers_do_not_start(cluster, namespace):
    """They all wait side by side."""
    cases = [
        ({"model": "/models/absent"}, "ModelUnavailable", "the model folder /models/absent does not exist"),
        ({"engineArgs": ["--block-size=none"]}, "Crashed", "'none' is not a whole number"),
        ({"worker": {"gpus": 999}}, "Unschedulable", "Insufficient nvidia.com/gpu"),
        ({"worker": {"gpus": 0, "image": "localhost/absent:1"}}, "ImagePull", "localhost/absent:1"),
        ({"worker": {"gpus": 0, "resources": {"limits": {"memory": "32Mi"}}}}, "OutOfMemory", "raise its memory limit"),
        ({"hubTokenSecret": {"name": "absent"}}, "CannotStart", 'secret "absent" not found'),
        ({"apiKeySecret": {"name": "absent"}}, "CannotStart", "secrets/absent/token"),
        ({"worker": {"gpus": 0, "podTemplate": {"spec": BAD_MOUNT}}}, "CannotStart", 'configmap "absent" not found'),
    ]
    for number, (spec, *_) in enumerate(cases):
        # The node has too few cores for the default requests of so many.
        small = {"resources": {"requests": {"cpu": "10m"}}}
        spec = spec | {"worker": small | spec.get("worker", SIM["worker"]), "frontend": small}
        cluster.apply(namespace, llm_deployment(f"broken-{number}", **SIM | spec))

    for number, (_, reason, words) in enumerate(cases):
        condition = partial(cluster.condition, namespace, f"broken-{number}")
        wait_until(lambda: condition("Degraded").get("reason") == reason, lambda: str(condition("Degraded")), 120)  # noqa: B023
        assert (condition("Ready")["status"], words in condition("Ready")["message"]) == ("False", True)
