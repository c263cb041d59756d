"""The time from a command to its first token, for `vllm serve` and for warmroute on the same vLLM, in turns."""

import argparse
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from e2e.harness.engines import ENGINE_ENV, VLLM_ARGS, VLLM_LOCAL_ENV, download_model, ensure_engine_environment
from e2e.harness.host import free_port, wait_until
from e2e.harness.processes import Processes


def first_token(command, python, model):
    """Returns the seconds until then, on the clock and on the processors."""
    port, flags = free_port(), ["--dtype=float32", *VLLM_ARGS]
    words = {
        "vllm serve": [python.with_name("vllm"), "serve", model, "--host=127.0.0.1", f"--port={port}"],
        "warmroute": [
            python,
            "-P",
            "-m",
            "warmroute",
            "run",
            "out=vllm",
            f"--model={model}",
            f"--http-port={port}",
            "--",
        ],
    }[command]
    # An installed package has its bytecode, and so this checkout must have it too.
    env = ENGINE_ENV | VLLM_LOCAL_ENV | {"PYTHONDONTWRITEBYTECODE": ""}
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes, httpx.Client() as client:

        def has_answered():
            assert server.popen.poll() is None, server.stderr[-6000:]
            with suppress(httpx.TransportError):
                body = {"model": str(model), "prompt": "Hello", "max_tokens": 1}
                return client.post(f"http://127.0.0.1:{port}/v1/completions", json=body, timeout=900).is_success

        started = time.monotonic()
        server = processes.start(*words, *flags, env=env)
        wait_until(has_answered, f"a token from {command}", 900)
        wall_s, family = time.monotonic() - started, [psutil.Process(server.popen.pid), *server.descendants()]
        return wall_s, sum(sum(each.cpu_times()[:4]) for each in family)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    python, model = ensure_engine_environment() / "bin/python", download_model()
    times = {"vllm serve": [], "warmroute": []}
    # The first round fills the page cache and vLLM's own caches, and does not count.
    for number in range(rounds + 1):
        for command, its_times in times.items():
            wall_s, cpu_s = first_token(command, python, model)
            print(
                f"{f'Round {number}' if number else 'Warm-up'}, {command}: {wall_s:.1f} s, {cpu_s:.1f} s of CPU",
                flush=True,
            )
            its_times += [(wall_s, cpu_s)] * bool(number)
    theirs, ours = ([statistics.median(column) for column in zip(*each, strict=True)] for each in times.values())
    print(f"warmroute over vllm serve, by medians: {ours[0] / theirs[0]:.2f} in time, {ours[1] / theirs[1]:.2f} in CPU")


if __name__ == "__main__":
    main()
