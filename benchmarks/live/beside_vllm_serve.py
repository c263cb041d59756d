"""The output tokens a second of one real vLLM worker behind a frontend, beside those of `vllm serve`.

Even a tiny model keeps a core busy, so both go at about the engine's pace. What would set the pace on a quick GPU is
the CPU time around the engine, so that is counted too.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

from e2e.harness.engines import (
    ENGINE_ENV,
    VLLM_ARGS,
    VLLM_LOCAL_ENV,
    download_model,
    ensure_engine_environment,
    make_tiny_adapters,
)
from e2e.harness.host import free_port
from e2e.harness.kubectl import llm_deployment
from e2e.harness.processes import Processes

STREAMS, ANSWER_TOKENS = 64, 128
# By chance of its heap's layout, an engine may have glibc return the logits' memory after each step. That costs it 5%.
_STEADY_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


async def tokens_per_s(url, seed):
    async def stream(http, number):
        body = {
            "model": "m",
            "messages": [{"role": "user", "content": f"Tell story {seed}.{number}"}],
            "max_tokens": ANSWER_TOKENS,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with http.post(f"{url}/v1/chat/completions", json=body, raise_for_status=True) as response:
            *_, usage, _done = (await response.read()).strip().split(b"\n\n")
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]

    began_at = time.monotonic()
    async with aiohttp.ClientSession() as http:
        counts = await asyncio.gather(*(stream(http, number) for number in range(STREAMS)))
    assert set(counts) == {ANSWER_TOKENS}
    return sum(counts) / (time.monotonic() - began_at)


def start(processes, folder):
    """Returns the URL and the process of ours, and those of `vllm serve`."""
    env = ENGINE_ENV | _STEADY_HEAP
    environment, port = ensure_engine_environment(), free_port()
    python, model = environment / "bin/python", str(make_tiny_adapters(environment, download_model()) / "base")
    # On a CPU, our worker takes float32 by itself. `vllm serve` would take bfloat16, which is far slower here.
    flags = [f"--port={port}", "--host=127.0.0.1", "--served-model-name=m", "--dtype=float32", *VLLM_ARGS]
    peer = processes.start(python.with_name("vllm"), "serve", model, *flags, env=env | VLLM_LOCAL_ENV)
    resource = llm_deployment("m", model=model, servedModelName="m", engine="vllm", engineArgs=VLLM_ARGS)
    (folder / "m.json").write_text(json.dumps(resource))
    ours = processes.warmroute("up", folder / "m.json", "--http-port=0", python=python, env=env)
    peer.wait_for("Application startup complete", 600)
    return (ours.url(600), ours), (f"http://127.0.0.1:{port}", peer)


def measure(url, server, seed):
    """Returns the tokens a second, and the microseconds of CPU for a token in all its processes but the engine's."""
    around = [psutil.Process(server.popen.pid), *(each for each in server.descendants() if "VLLM" not in each.name())]
    before_s = sum(sum(each.cpu_times()[:2]) for each in around)
    rate = asyncio.run(tokens_per_s(url, seed))
    return rate, 1e6 * (sum(sum(each.cpu_times()[:2]) for each in around) - before_s) / (STREAMS * ANSWER_TOKENS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=15)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as temporary, Processes(folder := Path(temporary)) as processes:
        servers = start(processes, folder)
        # The first round warms both up.
        _, *rounds = [[measure(*server, seed) for server in servers] for seed in range(runs + 1)]
    for number, name in enumerate(("Tokens a second", "CPU for a token outside the engine, µs")):
        pairs = [(own[number], other[number]) for own, other in rounds]
        ours, peer = (statistics.median(each) for each in zip(*pairs, strict=True))
        ratios = sorted(own / other for own, other in pairs)
        spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"{name}: {ours:,.0f} and {peer:,.0f}, a ratio of {spread}")


if __name__ == "__main__":
    main()
