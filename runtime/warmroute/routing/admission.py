"""Whether a worker has room. A request that would only wait inside an engine waits in the frontend instead."""

from warmroute.routing.workers import Candidate

# Two of vLLM's default prefill chunks: one being computed and the next at hand.
MAX_QUEUED_PREFILL_TOKENS = 16_384


def has_room(candidate: Candidate) -> bool:
    worker, load = candidate.worker, candidate.load
    if not load.streams:
        return True
    free_tokens = (1 - worker.kv_usage) * worker.engine.total_blocks * worker.engine.block_size
    return (
        load.streams < worker.engine.max_running
        and load.queued_prefill_tokens < MAX_QUEUED_PREFILL_TOKENS
        and load.queued_prefill_tokens + candidate.new_tokens <= free_tokens
    )
