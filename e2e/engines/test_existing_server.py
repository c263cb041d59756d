"""`out=http://HOST:PORT` on a real `vllm serve`, by the commands that the docs give. The last test ends the server."""

import shlex
import socket
import sys
import tempfile

import httpx
import openai
import pytest

from e2e.engines.comparing import ask, post, roughly
from e2e.engines.requests import COUNT, PLAIN, REFUSED, STORY, VLLM_ONLY
from e2e.harness.api import client, total
from e2e.harness.docs import documented
from e2e.harness.engines import ENGINE_ENV, VLLM_ARGS, VLLM_LOCAL_ENV
from e2e.harness.host import ROOT, free_port, wait_until
from e2e.harness.processes import Processes

pytestmark = pytest.mark.heavy

PAGE = "existing-server.md"
OLD_PREFIX = STORY[:400]
LONG = {"model": "m", **COUNT, "temperature": 0, "stream": True, "extra_body": {"ignore_eos": True}}
ALIKE = {
    name: (PLAIN | VLLM_ONLY)[name]
    for name in (
        "an answer that ends by itself",
        "digits and spaces",
        "a stream with a stop string",
        "sampled top logprobs, streamed",
        "prompt_logprobs",
        "a regex",
        "a named tool, streamed",
    )
}


def run_documented(processes, words, server_url, *flags):
    (command,) = documented(PAGE, words)
    arguments = shlex.split(command.replace("http://127.0.0.1:8000", server_url))[1:]
    return processes.warmroute(*arguments, "--http-port=0", *flags, env={"HF_HUB_OFFLINE": 1})


class Fleet:
    """The server, and a process that was started before it and serves it."""

    def __init__(self, processes, python, model_folder):
        self.port = free_port()
        self.server_url = f"http://127.0.0.1:{self.port}"
        self.ours = run_documented(processes, "in=http out=http", self.server_url)
        (command,) = documented(PAGE, "vllm serve")
        self._sockets = tempfile.TemporaryDirectory()
        command = command.replace("/run/vllm", self._sockets.name)
        self.server = processes.start(
            python.with_name("vllm"),
            *(model_folder if word == "MODEL" else word for word in shlex.split(command)[1:]),
            *(f"--port={self.port}", "--host=127.0.0.1", "--served-model-name=m", "--dtype=float32", *VLLM_ARGS),
            *("--enable-auto-tool-choice", "--tool-call-parser=hermes"),
            env=ENGINE_ENV | VLLM_LOCAL_ENV,
        )
        self.server.wait_for("Application startup complete", 600)
        self.url = self.ours.url(120)


@pytest.fixture(scope="module")
def fleet(python, model_folder, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("p")) as processes:
        yield Fleet(processes, python, model_folder)


def predicted_and_measured(url, prompt, **fields):
    before = total(url, "warmroute_predicted_cached_tokens_total")
    usage = post(url, {"prompt": prompt, "max_tokens": 2, **fields}).json()["usage"]
    predicted = total(url, "warmroute_predicted_cached_tokens_total") - before
    return predicted, usage["prompt_tokens_details"]["cached_tokens"]


def server_streams(url):
    (worker,) = httpx.get(f"{url}/internal/v1/demand").json()["workers"]
    return worker["running"] + worker["waiting"]


def test_it_waits_for_the_server_and_finds_its_tokenizer_and_its_events(fleet):
    log = fleet.ours.stderr

    assert (log.count("waiting for the server"), log.count("following the server's KV events")) == (1, 1)
    assert "WARNING" not in log


def test_predicted_hits_are_the_measured_ones_even_of_what_others_cached(fleet):
    post(fleet.server_url, {"prompt": OLD_PREFIX, "max_tokens": 4})

    hits = [predicted_and_measured(fleet.url, OLD_PREFIX, **salt) for salt in ({}, *[{"cache_salt": "a"}] * 2)]

    assert hits == [(64, 64), (0, 0), (64, 64)]
    # Of the same prompt four times, which the server's own counters have.
    prompt_tokens = 4 * post(fleet.url, {"path": "/tokenize", "prompt": OLD_PREFIX}).json()["count"]
    wait_until(lambda: total(fleet.url, "warmroute_prompt_tokens_total") == prompt_tokens, "a scrape")
    assert total(fleet.url, "warmroute_kv_hit_rate") == pytest.approx(128 / prompt_tokens)


