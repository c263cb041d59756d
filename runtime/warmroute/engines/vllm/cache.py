"""Reads the layout of vLLM's KV cache, and subscribes to the events that tell what it holds."""

import tempfile
from collections.abc import Awaitable, Callable
from typing import Any

from vllm.config.kv_events import KVEventsConfig

from warmroute.engines.engine import Publish
from warmroute.engines.vllm.events import follow_events
from warmroute.protocol.cache import EngineInfo


class VllmCache:
    """The worker's view of one vLLM engine's KV cache."""

    def __init__(self) -> None:
        # Events hold prompts' tokens, so they go through a private folder and not through a port.
        self._sockets = tempfile.TemporaryDirectory(prefix="warmroute-")
        self._events = KVEventsConfig(
            enable_kv_cache_events=True,
            endpoint=f"ipc://{self._sockets.name}/events",
            replay_endpoint=f"ipc://{self._sockets.name}/replay",
        )

    def configure(self, args: Any) -> None:
        """Changes vLLM's engine arguments, before the engine is built from them."""
        args.kv_events_config = self._events

    def engine_info(self, llm: Any) -> EngineInfo:
        cache = llm.vllm_config.cache_config
        block_size = cache.effective_attention_block_size or cache.block_size
        return EngineInfo(
            block_size=block_size,
            total_blocks=(cache.kv_cache_size_tokens or cache.num_gpu_blocks * block_size) // block_size,
            max_running=llm.scheduler_config.max_num_seqs,
            has_kv_events=True,
        )

    async def follow(self, publish: Publish, empty_cache: Callable[[], Awaitable[object]]) -> None:
        await follow_events(self._events.endpoint, self._events.replay_endpoint, publish, empty_cache)

    def close(self) -> None:
        self._sockets.cleanup()
