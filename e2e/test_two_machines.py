"""A pool across two network namespaces, which stand for two machines and reach nothing else."""

import json
import os
import sys
from pathlib import Path

import pytest

from e2e.harness.host import ROOT, require, require_programs, run, wait_until

pytestmark = pytest.mark.heavy

# Set aside for documentation, and known only inside the two namespaces.
FRONT, BACK = "192.0.2.1", "192.0.2.2"
ASK = """
import json, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "far away"}], "model": "test"}).encode()
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sys.argv[1], body).read().decode())
"""


@pytest.fixture
def machines(processes):
    """For each address, the words that run a command there."""
    require(os.geteuid() == 0, "making network namespaces needs root")
    require_programs("ip", "nsenter", "unshare")
    pids = [processes.start("unshare", "--net", "sleep", "infinity").popen.pid for _ in range(2)]
    wait_until(lambda: all(Path(f"/proc/{pid}/comm").read_text() == "sleep\n" for pid in pids), "the namespaces")
    inside = {
        address: ("nsenter", f"--target={pid}", "--net") for address, pid in zip((FRONT, BACK), pids, strict=True)
    }
    run(*inside[FRONT], "ip", "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", str(pids[1]))
    for address, there in inside.items():
        run(*there, "ip", "address", "add", f"{address}/24", "dev", "wire")
        for device in ("lo", "wire"):
            run(*there, "ip", "link", "set", device, "up")
    return inside


@pytest.mark.parametrize("order", [(FRONT, BACK), (BACK, FRONT)], ids=["frontend first", "worker first"])
def test_a_frontend_and_a_worker_find_each_other_in_either_order(machines, processes, tools, tmp_path, order):
    etcd = f"http://{FRONT}:2379"
    urls = (f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}")
    processes.start(*machines[FRONT], tools / "bin/etcd", f"--data-dir={tmp_path / 'etcd'}", *urls)
    wirings = {
        FRONT: ("in=http", "out=dyn://test"),
        BACK: ("in=dyn://test", f"out=pystr:{ROOT / 'examples/shouting_engine.py'}", "--name=test"),
    }

    started = {}
    for address in order:
        command = (sys.executable, "-m", "warmroute", "run", *wirings[address], f"--etcd={etcd}", "--host=0.0.0.0")
        started[address] = processes.start(*machines[address], *command, env={"WARMROUTE_POOL_KEY": "secret"})
        started[address].url()
    started[FRONT].wait_for("joined test")

    answer = json.loads(run(*machines[BACK], sys.executable, "-c", ASK, f"http://{FRONT}:8080/v1/chat/completions"))
    assert answer["choices"][0]["message"]["content"] == "FAR! AWAY! "
