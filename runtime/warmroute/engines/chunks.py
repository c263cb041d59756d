"""What we read of a `chat.completion.chunk`, from an engine that answers a chat by itself."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_Count = Annotated[int, Meta(ge=0, lt=2**31)]


class Function(Struct):
    name: str | None = None
    arguments: str | None = None


class Call(Struct):
    index: _Count = 0
    id: str | None = None
    function: Function | None = None


class Message(Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Call] | None = None
    function_call: Function | None = None


class TokenLogprob(Struct):
    token: str
    logprob: float
    top_logprobs: "list[TokenLogprob] | None" = None


class Logprobs(Struct):
    content: list[TokenLogprob] | None = None


class Choice(Struct):
    delta: Message
    logprobs: Logprobs | None = None
    finish_reason: Literal["stop", "length", "tool_calls", "function_call", "content_filter"] | None = None
    stop_reason: _Count | str | None = None


class PromptDetails(Struct):
    cached_tokens: _Count | None = None


class CompletionDetails(Struct):
    reasoning_tokens: _Count | None = None


class Usage(Struct):
    prompt_tokens: _Count = 0
    completion_tokens: _Count = 0
    prompt_tokens_details: PromptDetails | None = None
    completion_tokens_details: CompletionDetails | None = None


class Chunk(Struct):
    choices: Annotated[list[Choice], Meta(max_length=1)]
    usage: Usage | None = None
    error: object = None
