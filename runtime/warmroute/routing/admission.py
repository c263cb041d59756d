"""Whether a worker has room. A request that would only wait inside an engine waits in the frontend instead."""

from warmroute.protocol.demand import WorkerDemand
from warmroute.routing.workers import WorkerState

# Two of vLLM's default prefill chunks: one being computed and the next at hand.
MAX_QUEUED_PREFILL_TOKENS = 16_384


def has_room(worker: WorkerState, new_tokens: int) -> bool:
    load = worker.load
    return not load.streams or (
        load.streams < worker.engine.max_running
        and load.queued_prefill_tokens < MAX_QUEUED_PREFILL_TOKENS
        and load.queued_prefill_tokens + new_tokens <= (1 - worker.kv_usage) * worker.capacity_tokens
    )


def worker_demand(worker: WorkerState, host: str) -> WorkerDemand:
    load = worker.load
    shares = (
        load.streams / worker.engine.max_running,
        load.queued_prefill_tokens / MAX_QUEUED_PREFILL_TOKENS,
        worker.kv_usage,
    )
    return WorkerDemand(
        worker_id=worker.id,
        host=host,
        running=load.streams - load.prefilling_streams,
        waiting=load.prefilling_streams,
        fullness=min(1, max(shares)) if load.streams else 0,
        cached_tokens=worker.index.cached_tokens,
    )
