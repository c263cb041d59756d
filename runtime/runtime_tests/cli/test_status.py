"""`warmroute status`: what a frontend reports, how reports are merged and shown, and what goes wrong."""

import asyncio
import json
import re
import socket
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from runtime_tests.support.manual import ROOT
from runtime_tests.support.stack import Puppet, Stack, cached_tokens, sim, until
from warmroute.cli.arguments import build_parser, parse_arguments
from warmroute.cli.parser import UsageError
from warmroute.cli.status import command
from warmroute.cli.status import snapshot as snapshot_module
from warmroute.cli.status.snapshot import Condition, FrontendStatus, Resource, Scaling, Snapshot, WorkerStart, merge
from warmroute.cli.status.text import status_lines
from warmroute.frontend.reports import status_report
from warmroute.observability.metrics import RecentTraffic, TrafficCounts
from warmroute.protocol.errors import SetupError
from warmroute.protocol.reports import FrontendReport, ModelReport, TrafficReport, WorkerReport
from warmroute.protocol.starts import Download, StartReport

PAGE = (ROOT / "docs/observing.md").read_text()
NOW = datetime(2030, 1, 1, tzinfo=UTC)


@pytest.fixture
def show(capsys):
    async def show(*words):
        await asyncio.to_thread(command.main, parse_arguments(["status", *words]))
        return capsys.readouterr().out

    return show


def view(worker_id="w", state="serving", running=0, prompt_tokens=0, hit_rate=0, routed_tokens=0, predicted=0):
    return WorkerReport(worker_id, state, running, 0, 8, 0.25, 0.5, prompt_tokens, hit_rate, routed_tokens, predicted)


def report(*workers, queued=0, name="m"):
    return FrontendReport([ModelReport(name, queued, list(workers))])


async def test_it_shows_the_hit_rate_that_clients_were_told(stack, show):
    worker = await stack.add_worker(sim("--block-size=16", "--num-gpu-blocks-override=100"))
    answers = [await stack.complete([7] * 161, max_tokens=1) for _ in range(2)]
    await until(lambda: stack.connected()[worker.id].fill)

    reading = json.loads(await show(f"{stack.url}/v1/", "--json"))

    hit_rate = pytest.approx(160 / 322)
    assert [cached_tokens(answer) for answer in answers] == [0, 160]
    assert (reading["version"], reading["resource"]) == (1, None)
    assert reading["frontends"] == [{"name": stack.url, "error": None}]
    idle = {"id": worker.id, "state": "serving", "running": 0, "waiting": 0, "max_running": 256, "kv_usage": 0}
    shown = idle | {"kv_fill": 0.1, "hit_rate": hit_rate, "predicted_hit_rate": hit_rate, "role": None}
    misses = {"never_seen": 162, "evicted": 0, "passed_over": 0}
    tokens = {"cached_tokens": {"gpu": 160, "host": 0, "storage": 0}, "uncached_tokens": misses}
    assert reading["models"][0].pop("traffic")["requests"] == 2
    assert reading["models"] == [{"name": "m", "queued": 0, "workers": [shown], "adapters": [], **tokens}]
    assert "Uncached prompt tokens: 100% never seen, 0% evicted, 0% passed over" in await show(stack.url)


async def test_it_tells_running_from_waiting_from_queued_and_shows_a_drain(stack, show):
    worker = await stack.add_worker(Puppet([5], max_running=2))
    requests = [asyncio.create_task(stack.complete()) for _ in range(5)]
    state = stack.connected()[worker.id]
    await until(lambda: stack.model.queue_depth() == 3 and state.load.prefilling_streams == 1)
    requests.append(asyncio.create_task(worker.drain()))
    await until(lambda: state.draining)

    lines = (await show(stack.url)).splitlines()

    assert lines[2] == "Model m: 3 queued, 2 on 1 worker"
    assert lines[-1].split()[:4] == [worker.id, "draining", "1/2", "1"]
    for request in requests:
        request.cancel()


