"""Variables that vLLM reads while it is being imported. The user's own values win."""

import os
import sys

from warmroute.engines.machine import visible_gpus, vllm_has_cpu_kernels


def prepare_environment() -> None:
    defaults = {
        # A worker is one machine, so vLLM's internal sockets can stay on loopback.
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        # As `vllm serve` does: forking a process that has threads or CUDA is unsafe.
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    }
    if sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if vllm_has_cpu_kernels() and not visible_gpus():
        # Unbound, because each worker on a machine would otherwise pin itself to the same cores.
        defaults |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
