"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._window = max(map(len, stops), default=1) - 1
        # The end of the text so far, in which a stop string may have begun.
        self._tail = ""

    def add(self, piece: str, *, may_stop: bool) -> tuple[str, str | None]:
        """The text that is now safe to send, and the stop string that ended in this piece, if one did."""
        if not self._stops:
            return piece, None
        old = len(self._tail)
        text = self._tail + piece
        matches = [
            (start + len(stop), order, start)
            for order, stop in enumerate(self._stops if may_stop else ())
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            # As in vLLM, the one that ends first wins, and then the one listed first.
            end, order, start = min(matches)
            self._tail = ""
            return text[old:end] if self._include_stop else text[:start], self._stops[order]
        cut = max(0, len(text) - self._window)
        self._tail = text[cut:]
        return piece if self._include_stop else text[:cut], None

    def release(self) -> str:
        """What was held back, once the stream has ended for another reason."""
        return "" if self._include_stop else self._tail
