"""Answers and errors in OpenAI's shapes."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from warmroute.frontend.exchange import Piece, Usage
from warmroute.protocol.errors import Fault, RequestError

Json = dict[str, Any]

_STATUS_AND_TYPE = {
    Fault.BAD_REQUEST: (400, "invalid_request_error"),
    Fault.UNAUTHENTICATED: (401, "invalid_request_error"),
    Fault.UNKNOWN_MODEL: (404, "invalid_request_error"),
    Fault.TOO_LARGE: (413, "invalid_request_error"),
    Fault.QUEUE_FULL: (429, "rate_limit_error"),
    Fault.ENGINE: (500, "server_error"),
    Fault.INTERNAL: (500, "server_error"),
    Fault.UNAVAILABLE: (503, "server_error"),
}


def error_status(error: RequestError) -> int:
    return _STATUS_AND_TYPE[error.fault][0]


def error_json(error: RequestError) -> Json:
    kind = _STATUS_AND_TYPE[error.fault][1]
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.fault.value}}


class Format(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model_name: str) -> None:
        self._head = {"id": self.id_prefix + secrets.token_hex(16), "created": int(time.time()), "model": model_name}

    def whole(self, pieces: Sequence[Piece], usage: Usage) -> Json:
        choices = [_choice(piece, self._whole_content(piece.text)) for piece in pieces]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": _usage(usage)}

    def opening_chunks(self, choices: int) -> list[Json]:
        return []

    def chunk(self, piece: Piece) -> Json:
        return self._chunk([_choice(piece, self._chunk_content(piece.text))])

    def usage_chunk(self, usage: Usage) -> Json:
        return self._chunk([]) | {"usage": _usage(usage)}

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    @abstractmethod
    def _whole_content(self, text: str) -> Json: ...

    @abstractmethod
    def _chunk_content(self, text: str) -> Json: ...


class ChatFormat(Format):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self, choices: int) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk([_choice(Piece(index, "", None), role)]) for index in range(choices)]

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _chunk_content(self, text: str) -> Json:
        return {"delta": {"content": text}}


class CompletionFormat(Format):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    _chunk_content = _whole_content


def _choice(piece: Piece, content: Json) -> Json:
    return {"index": piece.index, **content, "logprobs": None, "finish_reason": piece.finish_reason}


def _usage(usage: Usage) -> Json:
    counts: Json = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    return counts
