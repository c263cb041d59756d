"""What a user can fix gets one line with the cause and the remedy."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from e2e.harness.host import ROOT, free_port
from e2e.harness.kubectl import llm_deployment


@pytest.fixture
def error_of(processes, tmp_path):
    def error_of(*arguments, **env):
        process = processes.warmroute(*arguments, env={"WARMROUTE_HTTP_PORT": 0, **env}, cwd=tmp_path)
        assert process.popen.wait(60) in (1, 2), process.stderr
        *progress, line = process.stderr.splitlines()
        assert [
            text for text in progress if not (text.startswith("Starting a frontend") or " starting: " in text)
        ] == []
        assert (line.startswith("error: "), process.stdout) == (True, "")
        return line

    return error_of


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required: COMMAND"),
        ("up absent.yaml", "absent.yaml: No such file or directory: give the path"),
        ("render .", "Is a directory"),
        ("up a.yaml --http-prot 1", "did you mean --http-port?"),
        ("run out=sim --enforce-eager", "put it after --"),
        ("run out=sim --http-port 99999", "not a port"),
        ("run out=sim --router best", "not one of kv, round-robin"),
        ("run out=tgi", "use one of auto, vllm"),
        ("run in=dyn://a out=dyn://b", "both pools"),
        ("run out=dyn://a/b", "is not a pool"),
        ("run out=dyn://a --etcd http://a:port", "write http://HOST:PORT"),
        ("run out=dyn://a --etcd http://me:secret@a", "use --etcd-credentials"),
        ("run out=dyn://a --etcd-credentials absent", "absent has no etcd credentials"),
        ("run out=vllm --model m", "not installed: run pip install '.[vllm]'"),
        ("run out=pytok:absent.py --model m", "does not exist"),
        (f"run out=pytok:{ROOT}/examples/reverse_engine.py", "needs a model: add --model"),
        ("run out=sim --model ./absent", "the model folder ./absent does not exist"),
        ("run out=sim --model .", "has no tokenizer.json"),
        ("run out=sim --model a/b/c", "neither a folder nor a hub id"),
        ("run out=sim --model ./\x1b[2J", "./\\x1b[2J does not exist"),
        ("operator", "found no cluster"),
    ],
)
def test_a_bad_argument(error_of, arguments, words):
    assert words in error_of(*arguments.split())


def test_a_bad_variable(error_of):
    assert "'eighty' is not a port" in error_of("run", "out=sim", WARMROUTE_HTTP_PORT="eighty")


@pytest.mark.parametrize("command", [("run", "out=sim"), ("up", ROOT / "examples/sim.yaml")])
def test_a_busy_port(error_of, command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = error_of(*command, f"--http-port={port}")

    assert line == f"error: port {port} is in use: stop what holds it, or choose another with --http-port"


def test_a_failure_that_every_worker_has_is_shown_once(error_of, tmp_path):
    resource = llm_deployment("a", model="sim", engine="sim", replicas=2, engineArgs=["--block-size=none"])
    (tmp_path / "a.json").write_text(json.dumps(resource))

    assert "--block-size: 'none' is not a whole number" in error_of("up", "a.json")


class _EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404)
        self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_model_that_the_hub_does_not_have(error_of, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), _EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        line = error_of("run", "out=sim", "--model=org/mispelt", HF_ENDPOINT=address, HF_HOME=tmp_path)
        hub.shutdown()

    assert "org/mispelt is not a folder, and the hub does not offer it (HTTP 404): check the spelling" in line


def test_a_hub_that_cannot_be_reached(error_of, tmp_path):
    address = f"http://127.0.0.1:{free_port()}"

    assert "the hub cannot be reached" in error_of(
        "run", "out=sim", "--model=a/b", HF_ENDPOINT=address, HF_HOME=tmp_path
    )
