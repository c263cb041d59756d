"""What a worker tells a frontend about its engine's KV cache: its size, and each change to what it holds."""

from typing import Annotated

from msgspec import Meta, Struct

_Positive = Annotated[int, Meta(gt=0)]


class EngineInfo(Struct, frozen=True):
    block_size: _Positive
    total_blocks: _Positive
    max_running: _Positive
    has_kv_events: bool


class CacheChange(Struct, frozen=True, omit_defaults=True):
    """Blocks by our own hashes. With `reset`, the blocks of earlier changes are gone."""

    block_size: _Positive
    reset: bool = False
    stored: list[int] = []
    removed: list[int] = []
