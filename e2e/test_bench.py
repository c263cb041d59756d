"""The commands of docs/bench.md, as they are written there."""

import json
import re
import shlex
import signal

from e2e.harness.docs import shell_lines

COMMANDS = shell_lines("bench.md")
TRACE = "".join(
    json.dumps({"timestamp": 100 * n, "input_length": 1024, "output_length": 5, "hash_ids": [0, n + 1]}) + "\n"
    for n in range(4)
)


def serve(processes):
    return processes.warmroute("run", "in=http", "out=sim", "--http-port=0", "--", "--step-ms=1").url()


def test_each_command_that_needs_no_model_runs(processes, tmp_path):
    url = serve(processes)
    (tmp_path / "trace.jsonl").write_text(TRACE)
    printed = {}

    for line in [line for line in COMMANDS if line.startswith(("warmroute bench", "warmroute simulate"))]:
        if " -m " not in line:
            words = shlex.split(line.replace("http://127.0.0.1:8080", url), comments=True)[1:]
            process = processes.warmroute(*words, cwd=tmp_path)
            assert process.popen.wait(100) == 0, process.stderr
            printed[line] = process.stdout

    everything = "".join(printed.values())
    assert all(printed.values())
    assert [word for word in ("FMWORK RES", "--step-ms", "Goodput", "at_s,late_s,") if word not in everything] == []
    assert {path.read_bytes()[:4] for path in tmp_path.glob("*.png")} == {b"\x89PNG"}


def test_the_fitted_flags_are_those_of_simulate_and_of_the_sim_engine(processes):
    def output(*words):
        process = processes.warmroute(*words)
        assert (process.popen.wait(60), "ignores" in process.stderr) == (0, False), process.stderr
        return process.stdout

    sweep = ["bench", "sweep", "--engine=sim", "-i=64,256", "-o=4", "-b=1,4"]
    rates, capacity = map(str.split, re.findall("^  (--.*)", output(*sweep, "--fit"), re.M))

    settings = json.loads(output("simulate", "unique", "--requests=5", "--json", *rates, *capacity))["settings"]
    assert [settings["step_ms"], settings["cache_tokens"]] == [float(rates[1]), 450_000]
    assert len(json.loads(output(*sweep, "--json", "--", *rates))["cells"]) == 4


def test_ctrl_c_reports_the_requests_that_have_ended(processes):
    replay = processes.warmroute("bench", "replay", "chat", "--url", serve(processes), "--json")
    replay.wait_for("in flight")

    assert replay.end(signal.SIGINT) == 130
    report = json.loads(replay.stdout)
    assert (report["complete"], report["answered"] > 0, "Traceback" in replay.stderr) == (False, True, False)
