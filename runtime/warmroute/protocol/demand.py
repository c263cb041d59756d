"""What a frontend tells the autoscaler. A release may add fields; any other change needs a new path."""

from msgspec import Struct

DEMAND_PATH = "/internal/v1/demand"


class WorkerDemand(Struct, frozen=True):
    """A worker's load from all frontends together."""

    worker_id: str
    host: str
    # Requests that have their first token, and those that wait for it inside the engine.
    running: int
    waiting: int
    # 1 when it has no room, whichever of its limits that is due to.
    fullness: float
    cached_tokens: int


class FrontendDemand(Struct, frozen=True):
    queued: int
    # Totals since the frontend started. Requests that a full queue refused have arrived too.
    arrived: int
    completed: int
    # Those that take requests.
    workers: list[WorkerDemand]
