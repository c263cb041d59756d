"""A token-level request and the pieces of its answer."""

from typing import Literal

from msgspec import Struct

FinishReason = Literal["stop", "length"]


class Sampling(Struct, frozen=True, omit_defaults=True):
    """None leaves the choice to the engine, which follows the model's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[int, float] | None = None


class Stopping(Struct, frozen=True, omit_defaults=True):
    max_tokens: int
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str: bool = False


class TokenRequest(Struct, frozen=True, omit_defaults=True):
    token_ids: list[int]
    stopping: Stopping
    sampling: Sampling = Sampling()
    cache_salt: str | None = None
    skip_special_tokens: bool = True


class Delta(Struct, frozen=True, array_like=True):
    """What one stream gained in one engine step. The text can lag the ids: part of a stop string is held back."""

    stream_id: int
    token_ids: list[int]
    text: str
    finish_reason: FinishReason | None = None
    # The engine's own count, on a stream's first delta. None from an engine that does not count.
    cached_tokens: int | None = None
