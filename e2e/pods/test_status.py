"""`warmroute status` for a resource whose pods run."""

import json
import re
import sys

import pytest

from e2e.harness.host import run, wait_until
from e2e.harness.processes import clean_environment
from e2e.observing.page import commands
from e2e.pods import SIM, steady_load

pytestmark = pytest.mark.heavy


def test_it_merges_two_frontends_and_gives_the_autoscalers_reason(cluster, namespace, serve):
    def status(*flags):
        (documented,) = commands("warmroute status sim", {"team": namespace})
        command = (*cluster.prefix, sys.executable, "-P", "-m", "warmroute", *documented, *flags)
        return run(*command, env=clean_environment(cluster.env))

    def reading_with_all_requests():
        reading = json.loads(status("--json"))
        (model,) = reading["models"]
        loads = [worker["running"] + worker["waiting"] for worker in model["workers"]]
        # Two frontends can both fill the same free slot, so only the sum is known.
        return reading if len(loads) == 2 and model["queued"] + sum(loads) == 12 else None

    autoscaling = {"minReplicas": 0, "maxReplicas": 2, "targetQueueDepth": 1}
    spec = {"engineArgs": ["--max-num-seqs=2", "--step-ms=20"], "autoscaling": autoscaling, "frontend": {"replicas": 2}}
    url = serve("sim", **SIM | spec)
    assert "Model sim: 0 queued, no worker is connected" in status()

    with steady_load(url, clients=12, tokens=150):
        reading = wait_until(reading_with_all_requests, status, 180)
        text = status()

    assert [frontend["error"] for frontend in reading["frontends"]] == [None, None]
    assert reading["resource"]["last_scale"] == cluster.get("-n", namespace, "llmd/sim")["status"]["lastScale"]
    assert re.search(r"Last scaled  1 to 2, \d+ (s|min) ago: \d+ queued, \d+ running on 1 ready", text)
    assert len(re.findall(r"^sim-worker-\S+ +serving ", text, re.M)) == 2
