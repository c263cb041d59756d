"""A way to a client's socket past the HTTP server, for the middle of a streamed answer."""

from collections.abc import Callable
from dataclasses import dataclass

# Its name in a request's ASGI scope.
OUTLET_KEY = "warmroute.outlet"


@dataclass(slots=True)
class Outlet:
    write: Callable[[bytes], None]
    # False while the client has yet to take what was written before, and once it has gone.
    is_clear: bool = True


class Tap:
    """An outlet, and what stands before and after the text in each event of one stream."""

    __slots__ = ("head", "outlet", "size", "tail")

    def __init__(self, outlet: Outlet, head: bytes, tail: bytes) -> None:
        self.outlet = outlet
        self.head = head
        self.tail = tail
        self.size = len(head) + len(tail)
