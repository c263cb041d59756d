"""The bounds on what clients can make a frontend hold. docs/reference.md lists them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    # A million tokens of text are about 4 MB.
    body_bytes: int = 16 << 20
    # Prompts times n, for one request.
    choices: int = 256
    queue_depth: int = 1024
    queue_bytes: int = 64 << 20
    queue_wait_s: float = 300
    # The wait while there is no worker at all: a large model takes this long to schedule, pull and load.
    cold_start_wait_s: float = 900
    # A request that kills its worker must not be passed round the whole fleet.
    moves: int = 2
