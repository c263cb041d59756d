"""Workers that explain their start while their engine loads, and share one download."""

import hashlib
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from e2e.harness.etcd import Etcd
from e2e.harness.host import free_port, wait_until
from warmroute.protocol.starts import START_PATH

COMMIT, WEIGHTS = "c" * 40, bytes(24 << 20)
DIGEST = hashlib.sha256(WEIGHTS).hexdigest()
ENGINE = """
from warmroute.engines.model_files import fetch_model
fetch_model("org/model", None, weights=True)
async def generate(request):
    yield "warm"
"""


class Hub(BaseHTTPRequestHandler):
    """Has one model of one file, and sends its last part only when the test says so."""

    def do_HEAD(self):
        self.server.asked += 1
        self._begin(len(WEIGHTS))

    def do_GET(self):
        if "/resolve/" in self.path:
            self.server.downloads += 1
            self._begin(len(WEIGHTS))
            self.wfile.write(WEIGHTS[: 12 << 20])
            self.server.may_finish.wait()
            self.wfile.write(WEIGHTS[12 << 20 :])
            return
        lfs = {"oid": DIGEST, "size": len(WEIGHTS), "pointerSize": 1}
        tree = [{"type": "file", "path": "model.safetensors", "size": len(WEIGHTS), "oid": "0" * 40, "lfs": lfs}]
        body = json.dumps(tree if "/tree/" in self.path else {"id": "org/model", "sha": COMMIT}).encode()
        self._begin(len(body))
        self.wfile.write(body)

    def _begin(self, size):
        self.send_response(200)
        for name, value in {"Content-Length": size, "ETag": f'"{DIGEST}"', "X-Repo-Commit": COMMIT}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.downloads, server.may_finish = 0, 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield server
        server.may_finish.set()
        server.shutdown()


def test_a_worker_shows_its_download_while_it_loads_and_another_on_its_volume_shares_it(
    tools, processes, tmp_path, hub
):
    (engine := tmp_path / "engine.py").write_text(ENGINE)
    env = {"WARMROUTE_POOL_KEY": "key", "HF_HUB_CACHE": tmp_path / "hub", "HF_HUB_OFFLINE": 0}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_DOWNLOAD_TIMEOUT": 300, "HF_TOKEN": "none"}
    etcd, port = Etcd(tools, processes, tmp_path).start(), free_port()
    flags = (f"--etcd={etcd.url}", f"--admin-port={port}", "--name=m")
    worker = processes.warmroute("run", "in=dyn://pool", f"out=pystr:{engine}", *flags, env=env)

    def get(path):
        return httpx.get(f"http://127.0.0.1:{port}{path}", timeout=60)

    worker.wait_for(r"starting: download for \d+ s, [\d.]+ of 25.2 MB \(\d+%\), after init \d+ s, load \d+ s")
    other = processes.start(sys.executable, engine, env=env)
    assert get(START_PATH).json()["download"]["total_bytes"] == len(WEIGHTS)
    assert [get(path).status_code for path in ("/health", "/ready")] == [503, 503]
    assert 'warmroute_start_seconds{model="m",phase="download"}' in get("/metrics").text
    wait_until(lambda: hub.asked == 2, "the other to ask for the file", 60)
    hub.may_finish.set()

    worker.url()
    worker.wait_for(r"started in \d+ s: init \d+ s, download \d+ s, load \d+ s, warm-up \d+ s")
    assert [get(path).status_code for path in ("/health", "/ready")] == [200, 200]
    assert get(START_PATH).json()["phase"] is None
    assert (other.popen.wait(60), hub.downloads) == (0, 1)
