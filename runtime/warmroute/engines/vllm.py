"""The one adapter on vLLM's `AsyncLLM`. Tested with vLLM 0.33.0."""

import asyncio
import itertools
import os
import re
import tempfile
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any, NoReturn

import msgspec
from vllm import exceptions
from vllm.config.kv_events import KVEventsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.inputs import tokens_input
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from warmroute.engines.cards import card_from_tokenizer
from warmroute.engines.engine import Engine, EngineDiedError, EngineOutput, EngineSettings, Publish
from warmroute.engines.flags import refuse_joined_flags
from warmroute.engines.model_files import fetch_model
from warmroute.engines.vllm_events import follow_events
from warmroute.protocol.errors import RequestError, SetupError, first_line
from warmroute.protocol.frames import EngineInfo
from warmroute.protocol.requests import Sampling, TokenRequest

# vLLM would take most of the machine's memory, which leaves none for a second worker.
_CPU_KV_CACHE_BYTES = 4 << 30
_FINISH_REASONS = (None, "stop", "length")


class VllmEngine(Engine):
    needs_warm_up = True

    def __init__(self, model: str, settings: EngineSettings) -> None:
        args = _engine_args(model, settings.name, settings.args)
        # Events hold prompts' tokens, so they go through a private folder and not through a port.
        self._sockets = tempfile.TemporaryDirectory(prefix="warmroute-")
        self._events = args.kv_events_config = KVEventsConfig(
            enable_kv_cache_events=True,
            endpoint=f"ipc://{self._sockets.name}/events",
            replay_endpoint=f"ipc://{self._sockets.name}/replay",
        )
        self._kv_usage = 0.0
        self._request_ids = itertools.count()
        try:
            self._llm = AsyncLLM.from_engine_args(args, stat_loggers=[self._usage_logger()])
        except Exception as error:
            _explain_failed_start(error, args)
        config, cache = self._llm.model_config, self._llm.vllm_config.cache_config
        self._defaults = {
            name: value
            for name, value in config.get_diff_sampling_param().items()
            if name in Sampling.__struct_fields__
        }
        self.card = card_from_tokenizer(
            self._llm.get_tokenizer(),
            source=f"{model}@{getattr(config.hf_config, '_commit_hash', None) or config.revision}",
            generation_eos=config.try_get_generation_config().get("eos_token_id"),
            context_tokens=config.max_model_len,
        )
        block_size = cache.effective_attention_block_size or cache.block_size
        self.info = EngineInfo(
            block_size=block_size,
            total_blocks=(cache.kv_cache_size_tokens or cache.num_gpu_blocks * block_size) // block_size,
            max_running=self._llm.scheduler_config.max_num_seqs,
            has_kv_events=True,
        )
        self.accelerator = current_platform.device_type

    async def generate(self, request: TokenRequest) -> AsyncGenerator[EngineOutput, None]:
        stopping = request.stopping
        try:
            params = SamplingParams(
                **self._defaults | _chosen(request.sampling),
                max_tokens=stopping.max_tokens,
                min_tokens=stopping.min_tokens,
                ignore_eos=stopping.ignore_eos,
                stop_token_ids=list(stopping.stop_token_ids),
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = tokens_input(request.token_ids, cache_salt=request.cache_salt)
            async with aclosing(self._llm.generate(prompt, params, str(next(self._request_ids)))) as outputs:
                async for output in outputs:
                    choice = output.outputs[0]
                    if choice.finish_reason not in _FINISH_REASONS:
                        raise RuntimeError(f"vLLM ended the request with {choice.finish_reason!r}")
                    yield EngineOutput(choice.token_ids, choice.finish_reason, output.num_cached_tokens)
        except Exception as error:
            if self._llm.errored:
                raise EngineDiedError("vLLM's engine process died") from error
            if isinstance(error, exceptions.VLLMClientError | ValueError):
                raise RequestError(str(error), param=getattr(error, "parameter", None)) from None
            raise

    async def run(self, publish: Publish) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(
                follow_events(self._events.endpoint, self._events.replay_endpoint, publish, self.empty_cache)
            )
            while not self._llm.errored:
                await asyncio.sleep(0.5)
            raise EngineDiedError("vLLM's engine process died")

    async def empty_cache(self) -> None:
        """Requests that are running compute their prompts again, and go on."""
        await self._llm.reset_prefix_cache(reset_running_requests=True)

    def kv_usage(self) -> float:
        return self._kv_usage

    def close(self) -> None:
        self._llm.shutdown()
        self._sockets.cleanup()

    def _usage_logger(self) -> type:
        engine = self

        class UsageLogger(StatLoggerBase):  # type: ignore[misc]
            def __init__(self, vllm_config: object, engine_index: int = 0) -> None:
                pass

            def record(self, scheduler_stats: Any, *args: object, **kwargs: object) -> None:
                if scheduler_stats is not None:
                    engine._kv_usage = scheduler_stats.kv_cache_usage

            def log_engine_initialized(self) -> None:
                pass

        return UsageLogger


def _chosen(sampling: Sampling) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(sampling).items() if value is not None}


class _Parser(FlexibleArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments"):
            # Names only: a value can be a key, and this line ends up in the resource's status.
            message = " ".join(["unrecognized arguments:", *re.findall(r"(?<= )--[\w-]+", message)])
        raise SetupError(f"vLLM cannot use its flags ({message}): see `vllm serve --help=all`")


def _engine_args(model: str, name: str, flags: Sequence[str]) -> Any:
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
        _explain_failed_start(error, parsed)
    if args.kv_events_config is not None:
        raise SetupError("the worker sets up vLLM's KV events itself: remove --kv-events-config")
    if args.data_parallel_size > 1:
        raise SetupError("a worker has one cache: remove --data-parallel-size, and run more replicas instead")
    return args


def _explain_failed_start(error: Exception, args: Any) -> NoReturn:
    if isinstance(error, OSError | ValueError) and ":" not in args.model:
        # Raises with a better message if the fault is the model's name.
        fetch_model(args.model, args.revision, weights=False)
    cause = error.errors()[0]["msg"] if hasattr(error, "errors") else error
    raise SetupError(f"vLLM could not start {args.model}: {first_line(cause)}") from error