async def test_it_shows_the_rates_and_the_errors_that_clients_met(stack, show):
    await stack.add_worker(sim())
    assert "Last minute: no request has ended" in await show(stack.url)
    for _ in range(2):
        await stack.complete([7] * 300, max_tokens=3)
    await stack.complete([10**9])
    await stack.complete(model="absent")
    await stack.client.get("/v1/models")

    lines = (await show(stack.url)).splitlines()

    assert lines[3] == "Last minute: 0.05 requests/s, 10 prompt tokens/s, 0.1 output tokens/s"
    assert re.fullmatch(r"Time to first token: p50 [\d.]+ m?s, p90 [\d.]+ m?s, p99 [\d.]+ m?s", lines[4])
    assert lines[5] == "Errors: 1 of 3 requests (1 got 400)"
    assert lines[-1] == "Refused in the last minute, with no model: 1 got 404"


def test_traffic_is_forgotten_after_a_minute_and_times_are_rounded():
    traffic = RecentTraffic()
    for now in range(1000, 1200):
        traffic.note_first_token(now + 0.5, 0.1234)
        traffic.note_end(now + 0.5, 200)
        traffic.note_tokens(now + 0.5, 10, 2)

    assert traffic.total(1199.9) == TrafficCounts({200: 60}, 600, 120, {0.12: 60})
    assert traffic.total(1229.9).statuses == {200: 30}
    assert traffic.total(1260) == TrafficCounts()


def test_percentiles_are_over_all_frontends_requests_and_an_older_frontend_adds_none():
    busy = TrafficReport(60, [(200, 85), (429, 5)], 6000, 600, [(0.1, 60), (0.25, 30)])
    slow = TrafficReport(60, [(200, 20), (503, 1), (429, 2), (499, 7)], 90_000, 60, [(9.5, 1), (4.0, 9)])
    reports = [FrontendReport([ModelReport("m", 0, [], traffic=each)]) for each in (busy, slow, None)]

    assert status_lines(Snapshot(time=NOW, frontends=[FrontendStatus("f")], models=merge(reports)))[3:] == [
        "Last minute: 2 requests/s, 1,600 prompt tokens/s, 11 output tokens/s",
        "Time to first token: p50 100 ms, p90 250 ms, p99 4 s",
        "Errors: 8 of 120 requests (7 got 429, 1 got 503), and 7 whose client left",
    ]


async def test_a_worker_that_is_not_heard_is_silent(stack):
    worker = await stack.add_worker(sim())
    stack.connected()[worker.id].is_silent = True

    assert (
        status_report(stack.frontend.models, stack.frontend.metrics.modelless_traffic).models[0].workers[0].state
        == "silent"
    )


async def test_it_needs_a_key_where_the_api_does(show, monkeypatch):
    async with Stack(api_keys="secret") as stack:
        worker = await stack.add_worker(sim())
        with pytest.raises(SetupError, match=r"HTTP 401.*WARMROUTE_API_KEY"):
            await show(stack.url)
        monkeypatch.setenv("WARMROUTE_API_KEY", "secret")

        assert worker.id in await show(stack.url)


def test_queues_add_up_and_a_workers_own_figures_do_not():
    (model,) = merge(
        [
            report(view(running=3, prompt_tokens=390, hit_rate=0.4, routed_tokens=300, predicted=0.6), queued=2),
            report(view(running=4, prompt_tokens=400, hit_rate=0.5, routed_tokens=100, predicted=0.2), queued=5),
            report(view(state="silent", running=9, prompt_tokens=400), view("new")),
        ]
    )

    assert model.queued == 7
    assert [(w.id, w.state, w.running, w.hit_rate, w.predicted_hit_rate) for w in model.workers] == [
        ("new", "serving", 0, None, None),
        ("w", "silent", 4, 0.5, pytest.approx(0.5)),
    ]


def test_a_resource_in_trouble_says_why_and_no_name_steers_the_terminal():
    conditions = [
        Condition("Ready", "True", "Serving", "counts"),
        Condition("Progressing", "False", "UpToDate", "counts"),
        Condition("Degraded", "True", "Crashed", "boom\x1b[2J\nReady"),
    ]
    resource = Resource("team", "chat", 1, 3, 0, 8, conditions, Scaling(NOW - timedelta(minutes=5), 1, 3, "9 queued"))
    snapshot = Snapshot(
        time=NOW,
        resource=resource,
        frontends=[FrontendStatus("one"), FrontendStatus("two", "its pod is Pending")],
        models=merge([report(view("w\x9b", running=2, prompt_tokens=9, hit_rate=0.756), queued=4, name="m\r")]),
    )

    assert status_lines(snapshot) == [
        "Resource     team/chat",
        "Ready        yes (Serving)",
        r"Degraded     Crashed: boom\x1b[2J\nReady",
        "Workers      1 of 3 ready, autoscaled between 0 and 8",
        "Last scaled  1 to 3, 5 min ago: 9 queued",
        "Frontends    1 of 2 answered",
        "             without two: its pod is Pending",
        "",
        r"Model m\r: 4 queued, 2 on 1 worker",
        "WORKER  STATE    RUNNING  WAITING  KV USED  KV FILLED  HIT RATE  PREDICTED",
        r"w\x9b   serving      2/8        0      25%        50%       76%          -",
    ]


