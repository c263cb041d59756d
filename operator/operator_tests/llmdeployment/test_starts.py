"""From pods and their reports to the starts in the status."""

import asyncio

import aiohttp
import msgspec
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from prometheus_client import CollectorRegistry

from warmroute.protocol.starts import START_PATH, Download, StartReport
from warmroute_operator import pod_reports
from warmroute_operator.llmdeployment.starts import gist, pods_to_ask
from warmroute_operator.llmdeployment.status import Findings, plan_status
from warmroute_operator.metrics import OperatorMetrics
from warmroute_operator.objects import LLM_DEPLOYMENT, Key
from warmroute_operator.status import Counts

KEY = Key(LLM_DEPLOYMENT, "team", "chat")
RUNNING = {"state": {"running": {"startedAt": "2030-01-01T00:03:00Z"}}}
DONE = StartReport(None, earlier_s={"init": 20.4, "load": 9.6, "warm-up": 5})


def at(minute, second=0):
    return f"2030-01-01T00:{minute:02}:{second:02}Z"


def pod(name="a", container=None, *, created=0, is_scheduled=True, is_ready=False):
    conditions = [{"type": "PodScheduled", "status": str(is_scheduled), "lastTransitionTime": at(1)}]
    conditions.append({"type": "Ready", "status": str(is_ready)})
    labels = {"app.kubernetes.io/component": "worker"}
    return {
        "metadata": {"name": name, "creationTimestamp": at(created), "labels": labels},
        "spec": {"containers": []} | ({"nodeName": "node"} if is_scheduled else {}),
        "status": {
            "conditions": conditions,
            "containerStatuses": [{"name": "worker", **container}] if container else [],
        },
    }


def status(pods, reports=None, *, before=None, minute=10):
    body = {"metadata": {"name": "chat", "namespace": "team", "generation": 1}, "spec": {}, "status": before or {}}
    return plan_status(body, Findings(Counts(), Counts(), pods=pods, starts=reports or {}), at(minute))


def phases(**seconds):
    return [{"name": name.replace("_", "-"), "seconds": each} for name, each in seconds.items()]


def downloading(percent, seconds):
    return StartReport("download", seconds, {"init": 20}, Download(percent, 100))


@pytest.mark.parametrize(
    ("worker", "report", "expected"),
    [
        (pod(is_scheduled=False), None, {"phase": "node", "since": at(0), "phases": []}),
        (pod(), None, {"phase": "image", "since": at(1), "phases": phases(node=60)}),
        (pod(container=RUNNING), None, {"phase": "init", "since": at(3), "phases": phases(node=60, image=120)}),
        (
            pod(container=RUNNING),
            downloading(47, 5),
            {"phase": "download", "since": at(3, 20), "downloadedPercent": 40}
            | {"phases": phases(node=60, image=120, init=20)},
        ),
        (
            pod(container=RUNNING | {"restartCount": 1}),
            StartReport("load", 1, {"init": 20}),
            {"phase": "load", "since": at(3, 20), "phases": phases(init=20)},
        ),
    ],
)
def test_the_status_has_the_phase_of_the_oldest_start(worker, report, expected):
    assert status([pod("younger", created=1), worker], {"a": report})["starting"] == {"pod": "a", **expected}


def test_neither_a_crash_loop_nor_a_worker_that_was_ready_before_is_a_start():
    crashing = pod("a", {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "restartCount": 2})

    assert "starting" not in status([crashing, pod("b", RUNNING | {"started": True}), pod("c", RUNNING)], {"c": DONE})


def test_time_alone_changes_no_status_and_a_whole_download_changes_it_ten_times():
    first = status([pod(container=RUNNING)])
    assert status([pod(container=RUNNING)], before=first, minute=59) == first

    seen = [status([pod(container=RUNNING)], {"a": downloading(percent, 7 * percent)}) for percent in range(100)]

    assert len(set(map(str, seen))) == 10


def test_the_last_start_is_asked_for_once_and_outlasts_its_pod():
    ready = pod(container=RUNNING, is_ready=True)
    assert pods_to_ask({}, [ready, pod("waiting")]) == [ready]

    recorded = status([ready], {"a": DONE})

    times = phases(node=60, image=120, init=20, load=10, warm_up=5)
    assert recorded["lastStart"] == {"pod": "a", "time": at(0), "seconds": 215, "phases": times}
    assert pods_to_ask({"status": recorded}, [ready]) == []
    assert status([], before=recorded)["lastStart"] == recorded["lastStart"]
    newer = pod("b", RUNNING, created=1, is_ready=True)
    assert status([ready, newer], {"b": DONE}, before=recorded)["lastStart"]["seconds"] == 155


def test_the_metric_has_the_last_start_for_as_long_as_there_is_the_resource():
    metrics = OperatorMetrics(registry := CollectorRegistry())

    def seconds(phase):
        labels = {"resource_namespace": "team", "resource": "chat", "phase": phase}
        return registry.get_sample_value("warmroute_operator_last_start_seconds", labels)

    metrics.show_start(KEY, phases(node=60, download=5))
    metrics.show_start(KEY, phases(node=3))
    assert (seconds("node"), seconds("download")) == (3, 0)
    metrics.show_start(KEY, [])
    assert seconds("node") is None


async def test_only_news_brings_a_reconcile_and_an_answer_that_makes_no_sense_changes_nothing(monkeypatch):
    monkeypatch.setattr(pod_reports, "_POLL_S", 0)
    answers = [downloading(41, 1), downloading(49, 2), {"phase": "load", "earlier_s": {"init": 1e300}}]
    answers += [downloading(42, 3), DONE]
    reconciles = asyncio.Queue()

    async def answer(request):
        return web.Response(body=msgspec.json.encode(answers.pop(0) if answers else DONE))

    (app := web.Application()).router.add_get(START_PATH, answer)
    async with TestServer(app) as server, aiohttp.ClientSession() as http, asyncio.TaskGroup() as tasks:
        worker = pod()
        worker["spec"]["containers"] = [{"ports": [{"name": "admin", "containerPort": server.port}]}]
        worker["status"]["podIP"] = "127.0.0.1"

        def reconcile(key):
            reconciles.put_nowait(reports.follow(key, [worker])["a"].phase)

        reports = pod_reports.LatestReports(START_PATH, StartReport, gist, http, tasks, reconcile)
        assert reports.follow(KEY, [worker]) == {}
        seen = [await reconciles.get(), await reconciles.get()]
        assert (reports.follow(KEY, []), reports.watchers) == ({}, {})

    assert seen == ["download", None]
