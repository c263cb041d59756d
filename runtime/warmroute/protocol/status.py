"""What a frontend tells `warmroute status`. A release may add fields; any other change needs a new path.

It holds no address and nothing of any one request.
"""

from typing import Literal

from msgspec import Struct

STATUS_PATH = "/internal/v1/status"

State = Literal["serving", "draining", "silent", "set-aside"]


class WorkerReport(Struct, frozen=True):
    id: str
    state: State
    # From all frontends together: requests that have their first token, and those that wait for it in the engine.
    running: int
    waiting: int
    max_running: int
    # Shares of the KV cache: held by running requests, and holding any block that a prompt could hit.
    kv_usage: float
    kv_fill: float
    # Each rate is of recent requests. The count before it is since the start, and 0 means that there is no rate yet.
    prompt_tokens: int
    hit_rate: float
    # These two are of this frontend's requests alone.
    routed_tokens: int
    predicted_hit_rate: float


class ModelReport(Struct, frozen=True):
    name: str
    queued: int
    workers: list[WorkerReport]


class FrontendReport(Struct, frozen=True):
    models: list[ModelReport]
