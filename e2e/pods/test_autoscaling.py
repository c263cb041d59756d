"""The autoscaler, with real pods."""

import re

import httpx
import pytest

from e2e.harness.api import client, samples, total
from e2e.harness.host import wait_until
from e2e.pods import SIM, ask, steady_load

pytestmark = pytest.mark.heavy


def test_from_zero_to_three_workers_and_back_with_no_failed_request(own_cluster, namespace, serve):
    cluster = own_cluster
    cluster.control("gpu", "3")
    autoscaling = {"minReplicas": 0, "maxReplicas": 3, "targetQueueDepth": 1}
    autoscaling |= {"scaleDownDelaySeconds": 8, "scaleToZeroDelaySeconds": 3}
    spec = {"worker": {"gpus": 1}, "engineArgs": ["--max-num-seqs=4", "--step-ms=20"], "autoscaling": autoscaling}
    url = serve("sim", **SIM | spec)
    assert cluster.condition(namespace, "sim", "Ready")["reason"] == "ScaledToZero"
    assert [model.id for model in client(url).models.list()] == ["sim"]

    with steady_load(url, clients=20, tokens=60):
        wait_until(lambda: total(url, "warmroute_workers") == 3, "three workers", 180)
        wait_until(lambda: all(samples(url, "warmroute_prompt_tokens_total").values()), "each to get its share")

    # One long stream, on a worker that must be the last to go.
    body = {"prompt": "on and on", "max_tokens": 100_000, "stream": True}
    with httpx.stream("POST", f"{url}/v1/completions", json=body) as busy:
        wait_until(lambda: len(samples(url, "warmroute_kv_hit_rate")) == 1, "one worker", 60)
        assert list(samples(url, "warmroute_kv_hit_rate")) == [busy.headers["x-warmroute-worker"]]
        assert total(url, "warmroute_workers") == 1

    workers = ("-n", namespace, "pods", "-l", "app.kubernetes.io/component=worker")
    wait_until(lambda: not cluster.names(*workers), "zero workers", 60)
    events = cluster.get("-n", namespace, "events", "--field-selector=reason=Scaled")["items"]
    events.sort(key=lambda event: int(event["metadata"]["resourceVersion"]))
    assert re.match(r"0 to 1 workers: [1-9]\d* queued, 0 running", events[0]["message"])
    assert events[-1]["message"].startswith("1 to 0 workers: 0 queued")
    assert len(ask(url, 5).split()) == 5
