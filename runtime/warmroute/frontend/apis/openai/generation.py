"""What /v1/chat/completions and /v1/completions share: their parameters, their formatter's base, and their handler.

`handle_generation`, at the end, is where a request enters. The docstrings of bodies and of their fields are published
on the OpenAPI page.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar, get_args

import msgspec
from msgspec import UNSET, UnsetType
from pydantic import AfterValidator, Field, field_validator
from starlette.responses import Response

from warmroute.frontend.apis.bodies import Count, EmptyMeansUnset, Lenient, List, check_unknown
from warmroute.frontend.apis.http import MARK, HttpCall, encode_json, split_at_mark
from warmroute.frontend.apis.openai import replies
from warmroute.frontend.isolation import INLINE_INPUT_BYTES, run_sized
from warmroute.frontend.preprocess.input import GenerationInput, Truncation, constraint
from warmroute.frontend.relay import PlainEvent
from warmroute.frontend.request import RequestContext, Usage
from warmroute.frontend.settings import (
    MAX_LISTED_TOKENS,
    MAX_REQUEST_ID_CHARS,
    MAX_STOP_CHARS,
    MAX_STOP_STRINGS,
    MAX_TOP_LOGPROBS,
)
from warmroute.protocol.deltas import Details, Logprob, PositionLogprobs, ToolCall
from warmroute.protocol.errors import HTTP_STATUSES, RequestError
from warmroute.protocol.requests import Constraint, ConstraintKind, LogprobOptions, Sampling
from warmroute.scheduling.sequence import OutputChunk

TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
_Listed = Field(max_length=MAX_LISTED_TOKENS)
# vLLM's way to say that there is none.
_NO_SEED = -1
# OpenAI takes a top_p of 0 to mean the likeliest token alone. vLLM wants more than 0.
_LEAST_TOP_P = 1e-6
_GUIDED_KINDS: tuple[ConstraintKind, ...] = ("json", "regex", "choice", "grammar")
Reply = replies.ChatCompletion | replies.Completion
# JSON has no infinity. This is what OpenAI and vLLM send for it.
_LOWEST_LOGPROB = -9999.0


class Body(Lenient):
    """The body of any of this API's routes."""

    model: str | None = None
    """It can be left out where only one is served."""

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        body = super().from_fields(fields)
        check_unknown(body.model_extra or {})
        return body


