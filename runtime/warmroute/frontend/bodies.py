"""The bodies of chat and completion requests, and the token-level requests that they stand for."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, field_validator, model_validator

from warmroute.frontend.prompts import PromptEncoder
from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import Sampling, Stopping, TokenRequest

_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
_Count = Annotated[int, Field(lt=2**31)]
_T = TypeVar("_T")
# Stops at the first wrong item. An error for each of a million would cost seconds and gigabytes.
_List = Annotated[list[_T], Field(fail_fast=True)]
_LEGACY_MAX_TOKENS = 16
_MAX_MESSAGES = 16_384
_MAX_BIASED_TOKENS = 4096

# Parameters of OpenAI and vLLM that would change the answer and that we do not serve, with the values that ask for
# nothing. They are refused by name, so that none is silently ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "spaces_between_special_tokens": (True,),
    "tool_choice": ("none", "auto"),
    **dict.fromkeys(
        (  # noqa: SIM905
            "allowed_token_ids audio bad_words chat_template continue_final_message documents echo functions "
            "guided_choice guided_grammar guided_json guided_regex logprobs prompt_embeds prompt_logprobs "
            "reasoning_effort return_token_ids structured_outputs suffix tools top_logprobs truncate_prompt_tokens "
            "thinking_token_budget use_beam_search verbosity web_search_options"
        ).split(),
        (False, "", [], {}),
    ),
}


class _Lenient(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class StreamOptions(_Lenient):
    include_usage: bool = False


class Body(_Lenient):
    prompt_param: ClassVar[str]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: _Count = Field(1, ge=1)
    max_tokens: _Count | None = Field(None, ge=1)
    min_tokens: _Count = Field(0, ge=0)
    ignore_eos: bool = False
    stop: _Stop | Annotated[_List[_Stop], Field(max_length=64)] = []
    stop_token_ids: _List[int] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    priority: _Int64 = 0
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    seed: _Int64 | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_size_before_items(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > _MAX_BIASED_TOKENS:
            raise ValueError(f"it can have {_MAX_BIASED_TOKENS} tokens")
        return biases

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            raise _explain(error) from None
        for name, value in (body.model_extra or {}).items():
            # On a legacy completion `logprobs: 0` asks for the chosen token's, and 0 equals False.
            asks = name == "logprobs" and value is not False
            if name in _UNSUPPORTED and (asks or value not in _UNSUPPORTED[name]):
                raise RequestError(f"{name} is not supported: leave it out", param=name)
        return body

    @property
    def choices(self) -> int:
        return self.n

    def token_requests(self, encoder: PromptEncoder) -> list[TokenRequest]:
        """One for each choice: n for the first prompt, then n for the next."""
        encoder.check_ids(self.stop_token_ids, param="stop_token_ids")
        encoder.check_ids(self.logit_bias or (), param="logit_bias")
        requests = []
        for token_ids in self._encode_prompts(encoder):
            stopping = self._stopping(len(token_ids), encoder.context_tokens)
            for choice in range(self.n):
                sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__}
                if self.seed is not None:
                    # As in vLLM, or all n choices would be the same.
                    sampling["seed"] = (self.seed + choice + 2**63) % 2**64 - 2**63
                requests.append(
                    TokenRequest(token_ids, stopping, Sampling(**sampling), self.cache_salt, self.skip_special_tokens)
                )
        return requests

    def _stopping(self, prompt_tokens: int, context_tokens: int) -> Stopping:
        room = context_tokens - prompt_tokens
        if not prompt_tokens:
            raise RequestError("the prompt is empty: give at least one token", param=self.prompt_param)
        if room < 1:
            raise RequestError(
                f"the prompt has {prompt_tokens} tokens, which leaves no room in the context of {context_tokens}: "
                "shorten it",
                param=self.prompt_param,
            )
        max_tokens = self._max_tokens(room)
        if max_tokens > room:
            param = "max_completion_tokens" if getattr(self, "max_completion_tokens", None) else "max_tokens"
            raise RequestError(
                f"the prompt's {prompt_tokens} tokens and {param} of {max_tokens} exceed the context of "
                f"{context_tokens}: ask for at most {room}",
                param=param,
            )
        if self.min_tokens > max_tokens:
            raise RequestError(f"min_tokens is {self.min_tokens}: it can be at most {max_tokens}", param="min_tokens")
        return Stopping(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop_str=self.include_stop_str_in_output,
        )

    @abstractmethod
    def _max_tokens(self, room: int) -> int: ...

    @abstractmethod
    def _encode_prompts(self, encoder: PromptEncoder) -> list[list[int]]: ...


class ContentPart(_Lenient):
    type: str
    text: str = ""


class Message(_Lenient):
    role: str
    content: str | _List[ContentPart] = ""

    def for_template(self) -> dict[str, Any]:
        content = self.content
        if not isinstance(content, str):
            if other := next((part.type for part in content if part.type != "text"), None):
                raise RequestError(f"content of type {other!r} is not supported: send text only", param="messages")
            content = "\n".join(part.text for part in content)
        return {**(self.model_extra or {}), "role": self.role, "content": content}


class ChatBody(Body):
    prompt_param = "messages"

    messages: _List[Message] = Field(min_length=1, max_length=_MAX_MESSAGES)
    max_completion_tokens: _Count | None = Field(None, ge=1)
    add_generation_prompt: bool = True
    # The template writes the special tokens, so the tokenizer must not add a second BOS.
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    def _max_tokens(self, room: int) -> int:
        return self.max_completion_tokens or self.max_tokens or room

    def _encode_prompts(self, encoder: PromptEncoder) -> list[list[int]]:
        variables = {"add_generation_prompt": self.add_generation_prompt, **self.chat_template_kwargs}
        text = encoder.render([message.for_template() for message in self.messages], variables)
        return [encoder.encode(text, add_special_tokens=self.add_special_tokens, param="messages")]


class CompletionBody(Body):
    prompt_param = "prompt"

    prompt: str | _List[StrictInt] | _List[str] | _List[_List[StrictInt]]
    add_special_tokens: bool = True

    @property
    def choices(self) -> int:
        return self.n * len(self._prompts())

    def _prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    def _max_tokens(self, room: int) -> int:
        return self.max_tokens or min(room, _LEGACY_MAX_TOKENS)

    def _encode_prompts(self, encoder: PromptEncoder) -> list[list[int]]:
        encoded = []
        for prompt in self._prompts():
            if isinstance(prompt, str):
                encoded.append(encoder.encode(prompt, add_special_tokens=self.add_special_tokens, param="prompt"))
            else:
                encoder.check_ids(prompt, param="prompt")
                encoded.append(prompt)
        return encoded


def _explain(error: ValidationError) -> RequestError:
    # A union reports once for each of its members. The one that got furthest is the one that was meant.
    problem = max(error.errors(include_url=False, include_input=False), key=lambda problem: len(problem["loc"]))
    if not problem["loc"]:
        return RequestError(f"the body must be a JSON object: {problem['msg']}")
    parts = [part for part in problem["loc"] if isinstance(part, int) or (part.isidentifier() and part != "str")]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts).lstrip(".")
    return RequestError(f"{path}: {problem['msg']}", param=str(problem["loc"][0]))
