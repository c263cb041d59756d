"""Receives a JSON body, unpacks it and parses it, for any HTTP API.

Each step has a limit that is checked before its cost is paid, and each error names what is wrong and where.
"""

import asyncio
import json
import re
import zlib
from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails, from_json
from starlette.types import Receive

from warmroute.frontend.isolation import (
    BYTES_PER_BODY_BYTE,
    BYTES_PER_JSON_VALUE,
    JSON_BYTES,
    MemoryReservation,
    run_sized,
)
from warmroute.frontend.settings import (
    MAX_FIELDS,
    MAX_JSON_CONTAINERS,
    MAX_JSON_STRINGS,
    MAX_JSON_VALUES,
    FrontendSettings,
)
from warmroute.protocol.errors import ErrorCode, RequestError

_T = TypeVar("_T")
# Stops at the first wrong item. An error for each of a million would cost seconds and gigabytes.
List = Annotated[list[_T], Field(fail_fast=True)]
Count = Annotated[int, Field(lt=2**31)]
# Clients in typed languages send an empty object or list for a field that they have not filled in.
EmptyMeansUnset = BeforeValidator(lambda value: None if value in ({}, [], "") else value)
# In the place of an error, pydantic also names the member of a union that it tried.
_TYPE_NAMES = {"str", "int", "dict", "list", "bool"}


# With this, zlib reads the headers of both gzip and deflate.
_ANY_HEADER = zlib.MAX_WBITS | 32
# So much is unpacked in about 2 ms, and then the streams get a turn.
_UNPACKED_STEP_BYTES = 1 << 20
# A body of this size cannot have too many strings, and a look at each byte takes well under a millisecond.
_ROUGHLY_COUNTED_BYTES = 1 << 20
# Each JSON value but the first follows a comma or an opening bracket. So many values take a megabyte.
_FEW_MARKS = 1 << 14
# Anything but the escape of half a surrogate pair, and then such an escape if one follows. A run is bounded, so that
# other threads get a turn between two matches.
_UP_TO_LONE_SURROGATE = re.compile(
    r"((?:[^\\]++|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\(?!u[dD][89a-fA-F]).){0,10000}+)(\\u[dD][89a-fA-F]\w\w)?",
    re.DOTALL,
)


