"""Reads vLLM's engine flags, and explains a failed start."""

import os
import re
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from warmroute.engines.flags import refuse_joined_flags
from warmroute.engines.model_files import fetch_model
from warmroute.protocol.errors import SetupError, first_line

# vLLM would take most of the machine's memory, which leaves none for a second worker.
_CPU_KV_CACHE_BYTES = 4 << 30


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            # Names only: a value can be a key, and this line ends up in the resource's status.
            message = " ".join(["unrecognized arguments:", *re.findall(r"(?<= )--[\w-]+", message)])
        raise SetupError(f"vLLM cannot use its flags ({message}): see `vllm serve --help=all`")


def engine_args(model: str, name: str, flags: Sequence[str]) -> Any:
    if not current_platform.device_type:
        raise SetupError("vLLM finds no GPU, and this build has no CPU kernels: use the transformers engine")
    parser = AsyncEngineArgs.add_cli_args(_Parser(add_help=False))
    parser.set_defaults(model=model, served_model_name=[name])
    if current_platform.is_cpu():
        parser.set_defaults(dtype="float32")
        if "VLLM_CPU_KVCACHE_SPACE" not in os.environ:
            parser.set_defaults(kv_cache_memory_bytes=_CPU_KV_CACHE_BYTES)
    refuse_joined_flags(flags)
    parsed = parser.parse_args(list(flags))
    try:
        args = AsyncEngineArgs.from_cli_args(parsed)
    except Exception as error:
        explain_failed_start(error, parsed)
    if args.kv_events_config is not None:
        raise SetupError("the worker sets up vLLM's KV events itself: remove --kv-events-config")
    if args.data_parallel_size > 1:
        raise SetupError("a worker has one cache: remove --data-parallel-size, and run more replicas instead")
    return args


def explain_failed_start(error: Exception, args: Any) -> NoReturn:
    if isinstance(error, OSError | ValueError) and ":" not in args.model:
        # Raises with a better message if the fault is the model's name.
        fetch_model(args.model, args.revision, weights=False)
    cause = error.errors()[0]["msg"] if hasattr(error, "errors") else error
    raise SetupError(f"vLLM could not start {args.model}: {first_line(cause)}") from error
