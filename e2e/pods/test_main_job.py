"""The main job: built images, `helm install`, `kubectl apply`, and real pods."""

import pytest

from e2e.harness.api import client, samples, stream_chat, user
from e2e.harness.host import run, wait_until
from e2e.pods import SYSTEM

pytestmark = pytest.mark.heavy


@pytest.fixture
def vllm_spec(request, cluster):
    return cluster.vllm_spec(request)


def test_two_vllm_workers_answer_through_the_kv_router(cluster, vllm_spec, namespace, serve, processes, tools):
    """The resource is named vllm, whose Service would give the pods a VLLM_PORT."""
    url = serve("vllm", servedModelName="chat", replicas=2, **vllm_spec)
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