class Lenient(BaseModel):
    """An object of a request. As in OpenAI's API, null means unset, and unknown fields are kept aside."""

    # A default that can change is deep-copied for each request. So those of a body are frozen, or have a factory.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise RequestError(f"an object of the request has {len(fields)} fields: it can have {MAX_FIELDS}")
        return {k: v for k, v in fields.items() if v is not None}

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.from_fields(parse_json(text))

    @classmethod
    def from_fields(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise _explain(error) from None


_Body = TypeVar("_Body", bound=Lenient)


async def read_body(
    receive: Receive,
    headers: Mapping[str, str],
    body_type: type[_Body],
    settings: FrontendSettings,
    memory: MemoryReservation,
) -> tuple[_Body, int]:
    """Returns the parsed body, and its size when it is unpacked."""
    raw = await receive_body(receive, headers, settings, memory)
    size, few_values = len(raw), _rough_json_values(raw)
    text = decode_json_text(raw)
    del raw
    values = few_values or await run_sized(size, lambda: count_json_values(text), JSON_BYTES)
    memory.take(values * BYTES_PER_JSON_VALUE)
    # A few long strings take a millisecond or two, and would hold the GIL in a thread as well. Mending them is slower.
    if few_values and (fields := _parse_if_valid(text)) is not None:
        return body_type.from_fields(fields), size
    return await run_sized(size, lambda: body_type.parse(text), JSON_BYTES), size


async def receive_body(
    receive: Receive, headers: Mapping[str, str], settings: FrontendSettings, memory: MemoryReservation
) -> bytes:
    upload = _Upload(headers.get("content-encoding", "").strip().lower(), settings.body_bytes, memory)
    upload.check(int(headers.get("content-length") or 0))
    try:
        async with asyncio.timeout(settings.body_wait_s):
            while (part := await receive())["type"] == "http.request":
                await upload.add(part["body"])
                if not part["more_body"]:
                    return upload.whole()
    except TimeoutError:
        message = f"the body did not arrive within {settings.body_wait_s:g} s: send it again"
        raise RequestError(message, code=ErrorCode.TOO_SLOW) from None
    raise RequestError("the connection closed before the body was complete")


class _Upload:
    """The part of a body that has arrived so far."""

    def __init__(self, encoding: str, limit_bytes: int, memory: MemoryReservation) -> None:
        if encoding in ("br", "zstd", "compress"):
            raise RequestError(f"Content-Encoding {encoding[:100]!r} is not supported: use gzip, deflate or none")
        # Some Java clients put the character set in this header.
        self._unpacker = zlib.decompressobj(_ANY_HEADER) if encoding in ("gzip", "x-gzip", "deflate") else None
        self._limit_bytes = limit_bytes
        self._memory = memory
        self._chunks: list[bytes] = []
        self._sent_bytes = self._size = 0

    def check(self, size: int) -> None:
        if size > self._limit_bytes:
            raise RequestError(f"the body is over {self._limit_bytes} bytes: shorten it", code=ErrorCode.TOO_LARGE)

    async def add(self, data: bytes) -> None:
        self._sent_bytes += len(data)
        self.check(self._sent_bytes)
        if self._unpacker is None:
            self._keep(data)
            return
        while data:
            if self._unpacker.eof:
                # gzip allows several parts, one after another.
                self._unpacker = zlib.decompressobj(_ANY_HEADER)
            try:
                self._keep(self._unpacker.decompress(data, _UNPACKED_STEP_BYTES))
            except zlib.error as error:
                raise RequestError(f"the body cannot be unpacked as its Content-Encoding says ({error})") from None
            data = self._unpacker.unused_data or self._unpacker.unconsumed_tail
            await asyncio.sleep(0)

    def whole(self) -> bytes:
        if self._unpacker and not self._unpacker.eof:
            raise RequestError("the packed body ends early: send all of it")
        return b"".join(self._chunks)

    def _keep(self, data: bytes) -> None:
        self._size += len(data)
        self.check(self._size)
        self._memory.take(len(data) * BYTES_PER_BODY_BYTE)
        self._chunks.append(data)


def decode_json_text(raw: bytes) -> str:
    """Decodes any encoding that `json.loads`, and so `vllm serve`, takes."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise RequestError(f"the body is not valid UTF-8 at byte {error.start}: send it in that encoding") from None


def _rough_json_values(raw: bytes) -> int | None:
    """Returns a bound on the number of JSON values, if one pass shows them to be few. Marks in strings count too."""
    if len(raw) > _ROUGHLY_COUNTED_BYTES:
        return None
    # NumPy counts three times as fast as the methods of `bytes` do. Only a frontend needs it, and it takes 15 MB.
    import numpy as np

    codes = np.frombuffer(raw, np.uint8)
    marks = int(np.count_nonzero((codes == ord(",")) | (codes == ord("[")) | (codes == ord("{"))))
    return marks + 1 if marks <= _FEW_MARKS else None


def count_json_values(text: str) -> int:
    """Returns a bound on the number of JSON values, and refuses too many of any kind, however they are spelt."""
    if len(text) <= MAX_JSON_CONTAINERS:
        return text.count(",") + 1
    # What is left has a quote only at each end of a string.
    bare = text.replace("\\\\", "").replace('\\"', "")
    _check_count(bare.count('"') // 2, MAX_JSON_STRINGS, "strings and keys")
    structure = "".join(bare.split('"')[::2])
    containers = structure.count("{") + structure.count("[")
    _check_count(containers, MAX_JSON_CONTAINERS, "objects and arrays")
    values = structure.count(",") + containers
    _check_count(values, MAX_JSON_VALUES, "values")
    return values


def _parse_if_valid(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def parse_json(text: str) -> Any:
    try:
        try:
            return from_json(text)
        except ValueError:
            # JavaScript and Java cut a text by UTF-16 units, and so can leave half of an emoji at its end.
            return from_json(_UP_TO_LONE_SURROGATE.sub(lambda found: found[1] + "\ufffd" * bool(found[2]), text))
    except ValueError as error:
        raise RequestError(f"the body must be a JSON object: Invalid JSON: {error}") from None


def _check_count(count: int, limit: int, kind: str) -> None:
    if count > limit:
        raise RequestError(f"the body has over {limit} JSON {kind}: shorten it", code=ErrorCode.TOO_LARGE)


def _progress(problem: ErrorDetails) -> tuple[int, list[int], bool]:
    indexes = [part for part in problem["loc"] if isinstance(part, int)]
    return len(problem["loc"]), indexes, not problem["type"].endswith("_type")


def _explain(error: ValidationError) -> RequestError:
    # A union reports once for each of its members. The one that got furthest is the one that was meant.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=_progress)
    if not problem["loc"]:
        return RequestError("the body must be a JSON object")
    parts = [
        part
        for part in problem["loc"]
        if isinstance(part, int) or (part.isidentifier() and part.islower() and part not in _TYPE_NAMES)
    ]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:100]}" for part in parts).lstrip(".")
    return RequestError(f"{path}: {problem['msg'][:500]}", param=str(problem["loc"][0]))


_NOTHING: tuple[object, ...] = (False, "", [], {})
_LEAVE_OUT = "leave it out"
_NO_BEAMS = "there is no beam search, so sample several answers with n"
_FOR_ALL = "vLLM reads it only from --structured-outputs-config, so set it there"
# The parameters of OpenAI and vLLM that would change the answer and that we do not serve. Each has the values that ask
# for nothing, and the remedy.
UNSUPPORTED: dict[str, tuple[tuple[object, ...], str]] = {
    "best_of": ((1,), "ask for n answers with logprobs, and choose among them"),
    "use_beam_search": (_NOTHING, _NO_BEAMS),
    "early_stopping": (_NOTHING, _NO_BEAMS),
    "length_penalty": ((1,), _NO_BEAMS),
    "chat_template": (_NOTHING, "give the workers --chat-template"),
    "modalities": ((["text"],), "answers are text"),
    "structural_tag": (_NOTHING, "send it in structured_outputs"),
    "web_search_options": ((), _LEAVE_OUT),
    "typical_p": ((1,), _LEAVE_OUT),
    **dict.fromkeys(
        ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern", "guided_whitespace_pattern"),
        (_NOTHING, _FOR_ALL),
    ),
    # Unknown only to /v1/completions.
    **dict.fromkeys(
        ("tools", "tool_choice", "functions", "function_call", "top_logprobs"),
        ((*_NOTHING, "none", "auto"), "it belongs to /v1/chat/completions"),
    ),
    **dict.fromkeys(
        (  # noqa: SIM905
            "audio ec_transfer_params kv_transfer_params logits_processors logprob_token_ids media_io_kwargs "
            "mm_processor_kwargs prompt_embeds repetition_detection return_prompt_text return_token_offsets "
            "return_weight_versions routed_experts_prompt_start suffix vllm_xargs watermarking"
        ).split(),
        (_NOTHING, _LEAVE_OUT),
    ),
}


def check_unknown(fields: Mapping[str, object], *, within: str | None = None) -> None:
    for name in sorted(filter(UNSUPPORTED.__contains__, fields)):
        harmless, remedy = UNSUPPORTED[name]
        if fields[name] not in harmless:
            path = f"{within}.{name}" if within else name
            raise RequestError(f"{path} is not supported: {remedy}", param=within or name)