def test_a_late_worker_replays_the_events_or_else_learns_an_old_prefix(fleet, processes):
    (source,) = httpx.get(f"{fleet.server_url}/kv_event_sources").json().values()
    without_replay = ("--", f"--kv-events-endpoint={source['endpoint']}")
    started = [
        run_documented(processes, "in=http out=http", fleet.server_url, *flags) for flags in ((), without_replay)
    ]
    replaying, learning = (each.url() for each in started)

    assert predicted_and_measured(replaying, OLD_PREFIX) == (64, 64)
    assert predicted_and_measured(learning, OLD_PREFIX + " Then" * 40) == (0, 64)
    assert predicted_and_measured(learning, OLD_PREFIX + " Later") == (64, 64)


@pytest.mark.parametrize("fields", ALIKE.values(), ids=ALIKE)
def test_it_gives_the_servers_own_answer(fleet, fields):
    ours, theirs = ask([fleet.url, fleet.server_url], fields)

    assert ours == roughly(theirs)
    assert isinstance(theirs, dict)


@pytest.mark.parametrize("name", ["too many logprobs", "a broken regex", "an image for a text model"])
def test_what_the_server_refuses_stays_a_400(fleet, name):
    assert ask([fleet.url, fleet.server_url], REFUSED[name]) == [400, 400]


def test_other_clients_show_in_the_load_and_a_client_that_leaves_frees_the_server(fleet):
    streams = [client(url).completions.create(**LONG, max_tokens=2000) for url in (fleet.url, fleet.server_url)]

    wait_until(lambda: total(fleet.server_url, "vllm:num_requests_running") == 2, "both requests")
    wait_until(lambda: server_streams(fleet.url) == 2, "the other client's request")
    assert total(fleet.url, "warmroute_requests_in_flight") == 1

    for stream in streams:
        stream.close()
    wait_until(lambda: total(fleet.server_url, "vllm:num_requests_running") == 0, "the server to drop both")
    wait_until(lambda: server_streams(fleet.url) == 0, "an idle worker")


def test_a_stream_moves_off_a_server_that_is_cut_off(fleet, processes, etcd):
    """A relay makes a second server of the one."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        relay_url, handle = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        relay = processes.start(
            sys.executable, "-P", ROOT / "e2e/harness/relay.py", handle, "127.0.0.1", fleet.port, pass_fds=[handle]
        )
    in_pool = f"--etcd={etcd.start().url}"
    frontend = run_documented(processes, "out=dyn://", "", in_pool)
    first = run_documented(processes, "in=dyn://", relay_url, in_pool)
    expected = post(fleet.server_url, COUNT | {"max_tokens": 40}).json()["choices"][0]["text"]
    first.url()
    wait_until(lambda: total(frontend.url(), "warmroute_workers"), "the first worker")
    chunks = client(frontend.url()).completions.create(**LONG, max_tokens=40)
    opening = next(chunks)

    relay.kill()
    run_documented(processes, "in=dyn://", fleet.server_url, in_pool)

    assert "".join(chunk.choices[0].text for chunk in (opening, *chunks)) == expected
    assert (first.popen.wait(30), total(frontend.url(), "warmroute_stream_moves_total")) == (1, 1)


def test_a_killed_server_fails_its_last_stream_and_ends_the_process_in_one_line(fleet):
    chunks = client(fleet.url).completions.create(**LONG, max_tokens=2000)
    next(chunks)

    fleet.server.kill()

    with pytest.raises(openai.APIError) as failure:
        list(chunks)
    assert failure.value.code == "unavailable"
    assert fleet.ours.popen.wait(30) == 1
    assert f"the server at {fleet.server_url} is gone" in fleet.ours.stderr.splitlines()[-1]
    assert "Traceback" not in fleet.ours.stderr
