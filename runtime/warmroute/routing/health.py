"""Decides when a worker that is connected should get no requests, because it fails them or keeps stalling.

Such a worker looks idle, so without this it would draw more than its share for as long as it is sick.
"""

import math

# Three failures in a row reach this. So does a worker that fails every other request, but not one that fails a tenth.
_MAX_STRIKES = 2.5
_STRIKES_KEPT_AFTER_SUCCESS = 0.8
# One pause can be a garbage collection or a busy node. A second within this time is a habit.
_PAUSES_APART_S = 30
# The rest doubles each time that the worker fails its trial.
_FIRST_REST_S = 5
_LONGEST_REST_S = 60


class Health:
    """A worker is set aside, rests, gets one request at a time as a trial, and is back once it has answered one."""

    def __init__(self) -> None:
        self.is_set_aside = False
        self._strikes = 0.0
        self._paused_at = -math.inf
        self._rest_s = 0.0
        self._rests_until = -math.inf

    def is_due_for_trial(self, now: float) -> bool:
        return self.is_set_aside and now >= self._rests_until

    def note_failure(self, now: float) -> None:
        """It failed a request that another worker then served, so the request was not at fault."""
        self._strikes += 1
        if self._strikes > _MAX_STRIKES:
            self.set_aside(now)

    def note_pause(self, now: float) -> None:
        """It has fallen silent."""
        if now - self._paused_at < _PAUSES_APART_S:
            self.set_aside(now)
        self._paused_at = now

    def note_success(self, now: float) -> None:
        self._strikes *= _STRIKES_KEPT_AFTER_SUCCESS
        if self.is_due_for_trial(now):
            self.is_set_aside, self._strikes = False, 0

    def set_aside(self, now: float) -> None:
        if now >= self._rests_until:
            is_relapse = self.is_set_aside or now - self._rests_until < _LONGEST_REST_S
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S) if is_relapse else _FIRST_REST_S
        self.is_set_aside, self._rests_until = True, now + self._rest_s
