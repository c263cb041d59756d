"""`warmroute plan`, and what makes the advice of `simulate` and `plan` trustworthy."""

import json
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
import yaml

from runtime_tests.support.configs import DEEPSEEK_V3, LLAMA_8B, LLAMA_70B
from warmroute.bench.results import statistic
from warmroute.bench.scenario import Scenario, fewest_workers
from warmroute.bench.traces import Request
from warmroute.bench.workloads import make_workload
from warmroute.engines.sim.scheduler import Hardware
from warmroute.protocol.frames import Rates

COMMAND = [sys.executable, "-m", "warmroute"]
SMALL = ["unique", "--requests=150", "--rate=4", "--gpu=h100", "--price=2.5"]


def warmroute(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def model(tmp_path):
    def model(config):
        (folder := tmp_path / "My Model").mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return f"--model={folder}"

    return model


def test_the_cheapest_fleet_meets_the_target_lies_in_its_range_and_is_a_resource_that_renders(model, tmp_path):
    files = ["--output", tmp_path / "best.yaml", "--plot", tmp_path / "plan.svg"]

    done = warmroute("plan", *SMALL, model(LLAMA_70B), "--target=ttft_p95=1.5,tbt_p90=0.05", "--json", *files)

    report = json.loads(done.stdout)
    best, costs = report["fleets"][0], [each["monthly_cost"] for each in report["fleets"]]
    assert costs == sorted(costs)
    assert (len(costs), costs[0]) == (3, best["gpus"] * 2.5 * 730)
    assert best["result"]["figures"]["ttft_p95"] <= 1.5
    assert report["worker_range"][0] <= best["result"]["workers"] <= report["worker_range"][1]
    assert "Estimated from the model's config" in report["notes"][-1]
    assert "workers meet the target" in done.stderr
    spec = yaml.safe_load((tmp_path / "best.yaml").read_text())["spec"]
    assert (spec["replicas"] + spec.get("prefill", {}).get("replicas", 0)) * spec["worker"]["gpus"] == best["gpus"]
    assert warmroute("render", tmp_path / "best.yaml").returncode == 0
    assert "the target" in (tmp_path / "plan.svg").read_text()


def test_a_range_of_one_size_is_said_once(model):
    done = warmroute("plan", *SMALL, "--rate=0.5", model(LLAMA_8B), "--target=latency_mean=60", "--precision=native")

    assert "for 1,825 a month" in done.stdout + done.stderr


def test_a_model_that_no_node_holds_gets_two(model):
    done = warmroute("plan", *SMALL, "--rate=1", model(DEEPSEEK_V3), "--target=latency_mean=30", "--precision=native")

    assert yaml.safe_load(done.stdout[done.stdout.index("apiVersion") :])["spec"]["worker"] == {"gpus": 8, "nodes": 2}


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (["--target=ttft_p99=0.05"], 1, "the prefill time of such prompts, which have about"),
        (["--target=tbt_p50=0.001"], 1, "a step takes that long for a single stream"),
        (["--target=ttft_p90=1", "--gpu=l4", "--tensor-parallel-size=1,2"], 1, "does not fit 2 x l4 in FP8, by"),
        (["--target=ttft_p90=1", "--gpu=h100,h200"], 2, "give each its price"),
        (["--target=ttft_p90=1", "--step-ms=9"], 2, "a measured figure is of one set-up"),
        ([], 2, "a plan needs --target"),
    ],
)
def test_it_says_why_there_is_no_plan(model, flags, status, words):
    done = warmroute("plan", *SMALL, model(LLAMA_70B), *flags)

    assert (done.returncode, words in done.stderr) == (status, True), done.stderr


def test_simulate_derives_its_figures_and_one_that_was_measured_overrides_its_estimate(model):
    flags = ["unique", "--requests=20", "--policy=warmroute", "--json", model(LLAMA_8B), "--gpu=l40s", "--step-ms=7"]

    settings = json.loads(warmroute("simulate", *flags).stdout)["settings"]

    assert (settings["gpu"], settings["step_ms"], settings["max_num_batched_tokens"]) == ("l40s", 7, 2048)
    assert settings["cache_tokens"] == pytest.approx(193_000, rel=0.01)


def workers_for(requests, hardware, target):
    scenario = Scenario(requests, hardware, is_steady=True, wanted=list(target))
    return fewest_workers(lambda workers: scenario.run("warmroute", workers, 1), 2, target).workers


def test_a_coarse_clock_does_not_change_the_advice():
    exact = make_workload("unique", 500, speed=0.25, seed=0)
    rounded = [replace(request, at_s=3 * round(request.at_s / 3)) for request in exact]

    counts = [workers_for(each, Hardware(block_size=256), {"ttft_p90": 0.45}) for each in (exact, rounded)]

    assert abs(counts[0] - counts[1]) <= 1


def test_cold_caches_do_not_decide_it():
    """The first tenth of the requests each have to compute one of ten long openings."""
    requests = [Request(number, [(1 + number % 10, 30_000), (100 + number, 100)], 5) for number in range(100)]

    assert workers_for(requests, Hardware(block_size=256), {"ttft_p95": 0.1}) == 1


def test_a_fleet_whose_queue_keeps_growing_does_not_pass_for_its_even_streams():
    requests = [Request(number / 2, [(number + 1, 10)], 100) for number in range(100)]

    assert workers_for(requests, Hardware(Rates(0.01, 0, 0), max_running=1), {"tbt_p90": 1}) == 2


def test_neither_a_late_straggler_nor_a_short_trace_hides_the_load():
    """The prompts are 3.3 seconds of work each second."""
    burst = [Request(number / 20, [(number + 1, 5000)], 2) for number in range(100)]
    hardware = Hardware(block_size=256)

    assert workers_for(burst, hardware, {"ttft_p90": 60}) == 4
    assert workers_for([*burst, Request(900, [(999, 10)], 2)], hardware, {"ttft_p90": 0.5}) == 4


def test_any_percentile_is_one_of_the_values_by_the_nearest_rank():
    counts = dict.fromkeys(range(1, 1001), 1)

    assert [statistic(counts, name) for name in ("p1", "p95", "p99.9", "p100", "mean")] == [10, 950, 999, 1000, 500.5]


def test_a_million_workers_are_refused():
    assert "at most 2048 workers" in warmroute("simulate", "chat", "--workers=1000000").stderr


@pytest.mark.parametrize("victim", ["child", "parent"])
def test_no_process_hangs_or_runs_on_when_another_is_killed(victim):
    with psutil.Popen([*COMMAND, "simulate", "chat", "--speed=5"], stderr=subprocess.PIPE, text=True) as parent:
        while not (children := parent.children()):
            time.sleep(0.05)
        (children[0] if victim == "child" else parent).send_signal(signal.SIGKILL)

        # Each process has the pipe open until it ends.
        errors = parent.stderr.read()

    assert ("a simulation's process was killed" in errors) == (victim == "child")
