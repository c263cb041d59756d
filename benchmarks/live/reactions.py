"""How soon a stream goes on after a fault, and how soon an engine hears that a client has left. Default settings."""

import signal
import socket
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from random import Random

from e2e.harness.api import client, total
from e2e.harness.etcd import Etcd
from e2e.harness.host import wait_until
from e2e.harness.processes import Processes
from e2e.harness.tools import fetch_tools
from warmroute.engines.sim.model import built_in_card

_ENGINE = """
import asyncio, time
async def generate(request):
    try:
        while True:
            await asyncio.sleep(3600 if bytes(request["token_ids"]) == b"prefill" else 0.02)
            yield {"token_ids": [97]}
    finally:
        print(time.monotonic(), flush=True)
"""


def _longest_gap_s(url, workers, number):
    response = client(url).completions.with_raw_response.create(model="m", prompt="a", max_tokens=60, stream=True)
    times = []
    for _ in response.parse():
        times.append(time.monotonic())
        if len(times) == 30 and number:
            next(each for each in workers if response.headers["x-warmroute-worker"] in each.stderr).popen.send_signal(
                number
            )
    return max(later - earlier for earlier, later in pairwise(times))


def _notice_s(url, worker, fields, dice):
    body, lines = b'{%b, "max_tokens": 1000}' % fields, worker.stdout.count("\n")
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as sock:
        sock.sendall(b"POST /v1/completions HTTP/1.1\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))
        time.sleep(dice.uniform(0.1, 0.2))
        left_at = time.monotonic()
    wait_until(lambda: worker.stdout.count("\n") > lines, "the engine")
    return float(worker.stdout.split()[-1]) - left_at


def _show(name, seconds):
    print(f"{name}: median {statistics.median(seconds) * 1e3:.1f} ms, longest {max(seconds) * 1e3:.1f} ms")


def main():
    with tempfile.TemporaryDirectory() as name, Processes(folder := Path(name)) as processes:
        (folder / "tokenizer.json").write_text(built_in_card(4096).tokenizer_json)
        (folder / "engine.py").write_text(_ENGINE)
        flags = ("--name=m", f"--etcd={Etcd(fetch_tools(), processes, folder).start().url}")
        url, workers = processes.warmroute("run", "out=dyn://a", "--http-port=0", *flags).url(), []

        def have(count):
            while total(url, "warmroute_workers") < count:
                workers.append(
                    processes.warmroute(
                        "run", "in=dyn://a", f"out=pytok:{folder}/engine.py", f"--model={folder}", *flags
                    )
                )
                before = total(url, "warmroute_workers")
                wait_until(lambda: total(url, "warmroute_workers") > before, "a worker")  # noqa: B023
                workers[-1].url()

        have(1)
        for case, fields in [
            ("stream", b'"prompt": "a", "stream": true'),
            ("whole", b'"prompt": "a"'),
            ("prefill", b'"prompt": "prefill"'),
        ]:
            dice = Random(1)
            _show(f"Leaving a {case}", [_notice_s(url, workers[0], fields, dice) for _ in range(30)])
        for case, number in [("No fault", None), ("SIGKILL", signal.SIGKILL), ("SIGSTOP", signal.SIGSTOP)]:
            _show(case, [have(2) or _longest_gap_s(url, workers, number) for _ in range(10)])


if __name__ == "__main__":
    main()
