"""Goodput at ten times capacity, as a ratio to that at capacity, for patient and impatient clients."""

import asyncio
import statistics
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from random import Random

import psutil
import uvloop

from e2e.harness.processes import Processes

# 32 slots, and answers of 50 steps of 20 ms. With the prefill of their prompts, that makes this many a second.
_ENGINE = ["--max-num-seqs=32", "--step-ms=20"]
_TOKENS, _CAPACITY_PER_S = 50, 14.6
_SECONDS, _MEASURED_S = 120, 60


async def _ask(port, number, patience_s):
    body = b'{"prompt": "Request %d. %b", "max_tokens": %d, "stream": true}' % (number, b"word " * 200, _TOKENS)
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with closing(writer):
        writer.write(
            b"POST /v1/completions HTTP/1.1\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        try:
            reply = await asyncio.wait_for(reader.read(), patience_s)
        except TimeoutError:
            return "given up"
    if b" 429 " in reply[:20] and b"retry-after" in reply:
        return "429"
    return "answered" if b"[DONE]" in reply else reply[9:12].decode()


async def _offer(port, process, times, patience_s):
    """Open loop. Counts the requests that end in the last part of the run, and samples the server's memory there."""
    dice, ends, memory, tasks = Random(1), Counter(), [], set()
    started = due = time.monotonic()

    def count(task):
        tasks.discard(task)
        if not task.cancelled() and time.monotonic() - started > _SECONDS - _MEASURED_S:
            ends[task.result()] += 1
            memory.append(process.memory_info().rss / 1e6)

    while (due := due + dice.expovariate(times * _CAPACITY_PER_S)) < started + _SECONDS:
        await asyncio.sleep(due - time.monotonic())
        tasks.add(task := asyncio.create_task(_ask(port, dice.getrandbits(60), patience_s)))
        task.add_done_callback(count)
    for task in list(tasks):
        task.cancel()
    tenth = len(memory) // 10
    return ends, statistics.median(memory[:tenth]), statistics.median(memory[-tenth:])


def main():
    peak = None
    for times, patience_s in [(1.2, None), (10, None), (10, 10), (10, 3)]:
        with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
            server = processes.warmroute(
                "run", "out=sim", "--http-port=0", "--", *_ENGINE, "--num-gpu-blocks-override=4000"
            )
            port = int(server.url().rpartition(":")[2])
            ends, early_mb, late_mb = uvloop.run(_offer(port, psutil.Process(server.popen.pid), times, patience_s))
        peak = peak or ends["answered"]
        print(
            f"{times}x, patience {patience_s}: {ends['answered'] / _MEASURED_S:.1f}/s ({ends['answered'] / peak:.2f})",
            f"{dict(ends)}, {early_mb:.0f} to {late_mb:.0f} MB",
            flush=True,
        )


if __name__ == "__main__":
    main()