class JsonSchema(Lenient):
    """A JSON schema that the answer must fit."""

    name: str = ""
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Lenient, frozen=True):
    """OpenAI's way to constrain the answer."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        if self.type != "json_schema":
            return [constraint(self.type, {"type": self.type, **(self.model_extra or {})}, param="response_format")]
        if self.json_schema is None:
            raise RequestError("response_format.json_schema is missing: put the schema in it", param="response_format")
        return [constraint("json", self.json_schema.definition, param="response_format")]


class StructuredOutputs(Lenient):
    """vLLM's way to constrain the answer. It takes one constraint."""

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: List[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None

    def constraints(self) -> list[Constraint]:
        check_unknown(self.model_extra or {}, within="structured_outputs")
        values = dict(self) | {"json": self.json_schema, "json_object": self.json_object or None}
        kinds = [kind for kind in get_args(ConstraintKind) if values[kind] is not None]
        if len(kinds) != 1:
            known = ", ".join(get_args(ConstraintKind))
            message = f"structured_outputs has {' and '.join(kinds) or 'no constraint'}: it takes one of {known}"
            raise RequestError(message, param="structured_outputs")
        return [constraint(kinds[0], values[kinds[0]], param="structured_outputs")]


class Constrained(Lenient):
    """The three ways to ask for a constrained answer: OpenAI's, vLLM's, and vLLM's older one."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        found = self.response_format.constraints()
        if self.structured_outputs:
            found += self.structured_outputs.constraints()
        for kind in _GUIDED_KINDS:
            # Clients of the older fields send those that they do not use as empty.
            if (value := getattr(self, f"guided_{kind}")) not in (None, "", []):
                found.append(constraint(kind, value, param=f"guided_{kind}"))
        if len(found) > 1:
            message = f"{found[0].param} and {found[1].param} both constrain the answer: send one of them"
            raise RequestError(message, param=found[1].param)
        return found[0] if found else None


class StreamOptions(Lenient, frozen=True):
    """What a stream says about token usage."""

    include_usage: bool = False
    """One last chunk has the usage, and no choices."""
    continuous_usage_stats: bool = False
    """With include_usage, every chunk also has the usage of its choice so far."""


class GenerationBody(Body, Constrained):
    """What the bodies of chats and of completions have in common."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = Field(None, max_length=MAX_REQUEST_ID_CHARS)
    """The header X-Request-Id goes before it."""
    priority: _Int64 = 0
    """Lower goes first."""
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    """Requests with different salts share no cached prefix."""
    truncate_prompt_tokens: Count | None = Field(None, ge=-1)
    """Keeps only so many of the prompt's tokens. -1 keeps as many as leave room for one more."""
    truncation_side: Literal["left", "right"] | None = None
    """The side that is cut. By default the left, but for a BOS that the tokenizer added."""

    n: Count = Field(1, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: Annotated[float, Field(ge=0, le=1), AfterValidator(lambda share: share or _LEAST_TOP_P)] | None = None
    top_k: Count | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    seed: _Int64 | None = None
    logit_bias: dict[int, Annotated[float, AfterValidator(lambda bias: min(max(bias, -100.0), 100.0))]] | None = None
    allowed_token_ids: Annotated[Annotated[List[int], Field(max_length=1 << 19)] | None, EmptyMeansUnset] = None
    bad_words: Annotated[List[_Stop], _Listed] | None = None
    thinking_token_budget: Count | None = Field(None, ge=-1)

    max_completion_tokens: Count | None = Field(None, ge=1)
    """Goes before max_tokens."""
    min_tokens: Count = Field(0, ge=0)
    ignore_eos: bool = False
    stop: _Stop | Annotated[List[_Stop], Field(max_length=MAX_STOP_STRINGS)] = Field(default_factory=list)
    stop_token_ids: Annotated[List[int], _Listed] = Field(default_factory=list)
    include_stop_str_in_output: bool = False

    echo: bool = False
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool = True
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    """Logprobs name a token as token_id:N."""

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_size_before_items(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > MAX_LISTED_TOKENS:
            raise ValueError(f"it can have {MAX_LISTED_TOKENS} tokens")
        return biases

    @abstractmethod
    def to_input(self) -> GenerationInput: ...

    def _shared_input(self) -> GenerationInput:
        """Returns all that chats and completions say in the same way."""
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs come only in a whole answer: turn stream off", param="prompt_logprobs")
        sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__}
        sampling["seed"] = None if self.seed == _NO_SEED else self.seed
        kept, top_tokens = self.truncate_prompt_tokens, self.prompt_logprobs
        return GenerationInput(
            prompts=(),
            n=self.n,
            is_streamed=self.stream,
            priority=self.priority,
            cache_salt=self.cache_salt,
            truncation=None if kept is None else Truncation(kept, self.truncation_side, "truncate_prompt_tokens"),
            sampling=Sampling(**sampling),
            constraint=self.constraint(),
            max_tokens_param="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop_str=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            spaces_between_special_tokens=self.spaces_between_special_tokens,
            prompt_logprobs=None if top_tokens is None else LogprobOptions(top_tokens, "prompt_logprobs"),
        )


_Body = TypeVar("_Body", bound=GenerationBody)


def error_reply(error: RequestError) -> replies.ErrorReply:
    status = HTTP_STATUSES[error.code]
    kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    return replies.ErrorReply(replies.ErrorDetail(str(error), kind, error.param, error.code.value))


class OpenAiFormatter(ABC, Generic[_Body]):
    """The `Formatter` of chats and completions. A subclass builds each one's replies."""

    id_prefix: ClassVar[str]

    def __init__(self, body: _Body, context: RequestContext) -> None:
        self._body = body
        self._context = context
        self._id = self.id_prefix + context.id
        self._created = int(time.time())
        self._model_name = context.shown_model
        self._counts_always = body.stream_options.include_usage and body.stream_options.continuous_usage_stats

    @abstractmethod
    def whole_reply(self, chunks: Sequence[OutputChunk]) -> Reply: ...

    @abstractmethod
    def chunk_reply(self, chunk: OutputChunk) -> Reply: ...

    def opening_replies(self) -> list[Reply]:
        return []

    def closing_replies(self) -> list[Reply]:
        return [self._reply([], self._usage())] if self._body.stream_options.include_usage else []

    def whole(self, chunks: Sequence[OutputChunk]) -> bytes:
        reply: Any = self.whole_reply(chunks)
        # The encoder holds the GIL, so with many logprobs the streams get a turn after each choice.
        reply.choices = [msgspec.Raw(encode_json(choice)) for choice in reply.choices]
        return encode_json(reply)

    def opening_events(self) -> bytes:
        return _events(self.opening_replies())

    def events(self, chunks: Sequence[OutputChunk]) -> bytes:
        return _events(map(self.chunk_reply, chunks))

    def closing_events(self) -> bytes:
        return _events(self.closing_replies()) + b"data: [DONE]\n\n"

    def error_event(self, error: RequestError) -> bytes:
        # No [DONE] follows, so that a client that skips this event still cannot take the stream for complete.
        return b"event: error\n" + _events([error_reply(error)])

    def keep_alive_event(self) -> bytes:
        return b": keep-alive\n\n"

    def plain_event(self, sent: OutputChunk) -> PlainEvent | None:
        details = sent.details
        if self._counts_always or self._body.return_token_ids or not sent.token_ids or (details and details.logprobs):
            return None
        part: Literal["text", "reasoning"] | int
        if details and details.tool_calls:
            part = details.tool_calls[-1].index
            sample = OutputChunk(sent.index, [], "", None, Details(tool_calls=[ToolCall(part, arguments=MARK)]))
        elif details and details.reasoning and not sent.text:
            part, sample = "reasoning", OutputChunk(sent.index, [], "", None, Details(MARK))
        else:
            part, sample = "text", OutputChunk(sent.index, [], MARK, None, None)
        return PlainEvent(*split_at_mark(self.events([sample])), part)

    @abstractmethod
    def _reply(self, choices: list[Any], usage: replies.TokenUsage | UnsetType) -> Reply: ...

    def _usage(self) -> replies.TokenUsage:
        return _token_usage(self._context.usage())

    def _usage_so_far(self, index: int) -> replies.TokenUsage | UnsetType:
        if not self._counts_always:
            return UNSET
        sequence = self._context.sequences[index]
        return _token_usage(Usage(len(sequence.prompt_ids), sequence.read_tokens))

    def _token(self, entry: Logprob) -> str:
        return f"token_id:{entry.token_id}" if self._body.return_tokens_as_token_ids else entry.text

    def _prompt_logprobs(self, chunk: OutputChunk) -> replies.PromptLogprobs | UnsetType:
        if self._body.prompt_logprobs is None or not chunk.details or not chunk.details.prompt_logprobs:
            return UNSET
        return [None, *map(_ranked, chunk.details.prompt_logprobs[1:])]


def _events(messages: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode_json(each) for each in messages])


def finite_logprob(entry: Logprob) -> float:
    """Replaces infinity, and also NaN, which is not above anything."""
    return entry.logprob if entry.logprob is not None and entry.logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def _ranked(position: PositionLogprobs) -> dict[str, replies.RankedToken]:
    return {
        str(entry.token_id): replies.RankedToken(finite_logprob(entry), entry.rank, entry.text) for entry in position
    }


def _token_usage(usage: Usage) -> replies.TokenUsage:
    return replies.TokenUsage(
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.prompt_tokens + usage.completion_tokens,
        UNSET if usage.cached_tokens is None else replies.PromptTokensDetails(usage.cached_tokens),
        UNSET if usage.reasoning_tokens is None else replies.CompletionTokensDetails(usage.reasoning_tokens),
    )


async def handle_generation(
    body_type: type[GenerationBody], formatter_type: type[OpenAiFormatter[Any]], call: HttpCall
) -> Response | None:
    """Reads the body, turns it into the neutral input, and answers it through the route's formatter."""
    body, context = await call.read_body(body_type), call.context
    context.adopt_id(body.request_id)
    context.select_model(body.model)
    generation = await run_sized(context.body_bytes, body.to_input, INLINE_INPUT_BYTES)
    return await call.answer(generation, formatter_type(body, context))
