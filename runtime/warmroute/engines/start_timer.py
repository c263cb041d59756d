"""Times the phases of this process's start.

Loading an engine blocks the main thread, so other threads tell the timer what they see, and others again read it.
"""

import threading
import time
from collections.abc import Callable

from warmroute.protocol.starts import START_PHASES, Download, StartPhase, StartReport


class StartTimer:
    """Knows which phase a start is in, and how long each has taken."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, *, elapsed_s: float = 0) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._reached: StartPhase | None = "init"
        self._waiting: StartPhase | None = None
        self._download: Download | None = None
        self._earlier_s: dict[StartPhase, float] = {}
        self._since = clock() - elapsed_s

    def reach(self, phase: StartPhase) -> None:
        """A start never goes back, although each of an engine's processes tells of the same phases."""
        with self._lock:
            if self._reached and START_PHASES.index(phase) > START_PHASES.index(self._reached):
                self._change(phase, self._waiting)

    def wait_for(self, phase: StartPhase | None, download: Download | None = None) -> None:
        """Counts the time as `phase`, whichever phase was reached, until it is called with None."""
        with self._lock:
            if self._reached:
                self._change(self._reached, phase)
                self._download = download

    def finish(self) -> None:
        with self._lock:
            self._change(None, None)
            self._download = None

    def report(self) -> StartReport:
        with self._lock:
            phase = self._waiting or self._reached
            return StartReport(
                phase, self._clock() - self._since if phase else 0, dict(self._earlier_s), self._download
            )

    def _change(self, reached: StartPhase | None, waiting: StartPhase | None) -> None:
        before, now = self._waiting or self._reached, self._clock()
        self._reached, self._waiting = reached, waiting
        if before and before != (waiting or reached):
            self._earlier_s[before] = self._earlier_s.get(before, 0) + now - self._since
            self._since = now


# Until now the process has only imported modules, so its processor time is close to its age.
START = StartTimer(elapsed_s=time.process_time())
