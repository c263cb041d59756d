"""What we read of a `chat.completion.chunk`, from an engine that answers a chat by itself."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Function(Struct):
    """A called function, or a further part of its arguments."""

    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    """One tool call's part of a chunk."""

    index: Count = 0
    id: str | None = None
    function: Function | None = None


class Message(Struct):
    """What a chunk adds to the answer."""

    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    function_call: Function | None = None


class TokenLogprob(Struct):
    """A token's logprob, with those of the likeliest tokens in its place."""

    token: str
    logprob: float
    top_logprobs: "list[TokenLogprob] | None" = None


class Logprobs(Struct):
    """The logprobs of a chunk's tokens."""

    content: list[TokenLogprob] | None = None


class Choice(Struct):
    """One choice's part of a chunk."""

    delta: Message
    logprobs: Logprobs | None = None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "content_filter"] | None = None
    stop_reason: Count | str | None = None


class PromptDetails(Struct):
    """What the usage says of the prompt."""

    cached_tokens: Count | None = None


class CompletionDetails(Struct):
    """What the usage says of the answer."""

    reasoning_tokens: Count | None = None


class Usage(Struct):
    """The engine's own counts of tokens."""

    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None


class Chunk(Struct):
    """One event of a streamed chat."""

    choices: Annotated[list[Choice], Meta(max_length=1)]
    usage: Usage | None = None
    error: object = None
