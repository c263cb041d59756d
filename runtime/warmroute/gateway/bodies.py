"""Reads the little that a gateway needs of a request's body. Checking the rest is left to the frontend."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw, Struct
from pydantic_core import from_json

from warmroute.frontend.apis.bodies import count_json_values, decode_json_text, parse_json
from warmroute.frontend.settings import FrontendSettings
from warmroute.protocol.errors import DECODE_ERRORS, RequestError
from warmroute.text.template import without_billing_line

# A bare prompt has no turns, so its conversation is told by so many characters or token ids at its start.
_PROMPT_OPENING = 1024
# A first user message comes within so many, after those of the system.
_OPENING_MESSAGES = 8
# A message that is larger takes too long to parse here. Its first bytes stand for it.
_MAX_OPENING_BYTES, _STANDING_BYTES = 128 << 10, 32 << 10
# These two bound the time that a body can take from other requests.
_MAX_PARTS, _MAX_MEDIA = 64, 1024
# No model has room for more, so the frontend will refuse the request or cut it short.
_MAX_OUTPUT_TOKENS = 1 << 20
_INLINE_MEDIA = re.compile(rb'(?:;base64,|"data": ?")[^"]*+')
# An image takes about as many tokens as so many bytes of text, whatever its own size.
_MEDIA_BYTES = 4096
_ABSENT = Raw(b"null")


class BodyOutline(Struct):
    """The fields of a body that matter here, in all the APIs. Those that are `Raw` have only been skipped over."""

    model: str | None = None
    prompt_cache_key: Raw = _ABSENT
    max_tokens: Raw = _ABSENT
    max_completion_tokens: Raw = _ABSENT
    max_output_tokens: Raw = _ABSENT
    n: Raw = _ABSENT
    system: Raw = _ABSENT
    instructions: Raw = _ABSENT
    messages: Raw = _ABSENT
    input: Raw = _ABSENT
    prompt: Raw = _ABSENT

    @property
    def choices(self) -> int:
        return min(_count(self.n) or 1, FrontendSettings.choices)

    @property
    def output_limit(self) -> int | None:
        return _count(self.max_completion_tokens) or _count(self.max_tokens) or _count(self.max_output_tokens)

    def conversation(self) -> bytes:
        """Returns something that all turns of a conversation have in common: its text up to the first user message."""
        if key := _parsed(self.prompt_cache_key):
            return repr(key).encode()
        if isinstance(prompt := _parsed(self.prompt), str | list):
            return repr(prompt[:_PROMPT_OPENING]).encode()
        texts = [*_texts(_parsed(self.system)), *_texts(_parsed(self.instructions))]
        for message in map(_parsed, _opening(self.input if self.messages == _ABSENT else self.messages)):
            is_item = isinstance(message, dict)
            texts += _texts(message.get("content") if is_item else message)
            if not is_item or message.get("role") not in ("system", "developer"):
                break
        return "".join(texts).encode()


_decode = msgspec.json.Decoder(BodyOutline).decode


def quick_outline(body: bytes) -> BodyOutline | None:
    """Returns None for a body that is not plain JSON in UTF-8, or whose model is no string."""
    try:
        return _decode(body)
    except DECODE_ERRORS:
        return None


def lenient_outline(body: bytes) -> BodyOutline:
    """Takes whatever a frontend takes, such as UTF-16 or half of an emoji, and refuses the rest in the same words."""
    count_json_values(text := decode_json_text(body))
    if not isinstance(fields := parse_json(text), dict):
        raise RequestError("the body must be a JSON object")
    if not isinstance(fields.get("model"), str | None):
        raise RequestError("model: Input should be a valid string", param="model")
    return _decode(msgspec.json.encode({name: fields.get(name) for name in BodyOutline.__struct_fields__}))


def text_bytes(body: bytes) -> int:
    """Returns the body's size as a guide to its tokens."""
    if b"base64" not in body:
        return len(body)
    media = islice(_INLINE_MEDIA.finditer(body), _MAX_MEDIA)
    return len(body) - sum(max(0, each.end() - each.start() - _MEDIA_BYTES) for each in media)


def _count(raw: Raw) -> int | None:
    value = _parsed(raw) if len(raw) < 10 else None
    return min(value, _MAX_OUTPUT_TOKENS) if isinstance(value, int) and value > 0 else None


def _parsed(raw: Raw) -> Any:
    try:
        if len(raw) > _MAX_OPENING_BYTES:
            return bytes(memoryview(raw)[:_STANDING_BYTES]).decode(errors="replace")
        # This is the frontend's parser. msgspec takes values that are too deep for `repr`.
        return from_json(bytes(raw))
    except ValueError:
        return None


# Decodes the first items of a JSON array, and only skips over the others.
_Opening = msgspec.defstruct(
    "_Opening", [(f"item{number}", Raw, _ABSENT) for number in range(_OPENING_MESSAGES)], array_like=True
)


def _opening(messages: Raw) -> tuple[Raw, ...]:
    try:
        return msgspec.structs.astuple(msgspec.json.decode(messages, type=_Opening))
    except DECODE_ERRORS:
        # The Responses API takes a bare string too.
        return (messages,)


def _texts(content: object) -> Iterator[str]:
    """A client can send the same message as a string in one turn, and as parts with a cache marker in the next."""
    for part in content[:_MAX_PARTS] if isinstance(content, list) else [content]:
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            yield from (rest["text"] for rest in without_billing_line({"text": text}))
        elif isinstance(part, dict):
            # An image, in whichever API's form.
            yield repr(part.get("image_url") or part.get("source"))
