"""The queue in front of workers that serve the same model, and the placing of its requests."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

from warmroute.routing.admission import has_room
from warmroute.routing.load import Booking
from warmroute.routing.policies import Picker
from warmroute.routing.workers import Candidate, Prefix, WorkerState

Ticket = TypeVar("Ticket", bound=Hashable)


class Placement(Booking):
    """A request on a worker. It is booked at once, so the next decision already sees it."""

    def __init__(self, candidate: Candidate, prefix: Prefix) -> None:
        worker = self.worker = candidate.worker
        super().__init__(worker.own_load, prompt_tokens=prefix.tokens, prefill_tokens=candidate.new_tokens)
        self._hashes = prefix.hashes(worker.index.block_size)
        worker.index.hold(self._hashes)
        worker.predicted.add(prompt_tokens=prefix.tokens, cached_tokens=prefix.tokens - candidate.new_tokens)

    def close(self) -> None:
        super().close()
        self.worker.index.release(self._hashes, was_computed=self.is_decoding)


class Router(Generic[Ticket]):
    """First come, first placed. The worker is chosen only when one has room, so late workers share a backlog."""

    def __init__(self, pick: Picker) -> None:
        self._pick = pick
        self.workers: dict[str, WorkerState] = {}
        self.queue: OrderedDict[Ticket, Prefix] = OrderedDict()

    def submit(self, ticket: Ticket, prefix: Prefix, *, first: bool = False) -> None:
        self.queue[ticket] = prefix
        self.queue.move_to_end(ticket, last=not first)

    def withdraw(self, ticket: Ticket) -> None:
        self.queue.pop(ticket, None)

    def accepting(self) -> list[WorkerState]:
        return [worker for worker in self.workers.values() if worker.is_accepting]

    def place(self) -> Iterator[tuple[Ticket, Placement]]:
        """Takes requests off the queue for as long as there is room."""
        while self.queue:
            ticket, prefix = next(iter(self.queue.items()))
            offers = (worker.offer(prefix) for worker in self.accepting())
            candidates = [candidate for candidate in offers if has_room(candidate)]
            if not candidates:
                return
            del self.queue[ticket]
            yield ticket, Placement(self._pick(candidates), prefix)
