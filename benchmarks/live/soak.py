"""An hour of load and faults on the chaos test's whole fleet. One process of each kind is never ended, to show a leak.

Every five minutes the load and the faults stop, and each of those processes says what it holds while it is idle.
"""

import json
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from e2e.chaos import PATIENCE_S, faults
from e2e.chaos.load import Load
from e2e.chaos.records import broken_lines, exercised, tokens_of_team
from e2e.chaos.rig import PooledRig
from e2e.harness.api import total
from e2e.harness.host import wait_until
from e2e.harness.processes import Processes
from e2e.harness.tools import fetch_tools

_PERIOD_S = 300
# A lost worker's lease ends within this time, and the frontends then forget it.
_REST_S = 12
_SERIES = {"RSS bytes": "process_resident_memory_bytes", "descriptors": "process_open_fds", "tasks": "warmroute_tasks"}
_LISTED_TYPES = 6


class _CountedProcesses(Processes):
    """Starts each `warmroute` command so that it can count its heap."""

    def warmroute(self, *arguments):
        return self.start(sys.executable, "-P", Path(__file__).with_name("heap.py"), *arguments)


class _SoakRig(PooledRig):
    """Faults end only the second frontend and gateway, and one worker of each pool."""

    mortal_servers, mortal_workers = (1,), (0, 3)


def _take_census(process, url):
    lines = process.stdout.count("\n")
    process.popen.send_signal(signal.SIGUSR2)
    wait_until(lambda: process.stdout.count("\n") > lines, "a census", PATIENCE_S)
    return json.loads(process.stdout.splitlines()[-1]) | {
        name: total(url, series, PATIENCE_S) for name, series in _SERIES.items()
    }


def _print_history(name, history):
    for measure in ("blocks", "malloc_bytes", "garbage", *_SERIES):
        print(name, measure, *(f"{census[measure]:.0f}" for census in history), sep=" | ")
    gained = Counter(history[-1]["types"]) - Counter(history[len(history) // 2]["types"])
    print(name, "types that gained most in the second half", dict(gained.most_common(_LISTED_TYPES)), sep=" | ")


def main(minutes=60):
    injected = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        _CountedProcesses(Path(folder)) as processes,
        _SoakRig(fetch_tools(), processes, Path(folder)) as rig,
        Load(rig, seed=1) as load,
    ):
        watched = {
            "frontend": (rig.frontends[0], rig.urls[0]),
            "gateway": (rig.gateways[0], rig.gateway_files.admin_urls[0]),
            "decode worker": (rig.workers[1], rig.workers[1].url()),
            "prefill worker": (rig.workers[2], rig.workers[2].url()),
        }
        histories = {name: [] for name in watched}
        for period in range(max(1, round(60 * minutes / _PERIOD_S))):
            with load.running():
                injected += faults.inject(rig, period, faults.OF_A_SOAK, for_s=min(_PERIOD_S, 60 * minutes))
            time.sleep(_REST_S)
            left = {name: value for name, value in rig.load_counters().items() if value}
            print(f"{injected.total()} faults, {load.answered.total()} answers, load left over: {left}", flush=True)
            for name, each in watched.items():
                histories[name].append(_take_census(*each))
        for name, history in histories.items():
            _print_history(name, history)
        print(f"Faults: {dict(injected)}\nRight answers: {dict(load.answered)}\nFailures: {load.failures}", flush=True)
        log, incidents, handoffs = rig.log(), rig.incidents(), rig.handoffs()

    print(f"Exercised: {dict(exercised(log))}\nHand-offs: {handoffs:.0f}\nIncidents: {dict(incidents)}")
    print(f"The team's tokens at frontends and at gateways: {tokens_of_team(log)}\nBad lines: {broken_lines(log)}")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
