"""Says why vLLM could not start.

vLLM loads a model in other processes, one for each GPU. When one of them fails, the exception that reaches us says only
to look at the log, and a pod's status has room for just the log's last lines. So we read what those processes write.
"""

import os
import re
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from warmroute.engines.model_files import fetch_model
from warmroute.engines.start_timer import START
from warmroute.engines.vllm.phases import PhaseReader
from warmroute.protocol.errors import SetupError, first_line

# vLLM's words before such a traceback, and in the exceptions that only point to it.
_FAILED = b"failed to start"
_POINTER = re.compile(r"See (root cause|stack trace)")
# After vLLM's prefix, or after a line break inside a JSON string.
_EXCEPTION = re.compile(r"(?:^|[\])] |\\n)(?:\w+\.)*(\w*(?:Error|Exception): (?:(?!\\n).)+)", re.MULTILINE)
_KEPT_BYTES = 1 << 20
_LAST_LINES_S = 1


class _ChildLog:
    """Passes on what is written to a pipe, notes the phases of the start, and keeps what follows the first failure."""

    def __init__(self, source: int, sink: int) -> None:
        self._recent = b""
        self._failure: bytes | None = None
        self._phases = PhaseReader(START)
        self._thread = threading.Thread(target=self._relay, args=(source, sink), name="vllm-log", daemon=True)
        self._thread.start()

    def cause(self) -> str | None:
        self._thread.join(_LAST_LINES_S)
        found = _EXCEPTION.findall((self._failure or b"").decode(errors="replace"))
        return next((line for line in found if not _POINTER.search(line)), None)

    def _relay(self, source: int, sink: int) -> None:
        with open(source, "rb", buffering=0) as pipe, open(sink, "wb") as log:
            while data := pipe.read(1 << 16):
                log.write(data)
                log.flush()
                self._phases.read(data)
                if self._failure is None:
                    _, found, rest = (self._recent + data).partition(_FAILED)
                    self._recent, self._failure = data[-len(_FAILED) :], rest if found else None
                elif len(self._failure) < _KEPT_BYTES:
                    self._failure += data


@contextmanager
def _reading_children() -> Iterator[_ChildLog]:
    """Processes that start inside keep the pipe as their standard error for as long as they live."""
    sys.stderr.flush()
    own, (source, sink) = os.dup(2), os.pipe()
    os.dup2(sink, 2)
    os.close(sink)
    try:
        yield _ChildLog(source, os.dup(own))
    finally:
        sys.stderr.flush()
        os.dup2(own, 2)
        os.close(own)


@contextmanager
def explaining_failed_start(parsed: Namespace) -> Iterator[None]:
    try:
        with _reading_children() as log:
            yield
    except Exception as error:
        if isinstance(error, OSError | ValueError) and ":" not in parsed.model:
            # Raises with a better message if the fault is the model's name.
            fetch_model(parsed.model, parsed.revision, weights=False)
        cause = log.cause() or (error.errors()[0]["msg"] if hasattr(error, "errors") else error)
        raise SetupError(f"vLLM could not start {parsed.model}: {first_line(cause)}") from error