def test_each_start_shows_its_phase_and_the_last_one_its_times():
    download = StartReport("download", 75, {"node": 2, "image": 41, "init": 20}, Download(4 * 10**9, 16 * 10**9))
    starting = [WorkerStart("one", download), WorkerStart("two", StartReport("node", 12))]
    last = WorkerStart("old", StartReport(None, earlier_s={"image": 1, "load": 30}))
    resource = Resource("team", "chat", 1, 3, 0, 8, [], None, starting, last)

    assert status_lines(Snapshot(time=NOW, resource=resource, frontends=[], models=[]))[4:7] == [
        "Starting     one: download for 75 s, 4.0 of 16.0 GB (25%), after node 2 s, image 41 s, init 20 s",
        "             two: node for 12 s",
        "Last start   31 s: image 1 s, load 30 s",
    ]


async def test_json_holds_no_control_character_either(stack, show):
    stack.frontend.models.add("\x9b2J\u202e")

    text = await show(stack.url, "--json")

    assert text.isascii()
    assert json.loads(text)["models"][1]["name"] == "\x9b2J\u202e"


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (b"HTTP/1.0 404 Not Found\r\n\r\n", r"not a warmroute frontend \(HTTP 404"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "not a warmroute frontend"),
        (b'HTTP/1.0 200 OK\r\n\r\n{"status": "ok"}', "not a warmroute frontend"),
        (b"HTTP/1.0 302 Found\r\nLocation: /login\r\n\r\n", "HTTP 302"),
        (b"HTTP/1.0 403 Forbidden\r\n\r\n", "WARMROUTE_API_KEY"),
        (b"SSH-2.0\r\n", "no answer in HTTP"),
    ],
)
async def test_another_kind_of_server_is_named_as_such_without_the_urls_password(show, answer, expected):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        with pytest.raises(SetupError, match=expected) as raised:
            await show(f"http://me:secret@127.0.0.1:{server.sockets[0].getsockname()[1]}")

    assert "secret" not in str(raised.value)


async def test_a_port_that_refuses_or_never_answers_fails_even_a_watch(show, monkeypatch):
    monkeypatch.setattr("warmroute.cli.status.url._TIMEOUT_S", 0.5)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        with pytest.raises(SetupError, match=rf"nothing answers at http://{address} \(Connection refused\)"):
            await show(address, "--watch")
        listener.listen()
        with pytest.raises(SetupError, match="did not answer within"):
            await show(address)


async def test_a_resource_needs_the_extra_and_a_kubeconfig(show, monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(SetupError, match=r"there is no kubeconfig at .*absent"):
        await show("chat")

    monkeypatch.setattr(command, "is_installed", lambda _: False)
    with pytest.raises(SetupError, match=r"\[operator\]"):
        await show("chat")


@pytest.mark.parametrize(
    "words", ["../secrets", "Chat", "ftp://host", "host:port", "http://", "chat -n a/b", "-n team"]
)
async def test_what_is_neither_a_url_nor_a_name_is_a_usage_error(show, words):
    with pytest.raises(UsageError):
        await show(*words.split())


def test_the_page_names_every_flag_and_every_field_of_the_json():
    structs = [each for each in vars(snapshot_module).values() if isinstance(each, type)]
    public = [each for each in structs if each.__module__ == snapshot_module.__name__]
    public += [snapshot_module.DeploymentReport, snapshot_module.TeamUsage, snapshot_module.AdapterReport]
    fields = {field.encode_name for struct in public for field in msgspec.structs.fields(struct)}
    flag_cells = " ".join(re.findall(r"^\| (`-.*?) \|", PAGE, re.M))

    assert set(re.findall("`(.*?)`", flag_cells)) == set(build_parser()[1]["status"].flags)
    assert set(re.findall(r"`(\w+)`", PAGE.split("### JSON")[1].split("\n## ")[0])) == fields
