"""The hot path: from a token in a worker's frame to a write on the client's socket, with no task in between.

Once a stream's first event has gone out through its request's task, most later events differ only in their text,
which can also be reasoning or the arguments of a tool call. The task then gives the relay a writer, which has the bytes
before and after that text. The relay takes only such plain deltas. Any other, and any for a client that is slow to
read, closes the writer and goes on to the scheduler and the task. The task opens a new writer when it has caught up, so
nothing overtakes.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import call
from typing import Literal

import msgspec

from warmroute.observability.metrics import Histogram
from warmroute.protocol.deltas import Delta
from warmroute.routing.load import LoadCounter
from warmroute.scheduling.sequence import Attempt, SequenceState

# The name of the connection's `ClientSocket` in a request's ASGI scope.
CLIENT_SOCKET_KEY = "warmroute.client_socket"

# Only a write shows that a client is slow to read, so this many events can reach its buffer before that is seen.
_BATCH_EVENTS = 32

_encode = msgspec.json.Encoder().encode


@dataclass(slots=True)
class ClientSocket:
    """A client's connection, as seen past the HTTP server: a way to write to it, and to hear that it has closed."""

    write: Callable[[bytes], None]
    # The connection sets the next three. This is False while the client has yet to take what was written before, and
    # once it has gone.
    is_writable: bool = True
    is_closed: bool = False
    # The server has all the requests that it has room for, so this one must be refused.
    is_over_cap: bool = False
    # A stream's keep-alive timer sets this, and whoever writes an event clears it.
    is_quiet: bool = True
    # The request that is being answered sets this, to be cancelled when its client leaves.
    on_close: Callable[[], object] | None = None
    # A gateway says that its own client has left by closing its half of the connection, and then still reads.
    reads_after_leaving: bool = False
    has_left: bool = False

    def close(self) -> None:
        self.is_writable, self.is_closed = False, True
        self.note_leaving()

    def note_leaving(self) -> None:
        self.has_left, on_close, self.on_close = True, self.on_close, None
        if on_close:
            on_close()


@dataclass(slots=True)
class PlainEvent:
    """The form of a stream's further events, while they differ only in one JSON string."""

    head: bytes
    tail: bytes
    # What that string is: "text", "reasoning", or the index of the tool call whose arguments it continues.
    part: Literal["text", "reasoning"] | int
    # It is told of each string that is sent, and returns bytes to put after it, such as the event's number.
    on_sent: Callable[[str], bytes] | None = None


class DirectStreamWriter:
    """A client's socket, and the form of the plain events of one attempt."""

    __slots__ = ("head", "on_sent", "part", "size", "socket", "tail")

    def __init__(self, socket: ClientSocket, event: PlainEvent) -> None:
        self.socket = socket
        self.head, self.tail, self.part, self.on_sent = event.head, event.tail, event.part, event.on_sent
        self.size = len(event.head) + len(event.tail)


class Relay:
    """Writes plain deltas straight to their clients, for the sequences of one group of workers."""

    def __init__(self, between_tokens_time: Histogram) -> None:
        self._between_tokens_time = between_tokens_time

    def open(self, sequence: SequenceState, writer: DirectStreamWriter) -> None:
        """The client must have had all of the sequence's output so far. The writer ends with the present attempt."""
        # The scheduler has to see an attempt's first token, and those that show which workers were at fault.
        if (attempt := sequence.attempt) and attempt.is_decoding and not sequence.history.failed_workers:
            attempt.writer = writer

    def forward(
        self, deltas: list[Delta], attempts: Mapping[int, Attempt], load: LoadCounter, now: float
    ) -> list[Delta]:
        """Sends what it can of one worker's deltas, and returns the others. `load` is that worker's."""
        others, writes, chunks, all_tokens = [], [], [], 0
        # Sequences that were in the same step share their time between tokens, so it is recorded once for a run of
        # them.
        run_began_at, run = now, 0
        for delta in deltas:
            attempt = attempts.get(delta.stream_id)
            if attempt is None or attempt.writer is None:
                others.append(delta)
                continue
            writer: DirectStreamWriter = attempt.writer
            text: str | None = delta.text
            if text and writer.part != "text":
                text = None
            elif delta.details:
                text = None if text else delta.details.only(writer.part)
            socket, token_ids = writer.socket, delta.token_ids
            if text is None or delta.finish_reason or not (token_ids and socket.is_writable):
                attempt.writer = None
                others.append(delta)
                continue
            if text:
                quoted = _encode(text) + writer.on_sent(text) if writer.on_sent else _encode(text)
                # One chunk of HTTP/1.1's chunked encoding.
                chunks.append(b"%x\r\n%b%b%b\r\n" % (writer.size + len(quoted), writer.head, quoted, writer.tail))
                writes.append(socket.write)
                socket.is_quiet = False
                if len(chunks) == _BATCH_EVENTS:
                    _write_all(writes, chunks)
            # What follows is what `SequenceState.append`, `read_output` and `Attempt.add_output` would do.
            sequence, tokens = attempt.sequence, len(token_ids)
            sequence.output_ids += token_ids
            sequence.read_tokens += tokens
            attempt.held_tokens += tokens
            all_tokens += tokens
            began_at = now - (now - sequence.last_token_at) / tokens
            if began_at != run_began_at:
                if run:
                    self._between_tokens_time.observe(now - run_began_at, run)
                run_began_at, run = began_at, 0
            run += 1
            sequence.last_token_at = now
        self._between_tokens_time.observe(now - run_began_at, run)
        load.held_tokens += all_tokens
        _write_all(writes, chunks)
        return others


def _write_all(writes: list[Callable[[bytes], None]], chunks: list[bytes]) -> None:
    """Empties both lists. The writes come together, as code between two system calls finds the CPU's caches cold."""
    pending = map(call, writes, chunks)
    while True:
        try:
            # A deque with no room runs the loop outside the interpreter.
            deque(pending, maxlen=0)
        except RuntimeError:
            # uvloop raises this once a connection has closed, which its request's task is about to hear.
            continue
        break
    writes.clear()
    chunks.clear()
