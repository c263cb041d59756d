"""Builds vLLM's config by the steps that `vllm serve` takes, and names every setting in which ours differs."""

import logging
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import vllm
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.logger import configure_logging_from_args
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from warmroute.engines.chat_flags import ChatFlags
from warmroute.engines.downloads import timing_downloads
from warmroute.engines.engine import Node
from warmroute.engines.model_files import hub_cache
from warmroute.engines.parser_choice import Parsers, log_choice
from warmroute.engines.pooling import refuse_role
from warmroute.engines.vllm.adapters import size_slots
from warmroute.engines.vllm.arguments import parse_serve_flags
from warmroute.engines.vllm.chats import VllmChats
from warmroute.engines.vllm.failed_start import explaining_failed_start
from warmroute.engines.vllm.tiers import VllmTiers
from warmroute.engines.vllm.transfers import configure_transfers, keep_media_inputs, take_own_settings
from warmroute.observability.traces import find_collector
from warmroute.protocol.errors import SetupError
from warmroute.protocol.handoffs import Role

_log = logging.getLogger(__name__)
TESTED_RELEASE = "0.36.0"
# The only fields of the resolved config that may differ from those of `vllm serve`, and why. A test compares the rest.
OWN_SETTINGS = {
    "kv_events_config": "The router learns from these events what the cache holds.",
    "structured_outputs_config.reasoning_parser": "With the parser that we choose, a grammar waits for the reasoning.",
    "model_config.served_model_name": "vLLM's metrics carry the name that clients use.",
    "lora_config.max_loras": "Unless a flag says otherwise, adapters do not have to take turns.",
    "lora_config.max_lora_rank": "Unless a flag says otherwise, most adapters fit without a restart.",
    "lora_config.max_cpu_loras": "It is one higher, so that an adapter can be tried without evicting another.",
}
# And on a CPU, unless a flag says otherwise.
OWN_CPU_SETTINGS = {
    "model_config.dtype": "In float32 a cache hit does not change greedy text.",
    "cache_config.kv_cache_memory_bytes": "vLLM would take most of the memory, and leave none for a second worker.",
}
_CPU_KV_CACHE_BYTES = 4 << 30


@dataclass(frozen=True)
class ServeConfig:
    """What a command line comes to, once vLLM has filled in what depends on the model and the GPU."""

    parsed: Namespace
    args: Any
    resolved: Any
    chat_flags: ChatFlags

    def start_engine(self, stat_logger: type) -> Any:
        cache = Path(self.resolved.load_config.download_dir or hub_cache())
        with explaining_failed_start(self.parsed), timing_downloads(self.resolved.model_config.model, cache):
            return AsyncLLM.from_vllm_config(
                self.resolved,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[stat_logger],
                enable_log_requests=self.args.enable_log_requests,
                aggregate_engine_logging=self.args.aggregate_engine_logging,
                disable_log_stats=self.args.disable_log_stats,
            )


def serve_config(
    model: str,
    name: str,
    words: Sequence[str],
    kv_events_config: Any,
    tiers: VllmTiers | None = None,
    node: Node | None = None,
    role: Role | None = None,
    host: str = "127.0.0.1",
) -> ServeConfig:
    if not current_platform.device_type:
        raise SetupError("vLLM finds no GPU, and this build has no CPU kernels: use the transformers engine")
    if vllm.__version__.partition("+")[0] != TESTED_RELEASE:
        _log.warning(
            "vLLM %s has not been tested with this warmroute, which expects %s", vllm.__version__, TESTED_RELEASE
        )
    defaults = (_cpu_defaults() if current_platform.is_cpu() else {}) | _tracing_defaults()
    defaults |= {"max_loras": None, "max_lora_rank": None}
    parsed, chat_flags = parse_serve_flags(model, words, defaults)
    configure_logging_from_args(parsed)
    VllmChats.check_names(chat_flags)
    with explaining_failed_start(parsed):
        args = AsyncEngineArgs.from_cli_args(parsed)
        args.kv_events_config, args.served_model_name = kv_events_config, [name]
        size_slots(args)
        if node:
            _place_in_group(args, node)
        own_settings = take_own_settings(args) if role else {}
        if tiers:
            tiers.configure(parsed, args)
        if role:
            configure_transfers(args, role, host, own_settings)
        # The batch size and the tokens of a step depend on this: a server's are up to eight times those of a library.
        resolved = args.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=bool(node and node.rank))
    if role:
        keep_media_inputs(args, resolved)
    if resolved.model_config.runner_type == "pooling":
        refuse_role(role)
    if resolved.parallel_config.data_parallel_size > 1:
        _check_ranks(resolved)
    return ServeConfig(parsed, args, resolved, _settle_parsers(chat_flags, resolved))


def _check_ranks(resolved: Any) -> None:
    remedy = "use replicas, and not --data-parallel-size"
    if resolved.model_config.runner_type == "pooling":
        raise SetupError(f"vLLM cannot be told which rank is to embed a text: {remedy}")
    # vLLM makes each such rank an engine of its own, and all of those would then meet at the leader's one port.
    if resolved.parallel_config.nnodes_within_dp > 1 and not resolved.model_config.is_moe:
        raise SetupError(f"a rank can span nodes only if the model has experts: {remedy}")


def _place_in_group(args: Any, node: Node) -> None:
    if args.enable_lora or args.kv_offloading_size:
        raise SetupError("adapters and cache tiers work only within one node: take them out of the engine's --config")
    args.nnodes, args.node_rank, args.master_addr = node.nodes, node.rank, node.leader_host
    args.master_port, args.data_parallel_rpc_port = node.leader_ports


def _settle_parsers(flags: ChatFlags, resolved: Any) -> ChatFlags:
    model_config, grammars = resolved.model_config, resolved.structured_outputs_config
    if model_config.runner_type == "pooling":
        return flags
    if model_config.hf_config.model_type == "gpt_oss":
        # vLLM reads all its answers. `vllm serve` takes chats with tools even without a parser, and drops their calls.
        flags = replace(flags, tool_call_parser=flags.tool_call_parser or "openai")
        if flags.wants_choice:
            log_choice(Parsers(flags.tool_call_parser, grammars.reasoning_parser))
    if grammars.reasoning_parser or not flags.wants_choice:
        # vLLM picks some models' parser by itself, and can be given one inside --structured-outputs-config.
        return replace(flags, reasoning_parser=grammars.reasoning_parser or None)
    flags = flags.with_choice(VllmChats.choose_parsers(model_config, flags))
    grammars.reasoning_parser = flags.reasoning_parser or ""
    return flags


def _tracing_defaults() -> dict[str, Any]:
    """vLLM traces only if a flag says where to, and of the standard variables for the protocol it reads just one."""
    if (collector := find_collector()) is None:
        return {}
    os.environ["OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"] = collector.protocol
    # Our own provider has read these already. vLLM's waits for its collector at exit.
    os.environ.setdefault("OTEL_EXPORTER_OTLP_TIMEOUT", "2")
    if "service.name" not in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", ""):
        os.environ.setdefault("OTEL_SERVICE_NAME", "vllm")
    return {"otlp_traces_endpoint": collector.url}


def _cpu_defaults() -> dict[str, Any]:
    has_size = "VLLM_CPU_KVCACHE_SPACE" in os.environ
    return {"dtype": "float32"} | ({} if has_size else {"kv_cache_memory_bytes": _CPU_KV_CACHE_BYTES})
