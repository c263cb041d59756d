"""`warmroute run`, alone and as a pool around a real etcd."""

import signal

import httpx
import pytest

from e2e.harness.api import client, samples, stream_chat, total, user
from e2e.harness.host import wait_until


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


def test_serving_goes_on_without_etcd_and_the_keys_return_to_an_empty_one(start, etcd):
    etcd.start()
    frontend, worker = start("in=http", "out=dyn://chat", "--http-port=0"), start("in=dyn://chat", "out=sim")
    url = frontend.url()
    wait_until(lambda: total(url, "warmroute_workers"), "the worker")
    keys = etcd.keys()

    etcd.kill()
    frontend.wait_for("cannot reach etcd")
    worker.wait_for("cannot reach etcd")
    assert stream_chat(url, "sim", [user("hello")], max_tokens=2)[0]

    etcd.start()
    start("in=dyn://chat", "out=sim")
    wait_until(lambda: set(keys) < set(etcd.keys()) and total(url, "warmroute_workers") == 2, "both workers")


def test_a_frozen_worker_loses_its_lease_and_its_stream_moves(start, etcd):
    etcd.start()
    url = start("in=http", "out=dyn://chat", "--http-port=0", "--name=sim").url()
    frozen = start("in=dyn://chat", "out=sim")
    request = {"model": "sim", "prompt": "hello", "max_tokens": 200}
    chunks = client(url).completions.create(**request, stream=True)

    frozen.popen.send_signal(signal.SIGSTOP)
    start("in=dyn://chat", "out=sim")

    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == client(url).completions.create(**request).choices[0].text
    assert (len(etcd.keys()), total(url, "warmroute_stream_moves_total")) == (2, 1)
