"""A thread that looks after a worker while its event loop cannot: an engine file can block that for a long prefill."""

import logging
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from warmroute.protocol.frames import HEARTBEAT_S
from warmroute.protocol.incidents import Incident, report


class Watchdog:
    def __init__(self, allowed_s: Callable[[], float]) -> None:
        """`allowed_s` is how long the loop may stay blocked. It is called on the loop."""
        self.pulses: set[socket.socket] = set()
        self._allowed_s = allowed_s
        self._limit_s = allowed_s()
        # Counted, not timed, so that a process that was suspended does not take itself for stuck.
        self._missed_beats = 0
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def note_turn(self) -> None:
        """The loop calls this with each heartbeat, and before the engine gets a request."""
        self._missed_beats, self._limit_s = 0, self._allowed_s()

    def _watch(self) -> None:
        while not self._stopped.wait(HEARTBEAT_S):
            self._missed_beats += 1
            if self._missed_beats * HEARTBEAT_S > self._limit_s + HEARTBEAT_S:
                report(
                    Incident.ENGINE_STUCK,
                    "the engine has blocked this worker for {seconds:.0f} s, which is over --stuck-timeout: exiting",
                    level=logging.ERROR,
                    seconds=self._limit_s,
                )
                os._exit(1)
            if self._missed_beats > 1:
                for pulse in list(self.pulses):
                    with suppress(OSError):
                        pulse.send(b".", socket.MSG_DONTWAIT)
