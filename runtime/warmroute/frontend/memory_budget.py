"""The bound on the memory that all open requests take together, over HTTP and gRPC."""

from collections import Counter

from warmroute.protocol.errors import Fault, RequestError

# Measured with benchmarks/live/rough_clients.py. A body is held as it came, parsed, and as a prompt for a worker.
BYTES_PER_BODY_BYTE = 4
# A parsed number or short string, and its place in a list.
BYTES_PER_JSON_VALUE = 64
# A logprob, from the worker's frame to its place in the answer.
BYTES_PER_SCORE = 320
# A request that holds more than this is large. An agent's chat of 200,000 tokens is not.
_LARGE_BYTES = 8 << 20
# What is left is kept for small requests, and for other callers.
_SHARE_FOR_LARGE = 1 / 2
_SHARE_FOR_ONE_CALLER = 7 / 8
_RETRY_AFTER_S = 2


class MemoryBudget:
    """Counts an estimate of each request's memory, from its first byte to its end."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0
        self.peak_bytes = 0
        self.large_bytes = 0
        self.by_caller: Counter[str] = Counter()

    def has_shrunk(self) -> bool:
        """Whether requests have given back much, since this last returned True."""
        has_shrunk = self.peak_bytes > 2 * self.held_bytes + _LARGE_BYTES
        if has_shrunk:
            self.peak_bytes = self.held_bytes
        return has_shrunk

    def reservation(self, caller_id: str) -> "Reservation":
        return Reservation(self, caller_id)


class Reservation:
    """One request's part of the budget. Whoever makes it must close it."""

    def __init__(self, budget: MemoryBudget, caller_id: str) -> None:
        self._budget = budget
        self._caller_id = caller_id
        self._held_bytes = 0

    def take(self, size: int) -> None:
        """Raises if there is no room. A request that is alone always has room, since other limits bound its size."""
        budget = self._budget
        is_alone = budget.held_bytes == self._held_bytes
        self._add(size)
        if not is_alone and (
            budget.held_bytes > budget.limit_bytes
            or budget.by_caller[self._caller_id] > budget.limit_bytes * _SHARE_FOR_ONE_CALLER
            or (
                self._large_bytes and budget.large_bytes > max(self._large_bytes, budget.limit_bytes * _SHARE_FOR_LARGE)
            )
        ):
            self._add(-size)
            message = "the frontend holds as many large requests as it has memory for: try again shortly"
            raise RequestError(message, fault=Fault.QUEUE_FULL, retry_after_s=_RETRY_AFTER_S)

    def hold(self, size: int) -> None:
        """For memory that is in use already. It is never refused, but it can keep later requests out."""
        self._add(size)

    def give_back(self, size: int) -> None:
        self._add(-min(size, self._held_bytes))

    def close(self) -> None:
        self.give_back(self._held_bytes)

    @property
    def _large_bytes(self) -> int:
        return self._held_bytes if self._held_bytes > _LARGE_BYTES else 0

    def _add(self, size: int) -> None:
        budget = self._budget
        budget.large_bytes -= self._large_bytes
        self._held_bytes += size
        budget.large_bytes += self._large_bytes
        budget.held_bytes += size
        budget.peak_bytes = max(budget.peak_bytes, budget.held_bytes)
        budget.by_caller[self._caller_id] += size
        if not budget.by_caller[self._caller_id]:
            del budget.by_caller[self._caller_id]
