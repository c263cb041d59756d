"""The record of a request: one log line that says where its time went and why its cache missed.

docs/requests.md describes the fields, which users' queries depend on. None holds a prompt's text or a key.
"""

import json
import logging
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from warmroute.observability.logs import is_json_log

_log = logging.getLogger("warmroute.requests")
_usage_log = logging.getLogger("warmroute.usage")

# What --request-log takes. With "hashes", a log of records is a trace.
RequestLog = Literal["on", "hashes", "off"]
# Each of a record's hashes stands for so many tokens. Less would be truer to the cache, and make a longer line.
HASHED_TOKENS = 128

StageName = Literal["read", "wake", "tokenize", "queue", "prefill", "decode", "send"]

_MESSAGE = "request"
# A gateway's records have another message, so that a log of both kinds counts no request twice.
_USAGE_MESSAGE = "usage"
_NUMBERS = (int, float, bool)
_BARE_VALUE = re.compile(r"[\w./:@+,-]+", re.ASCII)
_TEXT_FIELD = re.compile(r"""\b(\w+)=("(?:\\.|[^"\\])*"|\S+)""")
# What comes before the level is a time, and whatever `warmroute up` or kubectl has put in front.
_TEXT_LEVEL = re.compile(rf"(?:^| )(?:DEBUG|INFO|WARNING|ERROR) ({_MESSAGE} (?=id=))?")

_Tokens = Annotated[int, Meta(ge=0, lt=2**31)]


class Stage(NamedTuple):
    """A part of a request's life. It lasts until the next one begins."""

    name: StageName
    began_at: float


class HashedPrompt(Struct, frozen=True):
    """One prompt of a request, as a row of a trace."""

    tokens: _Tokens
    # The length of each choice's answer.
    answers: list[_Tokens]
    # With dots between them.
    hashes: str


class RequestRecord(Struct, kw_only=True, omit_defaults=True):
    """All that is said of one request. A field that is None is left out."""

    id: str
    trace_id: str | None = None
    session: str | None = None
    caller: str | None = None
    team: str | None = None
    route: str
    model: str | None = None
    adapter: str | None = None
    status: int
    outcome: str
    workers: list[str] = []
    priority: int = 0
    choices: int = 1
    arrived_at: float

    total_s: float
    first_token_s: float | None = None
    read_s: float | None = None
    wake_s: float | None = None
    tokenize_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    decode_s: float | None = None
    send_s: float | None = None

    prompt_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    predicted_cached_tokens: int | None = None
    cached_tokens: int | None = None
    host_tokens: int = 0
    storage_tokens: int = 0
    known_prefix_tokens: int | None = None
    never_seen_tokens: int | None = None
    evicted_tokens: int | None = None
    passed_over_tokens: int | None = None
    passed_over_worker: str | None = None

    # Hashes can be compared only between records with the same one.
    hash_key_id: str | None = None
    prompts: list[HashedPrompt] = []

    def set_stages(self, stages: Sequence[Stage], ended_at: float) -> None:
        """A request can be in a stage twice, and then has the sum."""
        for stage, until in with_ends(stages, ended_at):
            field = f"{stage.name}_s"
            setattr(self, field, round((getattr(self, field) or 0) + until - stage.began_at, 4))


class UsageRecord(Struct, kw_only=True, omit_defaults=True):
    """A gateway's record of one request: who has used what. The frontend's record has the same id."""

    id: str
    session: str | None = None
    caller: str | None = None
    team: str | None = None
    route: str
    model: str | None = None
    deployment: str | None = None
    status: int
    outcome: str
    arrived_at: float
    total_s: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    # The frontend was lost before it had told the last counts.
    is_estimated: bool = False


class RecordedTraffic(Struct, frozen=True):
    """The part of a record that a trace needs."""

    arrived_at: Annotated[float, Meta(ge=0, lt=1e12)]
    model: str | None = None
    hash_key_id: str | None = None
    prompts: list[HashedPrompt] = []


def with_ends(stages: Sequence[Stage], ended_at: float) -> Iterable[tuple[Stage, float]]:
    return ((stage, after.began_at) for stage, after in pairwise([*stages, Stage("send", ended_at)]))


def is_logged() -> bool:
    return _log.isEnabledFor(logging.INFO)


def write_record(record: RequestRecord | UsageRecord) -> None:
    log, message = (_log, _MESSAGE) if isinstance(record, RequestRecord) else (_usage_log, _USAGE_MESSAGE)
    fields = msgspec.to_builtins(record)
    if is_json_log():
        log.info(message, extra={"fields": fields})
    else:
        pairs = [f"{name}={value if type(value) in _NUMBERS else _as_text(value)}" for name, value in fields.items()]
        log.info("%s %s", message, " ".join(pairs))


def _as_text(value: object) -> str:
    """Gives logfmt, in which a client's text is quoted so that it cannot pass for another field."""
    if isinstance(value, list) and isinstance(value[0], str):
        value = ",".join(value)
    return (
        value if isinstance(value, str) and _BARE_VALUE.fullmatch(value) else json.dumps(value, separators=(",", ":"))
    )


def is_log_line(line: str) -> bool:
    return bool(_TEXT_LEVEL.search(line) or '"level' in line)


def read_record(line: str) -> RecordedTraffic | None:
    """Reads a record in either log format. Any other line gives None, and a damaged record a ValueError."""
    before, brace, rest = line.partition("{")
    if level := _TEXT_LEVEL.search(before):
        if not level[1]:
            return None
        texts = dict(_TEXT_FIELD.findall(line, level.end()))
        fields = {name: json.loads(text) if text[0] in '"[' else text for name, text in texts.items()}
    elif f'"{_log.name}' in rest or f"INFO {_MESSAGE} id=" in rest:
        fields = json.loads(brace + rest)
        # Docker and Loki wrap a line in an object of their own.
        if isinstance(wrapped := fields.get("log") or fields.get("line"), str):
            return read_record(wrapped)
        if fields.get("logger") != _log.name:
            return None
    else:
        return None
    return msgspec.convert(fields, RecordedTraffic, strict=False)
