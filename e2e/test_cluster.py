"""The main job: built images, `helm install`, `kubectl apply`, and real pods."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from e2e.harness.api import client, samples, stream_chat, total, user
from e2e.harness.clusters import NamedCluster, OwnCluster
from e2e.harness.host import ROOT, run, wait_until
from e2e.harness.images import build_images
from e2e.harness.kubectl import llm_deployment

pytestmark = pytest.mark.heavy

SYSTEM = "warmroute-test"
SIM = {"model": "sim", "engine": "sim", "worker": {"gpus": 0}}


@pytest.fixture(scope="module")
def cluster(request, tools, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    with ExitStack() as cleanup:
        if kubeconfig := request.config.getoption("--kubeconfig"):
            cluster = NamedCluster(tools, kubeconfig, request.config.getoption("--registry"), folder)
        else:
            cluster = OwnCluster(tools)
            archives = build_images(tools, folder)
            cluster.control("up")
            cleanup.callback(cluster.control, "down")
            cluster.control("gpu", "2")
            for archive in archives:
                cluster.control("load", archive)
                archive.unlink()
        cluster.kubectl("create", "namespace", SYSTEM)
        cleanup.callback(cluster.kubectl, "delete", "namespace", SYSTEM, "--wait=false")
        cleanup.callback(cluster.helm, "uninstall", "warmroute", "-n", SYSTEM, "--ignore-not-found")
        cluster.kubectl("label", "namespace", SYSTEM, "pod-security.kubernetes.io/enforce=restricted")
        cluster.helm("install", "warmroute", ROOT / "charts/warmroute", "-n", SYSTEM, "--wait", *cluster.helm_values)
        yield cluster


@pytest.fixture
def namespace(cluster):
    name = f"warmroute-test-{secrets.token_hex(3)}"
    cluster.kubectl("create", "namespace", name)
    yield name
    # Shown if the test has failed.
    print(cluster.kubectl("describe", "-n", name, "llmd,pods"))
    print(cluster.kubectl("logs", "-n", name, "-l", "warmroute.dev/deployment", "--tail=60", check=False).stdout)
    print(cluster.kubectl("logs", "-n", SYSTEM, "deployment/warmroute-operator", "--tail=30"))
    cluster.kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def vllm_spec(request, cluster):
    return cluster.vllm_spec(request)


def serve(cluster, processes, namespace, name, **spec):
    """Applies a resource, waits as a user would, and returns the way to its Service."""
    cluster.apply(namespace, llm_deployment(name, **spec))
    cluster.kubectl("wait", "-n", namespace, "--for=condition=Ready", f"llmd/{name}", "--timeout=10m")
    url = cluster.forward(processes, namespace, name, 8080)

    def answers():
        try:
            return total(url, "warmroute_workers") == spec["replicas"]
        except httpx.TransportError:
            return False

    # kube-proxy learns of the pod a moment after it is ready.
    wait_until(answers, "the Service")
    return url


def test_two_vllm_workers_answer_through_the_kv_router(cluster, vllm_spec, namespace, processes, tools):
    url = serve(cluster, processes, namespace, "vllm", servedModelName="chat", replicas=2, **vllm_spec)
    resource = cluster.get("-n", namespace, "llmd", "vllm")
    assert resource["status"]["readyReplicas"] == 2
    assert [model.id for model in client(url).models.list()] == ["chat"]

    answer, _, _ = stream_chat(url, "chat", [user("What is the capital of France?")], temperature=0, max_tokens=12)
    assert "Paris" in answer

    etcd = cluster.forward(processes, SYSTEM, "warmroute-etcd", 2379)
    prefix = f"/warmroute/{resource['metadata']['uid']}/"

    def keys():
        return run(tools / "bin/etcdctl", f"--endpoints={etcd}", "get", "--prefix", "--keys-only", prefix).split()

    workers = set(samples(url, "warmroute_kv_hit_rate"))
    assert len(workers) == 2
    assert set(keys()) == {f"{prefix}{kind}/worker/generate/{w}" for kind in ("models", "services") for w in workers}

    # Two conversations that share no block, so that each worker gets one and the second turns cannot be luck.
    conversations = []
    for topic in ("lighthouses", "glaciers"):
        notes = " ".join(f"Note {n} says that {topic} are {n * 7} years old." for n in range(30))
        messages = [{"role": "system", "content": notes}, user("What are the notes about?")]
        answer, usage, worker = stream_chat(url, "chat", messages, temperature=0, max_tokens=8)
        assert usage.prompt_tokens_details.cached_tokens == 0
        conversations.append(([*messages, {"role": "assistant", "content": answer}], usage.prompt_tokens, worker))
    assert {worker for _, _, worker in conversations} == workers

    for messages, first_turn_tokens, first_worker in reversed(conversations):
        rate_before = samples(url, "warmroute_kv_hit_rate")[first_worker]
        _, usage, worker = stream_chat(url, "chat", [*messages, user("And note 3?")], temperature=0, max_tokens=8)
        assert worker == first_worker
        assert usage.prompt_tokens_details.cached_tokens > first_turn_tokens - 32
        assert samples(url, "warmroute_kv_hit_rate")[worker] > rate_before
    # The prediction comes from vLLM's KV events, and the count from vLLM itself.
    assert samples(url, "warmroute_predicted_cached_tokens_total") == samples(url, "warmroute_cached_tokens_total")

    cluster.kubectl("delete", "-n", namespace, "llmd", "vllm")
    kinds = "pods,deployments,services,secrets"
    wait_until(lambda: not cluster.names("-n", namespace, kinds), "the children to go", 120)
    assert keys() == []


def test_scaling_a_rollout_and_a_new_etcd_fail_no_request(cluster, namespace, processes):
    cluster.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    url = serve(cluster, processes, namespace, "sim", replicas=1, **SIM)
    expected, _, first_worker = stream_chat(url, "sim", [user("hello")], max_tokens=200)
    answers, is_done = [], False

    def keep_asking():
        while not is_done:
            answers.append(stream_chat(url, "sim", [user("hello")], max_tokens=200)[0])

    with ThreadPoolExecutor() as pool:
        asking = pool.submit(keep_asking)
        try:
            cluster.kubectl("delete", "pod", "-n", SYSTEM, "-l", "app.kubernetes.io/component=etcd")
            cluster.kubectl("scale", "-n", namespace, "llmd/sim", "--replicas=2")
            wait_until(lambda: total(url, "warmroute_workers") == 2, "the second worker", 120)
            old_workers = set(samples(url, "warmroute_kv_hit_rate"))
            assert first_worker in old_workers

            patch = '{"spec": {"engineArgs": ["--block-size", 32]}}'
            cluster.kubectl("patch", "-n", namespace, "llmd/sim", "--type=merge", "-p", patch)
            wait_until(lambda: len(set(samples(url, "warmroute_kv_hit_rate")) - old_workers) == 2, "new workers", 120)
            cluster.kubectl("wait", "-n", namespace, "--for=condition=Progressing=False", "llmd/sim", "--timeout=2m")
        finally:
            is_done = True
        asking.result()
    assert set(answers) == {expected}


@pytest.mark.parametrize(
    ("spec", "reason", "words"),
    [
        ({"model": "/models/absent"}, "Crashed", "the model folder /models/absent does not exist"),
        ({"worker": {"gpus": 999}}, "Unschedulable", "nvidia.com/gpu"),
        ({"worker": {"gpus": 0, "image": "localhost/absent:1"}}, "ImagePull", "localhost/absent:1"),
    ],
)
def test_the_status_names_why_workers_do_not_start(cluster, namespace, spec, reason, words):
    cluster.apply(namespace, llm_deployment("broken", **SIM | spec))

    wait_until(lambda: cluster.condition(namespace, "broken", "Degraded").get("reason") == reason, reason, 90)

    ready = cluster.condition(namespace, "broken", "Ready")
    assert ready["status"] == "False"
    assert words in ready["message"]
