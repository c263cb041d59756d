"""What the Responses and Messages APIs share. Both see a chat as a list of typed items, in requests and in answers.

`ChatBuilder` gathers a request's items into chat messages, so that one conversation has the same token ids on every
API. `ItemFormatter` cuts the output into items, and gives a stream one item at a time.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field
from pydantic_core import from_json

from warmroute.frontend.apis.bodies import Count, Lenient, List, check_unknown
from warmroute.frontend.apis.http import encode_json
from warmroute.frontend.preprocess.input import ChatPrompt, GenerationInput
from warmroute.frontend.relay import PlainEvent
from warmroute.frontend.request import RequestContext
from warmroute.frontend.settings import MAX_STOP_CHARS, MAX_STOP_STRINGS
from warmroute.protocol.deltas import Details, FinishReason, ToolCall
from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import Sampling
from warmroute.scheduling.sequence import OutputChunk
from warmroute.text.template import without_billing_line

Json = dict[str, Any]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Stops = Annotated[
    List[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]], Field(max_length=MAX_STOP_STRINGS)
]
# vLLM wants a top_p of more than 0, by which clients mean the likeliest token alone.
_LEAST_TOP_P = 1e-6


class AgentBody(Lenient):
    """The fields that both APIs have, and those that vLLM adds to both."""

    # What another API calls some of this one's fields.
    OTHER_NAMES: ClassVar[Mapping[str, str]] = {}

    model: str | None = None
    """It can be left out where only one is served."""
    stream: bool = False
    temperature: float | None = Field(None, ge=0)
    top_p: Annotated[float, Field(ge=0, le=1), AfterValidator(lambda share: share or _LEAST_TOP_P)] | None = None
    top_k: Count | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    seed: _Int64 | None = None
    min_tokens: Count = Field(0, ge=0)
    ignore_eos: bool = False
    priority: _Int64 = 0
    """Lower goes first."""
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    """Requests with different salts share no cached prefix."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        body = super().from_fields(fields)
        check_unknown(body.model_extra or {})
        for name in sorted(_CHAT_ONLY & (body.model_extra or {}).keys()):
            raise RequestError(f"{name} is not a parameter of this API: use /v1/chat/completions", param=name)
        for name in sorted(cls.OTHER_NAMES.keys() & (body.model_extra or {}).keys()):
            raise RequestError(f"{name} is not a parameter of this API: use {cls.OTHER_NAMES[name]}", param=name)
        if "chat_template" in body.chat_template_kwargs:
            message = "chat_template_kwargs cannot bring a template: give the workers --chat-template"
            raise RequestError(message, param="chat_template_kwargs")
        return body

    def _input(self, chat: ChatPrompt, prompt_param: str, **fields: Any) -> GenerationInput:
        sampling = {name: getattr(self, name) for name in Sampling.__struct_fields__ if name in AgentBody.model_fields}
        sampling["seed"] = None if self.seed == -1 else self.seed
        return GenerationInput(
            prompts=[chat],
            prompt_param=prompt_param,
            is_streamed=self.stream,
            priority=self.priority,
            cache_salt=self.cache_salt,
            sampling=Sampling(**sampling),
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            **fields,
        )


# These would change the answer, and an unknown field is otherwise taken for a hint.
_CHAT_ONLY = frozenset(
    ("logit_bias", "allowed_token_ids", "bad_words", "response_format", "structured_outputs", "stop_token_ids", "n")
)


def required(fields: Mapping[str, Any], name: str, place: str) -> Any:
    """Returns a field that only some types of item have. `place` names the item, such as input[3]."""
    if fields.get(name) is None:
        raise RequestError(f"{place}.{name} is missing: add it", param=place.partition("[")[0])
    return fields[name]


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class ChatBuilder:
    """Collects items into the messages that a client of /v1/chat/completions would have sent."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        # Templates take only text from a tool, so its images follow the turn's last result, as the user's.
        self._tool_images: list[Json] = []

    def say(self, role: str, parts: list[Json]) -> None:
        if role == "system":
            parts = [rest for part in parts for rest in without_billing_line(part)]
        if role == "assistant":
            self._assistant().setdefault("content", []).extend(parts)
        elif parts or role == "user":
            self._append({"role": role, "content": _content(parts)})

    def think(self, reasoning: str) -> None:
        message = self._assistant(is_new_turn=lambda last: bool(last.get("content") or last.get("tool_calls")))
        message.setdefault("reasoning", []).append(reasoning)

    def call(self, call_id: str, name: str, arguments: str | Json) -> None:
        # The keys are in the order in which vLLM gives them to a template.
        call = {"id": call_id, "function": {"arguments": arguments, "name": name}, "type": "function"}
        self._assistant().setdefault("tool_calls", []).append(call)

    def give_result(self, call_id: str, parts: list[Json]) -> None:
        self._tool_images += [part for part in parts if part["type"] == "image_url"]
        content = _content([part for part in parts if part["type"] != "image_url"])
        self._messages.append({"role": "tool", "content": content, "tool_call_id": call_id})

    def messages(self, param: str) -> list[Json]:
        self._add_tool_images()
        if not self._messages:
            raise RequestError(f"{param} is empty: give at least one message", param=param)
        # A turn's text and reasoning can come in several items each, and have been collected in lists.
        for message in self._messages:
            if message["role"] == "assistant":
                message["content"] = _content(message["content"]) if "content" in message else None
                if "reasoning" in message:
                    message["reasoning"] = "".join(message["reasoning"])
        return self._messages

    def _assistant(self, is_new_turn: Callable[[Json], bool] = lambda _: False) -> Json:
        """Returns the message of the model's present turn, whose reasoning, text and calls are separate items."""
        if not self._messages or self._messages[-1]["role"] != "assistant" or is_new_turn(self._messages[-1]):
            self._append({"role": "assistant"})
        return self._messages[-1]

    def _append(self, message: Json) -> None:
        self._add_tool_images()
        self._messages.append(message)

    def _add_tool_images(self) -> None:
        if self._tool_images:
            self._messages.append({"role": "user", "content": self._tool_images})
            self._tool_images = []


