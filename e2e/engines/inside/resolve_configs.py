"""Run as `resolve_configs.py GPU CASES`: prints where our resolved config differs from that of `vllm serve`.

It is a program of its own, because vLLM settles on a platform once, while it is being imported.
"""

import dataclasses
import json
import sys
from types import ModuleType
from unittest.mock import patch

# Name, GiB and compute capability.
GPUS = {"h100": ("NVIDIA H100 80GB HBM3", 80, (9, 0)), "l4": ("NVIDIA L4", 24, (8, 9))}
# Made up afresh for each engine.
RANDOM = {"instance_id"}


def present_gpu(name, gib, capability):
    import torch
    import vllm.platforms

    # These kernels need the GPU's driver, and no config needs them.
    for name in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = ModuleType(name)
    for question in ("fp8", "block_fp8"):
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{question}", lambda _: True)
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_name": name,
        "get_device_total_memory": gib << 30,
        "get_device_capability": DeviceCapability(*capability),
        "device_count": 8,
    }
    for method, answer in answers.items():
        setattr(NonNvmlCudaPlatform, method, classmethod(lambda *_, answer=answer, **__: answer))
    vllm.platforms.current_platform = NonNvmlCudaPlatform()


class ResolvedError(BaseException):
    """Ends `vllm serve` at the moment when it would load the model."""


def of_vllm_serve(model, flags):
    from vllm.entrypoints.cli.main import main
    from vllm.v1.engine.async_llm import AsyncLLM

    def stop(vllm_config, **_):
        raise ResolvedError(vllm_config)

    command = ["vllm", "serve", model, *flags, "--host=127.0.0.1", "--port=0"]
    try:
        with patch.object(AsyncLLM, "from_vllm_config", stop), patch.object(sys, "argv", command):
            main()
    except ResolvedError as resolved:
        return resolved.args[0]


def leaves(value, path=""):
    if hasattr(value, "to_json_string"):
        return {path: value.to_json_string()}
    if not dataclasses.is_dataclass(value) or path == "kv_events_config":
        return {path: repr(value)}
    inner = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {key: leaf for name in inner for key, leaf in leaves(inner[name], f"{path}.{name}".lstrip(".")).items()}


def compare(model, flags):
    from warmroute.engines.vllm.cache import VllmCache
    from warmroute.engines.vllm.config import serve_config

    config = serve_config(model, "m", flags, VllmCache().events_config)
    ours, theirs = leaves(config.resolved), leaves(of_vllm_serve(model, flags))
    differing = {name for name in ours | theirs if ours.get(name) != theirs.get(name)} - RANDOM
    return {
        "fields": len(theirs),
        "differences": {name: [ours.get(name), theirs.get(name)] for name in differing},
        "batch": [getattr(config.resolved.scheduler_config, f"max_num_{of}") for of in ("seqs", "batched_tokens")],
        "reasoning_parser": config.chat_flags.reasoning_parser,
    }


if __name__ == "__main__":
    if sys.argv[1] in GPUS:
        present_gpu(*GPUS[sys.argv[1]])
    from warmroute.engines.vllm.config import OWN_CPU_SETTINGS, OWN_SETTINGS

    results = {name: compare(*case) for name, case in json.loads(sys.argv[2]).items()}
    print("\n" + json.dumps({"own": list(OWN_SETTINGS), "own_on_cpu": list(OWN_CPU_SETTINGS), "cases": results}))
