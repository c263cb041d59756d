"""How much of a lasting overload to queue. A request that nobody will wait for is better refused, and early."""

import math
from bisect import bisect_left
from collections import deque
from statistics import median

# A queue that has been empty this long has come to the end of an overload.
_CALM_S = 5.0
_RATE_WINDOW_S = 60.0
# A shorter wait is not why a client leaves.
_SHORT_WAIT_S = 0.5
_OUTCOMES = 16
# Of the longest wait. The rest is for the error in the estimate.
_SAFE_SHARE = 0.75


class Shedder:
    """Requests are placed as workers get room, so placements from a queue that stands show what the fleet can do."""

    def __init__(self) -> None:
        # How long a request may wait, once clients have shown that they give up.
        self.patience_s = math.inf
        self._stands_since = self._stood_at = -math.inf
        self._placed_at: deque[float] = deque()
        # Of recent requests that had to wait: the wait of one that was given up, and None for one that was answered.
        self._outcomes: deque[float | None] = deque(maxlen=_OUTCOMES)

    def note_queue(self, now: float) -> None:
        """Call often while requests wait for a fleet that has workers."""
        if now - self._stood_at > _CALM_S:
            self.patience_s, self._stands_since = math.inf, now
            self._placed_at.clear()
            self._outcomes.clear()
        self._stood_at = now

    def note_placed(self, now: float) -> None:
        self._placed_at.append(now)
        while self._placed_at[0] < now - _RATE_WINDOW_S:
            self._placed_at.popleft()

    def note_end(self, waited_s: float, *, was_given_up: bool) -> None:
        # What waited longer says nothing of the present limit.
        if not _SHORT_WAIT_S <= waited_s <= 1.25 * self.patience_s:
            return
        self._outcomes.append(waited_s if was_given_up else None)
        waits_s = [wait_s for wait_s in self._outcomes if wait_s is not None]
        if len(waits_s) > _OUTCOMES / 2:
            # Workers would otherwise get only requests whose clients are about to leave, and finish none.
            self.patience_s = max(_SHORT_WAIT_S, median(waits_s) / 2)
            self._outcomes.clear()

    def is_hopeless(self, depth: int, running: int, wait_limit_s: float, now: float) -> bool:
        """Whether a request behind `depth` others would wait out its limit, even if all that runs ended now."""
        if now - self._stood_at > _CALM_S:
            return False
        seconds = min(_RATE_WINDOW_S, now - self._stands_since)
        placed = len(self._placed_at) - bisect_left(self._placed_at, now - seconds)
        return depth * seconds > (placed + running) * _SAFE_SHARE * min(wait_limit_s, self.patience_s)