def _content(parts: list[Json]) -> str | list[Json]:
    if len(parts) == 1 and parts[0]["type"] == "text":
        return str(parts[0]["text"])
    return parts or ""


@dataclass(slots=True, eq=False)
class OutputItem:
    """A run of reasoning, a run of text, or one tool call."""

    # "reasoning", "text", or the index of a tool call.
    part: Literal["text", "reasoning"] | int
    index: int
    pieces: list[str] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    # How many of the pieces a stream has sent. None means that it has not opened the item.
    sent_pieces: int | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def arguments(self) -> Json | None:
        """Returns a call's arguments, or None unless they are a whole JSON object. A string may have raw line ends."""
        with suppress(ValueError, RecursionError):
            if isinstance(parsed := json.loads(self.text, strict=False), dict):
                # This refuses what an answer could not hold, such as half of a surrogate pair.
                return dict(from_json(json.dumps(parsed), allow_inf_nan=False))
        return None


class ItemFormatter(ABC):
    """Does the part of a `Formatter` that does not depend on how an API spells its events.

    An engine can interleave its tool calls, and put text between their parts. Both APIs need one item to be closed
    before the next is opened, so an item waits until the call before it has whole arguments.
    """

    def __init__(self, context: RequestContext, *, shows_reasoning: bool = True) -> None:
        self._context = context
        self._items: list[OutputItem] = []
        self._finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._shows_reasoning = shows_reasoning
        self._calls: dict[int, OutputItem] = {}
        self._closed_items = 0

    @abstractmethod
    def _opening(self, item: OutputItem) -> bytes: ...

    @abstractmethod
    def _delta(self, item: OutputItem, text: str) -> bytes: ...

    @abstractmethod
    def _closing(self, item: OutputItem) -> bytes: ...

    @abstractmethod
    def _plain_delta(self, item: OutputItem) -> PlainEvent | None: ...

    def events(self, chunks: Sequence[OutputChunk]) -> bytes:
        self._add(chunks[0])
        events = []
        for item in self._items[self._closed_items :]:
            if item.sent_pieces is None:
                events.append(self._opening(item))
            if text := "".join(item.pieces[item.sent_pieces or 0 :]):
                events.append(self._delta(item, text))
            item.sent_pieces = len(item.pieces)
            is_open = item is self._items[-1] or (isinstance(item.part, int) and item.arguments() is None)
            if is_open and not self._finish_reason:
                break
            events.append(self._closing(item))
            self._closed_items += 1
        return b"".join(events)

    def plain_event(self, sent: OutputChunk) -> PlainEvent | None:
        return self._plain_delta(self._items[-1]) if self._closed_items == len(self._items) - 1 else None

    def _note_relayed(self, item: OutputItem, text: str) -> bytes:
        item.pieces.append(text)
        item.sent_pieces = len(item.pieces)
        return b""

    def _add(self, chunk: OutputChunk) -> None:
        details = chunk.details or Details()
        if details.reasoning and self._shows_reasoning:
            self._add_text("reasoning", details.reasoning)
        if chunk.text:
            self._add_text("text", chunk.text)
        for call in details.tool_calls:
            self._add_call(call)
        self._finish_reason, self._stop_reason = chunk.finish_reason, details.stop_reason

    def _add_text(self, part: Literal["text", "reasoning"], text: str) -> None:
        if not self._items or self._items[-1].part != part:
            self._items.append(OutputItem(part, len(self._items)))
        self._items[-1].pieces.append(text)

    def _add_call(self, call: ToolCall) -> None:
        if call.index not in self._calls:
            call_id = call.id or f"call_{os.urandom(12).hex()}"
            self._calls[call.index] = OutputItem(call.index, len(self._items), call_id=call_id)
            self._items.append(self._calls[call.index])
        item = self._calls[call.index]
        item.name = item.name or call.name or ""
        item.pieces.append(call.arguments)


def named_event(fields: Json) -> bytes:
    """Both APIs repeat an event's type on a line of its own, without which Anthropic's SDK drops it."""
    return b"event: %b\ndata: %b\n\n" % (fields["type"].encode(), encode_json(fields))
