"""The bound on all the request bodies that a frontend holds at once, over HTTP and gRPC together."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from warmroute.protocol.errors import Fault, RequestError


class BodyBudget:
    """Counts the bytes of the bodies that are being received or parsed."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.held_bytes = 0

    @contextmanager
    def holding(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes more bytes for one body, or refuses it. They are given back on leaving."""
        held = 0

        def take(size: int) -> None:
            nonlocal held
            if self.held_bytes + size > self.limit_bytes:
                message = "too many large requests are arriving at once: try again shortly"
                raise RequestError(message, fault=Fault.QUEUE_FULL)
            held += size
            self.held_bytes += size

        try:
            yield take
        finally:
            self.held_bytes -= held
