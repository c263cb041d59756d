"""The output tokens a second of one real vLLM worker behind a frontend, beside those of `vllm serve`.

The model is tiny, so that what surrounds the engine sets the pace, as it would on a quick GPU.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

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
    """Returns the URL of our frontend, and that of `vllm serve`."""
    environment, port = ensure_engine_environment(), free_port()
    python, model = environment / "bin/python", str(make_tiny_adapters(environment, download_model()) / "base")
    # On a CPU, our worker takes float32 by itself. `vllm serve` would take bfloat16, which is far slower here.
    flags = [f"--port={port}", "--host=127.0.0.1", "--served-model-name=m", "--dtype=float32", *VLLM_ARGS]
    peer = processes.start(python.with_name("vllm"), "serve", model, *flags, env=ENGINE_ENV | VLLM_LOCAL_ENV)
    resource = llm_deployment("m", model=model, servedModelName="m", engine="vllm", engineArgs=VLLM_ARGS)
    (folder / "m.json").write_text(json.dumps(resource))
    ours = processes.warmroute("up", folder / "m.json", "--http-port=0", python=python, env=ENGINE_ENV)
    peer.wait_for("Application startup complete", 600)
    return ours.url(600), f"http://127.0.0.1:{port}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as temporary, Processes(folder := Path(temporary)) as processes:
        urls = start(processes, folder)
        # The first round warms both up.
        _, *rounds = [[asyncio.run(tokens_per_s(url, seed)) for url in urls] for seed in range(runs + 1)]
    ours, peer = (statistics.median(each) for each in zip(*rounds, strict=True))
    ratios = sorted(own / other for own, other in rounds)
    print(f"{ours:,.0f} and {peer:,.0f}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
