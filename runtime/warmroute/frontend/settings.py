"""The bounds on what clients can make a frontend hold, which docs/api.md lists, and the frontend's timings."""

from dataclasses import dataclass

from warmroute.observability.records import RequestLog
from warmroute.routing.workers import FIRST_REST_S
from warmroute.scheduling.settings import SchedulerSettings

MAX_MESSAGES = 16_384
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_TOOLS = 4096
# Of one request for embeddings or scores. It is OpenAI's limit, and twice vLLM's.
MAX_POOLED_INPUTS = 2048
# Of the body, and of a tool or another object with named fields, known or not.
MAX_FIELDS = 1024
# Of logit_bias, stop_token_ids and bad_words.
MAX_LISTED_TOKENS = 4096
# Of a schema, a regex, a grammar or all the choices. OpenAI allows a schema 120,000 characters of names and values.
MAX_CONSTRAINT_CHARS = 256 << 10
MAX_TOOLS_CHARS = 2 << 20
# An engine can have a lower limit: vLLM's is 20 unless --max-logprobs raises it.
MAX_TOP_LOGPROBS = 1024
# Logprobs of one request that its client has yet to read. Writing so many holds up every stream for about 50 ms.
MAX_HELD_LOGPROBS = 1 << 19
# Room for a prompt of a million token ids. Parsing that holds up every stream for most of a tenth of a second.
MAX_JSON_VALUES = 1_100_000
# Objects and arrays take ten times as long, and strings, keys among them, five times.
MAX_JSON_CONTAINERS = 1 << 17
MAX_JSON_STRINGS = 1 << 19
# Each choice takes its own copy of the prompt to a worker, and of its echo to the client.
MAX_CHOICES_BYTES = 64 << 20
MAX_REQUEST_ID_CHARS = 256
# To one HTTP port. It is more streams than one frontend's core can feed.
MAX_CONNECTIONS = 16_384
# How long a client may take none of an answer that is waiting for it.
STALLED_READER_S = 300


@dataclass(frozen=True)
class FrontendSettings(SchedulerSettings):
    """The limits that a flag or a kind of process can change, and the frontend's timings."""

    # A million tokens of text are about 4 MB.
    body_bytes: int = 16 << 20
    body_wait_s: float = 120
    # What all open requests may take together, by the estimates in isolation.py.
    memory_bytes: int = 512 << 20
    # The prompts of one request, times its n.
    choices: int = 256
    queue_depth: int = 1024
    queue_bytes: int = 64 << 20
    # The logprobs of one request that its client has yet to read.
    held_logprobs: int = MAX_HELD_LOGPROBS
    stalled_reader_s: float = STALLED_READER_S
    request_log: RequestLog = "on"
    # A stream's status is held back for this long, so that a request that fails quickly gets an error status.
    status_held_s: float = 5
    # A stream is silent for at most twice this. The shortest common limit of a proxy is 30 s.
    keep_alive_s: float = 10
    # A worker's silence is counted in checks and not timed, so that a pause of the frontend's own is not held against
    # it. After 1.5 s it gets no new requests, and after 4 s its streams move.
    check_s: float = 0.25
    quiet_checks: int = 6
    frozen_checks: int = 16
    first_rest_s: float = FIRST_REST_S
    # After its first listing, how long workers may take to register again with an etcd that has come back empty.
    registration_s: float = 0
