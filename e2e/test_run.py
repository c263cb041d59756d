"""`warmroute run`, alone and as a pool around a real etcd."""

import signal
from contextlib import suppress

import httpx
import openai
import pytest

from e2e.harness.api import client, samples, stream_chat, total, user
from e2e.harness.host import wait_until
from warmroute.engines.sim.model import built_in_card


@pytest.fixture
def start(processes, etcd):
    def start(*arguments):
        return processes.warmroute("run", *arguments, f"--etcd={etcd.url}", env={"WARMROUTE_POOL_KEY": "secret"})

    return start


def test_one_process_serves_an_engine_and_drains_on_sigterm(processes):
    server = processes.warmroute("run", "out=sim", "--http-port=0", env={"HF_HUB_OFFLINE": 1})
    chunks = client(server.url()).completions.create(model="sim", prompt="hello", max_tokens=100, stream=True)

    server.popen.send_signal(signal.SIGTERM)

    assert len("".join(chunk.choices[0].text for chunk in chunks).split()) == 100
    assert (server.popen.wait(30), server.stdout) == (0, "")


def test_a_pool_started_before_its_etcd_says_so_once_and_then_serves(start, etcd):
    frontend = start("in=http", "out=dyn://chat", "--http-port=0")
    workers = [start("in=dyn://chat", "out=sim", "--name=tiny") for _ in range(2)]
    for process in (frontend, *workers):
        process.wait_for(f"cannot reach etcd at {etcd.url} .*start it or correct --etcd; retrying")

    etcd.start()

    url = frontend.url()
    wait_until(lambda: total(url, "warmroute_workers") == 2, "both workers")
    assert len(etcd.keys()) == 4
    stream_chat(url, "tiny", [user("x" * 200)], max_tokens=2)
    _, _, chosen = stream_chat(url, "tiny", [user("x" * 200)], max_tokens=2)
    rates = samples(url, "warmroute_kv_hit_rate")
    assert rates[chosen] > 0.4
    assert (
        samples(workers[0].url(), "warmroute_kv_hit_rate") | samples(workers[1].url(), "warmroute_kv_hit_rate") == rates
    )
    assert total(url, "warmroute_queue_depth") == total(workers[0].url(), "warmroute_queue_depth") == 0
    assert [process.stderr.count("cannot reach") for process in (frontend, *workers)] == [1, 1, 1]


def test_a_worker_deregisters_on_sigterm_and_finishes_its_stream(start, etcd):
    etcd.start()
    url = start("in=http", "out=dyn://chat", "--http-port=0", "--name=sim").url()
    assert httpx.get(f"{url}/ready").status_code == 200
    worker = start("in=dyn://chat", "out=sim")
    chunks = client(url).completions.create(model="sim", prompt="hello", max_tokens=300, stream=True)

    worker.popen.send_signal(signal.SIGTERM)

    wait_until(lambda: not etcd.keys(), "the keys to go", timeout_s=5)
    assert len("".join(chunk.choices[0].text for chunk in chunks).split()) == 300
    assert (worker.popen.wait(30), total(url, "warmroute_stream_moves_total")) == (0, 0)


def test_a_frozen_workers_stream_moves_long_before_its_lease_ends(start, etcd):
    etcd.start()
    frontend = start("in=http", "out=dyn://chat", "--http-port=0", "--name=sim")
    frozen = start("in=dyn://chat", "out=sim")
    frozen_id = frozen.wait_for(r"as worker (\S+)")[1]
    completions, request = client(frontend.url()).completions, {"model": "sim", "prompt": "hello", "max_tokens": 200}
    chunks = completions.create(**request, stream=True)

    frozen.popen.send_signal(signal.SIGSTOP)
    start("in=dyn://chat", "out=sim")

    frontend.wait_for("has been silent for 4 s: moving its 1 streams")
    assert frozen_id in " ".join(etcd.keys())
    assert "".join(chunk.choices[0].text for chunk in chunks) == completions.create(**request).choices[0].text


def test_a_frontend_turns_unready_and_ends_a_stream_that_outlasts_its_drain_with_an_error(processes):
    server = processes.warmroute("run", "out=sim", "--http-port=0", "--drain-timeout=3")
    chunks = client(server.url()).completions.create(model="sim", prompt="hello", max_tokens=100_000, stream=True)

    server.popen.send_signal(signal.SIGTERM)

    wait_until(lambda: httpx.get(f"{server.url()}/ready").status_code == 503, "it to turn unready")
    with pytest.raises(openai.APIError, match="the server is stopping"):
        list(chunks)
    assert server.popen.wait(30) == 0
    assert "got SIGTERM: giving 1 open requests 3 s to finish" in server.stderr
    assert "stopping, which cuts off 1 requests" in server.stderr


STUCK_ENGINES = {
    "blocks the event loop": "time.sleep(1000)",
    "will not be cancelled": "while True:\n        with suppress(BaseException): await asyncio.sleep(1000)",
    "waits for a thread": "await asyncio.to_thread(time.sleep, 1000)",
}


@pytest.mark.parametrize("line", STUCK_ENGINES.values(), ids=STUCK_ENGINES)
def test_a_stuck_engine_ends_its_process_however_it_is_stuck(processes, tmp_path, line):
    (tmp_path / "tokenizer.json").write_text(built_in_card(100).tokenizer_json)
    source = (
        f"import asyncio, time\nfrom contextlib import suppress\nasync def generate(request):\n    {line}\n    yield"
    )
    (tmp_path / "engine.py").write_text(source)
    flags = (f"--model={tmp_path}", "--http-port=0", "--stuck-timeout=1")
    server = processes.warmroute("run", f"out=pytok:{tmp_path / 'engine.py'}", *flags)

    with suppress(httpx.RemoteProtocolError):
        assert httpx.post(f"{server.url()}/v1/completions", json={"prompt": "?"}, timeout=30).status_code == 503

    assert server.popen.wait(30) == 1
    assert "ERROR the engine has" in server.stderr
