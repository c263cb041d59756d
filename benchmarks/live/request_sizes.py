"""What large requests cost a frontend, at two sizes and beside `vllm serve`. Needs the heavy tier's environment."""

import json
import statistics
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil

from e2e.engines.servers import Servers
from e2e.harness.engines import download_model, ensure_engine_environment
from e2e.harness.processes import Processes

_REPEATS = 5
_SENTENCE = "The keeper wrote the weather of day {} in the log. "


def _text(sentences):
    return "".join(map(_SENTENCE.format, range(sentences)))


def _bodies(scale):
    """At a scale of 10, each is within a few times of its limit."""
    messages = [{"role": "user", "content": _SENTENCE.format(n)} for n in range(1600 * scale)]
    schema = {"properties": {f"field_{n}": {"type": "string"} for n in range(700 * scale)}}
    tools = [{"function": {"name": f"tool_{n}", "description": _text(20)}} for n in range(150 * scale)]
    return {
        "Text": ("/v1/completions", {"prompt": _text(5000 * scale)}),
        "Token ids": ("/v1/completions", {"prompt": list(range(1000, 41_000)) * 2 * scale}),
        "Messages": ("/v1/chat/completions", {"messages": messages}),
        "Choices": ("/v1/completions", {"prompt": _text(100), "n": 25 * scale}),
        "Stop strings": ("/v1/completions", {"prompt": "a", "stop": ["x" * 1024] * 6 * scale, "max_tokens": 1000}),
        "Schema": ("/v1/completions", {"prompt": "a", "guided_json": schema}),
        "Tools": ("/v1/chat/completions", {"messages": messages[:1], "tools": tools, "tool_choice": "none"}),
    }


def _measure(url, path, fields):
    """The status, the median seconds, and the longest that a health check took meanwhile."""
    body, done, pauses, times = json.dumps({"model": "m", "max_tokens": 1} | fields), threading.Event(), [], []

    def probe():
        with httpx.Client(timeout=60) as client:
            while not done.wait(0.005):
                pauses.append(client.get(f"{url}/health").elapsed.total_seconds())

    (prober := threading.Thread(target=probe)).start()
    with httpx.Client(timeout=300, headers={"content-type": "application/json"}) as client:
        for _ in range(_REPEATS):
            started = time.perf_counter()
            status = client.post(url + path, content=body).status_code
            times.append(time.perf_counter() - started)
    done.set()
    prober.join()
    return status, statistics.median(times), max(pauses, default=0)


def _growth(processes, model, path, fields):
    """In a new process, so that its peak memory is this request's."""
    flags = ["--max-model-len=1m", "--num-gpu-blocks-override=70000", "--step-ms=0", "--prefill-us-per-token=0"]
    server = processes.warmroute(
        "run", "out=sim", f"--model={model}", "--name=m", "--http-port=0", "--", *flags, "--kv-ns-per-token=0"
    )
    _measure(url := server.url(), "/v1/completions", {"prompt": "warm"})
    idle = psutil.Process(server.popen.pid).memory_info().rss
    Path(f"/proc/{server.popen.pid}/clear_refs").write_text("5")
    status, seconds, pause = _measure(url, path, fields)
    peak = int(Path(f"/proc/{server.popen.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10
    server.kill()
    return f"{status}, {seconds * 1e3:.0f} ms, {(peak - idle) / 1e6:.0f} MB, pause {pause * 1e3:.0f} ms"


def main():
    model = download_model()
    with tempfile.TemporaryDirectory() as folder, Processes(Path(folder)) as processes:
        for name in _bodies(1):
            print(
                name, *(_growth(processes, model, *_bodies(scale)[name]) for scale in (1, 5, 10)), sep=" | ", flush=True
            )
        urls = Servers(ensure_engine_environment() / "bin/python", processes).start(
            model, {"vllm": ["--max-model-len=8192", "--kv-cache-memory-bytes=536870912"]}
        )
        for name, url in urls.items():
            status, seconds, pause = _measure(url, "/v1/completions", {"prompt": _text(200_000)[:10_000_000]})
            print(f"10 MB to {name}: {status} in {seconds * 1e3:.0f} ms, pause {pause * 1e3:.0f} ms")


if __name__ == "__main__":
    main()
