"""Compares the hits that the router predicted on one worker with those that its engine then measured."""

from collections import deque

# A request is off when one count is under this share of the other.
_TOLERANCE = 0.75
# One miss can be an eviction between dispatch and admission. A gap is lasting at this many in the window.
_WINDOW_REQUESTS = 32
_LASTING = 8
_AGREED = 2


class Audit:
    def __init__(self) -> None:
        self.is_trusted = True
        # For recent requests with a hit, predicted or measured: 1 for too hopeful, -1 for the opposite, else 0.
        self._errors: deque[int] = deque(maxlen=_WINDOW_REQUESTS)
        self._requests_until_resync = 0

    def add(self, *, predicted_tokens: int, measured_tokens: int) -> bool:
        """Returns whether to resync."""
        if not predicted_tokens and not measured_tokens:
            return False
        errors = self._errors
        errors.append(
            (measured_tokens < _TOLERANCE * predicted_tokens) - (predicted_tokens < _TOLERANCE * measured_tokens)
        )
        # Hits that we did not foresee, from an offloaded cache for example, do not make those that we did less real.
        self.is_trusted = errors.count(1) <= (_LASTING - 1 if self.is_trusted else _AGREED)
        self._requests_until_resync -= 1
        if max(errors.count(1), errors.count(-1)) < _LASTING or self._requests_until_resync > 0:
            return False
        # The next verdict rests only on requests that came after this resync.
        self._requests_until_resync = _WINDOW_REQUESTS
        return True
