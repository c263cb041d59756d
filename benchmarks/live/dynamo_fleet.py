"""Installs and starts Dynamo, the peer of two benchmarks."""

import os
import sys

from e2e.harness.host import ROOT, cached, free_port, run

_NEEDS = "ai-dynamo-runtime==1.6.1 aiohttp kubernetes<33 msgspec prometheus-client pyzmq redis<9 transformers zstandard"


def _install(folder):
    run(sys.executable, "-m", "venv", "--clear", folder)
    # One of its dependencies is not on PyPI, and is not needed.
    run(folder / "bin/pip", "install", "--no-deps", "ai-dynamo==1.6.1")
    run(folder / "bin/pip", "install", *_NEEDS.split(), "uvloop", "xxhash", "jinja2")


def dynamo_python():
    return cached("dynamo", _NEEDS, _install) / "bin/python"


def isolate():
    """Dynamo listens on every interface, so a benchmark starts again where there is only loopback."""
    if not os.getenv("IN_OWN_NETWORK"):
        script = 'ip link set lo up && IN_OWN_NETWORK=1 exec "$@"'
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh", *sys.orig_argv])


def _environment(folder):
    env = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": folder / "discovery", "DYN_LOG": "warn"}
    env |= {f"DYN_{name}_HOST": "127.0.0.1" for name in ("TCP_RPC", "TCP_RESPONSE_STREAM", "EVENT_PLANE")}
    return env | {"PYTHONPATH": f"{ROOT}:{ROOT / 'runtime'}", "HF_HUB_OFFLINE": 1}


def start_workers(processes, folder, count, engine_module, model, engine_args):
    command = [dynamo_python(), "-m", "benchmarks.live.dynamo_worker", engine_module, "--model-path", model]
    workers = [processes.start(*command, *engine_args, env=_environment(folder)) for _ in range(count)]
    for worker in workers:
        worker.wait_for("registered", 300)
    return workers


def start_frontend(processes, folder, *flags, launcher=()):
    """Returns it and its URL. It gives no sign that it has found every worker and their event streams."""
    port = free_port()
    flags = ["--router-mode=kv", "--http-host=127.0.0.1", f"--http-port={port}", *flags]
    frontend = processes.start(*launcher, dynamo_python(), "-m", "dynamo.frontend", *flags, env=_environment(folder))
    return frontend, f"http://127.0.0.1:{port}"
