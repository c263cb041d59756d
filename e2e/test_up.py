"""`warmroute up`, as real processes."""

import json
import shlex
import signal

import httpx
import pytest

from e2e.harness.api import samples, stream_chat, total, user
from e2e.harness.host import ROOT, wait_until
from e2e.harness.kubectl import llm_deployment
from e2e.harness.processes import survivors

EXAMPLE = ROOT / "examples/sim.yaml"


def test_the_printed_curl_is_answered_and_a_conversation_keeps_its_worker(processes, tmp_path):
    name = "it's $(a) model"
    spec = {"model": "sim", "engine": "sim", "servedModelName": name, "replicas": 2, "worker": {"image": "unused"}}
    (tmp_path / "chat.json").write_text(json.dumps(llm_deployment("chat", **spec)))
    up = processes.warmroute("up", tmp_path / "chat.json", env={"WARMROUTE_HTTP_PORT": 0})
    url = up.url()
    assert total(url, "warmroute_workers") == 2

    _, address, *_, body = shlex.split(up.wait_for("curl .*\n")[0])
    assert httpx.post(address, content=body).json()["model"] == name
    assert up.stdout.startswith("curl ")
    assert "Ignoring what only a cluster has: worker.image" in up.stderr

    messages = [user("a long question " * 20)]
    answer, _, first_worker = stream_chat(url, name, messages)
    _, usage, worker = stream_chat(url, name, [*messages, {"role": "assistant", "content": answer}, user("why?")])
    assert worker == first_worker
    assert usage.prompt_tokens_details.cached_tokens > 200


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_process_is_left_however_it_ends(processes, number):
    up = processes.warmroute("up", EXAMPLE, "--http-port=0")
    body = {"prompt": "on and on", "max_tokens": 100_000, "stream": True}
    with httpx.stream("POST", f"{up.url()}/v1/completions", json=body):
        children = up.descendants()
        assert len(children) == 3

        status = up.end(number)

    if number == signal.SIGKILL:
        wait_until(lambda: not survivors(children), "the children to notice")
    else:
        assert (status, survivors(children)) == (0, [])
    assert "Traceback" not in up.stderr


def test_ctrl_c_during_the_start_leaves_no_process(processes):
    up = processes.warmroute("up", EXAMPLE, "--http-port=0")
    children = wait_until(lambda: len(up.descendants()) == 3 and up.descendants(), "the children")

    up.end(signal.SIGINT)

    assert survivors(children) == []
    assert "Traceback" not in up.stderr


def test_a_killed_worker_loses_no_stream_and_is_replaced(processes):
    up = processes.warmroute("up", EXAMPLE, "--http-port=0")
    url, body = up.url(), {"prompt": "tell me", "max_tokens": 200}
    expected = httpx.post(f"{url}/v1/completions", json=body).json()["choices"][0]["text"]
    before = set(samples(url, "warmroute_kv_hit_rate"))

    with httpx.stream("POST", f"{url}/v1/completions", json=body | {"stream": True}, timeout=60) as response:
        for process in up.descendants():
            if "out=sim" in process.cmdline():
                process.kill()
        *events, last = [line.removeprefix("data: ") for line in response.iter_lines() if line]

    assert "".join(json.loads(event)["choices"][0]["text"] for event in events) == expected
    assert (last, total(url, "warmroute_stream_moves_total") > 0) == ("[DONE]", True)
    wait_until(lambda: len(set(samples(url, "warmroute_kv_hit_rate")) - before) == 2, "two new workers")
